//! The requests of CLI commands and their responses, whether `serve` or the command's own process
//! handles them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    alerting::{AlertEntry, TicketEntry},
    eventlog::llm::ClassificationCache,
    findings::StateExport,
    model::{FindingFilter, MaintenancePeriod, Suppression},
    repair::RepairEntry,
    report::{HistoryQuery, HistoryReport, Report},
};

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Run checks and report.
    RunChecks(RunChecksRequest),
    /// Read or modify the persistent state, which needs no configuration.
    State(StateRequest),
    /// Send a test message to the channel with this name, or to all.
    TestChannels(Option<String>),
    /// Query the history.
    QueryHistory(HistoryQuery),
    Repair(RepairRequest),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum RepairRequest {
    /// Run the selected checks, and list the repairs that apply.
    Plan(FindingFilter),
    Run(RunRepairRequest),
    Undo {
        id: String,
        is_dry_run: bool,
    },
}

/// Selects the finding to repair.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunRepairRequest {
    pub finding_id: String,
    /// The id of the plan that the operator confirmed. A repair that deletes data requires it.
    pub plan_id: Option<String>,
    /// Whether to only return the plan.
    #[serde(default)]
    pub dry_run: bool,
}

/// A run of `doctor`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunChecksRequest {
    pub filter: FindingFilter,
    pub allow_disruptive: bool,
    /// Whether a repair sent the request, which never retries a rejected password.
    #[serde(default)]
    pub is_from_repair: bool,
    /// The path and digest of the client's configuration file.
    pub config: Option<(String, String)>,
}

/// A read or modification of the persistent state.
#[derive(Debug, Serialize, Deserialize)]
pub enum StateRequest {
    Suppress(Suppression),
    /// Remove the suppression with this id.
    Unsuppress(String),
    ListSuppressions,
    Acknowledge(AcknowledgeRequest),
    StartMaintenance(MaintenancePeriod),
    /// End or cancel the maintenance period with this id.
    StopMaintenance(String),
    ListMaintenance,
    ListAlerts,
    ListTickets,
    /// List the last lines of the log.
    ListLog,
    /// Delete the stored state of the matching findings.
    Forget(FindingFilter),
    /// Get the suppressions and cached LLM classifications, for scoring a log.
    GetScoringContext,
    /// Store the LLM classifications that a command obtained.
    MergeClassifications(ClassificationCache),
    Export,
    Import(StateExport),
}

/// Selects the findings to acknowledge. Every field that is set must match.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AcknowledgeRequest {
    pub finding_id: Option<String>,
    pub check: Option<String>,
    /// The id of a service, or of a proof without a service.
    pub service: Option<String>,
    pub subject: Option<String>,
    pub comment: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AcknowledgedFinding {
    pub finding_id: String,
    pub title: Arc<str>,
}

/// A response. Any number of `Progress` responses precede the final one.
#[derive(Debug, Serialize, Deserialize)]
pub enum EngineResponse {
    /// The progress of a `RunChecks` request.
    Progress {
        completed_count: usize,
        total_count: usize,
        /// The title of a job that is still running.
        running_job_title: String,
    },
    Report(Box<Report>),
    /// The number of findings or suppressions that the request affected.
    Changed(usize),
    Suppressions(Vec<Suppression>),
    ScoringContext(Vec<Suppression>, Arc<ClassificationCache>),
    Acknowledged(Vec<AcknowledgedFinding>),
    Maintenance(Vec<MaintenancePeriod>),
    History(HistoryReport),
    Repairs(Vec<RepairEntry>),
    /// What an undo restores.
    Undo(String),
    Alerts(Vec<AlertEntry>),
    Tickets(Vec<TicketEntry>),
    Log(String),
    /// The name and test result of each destination.
    ChannelTestResults(Vec<(String, Result<(), String>)>),
    StateExport(StateExport),
    Error(RequestError),
}

/// The reason that a request failed.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum RequestError {
    #[error("{0}")]
    Invalid(String),
    /// The object that the request names does not exist.
    #[error("{0}")]
    NotFound(String),
    /// The request is valid, but could not be executed.
    #[error("{0}")]
    Failed(String),
}
