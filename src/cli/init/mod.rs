//! `stackproof init`: discovers the stack and writes an initial configuration.

mod template;

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, bail};

use self::template::{DiscoveredService, InitialConfig};
use super::{channels, context::CliContext, doctor, output, prompt};
use crate::{
    checks::ids,
    config_types::HttpUrl,
    model::{CheckState, FindingFilter},
    report::{Report, ReportEntry},
    system::{host_root, mounts},
    util::format_count,
};

/// `doctor` lists the rest.
const MAX_LISTED_PROBLEM_COUNT: usize = 5;

pub async fn run(context: &CliContext) -> anyhow::Result<()> {
    if let Some(file) =
        context.config_source.find_file().filter(|path| path.symlink_metadata().is_ok())
    {
        bail!(
            "{} already exists and was not changed; edit it, or remove it to start again",
            file.display()
        );
    }
    let file = context
        .config_source
        .choose_new_file_path()
        .context("there is no home directory to write to; pass --config")?;
    let report =
        doctor::run_checks(&context.without_config(), FindingFilter::default(), false).await?;
    let mut config = InitialConfig {
        services: collect_services(&report),
        disks: list_declarable_disks(&report),
        channel_url: None,
    };
    print_summary(&report, &config)?;
    write_config(file, &config)?;
    output::print_line(format_args!("Wrote {}.", file.display()))?;

    if !(prompt::is_available() && set_up_channel(context, file, &mut config).await?) {
        output::print_line(
            "Add a channel for alerts to that file, and test it with `stackproof channels test`.",
        )?;
    }
    output::print_line(if report.source.serving {
        "The running `stackproof serve` reloads the file on each save."
    } else {
        "Run `stackproof serve` to monitor continuously."
    })
}

fn write_config(file: &Path, config: &InitialConfig) -> anyhow::Result<()> {
    output::create_private_file(file, &config.to_string())
        .with_context(|| format!("cannot write {}", file.display()))
}

fn print_summary(report: &Report, config: &InitialConfig) -> anyhow::Result<()> {
    let names = Vec::from_iter(config.services.values().map(|service| service.name)).join(", ");
    output::print_line(format_args!(
        "Found {}.",
        if names.is_empty() { "no service" } else { &names }
    ))?;
    let disks = Vec::from_iter(list_disks(report)).join(", ");
    if !disks.is_empty() {
        output::print_line(format_args!("Disks: {disks}"))?;
    }
    let is_root_problem = |entry: &&ReportEntry| {
        entry.state < CheckState::Skipped && entry.caused_by.is_none() && !entry.suppressed
    };
    let problems = Vec::from_iter(report.findings.iter().filter(is_root_problem));
    output::print_line(format_args!(
        "Ran {} and found {}. `stackproof doctor` shows each result and its remedy.",
        format_count(report.findings.len(), "check"),
        format_count(problems.len(), "problem"),
    ))?;
    for ReportEntry { state, title, observed, .. } in problems.iter().take(MAX_LISTED_PROBLEM_COUNT)
    {
        output::print_line(format_args!("  {} {title}: {observed}", state.symbol()))?;
    }
    for DiscoveredService { name, missing_keys } in config.services.values() {
        if !missing_keys.is_empty() {
            let keys = missing_keys.join("` and `");
            output::print_line(format_args!(
                "{name} needs its `{keys}` before its API can be queried."
            ))?;
        }
    }
    Ok(())
}

/// Asks for a channel's URL until a test message is accepted, and returns `true`, or until the
/// operator declines. `file` keeps only a channel that works.
async fn set_up_channel(
    context: &CliContext,
    file: &Path,
    config: &mut InitialConfig<'_>,
) -> anyhow::Result<bool> {
    const QUESTION: &str = "\nWhere should alerts go? Enter the URL of an ntfy topic, or of a Discord or Slack webhook. Leave it empty to skip.";
    let rewrite_config = |config: &InitialConfig| {
        fs::write(file, config.to_string())
            .with_context(|| format!("cannot write {}", file.display()))
    };
    loop {
        let answer = prompt::read_answer(QUESTION)?;
        if answer.is_empty() {
            return Ok(false);
        } else if let Err(error) = answer.parse::<HttpUrl>() {
            output::print_stderr(format_args!("Invalid URL: {error}"));
            continue;
        }
        config.channel_url = Some(answer);
        rewrite_config(config)?;
        match channels::run(channels::Command::Test { name: None }, context).await {
            Ok(()) => return output::print_line("The test message was sent.").map(|()| true),
            Err(error) => {
                output::print_stderr(format_args!("The channel was not saved: {error:#}"))
            }
        }
        config.channel_url = None;
        rewrite_config(config)?;
    }
}

fn collect_services(report: &Report) -> BTreeMap<&str, DiscoveredService<'_>> {
    let mut services = BTreeMap::new();
    for entry @ ReportEntry { service, .. } in &report.findings {
        let Some(service) = service else { continue };
        let discovered = services
            .entry(&*service.id)
            .or_insert(DiscoveredService { name: &service.name, missing_keys: &[] });
        if entry.state == CheckState::Skipped
            && let Some(kind) = entry.details.get("lacks")
        {
            discovered.missing_keys =
                if kind == "login" { &["username", "password"] } else { &["api_key"] };
        }
    }
    services
}

/// Returns the mount point of each filesystem that `report` measured.
fn list_disks(report: &Report) -> impl Iterator<Item = &str> {
    let is_measured = |entry: &&ReportEntry| {
        *entry.check == *ids::STORAGE_FREE_SPACE && entry.state.to_alert_level().is_some()
    };
    report.findings.iter().filter(is_measured).filter_map(|entry| entry.subject.as_deref())
}

/// Returns the disks that are not removable. In a container it returns none, because a declared
/// path is one of the container.
fn list_declarable_disks(report: &Report) -> Vec<&str> {
    if host_root::is_mounted() {
        return Vec::new();
    }
    let table = mounts::read_mount_table().unwrap_or_default();
    let is_fixed = |disk: &&str| {
        !mounts::find_mount_by_prefix(&table, Path::new(disk)).is_some_and(mounts::is_removable)
    };
    list_disks(report).filter(is_fixed).collect()
}
