//! Runs repairs in a task beside the engine, which must keep running checks meanwhile.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::sync::{Mutex, mpsc, oneshot};

use super::{
    EngineResponse, RepairRequest, Request, RequestError, RunChecksRequest, RunRepairRequest,
    handle::{EngineCommand, ResponseSender},
};
use crate::{
    checks::{PlanContext, RunContext},
    findings::Snapshot,
    model::{FindingFilter, FindingKey},
    repair::{
        Initiator, RepairEngine, RepairEntry, RepairOutcome, RepairPlan, RepairRecord,
        RepairResult, RepairRunner,
    },
    store::WriteStatus,
};

/// A client treats a silent engine as hung.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);
const STOPPING_MESSAGE: &str = "stackproof is stopping";

/// What a repair task asks of the engine.
pub(super) enum RepairCommand {
    GetContexts(FindingKey, oneshot::Sender<(PlanContext, RunContext)>),
    LoadRecord(String, oneshot::Sender<Option<RepairRecord>>),
    /// A record, and an event for the history.
    SaveRecord(Box<RepairRecord>, Option<String>, oneshot::Sender<WriteStatus>),
}

/// A link to the engine that does not keep it running.
#[derive(Clone)]
pub(super) struct RepairClient {
    command_sender: mpsc::WeakUnboundedSender<EngineCommand>,
    /// Held during a repair, so that two never act on one fault.
    lock: Arc<Mutex<()>>,
}

impl RepairClient {
    pub fn new(command_sender: &mpsc::UnboundedSender<EngineCommand>) -> Self {
        Self { command_sender: command_sender.downgrade(), lock: Arc::default() }
    }

    /// Handles `request` to its end, even if the client disconnects.
    pub async fn handle_request(self, request: RepairRequest, response_sender: ResponseSender) {
        let mut response = std::pin::pin!(self.execute_request(request));
        let response = loop {
            match tokio::time::timeout(KEEPALIVE_INTERVAL, &mut response).await {
                Ok(response) => break response,
                Err(_) => drop(response_sender.send(EngineResponse::Progress {
                    completed_count: 0,
                    total_count: 1,
                    running_job_title: String::new(),
                })),
            }
        };
        response_sender.send(response.unwrap_or_else(EngineResponse::Error)).ok();
    }

    pub async fn run_plan(&self, plan: &RepairPlan, initiator: Initiator) -> RepairEntry {
        let _guard = self.lock.lock().await;
        RepairRunner(self).run_plan(plan, initiator).await
    }

    async fn execute_request(
        &self,
        request: RepairRequest,
    ) -> Result<EngineResponse, RequestError> {
        Ok(match request {
            RepairRequest::Plan(filter) => {
                let plans =
                    RepairRunner(self).list_plans(filter).await.map_err(RequestError::Invalid)?;
                EngineResponse::Repairs(plans.iter().map(RepairEntry::from_plan).collect())
            }
            RepairRequest::Run(request) => {
                EngineResponse::Repairs(vec![self.repair_finding(request).await?])
            }
            RepairRequest::Undo { id, is_dry_run } => {
                let _guard = self.lock.lock().await;
                EngineResponse::Undo(
                    RepairRunner(self)
                        .undo_repair(&id, is_dry_run)
                        .await
                        .map_err(RequestError::Failed)?,
                )
            }
        })
    }

    async fn repair_finding(
        &self,
        RunRepairRequest { finding_id, plan_id, dry_run }: RunRepairRequest,
    ) -> Result<RepairEntry, RequestError> {
        let not_found =
            |predicate| RequestError::NotFound(format!("the finding {finding_id} {predicate}"));
        let mut snapshot = self.take_snapshot().await.map_err(RequestError::Failed)?;
        let stored = snapshot
            .findings
            .iter()
            .find(|finding| finding.record.key.id() == finding_id)
            .ok_or_else(|| not_found("does not exist"))?
            .record
            .clone();
        // A stored result does not include its action.
        if !stored.has_run() {
            snapshot = self
                .run_checks(FindingFilter::from_key(&stored.key))
                .await
                .map_err(RequestError::Failed)?;
        }
        let plan = snapshot
            .find(&stored.key)
            .and_then(RepairPlan::from_finding)
            .ok_or_else(|| not_found("is not a root cause that has a repair"))?;
        let entry = RepairEntry::from_plan(&plan);
        Ok(match plan_id {
            _ if dry_run => entry,
            Some(id) if id != entry.id => entry.with_outcome(
                RepairOutcome::Declined,
                "The problem has changed since the repair was confirmed",
            ),
            None if entry.deletes_data => entry.with_outcome(
                RepairOutcome::Declined,
                "This repair deletes data, so it needs the `plan_id` from a dry run",
            ),
            _ => self.run_plan(&plan, Initiator::Operator).await,
        })
    }

    fn send_command(&self, command: EngineCommand) {
        if let Some(sender) = self.command_sender.upgrade() {
            sender.send(command).ok();
        }
    }

    async fn query_engine<T>(
        &self,
        build_command: impl FnOnce(oneshot::Sender<T>) -> EngineCommand,
    ) -> RepairResult<T> {
        let (sender, receiver) = oneshot::channel();
        self.send_command(build_command(sender));
        receiver.await.map_err(|_| STOPPING_MESSAGE.into())
    }
}

#[async_trait]
impl RepairEngine for RepairClient {
    async fn run_checks(&self, filter: FindingFilter) -> RepairResult<Snapshot> {
        let (sender, mut responses) = mpsc::unbounded_channel();
        let request = RunChecksRequest {
            filter,
            allow_disruptive: false,
            is_from_repair: true,
            config: None,
        };
        self.send_command(EngineCommand::Request(Request::RunChecks(request), sender));
        loop {
            match responses.recv().await.ok_or(STOPPING_MESSAGE)? {
                EngineResponse::Progress { .. } => {}
                EngineResponse::Error(error) => return Err(error.to_string()),
                _ => return self.take_snapshot().await,
            }
        }
    }

    async fn take_snapshot(&self) -> RepairResult<Snapshot> {
        Ok(self.query_engine(EngineCommand::GetStatus).await?.snapshot)
    }

    async fn get_contexts(&self, key: &FindingKey) -> RepairResult<(PlanContext, RunContext)> {
        self.query_engine(|sender| {
            EngineCommand::Repair(RepairCommand::GetContexts(key.clone(), sender))
        })
        .await
    }

    async fn load_record(&self, id: &str) -> RepairResult<Option<RepairRecord>> {
        self.query_engine(|sender| {
            EngineCommand::Repair(RepairCommand::LoadRecord(id.into(), sender))
        })
        .await
    }

    async fn save_record(&self, record: &RepairRecord, event: Option<String>) -> RepairResult<()> {
        self.query_engine(|sender| {
            EngineCommand::Repair(RepairCommand::SaveRecord(record.clone().into(), event, sender))
        })
        .await?
    }
}
