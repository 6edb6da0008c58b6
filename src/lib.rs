//! A Prometheus exporter and alert rule engine that proves that a self-hosted stack works.
//!
//! Data flows one way: client → check → scheduler → findings → snapshot → reports and rules →
//! notifications. `docs/architecture.md` lists the modules in dependency order. A module is public
//! only if the binary, a test, a fuzz target or an example uses it, and none is a stable interface.

mod alerting;
pub mod checks;
pub mod cli;
pub mod client;
pub mod config;
pub mod config_types;
mod daemon;
pub mod discovery;
pub mod eventlog;
mod findings;
pub mod fleet;
mod history;
pub mod import;
pub mod model;
pub mod notify;
pub mod promql;
mod repair;
mod report;
pub mod rules;
mod scheduler;
pub mod store;
pub mod system;
mod template;
pub mod util;
mod web;

/// Returns a configuration that makes a property test deterministic.
#[cfg(test)]
fn build_proptest_config() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(0x57ac), failure_persistence: None, ..Config::default() }
}

#[cfg(doctest)]
#[doc = include_str!("../docs/extending.md")]
struct ExtendingDoctest;
