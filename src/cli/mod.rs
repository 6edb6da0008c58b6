//! The command-line interface, with one module per command.

mod ack;
mod agent;
mod alerts;
mod bundle;
mod channels;
mod checks;
mod config;
mod context;
mod doctor;
mod forget;
mod history;
mod import;
mod init;
mod maintenance;
mod output;
mod progress;
mod prompt;
mod reliability;
mod repair;
mod rules;
mod serve;
mod state;
mod suppress;
mod tickets;
mod token;
mod uptime;

use std::{io::IsTerminal, process::ExitCode, time::Duration};

use clap::{CommandFactory, Parser, Subcommand};
use tracing::Level;

use self::context::{CliContext, GlobalOptions};
use crate::{
    checks::Check,
    config_types,
    daemon::{LogBuffer, RequestError},
    system::{host_root, watchdog},
    util::escape_control_chars,
};

/// `EX_USAGE`, which differs from the exit code of every check result.
const USAGE_EXIT_CODE: u8 = 64;

/// Proves that a self-hosted stack really works, and tells you or Prometheus when it does not.
#[derive(Parser)]
#[command(name = "stackproof", version, max_term_width = 100)]
#[command(after_help = "To begin:
  stackproof init      discover services, and write a configuration
  stackproof serve     monitor continuously, at http://127.0.0.1:10462/")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: GlobalOptions,
    /// The minimum level of messages to log [default: info for serve and agent, otherwise warn]
    #[arg(
        long = "log.level",
        global = true,
        value_name = "LEVEL",
        env = "STACKPROOF_LOG_LEVEL",
        help_heading = "Global options"
    )]
    log_level: Option<Level>,
}

#[derive(Subcommand)]
enum Command {
    /// Discover the stack, and write an initial configuration
    Init,
    /// Convert the configuration of Gatus, blackbox_exporter or Uptime Kuma
    #[command(after_help = "Examples:
  stackproof import gatus config.yaml --output gatus.yml
  stackproof import blackbox blackbox.yml --prometheus prometheus.yml
  stackproof import uptime-kuma data/kuma.db

Exits 0 if everything was converted, 1 if something was not, and 64 if the input cannot be read.")]
    Import(import::Args),
    /// Run the checks once, and report problems and their remedies
    #[command(after_help = "Examples:
  stackproof doctor --only storage --only vpn
  stackproof doctor --service sonarr --json
  stackproof doctor --disruptive --only vpn.killswitch

Exits 0 if healthy, 1 if degraded, 2 if broken, 3 if unknown, and 64 on a usage or configuration error.")]
    Doctor(doctor::Args),
    /// Repair problems, and prove each repair with the check that found it
    #[command(after_help = "Examples:
  stackproof repair --dry-run
  stackproof repair --service sonarr --yes
  stackproof repair undo 4cae9b7e38

Exits 0 if every repair fixed its problem or there was none, and 1 if one failed or was declined.")]
    Repair(repair::Args),
    /// Run the checks on a schedule, alert, and serve the page and metrics
    #[command(after_help = "Examples:
  stackproof serve
  stackproof serve --web.listen-address :10462 --web.config.file web.yml
  stackproof serve --reports.listen-address :10463 --household.listen-address :10464")]
    Serve(serve::Args),
    /// Score Windows event logs or Linux journals by user-visible impact
    #[command(after_help = "Examples:
  stackproof reliability System.evtx Application.evtx
  stackproof reliability old.evtx --as-of 2026-03-01 --patterns

Exits as `doctor` does, and with 3 if a file cannot be read.")]
    Reliability(reliability::Args),
    /// Report this machine's journal and disks to a remote `serve`
    Agent(agent::Args),
    /// Generate a token for a reporting host, and print its setup instructions
    #[command(after_help = "Examples:
  stackproof token den-pc --server http://nas:10463")]
    Token(token::Args),
    /// List every check
    Checks(checks::Args),
    /// List the alerts that are firing or pending
    Alerts(alerts::Args),
    /// List past and open incidents, and the events around them
    #[command(after_help = "Examples:
  stackproof history
  stackproof history --service sonarr --since 30d")]
    History(history::Args),
    /// Show the uptime and latency of each service and proof
    #[command(after_help = "Examples:
  stackproof uptime --since 7d
  stackproof uptime --service blog --json")]
    Uptime(uptime::Args),
    /// Acknowledge a problem, which stops its reminders and escalation
    #[command(after_help = "Examples:
  stackproof ack --service sonarr --comment 'Restoring the database'
  stackproof ack --check storage.free_space --subject /data
  stackproof ack 9c9a59a285241e04")]
    Ack(ack::Args),
    /// Start, list or stop maintenance, during which no new alert fires
    #[command(subcommand)]
    #[command(after_help = "Examples:
  stackproof maintenance start --service jellyfin --for 1h --reason Upgrade
  stackproof maintenance start --for 2h --at '2030-03-01 22:00 Europe/Berlin'
  stackproof maintenance stop 4cae9b7e38")]
    Maintenance(maintenance::Command),
    /// List the tickets that critical alerts opened
    Tickets(tickets::Args),
    /// Test the channels that alerts are sent to
    #[command(subcommand)]
    #[command(after_help = "Examples:
  stackproof channels test
  stackproof channels test ntfy")]
    Channels(channels::Command),
    /// Exclude findings from the overall result and from alerts
    #[command(subcommand)]
    #[command(after_help = "Examples:
  stackproof suppress add --check storage --subject /mnt/old --reason 'Being replaced' --for 7d
  stackproof suppress add --event-id 153 --host den-pc --reason Known
  stackproof suppress remove 4cae9b7e38")]
    Suppress(suppress::Command),
    /// Delete the stored state of something that was retired or moved
    #[command(after_help = "Examples:
  stackproof forget --service old-sonarr
  stackproof forget --subject /data")]
    Forget(forget::Args),
    /// Check Prometheus rule files, or run their tests
    #[command(subcommand)]
    #[command(after_help = "Examples:
  stackproof rules check my-rules.yml
  stackproof rules test my-rules-test.yml")]
    Rules(rules::Command),
    /// Check the configuration, or print its schema
    #[command(subcommand)]
    Config(config::Command),
    /// Export or import onsets, history and suppressions
    #[command(subcommand)]
    #[command(after_help = "Examples:
  stackproof state export backup.json
  stackproof state import backup.json")]
    State(state::Command),
    /// Write one redacted file to attach to a request for help
    Bundle(bundle::Args),
    /// Exit with 0 if `serve` is running and responds, regardless of its findings
    Alive,
    /// Print the completions for a shell
    #[command(after_help = "Examples:
  source <(stackproof completions bash)    # in ~/.bashrc
  stackproof completions fish | source     # in ~/.config/fish/config.fish")]
    Completions { shell: clap_complete::Shell },
}

/// Runs the program, with `checks` as the available checks.
pub fn main(checks: &'static [Check]) -> ExitCode {
    let mut arguments = std::env::args_os().skip(1);
    match arguments.next().as_ref().and_then(|argument| argument.to_str()) {
        Some(watchdog::WATCHDOG_ARGUMENT) => {
            watchdog::run_watchdog();
            return ExitCode::SUCCESS;
        }
        Some(host_root::EXEC_ARGUMENT) => {
            let error = host_root::exec_on_host(arguments);
            output::print_stderr(format_args!("cannot run a program in /host: {error}"));
            return ExitCode::FAILURE;
        }
        _ => {}
    }
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            error.print().ok();
            return ExitCode::from(if error.use_stderr() { USAGE_EXIT_CODE } else { 0 });
        }
    };
    let default_level = if matches!(cli.command, Command::Serve(_) | Command::Agent(_)) {
        Level::INFO
    } else {
        Level::WARN
    };
    start_logging(cli.log_level.unwrap_or(default_level));
    // To a monitoring system, 1 from `doctor` would mean a warning about the stack.
    let failure_exit_code =
        if matches!(cli.command, Command::Doctor(_) | Command::Reliability(_)) { 3 } else { 1 };

    run(cli, checks).unwrap_or_else(|error| {
        output::print_stderr(format_args!(
            "stackproof: {}",
            escape_control_chars(&format!("{error:#}"))
        ));
        let is_usage_error = error.is::<config_types::Error>()
            || matches!(error.downcast_ref(), Some(RequestError::Invalid(_)));
        ExitCode::from(if is_usage_error { USAGE_EXIT_CODE } else { failure_exit_code })
    })
}

fn run(cli: Cli, checks: &'static [Check]) -> anyhow::Result<ExitCode> {
    let context = CliContext::new(cli.options, checks)?;
    // Each thread has its own heap, which is released when the thread exits.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_keep_alive(Duration::from_millis(500))
        .build()?;
    let result = runtime.block_on(async {
        match cli.command {
            Command::Doctor(args) => return doctor::run(args, &context).await,
            Command::Repair(args) => return repair::run(args, &context).await,
            Command::Serve(args) => serve::run(args, &context).await,
            Command::Reliability(args) => return reliability::run(args, &context).await,
            Command::Agent(args) => agent::run(args, &context).await,
            Command::Token(args) => token::run(&args),
            Command::Init => init::run(&context).await,
            Command::Import(args) => return import::run(&args),
            Command::Bundle(args) => bundle::run(args, &context).await,
            Command::Alive => context.ping_server().await,
            Command::Completions { shell } => print_completions(shell),
            Command::Checks(args) => checks::run(&args, &context),
            Command::Alerts(args) => alerts::run(&args, &context).await,
            Command::History(args) => history::run(args, &context).await,
            Command::Uptime(args) => uptime::run(args, &context).await,
            Command::Ack(args) => ack::run(args, &context).await,
            Command::Maintenance(command) => maintenance::run(command, &context).await,
            Command::Tickets(args) => tickets::run(&args, &context).await,
            Command::Channels(command) => channels::run(command, &context).await,
            Command::Suppress(command) => suppress::run(command, &context).await,
            Command::Forget(args) => forget::run(args, &context).await,
            Command::Rules(command) => return rules::run(&command),
            Command::Config(command) => config::run(&command, &context),
            Command::State(command) => state::run(command, &context).await,
        }
        .map(|()| ExitCode::SUCCESS)
    });
    // Joining a thread that is blocked on a hung mount would never return.
    runtime.shutdown_background();
    result
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), env!("CARGO_PKG_NAME"), &mut script);
    Ok(output::print(String::from_utf8_lossy(&script))?)
}

fn start_logging(level: Level) {
    use tracing_subscriber::{filter::Targets, prelude::*};

    // Libraries log URLs and headers, which may hold secrets.
    let crate_filter = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    let format_layer = tracing_subscriber::fmt::layer()
        .with_writer(|| LogBuffer)
        .with_target(false)
        .log_internal_errors(false);
    tracing_subscriber::registry().with(format_layer.with_filter(crate_filter)).init();
    // A panic message may also contain secrets. A check's panic message is shown, redacted, in its
    // finding.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!(location = panic.location().map(tracing::field::display), "panicked");
    }));
}

/// Whether standard error is a terminal, for progress bars.
fn is_interactive() -> bool {
    std::io::stderr().is_terminal()
}
