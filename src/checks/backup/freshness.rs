//! `backup.freshness`: the newest snapshot of each host and path is recent, and has not shrunk.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    BackupTarget, DEFAULT_INTERVAL, RETRY_INTERVAL,
    series::{self, Series},
};
use crate::{
    checks::{Check, Job, PlanContext, RunContext},
    client::backup::{BackupResult, Repository, Snapshot},
    model::{CheckResult, CheckState, Diagnosis, MetricDescriptor},
    util::{
        duration_between, format_bytes, format_count, format_duration, join_truncated, shell_quote,
    },
};

pub const CHECK: Check = Check::new(
    "backup.freshness",
    "The newest snapshot of each host and path is recent, and has not shrunk suddenly",
    plan,
)
.with_interval(DEFAULT_INTERVAL)
.with_backup_timeout()
.with_state::<FreshnessState>();

static TAKEN_AT: MetricDescriptor = MetricDescriptor::gauge(
    "stackproof_backup_snapshot_timestamp_seconds",
    "When the newest snapshot of a host and path was taken.",
);
static SIZE: MetricDescriptor = MetricDescriptor::gauge(
    "stackproof_backup_snapshot_size_bytes",
    "The size of the files in that snapshot, before deduplication.",
);

#[derive(Serialize, Deserialize)]
struct FreshnessState {
    read_at: Timestamp,
    backup_digest: String,
    series: SeriesStates,
}

/// Keyed by series name.
type SeriesStates = BTreeMap<String, SeriesState>;

/// The newest snapshot of a series.
#[derive(Clone, Serialize, Deserialize)]
struct SeriesState {
    snapshot_id: String,
    taken_at: Timestamp,
    size_bytes: u64,
    /// The size of the last earlier snapshot that had not shrunk.
    reference_bytes: u64,
}

impl SeriesState {
    fn has_shrunk(&self) -> bool {
        self.size_bytes < self.reference_bytes / 2
    }
}

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    BackupTarget::plan_jobs(&CHECK, plan_context, "Snapshots", run)
}

async fn run(target: Arc<BackupTarget>, context: RunContext) -> CheckResult {
    let backup_digest = target.compute_digest();
    let stored: Option<FreshnessState> = context.load_state();
    // A restart, a reload or a plain `doctor` does not wake the disk while the known snapshots suffice.
    if let Some(state) =
        stored.as_ref().filter(|state| !context.is_named && state.backup_digest == backup_digest)
        && let Some(remaining_time) = target.get_remaining_validity(state.read_at, context.now)
        && let result @ CheckResult { state: CheckState::Pass, ttl, .. } =
            evaluate_series(&target, &state.series, &context)
    {
        return result.with_collected_at(state.read_at).with_ttl(ttl.min(Some(remaining_time)));
    }
    let stored_states = stored.map(|state| state.series);
    let measure = async |repository: &Repository, series: Vec<Series>| {
        measure_series(repository, &series, stored_states).await
    };
    match target.read_repository(&context, measure).await {
        Ok(series) => evaluate_series(&target, &series, &context).with_state(&FreshnessState {
            read_at: context.now,
            backup_digest,
            series,
        }),
        Err(result) => *result,
    }
}

/// Returns the state of each series. Lists only the snapshots that `stored_states` lacks.
async fn measure_series(
    repository: &Repository,
    all_series: &[Series],
    stored_states: Option<SeriesStates>,
) -> BackupResult<SeriesStates> {
    let mut states = stored_states.unwrap_or_default();
    states.retain(|name, _| all_series.iter().any(|series| series.name == *name));
    let changed: Vec<_> = all_series
        .iter()
        .filter(|series| {
            states.get(&series.name).is_none_or(|state| state.snapshot_id != series.newest.id)
        })
        .collect();
    let get_baseline =
        |series: &'_ Series| series.previous.clone().filter(|_| !states.contains_key(&series.name));
    let baselines: Vec<_> = changed.iter().filter_map(|series| get_baseline(series)).collect();

    let mut sizes = BTreeMap::new();
    for snapshot in
        series::deduplicate(changed.iter().map(|series| &series.newest).chain(&baselines))
    {
        let snapshot_sizes = measure_snapshot(repository, snapshot, &changed).await?;
        sizes.insert(snapshot.id.clone(), snapshot_sizes);
    }
    for (index, series) in changed.iter().enumerate() {
        let get_size = |snapshot: &Snapshot| {
            sizes.get(&snapshot.id).map_or(0, |sizes: &Vec<u64>| sizes[index])
        };
        let reference_bytes = match states.get(&series.name) {
            Some(state) if state.has_shrunk() => state.reference_bytes,
            Some(state) => state.size_bytes,
            None => series.previous.as_ref().map_or(0, get_size),
        };
        let Snapshot { id, taken_at, .. } = &series.newest;
        states.insert(
            series.name.clone(),
            SeriesState {
                snapshot_id: id.clone(),
                taken_at: *taken_at,
                size_bytes: get_size(&series.newest),
                reference_bytes,
            },
        );
    }
    Ok(states)
}

/// Returns, for each of `all_series`, the size of its files in `snapshot`.
async fn measure_snapshot(
    repository: &Repository,
    snapshot: &Snapshot,
    all_series: &[&Series],
) -> BackupResult<Vec<u64>> {
    let mut sizes = vec![0_u64; all_series.len()];
    repository
        .visit_files(snapshot, |file| {
            for (size, _) in sizes
                .iter_mut()
                .zip(all_series)
                .filter(|(_, series)| series.contains(&file.original_path))
            {
                *size = size.saturating_add(file.size_bytes);
            }
        })
        .await?;
    Ok(sizes)
}

fn evaluate_series(
    target: &BackupTarget,
    states: &SeriesStates,
    context: &RunContext,
) -> CheckResult {
    let (id, max_age) = (&target.config.id, target.config.max_age.0);
    let get_age = |state: &SeriesState| duration_between(state.taken_at, context.now);
    let outdated = states.iter().filter(|(_, state)| get_age(state) > max_age);
    let outdated: Vec<_> = outdated
        .map(|(name, state)| format!("of {name} is {} old", format_duration(get_age(state))))
        .collect();
    let shrunk = states.iter().filter(|(_, state)| state.has_shrunk());
    let shrunk: Vec<_> = shrunk
        .map(|(name, state)| {
            format!(
                "{name} shrank from {} to {}",
                format_bytes(state.reference_bytes),
                format_bytes(state.size_bytes)
            )
        })
        .collect();

    let result = match states.values().map(get_age).max() {
        None => CheckResult::fail(Diagnosis {
            observed: format!("The repository of {id} has no snapshot{}", if target.config.ignore.is_empty() { "" } else { " that `ignore` does not exclude" }),
            meaning: "Nothing can be restored".into(),
            remedy: "Run the backup job, and check that it writes to this repository".into(),
        }),
        Some(_) if !outdated.is_empty() => CheckResult::fail(Diagnosis {
            observed: format!("The newest snapshot {}", join_truncated(outdated)),
            meaning: "The backup job has stopped or is failing, so later changes would be lost".into(),
            remedy: "Run the backup job, and read its log. For a slower schedule, raise `max_age`. List a retired host or path under the backup's `ignore`".into(),
        }),
        Some(_) if !shrunk.is_empty() => CheckResult::warn(Diagnosis {
            observed: format!("The backup of {}", join_truncated(shrunk)),
            meaning: "The source may have been unmounted or emptied, and pruning will remove the complete snapshots".into(),
            remedy: format!(
                "Check the source and the job's exclusions. If this is intended, run `{} forget --check {} --subject {}` after the next backup",
                context.resources.command_prefix, CHECK.id, shell_quote(id)
            ),
        }),
        Some(age) => CheckResult::pass(format!("{} backed up within the last {}", format_count(states.len(), "source"), format_duration(age))).with_ttl(max_age - age),
    };
    let samples = states.iter().flat_map(|(name, state)| {
        [
            TAKEN_AT.build_sample("source", name, state.taken_at.as_second() as f64),
            SIZE.build_sample("source", name, state.size_bytes as f64),
        ]
    });
    let ttl = result.ttl.unwrap_or(RETRY_INTERVAL);
    result.with_ttl(ttl).with_metrics(samples)
}
