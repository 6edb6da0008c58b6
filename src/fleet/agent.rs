//! Collects the telemetry report of the local Linux host.

use std::{
    cmp::Reverse,
    io,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::telemetry::{DiskSection, SmartSection, Volume};
use crate::{
    config::LoadedConfig,
    eventlog::{
        JournalState, LogSummary, PatternStats, SCORING_WINDOW,
        parse::{journal::JournalReadResult, telemetry::TelemetryEventGroup},
    },
    system::{
        PerPathExecutor, apt, arrays, clock_sync,
        collect::{CollectError, Collected},
        mounts, smart, units, ups,
    },
    util::{format_duration, format_root_cause},
};

/// The maximum number of log patterns in one report.
const MAX_PATTERN_COUNT: usize = 40;
/// The number of patterns reserved for critical ones, and again for the most recent ones.
const RESERVED_PATTERN_COUNT: usize = 8;
const JOURNAL_READ_TIMEOUT: Duration = Duration::from_mins(5);
const COLLECT_TIMEOUT: Duration = Duration::from_mins(2);
const MOUNT_LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);

/// The state between reports. Each report is complete, so the state is not persisted.
#[derive(Default)]
pub struct Agent {
    journal: JournalState,
    /// The time and the result of the last SMART reading.
    disks: Option<(Timestamp, Vec<smart::SmartReport>)>,
    /// Whether the last SMART reading must be repeated, because the server counts the next report
    /// as a second observation.
    is_smart_unconfirmed: bool,
    executor: PerPathExecutor,
}

impl Agent {
    pub async fn collect_report(
        &mut self,
        host_name: &str,
        loaded_config: &Arc<LoadedConfig>,
    ) -> Value {
        let now = Timestamp::now();
        let sections = [
            ("reliability", Some(self.collect_log(loaded_config, now).await)),
            ("disk", Some(self.collect_disk_space(loaded_config).await)),
            ("disk_smart", self.collect_smart_data(now).await),
            ("arrays", collect_section(arrays::collect(&self.executor)).await),
            ("units", collect_section(units::collect()).await),
            ("ups", collect_section(ups::collect()).await),
            ("clock", collect_section(clock_sync::collect()).await),
            ("apt", collect_section(apt::collect()).await),
        ];
        let build_section = |(section_name, result): (&str, Option<Result<Value, String>>)| {
            let mut section = result?.unwrap_or_else(|error| {
                tracing::warn!(
                    section = section_name,
                    error,
                    "collecting a section failed; reporting its status as error"
                );
                json!({"status": "error"})
            });
            section.as_object_mut()?.entry("status").or_insert("ok".into());
            Some((section_name.to_owned(), section))
        };
        let snapshot: Value = sections.into_iter().filter_map(build_section).collect();
        json!({"type": "telemetry", "agent_id": host_name, "collected_at": now, "snapshot": snapshot})
    }

    async fn collect_log(
        &mut self,
        loaded_config: &Arc<LoadedConfig>,
        now: Timestamp,
    ) -> Result<Value, String> {
        let previous_state = self.journal.clone();
        let loaded_config = loaded_config.clone();
        let read = move || {
            previous_state.read_new_entries(
                &loaded_config,
                now,
                now,
                Instant::now() + JOURNAL_READ_TIMEOUT,
            )
        };
        let (read_result, journal) = self.executor.run("journal".as_ref(), read).await;
        let is_complete = match read_result {
            JournalReadResult::Success { is_complete, .. } => is_complete,
            JournalReadResult::NotFound => return Err("no journal found".into()),
            JournalReadResult::JournalctlMissing => {
                return Err("`journalctl` is not installed".into());
            }
            JournalReadResult::PermissionDenied => {
                return Err("reading the journal requires the group `systemd-journal`".into());
            }
            JournalReadResult::Failed(error) => return Err(error),
        };
        self.journal = journal;
        match self.journal.summary.newest_past_record_at {
            _ if !is_complete => Err("only part of the journal has been read so far".into()),
            None => Err("the journal has no entries from the last 7 days".into()),
            Some(_) => Ok(build_reliability_section(&self.journal.summary)),
        }
    }

    /// Measures the configured directories, or else all data filesystems.
    async fn collect_disk_space(&self, loaded_config: &LoadedConfig) -> Result<Value, String> {
        let mount_points = match &loaded_config.config.storage[..] {
            [] => mounts::list_data_filesystems(
                &mounts::read_host_mount_table().map_err(|error| format_root_cause(&error))?,
            ),
            declared => declared.iter().map(|storage| storage.path.to_path_buf()).collect(),
        };
        let inspect_directory = if loaded_config.config.storage.is_empty() {
            mounts::inspect_host_directory
        } else {
            mounts::inspect_directory
        };
        let read_volume = async |mount_point: PathBuf| {
            let mount = mount_point.display().to_string();
            let directory = mount_point.clone();
            let lookup = self.executor.run(&mount_point, move || inspect_directory(&directory));
            match timeout(MOUNT_LOOKUP_TIMEOUT, lookup).await {
                Ok(Ok(mounts::MountedPath { usage, mount: mount_entry, .. }))
                    if usage.total_bytes > 0 =>
                {
                    Volume {
                        mount,
                        removable: mounts::is_removable(&mount_entry).then_some(true),
                        total_bytes: Some(usage.total_bytes as f64),
                        free_bytes: Some(usage.free_bytes as f64),
                        percent_used: Some(
                            100.0 - 100.0 * usage.free_bytes as f64 / usage.total_bytes as f64,
                        ),
                    }
                }
                _ => Volume { mount, ..Volume::default() },
            }
        };
        Ok(json!(DiskSection {
            volumes: join_all(mount_points.into_iter().map(read_volume)).await
        }))
    }

    /// Returns `None` if `smartctl` has never been found, or has never listed a disk.
    async fn collect_smart_data(&mut self, now: Timestamp) -> Option<Result<Value, String>> {
        let is_expired =
            |read_at| now.duration_since(read_at).unsigned_abs() >= smart::READ_INTERVAL;
        let is_due = self.disks.as_ref().is_none_or(|(read_at, _)| is_expired(*read_at));
        if std::mem::replace(&mut self.is_smart_unconfirmed, is_due) || is_due {
            match smart::read_disks(self.disks.as_ref().map_or(&[], |(_, disks)| disks), now).await
            {
                Ok(disks) if disks.is_empty() && self.disks.is_none() => {}
                Ok(disks) => self.disks = Some((now, disks)),
                Err(error) if error.kind() == io::ErrorKind::NotFound && self.disks.is_none() => {}
                Err(error) => return Some(Err(format_root_cause(&error))),
            }
        }
        self.disks.clone().map(|(_, disks)| Ok(json!(SmartSection { disks })))
    }
}

/// Returns the section that `collect` reads, or `None` if the host does not have it.
async fn collect_section(
    collect: impl Future<Output = Collected<impl Serialize>>,
) -> Option<Result<Value, String>> {
    match timeout(COLLECT_TIMEOUT, collect).await {
        Ok(Ok(section)) => Some(Ok(json!(section))),
        Ok(Err(CollectError::NotApplicable(_))) => None,
        Ok(Err(CollectError::Failed(error))) => Some(Err(error)),
        Err(_) => Some(Err(format!("timed out after {}", format_duration(COLLECT_TIMEOUT)))),
    }
}

fn build_reliability_section(log: &LogSummary) -> Value {
    let events: Vec<_> = select_patterns(log.patterns.values().collect())
        .into_iter()
        .map(TelemetryEventGroup::from)
        .collect();
    let truncated_count =
        (log.patterns.len() - events.len()) as u64 + log.dropped_count + log.corrupt_count;
    let error_count = log
        .patterns
        .values()
        .filter(|pattern| pattern.is_error())
        .map(PatternStats::count_events)
        .sum::<u64>();
    json!({
        "stability_index": null,
        "recent_crashes": error_count,
        "window_days": SCORING_WINDOW.as_secs() / (24 * 3600),
        "truncated": truncated_count > 0,
        "truncated_count": truncated_count,
        "boot_sessions": log.list_boot_times(Timestamp::now()),
        "events": events,
    })
}

/// Selects by priority: critical, most recent, known to have an impact, then most frequent.
fn select_patterns(mut remaining: Vec<&PatternStats>) -> Vec<&PatternStats> {
    remaining.sort_by_key(|pattern| Reverse(pattern.last_seen));
    let mut selected: Vec<_> = remaining
        .extract_if(.., |pattern| pattern.is_critical())
        .take(RESERVED_PATTERN_COUNT)
        .collect();
    selected.extend(remaining.drain(..RESERVED_PATTERN_COUNT.min(remaining.len())));
    remaining.sort_by_cached_key(|pattern| {
        Reverse((pattern.has_builtin_impact(), pattern.count_events()))
    });
    selected.extend(remaining);
    selected.truncate(MAX_PATTERN_COUNT);
    selected
}
