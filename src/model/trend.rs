//! How an error counter or a disk's wear has developed.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::util::duration_between;

const DAY: Duration = Duration::from_hours(24);
/// How long a counter must be unchanged after its first reading to count as static.
const NEW_PERIOD: Duration = DAY;
/// The same period after it has grown.
const GROWTH_PERIOD: Duration = DAY.saturating_mul(7);
/// How much history a projection of wear uses, at least and at most.
const MIN_WEAR_SPAN: Duration = DAY.saturating_mul(14);
const MAX_WEAR_SPAN: Duration = DAY.saturating_mul(365);
/// Wear is reported in whole percent, so a smaller increase may be rounding.
const MIN_WEAR_INCREASE: f64 = 2.0;
const MAX_WEAR_SAMPLE_COUNT: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TrendPhase {
    /// It is not yet known whether the counter grows.
    New,
    /// It has recently grown, from this value.
    Growing(u64),
    Static,
}

/// An error counter and its recent changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CounterTrend {
    pub value: u64,
    pub phase: TrendPhase,
    /// When it was first read, or last grew.
    pub since: Timestamp,
}

impl CounterTrend {
    /// Returns the trend after a reading of `value` at `read_at`. `None` is a failed reading.
    pub fn observe(previous: Option<Self>, value: Option<u64>, read_at: Timestamp) -> Option<Self> {
        let Some(value) = value else { return previous };
        let Some(previous) = previous else {
            return Some(Self { value, phase: TrendPhase::New, since: read_at });
        };
        let age = duration_between(previous.since, read_at);
        let phase = match previous.phase {
            TrendPhase::Growing(start)
                if value > start && (value > previous.value || age < GROWTH_PERIOD) =>
            {
                previous.phase
            }
            _ if value > previous.value => TrendPhase::Growing(previous.value),
            TrendPhase::New if age < NEW_PERIOD => TrendPhase::New,
            _ => TrendPhase::Static,
        };
        Some(Self {
            value,
            phase,
            since: if value > previous.value { read_at } else { previous.since },
        })
    }
}

/// The history of a disk's wear, in percent of its rated life.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WearTrend {
    /// The first reading of each value, oldest first.
    samples: Vec<(Timestamp, f64)>,
    /// The day on which wear reaches 100% at the average rate of `samples`.
    pub worn_out_at: Option<Timestamp>,
    /// The time from the last reading to `worn_out_at`.
    pub remaining_days: Option<u64>,
}

impl WearTrend {
    pub fn observe(&mut self, percent: f64, read_at: Timestamp) {
        self.samples.retain(|&(at, earlier)| {
            earlier <= percent && duration_between(at, read_at) < MAX_WEAR_SPAN
        });
        if self.samples.last().is_none_or(|&(_, last)| last < percent)
            && self.samples.len() < MAX_WEAR_SAMPLE_COUNT
        {
            self.samples.push((read_at, percent));
        }
        self.remaining_days = self.samples.first().and_then(|&(start, start_percent)| {
            let (span, increase) = (duration_between(start, read_at), percent - start_percent);
            (span >= MIN_WEAR_SPAN && increase >= MIN_WEAR_INCREASE)
                .then(|| (span.div_duration_f64(DAY) * (100.0 - percent) / increase) as u64)
        });
        let day_seconds = DAY.as_secs() as i64;
        let today = read_at.as_second() / day_seconds;
        self.worn_out_at = self.remaining_days.and_then(|days| {
            Timestamp::from_second(today.checked_add_unsigned(days)?.checked_mul(day_seconds)?).ok()
        });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{TrendPhase::*, *};

    fn to_timestamp(day: u32) -> Timestamp {
        Timestamp::UNIX_EPOCH + DAY * day
    }

    #[test]
    fn counter_is_new_then_static_and_grows_for_a_week() {
        let mut trend = None;
        for (day, value, expected) in [
            (0, Some(8), New),
            (1, None, New),
            (1, Some(8), Static),
            (2, Some(9), Growing(8)),
            (5, Some(12), Growing(8)),
            (11, Some(12), Growing(8)),
            (12, Some(12), Static),
            (13, Some(13), Growing(12)),
            (14, Some(0), Static),
        ] {
            trend = CounterTrend::observe(trend, value, to_timestamp(day));
            assert_eq!(trend.unwrap().phase, expected, "day {day}");
        }
    }

    #[test]
    fn wear_is_projected_only_from_enough_history() {
        let mut trend = WearTrend::default();
        for (day, percent, expected_days) in [
            (0, 80.0, None),
            (5, 85.0, None),
            (20, 90.0, Some(20)),
            (100, 90.0, Some(100)),
            (101, 1.0, None),
        ] {
            trend.observe(percent, to_timestamp(day));
            assert_eq!(
                trend.worn_out_at,
                expected_days.map(|days| to_timestamp(day + days)),
                "day {day}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::build_proptest_config())]

        #[test]
        fn counter_that_increases_is_growing_at_any_time(readings in prop::collection::vec((0..30_u32, 0..5_u64), 1..20)) {
            let mut previous: Option<CounterTrend> = None;
            for (day, value) in readings {
                let trend = CounterTrend::observe(previous, Some(value), to_timestamp(day)).unwrap();
                let is_growing = matches!(trend.phase, Growing(start) if start < value);
                prop_assert!(is_growing || previous.is_none_or(|previous| value <= previous.value));
                previous = Some(trend);
            }
        }
    }
}
