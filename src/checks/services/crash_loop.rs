//! `services.crash_loop`: detects containers that Docker restarts repeatedly.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::health;
use crate::{
    checks::{
        Check, Job, PlanContext, RunContext, common::dependencies::DependencyResolver, ids,
        target::service::ServiceTarget,
    },
    client::docker::{Container, ContainerExit, Status},
    model::{CheckResult, CheckState, Diagnosis, MetricDescriptor, RepairAction},
    util::{duration_between, format_count, format_duration},
};

pub const CHECK: Check = Check::new(
    ids::SERVICES_CRASH_LOOP,
    "No container has crashed three times in ten minutes",
    plan,
)
.with_discovery()
.with_state::<CrashLoopState>();

const WINDOW: Duration = Duration::from_mins(10);
const CRASH_COUNT_THRESHOLD: u64 = 3;

static RESTARTS: MetricDescriptor = MetricDescriptor::counter(
    "stackproof_container_restarts_total",
    "Restarts by Docker since the container was last started manually.",
);

/// Docker's restart count at each start observed within `WINDOW`.
#[derive(Default, Serialize, Deserialize)]
struct CrashLoopState {
    container_id: String,
    starts: Vec<(Timestamp, u64)>,
}

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    let resolver = DependencyResolver::new(plan_context);
    let build_job = |target: ServiceTarget| {
        let title = format!("Restarts of {}", target.name);
        let dependencies = resolver.resolve_compose_dependencies(&target);
        target.into_job(CHECK.id, title, run).with_dependencies(dependencies)
    };
    ServiceTarget::list_all(plan_context).map(build_job).collect()
}

async fn run(target: Arc<ServiceTarget>, context: RunContext) -> CheckResult {
    // A second inspection could observe a different run of the container, so this one is used.
    let inspected = target.inspect(&context).await.ok().filter(|container| {
        matches!(container.status, Status::Running | Status::Restarting) && !target.config.stopped
    });
    let container = match inspected {
        Some(container) => container,
        None => match target.require_running(&context).await {
            Ok(container) => container,
            Err(result) => return *result,
        },
    };
    let now = context.resources.clock.subtract_forward_jump(context.now, WINDOW);
    let state = update_state(context.load_state().unwrap_or_default(), &container, now);
    let exits = context.resources.docker.get_event_history(&container.id).get_exits();
    let mut result = evaluate_restarts(&target, &container, &state, &exits, now);
    if result.state == CheckState::Fail {
        result = health::attach_diagnostics(result, &target, &container, &context)
            .await
            .with_repair(RepairAction::RestartContainer);
    }
    health::require_uptime(result, &container, &context)
        .with_metric(&RESTARTS, container.restart_count as f64)
        .with_state(&state)
}

fn evaluate_restarts(
    target: &ServiceTarget,
    container: &Container,
    state: &CrashLoopState,
    exits: &[ContainerExit],
    now: Timestamp,
) -> CheckResult {
    let crash_count = count_crashes(container, state, exits, now);
    if crash_count < CRASH_COUNT_THRESHOLD || is_periodic_job(target, container, exits) {
        return CheckResult::pass(format!(
            "{} in the last {}",
            format_count(crash_count as usize, "restart"),
            format_duration(WINDOW)
        ));
    }
    CheckResult::fail(Diagnosis {
        observed: format!(
            "The container has exited and been restarted {crash_count} times in the last {}",
            format_duration(WINDOW)
        ),
        meaning: format!("{} appears to be running, but keeps crashing", target.name),
        remedy: format!(
            "Find the cause with `docker logs --tail 50 {}`",
            target.quote_container_name()
        ),
    })
}

/// Whether `container` is a job that its restart policy reruns each time it finishes.
///
/// Docker backs off from a container that exits within seconds, which leaves that one `Restarting`.
fn is_periodic_job(target: &ServiceTarget, container: &Container, exits: &[ContainerExit]) -> bool {
    let is_slow = |[earlier, later]: &[ContainerExit; 2]| {
        duration_between(earlier.exited_at, later.exited_at) >= health::MIN_UPTIME
    };
    container.status == Status::Running
        && target.container_record.as_ref().is_some_and(|record| !record.is_server)
        && exits.len() > 1
        && exits.iter().all(|exit| exit.code == 0 || exit.was_requested)
        && exits.array_windows().all(is_slow)
}

/// Records the container's latest restart, and drops starts that are outside `WINDOW` or precede a
/// reset of the restart count.
fn update_state(state: CrashLoopState, container: &Container, now: Timestamp) -> CrashLoopState {
    let restart_count = container.restart_count;
    let mut starts = if state.container_id == container.id { state.starts } else { Vec::new() };
    starts.retain(|&(at, earlier_count)| {
        duration_between(at, now) < WINDOW && earlier_count <= restart_count
    });
    // Ten samples per window are enough to detect a loop, and avoid a store write for each start.
    let is_new_sample = |&at: &Timestamp| {
        starts.last().is_none_or(|&(last_started_at, _)| {
            duration_between(last_started_at, at) >= WINDOW / 10
        })
    };
    starts.extend(
        container
            .started_at
            .filter(|&at| restart_count > 0 && duration_between(at, now) < WINDOW)
            .filter(is_new_sample)
            .map(|at| (at, restart_count)),
    );
    CrashLoopState { container_id: container.id.clone(), starts }
}

/// Returns the highest crash count within `WINDOW` that any source shows.
fn count_crashes(
    container: &Container,
    state: &CrashLoopState,
    exits: &[ContainerExit],
    now: Timestamp,
) -> u64 {
    let is_recent = |at| duration_between(at, now) < WINDOW;
    let since_creation = if is_recent(container.created_at) { container.restart_count } else { 0 };
    let since_first_seen = state
        .starts
        .first()
        .map_or(0, |(_, earlier_count)| container.restart_count - earlier_count + 1);
    // Docker resets the count on a manual restart, which may follow a fix.
    let exit_count =
        exits.iter().filter(|exit| !exit.was_requested && is_recent(exit.exited_at)).count() as u64;
    since_creation.max(since_first_seen).max(exit_count.min(container.restart_count))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::{
        target::test_support::{
            DAY_SECONDS, build_container, build_container_target, build_exit, get_past_time,
            get_record_mut,
        },
        test_support::{NOW, assert_result},
    };

    #[test]
    fn evaluate_restarts_three_crashes_in_ten_minutes_fail() {
        let stop = ContainerExit { was_requested: true, ..build_exit(0) };
        // The exits, their ages in seconds, the restart count, and whether it is a server.
        let cases = [
            ("two crashes", build_exit(1), &[60, 30][..], 2, true, CheckState::Pass),
            ("three crashes", build_exit(1), &[599, 60, 30], 3, true, CheckState::Fail),
            ("one outside the window", build_exit(1), &[600, 60, 30], 3, true, CheckState::Pass),
            ("manual restart since", build_exit(1), &[90, 60, 30], 0, true, CheckState::Pass),
            ("requested stops", stop, &[90, 60, 30], 3, true, CheckState::Pass),
            ("job every 10 s", build_exit(0), &[30, 20, 10], 3, false, CheckState::Pass),
            ("job every 9 s", build_exit(0), &[27, 18, 9], 3, false, CheckState::Fail),
            ("failing job", build_exit(1), &[90, 60, 30], 3, false, CheckState::Fail),
            ("server with code 0", build_exit(0), &[90, 60, 30], 3, true, CheckState::Fail),
        ];
        for (case, exit, ages, restart_count, is_server, expected) in cases {
            let mut target = build_container_target("app");
            get_record_mut(&mut target).is_server = is_server;
            let container = Container { restart_count, ..build_container() };
            let exits: Vec<_> = ages
                .iter()
                .map(|&age| ContainerExit { exited_at: get_past_time(age), ..exit })
                .collect();
            let result = evaluate_restarts(&target, &container, &Default::default(), &exits, NOW);
            assert_eq!(result.state, expected, "{case}");
        }
    }

    #[test]
    fn evaluate_restarts_without_events_uses_restart_count() {
        // The container's age, and the age and restart count of each stored start.
        let cases = [
            (599, vec![], "fail", "9 times"),
            (600, vec![], "pass", "1 restart "),
            (DAY_SECONDS, vec![(get_past_time(599), 7)], "fail", "3 times"),
            (DAY_SECONDS, vec![(get_past_time(599), 8)], "pass", "2 restarts"),
            (DAY_SECONDS, vec![(get_past_time(600), 7)], "pass", "1 restart in"),
        ];
        for (age_seconds, starts, expected_state, expected_text) in cases {
            let container = Container {
                created_at: get_past_time(age_seconds),
                started_at: Some(NOW),
                restart_count: 9,
                ..build_container()
            };
            let state = CrashLoopState { container_id: container.id.clone(), starts };
            let state = update_state(state, &container, NOW);
            let result =
                evaluate_restarts(&build_container_target("app"), &container, &state, &[], NOW);
            assert_result(&result, expected_state, expected_text);
        }
    }
}
