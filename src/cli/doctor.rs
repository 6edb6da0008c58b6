//! `stackproof doctor`: runs the checks once and prints the report.

use std::{path::Path, process::ExitCode, time::Duration};

use indicatif::{ProgressBar, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};

use super::{
    context::{self, CliContext, ResponseStream},
    output, prompt,
};
use crate::{
    config::LoadedConfig,
    config_types::yaml,
    daemon::{EngineResponse, Request, RunChecksRequest},
    model::FindingFilter,
    report::Report,
    util::escape_control_chars,
};

#[derive(clap::Args)]
pub struct Args {
    /// Run only this category or check; may be repeated
    #[arg(long, value_name = "CATEGORY|CHECK", value_delimiter = ',')]
    only: Vec<String>,
    /// Run only the checks for this service
    #[arg(long, value_name = "ID")]
    service: Option<String>,
    /// Run only the checks for this path, port or proof
    #[arg(long)]
    subject: Option<String>,
    /// Also run disruptive checks
    #[arg(long)]
    disruptive: bool,
    /// Run disruptive checks without asking for confirmation
    #[arg(long, requires = "disruptive")]
    yes: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

/// The operator has stopped the checks.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub(super) struct Interrupted;

pub async fn run(args: Args, context: &CliContext) -> anyhow::Result<ExitCode> {
    context.validate_check_names(&args.only)?;
    let filter = FindingFilter { checks: args.only, service: args.service, subject: args.subject };
    let allow_disruptive = args.disruptive && confirm_disruption(context, &filter, args.yes)?;
    output::print_report(&run_checks(context, filter, allow_disruptive).await?, args.json)
}

/// Runs the checks in the `serve` that holds the store, or else in this process.
pub(super) async fn run_checks(
    context: &CliContext,
    filter: FindingFilter,
    allow_disruptive: bool,
) -> anyhow::Result<Report> {
    let compute_digest = |file: &Path| {
        yaml::read(file)
            .map(|text| (file.display().to_string(), LoadedConfig::compute_digest(&text)))
    };
    let config = context.config_source.find_file().map(compute_digest).transpose()?;
    let responses = context
        .send_request(Request::RunChecks(RunChecksRequest {
            filter,
            allow_disruptive,
            is_from_repair: false,
            config,
        }))
        .await?;
    // Exiting immediately on a signal would orphan the processes that proofs have started.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        report = wait_for_report(responses) => report,
        _ = interrupt.recv() => Err(Interrupted.into()),
        _ = terminate.recv() => Err(Interrupted.into()),
    }
}

/// Waits for the report, and shows a progress bar on a terminal.
async fn wait_for_report(mut responses: ResponseStream) -> anyhow::Result<Report> {
    let bar =
        if super::is_interactive() { ProgressBar::no_length() } else { ProgressBar::hidden() };
    let bar = bar
        .with_style(ProgressStyle::with_template(
            "{spinner} {pos} of {len} checked in {elapsed}; waiting for {wide_msg}",
        )?)
        .with_finish(indicatif::ProgressFinish::AndClear);
    loop {
        match responses.next().await? {
            EngineResponse::Progress { completed_count, total_count, running_job_title }
                if !bar.is_hidden() =>
            {
                bar.set_length(total_count as u64);
                bar.set_position(completed_count as u64);
                bar.set_message(escape_control_chars(&running_job_title).into_owned());
                bar.enable_steady_tick(Duration::from_millis(100));
            }
            EngineResponse::Progress { .. } => {}
            EngineResponse::Report(report) => return Ok(*report),
            _ => return Err(context::build_unexpected_response_error()),
        }
    }
}

/// Prints the disruptions that the selected checks cause, and asks for confirmation unless
/// `assume_yes`. Returns whether disruptive checks may run.
fn confirm_disruption(
    context: &CliContext,
    filter: &FindingFilter,
    assume_yes: bool,
) -> anyhow::Result<bool> {
    let selected_checks = context.checks.iter().filter(|check| filter.includes_check(check.id));
    let disruptions: Vec<_> = selected_checks
        .filter_map(|check| Some(format!("{} {}.", check.id, check.disruption?)))
        .collect();
    disruptions.iter().for_each(output::print_stderr);
    if assume_yes || disruptions.is_empty() {
        return Ok(assume_yes);
    }
    prompt::require_confirmation()
}
