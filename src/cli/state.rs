//! `stackproof state`: exports and imports the persistent state.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::Context;
use serde::Deserialize;

use super::{
    context::{self, CliContext},
    output,
};
use crate::{
    daemon::{EngineResponse, RequestError, StateRequest, control_socket::MAX_MESSAGE_BYTES},
    findings::StateExport,
    store::{self, migration},
    util::{format_bytes, format_count},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Export all stored state as JSON
    Export {
        /// The output file [default: standard output]
        file: Option<PathBuf>,
    },
    /// Import an export; records that it does not contain are kept
    Import {
        /// The export [default: standard input]
        file: Option<PathBuf>,
    },
}

pub async fn run(command: Command, context: &CliContext) -> anyhow::Result<()> {
    let filter_stdio = |file: Option<PathBuf>| file.filter(|file| file != Path::new("-"));
    match command {
        Command::Export { file } => {
            let EngineResponse::StateExport(export) =
                context.send_state_request(StateRequest::Export).await?
            else {
                return Err(context::build_unexpected_response_error());
            };
            match filter_stdio(file) {
                Some(file) => write_export(&export, &file)
                    .with_context(|| format!("cannot write {}", file.display())),
                None => output::print_json(&export),
            }
        }
        Command::Import { file } => {
            let file = filter_stdio(file);
            let name =
                file.as_ref().map_or("standard input".into(), |file| file.display().to_string());
            let export = read_export(file.as_deref())
                .map_err(|error| RequestError::Invalid(format!("{name}: {error:#}")))?;
            let findings = format_count(export.findings.len(), "finding");
            let suppressions = format_count(export.suppressions.len(), "suppression");
            context.send_state_request(StateRequest::Import(export)).await?;
            output::print_line(format_args!("Imported {findings} and {suppressions}."))
        }
    }
}

/// Replaces `file` atomically, so that a full disk does not destroy the previous export.
fn write_export(export: &StateExport, file: &Path) -> anyhow::Result<()> {
    let json = serde_json::to_string_pretty(export)?;
    if file.metadata().is_ok_and(|existing| !existing.is_file()) {
        return Ok(writeln!(File::options().write(true).open(file)?, "{json}")?);
    }
    let mut existing_start = Vec::new();
    File::open(file).and_then(|existing| existing.take(32).read_to_end(&mut existing_start)).ok();
    existing_start.retain(u8::is_ascii_graphic);
    anyhow::ensure!(
        existing_start.is_empty() || existing_start.starts_with(br#"{"format""#),
        "it exists and is not a state export"
    );
    let file = file.canonicalize().or_else(|_| std::path::absolute(file))?;
    let mut temp_file = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(&file))?;
    writeln!(temp_file, "{json}")?;
    temp_file.as_file().sync_all()?;
    temp_file.persist(file)?;
    Ok(())
}

fn read_export(file: Option<&Path>) -> anyhow::Result<StateExport> {
    /// Parsed first, because a later format may have any structure.
    #[derive(Deserialize)]
    #[serde(expecting = "an export")]
    struct FormatHeader {
        format: u32,
    }

    let input: Box<dyn Read> = match file {
        Some(file) => Box::new(File::open(file)?),
        None => Box::new(io::stdin()),
    };
    let mut bytes = Vec::new();
    let length = input.take(MAX_MESSAGE_BYTES).read_to_end(&mut bytes)?;
    anyhow::ensure!(
        (length as u64) < MAX_MESSAGE_BYTES,
        "larger than {}",
        format_bytes(MAX_MESSAGE_BYTES)
    );
    let (json, _, has_invalid_utf8) = encoding_rs::UTF_8.decode(&bytes);
    anyhow::ensure!(!has_invalid_utf8, "not UTF-8 text; save it as UTF-8");
    let FormatHeader { format } = serde_json::from_str(&json).context("invalid state export")?;
    anyhow::ensure!(
        format <= store::FORMAT_VERSION,
        "format {format} is from a later stackproof; upgrade this one"
    );
    if format == migration::SOURCE_FORMAT {
        let export = migration::migrate_export(serde_json::from_str(&json)?)
            .context("the export is corrupt")?;
        return serde_json::from_value(export).context("invalid state export");
    }
    serde_json::from_str(&json).context("invalid state export")
}
