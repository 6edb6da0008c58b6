//! What the collectors of host state share. The local checks and the agent both run them.

use std::{fs, io, path::Path};

use jiff::Timestamp;

use super::{
    host_process::{HostProcess, ProcessError},
    host_root,
};

/// The limit on each list in a section. It is below the limit of a report.
pub(super) const MAX_LIST_LENGTH: usize = 200;

#[derive(Debug, PartialEq)]
pub enum CollectError {
    /// The host does not have the subsystem, for this reason.
    NotApplicable(String),
    Failed(String),
}

pub type Collected<T> = Result<T, CollectError>;

/// Returns the standard output of the host's `program`.
pub(super) async fn run_collector(program: &str, arguments: &[&str]) -> Collected<String> {
    HostProcess::capture(program, arguments, &[])
        .await
        .map_err(|error| to_collect_error(program, &error))
}

/// Like `run_collector`, for a `program` that queries systemd.
pub(super) async fn query_systemd(program: &str, arguments: &[&str]) -> Collected<String> {
    if !host_root::resolve("/run/systemd/system").is_dir() {
        return Err(CollectError::NotApplicable("This machine does not run systemd".into()));
    }
    // From a container, systemd is reachable only over D-Bus.
    let variables =
        ["SYSTEMD_IGNORE_CHROOT", "SYSTEMCTL_FORCE_BUS"].map(|name| (name.into(), "1".into()));
    let variables = if host_root::is_mounted() { &variables[..] } else { &[] };
    HostProcess::capture(program, arguments, variables).await.map_err(
        |error| match to_collect_error(program, &error) {
            // Docker's AppArmor profile denies D-Bus.
            CollectError::Failed(message) if host_root::is_mounted() => {
                CollectError::NotApplicable(format!(
                    "The container has no access to systemd. {message}"
                ))
            }
            error => error,
        },
    )
}

fn to_collect_error(program: &str, error: &ProcessError) -> CollectError {
    match error {
        ProcessError::NotInstalled => {
            CollectError::NotApplicable(format!("`{program}` is not installed"))
        }
        error => {
            let message = error.to_string();
            CollectError::Failed(format!(
                "`{program}` failed: {}",
                message.lines().next().unwrap_or_default()
            ))
        }
    }
}

/// Returns the text of the host's `file`, without a byte order mark.
pub(super) fn read_host_file(file: impl AsRef<Path>) -> io::Result<String> {
    Ok(encoding_rs::UTF_8.decode(&fs::read(host_root::resolve(file))?).0.into_owned())
}

/// Returns when the host's `file` was last modified, or `None` if it is not accessible.
pub(super) fn read_modified_time(file: impl AsRef<Path>) -> Option<Timestamp> {
    host_root::resolve(file).metadata().ok()?.modified().ok()?.try_into().ok()
}
