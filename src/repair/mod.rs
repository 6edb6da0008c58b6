//! Repairs findings, and proves each repair with the check that found the fault.

mod actions;
mod automatic;
mod container;
mod plan;
mod preconditions;
mod record;
mod runner;

use async_trait::async_trait;

pub use self::{
    automatic::{AutomaticStep, select_automatic_step},
    plan::RepairPlan,
    record::{RepairEntry, RepairOutcome, RepairRecord},
    runner::{Initiator, RepairRunner},
};
use crate::{
    checks::{PlanContext, RunContext},
    findings::Snapshot,
    model::{FindingFilter, FindingKey},
};

/// The error is a message for the operator.
pub type RepairResult<T> = Result<T, String>;

/// What a repair needs from the engine, which owns all state.
#[async_trait]
pub trait RepairEngine: Send + Sync {
    /// Runs the checks that `filter` selects, and returns all findings afterwards.
    async fn run_checks(&self, filter: FindingFilter) -> RepairResult<Snapshot>;

    async fn take_snapshot(&self) -> RepairResult<Snapshot>;

    /// Returns the current stack, and the context for calls about the finding `key`.
    async fn get_contexts(&self, key: &FindingKey) -> RepairResult<(PlanContext, RunContext)>;

    async fn load_record(&self, id: &str) -> RepairResult<Option<RepairRecord>>;

    /// Stores `record` durably, with `event` for the history.
    async fn save_record(&self, record: &RepairRecord, event: Option<String>) -> RepairResult<()>;
}
