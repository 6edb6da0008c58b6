//! Scheduler tests. They run on a paused clock, so simulated hours take no real time.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::time::sleep;

use super::*;
use crate::{
    checks::{Check, Job, PlanContext, test_support::build_resources},
    config::LoadedConfig,
    model::{CheckOutput, CheckResult, CheckState, Diagnosis, StateReason},
};

struct EmptyStateReader;

impl CheckStateReader for EmptyStateReader {
    fn load_state(&self, _: &FindingKey) -> Option<Arc<Value>> {
        None
    }

    fn load_states(&self, _: &str) -> Vec<(FindingKey, Arc<Value>)> {
        Vec::new()
    }
}

fn build_scheduler(check: Check, config: &str, is_periodic: bool) -> Scheduler {
    let loaded_config = LoadedConfig::parse("/c.yml".as_ref(), config, &["test"]).unwrap();
    let mut scheduler = Scheduler::new(build_resources(), is_periodic);
    scheduler.set_plan(Plan::new(&[check], &PlanContext::from_config(loaded_config)), |_| false);
    scheduler
}

fn build_key() -> FindingKey {
    FindingKey::new("test.it")
}

fn build_request() -> RunRequest {
    RunRequest {
        requested_at: Instant::now(),
        allow_disruptive: false,
        force: false,
        names_checks: false,
    }
}

async fn wait_for_result(scheduler: &mut Scheduler) -> CheckResult {
    match scheduler.next_completed(&EmptyStateReader).await.output {
        CheckOutput::Single(result) => result,
        listing => panic!("{listing:?}"),
    }
}

fn build_sleeping_job(job_key: FindingKey, seconds: u64) -> Job {
    Job::new(job_key, "It", seconds, |seconds, _| async move {
        sleep(Duration::from_secs(*seconds)).await;
        CheckResult::pass("Woke")
    })
}

const HANGING_CHECK: Check =
    Check::new("test.it", "", |_| vec![build_sleeping_job(build_key(), 1 << 20)]);

#[tokio::test(start_paused = true)]
async fn timeout_depends_on_class_request_and_config() {
    for (check, config, is_on_demand, seconds) in [
        (HANGING_CHECK, "", false, 10),
        (HANGING_CHECK, "", true, 10),
        (HANGING_CHECK.with_disk_timeout(), "", false, 120),
        (HANGING_CHECK.with_disk_timeout(), "", true, 29),
        (HANGING_CHECK, "checks: {test: {timeout: 5m}}", true, 300),
    ] {
        let mut scheduler = build_scheduler(check, config, !is_on_demand);
        let started_at = Instant::now();
        if is_on_demand {
            scheduler.request_run(&build_key(), build_request(), &EmptyStateReader);
        }
        assert_eq!(wait_for_result(&mut scheduler).await.reason, Some(StateReason::Timeout));
        assert_eq!(started_at.elapsed().as_secs(), seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn request_with_many_hung_jobs_ends_within_budget() {
    let check = Check::new("test.it", "", |_| {
        (0..5000)
            .map(|index| build_sleeping_job(build_key().with_subject(index), 1 << 20))
            .collect()
    });
    let mut scheduler = build_scheduler(check, "", false);
    let request = build_request();
    (0..5000).for_each(|index| {
        scheduler.request_run(&build_key().with_subject(index), request, &EmptyStateReader)
    });
    for _ in 0..5000 {
        assert_eq!(wait_for_result(&mut scheduler).await.state, CheckState::Unverified);
    }
    assert_eq!(request.requested_at.elapsed().as_secs(), 29);
}

#[tokio::test(start_paused = true)]
async fn run_longer_than_interval_delays_next_by_full_interval() {
    let check = Check::new("test.it", "", |_| vec![build_sleeping_job(build_key(), 40)])
        .with_disk_timeout();
    let mut scheduler = build_scheduler(check, "interval: 15s", true);
    let started_at = Instant::now();
    for expected in [40, 95, 150] {
        wait_for_result(&mut scheduler).await;
        assert_eq!(started_at.elapsed().as_secs(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn schedule_within_runs_job_early_once() {
    let check = Check::new("test.it", "", |_| vec![build_sleeping_job(build_key(), 0)])
        .with_interval(Duration::from_hours(6));
    let mut scheduler = build_scheduler(check, "", true);
    let started_at = Instant::now();
    wait_for_result(&mut scheduler).await;
    scheduler.schedule_within(&build_key(), Duration::from_secs(20));
    for expected in [20, 20 + 6 * 3600] {
        wait_for_result(&mut scheduler).await;
        assert_eq!(started_at.elapsed().as_secs(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn concurrent_requests_share_one_run() {
    let check = Check::new("test.it", "", |_| vec![build_sleeping_job(build_key(), 4)]);
    let mut scheduler = build_scheduler(check, "", false);
    let started_at = Instant::now();
    scheduler.request_run(&build_key(), build_request(), &EmptyStateReader);
    sleep(Duration::from_secs(3)).await;
    scheduler.request_run(&build_key(), build_request(), &EmptyStateReader);
    wait_for_result(&mut scheduler).await;
    assert_eq!(started_at.elapsed().as_secs(), 4);
    assert!(!scheduler.is_running(&build_key()));
}

#[tokio::test(start_paused = true)]
async fn network_failure_is_retried_once_and_classified() {
    fn build_failing_jobs(failure_count: usize) -> Vec<Job> {
        vec![Job::new(
            build_key(),
            "It",
            (failure_count, AtomicUsize::new(0)),
            |input, _| async move {
                let attempt_count = input.1.fetch_add(1, SeqCst) + 1;
                let diagnosis = Diagnosis {
                    observed: format!("Try {attempt_count}"),
                    meaning: "m".into(),
                    remedy: "r".into(),
                };
                if attempt_count > input.0 {
                    CheckResult::pass(diagnosis.observed)
                } else {
                    CheckResult::fail(diagnosis).retryable()
                }
            },
        )]
    }
    let transient_result = wait_for_result(&mut build_scheduler(
        Check::new("test.it", "", |_| build_failing_jobs(1)),
        "",
        true,
    ))
    .await;
    assert_eq!(
        (transient_result.state, &transient_result.details["network_failure"]),
        (CheckState::Pass, &"transient".into())
    );
    let persistent_result = wait_for_result(&mut build_scheduler(
        Check::new("test.it", "", |_| build_failing_jobs(9)),
        "",
        true,
    ))
    .await;
    assert_eq!(
        (persistent_result.state, &*persistent_result.observed),
        (CheckState::Fail, "Try 2 (persistent: tried twice)")
    );
}
