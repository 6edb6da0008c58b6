//! Connects rule evaluation to delivery. No notification is sent before it is stored.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::{Instant, timeout_at};

use super::{Engine, list_triggered_keys};
use crate::{
    checks::Trigger,
    daemon::{
        EngineResponse, RequestError,
        delivery::{self, DeliveryResult},
        handle::ResponseSender,
        rule_manager::RuleManagerEvent,
    },
    model::AlertingStatus,
    notify::Notification,
    report::summary::format_weekly_summary,
    util::format_unknown_name,
};

/// How long shutdown waits for deliveries in flight, which would otherwise be sent twice.
const SHUTDOWN_DELIVERY_TIMEOUT: Duration = Duration::from_secs(3);

/// The name and test result of each channel, and the sender for the response.
pub(super) type ChannelTestResults = (Vec<(String, Result<(), String>)>, ResponseSender);

impl Engine {
    pub(super) async fn handle_rule_event(&mut self, event: RuleManagerEvent) {
        match event {
            RuleManagerEvent::Due => {
                self.state.findings.has_alert_changes = false;
                let status_snapshot = self.get_status().await;
                self.rule_manager.start_evaluation(status_snapshot, self.scheduler.plan().clone());
            }
            RuleManagerEvent::Evaluated(evaluation) => {
                self.rule_manager.apply_evaluation(evaluation, &mut self.state.dispatcher);
                self.enqueue_due_summaries().await;
                self.delivery_manager.mark_dirty();
                self.dispatch_deliveries().await;
            }
        }
    }

    /// Evaluates the rules early while an outage is spreading, so that its later alerts join the
    /// notification that is waiting for `group_wait`.
    pub(super) fn evaluate_spreading_outage(&mut self) {
        let has_waiting_notification = || {
            self.alerting_status.borrow().channels.values().any(|status| status.pending_count > 0)
        };
        if self.state.findings.has_alert_changes && has_waiting_notification() {
            self.rule_manager.evaluate_now();
        }
    }

    async fn enqueue_due_summaries(&mut self) {
        let now = Timestamp::now();
        let channels = self
            .state
            .dispatcher
            .list_due_summaries(&self.plan_context.loaded_config.config.alerting, now);
        if channels.is_empty() {
            return;
        }
        let (status_snapshot, history) = self.get_history().await;
        let (headline, text) = format_weekly_summary(&status_snapshot.snapshot, &history);
        let summary = Notification::new_summary(&headline, &text, &self.rule_manager.identity, now);
        channels
            .iter()
            .for_each(|channel| self.state.dispatcher.enqueue_summary(channel, &summary, now));
    }

    pub(super) async fn handle_delivery_result(&mut self, delivery_result: DeliveryResult) {
        self.delivery_manager.handle_delivery_result(
            delivery_result,
            &mut self.state.dispatcher,
            &self.plan_context.loaded_config,
        );
        self.dispatch_deliveries().await;
    }

    /// Commits pending changes, and starts the deliveries that are due.
    pub(super) async fn dispatch_deliveries(&mut self) {
        let deliveries = self.delivery_manager.collect_due_deliveries(
            &mut self.state.dispatcher,
            &self.plan_context.loaded_config.config.alerting,
            &self.rule_manager.identity,
        );
        self.state.commit_if_changed().await;
        deliveries.into_iter().for_each(|delivery| {
            self.delivery_manager.start_delivery(delivery, &self.rule_manager.identity)
        });
        self.publish_alerting_status();
    }

    /// Waits up to `SHUTDOWN_DELIVERY_TIMEOUT` for the deliveries in flight, and starts no others.
    pub(super) async fn finish_deliveries(&mut self) {
        let deadline = Instant::now() + SHUTDOWN_DELIVERY_TIMEOUT;
        while let Ok(Some(delivery_result)) =
            timeout_at(deadline, self.delivery_manager.next_result()).await
        {
            self.delivery_manager.handle_delivery_result(
                delivery_result,
                &mut self.state.dispatcher,
                &self.plan_context.loaded_config,
            );
        }
    }

    /// Publishes the alerting status, and reruns the alerting checks whose result it changes.
    pub(super) fn publish_alerting_status(&mut self) {
        let current = AlertingStatus {
            channels: self.delivery_manager.get_channel_statuses(
                &self.state.dispatcher,
                &self.plan_context.loaded_config.config.alerting,
            ),
            open_ticket_count: self.state.dispatcher.count_open_tickets(),
            ..self.rule_manager.status.clone()
        };
        let previous = self.alerting_status.send_replace(current);
        let current = self.alerting_status.borrow();
        let is_last_delivery_ok = |status: &AlertingStatus, name| {
            Some(status.channels.get(name)?.last_result.as_ref()?.is_ok())
        };
        for name in current.channels.keys().filter(|&name| {
            is_last_delivery_ok(&previous, name) != is_last_delivery_ok(&current, name)
        }) {
            for key in list_triggered_keys(self.state.checks, Trigger::ChannelStatus) {
                self.scheduler.schedule_within(&key.with_subject(name), Duration::ZERO);
            }
        }
        if (previous.rule_errors.len(), previous.is_evaluated)
            != (current.rule_errors.len(), current.is_evaluated)
        {
            for key in list_triggered_keys(self.state.checks, Trigger::RuleStatus) {
                self.scheduler.schedule_within(&key, Duration::ZERO);
            }
        }
    }

    /// Starts a test of the destination `name`, or of all destinations if it is `None`.
    pub(super) fn test_channels(&mut self, name: Option<String>, response_sender: ResponseSender) {
        let destinations =
            || self.plan_context.loaded_config.config.alerting.list_destination_names();
        let selected_names = destinations()
            .filter(|destination| name.as_deref().is_none_or(|name| name == *destination));
        let selected_names: Vec<_> = selected_names.map(String::from).collect();
        if selected_names.is_empty() {
            let message = name.map_or("no channel is configured".into(), |name| {
                format_unknown_name("channel", &name, destinations())
            });
            response_sender.send(EngineResponse::Error(RequestError::Invalid(message))).ok();
            return;
        }
        let test = delivery::test_destinations(
            selected_names,
            self.plan_context.loaded_config.clone(),
            self.rule_manager.identity.clone(),
        );
        self.channel_tests.spawn(async { (test.await, response_sender) });
    }

    pub(super) async fn report_channel_tests(
        &mut self,
        (results, response_sender): ChannelTestResults,
    ) {
        // A failed test is not retried, so its finding would never resolve. Only the response
        // reports it.
        for (name, _) in results.iter().filter(|(_, result)| result.is_ok()) {
            self.state.dispatcher.record_delivery_result(name, Ok(()));
            self.delivery_manager.clear_backoff(name);
        }
        self.state.commit_if_changed().await;
        self.publish_alerting_status();
        response_sender.send(EngineResponse::ChannelTestResults(results)).ok();
    }
}
