//! `backup.coverage`: names the containers' volumes that no snapshot contains.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    BackupTarget, DEFAULT_INTERVAL,
    series::{self, Series},
    volumes,
};
use crate::{
    checks::{Check, Job, PlanContext, RunContext, common::results::docker_error_to_result},
    client::backup::Repository,
    model::{
        CheckOutput, CheckResult, Diagnosis, FindingKey, MetricDescriptor, StateReason,
        SubjectResult,
    },
    system::host_root,
    util::{format_count, is_same_host, join_truncated, shell_quote},
};

pub const CHECK: Check = Check::new(
    "backup.coverage",
    "A snapshot contains each container's configuration and data",
    plan,
)
.with_interval(DEFAULT_INTERVAL)
.with_backup_timeout()
.with_discovery()
.with_state::<CoverageState>();

const TITLE: &str = "Coverage";

static UNCOVERED: MetricDescriptor = MetricDescriptor::gauge(
    "stackproof_backup_uncovered_volumes",
    "Containers' volumes that no snapshot contains.",
);

struct CoverageTarget {
    backups: Vec<BackupTarget>,
    /// The host path of each volume, with the names of the services that use it.
    volumes: BTreeMap<PathBuf, BTreeSet<String>>,
}

/// The last complete result, so that a change to a container lists no snapshot again.
#[derive(Serialize, Deserialize)]
struct CoverageState {
    read_at: Timestamp,
    backup_digests: Vec<String>,
    /// Whether a snapshot has each volume. An empty volume needs none.
    is_covered: BTreeMap<PathBuf, bool>,
}

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    let backups = BackupTarget::list_all(&CHECK, plan_context);
    let (key, title) = (FindingKey::new(CHECK.id), format!("{TITLE} of backups"));
    let job = if backups.is_empty() {
        return vec![super::build_undeclared_job(&CHECK, TITLE)];
    } else if let Some(Err(error)) = &plan_context.stack.discovery_result {
        Job::from_result(key, title, docker_error_to_result(error.clone()))
    } else {
        Job::new(
            key,
            title,
            CoverageTarget { backups, volumes: volumes::list_expected(&plan_context.stack) },
            run,
        )
    };
    vec![job.with_listing().with_rerun_on_container_change()]
}

async fn run(target: Arc<CoverageTarget>, context: RunContext) -> CheckOutput {
    if target.volumes.is_empty() {
        let diagnosis = Diagnosis {
            observed: "No container has a configuration or data volume".into(),
            meaning: "There is nothing to compare with the snapshots".into(),
            remedy: "None is needed".into(),
        };
        return CheckOutput::from_complete_listing(
            Vec::new(),
            CheckResult::skipped(StateReason::NotConfigured, diagnosis),
        );
    }
    let backup_digests: Vec<_> = target.backups.iter().map(BackupTarget::compute_digest).collect();
    if let Some(state) = context.load_state::<CoverageState>()
        && let Some(remaining_time) = target
            .backups
            .first()
            .and_then(|backup| backup.get_remaining_validity(state.read_at, context.now))
        && !context.is_named
        && state.backup_digests == backup_digests
        && target.volumes.keys().all(|path| {
            state
                .is_covered
                .get(path)
                .is_some_and(|&is_covered| is_covered || !context.is_on_demand)
        })
    {
        let (items, summary) = evaluate_coverage(&target, &state, &context);
        return CheckOutput::from_complete_listing(items, summary.with_ttl(remaining_time));
    }

    let paths = Vec::from_iter(target.volumes.keys().cloned());
    let mut uncovered = context
        .resources
        .path_executor
        .run(Path::new(CHECK.id), || index_populated_volumes(paths))
        .await;
    let mut read_failure = None;
    for backup in &target.backups {
        if !uncovered.is_empty() {
            read_failure =
                remove_covered(backup, &mut uncovered, &context).await.err().or(read_failure);
        }
    }
    // `backup.restore` reports a damaged repository.
    if let Some(result) = read_failure.filter(|_| !uncovered.is_empty()) {
        let reason = result.reason.unwrap_or(StateReason::Unavailable);
        return CheckOutput::from_partial_listing(Vec::new(), result.into_unverified(reason));
    }
    let uncovered: BTreeSet<_> = uncovered.into_values().flatten().collect();
    let is_covered =
        target.volumes.keys().map(|path| (path.clone(), !uncovered.contains(path))).collect();
    let state = CoverageState { read_at: context.now, backup_digests, is_covered };
    let (items, summary) = evaluate_coverage(&target, &state, &context);
    CheckOutput::from_complete_listing(items, summary.with_state(&state))
}

/// Volumes by each path under which a snapshot could have their files.
type VolumeIndex = HashMap<PathBuf, Vec<PathBuf>>;

/// Indexes the `volumes` that are not known to be empty, with and without symbolic links resolved.
fn index_populated_volumes(volumes: Vec<PathBuf>) -> VolumeIndex {
    let mut index = VolumeIndex::new();
    for volume in
        volumes.into_iter().filter(|volume| volumes::may_contain_file(&host_root::resolve(volume)))
    {
        for path in BTreeSet::from([host_root::canonicalize(&volume), volume.clone()]) {
            index.entry(path).or_default().push(volume.clone());
        }
    }
    index
}

/// Removes the volumes from `uncovered` that a newest snapshot of `backup` has a file of.
async fn remove_covered(
    backup: &BackupTarget,
    uncovered: &mut VolumeIndex,
    context: &RunContext,
) -> Result<(), Box<CheckResult>> {
    let scan_snapshots = async |repository: &Repository, mut series: Vec<Series>| {
        // Another machine's snapshot may have the same paths. A job in a container has any host name.
        let is_local =
            |series: &Series| is_same_host(&series.newest.host, &context.resources.hostname);
        if series.iter().any(is_local) {
            series.retain(is_local);
        }
        for snapshot in series::deduplicate(series.iter().map(|series| &series.newest)) {
            repository
                .visit_files(snapshot, |file| {
                    for ancestor in backup.config.to_live_path(&file.original_path).ancestors() {
                        if let Some(covered) = uncovered.remove(ancestor) {
                            uncovered.retain(|_, volumes| {
                                volumes.retain(|volume| !covered.contains(volume));
                                !volumes.is_empty()
                            });
                        }
                    }
                })
                .await?;
        }
        Ok(())
    };
    backup.read_repository(context, scan_snapshots).await
}

/// Returns a warning for each uncovered volume, and the summary.
fn evaluate_coverage(
    target: &CoverageTarget,
    state: &CoverageState,
    context: &RunContext,
) -> (Vec<SubjectResult>, CheckResult) {
    let build_item = |(path, services): (&PathBuf, &BTreeSet<String>)| {
        let (path, services) =
            (path.display(), join_truncated(services.iter().map(String::as_str)));
        let result = CheckResult::warn(Diagnosis {
            observed: format!("No snapshot contains {path}, a volume of {services}"),
            meaning: "These files would be lost with their disk".into(),
            remedy: format!(
                "Add the path to a backup job. If a job stores it under another path, map that with `paths`. If it is disposable or a dump covers it, run `{} suppress add --check {} --subject {} --reason 'Not needed'`",
                context.resources.command_prefix,
                CHECK.id,
                shell_quote(&path)
            ),
        });
        SubjectResult::new(
            path.to_string(),
            format!("Backup of {services}"),
            result.skip_confirmation(),
        )
    };
    let items: Vec<_> = target
        .volumes
        .iter()
        .filter(|(path, _)| state.is_covered.get(*path) == Some(&false))
        .map(build_item)
        .collect();
    let total_count = target.volumes.len();
    let summary = CheckResult::pass(format!(
        "Compared {} with the snapshots, and reported {} as missing",
        format_count(total_count, "volume"),
        items.len()
    ));
    let summary = summary.with_metric(&UNCOVERED, items.len() as f64);
    (items, summary)
}
