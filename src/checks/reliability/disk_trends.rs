//! Follows the SMART counters and the wear of each disk from one reading to the next.

use jiff::Timestamp;

use crate::{
    model::{CounterTrend, TrendPhase},
    system::smart::{DiskTrends, SmartReport},
    util::format_count,
};

/// Healthy disks have a few reallocated sectors.
const REALLOCATED_SECTOR_THRESHOLD: u64 = 10;
/// Enough notice to buy a disk and copy the data.
const WEAR_OUT_NOTICE_DAYS: u64 = 90;

/// Returns `current` with the trends that continue those in `previous`.
pub(super) fn attach_trends(
    previous: &[SmartReport],
    current: &[SmartReport],
    now: Timestamp,
) -> Vec<SmartReport> {
    let attach = |disk: &SmartReport| {
        let is_same_disk = |old: &&SmartReport| match (&old.serial_hash, &disk.serial_hash) {
            (Some(old_hash), Some(hash)) => old_hash == hash,
            // Twin disks without a serial number or a device name cannot be told apart.
            _ => {
                let is_twin = |other: &&SmartReport| {
                    (&other.model, &other.device) == (&disk.model, &disk.device)
                };
                is_twin(old) && current.iter().filter(is_twin).count() == 1
            }
        };
        let old = previous
            .iter()
            .find(is_same_disk)
            .and_then(|old| old.trends.clone())
            .unwrap_or_default();
        // A disk in standby repeats its last reading, which shows nothing about the time since.
        let read_at = disk.read_at.unwrap_or(now);
        let mut trends = DiskTrends {
            unreadable_sectors: CounterTrend::observe(
                old.unreadable_sectors,
                disk.unreadable_sectors,
                read_at,
            ),
            replaced_sectors: CounterTrend::observe(
                old.replaced_sectors,
                disk.replaced_sectors,
                read_at,
            ),
            uncorrected_errors: CounterTrend::observe(
                old.uncorrected_errors,
                disk.uncorrected_errors,
                read_at,
            ),
            wear: old.wear,
        };
        disk.wear.into_iter().for_each(|percent| trends.wear.observe(percent, read_at));
        SmartReport { trends: Some(trends.into()), ..disk.clone() }
    };
    current.iter().map(attach).collect()
}

/// Predicates on a disk's counters and wear, to follow its name.
#[derive(Default)]
pub(super) struct TrendSummary {
    /// What warrants a warning.
    pub symptoms: Vec<String>,
    /// The counters that are high, and no longer change.
    pub static_counts: Vec<String>,
}

pub(super) fn summarize_trends(disk: &SmartReport) -> TrendSummary {
    let trends = disk.trends.clone().unwrap_or_default();
    let mut summary = TrendSummary::default();
    for (count, trend, threshold, noun) in [
        (disk.unreadable_sectors, trends.unreadable_sectors, 1, "unreadable sector"),
        (
            disk.replaced_sectors,
            trends.replaced_sectors,
            REALLOCATED_SECTOR_THRESHOLD,
            "replaced sector",
        ),
        (disk.uncorrected_errors, trends.uncorrected_errors, 1, "uncorrected error"),
    ] {
        let Some(count) = count else { continue };
        let description = format!("has {}", format_count(count as usize, noun));
        match trend.map_or(TrendPhase::New, |trend| trend.phase) {
            TrendPhase::Growing(start) => {
                summary.symptoms.push(format!("{description}, up from {start}"))
            }
            _ if count < threshold => {}
            TrendPhase::New => summary.symptoms.push(description),
            TrendPhase::Static => {
                summary.static_counts.push(format!("{description}, no longer growing"))
            }
        }
    }
    match trends.wear.remaining_days.filter(|&days| days <= WEAR_OUT_NOTICE_DAYS) {
        _ if disk.wear >= Some(100.0) => {
            summary.symptoms.push("has used all of its rated life".into())
        }
        Some(days) => summary.symptoms.push(format!(
            "will reach its rated life in about {}",
            format_count(days as usize, "day")
        )),
        None => {}
    }
    summary
}
