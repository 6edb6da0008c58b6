//! On-demand check runs, for `doctor` and the HTTP API.

use std::{collections::HashSet, time::Duration};

use tokio::time::Instant;

use super::{Engine, Mode, list_triggered_keys};
use crate::{
    checks::Trigger,
    daemon::{EngineResponse, RequestError, RunChecksRequest, handle::ResponseSender},
    model::{FindingFilter, FindingKey},
    report::Report,
    scheduler::{Plan, RunRequest, ScheduledJob},
    util::format_unknown_name,
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);

/// A request whose jobs have not all completed.
pub(super) struct ActiveCheckRequest {
    request: RunChecksRequest,
    run_request: RunRequest,
    remaining_jobs: HashSet<FindingKey>,
    job_count: usize,
    progress_sent_at: Option<Instant>,
    response_sender: ResponseSender,
}

/// A request that has not started.
pub(super) struct PendingCheckRequest {
    request: RunChecksRequest,
    run_request: RunRequest,
    response_sender: ResponseSender,
}

impl Engine {
    /// Starts the selected checks, after a discovery pass if they depend on one.
    pub(super) async fn run_checks(
        &mut self,
        request: RunChecksRequest,
        response_sender: ResponseSender,
    ) {
        let FindingFilter { service, checks, .. } = &request.filter;
        let run_request = RunRequest {
            requested_at: Instant::now(),
            allow_disruptive: request.allow_disruptive,
            force: service.is_some() && !checks.is_empty() && !request.is_from_repair,
            names_checks: !checks.is_empty(),
        };
        let mut selected_checks =
            self.state.checks.iter().filter(|check| request.filter.includes_check(check.id));
        let needs_discovery = service.is_some()
            || self.plan_context.stack.runtime_location.is_in_container()
            || selected_checks.any(|check| check.requires_discovery());
        let pending = PendingCheckRequest { request, run_request, response_sender };
        if needs_discovery || (self.mode == Mode::Serve && !self.discovery.has_completed_pass) {
            self.discovery.pending_requests.push(pending);
            self.discovery.schedule_within(Duration::ZERO);
        } else {
            self.start_check_request(pending).await;
        }
    }

    pub(super) async fn start_check_request(
        &mut self,
        PendingCheckRequest { mut request, run_request, response_sender }: PendingCheckRequest,
    ) {
        let plan = self.scheduler.plan().clone();
        resolve_proof_id(&plan, &mut request.filter);
        if let Some(message) = format_unknown_service_error(&plan, &request.filter) {
            response_sender.send(EngineResponse::Error(RequestError::Invalid(message))).ok();
            return;
        }
        let selected_jobs = plan.select_jobs(&request.filter);
        if self.mode == Mode::Serve
            && selected_jobs
                .iter()
                .any(|scheduled_job| scheduled_job.triggers.contains(&Trigger::StoreStatus))
        {
            self.state.commit().await.ok();
        }
        for ScheduledJob { job, .. } in &selected_jobs {
            let force = run_request.force && request.filter.matches(&job.key);
            self.scheduler.request_run(
                &job.key,
                RunRequest { force, ..run_request },
                &self.state.findings,
            );
        }
        let remaining_jobs =
            selected_jobs.iter().map(|scheduled_job| scheduled_job.job.key.clone()).collect();
        self.active_requests.push(ActiveCheckRequest {
            request,
            // If the runs restart, a forced attempt is not repeated.
            run_request: RunRequest { force: false, ..run_request },
            remaining_jobs,
            job_count: selected_jobs.len(),
            progress_sent_at: None,
            response_sender,
        });
    }

    /// Requests the remaining jobs again, because a new plan may have aborted their runs.
    pub(super) fn resubmit_active_requests(&mut self) {
        for active in &mut self.active_requests {
            active.remaining_jobs.retain(|key| self.scheduler.plan().find_job(key).is_some());
            active.remaining_jobs.iter().for_each(|key| {
                self.scheduler.request_run(key, active.run_request, &self.state.findings)
            });
        }
    }

    /// Reruns the job for `key` for each active request whose filter matches it.
    pub(super) fn add_job_to_active_requests(&mut self, key: &FindingKey) {
        for active in
            self.active_requests.iter_mut().filter(|active| active.request.filter.matches(key))
        {
            active.remaining_jobs.insert(key.clone());
            self.scheduler.request_run(
                key,
                RunRequest { requested_at: Instant::now(), ..active.run_request },
                &self.state.findings,
            );
        }
    }

    /// Sends the report for each request whose jobs have completed, and progress for the others.
    pub(super) async fn respond_to_active_requests(&mut self) {
        if self.active_requests.iter().any(|active| active.remaining_jobs.is_empty()) {
            if self.mode == Mode::OnDemand {
                self.state.findings.mark_unsaved_changed();
            }
            self.update_history();
            self.state.commit_if_changed().await;
        }
        self.handle_write_status_change();
        while let Some(index) =
            self.active_requests.iter().position(|active| active.remaining_jobs.is_empty())
        {
            let ActiveCheckRequest { request, response_sender, .. } =
                self.active_requests.swap_remove(index);
            let mut report = Report::new(&self.get_status().await, &request.filter);
            report.notes.extend(self.build_report_notes(&request));
            response_sender.send(EngineResponse::Report(report.into())).ok();
        }
        self.active_requests
            .iter_mut()
            .for_each(|active| active.send_progress(self.scheduler.plan()));
    }

    fn build_report_notes(&self, request: &RunChecksRequest) -> Vec<String> {
        let mut notes = Vec::new();
        if let Some((file, digest)) = &request.config
            && self.mode == Mode::Serve
            && *digest != self.plan_context.loaded_config.digest
        {
            notes.push(format!(
                "`serve` holds this store and ran the checks with its own configuration, which \
                 differs from {file}. To test that file, use another --state-dir."
            ));
        }
        if let Err(error) = &*self.write_status.borrow()
            && !list_triggered_keys(self.state.checks, Trigger::StoreStatus)
                .any(|key| request.filter.matches(&key))
        {
            notes.push(format!("These results could not be stored: {error}."));
        }
        notes
    }
}

impl ActiveCheckRequest {
    pub fn mark_job_completed(&mut self, job_key: &FindingKey) {
        self.remaining_jobs.remove(job_key);
    }

    fn send_progress(&mut self, plan: &Plan) {
        if self.progress_sent_at.is_some_and(|at| at.elapsed() < PROGRESS_INTERVAL) {
            return;
        }
        self.progress_sent_at = Some(Instant::now());
        let running_job = self.remaining_jobs.iter().next().and_then(|key| plan.find_job(key));
        let running_job_title = running_job
            .map(|scheduled_job| scheduled_job.display_names.title.to_string())
            .unwrap_or_default();
        let completed_count = self.job_count.saturating_sub(self.remaining_jobs.len());
        self.response_sender
            .send(EngineResponse::Progress {
                completed_count,
                total_count: self.job_count,
                running_job_title,
            })
            .ok();
    }
}

/// Returns an error message if `filter` names a service that has no job in `plan`.
fn format_unknown_service_error(plan: &Plan, filter: &FindingFilter) -> Option<String> {
    let service_ids =
        || plan.jobs().iter().filter_map(|scheduled_job| scheduled_job.job.key.service.as_deref());
    let service =
        filter.service.as_deref().filter(|&service| service_ids().all(|id| id != service))?;
    Some(format_unknown_name("service", service, service_ids()))
}

/// If the service in `filter` is the id of a proof without a service, selects that proof instead.
fn resolve_proof_id(plan: &Plan, filter: &mut FindingFilter) {
    let target = FindingFilter { service: filter.service.clone(), ..FindingFilter::default() };
    let keys = || plan.jobs().iter().map(|scheduled_job| &scheduled_job.job.key);
    if filter.subject.is_none()
        && !keys().any(|key| target.matches(key))
        && keys().any(|key| target.matches_target(key))
    {
        filter.subject = filter.service.take();
        if filter.checks.is_empty() {
            filter.checks.push("proofs".into());
        }
    }
}
