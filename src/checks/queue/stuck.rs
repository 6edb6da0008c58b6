//! `queue.stuck`: reports downloads that are stalled or have failed.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;

use super::progress::ProgressState;
use crate::{
    checks::{
        Check, Job, PlanContext, RunContext,
        common::keys::build_api_health_key,
        target::api::{ApiCheckResult, ApiTarget},
    },
    client::services::{ApiClient, Download, DownloadState, ServiceAdapter},
    model::{
        CheckOutput, CheckResult, Diagnosis, FindingKey, MetricDescriptor, MetricSample,
        RepairAction, StalledDownload, StateReason, SubjectResult,
    },
    util::{format_count, format_duration, join_truncated},
};

pub const CHECK: Check = Check::new("queue.stuck", "Each active download has made progress", plan)
    .with_interval(Duration::from_mins(5))
    .with_listing_timeout()
    .with_discovery()
    .with_state::<ProgressState>();

/// A torrent with few seeds often stalls for an hour or two.
const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_hours(3);

static QUEUE_ITEMS: MetricDescriptor =
    MetricDescriptor::gauge("stackproof_queue_items", "Downloads, by stage. A season pack is one.");
static REMAINING_BYTES: MetricDescriptor =
    MetricDescriptor::gauge("stackproof_queue_left_bytes", "Bytes remaining to be downloaded.");

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    let has_queue = |adapter: &dyn ServiceAdapter| {
        adapter.as_download_client().is_some() || adapter.as_library_manager().is_some()
    };
    ApiTarget::plan_listings(plan_context, CHECK.id, "Queue of", has_queue, run)
}

async fn run(target: Arc<ApiTarget>, context: RunContext) -> ApiCheckResult<CheckOutput> {
    let api = target.connect(&context).await?;
    let downloads = target.get_downloads(&api).await?;
    let previous_progress = context.load_state::<ProgressState>().unwrap_or_default();
    let progress = previous_progress.observe(&downloads, context.now);
    let stalled = find_stalled_downloads(&target, &downloads, &progress, context.now);
    let failed: Vec<_> =
        downloads.iter().filter(|download| download.state == DownloadState::Failed).collect();
    let mut items = Vec::new();
    if let Some(max_stall_duration) = stalled
        .iter()
        .filter_map(|download| progress.get_stall_duration(download, context.now))
        .max()
    {
        let result = evaluate_stalled_downloads(&target, &stalled, max_stall_duration)
            .with_possible_causes(list_possible_causes(&target, &api, &stalled).await)
            .with_repair(select_removal(&target, &stalled));
        items.push(SubjectResult::new(
            "stalled",
            format!("Stalled downloads in {}", target.name),
            result,
        ));
    }
    if !failed.is_empty() {
        let result = evaluate_failed_downloads(&target, &failed)
            .with_possible_causes(list_possible_causes(&target, &api, &failed).await);
        items.push(SubjectResult::new(
            "faulted",
            format!("Failed downloads in {}", target.name),
            result,
        ));
    }
    if let Some(unverified_result) =
        super::check_client_connections(&target, &api, &context).await?
    {
        return Ok(CheckOutput::from_partial_listing(
            items,
            unverified_result.with_state(&previous_progress.merge(progress)),
        ));
    }
    let is_first_run = context.load_state::<ProgressState>().is_none();
    let summary = evaluate_queue(&downloads, stalled.len() + failed.len(), is_first_run);
    Ok(CheckOutput::from_complete_listing(
        items,
        summary.with_metrics(collect_metrics(&downloads)).with_state(&progress),
    ))
}

/// Returns the downloads that have made no progress for the `stuck_after` of `target`.
fn find_stalled_downloads<'a>(
    target: &ApiTarget,
    downloads: &'a [Download],
    progress: &ProgressState,
    now: Timestamp,
) -> Vec<&'a Download> {
    let stall_timeout =
        target.config.stuck_after.map_or(DEFAULT_STALL_TIMEOUT, |duration| duration.0);
    downloads
        .iter()
        .filter(|download| progress.get_stall_duration(download, now) >= Some(stall_timeout))
        .collect()
}

/// Only a manager can blocklist a release, so that it is not downloaded again.
fn select_removal(target: &ApiTarget, stalled: &[&Download]) -> Option<RepairAction> {
    let to_entry = |download: &&Download| StalledDownload {
        id: download.id.clone(),
        name: super::format_download_name(download),
    };
    target.adapter.as_library_manager().map(|_| RepairAction::RemoveDownloads {
        downloads: stalled.iter().map(to_entry).collect(),
    })
}

/// Returns the possible causes of the `stuck` downloads. A manager lists the same downloads as its
/// clients, so their findings are included.
async fn list_possible_causes(
    target: &ApiTarget,
    api: &ApiClient,
    stuck: &[&Download],
) -> Vec<FindingKey> {
    let connections = target.get_connections(api).await.unwrap_or_default();
    let used_connections = connections
        .iter()
        .filter(|connection| stuck.iter().any(|download| download.client_name == connection.name));
    let clients = used_connections.filter_map(|connection| target.find_peer(connection));
    let client_keys = clients.flat_map(|client| {
        [client.build_key(CHECK.id).get_wildcard_key(), client.get_tunnel_key()]
    });
    let health_key = target
        .adapter
        .as_download_client()
        .map(|_| build_api_health_key(target).get_wildcard_key());
    client_keys.chain([target.get_tunnel_key()]).chain(health_key).collect()
}

fn format_status_messages(downloads: &[&Download]) -> String {
    let messages: BTreeSet<_> = downloads
        .iter()
        .map(|download| &*download.status_message)
        .filter(|message| !message.is_empty())
        .collect();
    if messages.is_empty() { String::new() } else { format!(". {}", join_truncated(messages)) }
}

fn evaluate_stalled_downloads(
    target: &ApiTarget,
    stalled: &[&Download],
    max_stall_duration: Duration,
) -> CheckResult {
    let count = format_count(stalled.len(), "download");
    let max_stall_duration = format_duration(max_stall_duration);
    let diagnosis = Diagnosis {
        observed: format!(
            "{count} made no progress for up to {max_stall_duration}: {}{}",
            super::format_download_names(stalled),
            format_status_messages(stalled)
        ),
        meaning: "These downloads are not completing, and may block the rest of the queue".into(),
        remedy: format!(
            "If no download progresses, check the client's connection, and that its disk is mounted, writable and not full. Otherwise remove the downloads in {} and look for other releases",
            target.name
        ),
    };
    super::add_download_details(CheckResult::warn(diagnosis), stalled)
}

fn evaluate_failed_downloads(target: &ApiTarget, failed: &[&Download]) -> CheckResult {
    let diagnosis = Diagnosis {
        observed: format!(
            "{} stopped with an error: {}{}",
            format_count(failed.len(), "download"),
            super::format_download_names(failed),
            format_status_messages(failed)
        ),
        meaning: "These downloads will not resume automatically".into(),
        remedy: format!(
            "Make sure that the disk is mounted and has free space, then resume or remove the downloads in {}",
            target.name
        ),
    };
    super::add_download_details(CheckResult::warn(diagnosis), failed)
}

/// Returns the summary result. The `stuck_count` stuck downloads have findings of their own.
fn evaluate_queue(downloads: &[Download], stuck_count: usize, is_first_run: bool) -> CheckResult {
    let lacks_idle_time = |download: &&Download| {
        download.state == DownloadState::Downloading
            && download.idle_duration.or(download.unstarted_duration).is_none()
    };
    let total_count = downloads.len();
    let unknown_progress_count =
        if is_first_run { downloads.iter().filter(lacks_idle_time).count() } else { 0 };
    match (total_count, unknown_progress_count) {
        (0, _) => CheckResult::pass("The queue is empty"),
        _ if total_count == stuck_count => {
            CheckResult::pass("The queue contains only downloads that are reported as stuck")
        }
        (_, 0) => CheckResult::pass(format!(
            "{} of {} downloading, waiting or done",
            total_count - stuck_count,
            format_count(total_count, "download")
        )),
        _ => CheckResult::skipped(
            StateReason::NoHistory,
            Diagnosis {
                observed: format!(
                    "This is the first observation of {}",
                    format_count(unknown_progress_count, "download")
                ),
                meaning: "Measuring progress requires two observations".into(),
                remedy: "Leave `serve` running, or run `doctor` again later".into(),
            },
        ),
    }
}

fn collect_metrics(downloads: &[Download]) -> impl Iterator<Item = MetricSample> {
    let stages = [
        (DownloadState::Paused, "paused"),
        (DownloadState::Waiting, "waiting"),
        (DownloadState::Downloading, "downloading"),
        (DownloadState::Failed, "faulted"),
        (DownloadState::Finished, "finished"),
        (DownloadState::ImportBlocked, "blocked"),
    ];
    let build_count_sample = |(stage, label_value)| {
        QUEUE_ITEMS.build_sample(
            "stage",
            label_value,
            downloads.iter().filter(|download| download.state == stage).count() as f64,
        )
    };
    let remaining_bytes =
        downloads.iter().fold(0.0, |sum, download| sum + download.remaining_bytes as f64);
    stages.into_iter().map(build_count_sample).chain([MetricSample {
        metric: &REMAINING_BYTES,
        labels: Vec::new(),
        value: remaining_bytes,
    }])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::test_support::{NOW, assert_result, build_api_target};
    use DownloadState::{Downloading, Failed, Finished, Paused, Waiting};

    fn build_download(state: DownloadState, idle_minutes: Option<u64>) -> Download {
        Download {
            name: "A Show".into(),
            state,
            idle_duration: idle_minutes.map(Duration::from_mins),
            ..Download::default()
        }
    }

    #[test]
    fn find_stalled_downloads_selects_active_downloads_idle_for_three_hours() {
        let target = build_api_target("qbittorrent");
        for (state, idle_minutes, expected_count) in [
            (Downloading, 179, 0),
            (Downloading, 180, 1),
            (Paused, 999, 0),
            (Waiting, 999, 0),
            (Finished, 999, 0),
        ] {
            let downloads = [build_download(state, Some(idle_minutes))];
            let progress = ProgressState::default().observe(&downloads, NOW);
            let stalled = find_stalled_downloads(&target, &downloads, &progress, NOW);
            assert_eq!(stalled.len(), expected_count, "{state:?} for {idle_minutes} min");
        }
    }

    #[test]
    fn evaluate_downloads_stalled_or_failed_warns_with_status_message() {
        let target = build_api_target("qbittorrent");
        let download =
            Download { status_message: "Disk full".into(), ..build_download(Failed, None) };
        for (result, text) in [
            (
                evaluate_stalled_downloads(&target, &[&download], Duration::from_hours(4)),
                "no progress for up to 4 h: A Show. Disk full",
            ),
            (evaluate_failed_downloads(&target, &[&download]), "an error: A Show. Disk full"),
        ] {
            assert_result(&result, "warn", text);
        }
    }

    #[test]
    fn evaluate_queue_is_skipped_only_on_first_run_without_idle_time() {
        for (downloads, stuck_count, is_first_run, state, text) in [
            (vec![], 0, true, "pass", "is empty"),
            (
                vec![build_download(Downloading, None)],
                0,
                true,
                "skipped/no_history",
                "first observation",
            ),
            (vec![build_download(Downloading, None)], 0, false, "pass", "1 of 1 download"),
            (vec![build_download(Downloading, Some(1))], 0, true, "pass", "1 of 1 download"),
            (vec![build_download(Failed, None)], 1, true, "pass", "reported as stuck"),
            (
                vec![build_download(Failed, None), build_download(Paused, None)],
                1,
                true,
                "pass",
                "1 of 2",
            ),
        ] {
            assert_result(&evaluate_queue(&downloads, stuck_count, is_first_run), state, text);
        }
    }
}
