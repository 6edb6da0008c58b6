//! `stackproof channels`: tests notification channels.

use super::{
    context::{self, CliContext},
    output,
    progress::Spinner,
};
use crate::{
    daemon::{EngineResponse, Request},
    util::format_count,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Send a test message, and print whether it was accepted
    Test {
        /// The channel's name, or `tickets` for the issue tracker [default: all of them]
        name: Option<String>,
    },
}

pub async fn run(Command::Test { name }: Command, context: &CliContext) -> anyhow::Result<()> {
    let mut responses = context.send_request(Request::TestChannels(name)).await?;
    let spinner = Spinner::start("Sending the test message");
    let EngineResponse::ChannelTestResults(results) = responses.next().await? else {
        return Err(context::build_unexpected_response_error());
    };
    drop(spinner);
    for (name, result) in &results {
        match result {
            Ok(()) => output::print_line(format_args!("✓ {name}"))?,
            Err(error) => output::print_line(format_args!("✗ {name}: {error}"))?,
        }
    }
    let failure_count = results.iter().filter(|(_, result)| result.is_err()).count();
    anyhow::ensure!(failure_count == 0, "{} failed", format_count(failure_count, "channel"));
    Ok(())
}
