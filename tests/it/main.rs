//! Integration tests of the built program.
//!
//! A test that needs root, another program or the public test data is ignored, with its requirement
//! as the reason. `tests/run` installs the programs and runs those tests too.

#![expect(clippy::unwrap_used, reason = "a test reports failure by panicking")]

mod alert_control;
mod alerts;
mod api_responses;
mod backups;
mod channels;
mod cli;
mod compatibility;
mod compose_projects;
mod conditions;
mod containers;
mod credentials;
mod dashboards;
mod debug_log;
mod discovery;
mod download_clients;
mod drill;
mod environment;
mod fleet;
mod fuzz;
mod heartbeats;
mod history;
mod hosts;
mod http_client;
mod import;
mod in_container;
mod includes;
mod init;
mod isolation;
mod label_proofs;
mod layers;
mod leaks;
mod media_stack;
mod network;
mod notifiers;
mod openapi;
mod outages;
mod packages;
mod page;
mod page_history;
mod prometheus;
mod promql;
mod proofs;
mod providers;
mod queues;
mod release_builds;
mod reliability;
mod reload;
mod repair;
mod rules;
mod services_seasons;
mod storage;
mod store;
mod stress;
mod support;
mod tickets;
mod typed_values;
mod upstream;
mod vpn;
mod web;
mod wiring;
