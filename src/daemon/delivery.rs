//! Sends the outbox to the channels and the issue tracker, with one delivery at a time per
//! destination, rate limiting and retry.

use std::{collections::BTreeMap, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::join_all};
use jiff::Timestamp;
use tokio::{task::JoinSet, time::Instant};
use tracing::Instrument;

use crate::{
    alerting::{
        Dispatcher, Ticket,
        issue_sync::{self, IssueSyncState},
    },
    client::redact,
    config::{AlertingConfig, IssueTrackerConfig, LoadedConfig},
    model::ChannelStatus,
    notify::{ChannelConfig, ExternalIdentity, Notification, NotifyError, PostableAlerts},
    util::truncate_chars,
};

const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_mins(1);
/// The first delay after a permanent error, such as a rejected login. It doubles up to `MAX_RETRY_AFTER`.
const MIN_PERMANENT_BACKOFF: Duration = Duration::from_mins(1);
/// The upper limit on a server's `Retry-After`.
const MAX_RETRY_AFTER: Duration = Duration::from_hours(1);
const MAX_ERROR_CHARS: usize = 300;
/// The number of consecutive failures after which a notification with rejected content yields to
/// others.
const MAX_REJECTION_COUNT: u32 = 3;

pub(super) enum Delivery {
    Notification(ChannelConfig, Notification),
    Alertmanager(ChannelConfig, PostableAlerts),
    /// The tracker, the ticket's key, and the ticket to sync.
    Ticket(IssueTrackerConfig, String, Box<Ticket>),
}

/// For a ticket, its key and the new sync state of its issue.
type IssueSyncResult = Option<(String, IssueSyncState)>;

pub(super) struct DeliveryResult {
    duration: Duration,
    /// Identifies the channel, which may have been renamed since the delivery started.
    delivery_id: u64,
    min_send_interval: Duration,
    /// The key of the delivered notification.
    notification_key: Option<String>,
    result: Result<IssueSyncResult, NotifyError>,
}

#[derive(Default)]
pub(super) struct DeliveryManager {
    /// Keyed by destination name.
    retry_states: BTreeMap<String, ChannelRetryState>,
    tasks: JoinSet<DeliveryResult>,
    last_delivery_id: u64,
}

#[derive(Default)]
struct ChannelRetryState {
    /// The delivery in flight.
    delivery_id: Option<u64>,
    /// The end of the rate limit or backoff delay.
    not_before: Option<Instant>,
    consecutive_failure_count: u32,
    sent_count: u64,
    failure_count: u64,
    attempted_at: Option<Timestamp>,
    heartbeat_at: Option<Instant>,
    /// The digest and send time of the last batch for an Alertmanager.
    last_batch: Option<(String, Instant)>,
    /// Whether the alerts may have changed since the last batch was built.
    is_dirty: bool,
}

impl ChannelRetryState {
    fn is_ready(&self) -> bool {
        self.delivery_id.is_none()
            && self.not_before.is_none_or(|instant| instant <= Instant::now())
    }

    /// Returns the next notification from the outbox or, if there is none, a heartbeat that is due.
    fn next_notification(
        &mut self,
        channel: &ChannelConfig,
        dispatcher: &mut Dispatcher,
        alerting_config: &AlertingConfig,
        identity: &ExternalIdentity,
    ) -> Option<Notification> {
        let now = Timestamp::now();
        dispatcher.prepare_next_notification(channel, alerting_config, identity, now).or_else(
            || {
                let interval = channel.heartbeat.0?;
                let is_due = self.consecutive_failure_count > 0
                    || self.heartbeat_at.is_none_or(|instant| instant.elapsed() >= interval);
                let heartbeat =
                    is_due.then(|| dispatcher.build_heartbeat(identity, now)).flatten()?;
                self.heartbeat_at = Some(Instant::now());
                Some(heartbeat)
            },
        )
    }

    /// Returns the alerts to post, if they changed or are due for a resend. Changes skip the
    /// backoff, because other instances of the cluster may be up.
    fn next_alert_batch(
        &mut self,
        channel: &ChannelConfig,
        dispatcher: &Dispatcher,
        alerting_config: &AlertingConfig,
        identity: &ExternalIdentity,
    ) -> Option<PostableAlerts> {
        let is_stale = self
            .last_batch
            .as_ref()
            .is_none_or(|(_, instant)| instant.elapsed() >= PostableAlerts::RESEND_INTERVAL);
        let is_due = self.is_ready() && (is_stale || self.consecutive_failure_count > 0);
        if self.delivery_id.is_some() || !(std::mem::take(&mut self.is_dirty) || is_due) {
            return None;
        }
        let alert_batch =
            dispatcher.build_postable_alerts(channel, alerting_config, identity, Timestamp::now());
        let has_changed =
            self.last_batch.as_ref().is_none_or(|(digest, _)| *digest != alert_batch.digest);
        (is_due || has_changed).then(|| {
            self.last_batch = Some((alert_batch.digest.clone(), Instant::now()));
            alert_batch
        })
    }
}

impl DeliveryManager {
    /// Records that the alerts may have changed.
    pub fn mark_dirty(&mut self) {
        self.retry_states.values_mut().for_each(|retry_state| retry_state.is_dirty = true);
    }

    /// Clears the backoff of `channel`, after a test has shown that it works.
    pub fn clear_backoff(&mut self, channel: &str) {
        if let Some(retry_state) =
            self.retry_states.get_mut(channel).filter(|state| state.consecutive_failure_count > 0)
        {
            retry_state.not_before = None;
        }
    }

    /// Applies `alerting_config` and clears every backoff, because a reload may have fixed a
    /// channel.
    pub fn reconfigure(&mut self, dispatcher: &mut Dispatcher, alerting_config: &AlertingConfig) {
        let new_names = dispatcher.migrate_renamed_channels(alerting_config);
        let renamed_states: Vec<_> = new_names
            .iter()
            .filter_map(|(old_name, name)| {
                Some((name.clone(), self.retry_states.remove(old_name)?))
            })
            .collect();
        self.retry_states.extend(renamed_states);
        self.retry_states.retain(|name, retry_state| {
            retry_state.delivery_id.is_some()
                || alerting_config.list_destination_names().any(|destination| destination == name)
        });
        for retry_state in self.retry_states.values_mut() {
            retry_state.not_before = None;
            retry_state.last_batch = None;
            retry_state.consecutive_failure_count = retry_state.consecutive_failure_count.min(1);
        }
    }

    /// Returns the deliveries that are due. The dispatcher's state must be stored before any is
    /// sent.
    pub fn collect_due_deliveries(
        &mut self,
        dispatcher: &mut Dispatcher,
        alerting_config: &AlertingConfig,
        identity: &ExternalIdentity,
    ) -> Vec<Delivery> {
        let mut deliveries = Vec::new();
        for channel in &alerting_config.channels {
            let retry_state = self.retry_states.entry(channel.name().to_owned()).or_default();
            if channel.is_alertmanager() {
                deliveries.extend(
                    retry_state
                        .next_alert_batch(channel, dispatcher, alerting_config, identity)
                        .map(|alerts| Delivery::Alertmanager(channel.clone(), alerts)),
                );
            } else if retry_state.is_ready() {
                deliveries.extend(
                    retry_state
                        .next_notification(channel, dispatcher, alerting_config, identity)
                        .map(|notification| Delivery::Notification(channel.clone(), notification)),
                );
            }
        }
        if let Some(tracker_config) = &alerting_config.tickets.issue_tracker
            && self.retry_states.entry(IssueTrackerConfig::NAME.into()).or_default().is_ready()
        {
            deliveries.extend(
                dispatcher.begin_next_issue_sync().map(|(key, ticket)| {
                    Delivery::Ticket(tracker_config.clone(), key, ticket.into())
                }),
            );
        }
        deliveries
    }

    pub fn start_delivery(&mut self, delivery: Delivery, identity: &ExternalIdentity) {
        let (channel_name, min_send_interval) = match &delivery {
            // The rest of a group that had to be split follows immediately.
            Delivery::Notification(channel, notification)
                if notification.entries.len() >= channel.get_max_group_size() =>
            {
                (channel.name().to_owned(), Duration::ZERO)
            }
            Delivery::Notification(channel, _) | Delivery::Alertmanager(channel, _) => {
                (channel.name().to_owned(), channel.get_min_send_interval())
            }
            Delivery::Ticket(..) => {
                (IssueTrackerConfig::NAME.to_owned(), issue_sync::MIN_SYNC_INTERVAL)
            }
        };
        self.last_delivery_id += 1;
        let delivery_id = self.last_delivery_id;
        let span = tracing::debug_span!("delivery", channel = channel_name);
        self.retry_states.entry(channel_name).or_default().delivery_id = Some(delivery_id);
        let notification_key = if let Delivery::Notification(_, notification) = &delivery {
            Some(notification.key.clone())
        } else {
            None
        };
        // A panic must not leave the channel marked as busy.
        let future =
            AssertUnwindSafe(delivery.deliver(identity.clone())).catch_unwind().instrument(span);
        self.tasks.spawn(async move {
            let started_at = Instant::now();
            let result = future.await.unwrap_or_else(|_| {
                Err("the delivery panicked, which is a bug in stackproof".to_owned().into())
            });
            DeliveryResult {
                delivery_id,
                min_send_interval,
                notification_key,
                duration: started_at.elapsed(),
                result,
            }
        });
    }

    /// Returns the next delivery to complete, or `None` if none is in flight. Cancel-safe.
    pub async fn next_result(&mut self) -> Option<DeliveryResult> {
        self.tasks.join_next().await?.ok()
    }

    pub fn handle_delivery_result(
        &mut self,
        DeliveryResult { delivery_id, min_send_interval, notification_key, duration, result }: DeliveryResult,
        dispatcher: &mut Dispatcher,
        loaded_config: &LoadedConfig,
    ) {
        let Some((name, retry_state)) = self
            .retry_states
            .iter_mut()
            .find(|(_, retry_state)| retry_state.delivery_id == Some(delivery_id))
        else {
            return;
        };
        let delay = match &result {
            Ok(_) | Err(NotifyError { is_partly_delivered: true, .. }) => {
                retry_state.sent_count += 1;
                retry_state.consecutive_failure_count = 0;
                min_send_interval
            }
            Err(error) => {
                retry_state.failure_count += 1;
                retry_state.consecutive_failure_count += 1;
                compute_retry_delay(
                    min_send_interval.max(MIN_BACKOFF),
                    retry_state.consecutive_failure_count,
                    error,
                )
            }
        };
        retry_state.delivery_id = None;
        retry_state.not_before = Some(Instant::now() + delay);
        retry_state.attempted_at = Some(Timestamp::now());
        match (notification_key, &result) {
            (Some(key), Ok(_) | Err(NotifyError { is_partly_delivered: true, .. })) => {
                dispatcher.mark_delivered(name, &key)
            }
            (Some(key), Err(error))
                if error.is_content_rejected()
                    && retry_state.consecutive_failure_count >= MAX_REJECTION_COUNT =>
            {
                dispatcher.mark_rejected(name, &key, Timestamp::now())
            }
            (Some(key), Err(error)) if error.is_definitely_undelivered => {
                dispatcher.mark_undelivered(name, &key)
            }
            _ => {}
        }
        let result =
            result.map_err(|error| format_notify_error(error, loaded_config)).map(|sync_result| {
                if let Some((key, sync_state)) = sync_result {
                    dispatcher.record_issue_sync(&key, sync_state);
                }
            });
        tracing::debug!(
            channel = name,
            error = result.as_ref().err(),
            ?duration,
            "delivery finished"
        );
        dispatcher.record_delivery_result(name, result);
    }

    /// Returns the status of each destination.
    pub fn get_channel_statuses(
        &self,
        dispatcher: &Dispatcher,
        alerting_config: &AlertingConfig,
    ) -> BTreeMap<String, ChannelStatus> {
        let build_status = |name: &str| {
            let (sent_count, failure_count, attempted_at) = self
                .retry_states
                .get(name)
                .map(|retry_state| {
                    (retry_state.sent_count, retry_state.failure_count, retry_state.attempted_at)
                })
                .unwrap_or_default();
            (
                name.to_owned(),
                ChannelStatus {
                    sent_count,
                    failure_count,
                    attempted_at,
                    ..dispatcher.get_channel_status(name)
                },
            )
        };
        alerting_config.list_destination_names().map(build_status).collect()
    }
}

/// Returns the exponential backoff after `failure_count` consecutive failures, of which `error` is
/// the last. A longer delay that the server requested takes precedence, up to `MAX_RETRY_AFTER`.
fn compute_retry_delay(
    min_send_interval: Duration,
    failure_count: u32,
    error: &NotifyError,
) -> Duration {
    let (first_delay, max_delay) = if error.is_permanent {
        (MIN_PERMANENT_BACKOFF, MAX_RETRY_AFTER)
    } else {
        (min_send_interval, MAX_BACKOFF)
    };
    let backoff = (first_delay * 2_u32.pow(failure_count.clamp(1, 8) - 1)).min(max_delay);
    backoff.max(error.retry_after.unwrap_or_default().min(MAX_RETRY_AFTER))
}

impl Delivery {
    async fn deliver(self, identity: ExternalIdentity) -> Result<IssueSyncResult, NotifyError> {
        match self {
            Self::Notification(channel, notification) => {
                channel.send(&notification).await.map(|()| None)
            }
            Self::Alertmanager(channel, alert_batch) => {
                channel.post_alerts(&alert_batch).await.map(|()| None)
            }
            Self::Ticket(tracker_config, key, ticket) => {
                issue_sync::sync_issue(&tracker_config, &key, &ticket, &identity)
                    .await
                    .map(|sync_state| Some((key, sync_state)))
            }
        }
    }
}

/// Tests the destinations in `names`, bypassing the outbox. Returns each name with its result.
pub(super) async fn test_destinations(
    names: Vec<String>,
    loaded_config: Arc<LoadedConfig>,
    identity: ExternalIdentity,
) -> Vec<(String, Result<(), String>)> {
    let alerting_config = &loaded_config.config.alerting;
    let notification = Notification::new_test(&identity, Timestamp::now());
    let test_destination = async |name: String| {
        let result = match (
            alerting_config.channels.iter().find(|channel| channel.name() == name),
            &alerting_config.tickets.issue_tracker,
        ) {
            (Some(channel), _) => channel.send(&notification).await,
            (None, Some(tracker_config)) => issue_sync::verify_access(tracker_config).await,
            (None, None) => Err("the channel is not configured".to_owned().into()),
        };
        (name, result.map_err(|error| format_notify_error(error, &loaded_config)))
    };
    join_all(names.into_iter().map(test_destination)).await
}

/// Redacts and truncates a delivery error. A server's response may echo the token or URL of the
/// request.
fn format_notify_error(
    NotifyError { message: mut error_text, .. }: NotifyError,
    loaded_config: &LoadedConfig,
) -> String {
    loaded_config.secrets.redact(&mut error_text);
    let mut reason = redact::redact_secrets(&error_text, []);
    truncate_chars(&mut reason, MAX_ERROR_CHARS);
    reason
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(2);

    #[test]
    fn retry_delay_doubles_up_to_max_backoff() {
        let delays = [1, 2, 3, u32::MAX]
            .map(|count| compute_retry_delay(INTERVAL, count, &String::new().into()));
        assert_eq!(delays, [INTERVAL, 2 * INTERVAL, 4 * INTERVAL, MAX_BACKOFF]);
    }

    #[test]
    fn retry_delay_after_permanent_error_grows_from_a_minute_to_an_hour() {
        let error = NotifyError { is_permanent: true, ..String::new().into() };
        let minutes = [1, 2, 6, 7, u32::MAX]
            .map(|count| compute_retry_delay(INTERVAL, count, &error).as_secs() / 60);
        assert_eq!(minutes, [1, 2, 32, 60, 60]);
    }

    #[test]
    fn retry_delay_with_retry_after_is_the_longer_within_its_limit() {
        let requested_delays = [Duration::ZERO, Duration::from_secs(30), Duration::MAX];
        let delays = requested_delays.map(|delay| {
            compute_retry_delay(
                INTERVAL,
                1,
                &NotifyError { retry_after: Some(delay), ..String::new().into() },
            )
        });
        assert_eq!(delays, [INTERVAL, Duration::from_secs(30), MAX_RETRY_AFTER]);
    }
}
