//! Tickets, which a critical alert opens and its resolution closes.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::issue_sync::IssueSyncState;
use crate::{
    notify::{AlertData, Resolution, ResolutionInfo},
    promql::Labels,
    util::truncate_to_seconds,
};

/// The ticket for one alert. It is reopened if the alert fires again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ticket {
    pub(super) alert: AlertData,
    pub(super) first_opened_at: Timestamp,
    pub(super) opened_at: Timestamp,
    pub(super) open_count: u32,
    pub(super) closed: Option<ResolutionInfo>,
    /// Set if the ticket was ever open while `tickets.mirror` was configured.
    pub(super) issue_sync: Option<Box<IssueSyncState>>,
}

impl Ticket {
    pub(super) fn open(alert: AlertData, now: Timestamp) -> Self {
        Self {
            alert,
            first_opened_at: now,
            opened_at: now,
            open_count: 1,
            closed: None,
            issue_sync: None,
        }
    }

    pub(super) fn reopen(&mut self, alert: AlertData, now: Timestamp) {
        self.alert = alert;
        self.opened_at = now;
        self.closed = None;
        self.open_count = self.open_count.saturating_add(1);
    }

    pub(super) fn to_entry(&self, key: &str) -> TicketEntry {
        TicketEntry {
            key: key.to_owned(),
            state: if self.closed.is_some() { "resolved" } else { "open" }.into(),
            title: self.alert.title().to_owned(),
            labels: self.alert.labels.clone(),
            opened_at: truncate_to_seconds(self.opened_at),
            resolved_at: self.closed.map(|resolution_info| truncate_to_seconds(resolution_info.at)),
            resolution: self.closed.map(|resolution_info| resolution_info.resolution),
            times_opened: self.open_count,
            issue: self.issue_sync.as_deref().and_then(IssueSyncState::url),
        }
    }
}

/// A ticket in the output of `tickets --json` and the API. docs/tickets.md describes each field.
#[derive(Debug, Serialize, Deserialize)]
pub struct TicketEntry {
    pub key: String,
    pub state: String,
    pub title: String,
    pub labels: Labels,
    pub opened_at: Timestamp,
    pub resolved_at: Option<Timestamp>,
    pub resolution: Option<Resolution>,
    pub times_opened: u32,
    pub issue: Option<String>,
}
