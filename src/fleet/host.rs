//! The stored state of one host, and the ingestion of its reports and uploads.

use std::{io::Read, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    host_log::HostLog,
    report_order::{ReportSequencer, ReportTimestamps},
    telemetry::{BackupSection, DiskSection, SmartSection, UpdateSection},
};
use crate::{
    client::redact,
    config::LoadedConfig,
    eventlog::{
        CLOCK_SKEW_TOLERANCE, Deduplicator, EventAggregator, LogSummary, SeenEvents,
        parse::{self, LogReadError, telemetry},
        score::PreviousCounts,
    },
    model::deserialize_leniently,
    store::Compressed,
    system::{
        apt::AptSection, arrays::ArraysSection, clock_sync::ClockSection, units::UnitsSection,
        ups::UpsSection,
    },
    util::{is_same_host, truncate_chars},
};

/// Uploads without a collection time that arrive within this interval belong to one collection.
const COLLECTION_WINDOW: Duration = Duration::from_mins(5);
/// The limit on volumes, disks or updates in a section.
const MAX_LIST_LENGTH: usize = 256;
/// Each string in a section is truncated to this length.
const MAX_TEXT_CHARS: usize = 200;

/// A host that has reported at least once.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HostRecord {
    /// The collection that most recently showed the host to be running.
    pub latest_timestamps: ReportTimestamps,
    /// When the log was last received.
    pub log: Option<Section<LogReceipt>>,
    pub disk: Option<Section<DiskSection>>,
    pub disk_smart: Option<Section<SmartSection>>,
    pub backup_status: Option<Section<BackupSection>>,
    pub win_update: Option<Section<UpdateSection>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arrays: Option<Section<ArraysSection>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub units: Option<Section<UnitsSection>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ups: Option<Section<UpsSection>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clock: Option<Section<ClockSection>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub apt: Option<Section<AptSection>>,
    logs: Compressed<HostLog>,
    /// The deduplication state of the uploads.
    seen_events: Compressed<SeenEvents>,
    report_sequencer: ReportSequencer,
    upload_sequencer: ReportSequencer,
}

/// A section of the last report that included it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Section<T> {
    pub timestamps: ReportTimestamps,
    /// `None` if the sender failed to collect the section, or it is malformed.
    pub content: Option<T>,
    /// Whether collection failed or a field was malformed, so that `content` is incomplete.
    #[serde(default)]
    pub is_partial: bool,
}

impl Section<LogReceipt> {
    fn for_log(timestamps: ReportTimestamps, content: Option<LogReceipt>) -> Option<Self> {
        Some(Self { timestamps, content, is_partial: false })
    }
}

/// Marks that a log was received. The log itself is stored compressed.
#[derive(Clone, Serialize, Deserialize)]
pub struct LogReceipt {}

/// The result of ingesting a report or an upload.
pub struct IngestResult {
    /// The updated record, or `None` if nothing changed.
    pub host: Option<HostRecord>,
    /// Whether the report or upload counts as a new observation, as opposed to a replay.
    pub is_new: bool,
}

/// Why a report or an upload was rejected.
#[derive(Debug, thiserror::Error)]
pub enum IngestError {
    /// The body is not valid for this endpoint.
    #[error("{0}")]
    Invalid(String),
    /// The report's `agent_id` does not match the host of the token.
    #[error("this token reports only as {0}")]
    HostMismatch(String),
    #[error("the body cannot be read: {0}")]
    Unreadable(#[from] LogReadError),
}

impl HostRecord {
    /// Returns the log, the counts of the previous collection, and any reason why the log cannot
    /// pass.
    pub fn load_log(&self) -> (LogSummary, PreviousCounts, Option<&'static str>) {
        self.logs.decompress().into_scoring_input(self.get_log_evaluation_time())
    }

    /// Returns the time as of which the log is evaluated.
    pub fn get_log_evaluation_time(&self) -> Timestamp {
        self.log
            .as_ref()
            .map_or(self.latest_timestamps, |section| section.timestamps)
            .get_evaluation_time()
    }

    /// Ingests a version 0.19 telemetry `report`, which must be from `host_name`.
    pub fn ingest_report(
        mut self,
        host_name: &str,
        report: &Value,
        loaded_config: &Arc<LoadedConfig>,
        now: Timestamp,
    ) -> Result<IngestResult, IngestError> {
        let (timestamps, is_new) =
            self.report_sequencer.observe(validate_report(report, host_name)?, now);
        if !is_new {
            return Ok(IngestResult { host: None, is_new });
        }
        let snapshot = &report["snapshot"];
        let parser = SectionParser { snapshot, timestamps, loaded_config };
        parser.update("disk", &mut self.disk)?;
        parser.update("disk_smart", &mut self.disk_smart)?;
        parser.update("backup_status", &mut self.backup_status)?;
        parser.update("win_update", &mut self.win_update)?;
        parser.update("arrays", &mut self.arrays)?;
        parser.update("units", &mut self.units)?;
        parser.update("ups", &mut self.ups)?;
        parser.update("clock", &mut self.clock)?;
        parser.update("apt", &mut self.apt)?;
        match &snapshot["reliability"] {
            Value::Null => {}
            section if telemetry::has_failed(section) => {
                self.log = Section::for_log(timestamps, None)
            }
            _ => self.ingest_reported_log(report, timestamps, loaded_config),
        }
        Ok(self.record_last_seen(timestamps, is_new))
    }

    fn ingest_reported_log(
        &mut self,
        report: &Value,
        timestamps: ReportTimestamps,
        loaded_config: &Arc<LoadedConfig>,
    ) {
        let mut aggregator = EventAggregator::new(
            LogSummary::default(),
            loaded_config.clone(),
            timestamps.get_evaluation_time(),
        )
        .with_clock_skew(timestamps.get_clock_skew());
        telemetry::add_report(report, &mut aggregator);
        let mut logs = self.logs.decompress();
        let mut report_log = aggregator.take_summary();
        // A sender that uploads its log reports only the stability index.
        let has_groups = !std::mem::take(&mut report_log.has_failed);
        if has_groups
            && self
                .log
                .as_ref()
                .is_none_or(|section| section.timestamps.collected_at != timestamps.collected_at)
        {
            logs.prepare_next_report(&mut report_log, self.get_log_evaluation_time());
        } else if !has_groups {
            logs.previous_counts.stability_index = logs.reported.stability_index;
            report_log.newest_past_record_at = None;
        }
        if has_groups || logs.uploaded.newest_record_at.is_none() {
            self.log = Section::for_log(timestamps, Some(LogReceipt {}));
        }
        logs.set_reported(report_log, timestamps.get_evaluation_time());
        self.logs = Compressed::new(&logs);
    }

    /// Ingests a log `file` in any supported format other than a telemetry report.
    pub fn ingest_upload(
        mut self,
        file: impl Read,
        collected_at: Option<Timestamp>,
        loaded_config: &Arc<LoadedConfig>,
        now: Timestamp,
    ) -> Result<IngestResult, IngestError> {
        let is_due = |last_collected_at| {
            now.duration_since(last_collected_at).unsigned_abs() >= COLLECTION_WINDOW
        };
        let (timestamps, is_new) = match collected_at {
            Some(collected_at) => self.upload_sequencer.observe(collected_at, now),
            None if self.upload_sequencer.get_latest_collected_at().is_none_or(is_due) => {
                self.upload_sequencer.observe(now, now)
            }
            None => (ReportTimestamps::from_received_at(now), false),
        };
        let mut logs = self.logs.decompress();
        let previous_evaluated_at = self.get_log_evaluation_time();
        let evaluated_at = timestamps.get_evaluation_time().max(previous_evaluated_at.min(now));
        let max_record_time = timestamps
            .collected_at
            .max(evaluated_at)
            .checked_add(CLOCK_SKEW_TOLERANCE)
            .unwrap_or(Timestamp::MAX);
        let mut aggregate = logs.uploaded.clone();
        let previous_newest_past_record_at = aggregate.newest_past_record_at.take();
        let previous_newest_record_at = aggregate.newest_record_at.take();
        aggregate.record_count = 0;

        let mut aggregator = EventAggregator::new(aggregate, loaded_config.clone(), evaluated_at)
            .with_clock_skew(timestamps.get_clock_skew());
        aggregator.deduplicator =
            Some(Deduplicator::new(self.seen_events.decompress(), max_record_time));
        parse::read_log(file, None, &mut aggregator)?;
        let mut aggregate = aggregator.take_summary();
        let deduplicator = aggregator.deduplicator.expect("the deduplicator was set above");
        if aggregate.is_preaggregated {
            return Err(IngestError::Invalid(
                "the body is a telemetry report; send it to /api/v1/telemetry".into(),
            ));
        } else if aggregate.newest_record_at.is_some() && aggregate.newest_past_record_at.is_none()
        {
            let message = "all records are dated in the future; set the sender's clock";
            return Err(IngestError::Invalid(message.into()));
        }

        // An upload shortly after another may be a different log of the same host, so it confirms
        // only the patterns that it repeats.
        let time_since_last_log = self.log.as_ref().map(|section| {
            timestamps.collected_at.duration_since(section.timestamps.collected_at).unsigned_abs()
        });
        let is_later = if collected_at.is_some() {
            is_new && time_since_last_log > Some(Duration::ZERO)
        } else {
            aggregate.newest_past_record_at > previous_newest_past_record_at
        };
        let is_repeat = is_later && !deduplicator.duplicate_pattern_ids.is_empty();
        if is_new && (collected_at.is_none() || time_since_last_log >= Some(COLLECTION_WINDOW)) {
            logs.previous_counts.counts = logs.get_counts(previous_evaluated_at, None).counts;
        } else if is_repeat {
            logs.previous_counts.counts.extend(
                logs.get_counts(previous_evaluated_at, Some(&deduplicator.duplicate_pattern_ids))
                    .counts,
            );
        }
        logs.update_future_record_time(aggregate.newest_record_at, now);
        aggregate.newest_past_record_at =
            aggregate.newest_past_record_at.max(previous_newest_past_record_at);
        aggregate.newest_record_at = aggregate.newest_record_at.max(previous_newest_record_at);
        logs.set_uploaded(aggregate, evaluated_at);
        self.seen_events = Compressed::new(&deduplicator.finish(&logs.uploaded));
        self.logs = Compressed::new(&logs);
        if !is_new && collected_at.is_some() {
            return Ok(IngestResult { host: Some(self), is_new });
        }
        self.log = Section::for_log(timestamps, Some(LogReceipt {}));
        Ok(self.record_last_seen(timestamps, is_new || is_repeat))
    }

    /// Updates `latest_timestamps` unless `timestamps` is older, and returns the updated record.
    fn record_last_seen(mut self, timestamps: ReportTimestamps, is_new: bool) -> IngestResult {
        // If the local clock has moved back, `self.latest_timestamps` is in the future.
        if timestamps.last_seen_at >= self.latest_timestamps.last_seen_at
            || timestamps.received_at < self.latest_timestamps.received_at
        {
            self.latest_timestamps = timestamps;
        }
        IngestResult { host: Some(self), is_new }
    }
}

/// Validates that `report` is a telemetry report from `host_name`, and returns its
/// `collected_at`.
fn validate_report(report: &Value, host_name: &str) -> Result<Timestamp, IngestError> {
    let build_error = |message: &str| IngestError::Invalid(message.into());
    let sender =
        report["agent_id"].as_str().ok_or_else(|| build_error("the report has no `agent_id`"))?;
    if !is_same_host(sender, host_name) {
        return Err(IngestError::HostMismatch(host_name.into()));
    } else if report.get("type").is_some_and(|kind| kind != "telemetry") {
        return Err(build_error("the report's `type` is not `telemetry`"));
    } else if !report["snapshot"].is_object() {
        return Err(build_error("the report has no `snapshot`"));
    }
    let collected_at = report["collected_at"].as_str().and_then(|value| value.parse().ok());
    collected_at.ok_or_else(|| {
        build_error(
            "`collected_at` must be a timestamp with a time zone, such as 2027-01-02T10:00:00Z",
        )
    })
}

/// Parses the sections of one report.
struct SectionParser<'a> {
    snapshot: &'a Value,
    timestamps: ReportTimestamps,
    loaded_config: &'a LoadedConfig,
}

impl SectionParser<'_> {
    /// Replaces `stored` with the section `name`. A malformed section counts as failed, and does
    /// not invalidate the rest of the report.
    fn update<T: DeserializeOwned>(
        &self,
        name: &str,
        stored: &mut Option<Section<T>>,
    ) -> Result<(), IngestError> {
        let mut section = self.snapshot[name].clone();
        if section.is_null() {
            return Ok(());
        }
        self.sanitize_value(&mut section).ok_or_else(|| {
            IngestError::Invalid(format!("a list in `{name}` has over {MAX_LIST_LENGTH} entries"))
        })?;
        let is_metadata = |field: &String| field == "status" || field == "summary";
        let has_fields = section.as_object().is_some_and(|fields| !fields.keys().all(is_metadata));
        // PowerShell serializes a one-element array as the element itself.
        for list_name in ["disks", "recent", "volumes"] {
            if let Some(list) = section.get_mut(list_name).filter(|list| list.is_object()) {
                *list = Value::Array(vec![list.take()]);
            }
        }
        let has_failed = telemetry::has_failure_status(&section);
        let (content, has_malformed_fields) =
            deserialize_leniently(section).filter(|_| has_fields).unzip();
        let is_partial = has_failed || has_malformed_fields == Some(true);
        *stored = Some(Section { timestamps: self.timestamps, content, is_partial });
        Ok(())
    }

    /// Redacts secrets and truncates strings. Returns `None` if a list exceeds `MAX_LIST_LENGTH`.
    fn sanitize_value(&self, value: &mut Value) -> Option<()> {
        match value {
            Value::String(string) => {
                self.loaded_config.secrets.redact(string);
                *string = redact::remove_known_secrets(string);
                truncate_chars(string, MAX_TEXT_CHARS);
                Some(())
            }
            Value::Array(list) if list.len() > MAX_LIST_LENGTH => None,
            Value::Array(list) => {
                list.iter_mut().try_for_each(|element| self.sanitize_value(element))
            }
            Value::Object(map) => {
                map.values_mut().try_for_each(|element| self.sanitize_value(element))
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => Some(()),
        }
    }
}
