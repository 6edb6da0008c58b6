//! A channel: one notifier, and the settings that select its alerts.

use std::{str::FromStr, time::Duration};

use jiff::{Timestamp, civil::Weekday};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Notification, Notifier, NotifyError, PostableAlerts, alertmanager, apprise, discord, email,
    gotify, matrix, ntfy, pushover, slack, telegram, webhook,
};
use crate::{
    config_types::{
        ConfigDuration, Id, Matchers, RecurringTime, WeeklyPeriod, scalars::scalar,
        schedule::DayOfWeek,
    },
    model::Severity,
    util::compute_fingerprint,
};

/// Defines `ChannelConfig` with one optional field for each notifier. A flattened enum would lose
/// the line numbers of YAML errors.
macro_rules! define_channel_config {
    ($($(#[$doc:meta])* $key:ident: $notifier:ty,)*) => {
        /// A notification channel. Exactly one notifier, such as `ntfy` or `email`, is required.
        #[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields, default)]
        pub struct ChannelConfig {
            /// The channel's name in findings and commands. Default: its type, such as `ntfy`.
            name: Option<Id>,
            /// The severities to send. Default: critical and warning, and for Alertmanager also info.
            pub severities: Option<Vec<Severity>>,
            /// Label matchers that an alert must satisfy.
            #[serde(rename = "match")]
            pub matchers: Matchers,
            /// Whether to send the heartbeat to this channel: `true` for every five minutes, or an interval.
            pub heartbeat: HeartbeatInterval,
            /// When to send everything below critical, as one message. It is daily unless `day` is set.
            pub digest: Option<RecurringTime>,
            /// A period whose end every alert below critical waits for.
            pub quiet_hours: Option<WeeklyPeriod>,
            /// How long an alert must fire unacknowledged before this channel gets it.
            pub escalate_after: Option<ConfigDuration>,
            /// When to send the weekly summary. The default `day` is Monday.
            summary: Option<RecurringTime>,
            $($(#[$doc])* $key: Option<$notifier>,)*
        }

        impl ChannelConfig {
            const NOTIFIER_KEYS: &[&str] = &[$(stringify!($key)),*];

            /// Returns each configured notifier with its key.
            fn list_notifiers(&self) -> impl Iterator<Item = (&'static str, &dyn Notifier)> {
                [$(self.$key.as_ref().map(|notifier| (stringify!($key), notifier as &dyn Notifier))),*]
                    .into_iter()
                    .flatten()
            }
        }
    };
}

define_channel_config! {
    /// Prometheus's Alertmanager.
    alertmanager: alertmanager::AlertmanagerConfig,
    /// An ntfy topic.
    ntfy: ntfy::NtfyConfig,
    /// A Discord webhook.
    discord: discord::DiscordConfig,
    /// An SMTP server.
    email: email::EmailConfig,
    /// A Telegram chat.
    telegram: telegram::TelegramConfig,
    /// A Slack incoming webhook.
    slack: slack::SlackConfig,
    /// A Gotify server.
    gotify: gotify::GotifyConfig,
    /// A Pushover user or group.
    pushover: pushover::PushoverConfig,
    /// A Matrix room.
    matrix: matrix::MatrixConfig,
    /// Any service that Apprise supports.
    apprise: apprise::AppriseConfig,
    /// A generic HTTP POST endpoint.
    webhook: webhook::WebhookConfig,
}

impl ChannelConfig {
    /// Checks that the channel has exactly one notifier, with valid settings.
    pub fn validate(&self) -> Result<(), String> {
        let has_schedule = self.digest.is_some()
            || self.quiet_hours.is_some()
            || self.escalate_after.is_some()
            || self.summary.is_some();
        if has_schedule && self.is_alertmanager() {
            return Err("Alertmanager schedules its own notifications, so this channel cannot have `digest`, `quiet_hours`, `escalate_after` or `summary`".into());
        }
        if self
            .quiet_hours
            .as_ref()
            .is_some_and(|period| period.from == period.to && period.days.is_empty())
        {
            return Err("`quiet_hours` would never end, because `from` equals `to`; remove the key to disable it".into());
        }
        match self.list_notifiers().collect::<Vec<_>>()[..] {
            [(_, notifier)] => notifier.validate(),
            _ => Err(format!("a channel needs exactly one of {}", Self::NOTIFIER_KEYS.join(", "))),
        }
    }

    /// Returns the channel's name in findings and commands.
    pub fn name(&self) -> &str {
        self.name
            .as_deref()
            .or(self.list_notifiers().next().map(|(key, _)| key))
            .unwrap_or_default()
    }

    /// Returns when the first weekly summary after `after` is due, if the channel has one.
    pub fn find_next_summary(&self, after: Timestamp) -> Option<Timestamp> {
        let mut schedule = self.summary.clone()?;
        schedule.day.get_or_insert(DayOfWeek(Weekday::Monday));
        Some(schedule.find_next(after))
    }

    /// Returns a digest of the destination. It is too short to confirm a guess of a secret URL.
    pub fn get_destination_id(&self) -> String {
        let mut parts = Vec::new();
        for (key, notifier) in self.list_notifiers() {
            parts.push(key.to_owned());
            parts.extend(notifier.list_destinations());
        }
        compute_fingerprint(parts.iter().map(String::as_str))[..6].to_owned()
    }

    /// Whether the channel is an Alertmanager, which receives the current alerts and groups them itself.
    pub fn is_alertmanager(&self) -> bool {
        self.alertmanager.is_some()
    }

    pub fn accepts_severity(&self, severity: Severity) -> bool {
        match &self.severities {
            Some(severities) => severities.contains(&severity),
            None => severity > Severity::Info || self.is_alertmanager(),
        }
    }

    pub fn get_min_send_interval(&self) -> Duration {
        self.list_notifiers()
            .map(|(_, notifier)| notifier.get_min_send_interval())
            .max()
            .unwrap_or_default()
    }

    pub fn get_max_group_size(&self) -> usize {
        self.list_notifiers()
            .map(|(_, notifier)| notifier.get_max_group_size())
            .min()
            .unwrap_or(usize::MAX)
    }

    pub async fn send(&self, notification: &Notification) -> Result<(), NotifyError> {
        let (_, notifier) =
            self.list_notifiers().next().ok_or("the channel has no notifier".to_owned())?;
        notifier.send(self.name(), notification).await
    }

    /// Sends `batch` if the channel is an Alertmanager.
    pub async fn post_alerts(&self, batch: &PostableAlerts) -> Result<(), NotifyError> {
        match &self.alertmanager {
            Some(alertmanager) => alertmanager.post_alerts(batch).await,
            None => Ok(()),
        }
    }
}

/// The heartbeat interval of a channel, or `None` if the heartbeat is disabled.
#[derive(Clone, Copy, Debug, Default)]
pub struct HeartbeatInterval(pub Option<Duration>);

impl FromStr for HeartbeatInterval {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(match &*text.to_lowercase() {
            "true" | "yes" | "on" => Some(Duration::from_mins(5)),
            "false" | "no" | "off" => None,
            _ => Some(text.parse::<ConfigDuration>()?.0),
        }))
    }
}

scalar!(HeartbeatInterval, any, ["string", "boolean"]);

impl FromStr for Severity {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let severity =
            Self::ALL.iter().find(|severity| severity.as_str().eq_ignore_ascii_case(text));
        severity.copied().ok_or("expected critical, warning or info")
    }
}

scalar!(Severity, text);
