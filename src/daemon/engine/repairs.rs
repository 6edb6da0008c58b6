//! The engine's part in repairs: their records, automatic attempts and announcements.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use tokio::{task::JoinSet, time::Instant};

use super::Engine;
use crate::{
    checks::{RunContext, TimeoutClass, ids},
    daemon::repair_task::{RepairClient, RepairCommand},
    history::{Event, EventKind},
    model::{FindingKey, Severity},
    notify::Notification,
    repair::{
        self, AutomaticStep, Initiator, RepairEntry, RepairOutcome, RepairPlan, RepairRecord,
    },
    scheduler::CheckStateReader,
};

const MAX_RECORD_COUNT: usize = 1000;
/// The wait after a first automatic attempt, in check intervals.
const BACKOFF_INTERVAL_COUNT: u32 = 2;
/// The wait after an attempt that was declined, in check intervals.
const DECLINED_INTERVAL_COUNT: u32 = 10;

/// The repair state that is not stored.
pub(super) struct RepairManager {
    pub client: RepairClient,
    /// At most one.
    pub automatic_tasks: JoinSet<(RepairPlan, RepairEntry)>,
    /// When each finding whose automatic repair was declined may be tried again.
    retry_times: HashMap<FindingKey, Instant>,
    next_selection_at: Instant,
}

impl RepairManager {
    pub fn new(client: RepairClient) -> Self {
        Self {
            client,
            automatic_tasks: JoinSet::new(),
            retry_times: HashMap::new(),
            next_selection_at: Instant::now(),
        }
    }
}

impl Engine {
    pub(super) async fn handle_repair_command(&mut self, command: RepairCommand) {
        match command {
            RepairCommand::GetContexts(key, sender) => {
                drop(sender.send((self.plan_context.clone(), self.build_repair_context(key))))
            }
            RepairCommand::LoadRecord(id, sender) => {
                drop(sender.send(self.state.machine_state.repairs.get(&id).cloned()))
            }
            RepairCommand::SaveRecord(record, event, sender) => {
                self.store_repair(*record, event);
                sender.send(self.state.commit().await).ok();
            }
        }
    }

    fn build_repair_context(&self, key: FindingKey) -> RunContext {
        let timeout = TimeoutClass::Local.get_default_timeout();
        RunContext {
            resources: self.resources.clone(),
            key,
            now: self.resources.clock.now(),
            is_on_demand: true,
            is_named: false,
            is_forced: false,
            allow_disruptive: false,
            deadline: Instant::now() + timeout,
            connect_timeout: timeout,
            // These tell a stop from a crash, and which passwords were rejected.
            states: [ids::SERVICES_HEALTH, ids::CREDENTIALS_VALID]
                .into_iter()
                .flat_map(|check| self.state.findings.load_states(check))
                .collect(),
        }
    }

    fn store_repair(&mut self, record: RepairRecord, event: Option<String>) {
        if let Some(summary) = event {
            tracing::info!("{summary}");
            let event = Event::new(EventKind::Repair, summary, Timestamp::now());
            self.state.history.record_event(event.with_service(record.key.service.as_deref()));
        }
        let records = &mut self.state.machine_state.repairs;
        records.insert(record.id.clone(), record);
        if records.len() > MAX_RECORD_COUNT
            && let Some(oldest_id) = records
                .values()
                .min_by_key(|record| record.started_at)
                .map(|record| record.id.clone())
        {
            records.remove(&oldest_id);
        }
    }

    /// Reports how far each repair got that an earlier process did not finish.
    pub(super) fn close_interrupted_repairs(&mut self) {
        let interrupted =
            self.state.machine_state.repairs.values().filter(|record| record.outcome.is_none());
        for record in Vec::from_iter(interrupted.cloned()) {
            let headline = format!("{} was interrupted", record.format_label());
            let progress = record.describe_progress();
            tracing::warn!("{headline}. {progress}");
            self.announce_repair(
                &record.key,
                Severity::Critical,
                false,
                &format!("{} (interrupted)", record.description),
                &progress,
            );
            self.store_repair(
                RepairRecord { outcome: Some(RepairOutcome::Failed), ..record },
                Some(format!("{headline}. {progress}")),
            );
        }
    }

    /// Starts the next automatic repair, or announces that the attempts at one are used up.
    pub(super) fn advance_automatic_repairs(&mut self) {
        let loaded_config = self.plan_context.loaded_config.clone();
        let (check_ids, interval) =
            (&loaded_config.config.repair.automatic, loaded_config.config.interval.0);
        let now = Instant::now();
        if check_ids.is_empty()
            || !self.repairs.automatic_tasks.is_empty()
            || now < self.repairs.next_selection_at
        {
            return;
        }
        // A snapshot of many findings is too expensive for every tick.
        self.repairs.next_selection_at = now + interval.min(Duration::from_secs(5));
        self.repairs.retry_times.retain(|_, retry_at| *retry_at > now);
        let is_eligible = |key: &FindingKey| {
            check_ids.iter().any(|id| **id == *key.check)
                && !self.repairs.retry_times.contains_key(key)
        };
        let snapshot = self.state.findings.take_snapshot(Timestamp::now());
        match repair::select_automatic_step(
            &snapshot,
            self.state.machine_state.repairs.values(),
            is_eligible,
            interval.saturating_mul(BACKOFF_INTERVAL_COUNT),
        ) {
            Some(AutomaticStep::Attempt(plan)) => {
                let client = self.repairs.client.clone();
                self.repairs.automatic_tasks.spawn(async move {
                    let entry = client.run_plan(&plan, Initiator::Automatic).await;
                    (plan, entry)
                });
            }
            Some(AutomaticStep::GiveUp(plan, record_id, attempt_count)) => {
                self.give_up_repair(&plan, &record_id, attempt_count)
            }
            None => {}
        }
    }

    fn give_up_repair(&mut self, plan: &RepairPlan, record_id: &str, attempt_count: usize) {
        let Some(record) = self.state.machine_state.repairs.get(record_id).cloned() else { return };
        let headline =
            format!("Gave up after {attempt_count} attempts: {}", plan.describe_change());
        let text = format!(
            "{}. No further attempt is made until this is fixed. `stackproof history` shows each attempt",
            plan.problem
        );
        self.announce_repair(&plan.key, plan.severity, false, &headline, &text);
        let event = format!(
            "Automatic repair gave up after {attempt_count} attempts ({})",
            plan.describe_change()
        );
        self.store_repair(RepairRecord { has_given_up: true, ..record }, Some(event));
    }

    pub(super) fn finish_automatic_repair(&mut self, plan: RepairPlan, entry: &RepairEntry) {
        if entry.outcome == RepairOutcome::Declined {
            tracing::info!(
                repair = plan.describe_change(),
                reason = entry.message,
                "automatic repair declined"
            );
            let delay = self
                .plan_context
                .loaded_config
                .config
                .interval
                .0
                .saturating_mul(DECLINED_INTERVAL_COUNT);
            self.repairs
                .retry_times
                .insert(plan.key, Instant::now() + delay.min(Duration::from_hours(24)));
        } else {
            let headline = format!("{} ({})", plan.describe_change(), entry.outcome.as_str());
            self.announce_repair(
                &plan.key,
                plan.severity,
                entry.outcome == RepairOutcome::Fixed,
                &headline,
                &format!("{}. {}", plan.problem, entry.message),
            );
        }
    }

    /// Queues a message for each channel that gets the alerts of the finding `key`.
    fn announce_repair(
        &mut self,
        key: &FindingKey,
        severity: Severity,
        is_fixed: bool,
        headline: &str,
        text: &str,
    ) {
        let now = Timestamp::now();
        let announcement = Notification::new_repair(
            key,
            severity,
            is_fixed,
            headline,
            text,
            &self.rule_manager.identity,
            now,
        );
        self.state
            .dispatcher
            .enqueue_announcement(&announcement, &self.plan_context.loaded_config.config.alerting);
        self.delivery_manager.mark_dirty();
    }
}
