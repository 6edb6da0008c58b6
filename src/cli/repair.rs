//! `stackproof repair`: repairs findings, or undoes a repair.

use std::{collections::HashSet, process::ExitCode};

use super::{
    context::{self, CliContext, EngineConnection},
    output,
    progress::Spinner,
    prompt,
};
use crate::{
    daemon::{EngineResponse, RepairRequest, Request, RequestError, RunRepairRequest},
    model::FindingFilter,
    repair::{RepairEntry, RepairOutcome},
    util::escape_control_chars,
};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Only this service's problems, including those that are suppressed, in maintenance, or due to `docker stop`
    #[arg(long, value_name = "ID")]
    service: Option<String>,
    /// Only the problems of this category or check
    #[arg(long, value_name = "CATEGORY|CHECK")]
    check: Option<String>,
    /// Print what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask for confirmation, except before deleting data
    #[arg(long)]
    yes: bool,
    /// Print the repairs as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Restore what a repair changed
    Undo {
        /// The repair's id, from `repair` or `history`
        id: String,
        /// Do not ask for confirmation
        #[arg(long)]
        yes: bool,
    },
}

pub async fn run(args: Args, context: &CliContext) -> anyhow::Result<ExitCode> {
    context.validate_check_names(args.check.as_slice())?;
    let engine = context.connect_engine().await?;
    if let Some(Command::Undo { id, yes }) = args.command {
        return undo_repair(&engine, id, yes).await;
    }
    let filter = FindingFilter {
        checks: Vec::from_iter(args.check.clone()),
        service: args.service.clone(),
        subject: None,
    };
    let mut entries = Vec::new();
    let mut seen_finding_ids = HashSet::new();
    loop {
        let mut plans =
            request_repairs(&engine, RepairRequest::Plan(filter.clone()), "Running the checks")
                .await?;
        plans.retain(|plan| seen_finding_ids.insert(plan.finding_id.clone()));
        let round_start = entries.len();
        for plan in plans {
            entries.push(handle_plan(&engine, plan, &args).await?);
        }
        // Fixing a root cause, such as a gateway, can leave its symptoms as the next ones.
        if entries[round_start..].iter().all(|entry| entry.outcome != RepairOutcome::Fixed) {
            break;
        }
    }
    if args.json {
        output::print_json(&entries)?;
    } else if entries.is_empty() {
        output::print_line(
            "No root cause has a repair. `stackproof doctor` lists every problem and its cause.",
        )?;
        if args.service.is_none() {
            output::print_line(
                "A service that is suppressed, in maintenance, or was stopped, killed or paused through Docker is repaired only with --service.",
            )?;
        }
    }
    let has_unfixed = entries
        .iter()
        .any(|entry| matches!(entry.outcome, RepairOutcome::Failed | RepairOutcome::Declined));
    Ok(ExitCode::from(u8::from(has_unfixed)))
}

/// Prints `plan`, and carries it out if the operator confirms it.
async fn handle_plan(
    engine: &EngineConnection,
    plan: RepairEntry,
    args: &Args,
) -> anyhow::Result<RepairEntry> {
    let print_line = |line: String| match args.json {
        true => {
            output::print_stderr(escape_control_chars(&line));
            Ok(())
        }
        false => output::print_line(line),
    };
    print_line(plan.problem.clone())?;
    print_line(format!("  {}.", plan.message))?;
    if args.dry_run {
        return Ok(plan);
    }
    let refusal = match (args.yes && !plan.deletes_data, prompt::is_available()) {
        (true, _) => None,
        (false, true) => {
            (!prompt::confirm("  Proceed?")?).then_some("The repair was not confirmed")
        }
        (false, false) if plan.deletes_data => {
            Some("The repair deletes data, so it must be confirmed on a terminal")
        }
        (false, false) => {
            Some("There is no terminal for the confirmation prompt; add --yes to proceed")
        }
    };
    let entry = match refusal {
        Some(reason) => plan.with_outcome(RepairOutcome::Declined, reason),
        None => {
            let request = RunRepairRequest {
                finding_id: plan.finding_id.clone(),
                plan_id: Some(plan.id.clone()),
                dry_run: false,
            };
            match request_repairs(engine, RepairRequest::Run(request), "Repairing and verifying")
                .await
            {
                Ok(mut entries) => {
                    entries.pop().ok_or_else(context::build_unexpected_response_error)?
                }
                Err(error) if matches!(error.downcast_ref(), Some(RequestError::NotFound(_))) => {
                    plan.with_outcome(
                        RepairOutcome::Declined,
                        "The problem is gone, or has another cause now",
                    )
                }
                Err(error) => return Err(error),
            }
        }
    };
    let is_declined = entry.outcome == RepairOutcome::Declined;
    print_line(format!("  {}{}", if is_declined { "Declined: " } else { "" }, entry.message))?;
    if entry.is_reversible && !is_declined {
        print_line(format!("  To reverse it, run `stackproof repair undo {}`", entry.id))?;
    }
    Ok(entry)
}

async fn undo_repair(
    engine: &EngineConnection,
    id: String,
    assume_yes: bool,
) -> anyhow::Result<ExitCode> {
    let request_undo = async |is_dry_run| match send_request(
        engine,
        RepairRequest::Undo { id: id.clone(), is_dry_run },
        "Undoing",
    )
    .await?
    {
        EngineResponse::Undo(description) => Ok(description),
        _ => Err(context::build_unexpected_response_error()),
    };
    output::print_line(format_args!("{}.", request_undo(true).await?))?;
    if !assume_yes && !prompt::require_confirmation()? {
        return Ok(ExitCode::FAILURE);
    }
    request_undo(false).await?;
    output::print_line(format_args!("Repair {id} was undone.")).map(|()| ExitCode::SUCCESS)
}

async fn request_repairs(
    engine: &EngineConnection,
    request: RepairRequest,
    activity: &'static str,
) -> anyhow::Result<Vec<RepairEntry>> {
    match send_request(engine, request, activity).await? {
        EngineResponse::Repairs(entries) => Ok(entries),
        _ => Err(context::build_unexpected_response_error()),
    }
}

/// Returns the final response to `request`, and meanwhile shows `activity` on a terminal.
async fn send_request(
    engine: &EngineConnection,
    request: RepairRequest,
    activity: &'static str,
) -> anyhow::Result<EngineResponse> {
    let _spinner = Spinner::start(activity);
    let mut responses = engine.send_request(Request::Repair(request)).await?;
    loop {
        match responses.next().await? {
            EngineResponse::Progress { .. } => {}
            response => return Ok(response),
        }
    }
}
