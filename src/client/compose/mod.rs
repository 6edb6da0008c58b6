//! Runs Docker Compose commands on a project's files.

mod files;
mod hash;
mod service_spec;

use std::{
    env, io,
    process::{Output, Stdio},
    sync::LazyLock,
};

use regex::Regex;
use tokio::{io::AsyncWriteExt, process::Command, sync::Semaphore};

use crate::system::host_root;

pub use self::{
    files::{ComposeFiles, ReferencedFiles},
    hash::{ConfigHashes, compute_hashes, get_label},
    service_spec::{PortSpec, ServiceSpec, VolumeSpec},
};

/// Limits concurrent Compose processes: each is large, and a single-board computer has little
/// memory.
static PROCESS_SEMAPHORE: Semaphore = Semaphore::const_new(3);

#[derive(Debug)]
pub enum ComposeError {
    /// Compose is not installed.
    NotInstalled,
    /// The process could not be started.
    SpawnFailed(io::Error),
    /// Compose exited with an error, with this message.
    CommandFailed(String),
}

/// The output of a successful Compose command.
pub struct ComposeOutput {
    pub stdout: String,
    /// Whether Compose ran as the Docker CLI plugin, which implies version 2 or later.
    pub is_plugin: bool,
    /// Whether Compose interpolated a variable that is not set.
    pub has_unset_variable: bool,
}

/// Runs the Compose `command` on `project`.
pub async fn run_command(
    project: &str,
    files: &ComposeFiles,
    command: &[&str],
) -> Result<ComposeOutput, ComposeError> {
    let manifests = files.manifests.iter().map(|file| format!("--file={}", file.display()));
    let env_files = files.env_files.iter().map(|file| format!("--env-file={}", file.display()));
    run_compose(&build_arguments(project, files, manifests.chain(env_files), command), "").await
}

/// Like `run_command`, but passes `model` on stdin instead of the project's files.
pub async fn run_command_on_model(
    project: &str,
    files: &ComposeFiles,
    model: &serde_json::Value,
    command: &[&str],
) -> Result<ComposeOutput, ComposeError> {
    run_compose(&build_arguments(project, files, ["--file=-".into()], command), &model.to_string())
        .await
}

fn build_arguments(
    project: &str,
    files: &ComposeFiles,
    file_arguments: impl IntoIterator<Item = String>,
    command: &[&str],
) -> Vec<String> {
    let project_arguments = [
        format!("--project-name={project}"),
        format!("--project-directory={}", files.directory.display()),
    ];
    let command = command.iter().map(|&argument| argument.to_owned());
    project_arguments.into_iter().chain(file_arguments).chain(command).collect()
}

/// Returns the version of Compose in `stdout`, without a leading `v`. Some distributions' builds
/// report `dev`.
pub async fn get_version() -> Result<ComposeOutput, ComposeError> {
    let version_output = run_compose(&["version".into(), "--short".into()], "").await?;
    Ok(ComposeOutput {
        stdout: version_output.stdout.trim().trim_start_matches('v').to_owned(),
        ..version_output
    })
}

/// Runs the `docker compose` plugin, or else the standalone `docker-compose`.
async fn run_compose(arguments: &[String], input: &str) -> Result<ComposeOutput, ComposeError> {
    let _permit = PROCESS_SEMAPHORE.acquire().await;
    let (is_plugin, process_output) = match run_process("docker", &["compose"], arguments, input)
        .await
    {
        Ok(plugin) if plugin.status.success() || !is_plugin_missing(&plugin) => (true, Ok(plugin)),
        _ => (false, run_process("docker-compose", &[], arguments, input).await),
    };
    let process_output = process_output.map_err(|error| {
        if error.kind() == io::ErrorKind::NotFound {
            ComposeError::NotInstalled
        } else {
            ComposeError::SpawnFailed(error)
        }
    })?;
    let stderr = String::from_utf8_lossy(&process_output.stderr);
    if process_output.status.success() {
        let stdout = String::from_utf8_lossy(&process_output.stdout).into_owned();
        return Ok(ComposeOutput {
            stdout,
            is_plugin,
            has_unset_variable: stderr.contains("variable is not set"),
        });
    }
    Err(ComposeError::CommandFailed(
        Some(strip_quoted_values(&super::redact::remove_known_secrets(&stderr)))
            .filter(|message| !message.is_empty())
            .unwrap_or(process_output.status.to_string()),
    ))
}

/// Returns the location and type of the error in `stderr`, without quoted values, which may be
/// secrets.
fn strip_quoted_values(stderr: &str) -> String {
    static QUOTED_VALUE_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
        let name = r#"\b(?:service|network|volume|secret|config|key|name|option) "[\w.-]{1,40}""#;
        Regex::new(&format!(
            r#"(?<name>{name})|(?:quoted value|missing a value:) .*|"(?:[^"\\]|\\.)*"?|`[^`]*`?"#
        ))
        .expect("the pattern is a constant")
    });
    let mut lines = stderr
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.contains("level=warning"));
    // Later lines contain the value. The second is kept only if the first ends with a colon.
    let first_line = lines.next().unwrap_or_default();
    let message = lines
        .next()
        .filter(|_| first_line.ends_with(':'))
        .map_or(first_line.to_owned(), |second_line| format!("{first_line} {second_line}"));
    let message = message.split(" in variable name").next().unwrap_or_default();
    QUOTED_VALUE_PATTERN
        .replace_all(message, |captures: &regex::Captures| {
            captures.name("name").map_or("…", |name| name.as_str()).to_owned()
        })
        .into_owned()
}

async fn run_process(
    program: &str,
    command: &[&str],
    arguments: &[String],
    input: &str,
) -> io::Result<Output> {
    // A Compose file can interpolate any variable into the output, and stackproof's environment
    // holds secrets.
    let allowed_variables = env::vars_os().filter(|(name, _)| {
        ["PATH", "HOME", "DOCKER_CONFIG"].iter().any(|allowed_name| name == allowed_name)
    });
    let mut child = Command::from(host_root::build_command(program)?)
        .args(command)
        .args(arguments)
        .env_clear()
        .envs(allowed_variables)
        .current_dir("/")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // A process that exits without reading stdin reports its own error.
        stdin.write_all(input.as_bytes()).await.ok();
    }
    child.wait_with_output().await
}

/// Whether the Docker CLI reports that the plugin is missing. The message varies by version, and
/// exit code 125 indicates an error in the CLI's own flags.
fn is_plugin_missing(process_output: &Output) -> bool {
    let stderr = String::from_utf8_lossy(&process_output.stderr);
    process_output.status.code() == Some(125)
        || ["unknown command", "not a docker command"]
            .iter()
            .any(|pattern| stderr.contains(pattern))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strip_quoted_values_keeps_location_and_names() {
        for (stderr, expected) in [
            (
                "failed to read /a/.env: line 2: unterminated quoted value 'hunter2",
                "failed to read /a/.env: line 2: unterminated …",
            ),
            (
                r#"line 3: unexpected character "/" in variable name "hunter2/x=""#,
                "line 3: unexpected character …",
            ),
            (
                "invalid interpolation format for services.a.user.\nYou may need to escape any $.\nhunter2${",
                "invalid interpolation format for services.a.user.",
            ),
            (
                "yaml: unmarshal errors:\n  line 4: cannot unmarshal !!str `hunter2` into int",
                "yaml: unmarshal errors: line 4: cannot unmarshal !!str … into int",
            ),
            (
                r#"service "web" depends on undefined service "db""#,
                r#"service "web" depends on undefined service "db""#,
            ),
        ] {
            assert_eq!(strip_quoted_values(stderr), expected);
        }
    }
}
