//! Events: the changes that may explain an incident.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::archive::LogRecord;
use crate::util::{compute_fingerprint, truncate_to_seconds};

/// What happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    ContainerStarted,
    ContainerStopped,
    ImageChanged,
    Reload,
    Reboot,
    /// `serve` has started.
    Startup,
    ClockJump,
    Maintenance,
    Suppression,
    Acknowledgement,
    Repair,
}

/// Something that happened to one service, or to the whole machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub at: Timestamp,
    pub kind: EventKind,
    /// The id of a service, or of a proof without a service.
    pub service: Option<Arc<str>>,
    /// A clause in the past tense, such as "Sonarr was updated".
    pub summary: String,
}

impl Event {
    pub fn new(kind: EventKind, summary: impl Into<String>, at: Timestamp) -> Self {
        Self { at, kind, service: None, summary: summary.into() }
    }

    pub fn with_service(self, service: Option<&str>) -> Self {
        Self { service: service.map(Into::into), ..self }
    }

    /// Returns the event as outputs show it. Only the order of events needs fractions of a second.
    pub(super) fn to_whole_seconds(&self) -> Self {
        Self { at: truncate_to_seconds(self.at), ..self.clone() }
    }

    /// Whether the event is a change that commonly causes an outage.
    pub(super) fn is_likely_cause(&self) -> bool {
        matches!(self.kind, EventKind::ImageChanged | EventKind::Reload | EventKind::Reboot)
    }

    /// Returns a sentence that places the event `lead_time` before an incident.
    pub(super) fn format_as_preceding(&self, lead_time: Duration) -> String {
        match lead_time.as_secs() {
            0..60 => format!("{} less than a minute earlier", self.summary),
            60..120 => format!("{} 1 minute earlier", self.summary),
            seconds => format!("{} {} minutes earlier", self.summary, seconds / 60),
        }
    }
}

impl LogRecord for Event {
    /// New incidents look for the events that preceded them.
    const MIN_ARCHIVE_AGE: Duration = Duration::from_mins(30);

    fn get_key(&self) -> String {
        let service = self.service.as_deref().unwrap_or_default();
        format!(
            "{}-{}",
            self.at.as_microsecond(),
            &compute_fingerprint([service, &self.summary])[..8]
        )
    }

    fn get_time(&self) -> Timestamp {
        self.at
    }
}
