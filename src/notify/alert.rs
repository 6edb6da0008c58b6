//! The content of an alert, and why it is sent.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{model::Severity, promql::Labels, rules::Annotations};

/// The alert that always fires.
pub const HEARTBEAT_ALERT_NAME: &str = "StackproofHeartbeat";

pub const TEST_ALERT_NAME: &str = "StackproofTest";

/// The content of an alert in notifications and tickets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AlertData {
    pub labels: Labels,
    /// The rule's annotations, plus the finding's `observed` and `meaning`.
    pub annotations: Annotations,
    /// The finding's onset, or else when the alert became active.
    pub started_at: Timestamp,
    /// Whether the alert reports an outage, such as a stopped container, that inhibits its
    /// symptoms.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_outage: bool,
}

impl AlertData {
    pub fn severity(&self) -> Severity {
        Severity::from_label(self.labels.get("severity"))
    }

    pub fn title(&self) -> &str {
        self.annotations.get("summary").unwrap_or(self.labels.get("alertname"))
    }
}

/// Why an alert resolved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resolution {
    /// The finding passed, or the rule's condition is no longer true.
    Recovered,
    /// The operator suppressed the finding.
    Suppressed,
    /// The operator stopped the service or disabled the check.
    Stopped,
    /// The finding's target was removed from the configuration.
    Unconfigured,
    /// The rule was removed from the configuration.
    RuleRemoved,
    /// The operator ran `forget` on the finding.
    Forgotten,
    /// The finding has not recovered, but this alert no longer applies to it.
    Superseded,
}

impl Resolution {
    /// Returns the prefix of a notification title. Only `Recovered` claims a recovery.
    pub fn as_title_prefix(self) -> &'static str {
        match self {
            Self::Recovered => "Resolved",
            Self::Suppressed => "Suppressed",
            Self::Stopped => "Stopped on purpose",
            Self::Unconfigured => "No longer monitored",
            Self::RuleRemoved => "Rule removed",
            Self::Forgotten => "Forgotten",
            Self::Superseded => "Superseded",
        }
    }
}

/// Whether the alert comes from a bundled rule. The `Stackproof` prefix is reserved.
pub fn is_bundled(labels: &Labels) -> bool {
    labels.get("alertname").starts_with("Stackproof")
}

/// When and why an alert resolved.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResolutionInfo {
    pub at: Timestamp,
    pub resolution: Resolution,
}

/// Why a notification is sent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NotifyReason {
    Firing,
    /// Firing repeatedly. Further starts and ends are not sent until flapping stops.
    Flapping,
    /// The alert's severity or impact has risen since the last notification.
    Escalated,
    /// The alert is still firing after the repeat interval.
    Repeat,
    Resolved(ResolutionInfo),
    Heartbeat,
    Test,
    /// The weekly summary.
    Summary,
    /// What an automatic repair did.
    Repair {
        is_fixed: bool,
    },
}

impl NotifyReason {
    pub fn resolution_info(self) -> Option<ResolutionInfo> {
        match self {
            Self::Resolved(resolution_info) => Some(resolution_info),
            _ => None,
        }
    }

    /// Whether this is the first notification of a firing period.
    pub fn is_initial(self) -> bool {
        matches!(self, Self::Firing | Self::Flapping)
    }
}

/// One alert notification queued for one channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueuedNotification {
    pub reason: NotifyReason,
    pub alert: AlertData,
    pub queued_at: Timestamp,
    /// Key of the `Notification` that contains this entry, assigned before the first attempt.
    pub notification_key: Option<String>,
    /// Whether an attempt may have succeeded, after which the entry cannot be cancelled.
    pub may_be_delivered: bool,
    /// Whether the channel rejected a notification containing this entry. The entry is then sent
    /// individually, after all others.
    pub was_rejected: bool,
    /// Whether its notification is a digest.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_in_digest: bool,
}

impl QueuedNotification {
    pub fn new(reason: NotifyReason, alert: AlertData, now: Timestamp) -> Self {
        Self {
            reason,
            alert,
            queued_at: now,
            notification_key: None,
            may_be_delivered: false,
            was_rejected: false,
            is_in_digest: false,
        }
    }
}
