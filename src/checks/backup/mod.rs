//! Checks of restic and Borg repositories.

mod coverage;
mod freshness;
mod restore;
mod sample;
mod series;
mod verify;
mod volumes;

use std::{fs, path::Path, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::timeout_at;

use self::series::Series;
use super::{Check, Job, PlanContext, RunContext};
use crate::{
    client::backup::{BackupError, BackupResult, Repository},
    config::BackupConfig,
    model::{CheckResult, Diagnosis, FindingKey, StateReason},
    system::watchdog::ScratchDirectory,
    util::{compute_fingerprint, duration_between, shell_quote},
};

pub const CHECKS: &[Check] = &[freshness::CHECK, restore::CHECK, coverage::CHECK];

/// Reading a repository may wake its disk, or cost money.
const DEFAULT_INTERVAL: Duration = Duration::from_hours(24);
/// The time to the next run after one that did not pass.
const RETRY_INTERVAL: Duration = Duration::from_hours(1);
/// The time to the next run after one that a request cut short.
const INTERRUPTED_RETRY_INTERVAL: Duration = Duration::from_mins(1);
/// How long before the scheduler's deadline a run returns its own timeout result.
const DEADLINE_MARGIN: Duration = Duration::from_millis(200);
/// The directory in the state directory that holds caches and restored files during a run.
const SCRATCH_DIRECTORY_NAME: &str = "scratch";

/// Removes the restored files that a power failure, or the kill of a whole container, left behind.
/// The caller must hold the lock of `state_dir`.
pub fn remove_scratch_files(state_dir: &Path) {
    fs::remove_dir_all(state_dir.join(SCRATCH_DIRECTORY_NAME)).ok();
}

/// A declared backup, as the target of one check.
struct BackupTarget {
    config: BackupConfig,
    /// The check's interval.
    interval: Duration,
}

impl BackupTarget {
    fn list_all(check: &Check, plan_context: &PlanContext) -> Vec<Self> {
        let config = &plan_context.loaded_config.config;
        let interval = check.get_interval(config);
        config.backups.iter().map(|backup| Self { config: backup.clone(), interval }).collect()
    }

    /// Plans one job for each backup, or one that is skipped if there is none.
    fn plan_jobs<F>(
        check: &Check,
        plan_context: &PlanContext,
        title: &str,
        run: fn(Arc<Self>, RunContext) -> F,
    ) -> Vec<Job>
    where
        F: Future<Output = CheckResult> + Send + 'static,
    {
        let build_job = |target: Self| {
            let id = &target.config.id;
            Job::new(
                FindingKey::new(check.id).with_subject(id),
                format!("{title} of backup {id}"),
                target,
                run,
            )
        };
        let jobs: Vec<_> = Self::list_all(check, plan_context).into_iter().map(build_job).collect();
        if jobs.is_empty() { vec![build_undeclared_job(check, title)] } else { jobs }
    }

    /// Calls `read` with the repository and its series. The error is the result for the check.
    async fn read_repository<T>(
        &self,
        context: &RunContext,
        read: impl AsyncFnOnce(&Repository, Vec<Series>) -> BackupResult<T>,
    ) -> Result<T, Box<CheckResult>> {
        let open_and_read = async {
            let (program, config) =
                self.config.get_repository().ok_or(BackupError::NotInstalled)?;
            let scratch_directory = ScratchDirectory::create(
                &context.resources.state_dir.join(SCRATCH_DIRECTORY_NAME),
            )?;
            let repository = Repository::new(program, config, scratch_directory);
            let series =
                series::group_snapshots(&repository.list_snapshots().await?, &self.config.ignore);
            read(&repository, series).await
        };
        match timeout_at(context.deadline - DEADLINE_MARGIN, open_and_read).await {
            Ok(result) => result.map_err(|error| self.error_to_result(error).into()),
            Err(_) => Err(self.build_timeout_result(context).into()),
        }
    }

    /// Returns how much longer a stored result from `read_at` can stand in for a run. The last tenth of
    /// the interval is excluded, so that a scheduled run never reuses its predecessor's result.
    fn get_remaining_validity(&self, read_at: Timestamp, now: Timestamp) -> Option<Duration> {
        let age = duration_between(read_at, now);
        (read_at <= now && age < self.interval.mul_f64(0.9)).then(|| self.interval - age)
    }

    /// Returns a digest of the settings that a stored result depends on. `Debug` omits secrets.
    fn compute_digest(&self) -> String {
        let location =
            self.config.get_repository().map(|(_, config)| config.repository.to_public_text());
        compute_fingerprint([&*format!("{:?} {location:?}", self.config)])
    }

    fn get_program_name(&self) -> &'static str {
        self.config.get_repository().map_or("", |(program, _)| program.name())
    }

    fn error_to_result(&self, error: BackupError) -> CheckResult {
        let (id, program) = (&self.config.id, self.get_program_name());
        let unlock_command =
            if self.config.borg.is_some() { "borg break-lock" } else { "restic unlock" };
        let (reason, observed, remedy) = match error {
            BackupError::Damaged(message) => return self.build_damage_result(format!("The repository of {id} is damaged: {message}")),
            BackupError::NotInstalled => (StateReason::NotInstalled, format!("`{program}` is not installed"), format!("Install {program} on the host")),
            BackupError::WrongPassword => (StateReason::Permission, format!("The repository of {id} rejects the password, or needs one"), "Correct `password`, and keep a copy of it away from this machine".into()),
            BackupError::Locked => (
                StateReason::Unavailable,
                format!("The repository of {id} is locked"),
                format!("Wait for the running job. If none runs, remove the stale lock with `{unlock_command}`"),
            ),
            BackupError::Unavailable(message) | BackupError::Unknown(message) => (
                StateReason::Unavailable,
                format!("The repository of {id} cannot be read: {message}"),
                "Check that its disk is mounted or its server is up, and that stackproof's user has access".into(),
            ),
        };
        let meaning = "The backup may be outdated or unusable".into();
        CheckResult::unverified(reason, Diagnosis { observed, meaning, remedy })
            .with_ttl(RETRY_INTERVAL)
    }

    fn build_damage_result(&self, observed: String) -> CheckResult {
        let check_command = if self.config.borg.is_some() {
            "borg check --verify-data"
        } else {
            "restic check --read-data"
        };
        CheckResult::fail(Diagnosis {
            observed,
            meaning: "Some or all of the backup cannot be restored".into(),
            remedy: format!("Back up to another repository now. Then find the extent of the damage with `{check_command}`"),
        })
        .with_ttl(RETRY_INTERVAL)
    }

    fn build_timeout_result(&self, context: &RunContext) -> CheckResult {
        let is_cut_short = context.is_on_demand && !context.is_named;
        let (remedy, retry_interval) = if is_cut_short {
            (
                format!(
                    "Run `{} doctor --only {}`, which waits for it",
                    context.resources.command_prefix,
                    shell_quote(&context.key.check)
                ),
                INTERRUPTED_RETRY_INTERVAL,
            )
        } else {
            (
                format!(
                    "Check the repository's disk or server. If it is only slow, set a longer `timeout` for `{}` under `checks`",
                    context.key.check
                ),
                RETRY_INTERVAL,
            )
        };
        let observed =
            format!("Reading the repository of {} did not finish in time", self.config.id);
        let diagnosis = Diagnosis {
            observed,
            meaning: "The repository may be unresponsive, or only large".into(),
            remedy,
        };
        CheckResult::unverified(StateReason::Timeout, diagnosis).with_ttl(retry_interval)
    }
}

fn build_undeclared_job(check: &Check, title: &str) -> Job {
    let diagnosis = Diagnosis {
        observed: "No backup is declared".into(),
        meaning: "Backups are not checked".into(),
        remedy: "Declare each restic or Borg repository under `backups`".into(),
    };
    Job::from_result(
        FindingKey::new(check.id),
        format!("{title} of backups"),
        CheckResult::skipped(StateReason::NotConfigured, diagnosis),
    )
}
