//! `storage.root`: verifies that a directory exists, is on its expected mount and is writable.

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    RemedyPath, Volume, container, free_space,
    mount_identity::{self, ExpectedMount, MountIdentity},
};
use crate::{
    checks::{
        Check, Job, PlanContext, RunContext,
        common::results::{host_not_accessible_result, resource_exhausted_result},
        definition::validate_state,
        ids,
    },
    config::{DirectoryPath, StorageConfig},
    model::{CheckResult, Diagnosis, FindingKey, MetricDescriptor, StateReason},
    system::{
        host, host_root,
        impersonate::{Impersonator, UserCredentials},
        mounts::{Mount, MountedPath},
        write_test,
    },
    util::{
        duration_between, format_duration, format_root_cause, shell_quote, truncate_to_seconds,
    },
};

pub const CHECK: Check = Check::new(
    ids::STORAGE_ROOT,
    "The directory exists, is on its expected mount, and a test file can be written and read back",
    plan,
)
.with_disk_timeout()
.with_discovery()
.with_state_validator(|key, state| match key.service {
    Some(_) => validate_state::<container::ContainerRootState>(key, state),
    None => validate_state::<RootState>(key, state),
});

/// The interval between write tests. A write spins up a sleeping disk; inspecting the mount does
/// not.
const WRITE_INTERVAL: Duration = Duration::from_hours(6);

static LAST_WRITE_TIMESTAMP: MetricDescriptor = MetricDescriptor::gauge(
    "stackproof_storage_last_write_timestamp_seconds",
    "When a test file was last written and read back.",
);

/// Stored state, also read by every check that depends on the directory.
#[derive(Default, Serialize, Deserialize)]
pub struct RootState {
    /// The last observed mount of the directory and of each directory in its `links`, by path.
    mount_identities: BTreeMap<String, MountIdentity>,
    /// The time of the last successful write. `None` if a write has failed since.
    written_at: Option<Timestamp>,
}

impl RootState {
    /// Loads the state of the declared `directory`, which must be a prerequisite of the run.
    pub(super) fn load(directory: &DirectoryPath, context: &RunContext) -> Self {
        context
            .load_state_for(&FindingKey::new(CHECK.id).with_subject(directory))
            .unwrap_or_default()
    }

    pub(super) fn get_expected_mount<'a>(
        &'a self,
        storage: &'a StorageConfig,
    ) -> ExpectedMount<'a> {
        storage
            .mount
            .as_ref()
            .map_or_else(|| self.get_previous_mount(&storage.path), ExpectedMount::Declared)
    }

    pub(super) fn get_previous_mount(&self, directory: &DirectoryPath) -> ExpectedMount<'_> {
        ExpectedMount::Previous(self.mount_identities.get(&directory.to_string()))
    }

    /// Returns the current mount identities. A link directory that has moved keeps its previous
    /// identity, so that the link checks report the move.
    fn compute_mount_identities(
        &self,
        storage: &StorageConfig,
        mounted_path: &MountedPath,
    ) -> BTreeMap<String, MountIdentity> {
        let get_entry = |directory: &DirectoryPath| {
            let previous = self.mount_identities.get(&directory.to_string()).cloned();
            let find_identity = || {
                Some(MountIdentity::from(
                    &mount_identity::resolve_mount(directory, self.get_previous_mount(directory))
                        .ok()?
                        .mount,
                ))
            };
            Some((directory.to_string(), previous.or_else(find_identity)?))
        };
        let link_entries =
            storage.links.iter().flat_map(|link| [&link.from, &link.to]).filter_map(get_entry);
        link_entries
            .chain([(storage.path.to_string(), MountIdentity::from(&mounted_path.mount))])
            .collect()
    }
}

pub(super) enum WriteTestResult {
    NotAttempted,
    /// The directory belongs to a database.
    DatabaseDirectory,
    Succeeded(Timestamp),
    ReadBackMismatch,
    Failed(io::Error),
}

impl WriteTestResult {
    pub fn new(read_back_matches: io::Result<bool>, now: Timestamp) -> Self {
        match read_back_matches {
            Ok(true) => Self::Succeeded(truncate_to_seconds(now)),
            Ok(false) => Self::ReadBackMismatch,
            Err(error) => Self::Failed(error),
        }
    }

    pub fn get_written_at(&self) -> Option<Timestamp> {
        if let Self::Succeeded(written_at) = self { Some(*written_at) } else { None }
    }
}

/// Whether the write at `written_at` is recent enough to skip a new write test.
pub(super) fn is_recent(written_at: Timestamp, now: Timestamp) -> bool {
    written_at <= now && duration_between(written_at, now) < WRITE_INTERVAL
}

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    let build_job = |storage: &StorageConfig| {
        let key = Volume::from_storage(storage).build_key(CHECK.id);
        Job::new(key, format!("Storage at {}", storage.path), storage.clone(), run)
            .with_liveness(true)
    };
    plan_context
        .loaded_config
        .config
        .storage
        .iter()
        .map(build_job)
        .chain(container::plan_root_jobs(plan_context))
        .collect()
}

async fn run(storage: Arc<StorageConfig>, context: RunContext) -> CheckResult {
    let resources = context.resources.clone();
    let path = storage.path.clone();
    resources.path_executor.run(&path, move || check_storage(&storage, &context)).await
}

fn check_storage(storage: &StorageConfig, context: &RunContext) -> CheckResult {
    let state: RootState = context.load_state().unwrap_or_default();
    let mounted_path = match mount_identity::resolve_mount(
        &storage.path,
        state.get_expected_mount(storage),
    ) {
        Ok(mounted_path) => mounted_path,
        Err(error)
            if matches!(*error, mount_identity::MountError::NotFound)
                && host_root::is_mounted()
                && host_root::resolve(&*storage.path).is_dir() =>
        {
            let remedy = format!(
                "Give stackproof's container the volume `{0}:{0}:rslave`, because a declared path is one of the container",
                storage.path
            );
            return host_not_accessible_result(&storage.path.to_string(), &remedy);
        }
        Err(error) => {
            // An earlier write says nothing about the directory once it is remounted.
            let state = RootState { written_at: None, ..state };
            return error.into_result((&storage.path).into(), context).with_state(&state);
        }
    };
    let must_rewrite = context.is_on_demand
        || mounted_path.usage.is_read_only
        || mounted_path.usage.free_bytes == 0;
    let recent_write_at =
        state.written_at.filter(|&written_at| !must_rewrite && is_recent(written_at, context.now));
    let write_result = match recent_write_at {
        _ if !storage.write_probes => WriteTestResult::NotAttempted,
        Some(written_at) => WriteTestResult::Succeeded(written_at),
        None if write_test::is_database_directory(&mounted_path.path) => {
            WriteTestResult::DatabaseDirectory
        }
        None => run_write_test(storage, &mounted_path, context),
    };
    let written_at = write_result.get_written_at();
    evaluate_write_test(&(&storage.path).into(), &mounted_path.mount, &write_result, context.now)
        .with_detail("mount", mounted_path.mount.mount_point.display().to_string())
        .with_detail("filesystem", &*mounted_path.mount.filesystem_type)
        .with_state(&RootState {
            mount_identities: state.compute_mount_identities(storage, &mounted_path),
            written_at,
        })
}

fn run_write_test(
    storage: &StorageConfig,
    mounted_path: &MountedPath,
    context: &RunContext,
) -> WriteTestResult {
    let path = mounted_path.path.join(context.build_temp_file_name());
    let read_back_matches = write_test::write_and_read_back(
        path.clone(),
        &Impersonator::CURRENT_USER,
    )
    .or_else(|error| {
        // NFS root squashing maps root to nobody, while the stack's user may still have access.
        let user = storage.user.as_ref().filter(|_| error.kind() == ErrorKind::PermissionDenied);
        let impersonator = user
            .and_then(|user| Impersonator::try_new(UserCredentials::resolve(user).ok()?))
            .ok_or(error)?;
        write_test::write_and_read_back(path, &impersonator)
    });
    WriteTestResult::new(read_back_matches, context.now)
}

pub(super) fn evaluate_write_test(
    RemedyPath { path, command_path, .. }: &RemedyPath,
    mount: &Mount,
    write_result: &WriteTestResult,
    now: Timestamp,
) -> CheckResult {
    let mount_description = if path == command_path {
        format!("On {} ({})", mount.mount_point.display(), mount.filesystem_type)
    } else {
        format!("Mounted from {command_path} ({})", mount.filesystem_type)
    };
    let format_disk_error_remedy =
        || "Look for disk errors with `sudo dmesg --level=err,warn`".to_owned();
    let error = match write_result {
        WriteTestResult::DatabaseDirectory => {
            return CheckResult::pass(format!(
                "{mount_description}; no test file is written to a database's data directory"
            ));
        }
        WriteTestResult::NotAttempted => {
            return CheckResult::pass(format!("{mount_description}; write probes are turned off"));
        }
        WriteTestResult::Succeeded(written_at) => {
            let age_text = match duration_between(*written_at, now) {
                age if age.as_secs() < 2 => "just now".into(),
                age => format!("{} ago", format_duration(age)),
            };
            return CheckResult::pass(format!(
                "{mount_description}; wrote a file and read it back {age_text}"
            ))
            .with_detail("written_at", written_at.to_string())
            .with_metric(&LAST_WRITE_TIMESTAMP, written_at.as_second() as f64);
        }
        WriteTestResult::ReadBackMismatch => {
            return CheckResult::fail(Diagnosis {
                observed: format!("A test file in {path} was read back with different contents"),
                meaning: "The storage is corrupting written data".into(),
                remedy: format!("Stop writing to this storage. {}", format_disk_error_remedy()),
            });
        }
        WriteTestResult::Failed(error) if host::is_resource_exhausted(error) => {
            return resource_exhausted_result(&format_root_cause(error));
        }
        WriteTestResult::Failed(error) => error,
    };
    let build_diagnosis = |meaning: &str, remedy| Diagnosis {
        observed: format!("Writing to {path} failed: {}", format_root_cause(error)),
        meaning: meaning.into(),
        remedy,
    };
    const UNWRITABLE_MEANING: &str = "No new files can be saved in this directory";
    match error.kind() {
        ErrorKind::PermissionDenied => CheckResult::unverified(
            StateReason::Permission,
            build_diagnosis(
                "The directory is mounted, but stackproof lacks permission to write a test file",
                "Run stackproof as a user with write access, or set `write_probes: false` for this directory".into(),
            ),
        ),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            CheckResult::fail(build_diagnosis(UNWRITABLE_MEANING, free_space::format_cleanup_remedy(command_path)))
                .with_possible_causes([FindingKey::new(ids::STORAGE_FREE_SPACE).with_subject(command_path)])
        }
        ErrorKind::ReadOnlyFilesystem => CheckResult::fail(build_diagnosis(
            UNWRITABLE_MEANING,
            format!(
                "{}, which can make a filesystem read-only, then run `sudo mount -o remount,rw \"$(findmnt -no TARGET -T {})\"`. \
                 If read-only is intended, set `write_probes: false` for this directory",
                format_disk_error_remedy(),
                shell_quote(command_path)
            ),
        )),
        _ => CheckResult::fail(build_diagnosis(UNWRITABLE_MEANING, format_disk_error_remedy())),
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use nix::errno::Errno;

    use super::{WriteTestResult::*, *};
    use crate::checks::{
        storage::test_support::{build_directory_path, build_mount},
        test_support::{NOW, assert_result},
    };

    #[test]
    fn evaluate_write_test_write_result_determines_state() {
        let path = build_directory_path("/data");
        let mount = build_mount("/data");
        for (write_result, expected_state, expected_text) in [
            (WriteTestResult::new(Ok(true), NOW), "pass", "read it back just now"),
            (Succeeded(NOW - Duration::from_hours(1)), "pass", " ago"),
            (NotAttempted, "pass", "write probes are turned off"),
            (DatabaseDirectory, "pass", "database's data directory"),
            (WriteTestResult::new(Ok(false), NOW), "fail", "different contents"),
            (Failed(Errno::ENOSPC.into()), "fail", "No space left"),
            (Failed(Errno::EROFS.into()), "fail", "Read-only"),
            (Failed(Errno::ESTALE.into()), "fail", "Stale"),
            (Failed(Errno::EACCES.into()), "unverified/permission", "Permission denied"),
            (Failed(Errno::EMFILE.into()), "unverified/unavailable", "could not run"),
        ] {
            let result = evaluate_write_test(&(&path).into(), &mount, &write_result, NOW);
            assert_result(&result, expected_state, expected_text);
        }
    }

    #[test]
    fn is_recent_write_within_last_six_hours_is_true() {
        for (age_seconds, expected) in [(-1, false), (0, true), (21_599, true), (21_600, false)] {
            let written_at = NOW - SignedDuration::from_secs(age_seconds);
            assert_eq!(is_recent(written_at, NOW), expected, "{age_seconds} s old");
        }
    }
}
