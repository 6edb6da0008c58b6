//! Fixtures for the unit tests of the reliability checks.

use std::time::Duration;

use serde_json::{Value, json};

use super::{LogSnapshot, ScoringInput};
use crate::{
    checks::test_support::{NOW, build_run_context},
    fleet::ReportTimestamps,
};

pub(super) use crate::checks::test_support::{build_host_record, build_host_target};

pub(super) const TIMESTAMPS: ReportTimestamps =
    ReportTimestamps { collected_at: NOW, received_at: NOW, last_seen_at: NOW };

/// Returns a report's entry for `count` errors, of which the last was `age_hours` before `NOW`.
pub(super) fn build_event(source: &str, event_id: u32, count: u64, age_hours: u64) -> Value {
    let last_seen = NOW - Duration::from_hours(age_hours);
    json!({
        "source": source, "event_id": event_id, "level": "error", "count": count,
        "last_seen": last_seen, "by_day": {last_seen.strftime("%F").to_string(): count},
    })
}

/// Returns the input for a report's `reliability` section, with the bundled rules and no model.
pub(super) fn build_scoring_input(section: &Value) -> ScoringInput {
    let host = build_host_record(&json!({"reliability": section}), Duration::ZERO);
    build_host_target("").build_scoring_input(LogSnapshot::from(&host).into(), &build_run_context())
}
