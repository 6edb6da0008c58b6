//! `services.seasons`: finds series that have episodes and no season.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    checks::{
        Check, Job, PlanContext, RunContext,
        target::api::{ApiCheckResult, ApiTarget, require_capability},
    },
    client::services::{ApiClient, ApiResult, Library, MediaServer, Series},
    model::{
        CheckOutput, CheckResult, Diagnosis, FindingKey, MetricDescriptor, RepairAction,
        StateReason, SubjectResult,
    },
    util::format_count,
};

pub const CHECK: Check =
    Check::new("services.seasons", "Each series that has episodes shows a season", plan)
        .with_interval(Duration::from_hours(6))
        .with_listing_timeout()
        .with_discovery()
        .with_state::<SeasonsState>();

static SEASONLESS: MetricDescriptor = MetricDescriptor::gauge(
    "stackproof_library_seasonless_series",
    "Series that have episodes, and show no season.",
);

/// If a server's season counts are unreliable, each series is queried in turn, over several runs if
/// necessary.
#[derive(Default, Serialize, Deserialize)]
struct SeasonsState {
    /// The id of the last series queried. The next run continues after it.
    cursor: Option<String>,
    /// Whether every series has been queried at least once.
    has_completed_cycle: bool,
    /// The ids of the series that had no season. They are queried on every run.
    seasonless_ids: BTreeSet<String>,
}

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    let jobs = ApiTarget::plan_listings(
        plan_context,
        CHECK.id,
        "Seasons in",
        |adapter| adapter.as_media_server().is_some(),
        run,
    );
    if jobs.is_empty() {
        vec![Job::from_result(FindingKey::new(CHECK.id), "Seasons", build_no_server_result())]
    } else {
        jobs
    }
}

async fn run(target: Arc<ApiTarget>, context: RunContext) -> ApiCheckResult<CheckOutput> {
    let server = require_capability(target.adapter.as_media_server())?;
    let api = target.connect(&context).await?;
    let mut library = server.get_library(&api).await?;
    let mut state = context.load_state::<SeasonsState>().unwrap_or_default();
    library.series.sort_by(|left, right| left.id.cmp(&right.id));
    let (seasonless, unchecked_count) =
        find_seasonless(server, &api, &library.series, &mut state, &context).await?;
    let episode_counts = if seasonless.iter().any(|series| series.episode_count.is_none()) {
        server.count_episodes(&api).await?
    } else {
        Default::default()
    };
    let get_episode_count = |series: &Series| {
        series.episode_count.or(episode_counts.get(&series.id).copied()).filter(|&count| count > 0)
    };
    let affected: Vec<_> = seasonless
        .into_iter()
        .filter_map(|series| Some((series, get_episode_count(series)?)))
        .collect();
    Ok(evaluate_library(&target, &library, &affected, unchecked_count, state))
}

/// `affected` holds each series that has episodes and no season, with its episode count.
fn evaluate_library(
    target: &ApiTarget,
    library: &Library,
    affected: &[(&Series, u64)],
    unchecked_count: usize,
    mut state: SeasonsState,
) -> CheckOutput {
    let build_item = |&(series, episode_count): &(&Series, u64)| {
        let result = build_seasonless_result(target, series, episode_count)
            .with_repair(RepairAction::RefreshSeries { series_id: series.id.clone() });
        let is_first_seen_during_scan =
            library.is_scanning && !state.seasonless_ids.contains(&series.id);
        let result = if is_first_seen_during_scan { mark_scan_in_progress(result) } else { result };
        SubjectResult::new(&series.id, format!("{} in {}", series.title, target.name), result)
    };
    let items: Vec<_> = affected.iter().map(build_item).collect();
    // A library is empty while its disk is unmounted, and incomplete during a scan.
    let has_missing_series =
        state.seasonless_ids.iter().any(|id| library.series.iter().all(|series| series.id != *id));
    if has_missing_series && (library.series.is_empty() || library.is_scanning) {
        let diagnosis = Diagnosis {
            observed: "A series that had no seasons is not listed, and the library is empty or being scanned".into(),
            meaning: "The series may still have no seasons".into(),
            remedy: "Check that the library's disk is mounted, and wait for the scan to finish".into(),
        };
        return CheckOutput::from_partial_listing(
            items,
            CheckResult::unverified(StateReason::Unavailable, diagnosis),
        );
    }
    state.seasonless_ids = items
        .iter()
        .filter(|item| item.result.state.is_warn_or_fail())
        .map(|item| item.subject.clone())
        .collect();
    let summary = build_summary(
        library.series.len(),
        affected.len(),
        unchecked_count,
        state.has_completed_cycle,
    );
    CheckOutput::from_complete_listing(
        items,
        summary.with_metric(&SEASONLESS, affected.len() as f64).with_state(&state),
    )
}

/// Returns the series that have no season when queried, and the number left for a later run.
async fn find_seasonless<'a>(
    server: &dyn MediaServer,
    api: &ApiClient,
    all_series: &'a [Series],
    state: &mut SeasonsState,
    context: &RunContext,
) -> ApiResult<(Vec<&'a Series>, usize)> {
    let is_candidate = |series: &&Series| {
        series.season_count == Some(0) || state.seasonless_ids.contains(&series.id)
    };
    let (candidates, rest): (Vec<_>, Vec<_>) =
        all_series.iter().filter(|series| series.episode_count != Some(0)).partition(is_candidate);
    let mut uncounted: Vec<_> =
        rest.into_iter().filter(|series| series.season_count.is_none()).collect();
    let checked_count =
        uncounted.partition_point(|series| Some(&series.id) <= state.cursor.as_ref());
    let last_id = uncounted.last().map(|series| &series.id);
    uncounted.rotate_left(checked_count);
    state.has_completed_cycle |= checked_count == uncounted.len();

    let mut seasonless = Vec::new();
    let mut unchecked_count = uncounted.len();
    let deadline = context.get_soft_deadline();
    for series in candidates {
        seasonless.extend((!server.has_seasons(api, &series.id).await?).then_some(series));
    }
    for series in uncounted {
        seasonless.extend((!server.has_seasons(api, &series.id).await?).then_some(series));
        state.has_completed_cycle |= Some(&series.id) == last_id;
        state.cursor = Some(series.id.clone());
        unchecked_count -= 1;
        if Instant::now() >= deadline {
            break;
        }
    }
    Ok((seasonless, unchecked_count))
}

fn build_seasonless_result(target: &ApiTarget, series: &Series, episode_count: u64) -> CheckResult {
    CheckResult::warn(Diagnosis {
        observed: format!("{} has {} and no season", series.title, format_count(episode_count as usize, "episode")),
        meaning: "The series shows no playable episodes".into(),
        remedy: format!(
            "Refresh its metadata in {}. If that does not fix it, move its directory out of the library, scan, move it back and scan again",
            target.name
        ),
    })
    .with_detail("series", &*series.title)
    .with_detail("episodes", episode_count)
}

fn mark_scan_in_progress(mut result: CheckResult) -> CheckResult {
    result.observed += ", but a scan is in progress";
    result.into_unverified(StateReason::NoHistory)
}

fn build_summary(
    series_count: usize,
    seasonless_count: usize,
    unchecked_count: usize,
    has_completed_cycle: bool,
) -> CheckResult {
    let summary = format!(
        "{} of {series_count} series show their seasons, or are empty",
        series_count - seasonless_count - unchecked_count
    );
    match unchecked_count {
        0 => CheckResult::pass(summary),
        _ if has_completed_cycle => CheckResult::pass(format!(
            "{summary}. The other {unchecked_count} were checked on earlier runs"
        )),
        _ => CheckResult::unverified(
            StateReason::NoHistory,
            Diagnosis {
                observed: format!(
                    "{summary}. There was no time to check the other {unchecked_count}"
                ),
                meaning:
                    "This server's season counts are unreliable, so each series must be queried"
                        .into(),
                remedy:
                    "Leave `serve` running, or run the check again: it resumes where it stopped"
                        .into(),
            },
        ),
    }
}

fn build_no_server_result() -> CheckResult {
    CheckResult::skipped(
        StateReason::NotConfigured,
        Diagnosis {
            observed: "No media server was found or declared".into(),
            meaning: "There are no series to check".into(),
            remedy: "If you have one, give its `kind`, `url` and `api_key` under `services`".into(),
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::test_support::{assert_result, build_api_target};

    fn build_series(id: &str) -> Series {
        Series { id: id.into(), title: id.into(), season_count: Some(0), episode_count: None }
    }

    fn build_state(seasonless_id: &str) -> SeasonsState {
        SeasonsState { seasonless_ids: [seasonless_id.into()].into(), ..Default::default() }
    }

    #[test]
    fn evaluate_library_seasonless_series_warns_unless_first_seen_during_scan() {
        let cases = [
            ("other", false, "warn", "3 episodes and no season"),
            ("other", true, "unverified/no_history", "scan is in progress"),
            ("show", true, "warn", "show has 3 episodes"),
        ];
        for (stored_id, is_scanning, expected_state, expected_text) in cases {
            let library =
                Library { series: ["show", "other"].map(build_series).into(), is_scanning };
            let affected = [(&library.series[0], 3)];
            let output = evaluate_library(
                &build_api_target("jellyfin"),
                &library,
                &affected,
                0,
                build_state(stored_id),
            );
            let CheckOutput::Listing { items, .. } = output else { panic!("got {output:?}") };
            assert_result(&items[0].result, expected_state, expected_text);
        }
    }

    #[test]
    fn evaluate_library_missing_series_is_resolved_only_by_complete_library() {
        let cases =
            [("deleted", 1, false, true), ("scan", 1, true, false), ("empty", 0, false, false)];
        for (case, series_count, is_scanning, expected) in cases {
            let series = (0..series_count).map(|_| build_series("other")).collect();
            let library = Library { series, is_scanning };
            let output = evaluate_library(
                &build_api_target("jellyfin"),
                &library,
                &[],
                0,
                build_state("show"),
            );
            let CheckOutput::Listing { is_complete, .. } = output else { panic!("got {output:?}") };
            assert_eq!(is_complete, expected, "{case}");
        }
    }

    #[test]
    fn build_summary_is_unverified_until_every_series_was_queried() {
        let cases = [
            (0, false, "pass", "9 of 10"),
            (4, true, "pass", "4 were checked on earlier runs"),
            (4, false, "unverified/no_history", "5 of 10"),
        ];
        for (unchecked_count, has_completed_cycle, expected_state, expected_text) in cases {
            let result = build_summary(10, 1, unchecked_count, has_completed_cycle);
            assert_result(&result, expected_state, expected_text);
        }
    }
}
