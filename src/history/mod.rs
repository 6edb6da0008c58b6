//! The history of incidents, events and uptime. Callers pass the time.

mod archive;
mod containers;
mod event;
mod incident;
mod incident_log;
mod summary;
#[cfg(test)]
mod tests;
mod uptime_log;
mod view;

use std::{collections::BTreeMap, time::Duration};

use jiff::{Timestamp, tz::TimeZone};
use serde_json::Value;

use self::{
    archive::ArchivedLog, containers::ContainerWatcher, incident_log::IncidentLog,
    uptime_log::UptimeLog,
};
use crate::{
    discovery::{ContainerRun, Service},
    findings::Snapshot,
    model::{CompletedRun, FindingFilter},
    scheduler::Plan,
    store::{DynTable, SAMPLE_TABLE, TableSet},
};

pub use self::{
    event::{Event, EventKind},
    incident::Incident,
    summary::Summary,
    view::{HistoryView, list_chart_boundaries, list_day_boundaries},
};

/// The recorded incidents, events and uptime.
#[derive(Default)]
pub struct History {
    incidents: IncidentLog,
    events: ArchivedLog<Event>,
    containers: ContainerWatcher,
    uptime: UptimeLog,
}

impl History {
    pub fn record_event(&mut self, event: Event) {
        self.incidents.attach_event(&event);
        self.events.insert(event);
    }

    /// Records an event for each difference between `run` and the last known run of `service`.
    pub fn record_container(
        &mut self,
        service: &Service,
        run: Option<&ContainerRun>,
        now: Timestamp,
    ) {
        for event in self.containers.detect_changes(service, run, now) {
            self.record_event(event);
        }
    }

    /// Forgets the last known run of each service for whose id `exists` returns `false`.
    pub fn retain_containers(&mut self, exists: impl Fn(&str) -> bool) {
        self.containers.retain(exists);
    }

    /// Opens, updates and closes incidents to match `snapshot`. If `plan` is given, it is complete,
    /// and the incident of a finding that is absent from `snapshot` ends.
    pub fn update_incidents(&mut self, snapshot: &Snapshot, plan: Option<&Plan>) {
        self.incidents.update(snapshot, plan, &self.events);
    }

    /// Ends the incidents whose findings match `filter`.
    pub fn mark_forgotten(&mut self, filter: &FindingFilter, now: Timestamp) {
        self.incidents.mark_forgotten(filter, now);
    }

    /// Sets `preceded_by` on each finding whose incident followed a change.
    pub fn annotate_findings(&self, snapshot: &mut Snapshot) {
        self.incidents.annotate_findings(snapshot);
    }

    /// Counts the time from `snapshot` on toward each target's status in it.
    pub fn update_statuses(&mut self, snapshot: &Snapshot) {
        self.uptime.update_statuses(snapshot);
    }

    pub fn record_latency(&mut self, completed_run: &mut CompletedRun) {
        if let Some(latency) = completed_run.output.results_mut().find_map(|result| result.latency)
        {
            self.uptime.record_latency(&completed_run.key, latency);
        }
    }

    /// Records that this process was still observing at `now`. Returns whether a minute has ended,
    /// after which `compact` is due.
    pub fn advance(&mut self, now: Timestamp) -> bool {
        self.uptime.advance(now)
    }

    /// Moves the samples of the current minute to the tables, before the process exits.
    pub fn flush(&mut self) {
        self.uptime.flush();
    }

    /// Merges and compresses older records, and deletes those that are older than `retention` at `now`.
    pub fn compact(&mut self, retention: Duration, time_zone: &TimeZone, now: Timestamp) {
        let cutoff = now.checked_sub(retention).unwrap_or(Timestamp::MIN);
        self.uptime.compact(cutoff, time_zone, now);
        self.incidents.closed.compact(cutoff, now);
        self.events.compact(cutoff, now);
    }

    /// Returns a copy that another thread can query. It shares the records' allocations.
    pub fn take_view(&self, retention: Duration, now: Timestamp) -> HistoryView {
        HistoryView::new(self, retention, now)
    }

    /// Adds the history in the `records` of an export. Importing the same records again changes nothing.
    pub fn import_records(&mut self, records: &BTreeMap<String, Value>, now: Timestamp) {
        let mut imported = Self::default();
        records.iter().for_each(|(key, record)| imported.import_record(key, record));
        self.incidents.merge(&imported.incidents);
        self.events.merge(&imported.events);
        self.uptime.merge(&imported.uptime);
        self.incidents.closed.compact(Timestamp::MIN, now);
        self.events.compact(Timestamp::MIN, now);
    }
}

impl TableSet for History {
    fn tables(&mut self) -> Vec<(&'static str, &mut dyn DynTable)> {
        vec![
            ("container", &mut self.containers.last_runs),
            ("event", &mut self.events.recent),
            ("event-archive", &mut self.events.archives),
            ("incident", &mut self.incidents.closed.recent),
            ("incident-archive", &mut self.incidents.closed.archives),
            ("incident-current", &mut self.incidents.current),
            (SAMPLE_TABLE, &mut self.uptime.blocks),
            ("uptime-target", &mut self.uptime.targets),
        ]
    }
}
