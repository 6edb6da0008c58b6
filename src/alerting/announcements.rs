//! Queues the notifications that belong to no alert: weekly summaries, and announcements of repairs.

use std::time::Duration;

use jiff::Timestamp;

use super::{Dispatcher, routing::is_routed_to};
use crate::{
    config::AlertingConfig,
    notify::{ChannelConfig, ExternalIdentity, Notification, NotifyReason, QueuedNotification},
    util::duration_between,
};

/// Setting the clock back by less than this does not repeat a summary. After a longer jump, the
/// schedule restarts.
const MAX_CLOCK_CORRECTION: Duration = Duration::from_hours(6 * 24);

/// The oldest are dropped above this, while a channel is down.
const MAX_ANNOUNCEMENT_COUNT: usize = 50;

/// Returns the entry of `notification`, tagged with its key.
fn to_queued(notification: &Notification) -> Option<QueuedNotification> {
    let (_, queued) = notification.entries.first()?;
    Some(QueuedNotification { notification_key: Some(notification.key.clone()), ..queued.clone() })
}

impl Dispatcher {
    /// Returns the names of the channels whose summary is due at `now`. A channel's first is due at
    /// its first scheduled time after it was configured.
    pub fn list_due_summaries(&mut self, config: &AlertingConfig, now: Timestamp) -> Vec<String> {
        let mut due_names = Vec::new();
        for channel in &config.channels {
            self.update_channel_state(channel.name(), |state| {
                let is_plausible =
                    |&at: &Timestamp| duration_between(now, at) < MAX_CLOCK_CORRECTION;
                let summarized_at = state.summarized_at.filter(is_plausible).unwrap_or(now);
                let due_at = channel.find_next_summary(summarized_at);
                state.summarized_at = due_at.map(|_| summarized_at);
                due_names.extend(due_at.filter(|&at| at <= now).map(|_| channel.name().to_owned()));
            });
        }
        due_names
    }

    /// Queues `summary` for `channel`, in place of any that has not been delivered.
    pub fn enqueue_summary(&mut self, channel: &str, summary: &Notification, now: Timestamp) {
        self.update_channel_state(channel, |state| {
            state.summarized_at = Some(now);
            state.announcements.retain(|queued| queued.reason != NotifyReason::Summary);
            state.announcements.extend(to_queued(summary));
        });
    }

    /// Queues `announcement` for each channel that its labels are routed to. Alertmanager is left out,
    /// because it would follow each with a recovery that nobody observed.
    pub fn enqueue_announcement(&mut self, announcement: &Notification, config: &AlertingConfig) {
        let Some(queued) = to_queued(announcement) else { return };
        let is_recipient = |channel: &&ChannelConfig| {
            !channel.is_alertmanager() && is_routed_to(channel, &queued.alert.labels, config)
        };
        for channel in config.channels.iter().filter(is_recipient) {
            self.update_channel_state(channel.name(), |state| {
                state.announcements.push(queued.clone());
                state
                    .announcements
                    .drain(..state.announcements.len().saturating_sub(MAX_ANNOUNCEMENT_COUNT));
            });
        }
    }

    pub(super) fn get_next_announcement(
        &self,
        channel: &str,
        identity: &ExternalIdentity,
    ) -> Option<Notification> {
        let queued = self.channel_states.get(channel)?.announcements.first()?.clone();
        let key = queued.notification_key.clone()?;
        Some(Notification::new(key.clone(), vec![(key, queued)], identity.clone()))
    }
}
