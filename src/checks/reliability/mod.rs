//! Checks of hosts: their event logs, scored by user impact, and risks that have no symptom yet.

mod apt_updates;
mod backup;
mod disk_health;
mod disk_space;
mod disk_trends;
pub mod events;

mod journal;
mod metrics;

mod reporting;
#[cfg(test)]
mod test_support;
mod updates;
pub mod verdicts;

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    Check, RunContext,
    target::host::{HostTarget, sections::SectionAccessor},
};
use crate::{
    eventlog::{
        LogSummary,
        score::{PreviousCounts, Score, ScoringContext},
    },
    fleet::{HostRecord, LogReceipt},
    model::{CheckResult, Diagnosis, StateReason},
};

pub const CHECKS: &[Check] = &[
    events::CHECK,
    verdicts::CHECK,
    reporting::CHECK,
    disk_space::CHECK,
    disk_health::CHECK,
    backup::CHECK,
    updates::CHECK,
];

const LOG_SECTION: SectionAccessor<LogReceipt> =
    SectionAccessor { display_name: "log", get_section: |host| &host.log };

/// A host's log at one collection.
pub struct LogSnapshot {
    /// The events, aggregated by pattern.
    pub log: LogSummary,
    /// The time as of which the log is scored.
    pub scored_at: Timestamp,
    /// The counts at the previous collection.
    pub previous_counts: PreviousCounts,
    /// The result that replaces a pass if the log is incomplete.
    pub unverified_result: Option<CheckResult>,
}

/// A host's log, with everything needed to score it.
#[derive(Clone)]
pub struct ScoringInput {
    pub host: Arc<str>,
    pub snapshot: Arc<LogSnapshot>,
    /// The classification rules, LLM results and suppressions.
    pub scoring_context: ScoringContext,
    /// The command prefix with which a remedy invokes stackproof.
    pub command_prefix: String,
}

impl From<&HostRecord> for LogSnapshot {
    fn from(host: &HostRecord) -> Self {
        let (log, previous_counts, unverified_reason) = host.load_log();
        let unverified_result = unverified_reason.map(|observed| {
            let diagnosis = Diagnosis {
                observed: observed.into(),
                meaning: "A crash or a failing drive could go unnoticed".into(),
                remedy: "Run its agent manually, and check that it sends the whole log and that its clock is correct".into(),
            };
            CheckResult::unverified(StateReason::NoHistory, diagnosis)
        });
        Self { log, scored_at: host.get_log_evaluation_time(), previous_counts, unverified_result }
    }
}

impl ScoringInput {
    /// Classifies and scores each pattern.
    pub fn compute_score(&self) -> Score<'_> {
        Score::from_summary(
            &self.snapshot.log,
            &self.host,
            &self.scoring_context,
            self.snapshot.scored_at,
        )
    }
}

impl HostTarget {
    fn build_scoring_input(
        &self,
        snapshot: Arc<LogSnapshot>,
        context: &RunContext,
    ) -> ScoringInput {
        let suppressions = context.resources.suppressions.borrow().clone();
        ScoringInput {
            host: self.name.clone(),
            snapshot,
            scoring_context: ScoringContext::new(
                &self.loaded_config,
                &context.resources.classifier,
                suppressions,
            ),
            command_prefix: context.resources.command_prefix.clone(),
        }
    }

    /// Submits unclassified patterns to the LLM, if one is configured. Only an on-demand run waits
    /// for the response.
    async fn classify_patterns(
        &self,
        snapshot: Arc<LogSnapshot>,
        context: &RunContext,
    ) -> ScoringInput {
        let input = self.build_scoring_input(snapshot, context);
        let classifier = &context.resources.classifier;
        if input.scoring_context.classification_cache.is_some() {
            classifier.enqueue_patterns(&input.compute_score(), &self.name, &self.loaded_config);
            if context.is_on_demand {
                classifier.wait_until_idle(context.get_soft_deadline()).await;
                return self.build_scoring_input(input.snapshot, context);
            }
        }
        input
    }
}
