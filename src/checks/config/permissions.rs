//! `config.permissions`: verifies that files with secrets are not accessible to other users.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use super::project::ComposeProject;
use crate::{
    checks::{
        Check, Job, PlanContext, RunContext,
        common::results::{HOST_MOUNT_REMEDY, host_not_accessible_result},
        ids,
    },
    config_types::{is_sensitive_name, yaml},
    model::{CheckResult, CheckState, Diagnosis, FindingKey, RepairAction, StateReason},
    system::host_root,
    util::{format_count, format_root_cause, shell_quote},
};

pub const CHECK: Check = Check::new(
    "config.permissions",
    "Each file that contains a secret is inaccessible to other users",
    plan,
)
.with_interval(Duration::from_mins(5))
.with_disk_timeout()
.with_discovery();

struct EnvFileTarget {
    file: PathBuf,
    /// Whether stackproof can access the files of the Docker host.
    is_local: bool,
}

/// The outcome of reading an env file.
struct EnvFileInfo {
    mode: io::Result<u32>,
    /// `None` if the file could not be read.
    content: Option<String>,
    is_directory_missing: bool,
}

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    let loaded_config = &plan_context.loaded_config;
    let config_file = loaded_config.file.iter().filter(|_| loaded_config.secrets.has_inline_secret);
    let files: BTreeSet<_> = config_file
        .chain(&loaded_config.secrets.files)
        .chain(&plan_context.web_secret_files)
        .collect();
    let build_job =
        |file: &PathBuf| Job::new(build_key(file), format_title(file), file.clone(), run);
    let stack_files =
        list_stack_files(plan_context).into_iter().filter(|(file, _)| !files.contains(file));
    let is_local = plan_context.stack.runtime_location.can_access_host_files();
    let stack_jobs: Vec<_> = stack_files
        .map(|(file, is_env_file)| {
            if is_local && !is_env_file {
                return Job::new(build_key(&file), format_title(&file), file, run_for_host_file);
            }
            let target = EnvFileTarget { file: file.clone(), is_local };
            Job::new(build_key(&file), format_title(&file), target, run_for_env_file)
        })
        .collect();
    let project_jobs = ComposeProject::list_all(plan_context).map(|project| {
        let key = project.build_key(CHECK.id);
        let title = format!("Secrets in the env_files of {}", project.name);
        Job::new(key, title, project, run_for_project)
    });
    files.into_iter().map(build_job).chain(stack_jobs).chain(project_jobs).collect()
}

/// Returns each project's `.env` and secret files, mapped to whether the file is an env file.
fn list_stack_files(plan_context: &PlanContext) -> BTreeMap<PathBuf, bool> {
    let env_files = ComposeProject::list_all(plan_context)
        .flat_map(|project| project.services_by_files.into_keys())
        .flat_map(|files| files.get_interpolation_files());
    let records = plan_context
        .stack
        .services
        .values()
        .filter(|service| !service.is_removed)
        .filter_map(|service| service.container_record.as_ref());
    let secrets = records
        .flat_map(|record| &record.mounts)
        .filter(|mount| mount.is_bind && mount.target.starts_with("/run/secrets"));
    env_files
        .map(|file| (file, true))
        .chain(secrets.map(|mount| (mount.source.clone(), false)))
        .collect()
}

fn build_key(file: &Path) -> FindingKey {
    FindingKey::new(CHECK.id).with_subject(file.display())
}

fn format_title(file: &Path) -> String {
    format!("Secrets in {}", file.display())
}

/// Checks the mode of a `file` that is known to contain a secret.
async fn run(file: Arc<PathBuf>, context: RunContext) -> CheckResult {
    let path = file.clone();
    let mode = context
        .resources
        .path_executor
        .run(&file, move || path.metadata().map(|metadata| metadata.mode()))
        .await;
    evaluate_mode(&file, mode)
        .with_repair(RepairAction::RestrictFileMode { path: file.to_path_buf() })
}

/// Like `run`, for a `file` of the Docker host.
async fn run_for_host_file(file: Arc<PathBuf>, context: RunContext) -> CheckResult {
    let path = file.clone();
    let read_mode = move || host_root::resolve(&*path).metadata().map(|metadata| metadata.mode());
    evaluate_mode(&file, context.resources.path_executor.run(&file, read_mode).await)
        .with_repair(build_host_repair(&file))
}

/// Returns the worst result among the `env_file` entries of `project`, excluding files that have
/// their own finding.
async fn run_for_project(project: Arc<ComposeProject>, context: RunContext) -> CheckResult {
    let manifest_key = project.build_key(ids::CONFIG_MANIFEST);
    let mut env_file_paths = BTreeSet::new();
    for files in project.services_by_files.keys() {
        let owned_files = files.clone();
        match context
            .resources
            .path_executor
            .run(&files.directory, move || owned_files.find_referenced_files())
            .await
        {
            Ok(referenced) => env_file_paths.extend(
                referenced
                    .env_files
                    .into_iter()
                    .filter(|file| !files.get_interpolation_files().contains(file)),
            ),
            Err(_) => {
                let result = match ComposeProject::read_modified_time(files, &context).await {
                    Err(read_error) => project.read_error_to_result(&read_error),
                    Ok(_) => unknown_env_files_result(
                        "A file that the project has or includes cannot be read as YAML",
                    ),
                };
                return result.with_possible_causes([manifest_key]);
            }
        }
    }
    let mut unverified_result = None;
    for file in &env_file_paths {
        let result = if file.to_string_lossy().contains(['$', '~']) {
            unknown_env_files_result("The path of an env_file has a variable or a ~ in it")
        } else {
            check_env_file(file, project.is_local, &context).await
        };
        match result.state {
            CheckState::Pass => {}
            CheckState::Warn => return result,
            _ => unverified_result = Some(result),
        }
    }
    unverified_result.unwrap_or_else(|| match env_file_paths.len() {
        0 => CheckResult::pass("No service has its own env_file"),
        count => CheckResult::pass(format!(
            "{}, with no secret accessible to other users",
            format_count(count, "env_file")
        )),
    })
}

fn unknown_env_files_result(observed: &str) -> CheckResult {
    CheckResult::unverified(
        StateReason::Unavailable,
        Diagnosis {
            observed: observed.into(),
            meaning: "The files that contain the services' variables cannot be determined".into(),
            remedy: "Give each include and env_file a literal path, or suppress this finding"
                .into(),
        },
    )
}

async fn run_for_env_file(target: Arc<EnvFileTarget>, context: RunContext) -> CheckResult {
    check_env_file(&target.file, target.is_local, &context).await
}

async fn check_env_file(file: &Path, is_local: bool, context: &RunContext) -> CheckResult {
    let path = file.to_owned();
    let read_file = move || {
        let path = host_root::resolve(path);
        EnvFileInfo {
            is_directory_missing: path.parent().is_some_and(|directory| !directory.exists()),
            mode: path.metadata().map(|metadata| metadata.mode()),
            content: yaml::read(&path).ok(),
        }
    };
    evaluate_env_file(file, is_local, context.resources.path_executor.run(file, read_file).await)
        .with_repair(build_host_repair(file))
}

/// Returns `None` in a container, where the host's files are read-only.
fn build_host_repair(file: &Path) -> Option<RepairAction> {
    (!host_root::is_mounted()).then(|| RepairAction::RestrictFileMode { path: file.into() })
}

/// Evaluates the mode of `file` only if it may contain a secret. Most projects have no `.env`, and
/// many have one with no secret.
fn evaluate_env_file(file: &Path, is_local: bool, info: EnvFileInfo) -> CheckResult {
    let EnvFileInfo { mode, content, is_directory_missing } = info;
    let is_secret = |line: &str| {
        line.split_once('=').is_some_and(|(name, value)| {
            !value.trim().is_empty()
                && (is_sensitive_name(name) || value.contains('@') && value.contains("://"))
        })
    };
    match (mode, content) {
        (Err(_), _) if !is_local => {
            host_not_accessible_result(&file.display().to_string(), HOST_MOUNT_REMEDY)
        }
        (Err(error), _) if error.kind() == io::ErrorKind::NotFound => {
            CheckResult::pass("There is no such file").with_missing_evidence(
                is_directory_missing.then_some("The parent directory is missing too"),
            )
        }
        (_, Some(content)) if !content.lines().any(is_secret) => {
            CheckResult::pass("No variable in the file is named like a secret")
        }
        (mode, _) => evaluate_mode(file, mode),
    }
}

/// Evaluates only the "others" bits of `mode`. Group access is a deliberate grant, for example to a
/// service's user.
fn evaluate_mode(file: &Path, mode: io::Result<u32>) -> CheckResult {
    match mode.map(|mode| mode & 0o777) {
        Ok(mode) if mode & 0o006 == 0 => {
            CheckResult::pass(format!("Mode {mode:03o}, not accessible to other users"))
        }
        Ok(mode) => CheckResult::warn(Diagnosis {
            observed: format!(
                "{} has mode {mode:03o}, which gives every user access",
                file.display()
            ),
            meaning: "Any account or program on this machine can access the secrets in the file"
                .into(),
            remedy: format!(
                "Run `chmod o= {}`, after granting owner or group access to any user who must read the file",
                shell_quote(file.display())
            ),
        }),
        Err(error) => CheckResult::unverified(
            StateReason::Unavailable,
            Diagnosis {
                observed: format!(
                    "Could not access {}: {}",
                    file.display(),
                    format_root_cause(&error)
                ),
                meaning:
                    "The file may be accessible to other users, and the next start will not find it"
                        .into(),
                remedy: "Restore the file, and make sure that stackproof can read it".into(),
            },
        ),
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::{NotFound, PermissionDenied};

    use super::*;
    use crate::checks::test_support::assert_result;

    #[test]
    fn evaluate_mode_read_or_write_by_others_warns() {
        for (mode, expected_state, expected_text) in [
            (Ok(0o100_600), "pass", "Mode 600"),
            (Ok(0o660), "pass", "Mode 660"),
            (Ok(0o711), "pass", "Mode 711"),
            (Ok(0o604), "warn", "mode 604"),
            (Ok(0o602), "warn", "mode 602"),
            (Err(NotFound.into()), "unverified/unavailable", "Could not access"),
        ] {
            assert_result(&evaluate_mode(Path::new("/token"), mode), expected_state, expected_text);
        }
    }

    #[test]
    fn evaluate_env_file_world_readable_warns_unless_free_of_secrets() {
        for (content, expected_state) in [
            (Some("TZ=UTC\nPUID=1000"), "pass"),
            (Some("API_KEY= "), "pass"),
            (Some("URL=https://example.com"), "pass"),
            (Some("TZ=UTC\nAPI_KEY=abc"), "warn"),
            (Some("DATABASE=postgres://app:abc@db"), "warn"),
            (None, "warn"),
        ] {
            let info = EnvFileInfo {
                mode: Ok(0o644),
                content: content.map(String::from),
                is_directory_missing: false,
            };
            let result = evaluate_env_file(Path::new("/.env"), true, info);
            assert_eq!(result.state.as_str(), expected_state, "{content:?}");
        }
    }

    #[test]
    fn evaluate_env_file_error_passes_only_if_absent_on_host() {
        for (error_kind, is_local, expected_state, expected_text) in [
            (NotFound, true, "pass", "no such file"),
            (NotFound, false, "unverified/out_of_sight", "cannot access /.env"),
            (PermissionDenied, true, "unverified/unavailable", "Could not access /.env"),
        ] {
            let mode = Err(error_kind.into());
            let info = EnvFileInfo { mode, content: None, is_directory_missing: false };
            let result = evaluate_env_file(Path::new("/.env"), is_local, info);
            assert_result(&result, expected_state, expected_text);
        }
    }

    #[test]
    fn evaluate_env_file_missing_directory_is_not_a_recovery() {
        let mode = Err(NotFound.into());
        let info = EnvFileInfo { mode, content: None, is_directory_missing: true };
        assert!(evaluate_env_file(Path::new("/media/.env"), true, info).missing_evidence.is_some());
    }
}
