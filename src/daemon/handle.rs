//! The handle through which other tasks send commands to the engine.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::{EngineResponse, Request, SharedEvaluator, repair_task::RepairCommand};
use crate::{
    checks::PlanContext,
    fleet::{Fleet, HeartbeatRecord, HostRecord},
    history::HistoryView,
    model::FindingKey,
    report::StatusSnapshot,
    store::WriteStatus,
};

pub(super) type ResponseSender = mpsc::UnboundedSender<EngineResponse>;

pub(super) enum EngineCommand {
    Request(Request, ResponseSender),
    GetStatus(oneshot::Sender<StatusSnapshot>),
    GetHistory(oneshot::Sender<(StatusSnapshot, HistoryView)>),
    /// The new plan context, if it has changed, and the error of the last reload.
    Configure(Option<PlanContext>, Option<String>),
    Ingest(IngestRequest),
    Repair(RepairCommand),
    Stop,
}

/// A host report or heartbeat to store.
pub enum IngestRecord {
    /// The name of the host, and its record.
    Host(Arc<str>, Arc<HostRecord>),
    Heartbeat(FindingKey, Arc<HeartbeatRecord>),
}

pub(super) struct IngestRequest {
    pub record: IngestRecord,
    pub result_sender: oneshot::Sender<WriteStatus>,
}

#[derive(Clone)]
pub struct EngineHandle {
    pub(super) command_sender: mpsc::UnboundedSender<EngineCommand>,
    pub evaluator: SharedEvaluator,
    pub fleet: Arc<Fleet>,
}

impl EngineHandle {
    /// Sends `request`. The returned channel closes after the final response, or when the engine
    /// stops.
    pub fn send_request(&self, request: Request) -> mpsc::UnboundedReceiver<EngineResponse> {
        let (sender, responses) = mpsc::unbounded_channel();
        self.command_sender.send(EngineCommand::Request(request, sender)).ok();
        responses
    }

    /// Returns the current status, after it is stored durably. Runs no check.
    pub async fn get_status(&self) -> Option<StatusSnapshot> {
        let (sender, receiver) = oneshot::channel();
        self.command_sender.send(EngineCommand::GetStatus(sender)).ok()?;
        receiver.await.ok()
    }

    /// Like `get_status`, and also returns the history at that time.
    pub async fn get_history(&self) -> Option<(StatusSnapshot, HistoryView)> {
        let (sender, receiver) = oneshot::channel();
        self.command_sender.send(EngineCommand::GetHistory(sender)).ok()?;
        receiver.await.ok()
    }

    /// Replaces the stored record of a host or job. On an error, nothing changes.
    pub async fn store_record(&self, record: IngestRecord) -> WriteStatus {
        let (result_sender, result_receiver) = oneshot::channel();
        self.command_sender
            .send(EngineCommand::Ingest(IngestRequest { record, result_sender }))
            .ok();
        result_receiver.await.unwrap_or_else(|_| Err("stackproof is stopping".into()))
    }

    /// Sends the engine a new `plan_context`, if any, and the error of the last reload.
    pub(super) fn configure(
        &self,
        plan_context: Option<PlanContext>,
        reload_error: Option<String>,
    ) {
        self.command_sender.send(EngineCommand::Configure(plan_context, reload_error)).ok();
    }

    /// Makes the engine save its state and return.
    pub fn stop(&self) {
        self.command_sender.send(EngineCommand::Stop).ok();
    }
}
