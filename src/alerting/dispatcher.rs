//! Persistent alerting state, updated after each rule evaluation. The time is always a parameter.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{
    EvaluationResult, Ticket, TicketEntry,
    evaluation::{self, FLAPPING_ALERT_NAME},
    lifecycle::AlertLifecycle,
    outbox::ChannelState,
    routing::is_routed_to,
};
use crate::{
    config::AlertingConfig,
    model::{FindingFilter, Severity},
    notify::{AlertData, ResolutionInfo},
    promql::Labels,
    rules::{Alert, AlertState},
    store::{DynTable, Table, TableSet},
    util::{compute_fingerprint, duration_between},
};

/// Alerts, their lifecycles with the outbox, and tickets. Each is derived from the one before it.
#[derive(Default)]
pub struct Dispatcher {
    /// The rule evaluator's state, restored after a restart.
    pub(super) alerts: Table<Alert>,
    pub(super) lifecycles: Table<AlertLifecycle>,
    pub(super) tickets: Table<Ticket>,
    pub(super) channel_states: Table<ChannelState>,
    /// The generated `instance` label, under the key `instance`.
    identity: Table<String>,
}

impl Dispatcher {
    /// Updates lifecycles, tickets and the outbox from `evaluation`.
    pub fn apply_evaluation(
        &mut self,
        evaluation: EvaluationResult,
        config: &AlertingConfig,
        now: Timestamp,
    ) {
        let firing = evaluation.collect_firing_alerts();
        self.lifecycles.update_all(|key, lifecycle| {
            let has_stopped_firing = lifecycle.resolved.is_none() && !firing.contains_key(key);
            let resolution = has_stopped_firing
                .then(|| {
                    evaluation.determine_resolution(
                        &lifecycle.alert.labels,
                        lifecycle.forgotten_at.is_some(),
                    )
                })
                .flatten();
            if let Some(resolution) = resolution {
                lifecycle.resolve(ResolutionInfo { at: now, resolution });
            }
            let has_dropped_notifications = evaluation.is_suppressed(&lifecycle.alert.labels)
                && lifecycle.drop_unsent_periods();
            // An evaluation whose snapshot predates `forget` still fires on the forgotten finding.
            let is_firing_again = |forgotten_at: &mut _| {
                firing.contains_key(key) && *forgotten_at < evaluation.snapshot.taken_at
            };
            let is_reactivated = lifecycle.forgotten_at.take_if(is_firing_again).is_some();
            resolution.is_some() || has_dropped_notifications || is_reactivated
        });
        let is_in_maintenance = |labels: &Labels| evaluation.is_in_maintenance(labels, config, now);
        for (key, alert) in firing {
            let is_firing =
                self.lifecycles.get(&key).is_some_and(|lifecycle| lifecycle.resolved.is_none());
            if is_firing || !is_in_maintenance(&alert.labels) {
                self.track_firing_alert(key, alert, is_firing, now);
            }
        }
        self.lifecycles.update_all(|_, lifecycle| {
            lifecycle.set_acknowledged(evaluation.is_acknowledged(&lifecycle.alert.labels), now)
        });
        self.update_tickets(config, is_in_maintenance, now);
        self.enqueue_notifications(config, is_in_maintenance, now);
        self.enforce_outbox_limits(config, now);
        self.lifecycles.retain(|_, lifecycle| !lifecycle.is_expired(config.cooldown.0, now));
        self.store_alerts(evaluation.alerts);
    }

    /// Marks the alerts whose findings match `filter` as forgotten, so that they do not resolve as
    /// recovered.
    pub fn mark_forgotten(&mut self, filter: &FindingFilter, now: Timestamp) {
        self.lifecycles.update_all(|_, lifecycle| {
            let finding = evaluation::get_finding_key(&lifecycle.alert.labels);
            let is_selected = lifecycle.resolved.is_none()
                && finding.is_some_and(|finding_key| filter.matches(&finding_key));
            lifecycle.forgotten_at = is_selected.then_some(now).or(lifecycle.forgotten_at);
            is_selected
        });
    }

    /// Creates, updates or restarts the lifecycle `key`. `is_firing` is whether it is unresolved.
    fn track_firing_alert(
        &mut self,
        key: String,
        alert: AlertData,
        is_firing: bool,
        now: Timestamp,
    ) {
        // If the finding has a lifecycle of its own, that already reports the flapping.
        let is_duplicate = alert.labels.get("alertname") == FLAPPING_ALERT_NAME
            && evaluation::get_finding_key(&alert.labels)
                .is_some_and(|finding| self.lifecycles.contains_key(&finding.id()));
        let has_same_labels = is_firing
            && self
                .lifecycles
                .get(&key)
                .is_some_and(|lifecycle| lifecycle.alert.labels == alert.labels);
        if has_same_labels && let Some(lifecycle) = self.lifecycles.get_mut_untracked(&key) {
            // Keep the old value if equal: queued notifications and the ticket share its
            // allocation.
            if lifecycle.alert != alert {
                lifecycle.alert = alert;
            }
        } else if let Some(lifecycle) = self.lifecycles.get_mut(&key) {
            if is_firing {
                lifecycle.update_alert(alert, now);
            } else {
                lifecycle.alert = alert;
                lifecycle.is_duplicate = is_duplicate;
                lifecycle.restart(now);
            }
        } else {
            let mut lifecycle = AlertLifecycle::new(alert, now);
            lifecycle.is_duplicate = is_duplicate;
            self.lifecycles.insert(key, lifecycle);
        }
    }

    /// Opens, closes and expires tickets. A ticket is open from the first critical alert of a
    /// lifecycle until the lifecycle resolves.
    fn update_tickets(
        &mut self,
        config: &AlertingConfig,
        is_in_maintenance: impl Fn(&Labels) -> bool,
        now: Timestamp,
    ) {
        for (key, AlertLifecycle { alert, resolved, .. }) in self.lifecycles.iter() {
            let is_open = self.tickets.get(key).is_some_and(|ticket| ticket.closed.is_none());
            if is_open
                && resolved.is_some()
                && let Some(ticket) = self.tickets.get_mut(key)
            {
                ticket.closed = *resolved;
            } else if !is_open
                && resolved.is_none()
                && alert.severity() == Severity::Critical
                && !is_in_maintenance(&alert.labels)
            {
                match self.tickets.get_mut(key) {
                    Some(ticket) => ticket.reopen(alert.clone(), now),
                    None => self.tickets.insert(key.clone(), Ticket::open(alert.clone(), now)),
                }
            }
        }
        let is_sync_enabled = config.tickets.issue_tracker.is_some();
        self.tickets.update_all(|_, ticket| {
            let should_start_sync =
                is_sync_enabled && ticket.closed.is_none() && ticket.issue_sync.is_none();
            if should_start_sync {
                ticket.issue_sync = Some(Default::default());
            }
            should_start_sync
        });
        self.tickets.retain(|_, ticket| {
            ticket.closed.is_none_or(|resolution_info| {
                duration_between(resolution_info.at, now) <= config.tickets.keep.0
            }) || (is_sync_enabled && ticket.needs_issue_sync())
        });
    }

    fn enqueue_notifications(
        &mut self,
        config: &AlertingConfig,
        is_in_maintenance: impl Fn(&Labels) -> bool,
        now: Timestamp,
    ) {
        self.lifecycles.update_all(|_, lifecycle| {
            let mut has_changed = lifecycle.expire_flapping(now) | lifecycle.enqueue_resolved(now);
            if lifecycle.resolved.is_none()
                && !lifecycle.is_duplicate
                && !is_in_maintenance(&lifecycle.alert.labels)
            {
                for channel in config.channels.iter().filter(|channel| !channel.is_alertmanager()) {
                    has_changed |= lifecycle.cancel_escalation(channel);
                    if is_routed_to(channel, &lifecycle.alert.labels, config)
                        && lifecycle.get_escalation_start(channel, now).is_none()
                    {
                        has_changed |=
                            lifecycle.enqueue_firing(channel.name(), config.repeat_interval.0, now);
                    }
                }
            }
            has_changed
        });
    }

    /// Replaces the stored alerts with `alerts`. An alert's value and annotations change with each
    /// evaluation, so only state changes are persisted.
    fn store_alerts(&mut self, alerts: Vec<Alert>) {
        let mut current_keys = BTreeSet::new();
        for alert in alerts {
            let key =
                compute_fingerprint(alert.labels.iter().flat_map(|(name, value)| [name, value]));
            // Two rules may produce the same labels. A firing alert takes precedence.
            if !current_keys.insert(key.clone()) && alert.state != AlertState::Firing {
                continue;
            }
            match self.alerts.get_mut_untracked(&key) {
                Some(stored)
                    if (stored.state, stored.active_at) == (alert.state, alert.active_at) =>
                {
                    *stored = alert
                }
                _ => self.alerts.insert(key, alert),
            }
        }
        self.alerts.retain(|key, _| current_keys.contains(key));
    }

    /// The alerts that are pending, firing or recently resolved.
    pub fn alerts(&self) -> impl Iterator<Item = &Alert> {
        self.alerts.values()
    }

    /// Returns all tickets, open ones first, then newest first.
    pub fn list_tickets(&self) -> Vec<TicketEntry> {
        let mut entries: Vec<_> =
            self.tickets.iter().map(|(key, ticket)| ticket.to_entry(key)).collect();
        entries
            .sort_by_key(|entry| (entry.resolved_at.is_some(), std::cmp::Reverse(entry.opened_at)));
        entries
    }

    pub fn count_open_tickets(&self) -> usize {
        self.tickets.values().filter(|ticket| ticket.closed.is_none()).count()
    }

    /// Returns the generated `instance` label, if this store has one.
    pub fn get_stored_instance(&self) -> Option<&str> {
        self.identity.get("instance").map(String::as_str)
    }

    /// Returns the `instance` label, generating it on first use. `hostname` alone is neither unique
    /// (two sites may use `nas`) nor stable in a container.
    pub fn get_or_create_instance(&mut self, hostname: &str, now: Timestamp) -> &str {
        if !self.identity.contains_key("instance") {
            let salt = compute_fingerprint([hostname, &now.as_nanosecond().to_string()]);
            self.identity.insert("instance".into(), format!("{hostname}-{}", &salt[..6]));
        }
        &self.identity["instance"]
    }
}

impl TableSet for Dispatcher {
    fn tables(&mut self) -> Vec<(&'static str, &mut dyn DynTable)> {
        vec![
            ("alert", &mut self.alerts),
            ("episode", &mut self.lifecycles),
            ("ticket", &mut self.tickets),
            ("channel", &mut self.channel_states),
            ("identity", &mut self.identity),
        ]
    }
}
