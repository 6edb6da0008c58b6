//! `stackproof import`: converts another monitor's configuration.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Context;

use super::{output, progress::Spinner};
use crate::{
    daemon::RequestError,
    import,
    util::{escape_control_chars, format_count},
};

#[derive(clap::Args)]
pub struct Args {
    /// The program to import from
    source: Source,
    /// Its configuration file, its database, or the directory that has them
    path: PathBuf,
    /// For blackbox: the Prometheus configuration that names the targets [default: a prometheus.yml near PATH]
    #[arg(long, value_name = "FILE")]
    prometheus: Option<PathBuf>,
    /// Create this file, with mode 600, instead of printing the configuration
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Source {
    Gatus,
    #[value(alias = "blackbox_exporter")]
    Blackbox,
    UptimeKuma,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let spinner = Spinner::start("Converting the configuration");
    let conversion = match (args.source, &args.prometheus) {
        (Source::Blackbox, file) => import::blackbox::convert(&args.path, file.as_deref())?,
        (_, Some(_)) => {
            return Err(
                RequestError::Invalid("--prometheus is valid only with blackbox".into()).into()
            );
        }
        (Source::Gatus, None) => import::gatus::convert(&args.path)?,
        (Source::UptimeKuma, None) => import::uptime_kuma::convert(&args.path)?,
    };
    let document = conversion.render_document();
    drop(spinner);
    match &args.output {
        Some(file) => output::create_private_file(file, &document)
            .with_context(|| RequestError::Invalid(format!("cannot create {}", file.display())))?,
        None => output::print(document)?,
    }
    for line in conversion.list_report_lines() {
        output::print_stderr(escape_control_chars(&line));
    }
    let counts = conversion.count_entries().map(|(count, noun)| format_count(count, noun));
    output::print_stderr(format_args!("Wrote {}.", counts.join(", ")));
    Ok(if conversion.is_complete() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
