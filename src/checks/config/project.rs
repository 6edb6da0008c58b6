//! Compose projects, and helpers shared by the checks of their files.

use std::{collections::BTreeMap, io, path::PathBuf, sync::Arc, time::SystemTime};

use crate::{
    checks::{
        PlanContext, RunContext,
        common::results::{
            HOST_MOUNT_REMEDY, host_not_accessible_result, resource_exhausted_result,
        },
        ids,
    },
    client::compose::{ComposeError, ComposeFiles, ReferencedFiles},
    discovery::Service,
    model::{CheckResult, Diagnosis, FindingKey, StateReason},
    system::host_root,
    util::format_root_cause,
};

/// A Compose project and its discovered services.
#[derive(Clone)]
pub struct ComposeProject {
    pub name: String,
    /// The services, grouped by the files that they were created from. Parts of one project can be
    /// started from different files.
    pub services_by_files: BTreeMap<ComposeFiles, Vec<Arc<Service>>>,
    /// Whether stackproof can access the files of the Docker host.
    pub is_local: bool,
}

/// A project file that could not be read.
pub struct FileReadError {
    pub file: PathBuf,
    pub error: io::Error,
}

impl ComposeProject {
    /// Returns each project that still has a container.
    pub fn list_all(plan_context: &PlanContext) -> impl Iterator<Item = Self> {
        let mut projects = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for service in plan_context.stack.services.values().filter(|service| !service.is_removed) {
            if let Some(project) =
                service.container_record.as_ref().and_then(|record| record.project.as_ref())
                && let Some(files) = &project.files
            {
                projects
                    .entry(project.name.clone())
                    .or_default()
                    .entry(files.clone())
                    .or_default()
                    .push(service.clone());
            }
        }
        let is_local = plan_context.stack.runtime_location.can_access_host_files();
        projects.into_iter().map(move |(name, services_by_files)| Self {
            name,
            services_by_files,
            is_local,
        })
    }

    pub fn build_key(&self, check_id: &str) -> FindingKey {
        FindingKey::new(check_id).with_subject(&self.name)
    }

    /// Returns the latest modification time of `files`, or the first file that cannot be read.
    pub async fn read_modified_time(
        files: &ComposeFiles,
        context: &RunContext,
    ) -> Result<SystemTime, FileReadError> {
        let owned_files = files.clone();
        let read_latest_modified_time = move || {
            let get_modified_time = |file: &PathBuf| {
                std::fs::File::open(host_root::resolve(file))
                    .and_then(|handle| handle.metadata()?.modified())
                    .map_err(|error| FileReadError { file: file.clone(), error })
            };
            // The default `.env` is optional.
            let interpolation_files =
                owned_files.get_interpolation_files().into_iter().filter(|file| {
                    !owned_files.env_files.is_empty() || host_root::resolve(file).exists()
                });
            let mut required_files =
                owned_files.manifests.iter().cloned().chain(interpolation_files);
            // Compose decides whether referenced files are required, so errors are ignored.
            let ReferencedFiles { manifests, env_files } =
                owned_files.find_referenced_files().unwrap_or_default();
            let latest_referenced_time = manifests
                .iter()
                .chain(&env_files)
                .filter_map(|file| get_modified_time(file).ok())
                .max();
            required_files.try_fold(
                latest_referenced_time.unwrap_or(SystemTime::UNIX_EPOCH),
                |latest_time, file| Ok(latest_time.max(get_modified_time(&file)?)),
            )
        };
        context.resources.path_executor.run(&files.directory, read_latest_modified_time).await
    }

    /// Returns the result for a project file that stackproof cannot read.
    pub fn read_error_to_result(&self, read_error: &FileReadError) -> CheckResult {
        let FileReadError { file, error } = read_error;
        if !self.is_local {
            return host_not_accessible_result(&file.display().to_string(), HOST_MOUNT_REMEDY);
        }
        let (reason, remedy) = match error.kind() {
            io::ErrorKind::PermissionDenied => {
                (StateReason::Permission, "Run stackproof as a user who can read the file")
            }
            _ => (
                StateReason::Unavailable,
                "If the file has moved, start the project from its new location. If a tool such as Portainer manages it, suppress this finding",
            ),
        };
        let observed = format!("Could not read {}: {}", file.display(), format_root_cause(error));
        CheckResult::unverified(
            reason,
            Diagnosis {
                observed,
                meaning: "The project's files cannot be checked".into(),
                remedy: remedy.into(),
            },
        )
    }
}

/// Converts a Compose `error` to an `unverified` result. Invalid files are reported by
/// `config.manifest`.
pub fn compose_error_to_result(error: &ComposeError) -> CheckResult {
    let (reason, observed) = match error {
        ComposeError::SpawnFailed(io_error) => {
            return resource_exhausted_result(&format_root_cause(io_error));
        }
        ComposeError::NotInstalled => {
            (StateReason::NotInstalled, "Compose is not installed where stackproof runs")
        }
        ComposeError::CommandFailed(_) => {
            (StateReason::Unavailable, "Compose does not accept the project's files")
        }
    };
    let remedy = "Make sure that `docker compose config` works in the project's directory".into();
    CheckResult::unverified(
        reason,
        Diagnosis {
            observed: observed.into(),
            meaning: "The project's files cannot be checked".into(),
            remedy,
        },
    )
    .with_possible_causes([FindingKey::new(ids::ENVIRONMENT_COMPOSE)])
}

#[cfg(test)]
mod tests {
    use super::{ComposeError::*, *};
    use crate::checks::test_support::assert_result;

    #[test]
    fn compose_error_to_result_any_error_is_unverified() {
        for (error, expected_state, expected_text) in [
            (NotInstalled, "unverified/not_installed", "not installed"),
            (CommandFailed("exit 1".into()), "unverified/unavailable", "does not accept"),
            (SpawnFailed(io::Error::other("EMFILE")), "unverified/unavailable", "EMFILE"),
        ] {
            assert_result(&compose_error_to_result(&error), expected_state, expected_text);
        }
    }
}
