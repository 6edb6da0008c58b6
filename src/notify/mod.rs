//! Notifications, and one file for each integration that delivers them.

mod alert;
mod alertmanager;
mod apprise;
mod channel;
mod discord;
mod email;
mod gotify;
mod matrix;
mod notification;
mod ntfy;
mod pushover;
mod request;
mod slack;
mod smtp;
mod telegram;
mod text;
mod webhook;

use std::{fmt::Debug, time::Duration};

use async_trait::async_trait;

pub use self::{
    alert::{
        AlertData, HEARTBEAT_ALERT_NAME, NotifyReason, QueuedNotification, Resolution,
        ResolutionInfo, is_bundled,
    },
    alertmanager::{PostableAlerts, build_postable_alert},
    channel::ChannelConfig,
    notification::{ExternalIdentity, Notification, Urgency},
    request::{NotifyError, OutboundRequest},
};

/// An integration that delivers notifications. Its configuration type implements this trait.
#[async_trait]
pub trait Notifier: Debug + Sync {
    /// Delivers `notification` once. The caller retries, and redacts the error.
    async fn send(
        &self,
        channel_name: &str,
        notification: &Notification,
    ) -> Result<(), NotifyError>;

    /// Returns the URLs or addresses that receive the notifications. They identify a channel
    /// after it is renamed.
    fn list_destinations(&self) -> Vec<String>;

    /// Returns the minimum interval between two notifications under the service's rate limit.
    fn get_min_send_interval(&self) -> Duration {
        // Slack and Telegram both allow one message per second.
        Duration::from_secs(1)
    }

    /// Returns the maximum number of alerts in one notification. A text message counts those that do
    /// not fit, so it needs no limit.
    fn get_max_group_size(&self) -> usize {
        usize::MAX
    }

    /// Rejects settings that deserialize but cannot work.
    fn validate(&self) -> Result<(), String> {
        Ok(())
    }
}
