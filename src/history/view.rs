//! Queries on a copy of the history.

use std::{cmp::Reverse, collections::HashMap, ops::Range, sync::Arc, time::Duration};

use jiff::{Span, Timestamp, tz::TimeZone};

use super::{
    Event, History, Incident, Summary,
    archive::LogView,
    uptime_log::{Block, HOUR_RETENTION, MINUTE_RETENTION},
};
use crate::{model::FindingFilter, util::truncate_to_seconds};

/// The history at one time.
pub struct HistoryView {
    /// In whole seconds.
    pub taken_at: Timestamp,
    retention: Duration,
    current_incidents: Vec<Arc<Incident>>,
    closed_incidents: LogView<Incident>,
    events: LogView<Event>,
    blocks: Vec<Block>,
    target_indexes: HashMap<String, u32>,
}

impl HistoryView {
    pub(super) fn new(history: &History, retention: Duration, now: Timestamp) -> Self {
        let History { incidents, events, uptime, .. } = history;
        Self {
            taken_at: truncate_to_seconds(now),
            retention,
            current_incidents: incidents
                .current
                .values()
                .map(|current| current.incident.clone())
                .collect(),
            closed_incidents: incidents.closed.take_view(),
            events: events.take_view(),
            blocks: uptime.blocks.values().cloned().chain(uptime.build_current_block()).collect(),
            target_indexes: uptime
                .targets
                .iter()
                .map(|(id, record)| (id.clone(), record.index))
                .collect(),
        }
    }

    /// Returns the time that is `age` before `taken_at`.
    pub fn get_start(&self, age: Duration) -> Timestamp {
        self.taken_at.checked_sub(age).unwrap_or(Timestamp::MIN)
    }

    /// Returns the incidents that match `filter` and were open within the last `age`, newest first.
    pub fn list_incidents(&self, filter: &FindingFilter, age: Duration) -> Vec<Arc<Incident>> {
        let since = self.get_start(age.min(self.retention));
        let current = self
            .current_incidents
            .iter()
            .filter(|incident| incident.ended_at.is_none_or(|at| at >= since));
        let incidents = current.cloned().chain(self.closed_incidents.iter_since(since));
        let mut incidents: Vec<_> = incidents
            .filter(|incident| filter.matches_target(&incident.get_finding_key()))
            .collect();
        incidents
            .sort_by_key(|incident| (Reverse(incident.started_at), incident.root_cause.is_some()));
        incidents
    }

    /// Returns the events of the last `age`, newest first. With `target_id`, omits those of other targets.
    pub fn list_events(&self, target_id: Option<&str>, age: Duration) -> Vec<Event> {
        let events = self.events.iter_since(self.get_start(age.min(self.retention)));
        let is_selected = |event: &Arc<Event>| {
            event.service.as_deref().zip(target_id).is_none_or(|(id, target_id)| id == target_id)
        };
        let mut events: Vec<_> = events.filter(is_selected).collect();
        events.sort_by_key(|event| Reverse(event.at));
        events.iter().map(|event| event.to_whole_seconds()).collect()
    }

    /// Whether the history has the service or proof `id`, which may since have been removed.
    pub fn has_target(&self, id: &str) -> bool {
        self.target_indexes.contains_key(id)
    }

    /// Returns the summary of each of `target_ids` over the last `age`.
    pub fn summarize_recent(&self, target_ids: &[&str], age: Duration) -> Vec<Summary> {
        self.summarize(target_ids, &[self.get_start(age), self.taken_at])
            .into_iter()
            .flatten()
            .collect()
    }

    /// Returns, for each of `target_ids`, its summary between each two consecutive `boundaries`. A
    /// block that spans a boundary is divided in proportion to time.
    pub fn summarize(&self, target_ids: &[&str], boundaries: &[Timestamp]) -> Vec<Vec<Summary>> {
        self.summarize_periods(target_ids, boundaries.array_windows())
    }

    /// Like `summarize`, for one target and several lists of boundaries. It decodes each block once.
    pub fn summarize_target<const N: usize>(
        &self,
        id: &str,
        boundary_lists: [&[Timestamp]; N],
    ) -> [Vec<Summary>; N] {
        let periods = boundary_lists.iter().flat_map(|boundaries| boundaries.array_windows());
        let mut summaries = self.summarize_periods(&[id], periods).into_iter().flatten();
        boundary_lists
            .map(|boundaries| summaries.by_ref().take(boundaries.len().saturating_sub(1)).collect())
    }

    fn summarize_periods<'a>(
        &self,
        target_ids: &[&str],
        periods: impl Iterator<Item = &'a [Timestamp; 2]>,
    ) -> Vec<Vec<Summary>> {
        let get_row = |(row, id): (usize, &&str)| Some((*self.target_indexes.get(*id)?, row));
        let rows: foldhash::HashMap<_, _> =
            target_ids.iter().enumerate().filter_map(get_row).collect();
        let clamp =
            |at: Timestamp| at.clamp(self.get_start(self.retention), self.taken_at).as_second();
        let periods: Vec<_> = periods.map(|&[start, end]| clamp(start)..clamp(end)).collect();
        let mut summaries = vec![vec![Summary::default(); periods.len()]; target_ids.len()];
        for block in &self.blocks {
            let get_fraction = |(column, period): (usize, &Range<i64>)| {
                let overlap_seconds = period
                    .end
                    .min(block.period.end)
                    .saturating_sub(period.start.max(block.period.start));
                (overlap_seconds > 0)
                    .then(|| (column, overlap_seconds as f64 / block.get_duration_seconds() as f64))
            };
            let fractions: Vec<_> = periods.iter().enumerate().filter_map(get_fraction).collect();
            if fractions.is_empty() {
                continue;
            }
            for (index, summary) in block.iter_summaries() {
                let Some(&row) = rows.get(&index) else { continue };
                for &(column, fraction) in &fractions {
                    summaries[row][column].merge_fraction(&summary, fraction);
                }
            }
        }
        for (summary, period) in summaries.iter_mut().flat_map(|row| row.iter_mut().zip(&periods)) {
            summary.limit_time((period.end - period.start).try_into().unwrap_or(u32::MAX));
        }
        summaries
    }
}

/// Returns the start of each of the last `day_count` days in `time_zone`, followed by `now`.
pub fn list_day_boundaries(day_count: u16, time_zone: &TimeZone, now: Timestamp) -> Vec<Timestamp> {
    let dates =
        time_zone.to_datetime(now).date().series(Span::new().days(-1)).take(day_count.into());
    let starts = dates.filter_map(|date| time_zone.to_timestamp(date.into()).ok());
    let mut boundaries: Vec<_> = std::iter::once(now).chain(starts).collect();
    boundaries.reverse();
    boundaries
}

/// Returns the boundaries of the shortest periods that the history has for the last `age`: minutes,
/// hours or days in `time_zone`. The last period ends at `now`.
pub fn list_chart_boundaries(
    age: Duration,
    time_zone: &TimeZone,
    now: Timestamp,
) -> Vec<Timestamp> {
    if age > HOUR_RETENTION {
        let day_count = age.as_secs().div_ceil(24 * 3600);
        return list_day_boundaries(day_count.try_into().unwrap_or(u16::MAX), time_zone, now);
    }
    let step_seconds: i64 = if age > MINUTE_RETENTION { 3600 } else { 60 };
    let local_second = now.as_second() + i64::from(time_zone.to_offset(now).seconds());
    let last_start = now.as_second() - local_second.rem_euclid(step_seconds);
    let starts = (0..=age.as_secs() as i64 / step_seconds)
        .rev()
        .map(|index| last_start - index * step_seconds);
    starts.filter_map(|second| Timestamp::from_second(second).ok()).chain([now]).collect()
}
