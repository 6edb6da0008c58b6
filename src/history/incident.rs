//! An incident: one fault of one finding, from its onset to its end.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Event, EventKind, archive::LogRecord};
use crate::{
    findings::Finding,
    model::{AlertLevel, FindingKey, Severity},
    notify::Resolution,
    util::{compute_fingerprint, duration_between, truncate_to_seconds},
};

/// How long before an incident an event is considered related.
const MAX_LEAD_TIME: Duration = Duration::from_mins(15);
/// Only the latest related events are kept.
const MAX_PRECEDING_EVENT_COUNT: usize = 5;

/// One fault. docs/history.md describes each field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    pub id: String,
    pub finding_id: String,
    pub check: Arc<str>,
    pub service: Option<Arc<str>>,
    pub subject: Option<Arc<str>>,
    /// The statement of the problem.
    pub title: Arc<str>,
    /// The highest that it reached.
    pub severity: Severity,
    /// What was observed when it reached `severity`.
    pub observed: String,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub resolution: Option<Resolution>,
    pub root_cause: Option<RootCause>,
    pub acknowledged_at: Option<Timestamp>,
    /// Oldest first.
    pub preceding_events: Vec<Event>,
}

/// The finding that explained an incident.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RootCause {
    pub finding_id: String,
    pub service: Option<Arc<str>>,
    pub title: Arc<str>,
}

impl Incident {
    pub(super) fn new(finding: &Finding, started_at: Timestamp) -> Self {
        let record = &finding.record;
        let FindingKey { check, service, subject } = record.key.clone();
        let finding_id = record.key.id();
        let mut incident = Self {
            id: compute_fingerprint([&*finding_id, &started_at.to_string()]),
            finding_id,
            check,
            service,
            subject,
            title: record.get_problem().clone(),
            severity: get_severity(finding),
            observed: record.result.observed.clone(),
            started_at,
            ended_at: None,
            resolution: None,
            root_cause: None,
            acknowledged_at: None,
            preceding_events: Vec::new(),
        };
        incident.update(finding);
        incident
    }

    /// Whether `update` would change anything.
    pub(super) fn is_outdated(&self, finding: &Finding) -> bool {
        get_severity(finding) > self.severity
            || (self.root_cause.is_none() && finding.cause.is_some())
            || (self.acknowledged_at.is_none() && finding.record.acknowledgement.is_some())
    }

    /// Adopts a higher severity, the first root cause and the first acknowledgement of `finding`.
    pub(super) fn update(&mut self, finding: &Finding) {
        let record = &finding.record;
        if get_severity(finding) > self.severity {
            self.severity = get_severity(finding);
            self.title = record.get_problem().clone();
            self.observed.clone_from(&record.result.observed);
        }
        if let Some(cause) = finding.cause.as_ref().filter(|_| self.root_cause.is_none()) {
            self.root_cause = Some(RootCause {
                finding_id: cause.key.id(),
                service: cause.key.get_target_id().cloned(),
                title: cause.get_problem().clone(),
            });
        }
        let acknowledged_at =
            record.acknowledgement.as_ref().map(|acknowledgement| acknowledgement.at);
        self.acknowledged_at = self.acknowledged_at.or(acknowledged_at);
    }

    pub(super) fn end(&mut self, resolution: Resolution, at: Timestamp) {
        // The clock may have jumped back.
        self.ended_at = Some(truncate_to_seconds(at).max(self.started_at));
        self.resolution = Some(resolution);
    }

    /// Returns `open`, or how the incident ended.
    pub fn describe_outcome(&self) -> String {
        self.resolution
            .map_or("open".into(), |resolution| resolution.as_title_prefix().to_lowercase())
    }

    pub fn get_finding_key(&self) -> FindingKey {
        FindingKey {
            check: self.check.clone(),
            service: self.service.clone(),
            subject: self.subject.clone(),
        }
    }

    /// Whether `event` closely preceded the incident, and concerns its target, the target of its
    /// root cause, or the whole machine.
    pub(super) fn is_preceded_by(&self, event: &Event) -> bool {
        let lead_seconds = self.started_at.as_second() - event.at.as_second();
        let is_related = || {
            let cause_id = self.root_cause.as_ref().and_then(|cause| cause.service.as_ref());
            event.service.as_ref().is_none_or(|id| {
                [self.get_finding_key().get_target_id(), cause_id].contains(&Some(id))
            })
        };
        (0..=MAX_LEAD_TIME.as_secs() as i64).contains(&lead_seconds)
            && event.kind != EventKind::Acknowledgement
            && is_related()
    }

    pub(super) fn add_preceding_event(&mut self, event: &Event) {
        let event = event.to_whole_seconds();
        let events = &mut self.preceding_events;
        if !events.contains(&event) {
            events.reserve_exact(1);
            events.insert(events.partition_point(|other| other.at <= event.at), event);
        }
        if events.len() > MAX_PRECEDING_EVENT_COUNT {
            // The restarts that follow a bad update must not displace the update.
            events.remove(
                events.iter().position(|event| !event.is_likely_cause()).unwrap_or_default(),
            );
        }
    }

    /// Returns a sentence on the preceding event that most likely caused the incident.
    pub fn describe_likely_cause(&self) -> Option<String> {
        let candidates = self.preceding_events.iter().filter(|event| event.is_likely_cause());
        let event = candidates.max_by_key(|event| (event.service.is_some(), event.at))?;
        Some(event.format_as_preceding(duration_between(event.at, self.started_at)))
    }
}

fn get_severity(finding: &Finding) -> Severity {
    let is_critical = finding.record.get_worst_level() == AlertLevel::Fail;
    let severity = if is_critical { Severity::Critical } else { Severity::Warning };
    let max_severity = finding.options.as_ref().and_then(|options| options.max_severity);
    max_severity.map_or(severity, |max_severity| severity.min(max_severity))
}

impl LogRecord for Incident {
    const MIN_ARCHIVE_AGE: Duration = Duration::ZERO;

    fn get_key(&self) -> String {
        self.id.clone()
    }

    fn get_time(&self) -> Timestamp {
        self.ended_at.unwrap_or(self.started_at)
    }
}
