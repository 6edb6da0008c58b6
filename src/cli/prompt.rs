//! Prompts on the terminal.

use std::io::{self, IsTerminal};

use super::output;
use crate::daemon::RequestError;

/// Whether the operator can see a prompt and answer it.
pub fn is_available() -> bool {
    super::is_interactive() && io::stdin().is_terminal()
}

/// Prints `question`, and returns the next line of standard input without surrounding whitespace.
pub fn read_answer(question: &str) -> io::Result<String> {
    output::print_stderr(question);
    Ok(io::stdin().lines().next().transpose()?.unwrap_or_default().trim().into())
}

/// Returns whether the operator answers `question` with yes.
pub fn confirm(question: &str) -> io::Result<bool> {
    Ok(matches!(&*read_answer(&format!("{question} [y/N]"))?.to_lowercase(), "y" | "yes"))
}

/// Asks whether to proceed, for a command that has `--yes`. It is a usage error to have no terminal.
pub fn require_confirmation() -> anyhow::Result<bool> {
    if !is_available() {
        let message = "there is no terminal for the confirmation prompt; add --yes to proceed";
        return Err(RequestError::Invalid(message.into()).into());
    }
    Ok(confirm("Proceed?")?)
}
