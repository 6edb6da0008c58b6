//! Verifies that a container's directory is on its expected mount before a test file is written.

use std::{
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::directories::ContainerDirectory;
use crate::{
    checks::{
        RunContext,
        common::results::exec_error_to_result,
        ids,
        storage::mount_identity::{self, ExpectedMount, MountError},
    },
    client::docker::{ContainerPathInfo, DockerError, ExecClient, ExecError},
    config::DirectoryPath,
    model::{CheckResult, Diagnosis, RepairAction, StateReason},
    system::host_root,
    util::{format_root_cause, shell_quote},
};

const WRONG_DIRECTORY_MEANING: &str = "The container cannot see the expected files, and writes new files where other services cannot find them";

/// The source of a container directory when it was last verified.
#[derive(Clone, Serialize, Deserialize)]
pub struct ContainerRootState {
    source: Option<String>,
    /// The directory's path within its filesystem.
    root: PathBuf,
    pub written_at: Option<Timestamp>,
}

impl ContainerRootState {
    pub fn new(
        directory: &ContainerDirectory,
        path_info: &ContainerPathInfo,
        written_at: Option<Timestamp>,
    ) -> Self {
        Self {
            source: directory.source.as_ref().map(ToString::to_string),
            root: path_info.mount.root.clone(),
            written_at,
        }
    }

    pub fn without_write_time(&self) -> Self {
        Self { written_at: None, ..self.clone() }
    }

    /// Whether `current` shows that the source's disk was unmounted. `/mnt/nas/tv` is then no
    /// longer `/tv` of that disk, but `/mnt/nas/tv` of the underlying filesystem.
    fn is_disk_unmounted(&self, current: &Self) -> bool {
        let get_depth = |state: &Self| state.root.components().count();
        let ends_with_source_name = current.source.as_ref().is_some_and(|source| {
            current.root.ends_with(Path::new(source).file_name().unwrap_or_default())
        });
        self.source == current.source
            && ends_with_source_name
            && get_depth(current) > get_depth(self)
    }
}

impl ContainerDirectory {
    /// Returns an exec client for the container and the directory's metadata inside it. The error
    /// is the result for `storage.root`.
    pub async fn inspect(
        &self,
        state: Option<&ContainerRootState>,
        context: &RunContext,
    ) -> Result<(ExecClient, ContainerPathInfo), Box<CheckResult>> {
        let container = self.service.require_running(context).await?;
        let exec_client = self.service.create_exec_client(&container, context).await;
        let path_info = exec_client
            .inspect_path(&self.path)
            .await
            .map_err(|error| directory_exec_error_to_result(error, self))?;
        let failure = match &path_info {
            Err(error) => Some(self.open_error_to_result(error, &exec_client)),
            Ok(path_info)
                if state.is_some_and(|previous| {
                    previous.is_disk_unmounted(&ContainerRootState::new(self, path_info, None))
                }) =>
            {
                // A host directory that differs from the container's shows that the disk is mounted again.
                let host_result = self.compare_with_host(path_info, context).await;
                Some(
                    self.build_unmounted_disk_result(context)
                        .with_repair(host_result.and_then(|result| Some(*result.repair?))),
                )
            }
            Ok(path_info) => self.compare_with_host(path_info, context).await,
        };
        match (failure, path_info) {
            (None, Ok(path_info)) => Ok((exec_client, path_info)),
            (failure, _) => Err(failure
                .unwrap_or_else(|| directory_exec_error_to_result(ExecError::NoOutput, self))
                .with_possible_causes(self.list_host_causes())
                .into()),
        }
    }

    /// Like `inspect`, for a check that only depends on the directory: a failure becomes
    /// `unverified`.
    pub async fn inspect_as_prerequisite(
        &self,
        context: &RunContext,
    ) -> Result<(ExecClient, ContainerPathInfo), Box<CheckResult>> {
        let inspect_directory = async |directory: &Self| {
            directory
                .inspect(
                    context.load_state_for(&directory.build_key(ids::STORAGE_ROOT)).as_ref(),
                    context,
                )
                .await
        };
        let inspection = async {
            if let Some(parent) = &self.parent {
                inspect_directory(parent).await?;
            }
            inspect_directory(self).await
        };
        inspection.await.map_err(|result| {
            if result.state.is_warn_or_fail() {
                result.into_unverified(StateReason::Unavailable).into()
            } else {
                result
            }
        })
    }

    /// Detects a stale bind mount, which keeps the source from container start even if the host
    /// path has since changed.
    async fn compare_with_host(
        &self,
        path_info: &ContainerPathInfo,
        context: &RunContext,
    ) -> Option<CheckResult> {
        let source = self.get_accessible_source().filter(|_| path_info.path == *self.path)?;
        let executor_path = self.get_executor_path(source);
        let host_path = source.clone();
        let inspect_host_path = move || {
            (
                mount_identity::resolve_mount(&host_path, ExpectedMount::BindSource).err(),
                host_root::resolve(&*host_path)
                    .metadata()
                    .map(|metadata| (metadata.dev(), metadata.ino())),
            )
        };
        let (mount_error, host_file_id) =
            context.resources.path_executor.run(executor_path, inspect_host_path).await;
        if let Some(unmounted) =
            mount_error.filter(|error| matches!(**error, MountError::Unmounted { .. }))
        {
            return Some(unmounted.into_result(source.into(), context));
        }
        // stackproof may lack access that the container has, in which case there is nothing to
        // compare.
        let is_stale = host_file_id.map_or_else(
            |error| error.kind() == ErrorKind::NotFound,
            |host_file_id| host_file_id != path_info.file_id,
        );
        let diagnosis = Diagnosis {
            observed: format!(
                "{} in {} no longer matches {source} on the host",
                self.path, self.service.name
            ),
            meaning: format!(
                "The host path was mounted or replaced after the container started. {WRONG_DIRECTORY_MEANING}"
            ),
            remedy: format!(
                "Verify the contents of {source}, then run `docker restart {}`",
                self.service.quote_container_name()
            ),
        };
        let result = if path_info.is_directory {
            CheckResult::fail(diagnosis)
        } else {
            CheckResult::warn(diagnosis)
        };
        is_stale.then(|| result.with_repair(RepairAction::RestartContainer))
    }

    fn open_error_to_result(&self, error: &io::Error, exec_client: &ExecClient) -> CheckResult {
        let build_diagnosis = |meaning: &str, remedy| Diagnosis {
            observed: format!(
                "{} cannot open {}: {}",
                self.service.name,
                self.path,
                format_root_cause(error)
            ),
            meaning: meaning.into(),
            remedy,
        };
        match error.kind() {
            ErrorKind::NotFound => CheckResult::fail(build_diagnosis(
                "The service's reads and writes at this path fail",
                "Mount the directory into the container, or correct the path as seen inside the container".into(),
            )),
            ErrorKind::PermissionDenied => CheckResult::fail(build_diagnosis(
                "The service's reads and writes at this path fail",
                format!("Grant user {} execute permission on each parent directory", self.format_user(exec_client)),
            )),
            _ => CheckResult::fail(build_diagnosis(
                "The underlying disk or network share is unavailable",
                format!("Mount {} again, then run `docker restart {}`", self.describe_source(), self.service.quote_container_name()),
            ))
            .with_repair(RepairAction::RestartContainer),
        }
    }

    fn build_unmounted_disk_result(&self, context: &RunContext) -> CheckResult {
        CheckResult::fail(Diagnosis {
            observed: format!(
                "{} started while {} was not on its previous mount",
                self.service.name,
                self.describe_source()
            ),
            meaning: WRONG_DIRECTORY_MEANING.into(),
            remedy: format!(
                "Mount the disk, then run `docker restart {}`. If you moved it on purpose, run `{} forget --service {}`",
                self.service.quote_container_name(),
                context.resources.command_prefix,
                shell_quote(&self.service.id)
            ),
        })
    }

    /// Returns the executor key, so that a hung mount blocks one thread however many containers use
    /// it.
    fn get_executor_path<'a>(&'a self, source: &'a DirectoryPath) -> &'a Path {
        self.volume().filter(|volume| volume.parent().is_some()).unwrap_or(source)
    }
}

/// Converts the `error` of an exec in `directory` to a result.
pub fn directory_exec_error_to_result(
    error: ExecError,
    directory: &ContainerDirectory,
) -> CheckResult {
    let alternative_remedy = format!(
        "Check the directory from the host instead: declare {} under `storage`, with its `user`, and set `folders: []` for {}",
        directory.source.as_ref().map_or("the host directory".into(), ToString::to_string),
        directory.service.id
    );
    let is_denied = matches!(error, ExecError::Docker(DockerError::Denied));
    let result = exec_error_to_result(
        error,
        &directory.service,
        &directory.path.to_string(),
        &alternative_remedy,
    );
    if result.reason == Some(StateReason::Timeout) {
        result.with_possible_causes(directory.list_host_causes())
    } else if is_denied && !directory.is_declared {
        // The operator chose the socket proxy's rules, and did not ask for this directory.
        result.into_skipped(StateReason::Permission)
    } else {
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_disk_unmounted_same_source_with_deeper_root_is_true() {
        let build_state = |source: &str, root: &str| ContainerRootState {
            source: Some(source.into()),
            root: root.into(),
            written_at: None,
        };
        let previous = build_state("/mnt/nas/tv", "/tv");
        for (source, root, expected) in [
            ("/mnt/nas/tv", "/mnt/nas/tv", true),
            ("/mnt/nas/tv", "/tv", false),
            ("/mnt/nas/tv", "/archive/series", false),
            ("/srv/tv", "/srv/tv", false),
        ] {
            let current = build_state(source, root);
            assert_eq!(previous.is_disk_unmounted(&current), expected, "{source} at {root}");
        }
    }
}
