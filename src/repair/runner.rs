//! One repair from start to end: check again, record, act, and verify.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::join_all;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::{
    RepairEngine, RepairEntry, RepairOutcome, RepairPlan, RepairRecord, RepairResult,
    actions::{self, ServiceApi},
    container, preconditions,
    record::ReversibleChange,
};
use crate::{
    checks::{
        PlanContext, RunContext,
        target::{api::ApiTarget, service::ServiceTarget},
    },
    client::redact,
    config::REPAIRABLE_CHECK_IDS,
    findings::Snapshot,
    model::{CheckState, FindingFilter, FindingKey, RepairAction},
};

/// How long a check may still warn or fail after the action.
const SETTLE_TIME: Duration = Duration::from_secs(10);
/// The same for an action that a service carries out in the background.
const BACKGROUND_SETTLE_TIME: Duration = Duration::from_mins(1);
/// How long a check may be inconclusive after the action, as it is while a service starts.
const STARTUP_TIME: Duration = Duration::from_secs(90);
const VERIFY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Initiator {
    Operator,
    Automatic,
}

pub struct RepairRunner<'a>(pub &'a dyn RepairEngine);

/// A repair that has been recorded, and has no outcome yet.
pub(super) struct ActiveRepair<'a> {
    engine: &'a dyn RepairEngine,
    pub record: RepairRecord,
}

impl ActiveRepair<'_> {
    /// Records `step` durably. A step that cannot be recorded is not taken.
    pub async fn begin_step(&mut self, step: String) -> RepairResult<()> {
        self.record.steps.push(step);
        self.engine
            .save_record(&self.record, None)
            .await
            .inspect_err(|_| drop(self.record.steps.pop()))
    }

    /// Records that every step has finished, and only the verification remains.
    pub async fn finish_steps(&mut self) {
        self.record.has_finished_steps = true;
        self.engine.save_record(&self.record, None).await.ok();
    }
}

impl RepairRunner<'_> {
    /// Runs the checks that `filter` selects, and returns the plan for each root cause that has one.
    pub async fn list_plans(&self, mut filter: FindingFilter) -> RepairResult<Vec<RepairPlan>> {
        if filter.checks.is_empty() {
            filter.checks = REPAIRABLE_CHECK_IDS.map(String::from).into();
        }
        let snapshot = self.run_with_causes(&filter).await?;
        // Naming a service overrides its suppression, its maintenance and its stop.
        let find_plan = if filter.service.is_some() {
            RepairPlan::from_finding
        } else {
            RepairPlan::from_unattended_finding
        };
        let mut plans: Vec<_> = snapshot
            .findings
            .iter()
            .filter(|finding| filter.matches(&finding.record.key))
            .filter_map(find_plan)
            .collect();
        let mut started_services = BTreeSet::new();
        plans.retain(|plan| {
            !plan.action.starts_container() || started_services.insert(plan.key.service.clone())
        });
        Ok(plans)
    }

    /// Carries out `plan`, if it still applies and is safe.
    pub async fn run_plan(&self, plan: &RepairPlan, initiator: Initiator) -> RepairEntry {
        let entry = RepairEntry::from_plan(plan);
        let (snapshot, plan_context, context) = match self.confirm_plan(plan, initiator).await {
            Ok(inputs) => inputs,
            Err(reason) => return entry.with_outcome(RepairOutcome::Declined, reason),
        };
        let mut repair = ActiveRepair {
            engine: self.0,
            record: RepairRecord::new(plan, initiator == Initiator::Automatic, Timestamp::now()),
        };
        let label = repair.record.format_label();
        if let Err(error) =
            self.0.save_record(&repair.record, Some(format!("{label} started"))).await
        {
            repair.record.outcome = Some(RepairOutcome::Declined);
            self.0.save_record(&repair.record, None).await.ok();
            return entry.with_outcome(
                RepairOutcome::Declined,
                format!("The repair could not be recorded: {error}"),
            );
        }
        let result = match perform_action(&mut repair, plan, &plan_context, &context).await {
            Ok(()) => {
                repair.finish_steps().await;
                self.verify_repair(plan).await
            }
            Err(error) if repair.record.steps.len() > 1 && !repair.record.has_finished_steps => {
                Err(format!("{error}. {}", repair.record.describe_progress()))
            }
            Err(error) => Err(error),
        };
        let (outcome, message) = match result {
            Ok(observed) => {
                self.rerun_symptoms(&plan.key, &snapshot).await;
                (RepairOutcome::Fixed, format!("{label} fixed the problem: {observed}"))
            }
            Err(error) => (RepairOutcome::Failed, format!("{label} failed: {error}")),
        };
        let message = redact::remove_known_secrets(&message);
        repair.record.outcome = Some(outcome);
        self.0.save_record(&repair.record, Some(message.clone())).await.ok();
        RepairEntry {
            id: repair.record.id,
            is_reversible: repair.record.change.is_some(),
            ..entry.with_outcome(outcome, message)
        }
    }

    /// Runs the check and its possible causes again, and tests the action's preconditions.
    async fn confirm_plan(
        &self,
        plan: &RepairPlan,
        initiator: Initiator,
    ) -> RepairResult<(Snapshot, PlanContext, RunContext)> {
        let snapshot = self.run_with_causes(&FindingFilter::from_key(&plan.key)).await?;
        let finding = snapshot
            .find(&plan.key)
            .filter(|finding| finding.state() != CheckState::Pass)
            .ok_or("The problem is gone")?;
        let current_plan = match initiator {
            Initiator::Operator => RepairPlan::from_finding(finding),
            Initiator::Automatic => RepairPlan::from_unattended_finding(finding),
        };
        if current_plan.is_none_or(|current_plan| current_plan.action != plan.action) {
            return Err(match &finding.cause {
                Some(cause) => {
                    format!("The root cause is another problem: {}", cause.get_problem())
                }
                None => format!("The problem has changed: {}", finding.record.result.observed),
            });
        }
        let (plan_context, context) = self.0.get_contexts(&plan.key).await?;
        if plan.action.starts_container() {
            let target = find_service(&plan.key, &plan_context)?;
            if target.container_name.is_none() {
                return Err(format!("{} has no container", target.name));
            }
            container::require_no_original(&target, &context.resources.docker).await?;
            preconditions::require_tunnel(self.0, &target, &plan_context).await?;
            preconditions::require_mounts(self.0, &target, &snapshot, &plan_context, &context)
                .await?;
        }
        Ok((snapshot, plan_context, context))
    }

    /// Runs the original check until it passes, and returns what it observed.
    async fn verify_repair(&self, plan: &RepairPlan) -> RepairResult<String> {
        let started_at = Instant::now();
        let is_background_action = matches!(
            plan.action,
            RepairAction::RefreshSeries { .. } | RepairAction::RemoveDownloads { .. }
        );
        loop {
            let snapshot = self.0.run_checks(FindingFilter::from_key(&plan.key)).await?;
            // A listing drops an item that is fixed.
            let finding = snapshot
                .find(&plan.key)
                .or_else(|| plan.key.get_listing_keys().find_map(|key| snapshot.find(&key)));
            let result = &finding.ok_or("the check no longer runs")?.record.result;
            let time_limit = match result.state {
                CheckState::Pass => return Ok(result.observed.clone()),
                CheckState::Warn | CheckState::Fail if is_background_action => {
                    BACKGROUND_SETTLE_TIME
                }
                CheckState::Warn | CheckState::Fail => SETTLE_TIME,
                _ => STARTUP_TIME,
            };
            if started_at.elapsed() > time_limit {
                return Err(format!("the check still does not pass: {}", result.observed));
            }
            sleep(VERIFY_INTERVAL).await;
        }
    }

    /// Runs the findings that `key` explained in `snapshot`.
    async fn rerun_symptoms(&self, key: &FindingKey, snapshot: &Snapshot) {
        let symptoms = snapshot
            .findings
            .iter()
            .filter(|finding| finding.cause.as_ref().is_some_and(|cause| cause.key == *key));
        self.rerun_findings(symptoms.map(|finding| &finding.record.key)).await;
    }

    /// Runs the checks that `filter` selects, then the possible causes of their problems.
    async fn run_with_causes(&self, filter: &FindingFilter) -> RepairResult<Snapshot> {
        let snapshot = self.0.run_checks(filter.clone()).await?;
        let causes: BTreeSet<_> = (snapshot.findings.iter())
            .filter(|finding| {
                filter.matches(&finding.record.key) && finding.state() < CheckState::Skipped
            })
            .flat_map(|finding| &finding.record.result.possible_causes)
            .filter(|key| snapshot.find(key).is_some())
            .collect();
        self.rerun_findings(causes.into_iter()).await;
        self.0.take_snapshot().await
    }

    async fn rerun_findings(&self, keys: impl Iterator<Item = &FindingKey>) {
        join_all(keys.map(|key| self.0.run_checks(FindingFilter::from_key(key)))).await;
    }

    /// Restores what the repair `id` changed, unless it has been changed since. With `is_dry_run`,
    /// only returns what that is.
    pub async fn undo_repair(&self, id: &str, is_dry_run: bool) -> RepairResult<String> {
        let mut record =
            self.0.load_record(id).await?.ok_or_else(|| {
                format!("there is no repair {id}; `stackproof history` lists them")
            })?;
        let description = record.describe_undo()?;
        let Some(change) = record.change.clone().filter(|_| !is_dry_run) else {
            return Ok(description);
        };
        // Without a `serve`, the services are known only after a run.
        self.0.run_checks(FindingFilter::from_key(&record.key)).await?;
        let (plan_context, context) = self.0.get_contexts(&record.key).await?;
        self.0.save_record(&record, Some(format!("Undoing repair {id}: {description}"))).await?;
        let result = match change {
            ReversibleChange::ListenPort { before, after } => {
                open_api(&record.key, &plan_context, &context)?
                    .restore_listen_port(before, after)
                    .await
            }
            ReversibleChange::FileMode { path, inode, before, after } => {
                actions::replace_file_mode(&path, inode, after, before, &context).await
            }
        };
        record.is_undone = result.is_ok();
        let event = result.as_ref().map_or_else(
            |error| format!("Repair {id} was not undone: {error}"),
            |()| format!("Repair {id} was undone"),
        );
        self.0.save_record(&record, Some(event)).await?;
        self.rerun_findings([&record.key].into_iter()).await;
        result.map(|()| description)
    }
}

async fn perform_action(
    repair: &mut ActiveRepair<'_>,
    RepairPlan { key, action, .. }: &RepairPlan,
    plan_context: &PlanContext,
    context: &RunContext,
) -> RepairResult<()> {
    let open_api = || open_api(key, plan_context, context);
    match action {
        RepairAction::StartContainer { .. }
        | RepairAction::RestartContainer
        | RepairAction::ResumeContainer
        | RepairAction::ReattachNetwork { .. } => {
            container::repair_container(
                repair,
                action,
                &find_service(key, plan_context)?,
                &context.resources.docker,
            )
            .await
        }
        RepairAction::SetListenPort { port } => open_api()?.set_listen_port(repair, *port).await,
        RepairAction::RestrictFileMode { path } => {
            actions::restrict_file_mode(repair, path, context).await
        }
        RepairAction::RefreshSeries { series_id } => {
            open_api()?.refresh_series(repair, series_id).await
        }
        RepairAction::RemoveDownloads { downloads } => {
            open_api()?.remove_downloads(repair, downloads).await
        }
    }
}

fn find_service(
    key: &FindingKey,
    PlanContext { stack, .. }: &PlanContext,
) -> RepairResult<ServiceTarget> {
    let service = stack.services.get(key.service_id()).ok_or("the service no longer exists")?;
    Ok(ServiceTarget::new(service, stack))
}

fn open_api<'a>(
    key: &FindingKey,
    plan_context: &PlanContext,
    context: &'a RunContext,
) -> RepairResult<ServiceApi<'a>> {
    let target = ApiTarget::new(&find_service(key, plan_context)?.service, &plan_context.stack)
        .ok_or("the service has no known API")?;
    Ok(ServiceApi { target, context })
}
