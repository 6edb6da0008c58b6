//! Runs a program of the host whose output may be large, and kills it when it is dropped.

use std::{env, ffi::OsStr, io, process::Stdio};

use rustix::process::Pid;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{Child, ChildStderr, ChildStdout, Command},
    task::JoinHandle,
};

use super::{host_root, watchdog::ProcessGroupGuard};
use crate::util::format_root_cause;

const INHERITED_VARIABLES: [&str; 2] = ["PATH", "HOME"];
/// Fixed, because callers parse dates and messages.
const LOCALE_VARIABLES: [(&str, &str); 2] = [("LC_ALL", "C.UTF-8"), ("TZ", "UTC")];
/// The limit on one line, and on output that is read whole.
const MAX_READ_BYTES: u64 = 32 << 20;
const MAX_STDERR_BYTES: u64 = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum ProcessError {
    #[error("the program is not installed")]
    NotInstalled,
    /// The program could not be started, or its output could not be read.
    #[error("{}", format_root_cause(.0))]
    Io(#[from] io::Error),
    /// The program's standard error, or else its exit status.
    #[error("{0}")]
    Failed(String),
}

/// A running program.
pub struct HostProcess {
    child: Child,
    stdout: Option<BufReader<ChildStdout>>,
    stderr: JoinHandle<Vec<u8>>,
    group_guard: Option<ProcessGroupGuard>,
}

impl HostProcess {
    /// Starts `program` without a shell. It gets `variables`, and none of this process's secrets.
    pub fn spawn(
        program: &str,
        arguments: &[impl AsRef<OsStr>],
        variables: &[(String, String)],
        stdout: Stdio,
    ) -> Result<Self, ProcessError> {
        let spawn_child = || {
            Command::from(host_root::build_command(program)?)
                .args(arguments)
                .env_clear()
                .envs(
                    INHERITED_VARIABLES
                        .into_iter()
                        .filter_map(|name| Some((name, env::var_os(name)?))),
                )
                .envs(variables.iter().cloned())
                .envs(LOCALE_VARIABLES)
                .current_dir("/")
                .stdin(Stdio::null())
                .stdout(stdout)
                .stderr(Stdio::piped())
                .process_group(0)
                .kill_on_drop(true)
                .spawn()
        };
        let mut child = spawn_child().map_err(|error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => ProcessError::NotInstalled,
            _ => error.into(),
        })?;
        Ok(Self {
            group_guard: child
                .id()
                .and_then(|id| Pid::from_raw(id.cast_signed()))
                .map(ProcessGroupGuard::new),
            stdout: child.stdout.take().map(BufReader::new),
            stderr: tokio::spawn(read_stderr(child.stderr.take())),
            child,
        })
    }

    /// Runs `program` to its end, and returns its standard output.
    pub async fn capture(
        program: &str,
        arguments: &[impl AsRef<OsStr>],
        variables: &[(String, String)],
    ) -> Result<String, ProcessError> {
        let mut process = Self::spawn(program, arguments, variables, Stdio::piped())?;
        let mut output = Vec::new();
        if let Some(stdout) = &mut process.stdout {
            check_size(stdout.take(MAX_READ_BYTES).read_to_end(&mut output).await?)?;
        }
        process.wait().await.map(|()| String::from_utf8_lossy(&output).into_owned())
    }

    /// Replaces `line` with the next line of standard output. Returns `false` at its end.
    pub async fn read_line(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        line.clear();
        let Some(stdout) = &mut self.stdout else { return Ok(false) };
        check_size(stdout.take(MAX_READ_BYTES).read_until(b'\n', line).await?)?;
        Ok(!line.is_empty())
    }

    /// Waits for the program to exit with code 0.
    pub async fn wait(mut self) -> Result<(), ProcessError> {
        let status = self.child.wait().await?;
        if status.success() {
            return Ok(());
        }
        // A descendant could keep the pipe open.
        drop(self.group_guard);
        let stderr = self.stderr.await.unwrap_or_default();
        Err(ProcessError::Failed(match String::from_utf8_lossy(&stderr).trim() {
            "" => status.to_string(),
            message => message.into(),
        }))
    }
}

fn check_size(byte_count: usize) -> io::Result<()> {
    if byte_count as u64 == MAX_READ_BYTES {
        return Err(io::Error::other(format!(
            "the program's output exceeds {MAX_READ_BYTES} bytes"
        )));
    }
    Ok(())
}

/// Returns the start of `pipe`, and discards the rest so that the program does not block.
async fn read_stderr(pipe: Option<ChildStderr>) -> Vec<u8> {
    let mut content = Vec::new();
    if let Some(mut pipe) = pipe {
        (&mut pipe).take(MAX_STDERR_BYTES).read_to_end(&mut content).await.ok();
        tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await.ok();
    }
    content
}
