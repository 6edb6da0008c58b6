//! Checks of the directories and filesystems that hold the stack's files.

mod array;
mod container;
mod database;
mod exhaustion;
mod free_space;
mod hardlink;
mod imports;
mod missing_mount;
mod mount_identity;
mod permissions;
mod queued_bytes;
mod root;
mod single_filesystem;
#[cfg(test)]
mod test_support;

use std::{path::PathBuf, sync::Arc};

use self::mount_identity::{ExpectedMount, MountError, StoragePath};
use super::{
    Check, Job, PlanContext, RunContext, common::results::host_not_accessible_result, ids,
};
use crate::{
    config::{DirectoryPath, HardLinkPair, StorageConfig},
    model::{CheckResult, Diagnosis, FindingKey, StateReason},
    system::{host_root, mounts::MountedPath},
};

pub const CHECKS: &[Check] = &[
    root::CHECK,
    single_filesystem::CHECK,
    hardlink::CHECK,
    imports::CHECK,
    free_space::CHECK,
    exhaustion::CHECK,
    permissions::CHECK,
    array::CHECK,
];

/// A directory declared under `storage`, or a discovered filesystem if none is declared.
#[derive(Clone)]
struct Volume {
    path: DirectoryPath,
    /// `None` for a discovered filesystem.
    config: Option<StorageConfig>,
    /// Whether this is the root of stackproof's own container, reported in place of the
    /// inaccessible host filesystems.
    is_container_root: bool,
}

/// A directory's path as displayed in a finding and as used in a remedy command.
struct RemedyPath<'a> {
    path: &'a DirectoryPath,
    /// The path in a remedy command. For a bind mount, this is the source on the host.
    command_path: &'a DirectoryPath,
    /// The command prefix that runs a remedy as root, such as `sudo`.
    privilege_prefix: String,
}

/// Two directories between which hard links must work.
struct HardLinkTarget {
    storage: StorageConfig,
    link: HardLinkPair,
}

impl<'a> From<&'a DirectoryPath> for RemedyPath<'a> {
    fn from(path: &'a DirectoryPath) -> Self {
        Self { path, command_path: path, privilege_prefix: "sudo".into() }
    }
}

impl Volume {
    fn from_storage(storage: &StorageConfig) -> Self {
        Self { path: storage.path.clone(), config: Some(storage.clone()), is_container_root: false }
    }

    /// Returns the declared directories, or the discovered filesystems if none is declared.
    fn list_all(plan_context: &PlanContext) -> Vec<Self> {
        let sees_host_root =
            host_root::is_mounted() || !plan_context.stack.runtime_location.is_in_container();
        let build_volume = |mount_point: PathBuf| Self {
            path: mount_point.as_path().into(),
            config: None,
            is_container_root: !sees_host_root && mount_point.parent().is_none(),
        };
        match &plan_context.loaded_config.config.storage[..] {
            [] => {
                let mount_points = plan_context
                    .filesystems
                    .iter()
                    .cloned()
                    .chain(missing_mount::list_missing_mount_points(plan_context));
                mount_points.map(build_volume).collect()
            }
            configs => configs.iter().map(Self::from_storage).collect(),
        }
    }

    fn build_key(&self, check_id: &'static str) -> FindingKey {
        FindingKey::new(check_id).with_subject(&self.path)
    }

    /// Returns the key of the finding that reports whether this volume is mounted.
    fn build_root_key(&self) -> FindingKey {
        self.build_key(if self.config.is_some() {
            ids::STORAGE_ROOT
        } else {
            ids::STORAGE_FREE_SPACE
        })
    }

    /// Runs `evaluate` on this volume's executor, only if the volume is on its expected mount.
    /// Otherwise it would measure, or fill, the underlying filesystem.
    async fn run_if_mounted(
        &self,
        context: RunContext,
        evaluate: impl FnOnce(MountedPath, &RunContext) -> CheckResult + Send + 'static,
    ) -> CheckResult {
        if self.is_container_root {
            return host_not_accessible_result(
                "the host's filesystems",
                "Give stackproof's container the volume `/:/host:ro`, or declare `storage`",
            );
        }
        let resources = context.resources.clone();
        let volume = self.clone();
        let task = move || {
            let state = root::RootState::load(&volume.path, &context);
            let expected = volume
                .config
                .as_ref()
                .map_or(ExpectedMount::MountPoint, |storage| state.get_expected_mount(storage));
            match mount_identity::resolve_mount(&volume.path, expected) {
                Ok(mounted_path) => evaluate(mounted_path, &context),
                Err(error) if volume.build_root_key() == context.key => {
                    missing_mount::evaluate_missing_mount(&volume.path, *error, &context)
                }
                Err(error) => error.into_unverified_result((&volume.path).into(), &context),
            }
        };
        resources.path_executor.run(&self.path, task).await
    }
}

impl HardLinkTarget {
    fn build_key(check_id: &'static str, link: &HardLinkPair) -> FindingKey {
        FindingKey::new(check_id).with_subject(link)
    }

    /// Returns one job for each declared link.
    fn plan_jobs<F>(
        plan_context: &PlanContext,
        check_id: &'static str,
        title: &str,
        run: fn(Arc<Self>, RunContext) -> F,
    ) -> Vec<Job>
    where
        F: Future<Output = CheckResult> + Send + 'static,
    {
        let build_job = |storage: &StorageConfig, link: &HardLinkPair| {
            let title = format!("{title} from {} to {}", link.from, link.to);
            let pair = Self { storage: storage.clone(), link: link.clone() };
            Job::new(Self::build_key(check_id, link), title, pair, run)
                .with_prerequisites([Volume::from_storage(storage).build_root_key()])
        };
        plan_context
            .loaded_config
            .config
            .storage
            .iter()
            .flat_map(|storage| storage.links.iter().map(move |link| build_job(storage, link)))
            .collect()
    }

    /// Runs `evaluate` on the `[from, to]` directories if they and their volume are on their
    /// expected mounts. `error_to_result` converts the mount error of either directory.
    async fn run_if_mounted(
        self: Arc<Self>,
        context: RunContext,
        error_to_result: fn(MountError, StoragePath, &RunContext) -> CheckResult,
        evaluate: fn(&Self, [MountedPath; 2], &RunContext) -> CheckResult,
    ) -> CheckResult {
        let volume = Volume::from_storage(&self.storage);
        let evaluate_pair = move |_, context: &RunContext| {
            let state = root::RootState::load(&self.storage.path, context);
            let find_directory = |directory: &DirectoryPath| {
                mount_identity::resolve_mount(directory, state.get_previous_mount(directory))
                    .map_err(|error| (error, directory.clone()))
            };
            match find_directory(&self.link.from)
                .and_then(|from| Ok([from, find_directory(&self.link.to)?]))
            {
                Ok(mounted_paths) => evaluate(&self, mounted_paths, context),
                Err((error, directory)) => error_to_result(
                    *error,
                    StoragePath { directory: &directory, volume: &self.storage.path },
                    context,
                ),
            }
        };
        volume.run_if_mounted(context, evaluate_pair).await
    }
}

fn write_probes_disabled_result(path: &DirectoryPath) -> CheckResult {
    CheckResult::skipped(
        StateReason::Disabled,
        Diagnosis {
            observed: format!("Write probes are turned off for {path}"),
            meaning: "This check requires writing a test file".into(),
            remedy: "Remove `write_probes: false` to enable the check".into(),
        },
    )
}

fn unknown_user_result(observed: String) -> CheckResult {
    CheckResult::unverified(
        StateReason::NotConfigured,
        Diagnosis {
            observed,
            meaning: "Access cannot be tested as that user".into(),
            remedy: "Set `user` to numeric ids, such as \"1000:1000\"".into(),
        },
    )
}

fn impersonation_denied_result(user: impl std::fmt::Display) -> CheckResult {
    CheckResult::unverified(
        StateReason::Permission,
        Diagnosis {
            observed: format!("stackproof may not act as user {user}"),
            meaning: "That user's permissions may differ from those of stackproof's user".into(),
            remedy: format!("Run stackproof as root or as user {user}"),
        },
    )
}
