//! The engine: the single task that owns all mutable state. Other tasks send it commands.

mod alerts;
mod clock_jump;
mod discovery;
mod history;
mod ingest;
mod on_demand;
mod repairs;
mod state_requests;

use std::{path::PathBuf, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{self, Instant, MissedTickBehavior},
};

use self::{
    alerts::ChannelTestResults, discovery::DiscoveryManager, on_demand::ActiveCheckRequest,
    repairs::RepairManager,
};
use super::{
    EngineHandle, PersistentState, Request,
    delivery::DeliveryManager,
    handle::{EngineCommand, IngestRequest},
    repair_task::RepairClient,
    rule_manager::RuleManager,
};
use crate::{
    checks::{self, Check, DisruptionLocks, PlanContext, SharedResources, Trigger},
    client::{
        docker::DockerClient,
        redact::{self, SecretSource},
        services::Sessions,
    },
    eventlog::llm::ClassificationCache,
    findings::{OwnershipPolicy, RerunRequest},
    history::{Event, EventKind},
    model::{AlertingStatus, CompletedRun, FindingKey, Suppression},
    report::{ProcessStatus, ReportSource, StatusSnapshot},
    scheduler::{Plan, ScheduledJob, Scheduler},
    store::WriteStatus,
    system::{
        PerPathExecutor,
        clock::{Clock, MAX_JUMP_COMPENSATION},
    },
};

/// How often a commit is retried after a write failure.
const COMMIT_RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Whether the engine runs checks on its own schedule.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// Checks and rules run at their intervals, and notifications are sent.
    Serve,
    /// Checks run only on request.
    OnDemand,
}

/// Which jobs a new plan restarts.
#[derive(Clone, Copy, PartialEq)]
enum RescheduleScope {
    AllJobs,
    ChangedJobs,
}

/// Runs checks and rules, maintains the persistent state, and handles requests.
pub struct Engine {
    mode: Mode,
    state: PersistentState,
    scheduler: Scheduler,
    rule_manager: RuleManager,
    delivery_manager: DeliveryManager,
    discovery: DiscoveryManager,
    repairs: RepairManager,
    plan_context: PlanContext,
    resources: Arc<SharedResources>,
    status: Arc<ProcessStatus>,
    command_receiver: mpsc::UnboundedReceiver<EngineCommand>,
    active_requests: Vec<ActiveCheckRequest>,
    ingest_requests: Vec<IngestRequest>,
    channel_tests: JoinSet<ChannelTestResults>,
    write_status: watch::Receiver<WriteStatus>,
    alerting_status: watch::Sender<AlertingStatus>,
    suppressions: watch::Sender<Arc<[Suppression]>>,
    classifications: watch::Receiver<Arc<ClassificationCache>>,
    commit_retry_at: Instant,
    /// The number of maintenance windows that were active at the last tick.
    active_window_count: usize,
}

impl Engine {
    /// `command_prefix` is the command line by which remedies invoke this program.
    pub fn new(
        mut state: PersistentState,
        plan_context: PlanContext,
        state_dir: PathBuf,
        command_prefix: String,
        mode: Mode,
    ) -> (Self, EngineHandle) {
        let is_serving = mode == Mode::Serve;
        checks::remove_scratch_files(&state_dir);
        let now = Timestamp::now();
        let status = ProcessStatus::new(
            ReportSource {
                store: state_dir.display().to_string(),
                config: None,
                serving: is_serving,
            },
            now,
        );
        let write_status = state.writer.subscribe_status();
        let alerting_status = watch::Sender::default();
        let suppressions =
            watch::Sender::new(state.findings.list_active_suppressions(now).cloned().collect());
        let resources = Arc::new(SharedResources {
            state_dir,
            command_prefix,
            hostname: plan_context.hostname.to_string(),
            store_status: write_status.clone(),
            alerting: alerting_status.subscribe(),
            docker: DockerClient::new(plan_context.loaded_config.config.docker.clone()).into(),
            sessions: Sessions::default(),
            disruption_locks: DisruptionLocks::default(),
            suppressions: suppressions.subscribe(),
            classifier: state.fleet_tables.classifier.clone(),
            fleet: state.fleet_tables.fleet.clone(),
            path_executor: PerPathExecutor::default(),
            clock: Clock::restore(state.machine_state.get_clock_jump()),
        });
        let rule_manager = RuleManager::new(
            plan_context.loaded_config.clone(),
            &mut state.dispatcher,
            &resources.hostname,
        );
        let (command_sender, command_receiver) = mpsc::unbounded_channel();
        let repairs = RepairManager::new(RepairClient::new(&command_sender));
        let handle = EngineHandle {
            command_sender,
            evaluator: rule_manager.evaluator.clone(),
            fleet: resources.fleet.clone(),
        };
        let mut engine = Self {
            mode,
            classifications: resources.classifier.subscribe(),
            suppressions,
            state,
            scheduler: Scheduler::new(resources.clone(), is_serving),
            rule_manager,
            delivery_manager: DeliveryManager::default(),
            repairs,
            discovery: DiscoveryManager::new(resources.docker.clone(), is_serving),
            plan_context,
            resources,
            status: status.into(),
            command_receiver,
            active_requests: Vec::new(),
            ingest_requests: Vec::new(),
            channel_tests: JoinSet::new(),
            write_status,
            alerting_status,
            commit_retry_at: Instant::now(),
            active_window_count: 0,
        };
        engine.publish_alerting_status();
        engine.rebuild_plan(RescheduleScope::AllJobs);
        (engine, handle)
    }

    /// Runs until it is stopped, or until every `EngineHandle` is dropped.
    pub async fn run(mut self) {
        let is_serving = self.mode == Mode::Serve;
        if is_serving {
            self.resources.clock.start_listening();
            self.record_startup();
            self.delivery_manager.reconfigure(
                &mut self.state.dispatcher,
                &self.plan_context.loaded_config.config.alerting,
            );
            self.state.machine_state.set_populated_files(&self.plan_context.populated_files);
            self.state
                .fleet_tables
                .prune_expired(&self.plan_context.loaded_config.config, Timestamp::now());
            self.state.commit().await.ok();
        }
        self.close_interrupted_repairs();
        let mut ticker = time::interval(Duration::from_secs(1));
        ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                command = self.command_receiver.recv() => match command {
                    Some(EngineCommand::Stop) | None => break,
                    Some(command) => self.handle_command(command).await,
                },
                discovery_result = self.discovery.next_result() => self.apply_discovery_result(discovery_result).await,
                // The first runs wait for discovery, so that no check uses stale container records.
                completed_run = self.scheduler.next_completed(&self.state.findings), if self.discovery.has_completed_pass || !is_serving => self.apply_results(completed_run),
                event = self.rule_manager.next_event(), if is_serving => self.handle_rule_event(event).await,
                Some(delivery_result) = self.delivery_manager.next_result() => self.handle_delivery_result(delivery_result).await,
                Some(Ok(test_results)) = self.channel_tests.join_next() => self.report_channel_tests(test_results).await,
                Some(Ok((plan, entry))) = self.repairs.automatic_tasks.join_next() => self.finish_automatic_repair(plan, &entry),
                Ok(()) = self.classifications.changed() => self.rescore_logs(),
                _ = ticker.tick(), if is_serving => self.handle_tick().await,
            }
            self.commit_ingest_requests().await;
            self.respond_to_active_requests().await;
        }
        self.update_history();
        self.state.history.flush();
        self.finish_deliveries().await;
        self.state.findings.mark_unsaved_changed();
        if is_serving {
            // An unconditional commit also detects a store that was removed just before the stop.
            self.state.commit().await.ok();
        } else {
            self.state.commit_if_changed().await;
        }
    }

    async fn handle_command(&mut self, command: EngineCommand) {
        match command {
            EngineCommand::GetStatus(sender) => drop(sender.send(self.get_status().await)),
            EngineCommand::GetHistory(sender) => drop(sender.send(self.get_history().await)),
            EngineCommand::Request(Request::QueryHistory(query), response_sender) => {
                self.query_history(query, response_sender).await
            }
            EngineCommand::Request(Request::RunChecks(run_request), response_sender) => {
                self.run_checks(run_request, response_sender).await
            }
            EngineCommand::Request(Request::State(state_request), response_sender) => {
                self.handle_state_request(state_request, response_sender).await
            }
            EngineCommand::Request(Request::TestChannels(name), response_sender) => {
                self.test_channels(name, response_sender)
            }
            EngineCommand::Request(Request::Repair(request), response_sender) => {
                tokio::spawn(self.repairs.client.clone().handle_request(request, response_sender));
            }
            EngineCommand::Repair(command) => self.handle_repair_command(command).await,
            EngineCommand::Configure(plan_context, reload_error) => {
                Arc::make_mut(&mut self.status).reload_error = reload_error;
                plan_context.into_iter().for_each(|plan_context| self.configure(plan_context));
            }
            EngineCommand::Ingest(ingest_request) => self.ingest_requests.push(ingest_request),
            EngineCommand::Stop => {}
        }
    }

    fn configure(&mut self, plan_context: PlanContext) {
        let is_reload = !Arc::ptr_eq(&plan_context.loaded_config, &self.plan_context.loaded_config);
        self.plan_context = PlanContext { stack: self.plan_context.stack.clone(), ..plan_context };
        self.state.machine_state.set_populated_files(&self.plan_context.populated_files);
        if is_reload {
            self.resources.docker.set_endpoint(&self.plan_context.loaded_config.config.docker);
            self.discovery.schedule_within(Duration::ZERO);
            self.state
                .fleet_tables
                .prune_expired(&self.plan_context.loaded_config.config, Timestamp::now());
            Arc::make_mut(&mut self.status).configured_at = Timestamp::now();
            let event =
                Event::new(EventKind::Reload, "The configuration was reloaded", Timestamp::now());
            self.state.history.record_event(event);
            self.rule_manager.configure(
                self.plan_context.loaded_config.clone(),
                &mut self.state.dispatcher,
                &self.resources.hostname,
            );
            self.rule_manager.evaluate_now();
            self.delivery_manager.reconfigure(
                &mut self.state.dispatcher,
                &self.plan_context.loaded_config.config.alerting,
            );
            self.publish_alerting_status();
        }
        self.rebuild_plan(if is_reload {
            RescheduleScope::AllJobs
        } else {
            RescheduleScope::ChangedJobs
        });
    }

    /// Rebuilds the stack and the plan, and restarts the jobs in `scope`.
    fn rebuild_plan(&mut self, scope: RescheduleScope) {
        redact::register_secrets(
            SecretSource::Configured,
            self.plan_context.loaded_config.secrets.redactor.clone(),
        );
        let stack = self.build_stack().into();
        let previous_stack = std::mem::replace(&mut self.plan_context.stack, stack);
        self.resources.sessions.retain(|id| self.plan_context.stack.services.contains_key(id));
        self.plan_context.stored_findings = self.state.findings.list_stored_findings();
        let plan = Plan::new(self.state.checks, &self.plan_context);
        self.plan_context.stored_findings = Vec::new();
        let expiry_time = self.get_expiry_time();
        let loaded_config = &self.plan_context.loaded_config;
        let status = Arc::make_mut(&mut self.status);
        status.source.config = loaded_config.file.as_ref().map(|file| file.display().to_string());
        status.external_url.clone_from(&loaded_config.config.alerting.external_url);
        status.is_stack_stopped = self.plan_context.stack.is_stopped;
        status.check_periods = plan.compute_refresh_periods();
        let ownership_policy = OwnershipPolicy {
            owner: status.source.config.as_deref().unwrap_or_default().into(),
            takes_ownership: self.mode == Mode::Serve,
            retention: loaded_config.config.forget_after.0,
        };
        self.state.findings.set_plan(&plan, ownership_policy, expiry_time);
        // Restarting every job for each new container would spin up idle disks.
        let stack = &self.plan_context.stack;
        let restarts_all = scope == RescheduleScope::AllJobs
            || previous_stack.runtime_location != self.plan_context.stack.runtime_location;
        let is_unchanged = |scheduled_job: &ScheduledJob| {
            !scheduled_job.job.spans_containers
                && scheduled_job
                    .job
                    .key
                    .service
                    .as_ref()
                    .is_none_or(|id| stack.has_same_service(id, &previous_stack))
        };
        self.scheduler.set_plan(plan, |scheduled_job| !restarts_all && is_unchanged(scheduled_job));
        self.resubmit_active_requests();
    }

    /// Applies `first_run` and every other completed run, and schedules the reruns they require.
    fn apply_results(&mut self, first_run: CompletedRun) {
        let mut next_run = Some(first_run);
        while let Some(mut completed_run) = next_run {
            self.state.history.record_latency(&mut completed_run);
            self.active_requests
                .iter_mut()
                .for_each(|request| request.mark_job_completed(&completed_run.key));
            self.state.findings.apply_run(completed_run);
            next_run = self.scheduler.try_next_completed();
        }
        for rerun_request in self.state.findings.take_rerun_requests() {
            match rerun_request {
                RerunRequest::Confirm(key, delay) => self.scheduler.schedule_within(&key, delay),
                RerunRequest::EvaluateRules => self.rule_manager.evaluate_now(),
                // Two consecutive runs would confirm each other on what is effectively one
                // observation.
                RerunRequest::Dependency(key) if self.scheduler.is_running(&key) => {}
                RerunRequest::Dependency(key) | RerunRequest::Dependent(key) => {
                    self.scheduler.schedule_within(&key, Duration::ZERO)
                }
            }
        }
        if self.scheduler.has_run_all_jobs() {
            self.rule_manager.request_first_evaluation();
        }
    }

    async fn handle_tick(&mut self) {
        self.detect_clock_jump();
        self.update_history();
        if self.state.findings.remove_expired(self.get_expiry_time()) {
            self.rule_manager.evaluate_now();
        }
        self.publish_suppressions();
        self.advance_automatic_repairs();
        self.evaluate_spreading_outage();
        self.dispatch_deliveries().await;
        // The allocator releases memory only while it is in use, and this process is mostly idle.
        mimalloc::collect(true);
        let is_retry_due =
            self.write_status.borrow().is_err() && Instant::now() >= self.commit_retry_at;
        if is_retry_due || self.state.writer.is_store_lost() {
            self.state.commit().await.ok();
            self.commit_retry_at = Instant::now() + COMMIT_RETRY_INTERVAL;
        }
    }

    /// Returns the time against which records expire. A wrong forward jump must not delete them.
    fn get_expiry_time(&self) -> Timestamp {
        let clock = &self.resources.clock;
        clock.subtract_forward_jump(clock.now(), MAX_JUMP_COMPENSATION)
    }

    /// Commits pending changes, and returns a snapshot of the status.
    async fn get_status(&mut self) -> StatusSnapshot {
        self.update_history();
        self.state.commit_if_changed().await;
        let mut snapshot = self.state.findings.take_snapshot(Timestamp::now());
        self.state.history.annotate_findings(&mut snapshot);
        StatusSnapshot {
            snapshot,
            status: self.status.clone(),
            alerting: self.alerting_status.borrow().clone(),
        }
    }

    /// Reruns the checks that report on the last commit when the write status changes.
    fn handle_write_status_change(&mut self) {
        if !self.write_status.has_changed().unwrap_or(false) {
            return;
        }
        match &*self.write_status.borrow_and_update() {
            Ok(()) => tracing::info!("store writes have recovered"),
            Err(error) => tracing::info!(error, "store write failed; keeping state in memory"),
        }
        for key in list_triggered_keys(self.state.checks, Trigger::StoreStatus) {
            self.scheduler.schedule_within(&key, Duration::ZERO);
            self.add_job_to_active_requests(&key);
        }
    }
}

/// Returns a key, without service or subject, for each check in `checks` that has `trigger`.
fn list_triggered_keys(checks: &[Check], trigger: Trigger) -> impl Iterator<Item = FindingKey> {
    checks
        .iter()
        .filter(move |check| check.triggers.contains(&trigger))
        .map(|check| FindingKey::new(check.id))
}
