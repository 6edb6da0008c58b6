//! Runs a program and reads the first line of its output.

use std::{io, process::Stdio};

use tokio::process::Command;

use super::host_root;
use crate::util::format_root_cause;

#[derive(Debug)]
pub enum CommandResult {
    /// The first line of standard output.
    Success(String),
    /// Why the program did not start, or failed.
    Failed(String),
    /// The program is not in `PATH`.
    NotFound,
    /// This process lacks the resources to start a program.
    ResourceExhausted(io::Error),
}

/// Runs the host's `program` without a shell. Dropping the future kills it.
pub async fn run_command(program: &str, arguments: &[&str]) -> CommandResult {
    let output = async {
        let mut command = Command::from(host_root::build_command(program)?);
        command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await
    };
    let get_first_line = |bytes: &[u8]| {
        String::from_utf8_lossy(bytes).lines().next().unwrap_or_default().trim().to_owned()
    };
    match output.await {
        Ok(output) if output.status.success() => {
            CommandResult::Success(get_first_line(&output.stdout))
        }
        Ok(output) if output.stderr.is_empty() => CommandResult::Failed(output.status.to_string()),
        Ok(output) => CommandResult::Failed(get_first_line(&output.stderr)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => CommandResult::NotFound,
        Err(error) if super::host::is_resource_exhausted(&error) => {
            CommandResult::ResourceExhausted(error)
        }
        Err(error) => CommandResult::Failed(format_root_cause(&error)),
    }
}
