//! `backup.restore`: restores a random sample of each newest snapshot, and verifies it.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Arc,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    BackupTarget, DEFAULT_INTERVAL, RETRY_INTERVAL,
    sample::Sampler,
    series::{self, Series},
    verify::{self, Defect, RestoredFile, VerifiedCounts},
};
use crate::{
    checks::{Check, Job, PlanContext, RunContext},
    client::backup::{BackupError, BackupResult, Repository, Snapshot, SnapshotFile},
    model::{CheckResult, Diagnosis, MetricDescriptor, StateReason},
    util::{format_bytes, format_count, format_local_time, join_truncated},
};

pub const CHECK: Check = Check::new(
    "backup.restore",
    "A random sample of files is restored, and equals the live files",
    plan,
)
.with_interval(DEFAULT_INTERVAL)
.with_backup_timeout()
.with_state::<RestoreState>();

/// restic opens the repository again for each file.
const MAX_FILE_COUNT: usize = 20;

static RESTORED_AT: MetricDescriptor = MetricDescriptor::gauge(
    "stackproof_backup_restore_timestamp_seconds",
    "When a sample was last restored and verified.",
);

#[derive(Default, Serialize, Deserialize)]
struct RestoreState {
    /// The last run that passed, unless a later one failed.
    last_pass: Option<RestorePass>,
    /// The stored paths of the files that failed. Another random sample could miss them, and would
    /// report a recovery.
    failed_paths: BTreeSet<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct RestorePass {
    at: Timestamp,
    counts: VerifiedCounts,
    /// Identifies the backup's settings.
    backup_digest: String,
}

/// What one run found.
#[derive(Default)]
struct RestoreOutcome {
    counts: VerifiedCounts,
    /// Whether a snapshot has a file that is not empty.
    has_files: bool,
    /// The files that could not be restored, with the program's error.
    unrestorable: Vec<(Vec<SnapshotFile>, String)>,
    defects: Vec<(SnapshotFile, Defect)>,
}

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    BackupTarget::plan_jobs(&CHECK, plan_context, "Restore", run)
}

async fn run(target: Arc<BackupTarget>, context: RunContext) -> CheckResult {
    let state: RestoreState = context.load_state().unwrap_or_default();
    // A restart, a reload or a plain `doctor` does not download another sample.
    if let Some(pass) = state
        .last_pass
        .as_ref()
        .filter(|pass| !context.is_named && pass.backup_digest == target.compute_digest())
        && let Some(remaining_time) = target.get_remaining_validity(pass.at, context.now)
    {
        return build_pass_result(pass).with_collected_at(pass.at).with_ttl(remaining_time);
    }
    let test_samples = async |repository: &Repository, series: Vec<Series>| {
        let snapshots = series::deduplicate(series.iter().map(|series| &series.newest));
        let mut outcome = RestoreOutcome::default();
        for (index, snapshot) in snapshots.iter().enumerate() {
            let max_bytes = (target.config.sample_size.0 - outcome.counts.size_bytes)
                / (snapshots.len() - index) as u64;
            let mut sampler = Sampler::new(max_bytes, &state.failed_paths);
            repository.visit_files(snapshot, |file| sampler.add_file(file)).await?;
            outcome.has_files |= sampler.file_count > 0;
            let sample = sampler.finish((MAX_FILE_COUNT / snapshots.len()).max(1));
            test_sample(&target, repository, snapshot, sample, &mut outcome, &context).await?;
        }
        Ok(outcome)
    };
    match target.read_repository(&context, test_samples).await {
        Ok(outcome) => evaluate_outcome(&target, &outcome, context.now),
        Err(mut result) => {
            if !state.failed_paths.is_empty() {
                result.observed.push_str(". The last restore that finished failed");
            }
            result.with_state(&RestoreState { last_pass: None, ..state })
        }
    }
}

/// Restores and verifies `sample`, and adds the findings to `outcome`.
async fn test_sample(
    target: &BackupTarget,
    repository: &Repository,
    snapshot: &Snapshot,
    sample: Vec<SnapshotFile>,
    outcome: &mut RestoreOutcome,
    context: &RunContext,
) -> BackupResult<()> {
    let restored_paths = match repository.restore_files(snapshot, &sample).await {
        Ok(restored_paths) => restored_paths,
        Err((BackupError::Damaged(message), files)) => {
            outcome.unrestorable.push((files.to_vec(), message));
            return Ok(());
        }
        Err((error, _)) => return Err(error),
    };
    let to_restored_file = |(entry, restored_path): (SnapshotFile, _)| RestoredFile {
        live_path: target.config.to_live_path(&entry.original_path),
        entry,
        restored_path,
    };
    let files: Vec<_> = sample.into_iter().zip(restored_paths).map(to_restored_file).collect();
    let (taken_at, mut counts) = (snapshot.taken_at, outcome.counts);
    let verify = move || {
        verify::verify_files(&files, taken_at, &mut counts).map(|defects| (defects, counts))
    };
    let (defects, counts) = context
        .resources
        .path_executor
        .run(&Path::new(CHECK.id).join(&*target.config.id), verify)
        .await?;
    outcome.defects.extend(defects);
    outcome.counts = counts;
    Ok(())
}

fn evaluate_outcome(
    target: &BackupTarget,
    outcome: &RestoreOutcome,
    now: Timestamp,
) -> CheckResult {
    let id = &target.config.id;
    let format_name = |file: &SnapshotFile| file.original_path.display().to_string();
    let result = if let Some((files, message)) = outcome.unrestorable.first() {
        target.build_damage_result(format!(
            "Restoring {} from {id} failed: {message}",
            join_truncated(files.iter().map(format_name))
        ))
    } else if let Some((file, defect)) = outcome.defects.first() {
        CheckResult::fail(diagnose_defect(&format_name(file), defect))
    } else if !outcome.has_files {
        CheckResult::fail(Diagnosis {
            observed: format!("The newest snapshots of {id} contain no data"),
            meaning: "Nothing can be restored".into(),
            remedy: "Check the backup job's paths and exclusions, and that its source is mounted"
                .into(),
        })
    } else if outcome.counts.file_count == 0 {
        CheckResult::unverified(
            StateReason::TooLarge,
            Diagnosis {
                observed: format!(
                    "No file of {id} fits in {}",
                    format_bytes(target.config.sample_size.0)
                ),
                meaning: "No restore was tested".into(),
                remedy: "Raise the backup's `sample_size`".into(),
            },
        )
    } else {
        let pass =
            RestorePass { at: now, counts: outcome.counts, backup_digest: target.compute_digest() };
        return build_pass_result(&pass)
            .with_state(&RestoreState { last_pass: Some(pass), ..RestoreState::default() });
    };
    let failed_files = outcome
        .unrestorable
        .iter()
        .flat_map(|(files, _)| files)
        .chain(outcome.defects.iter().map(|(file, _)| file));
    let failed_paths = failed_files.map(|file| file.stored_path.clone()).collect();
    result.with_ttl(RETRY_INTERVAL).with_state(&RestoreState { last_pass: None, failed_paths })
}

fn diagnose_defect(name: &str, defect: &Defect) -> Diagnosis {
    match defect {
        Defect::DiffersFromLive => Diagnosis {
            observed: format!("The restored {name} differs from the live file, which has not changed since the backup"),
            meaning: "The backup job misses changes, or one of the two copies is corrupt".into(),
            remedy: "Restore the file to another directory, and check which copy is right. If it is the live one, back up again with restic's `--force` or Borg's `--files-cache=disabled`".into(),
        },
        Defect::CorruptDatabase(error) => Diagnosis {
            observed: format!("The restored SQLite database {name} is corrupt: {error}"),
            meaning: "The database was copied during a write, or the live one is corrupt too".into(),
            remedy: "Stop its program during the backup, or back up a copy from `sqlite3 DATABASE '.backup COPY'`".into(),
        },
    }
}

fn build_pass_result(&RestorePass { at, counts, .. }: &RestorePass) -> CheckResult {
    CheckResult::pass(format!(
        "Restored {} ({}) at {}. {} compared with unchanged live files, and {} checked",
        format_count(counts.file_count, "file"),
        format_bytes(counts.size_bytes),
        format_local_time(at),
        counts.compared_count,
        format_count(counts.database_count, "SQLite database"),
    ))
    .with_metric(&RESTORED_AT, at.as_second() as f64)
}
