//! A group of alerts that is sent in one delivery.

use std::{cmp::Reverse, collections::BTreeMap};

use jiff::Timestamp;

use super::alert::{AlertData, NotifyReason, QueuedNotification, Resolution, TEST_ALERT_NAME};
use crate::{
    model::{FindingKey, Severity},
    promql::Labels,
    util::compute_fingerprint,
};

/// Identifies this stackproof instance to receivers.
#[derive(Clone, Debug, Default)]
pub struct ExternalIdentity {
    /// The `instance` label and the external labels.
    pub labels: Labels,
    /// The external URL.
    pub url: String,
}

impl ExternalIdentity {
    /// Adds the external labels to `alert_labels`, which take precedence as in Prometheus.
    pub fn merge_labels(&self, alert_labels: &Labels) -> Labels {
        self.labels.iter().chain(alert_labels.iter()).collect()
    }

    /// Returns a fingerprint of `parts` that is unique to this instance.
    pub fn compute_fingerprint<'a>(&'a self, parts: impl IntoIterator<Item = &'a str>) -> String {
        compute_fingerprint(self.labels.iter().flat_map(|(name, value)| [name, value]).chain(parts))
    }
}

/// A group of alerts sent in one delivery. Except in a digest, they are all firing or all resolved.
#[derive(Clone, Debug)]
pub struct Notification {
    /// Idempotency key: identical on every retry, so that a receiver can deduplicate.
    pub key: String,
    /// Pairs of lifecycle key and entry, most severe first, then root causes. Never empty.
    pub entries: Vec<(String, QueuedNotification)>,
    pub identity: ExternalIdentity,
}

impl Notification {
    pub fn new(
        key: String,
        mut entries: Vec<(String, QueuedNotification)>,
        identity: ExternalIdentity,
    ) -> Self {
        entries.sort_by_key(|(_, QueuedNotification { alert, is_in_digest, .. })| {
            // The entries of one alert in a digest must keep their order.
            let has_symptoms = alert.annotations.get("symptoms").is_some();
            (!is_in_digest).then(|| (Reverse((alert.severity(), has_symptoms)), alert.started_at))
        });
        Self { key, entries, identity }
    }

    /// Builds a single-alert notification that has no `AlertLifecycle`.
    pub fn new_standalone(
        reason: NotifyReason,
        alert: AlertData,
        identity: &ExternalIdentity,
        now: Timestamp,
    ) -> Self {
        let alert_name = alert.labels.get("alertname").to_owned();
        let key = identity.compute_fingerprint([&*alert_name, &now.to_string()]);
        Self::new(
            key,
            vec![(alert_name, QueuedNotification::new(reason, alert, now))],
            identity.clone(),
        )
    }

    /// Builds the notification that `channels test` sends.
    pub fn new_test(identity: &ExternalIdentity, now: Timestamp) -> Self {
        let alert = AlertData {
            labels: [("alertname", TEST_ALERT_NAME), ("severity", "info")].into_iter().collect(),
            annotations: BTreeMap::from([("summary", "stackproof can reach you here")]).into(),
            started_at: now,
            is_outage: false,
        };
        Self::new_standalone(NotifyReason::Test, alert, identity, now)
    }

    /// Builds the weekly summary.
    pub fn new_summary(
        headline: &str,
        text: &str,
        identity: &ExternalIdentity,
        now: Timestamp,
    ) -> Self {
        let alert = AlertData {
            labels: [("alertname", "StackproofSummary"), ("severity", "info")]
                .into_iter()
                .collect(),
            annotations: BTreeMap::from([("summary", headline), ("description", text)]).into(),
            started_at: now,
            is_outage: false,
        };
        Self::new_standalone(NotifyReason::Summary, alert, identity, now)
    }

    /// Builds the announcement of a repair of the finding `key`. Its labels route it like that finding's alert.
    pub fn new_repair(
        key: &FindingKey,
        severity: Severity,
        is_fixed: bool,
        headline: &str,
        text: &str,
        identity: &ExternalIdentity,
        now: Timestamp,
    ) -> Self {
        let labels = [
            ("alertname", "StackproofRepair"),
            ("severity", severity.as_str()),
            ("check", &key.check),
            ("category", key.category()),
            ("service_id", key.service_id()),
            ("subject", key.subject_text()),
        ];
        let alert = AlertData {
            labels: labels.into_iter().filter(|(_, value)| !value.is_empty()).collect(),
            annotations: BTreeMap::from([("summary", headline), ("description", text)]).into(),
            started_at: now,
            is_outage: false,
        };
        Self::new_standalone(NotifyReason::Repair { is_fixed }, alert, identity, now)
    }

    pub fn is_resolved(&self) -> bool {
        self.entries.iter().all(|(_, queued)| queued.reason.resolution_info().is_some())
    }

    pub fn severity(&self) -> Severity {
        self.entries
            .iter()
            .map(|(_, queued)| queued.alert.severity())
            .max()
            .unwrap_or(Severity::Info)
    }

    pub fn get_urgency(&self) -> Urgency {
        let is_recovery = |(_, queued): &(_, QueuedNotification)| {
            queued
                .reason
                .resolution_info()
                .is_some_and(|info| info.resolution == Resolution::Recovered)
        };
        match self.severity() {
            _ if self.entries.iter().all(is_recovery) => Urgency::Recovery,
            _ if self.is_resolved() => Urgency::Info,
            _ if self
                .entries
                .iter()
                .all(|(_, queued)| queued.reason == NotifyReason::Repair { is_fixed: true }) =>
            {
                Urgency::Info
            }
            Severity::Critical => Urgency::Critical,
            Severity::Warning => Urgency::Warning,
            Severity::Info => Urgency::Info,
        }
    }

    /// Returns the URL of the finding's page or, for several alerts, of the overview. `None`
    /// without an external URL.
    pub fn get_link(&self) -> Option<&str> {
        let finding_link = match &self.entries[..] {
            [(_, queued)] => queued.alert.annotations.get("link"),
            _ => None,
        };
        finding_link.or(Some(&self.identity.url)).filter(|link| !link.is_empty())
    }
}

/// Selects a notification's priority, icon or colour.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    Critical,
    Warning,
    /// Every alert has ended with an observed pass.
    Recovery,
    /// Also an alert that has ended without a recovery, as by a suppression.
    Info,
}
