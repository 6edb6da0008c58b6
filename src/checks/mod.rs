//! The checks, one directory for each category. A category imports `ids`, `target` and `common`,
//! and never another category.

mod alerting;
mod backup;
mod common;
mod config;
mod credentials;
mod definition;
mod disruption;
mod environment;
pub mod ids;
mod job;
mod network;
mod proofs;
mod providers;
mod queue;
pub mod reliability;
mod services;
mod storage;
pub(crate) mod target;
#[cfg(test)]
pub mod test_support;
mod vpn;

use std::sync::LazyLock;

pub use self::{
    backup::remove_scratch_files,
    definition::{Check, TimeoutClass, Trigger, validate_stored_state},
    disruption::DisruptionLocks,
    job::{CheckStates, Job, PlanContext, RunContext, SharedResources, StoredFinding},
    proofs::{compare_json, parse_perfdata},
};

/// Every check, in the order that `stackproof checks` lists them.
pub static ALL_CHECKS: LazyLock<Vec<Check>> = LazyLock::new(|| {
    [
        environment::CHECKS,
        services::CHECKS,
        credentials::CHECKS,
        storage::CHECKS,
        backup::CHECKS,
        vpn::CHECKS,
        providers::CHECKS,
        queue::CHECKS,
        network::CHECKS,
        config::CHECKS,
        reliability::CHECKS,
        proofs::CHECKS,
        alerting::CHECKS,
    ]
    .concat()
});

/// Returns every category and every check id in `checks`.
pub fn list_selector_names(checks: &[Check]) -> Vec<&'static str> {
    let categories = checks.iter().filter_map(|check| Some(check.id.split_once('.')?.0));
    categories.chain(checks.iter().map(|check| check.id)).collect()
}
