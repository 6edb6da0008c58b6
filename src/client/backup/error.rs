//! Classifies the errors of restic and Borg.

use std::io;

use crate::{
    client::redact,
    system::host_process::ProcessError,
    util::{format_root_cause, truncate_chars},
};

const MAX_MESSAGE_CHARS: usize = 300;
/// Lower-case fragments of messages, by cause. The first list that matches applies.
const WRONG_PASSWORD_MARKERS: [&str; 5] = [
    "wrong password",
    "empty password",
    "passphrase supplied",
    "passphrase is incorrect",
    "passphrase is not set",
];
const ENVIRONMENT_MARKERS: [&str; 9] = [
    "permission denied",
    "no space left",
    "cannot allocate memory",
    "too many open files",
    "connection",
    "dial tcp",
    "timeout",
    "timed out",
    "signal:",
];
/// The last is the frame in which Borg fails to open a segment file.
const DAMAGE_MARKERS: [&str; 7] = [
    "ciphertext verification failed",
    "invalid data returned",
    "integrityerror",
    "integrity error",
    "repository has no manifest",
    "objectnotfound",
    "in get_fd",
];

const GO_FRAME_PREFIXES: [&str; 5] = ["\t", "github.com/", "golang.org/", "main.", "runtime."];

#[derive(Clone, Debug, PartialEq)]
pub enum BackupError {
    NotInstalled,
    WrongPassword,
    /// Another process has the repository for itself, and may be rewriting it.
    Locked,
    /// The cause is on this machine or on the way to the repository.
    Unavailable(String),
    /// The repository's data is corrupt or missing.
    Damaged(String),
    /// The program failed with a message that does not show which of the two applies.
    Unknown(String),
}

impl From<ProcessError> for BackupError {
    fn from(error: ProcessError) -> Self {
        let stderr = match error {
            ProcessError::NotInstalled => return Self::NotInstalled,
            ProcessError::Io(error) => return error.into(),
            ProcessError::Failed(stderr) => stderr,
        };
        let lowercase = stderr.to_lowercase();
        let contains_any =
            |markers: &[&str]| markers.iter().any(|marker| lowercase.contains(marker));
        let mut message = redact::sanitize_message(&extract_cause(&stderr));
        truncate_chars(&mut message, MAX_MESSAGE_CHARS);
        let contains_in_message = |marker: &&str| message.to_lowercase().contains(marker);
        if contains_any(&WRONG_PASSWORD_MARKERS) {
            Self::WrongPassword
        } else if ENVIRONMENT_MARKERS.iter().any(contains_in_message) {
            Self::Unavailable(message)
        } else if contains_any(&DAMAGE_MARKERS) {
            Self::Damaged(message)
        } else {
            Self::Unknown(message)
        }
    }
}

impl From<io::Error> for BackupError {
    fn from(error: io::Error) -> Self {
        Self::Unavailable(format_root_cause(&error))
    }
}

impl From<serde_json::Error> for BackupError {
    fn from(error: serde_json::Error) -> Self {
        Self::Unavailable(format!(
            "the program's output has an unknown format, at column {}",
            error.column()
        ))
    }
}

/// Removes prompts, retries and Go stack frames from `stderr`, and reduces a Python traceback to its exception.
fn extract_cause(stderr: &str) -> String {
    if stderr.contains("Traceback (most") {
        let before_system_info = stderr.split("\nPlatform:").next().unwrap_or_default();
        return before_system_info.trim_end().lines().last().unwrap_or_default().into();
    }
    let is_noise = |line: &&str| {
        ["retrying after", "previously unknown", "[yN]"].iter().any(|marker| line.contains(marker))
            || GO_FRAME_PREFIXES.iter().any(|prefix| line.starts_with(prefix))
    };
    Vec::from_iter(stderr.lines().filter(|line| !is_noise(line))).join(" ")
}
