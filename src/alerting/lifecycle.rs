//! The lifecycle of one alert from firing to resolved, with its notification state per channel.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    model::{Impact, Severity},
    notify::{
        AlertData, ChannelConfig, NotifyReason, QueuedNotification, Resolution, ResolutionInfo,
    },
    promql::Labels,
};

/// An alert that starts this many times within `FLAP_WINDOW` is flapping.
const MIN_FLAP_START_COUNT: usize = 3;
const FLAP_WINDOW: Duration = Duration::from_hours(1);
/// Flapping ends after this long without a state change.
const FLAP_STABLE_DURATION: Duration = Duration::from_mins(30);
/// Maximum number of pending notifications per alert and channel.
const MAX_QUEUED_COUNT: usize = 8;

/// Whether `since` and `now` are at least `duration` apart. The difference is absolute, so that a
/// backward clock jump cannot extend a delay by years.
pub(super) fn has_elapsed(duration: Duration, since: Timestamp, now: Timestamp) -> bool {
    now.duration_since(since).unsigned_abs() >= duration
}

fn parse_impact(labels: &Labels) -> Option<Impact> {
    labels.get("impact").parse().ok()
}

/// Notification state of one alert on one channel.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct ChannelQueue {
    /// The last firing notification enqueued. `None` once the resolved notification is enqueued.
    last_notified: Option<NotificationLogEntry>,
    /// Undelivered notifications, oldest first.
    pub pending: VecDeque<QueuedNotification>,
    /// When this alert was last sent as a new warning, which starts its cooldown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warned_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct NotificationLogEntry {
    /// Labels of the most severe alert notified. The resolved notification must use the same.
    labels: Labels,
    /// Whether the severity has dropped since, so that a return to it is notified again.
    was_downgraded: bool,
    enqueued_at: Timestamp,
}

impl NotificationLogEntry {
    fn severity(&self) -> Severity {
        Severity::from_label(self.labels.get("severity"))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct AlertLifecycle {
    pub alert: AlertData,
    pub resolved: Option<ResolutionInfo>,
    /// Whether another alert reports the same problem, in which case this one is not notified.
    pub is_duplicate: bool,
    pub is_flapping: bool,
    /// When its finding was forgotten, unless it has been seen firing since.
    pub forgotten_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_acknowledged: bool,
    /// Since when the alert has fired unacknowledged at its severity. Escalation counts from here.
    #[serde(skip_serializing_if = "Option::is_none")]
    unacknowledged_since: Option<Timestamp>,
    /// When the alert recently started firing, oldest first, for flap detection.
    start_times: Vec<Timestamp>,
    /// Keyed by channel name. The values are boxed, because a map's node has room for eleven.
    pub channel_queues: BTreeMap<String, Box<ChannelQueue>>,
}

impl AlertLifecycle {
    pub fn new(alert: AlertData, now: Timestamp) -> Self {
        Self {
            alert,
            resolved: None,
            is_duplicate: false,
            is_flapping: false,
            forgotten_at: None,
            is_acknowledged: false,
            unacknowledged_since: Some(now),
            start_times: vec![now],
            channel_queues: BTreeMap::new(),
        }
    }

    /// Records that the alert fires again at `now`, and detects flapping.
    pub fn restart(&mut self, now: Timestamp) {
        self.start_times.retain(|&start| !has_elapsed(FLAP_WINDOW, start, now));
        self.start_times.drain(..self.start_times.len().saturating_sub(MIN_FLAP_START_COUNT));
        self.start_times.push(now);
        self.is_flapping |= self.start_times.len() >= MIN_FLAP_START_COUNT;
        self.resolved = None;
        self.restart_escalation(now);
    }

    /// Restarts the escalation delay, unless flapping would then postpone the escalation forever.
    fn restart_escalation(&mut self, now: Timestamp) {
        if !self.is_flapping {
            self.unacknowledged_since = Some(now);
        }
    }

    /// Sets whether the finding is acknowledged, and returns whether that has changed.
    pub fn set_acknowledged(&mut self, is_acknowledged: bool, now: Timestamp) -> bool {
        if self.is_acknowledged == is_acknowledged {
            return false;
        }
        self.is_acknowledged = is_acknowledged;
        self.unacknowledged_since = Some(now);
        for channel_queue in self.channel_queues.values_mut().filter(|_| is_acknowledged) {
            channel_queue
                .pending
                .retain(|queued| queued.reason != NotifyReason::Repeat || queued.may_be_delivered);
        }
        true
    }

    /// Returns since when the alert has waited to be escalated to `channel`, or `None` if that is
    /// no escalation step or has the alert.
    pub fn get_escalation_start(
        &self,
        channel: &ChannelConfig,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let delay = channel.escalate_after?;
        let since = self.unacknowledged_since.unwrap_or(self.alert.started_at);
        let is_notified = self
            .channel_queues
            .get(channel.name())
            .is_some_and(|channel_queue| channel_queue.last_notified.is_some());
        (!is_notified && (self.is_acknowledged || !has_elapsed(delay.0, since, now)))
            .then_some(since)
    }

    /// Cancels an acknowledged alert that is queued for the escalation step `channel`. Returns
    /// whether it did.
    pub fn cancel_escalation(&mut self, channel: &ChannelConfig) -> bool {
        let is_cancelled = self.is_acknowledged && channel.escalate_after.is_some();
        let Some(channel_queue) =
            self.channel_queues.get_mut(channel.name()).filter(|_| is_cancelled)
        else {
            return false;
        };
        let previous_count = channel_queue.pending.len();
        if channel_queue.pending.back().is_some_and(|queued| queued.reason.is_initial()) {
            channel_queue.cancel_unsent();
        }
        channel_queue.pending.len() < previous_count
    }

    /// Replaces the alert data with `alert`, whose labels differ. Alternating between two
    /// severities counts as flapping.
    pub fn update_alert(&mut self, alert: AlertData, now: Timestamp) {
        let was_downgraded = self.is_flapping
            || self.channel_queues.values().any(|channel_queue| {
                channel_queue
                    .last_notified
                    .as_ref()
                    .is_some_and(|last_notified| last_notified.was_downgraded)
            });
        if alert.severity() > self.alert.severity() {
            if was_downgraded {
                self.restart(now);
            }
            self.restart_escalation(now);
        }
        self.alert = alert;
        self.record_downgrade();
    }

    /// Sets `was_downgraded` on each channel that was notified of a higher severity, unless the
    /// alert is flapping.
    fn record_downgrade(&mut self) {
        let entries = self
            .channel_queues
            .values_mut()
            .filter_map(|channel_queue| channel_queue.last_notified.as_mut())
            .filter(|_| !self.is_flapping);
        entries.for_each(|last_notified| {
            last_notified.was_downgraded |= self.alert.severity() < last_notified.severity()
        });
    }

    pub fn resolve(&mut self, mut resolution_info: ResolutionInfo) {
        // A forgotten finding is otherwise indistinguishable from a recovered one.
        if self.forgotten_at.take().is_some() && resolution_info.resolution == Resolution::Recovered
        {
            resolution_info.resolution = Resolution::Forgotten;
        }
        // An operator action is not flapping, and is notified immediately.
        if !matches!(resolution_info.resolution, Resolution::Recovered | Resolution::Superseded) {
            self.reset_flapping();
        }
        if resolution_info.resolution == Resolution::Suppressed {
            self.channel_queues
                .values_mut()
                .for_each(|channel_queue| channel_queue.cancel_unsent());
        }
        self.resolved = Some(resolution_info);
    }

    /// Drops every completed firing period that was never sent. Returns whether any was dropped.
    pub fn drop_unsent_periods(&mut self) -> bool {
        let drop_periods = |channel_queue: &mut ChannelQueue| {
            std::iter::repeat_with(|| channel_queue.drop_oldest_period())
                .take_while(|&count| count > 0)
                .count()
        };
        self.channel_queues.values_mut().map(Box::as_mut).map(drop_periods).sum::<usize>() > 0
    }

    /// Clears `is_flapping` after `FLAP_STABLE_DURATION` without a change. Returns whether it did.
    pub fn expire_flapping(&mut self, now: Timestamp) -> bool {
        let changed_at = self
            .resolved
            .map(|resolution_info| resolution_info.at)
            .or(self.start_times.last().copied());
        let is_stable = self.is_flapping
            && changed_at
                .is_none_or(|last_change| has_elapsed(FLAP_STABLE_DURATION, last_change, now));
        if is_stable {
            self.reset_flapping();
            self.record_downgrade();
        }
        is_stable
    }

    fn reset_flapping(&mut self) {
        self.is_flapping = false;
        self.start_times.clear();
    }

    /// Enqueues the firing, escalation or repeat notification due on `channel`, if any, and returns
    /// whether it did. A zero `repeat_interval` disables repeats.
    pub fn enqueue_firing(
        &mut self,
        channel: &str,
        repeat_interval: Duration,
        now: Timestamp,
    ) -> bool {
        let severity = self.alert.severity();
        let channel_queue = self.channel_queues.entry(channel.to_owned()).or_default();
        let is_escalation = |last_notified: &NotificationLogEntry| {
            severity > last_notified.severity()
                || parse_impact(&self.alert.labels) > parse_impact(&last_notified.labels)
                || (last_notified.was_downgraded && severity == last_notified.severity())
        };
        if channel_queue.last_notified.as_ref().is_some_and(is_escalation) {
            // Cancel an unsent warning, which the critical notification would immediately follow.
            channel_queue.cancel_unsent();
        }
        let is_repeat_due = |last_notified: &NotificationLogEntry| {
            !repeat_interval.is_zero()
                && !self.is_acknowledged
                && has_elapsed(repeat_interval, last_notified.enqueued_at, now)
        };
        let (reason, labels) = match &channel_queue.last_notified {
            None if self.is_flapping => (NotifyReason::Flapping, &self.alert.labels),
            None => (NotifyReason::Firing, &self.alert.labels),
            Some(last_notified) if is_escalation(last_notified) => {
                (NotifyReason::Escalated, &self.alert.labels)
            }
            Some(last_notified)
                if is_repeat_due(last_notified) && channel_queue.pending.is_empty() =>
            {
                (NotifyReason::Repeat, &last_notified.labels)
            }
            Some(_) => return false,
        };
        channel_queue.last_notified = Some(NotificationLogEntry {
            labels: labels.clone(),
            was_downgraded: severity < Severity::from_label(labels.get("severity")),
            enqueued_at: now,
        });
        channel_queue.push_entry(QueuedNotification::new(reason, self.alert.clone(), now));
        true
    }

    /// Enqueues a resolved notification on each channel that has had a firing one. Returns whether
    /// any was enqueued.
    pub fn enqueue_resolved(&mut self, now: Timestamp) -> bool {
        let Some(resolution_info) = self.resolved.filter(|_| !self.is_flapping) else {
            return false;
        };
        let mut has_enqueued = false;
        for channel_queue in self.channel_queues.values_mut() {
            if let Some(NotificationLogEntry { labels, .. }) = channel_queue.last_notified.take() {
                let alert = AlertData { labels, ..self.alert.clone() };
                channel_queue.push_entry(QueuedNotification::new(
                    NotifyReason::Resolved(resolution_info),
                    alert,
                    now,
                ));
                has_enqueued = true;
            }
        }
        has_enqueued
    }

    /// Whether the alert has resolved, with no pending notification, no active `cooldown` and no
    /// start within `FLAP_WINDOW`.
    pub fn is_expired(&self, cooldown: Duration, now: Timestamp) -> bool {
        self.resolved.is_some()
            && self.channel_queues.values().all(|channel_queue| {
                channel_queue.last_notified.is_none() && channel_queue.pending.is_empty()
            })
            && self
                .channel_queues
                .values()
                .all(|channel_queue| !channel_queue.is_in_cooldown(cooldown, now))
            && self.start_times.iter().all(|&start| has_elapsed(FLAP_WINDOW, start, now))
    }
}

impl ChannelQueue {
    fn push_entry(&mut self, queued: QueuedNotification) {
        // Most queues never hold a second entry.
        self.pending.reserve_exact(1);
        self.pending.push_back(queued);
    }

    /// Removes the unsent notifications of the current firing period.
    fn cancel_unsent(&mut self) {
        let is_cancellable = |queued: &mut QueuedNotification| {
            !queued.may_be_delivered && queued.reason.resolution_info().is_none()
        };
        while let Some(queued) = self.pending.pop_back_if(is_cancellable) {
            if queued.reason.is_initial() {
                self.last_notified = None;
            }
        }
    }

    /// Whether another warning for this alert must wait.
    pub fn is_in_cooldown(&self, cooldown: Duration, now: Timestamp) -> bool {
        self.warned_at.is_some_and(|warned_at| !has_elapsed(cooldown, warned_at, now))
    }

    /// Whether the queue exceeds `MAX_QUEUED_COUNT`.
    pub fn is_over_capacity(&self) -> bool {
        self.pending.len() > MAX_QUEUED_COUNT
    }

    /// Drops the oldest completely unsent firing period, from its firing notification to its
    /// resolved one, so that a channel receives both or neither. Returns the number of
    /// notifications dropped.
    pub fn drop_oldest_period(&mut self) -> usize {
        let start = self
            .pending
            .iter()
            .position(|queued| queued.reason.is_initial() && !queued.may_be_delivered);
        let find_end = |start| {
            (start..self.pending.len())
                .find(|&index| self.pending[index].reason.resolution_info().is_some())
        };
        match start.and_then(|start| Some(start..=find_end(start)?)) {
            Some(range) => self.pending.drain(range).count(),
            None => 0,
        }
    }
}
