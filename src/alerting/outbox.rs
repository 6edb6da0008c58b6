//! Groups pending notifications for delivery and records the results.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Dispatcher,
    lifecycle::{ChannelQueue, has_elapsed},
};
use crate::{
    config::AlertingConfig,
    model::{ChannelStatus, Severity},
    notify::{
        AlertData, ChannelConfig, ExternalIdentity, HEARTBEAT_ALERT_NAME, Notification,
        NotifyReason, QueuedNotification,
    },
    rules::AlertState,
    util::duration_between,
};

/// Maximum number of pending notifications per channel. Those of firing alerts are never dropped.
const MAX_PENDING_COUNT: usize = 10_000;

/// How long a removed channel's queue is kept, so that loading a partly saved configuration file
/// loses nothing.
const REMOVED_CHANNEL_RETENTION: Duration = Duration::from_hours(24);

/// Persistent state of one channel.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct ChannelState {
    /// The result of the last delivery.
    pub last_result: Option<Result<(), String>>,
    /// When the channel was last sent a new warning.
    warned_at: Option<Timestamp>,
    /// The number of notifications created, which makes their keys unique.
    notification_count: u64,
    dropped_count: u64,
    removed_at: Option<Timestamp>,
    /// Identifies the channel across a change of its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    destination_id: Option<String>,
    /// When the last weekly summary was created or, before the first, when it was configured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summarized_at: Option<Timestamp>,
    /// The weekly summary and the announcements of repairs that have not been delivered, oldest first.
    /// Each has its `notification_key`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub announcements: Vec<QueuedNotification>,
}

impl QueuedNotification {
    /// Whether this entry is a non-critical first notification or escalation, to which the cooldown
    /// applies.
    pub(super) fn is_new_warning(&self) -> bool {
        // The cooldown must not delay an outage or a raised impact, such as data at risk.
        (self.reason.is_initial()
            || (self.reason == NotifyReason::Escalated
                && self.alert.labels.get("impact").is_empty()))
            && self.alert.severity() < Severity::Critical
            && !self.alert.is_outage
    }
}

/// The entries that may share a notification, so that its title applies to all of them.
#[derive(Clone, Copy, PartialEq)]
enum GroupKind {
    Firing,
    Resolved,
    /// Every entry of each queue.
    Digest,
    /// One entry whose content the channel has rejected.
    Rejected,
}

impl Dispatcher {
    /// Returns the notification due on `channel`, if any.
    ///
    /// Its entries are tagged with its key, so the same notification is returned until it is
    /// delivered, even across a restart.
    pub fn prepare_next_notification(
        &mut self,
        channel: &ChannelConfig,
        config: &AlertingConfig,
        identity: &ExternalIdentity,
        now: Timestamp,
    ) -> Option<Notification> {
        let name = channel.name();
        let in_flight_key =
            self.iter_queue_heads(name).find_map(|(_, _, queued)| queued.notification_key.clone());
        let Some(key) = in_flight_key.or_else(|| self.create_group(channel, config, identity, now))
        else {
            return self.get_next_announcement(name, identity);
        };
        self.update_notification(name, &key, |queued| {
            !std::mem::replace(&mut queued.may_be_delivered, true)
        });
        let mut entries = Vec::new();
        for (lifecycle_key, channel_queue, _) in self.iter_queue_heads(name) {
            let grouped = channel_queue
                .pending
                .iter()
                .filter(|queued| queued.notification_key.as_ref() == Some(&key));
            entries.extend(grouped.map(|queued| (lifecycle_key.clone(), queued.clone())));
        }
        Some(Notification::new(key, entries, identity.clone()))
    }

    /// Groups the entries that are not held once the oldest has waited for `group_wait`. Returns the
    /// new notification's key.
    fn create_group(
        &mut self,
        channel: &ChannelConfig,
        config: &AlertingConfig,
        identity: &ExternalIdentity,
        now: Timestamp,
    ) -> Option<String> {
        let name = channel.name();
        let classify = |channel_queue: &ChannelQueue, queued: &QueuedNotification| match queued {
            QueuedNotification { was_rejected: true, .. } => GroupKind::Rejected,
            _ if channel.digest.is_some() && !channel_queue.has_critical_entry() => {
                GroupKind::Digest
            }
            _ if queued.reason.resolution_info().is_some() => GroupKind::Resolved,
            _ => GroupKind::Firing,
        };
        let mut eligible: Vec<_> = self
            .iter_queue_heads(name)
            .filter(|(_, channel_queue, _)| channel_queue.find_hold(channel, config, now).is_none())
            .map(|(lifecycle_key, channel_queue, queued)| {
                (classify(channel_queue, queued), queued.queued_at, lifecycle_key)
            })
            .collect();
        eligible.sort_by_key(|&(kind, queued_at, _)| (kind == GroupKind::Rejected, queued_at));
        let &(group_kind, ..) = eligible
            .first()
            .filter(|(_, queued_at, _)| has_elapsed(config.group_wait.0, *queued_at, now))?;
        let members = eligible.into_iter().filter(|(kind, ..)| *kind == group_kind);
        let members = members.take(if group_kind == GroupKind::Rejected {
            1
        } else {
            channel.get_max_group_size()
        });
        let lifecycle_keys: Vec<_> =
            members.map(|(.., lifecycle_key)| lifecycle_key.clone()).collect();

        let sequence_number = self
            .channel_states
            .get(name)
            .map_or(0, |state| state.notification_count)
            .wrapping_add(1);
        self.update_channel_state(name, |state| state.notification_count = sequence_number);
        let key = identity.compute_fingerprint([name, &format!("{sequence_number} {now}")]);
        let is_digest = group_kind == GroupKind::Digest;
        for lifecycle_key in &lifecycle_keys {
            let channel_queue = self.get_channel_queue_mut(lifecycle_key, name)?;
            let is_new_warning = channel_queue.pending.front()?.is_new_warning();
            if is_new_warning {
                channel_queue.warned_at = Some(now);
            }
            for queued in
                channel_queue.pending.iter_mut().take(if is_digest { usize::MAX } else { 1 })
            {
                queued.notification_key = Some(key.clone());
                queued.is_in_digest = is_digest;
            }
            if is_new_warning {
                self.update_channel_state(name, |state| state.warned_at = Some(now));
            }
        }
        Some(key)
    }

    /// Moves the queues and counters of each renamed channel to its new name. Returns the new
    /// name for each old one.
    pub fn migrate_renamed_channels(
        &mut self,
        config: &AlertingConfig,
    ) -> BTreeMap<String, String> {
        let destination_ids: BTreeMap<_, _> = config
            .channels
            .iter()
            .map(|channel| (channel.name(), channel.get_destination_id()))
            .collect();
        let is_unchanged = |name: &str| {
            self.channel_states
                .get(name)
                .is_some_and(|state| state.destination_id.as_ref() == destination_ids.get(name))
        };
        let mut new_names = BTreeMap::new();
        for (name, destination_id) in destination_ids.iter().filter(|(name, _)| !is_unchanged(name))
        {
            let old_entry = self.channel_states.iter().find(|(old_name, state)| {
                state.destination_id.as_ref() == Some(destination_id)
                    && !is_unchanged(old_name)
                    && !new_names.contains_key(*old_name)
            });
            new_names.extend(old_entry.map(|(old_name, _)| (old_name.clone(), name.to_string())));
        }

        // All entries are removed before any is inserted, because two channels may swap names.
        let moved_states: Vec<_> = new_names
            .iter()
            .filter_map(|(old_name, name)| {
                Some((name.clone(), self.channel_states.get(old_name)?.clone()))
            })
            .collect();
        self.channel_states.retain(|name, _| !new_names.contains_key(name));
        for (name, state) in moved_states {
            self.channel_states.insert(name, state);
        }
        self.lifecycles.update_all(|_, lifecycle| {
            let moved_queues: Vec<_> = new_names
                .iter()
                .filter_map(|(old_name, name)| {
                    Some((name.clone(), lifecycle.channel_queues.remove(old_name)?))
                })
                .collect();
            let has_changed = !moved_queues.is_empty();
            lifecycle.channel_queues.extend(moved_queues);
            has_changed
        });
        for (name, destination_id) in destination_ids {
            self.update_channel_state(name, |state| {
                let previous_id = state.destination_id.replace(destination_id);
                // A delivery to another destination proves nothing about this one.
                let has_changed = previous_id.is_some() && previous_id != state.destination_id;
                state.last_result.take_if(|result| has_changed && result.is_ok());
            });
        }
        new_names
    }

    /// Removes the notification with `notification_key` from the outbox.
    pub fn mark_delivered(&mut self, channel: &str, notification_key: &str) {
        let is_delivered = |queued: &mut QueuedNotification| {
            queued.notification_key.as_deref() == Some(notification_key)
        };
        self.lifecycles.update_all(|_, lifecycle| {
            lifecycle.channel_queues.get_mut(channel).is_some_and(|channel_queue| {
                std::iter::from_fn(|| channel_queue.pending.pop_front_if(is_delivered)).count() > 0
            })
        });
        self.update_channel_state(channel, |state| {
            state.announcements.retain_mut(|queued| !is_delivered(queued))
        });
    }

    /// Records that a notification was definitely not delivered. It keeps its key for the retry.
    pub fn mark_undelivered(&mut self, channel: &str, notification_key: &str) {
        self.update_notification(channel, notification_key, |queued| {
            std::mem::take(&mut queued.may_be_delivered)
        });
    }

    /// Splits a notification whose content `channel` rejected, so that it blocks no other.
    pub fn mark_rejected(&mut self, channel: &str, notification_key: &str, now: Timestamp) {
        self.update_notification(channel, notification_key, |queued| {
            queued.notification_key = None;
            queued.may_be_delivered = false;
            queued.was_rejected = true;
            queued.queued_at = now;
            true
        });
        // A rejected announcement would block the others, and the heartbeat.
        self.update_channel_state(channel, |state| {
            state
                .announcements
                .retain(|queued| queued.notification_key.as_deref() != Some(notification_key));
        });
    }

    /// Calls `update` on each entry of the notification `notification_key`. `update` returns whether
    /// it changed the entry.
    fn update_notification(
        &mut self,
        channel: &str,
        notification_key: &str,
        mut update: impl FnMut(&mut QueuedNotification) -> bool,
    ) {
        self.lifecycles.update_all(|_, lifecycle| {
            let entries = lifecycle
                .channel_queues
                .get_mut(channel)
                .into_iter()
                .flat_map(|channel_queue| &mut channel_queue.pending);
            let grouped = entries
                .filter(|queued| queued.notification_key.as_deref() == Some(notification_key));
            grouped.fold(false, |has_changed, queued| update(queued) | has_changed)
        });
    }

    /// Records the `result` of the last delivery on `channel`.
    pub fn record_delivery_result(&mut self, channel: &str, result: Result<(), String>) {
        self.update_channel_state(channel, |state| state.last_result = Some(result));
    }

    /// Builds the heartbeat notification if its rule is firing. Heartbeats are never queued.
    pub fn build_heartbeat(
        &self,
        identity: &ExternalIdentity,
        now: Timestamp,
    ) -> Option<Notification> {
        let alert = self.alerts().find(|alert| {
            alert.labels.get("alertname") == HEARTBEAT_ALERT_NAME
                && alert.state == AlertState::Firing
        })?;
        let alert_data = AlertData {
            labels: alert.labels.clone(),
            annotations: alert.annotations.clone(),
            started_at: alert.active_at,
            is_outage: false,
        };
        Some(Notification::new_standalone(NotifyReason::Heartbeat, alert_data, identity, now))
    }

    /// Returns the stored status of `channel`. The caller adds the delivery counts.
    pub fn get_channel_status(&self, channel: &str) -> ChannelStatus {
        let ChannelState { last_result, dropped_count, .. } =
            self.channel_states.get(channel).cloned().unwrap_or_default();
        let pending_count = self
            .iter_queue_heads(channel)
            .map(|(_, channel_queue, _)| channel_queue.pending.len())
            .sum();
        ChannelStatus { last_result, pending_count, dropped_count, ..ChannelStatus::default() }
    }

    /// Drops resolved, unsent notifications from queues over their limit, and the queues of
    /// channels removed more than `REMOVED_CHANNEL_RETENTION` ago.
    pub(super) fn enforce_outbox_limits(&mut self, config: &AlertingConfig, now: Timestamp) {
        for channel in config.list_destination_names() {
            let mut excess_count =
                self.get_channel_status(channel).pending_count.saturating_sub(MAX_PENDING_COUNT);
            let mut dropped_count = 0;
            self.lifecycles.update_all(|_, lifecycle| {
                let channel_queue = lifecycle
                    .channel_queues
                    .get_mut(channel)
                    .filter(|channel_queue| excess_count > 0 || channel_queue.is_over_capacity());
                let count =
                    channel_queue.map_or(0, |channel_queue| channel_queue.drop_oldest_period());
                excess_count = excess_count.saturating_sub(count);
                dropped_count += count as u64;
                count > 0
            });
            self.update_channel_state(channel, |state| {
                state.dropped_count = state.dropped_count.saturating_add(dropped_count);
                state.removed_at = None;
            });
        }
        self.channel_states.update_all(|name, state| {
            let is_newly_removed = state.removed_at.is_none()
                && config.list_destination_names().all(|destination| destination != name);
            if is_newly_removed {
                state.removed_at = Some(now);
            }
            is_newly_removed
        });
        self.channel_states.retain(|_, state| {
            state.removed_at.is_none_or(|removed_at| {
                duration_between(removed_at, now) < REMOVED_CHANNEL_RETENTION
            })
        });
        self.lifecycles.update_all(|_, lifecycle| {
            lifecycle
                .channel_queues
                .extract_if(.., |name, _| !self.channel_states.contains_key(name))
                .count()
                > 0
        });
    }

    /// Yields the lifecycle key, queue and first entry of each non-empty queue of `channel`.
    fn iter_queue_heads(
        &self,
        channel: &str,
    ) -> impl Iterator<Item = (&String, &ChannelQueue, &QueuedNotification)> {
        self.lifecycles.iter().filter_map(move |(key, lifecycle)| {
            let channel_queue = lifecycle.channel_queues.get(channel)?;
            Some((key, &**channel_queue, channel_queue.pending.front()?))
        })
    }

    fn get_channel_queue_mut(
        &mut self,
        lifecycle_key: &str,
        channel: &str,
    ) -> Option<&mut ChannelQueue> {
        self.lifecycles.get_mut(lifecycle_key)?.channel_queues.get_mut(channel).map(Box::as_mut)
    }

    pub(super) fn update_channel_state(
        &mut self,
        channel: &str,
        update: impl FnOnce(&mut ChannelState),
    ) {
        let mut state = self.channel_states.get(channel).cloned().unwrap_or_default();
        update(&mut state);
        if self.channel_states.get(channel) != Some(&state) {
            self.channel_states.insert(channel.to_owned(), state);
        }
    }
}
