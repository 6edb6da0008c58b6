//! `stackproof rules`: validates and tests Prometheus rule files.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use regex::Regex;

use super::{output, progress::Spinner};
use crate::{
    rules::{RuleSet, file::RuleFile, run_tests},
    util::{escape_control_chars, format_count},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Report errors in rule files
    Check {
        /// Rule files in Prometheus's format
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Run unit tests of rules
    Test {
        /// Test files in promtool's format
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Run only the tests whose names match
        #[arg(long, value_name = "REGEX")]
        run: Option<Regex>,
    },
}

/// The summary of a valid file, or its error lines.
type FileResult = Result<String, Vec<String>>;

pub fn run(command: &Command) -> anyhow::Result<ExitCode> {
    let (Command::Check { files } | Command::Test { files, .. }) = command;
    let mut exit_code = ExitCode::SUCCESS;
    for file in files {
        let result = Spinner::run_with("Evaluating the file", || match command {
            Command::Check { .. } => check_rule_file(file),
            Command::Test { run, .. } => run_tests(file, run.as_ref())
                .map(|test_count| format!("{} passed", format_count(test_count, "test"))),
        });
        match result {
            Ok(summary) => output::print_line(format_args!("{}: {summary}.", file.display()))?,
            Err(lines) => {
                lines.iter().for_each(|line| output::print_stderr(escape_control_chars(line)));
                exit_code = ExitCode::FAILURE;
            }
        }
    }
    Ok(exit_code)
}

fn check_rule_file(path: &Path) -> FileResult {
    let file = RuleFile::read(path).map_err(|error| vec![error.to_string()])?;
    let rule_count = file.groups.iter().map(|group| group.rules.len()).sum();
    match RuleSet::compile(vec![file]).get_errors() {
        errors if errors.is_empty() => {
            Ok(format!("{}, no errors", format_count(rule_count, "rule")))
        }
        errors => Err(errors),
    }
}
