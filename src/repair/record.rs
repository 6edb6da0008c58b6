//! The stored record of a repair, and its form in output.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::RepairPlan;
use crate::{
    model::{FindingKey, state::string_enum},
    util::compute_fingerprint,
};

const ID_LENGTH: usize = 10;

string_enum! {
    RepairOutcome {
        /// Nothing has been done.
        Planned = "planned",
        /// The original check passed afterwards.
        Fixed = "fixed",
        Failed = "failed",
        /// Nothing was changed, because a confirmation or a precondition was missing.
        Declined = "declined",
    }
}

/// One row of `repair --json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RepairEntry {
    /// The id of the record or, if nothing was done, of the plan.
    pub id: String,
    pub finding_id: String,
    pub action: String,
    pub outcome: RepairOutcome,
    pub problem: String,
    /// What will be changed and disturbed, or what happened.
    pub message: String,
    pub deletes_data: bool,
    pub is_reversible: bool,
}

impl RepairEntry {
    pub fn from_plan(plan: &RepairPlan) -> Self {
        Self {
            id: plan.compute_id(),
            finding_id: plan.key.id(),
            action: plan.action.name().into(),
            outcome: RepairOutcome::Planned,
            problem: plan.problem.clone(),
            message: plan.describe(),
            deletes_data: plan.action.deletes_data(),
            is_reversible: plan.action.is_reversible(),
        }
    }

    pub fn with_outcome(self, outcome: RepairOutcome, message: impl Into<String>) -> Self {
        Self { outcome, message: message.into(), ..self }
    }
}

/// A setting before and after a repair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReversibleChange {
    ListenPort { before: u16, after: u16 },
    FileMode { path: PathBuf, inode: u64, before: u32, after: u32 },
}

/// A repair that was started. It is stored before each step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RepairRecord {
    pub id: String,
    pub key: FindingKey,
    /// What the repair changes.
    pub description: String,
    pub is_automatic: bool,
    pub started_at: Timestamp,
    /// Each step that was started. All but the last are known to have finished.
    pub steps: Vec<String>,
    /// Whether the last step has finished too.
    pub has_finished_steps: bool,
    /// `None` while it runs.
    pub outcome: Option<RepairOutcome>,
    pub change: Option<ReversibleChange>,
    pub is_undone: bool,
    /// Whether it was the last automatic attempt, and the operator was told.
    pub has_given_up: bool,
}

impl RepairRecord {
    pub fn new(plan: &RepairPlan, is_automatic: bool, now: Timestamp) -> Self {
        Self {
            id: compute_fingerprint([&*plan.key.id(), &now.to_string()])[..ID_LENGTH].into(),
            key: plan.key.clone(),
            description: plan.describe_change(),
            is_automatic,
            started_at: now,
            steps: Vec::new(),
            has_finished_steps: false,
            outcome: None,
            change: None,
            is_undone: false,
            has_given_up: false,
        }
    }

    /// Returns the start of a sentence about this repair.
    pub fn format_label(&self) -> String {
        format!(
            "{} {} ({})",
            if self.is_automatic { "Automatic repair" } else { "Repair" },
            self.id,
            self.description
        )
    }

    /// States how far an unfinished repair got.
    pub fn describe_progress(&self) -> String {
        match &self.steps[..] {
            [] => "Nothing was changed".into(),
            steps if self.has_finished_steps => {
                format!("Done, but not verified: {}", steps.join("; "))
            }
            [last] => format!("This step may or may not have been done: {last}"),
            [finished @ .., last] => format!(
                "Done: {}. This step may or may not have been done: {last}",
                finished.join("; ")
            ),
        }
    }

    /// Returns what `undo` would restore.
    pub fn describe_undo(&self) -> Result<String, String> {
        match &self.change {
            _ if self.is_undone => Err(format!("repair {} was already undone", self.id)),
            None => Err(format!("repair {} ({}) cannot be undone", self.id, self.description)),
            Some(ReversibleChange::ListenPort { before, .. }) => {
                Ok(format!("Set the listening port of {} back to {before}", self.key.service_id()))
            }
            Some(ReversibleChange::FileMode { path, before, .. }) => {
                Ok(format!("Set the mode of {} back to {before:03o}", path.display()))
            }
        }
    }
}
