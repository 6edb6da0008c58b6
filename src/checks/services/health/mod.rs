//! `services.health`: the state and Docker health status of each container.

pub mod api;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use crate::{
    checks::{
        Check, Job, PlanContext, RunContext,
        common::{
            dependencies::DependencyResolver,
            keys::build_reachable_key,
            results::{build_declared_stopped_result, docker_error_to_result},
        },
        definition::validate_state,
        ids,
        target::{
            container_state::{self, ContainerState, StopPolicy, StopReason},
            service::ServiceTarget,
        },
    },
    client::docker::{Container, DockerError, Health, MAX_INSPECTION_AGE, Status},
    model::{AlertLevel, CheckResult, Diagnosis, FindingKey, RepairAction, StateReason},
    util::{duration_between, format_duration, shell_quote},
};

pub const CHECK: Check = Check::new(
    ids::SERVICES_HEALTH,
    "Each container runs and passes its health check, and each program responds and reports no health issue",
    plan,
)
.with_discovery()
.with_state_validator(|key, state| match key.subject {
    Some(_) => validate_state::<api::ApiHealthState>(key, state),
    None => validate_state::<container_state::ContainerStatusRecord>(key, state),
}).without_startup_delay();

/// How long an OOM kill of one of a container's processes is reported as a warning.
const OOM_WARNING_PERIOD: Duration = Duration::from_hours(1);
/// The longest alert delay for a replacement container that has not started. Compose creates every
/// container first, and starts each once its dependencies are healthy.
const MAX_REPLACEMENT_DELAY: Duration = Duration::from_mins(1);
/// Docker's longest wait between restarts.
const MAX_RESTART_DELAY: Duration = Duration::from_mins(1);
/// The uptime after which Docker considers a start successful.
pub(super) const MIN_UPTIME: Duration = Duration::from_secs(10);
const LOG_LINE_COUNT: usize = 3;

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    let resolver = DependencyResolver::new(plan_context);
    ServiceTarget::list_all(plan_context)
        .map(|target| {
            let dependencies = resolver.resolve_compose_dependencies(&target);
            Job::new(target.build_key(CHECK.id), target.name.clone(), target, run)
                .with_dependencies(dependencies)
                .with_timeout_causes(vec![FindingKey::new(ids::ENVIRONMENT_DAEMON)])
        })
        .chain(api::plan_jobs(plan_context))
        .collect()
}

async fn run(target: Arc<ServiceTarget>, context: RunContext) -> CheckResult {
    if target.config.stopped {
        return build_declared_stopped_result(&target.name);
    }
    let (container_state, status_record) =
        match container_state::get_container_state(&target, context.load_state(), &context).await {
            Ok(status) => status,
            Err(error) => return docker_error_to_result(error),
        };
    let command_prefix = &context.resources.command_prefix;
    let result = match container_state {
        ContainerState::Running(container) => {
            match check_shared_network(&target, &container, &context).await {
                Some(result) => result,
                None => check_running(&target, &container, &context).await,
            }
        }
        ContainerState::Restarting(container) => {
            let stop_reason = if container.oom_killed {
                StopReason::OutOfMemory
            } else {
                StopReason::Crashed(container.exit_code)
            };
            // Docker either gets it running or restarts it until it is a crash loop, which alerts.
            let result = evaluate_unexpected_stop(&target, &stop_reason, command_prefix)
                .with_possible_causes([target.build_key(ids::SERVICES_CRASH_LOOP)])
                .with_alert_delay(AlertLevel::Fail, MAX_RESTART_DELAY)
                .with_dependents_inhibited();
            attach_diagnostics(result, &target, &container, &context).await
        }
        ContainerState::NotRunning(stop_reason, _) if stop_reason.is_intentional() => {
            evaluate_intentional_stop(
                &target,
                &stop_reason,
                StopPolicy::select(&target, status_record.as_ref(), context.now),
                command_prefix,
            )
            .with_repair(select_start_action(&target, &stop_reason))
        }
        ContainerState::NotRunning(stop_reason, Some(container)) => {
            attach_diagnostics(
                evaluate_unexpected_stop(&target, &stop_reason, command_prefix)
                    .with_repair(select_start_action(&target, &stop_reason)),
                &target,
                &container,
                &context,
            )
            .await
        }
        ContainerState::NotRunning(stop_reason, None) => {
            evaluate_unexpected_stop(&target, &stop_reason, command_prefix)
        }
    };
    status_record.iter().fold(result, CheckResult::with_state)
}

async fn check_running(
    target: &ServiceTarget,
    container: &Container,
    context: &RunContext,
) -> CheckResult {
    let docker = &context.resources.docker;
    let health_output = match &container.health {
        Health::Unhealthy(output) => docker.redact(container, target.kind, output).await,
        _ => String::new(),
    };
    let result = evaluate_running(
        target,
        container,
        &health_output,
        docker.get_event_history(&container.id).get_last_oom_time(),
        context.resources.clock.subtract_forward_jump(context.now, OOM_WARNING_PERIOD),
    );
    require_uptime(result, container, context)
}

/// Returns `None` if there is no container to start.
fn select_start_action(target: &ServiceTarget, stop_reason: &StopReason) -> Option<RepairAction> {
    let is_stopped_by_operator = stop_reason.is_intentional() || *stop_reason == StopReason::Killed;
    match stop_reason {
        _ if target.is_removed => None,
        StopReason::Removed => None,
        StopReason::Paused => Some(RepairAction::ResumeContainer),
        _ => Some(RepairAction::StartContainer { is_stopped_by_operator }),
    }
}

/// Keeps a scheduled pass from ending a fault until `container` has run for `MIN_UPTIME`.
pub(super) fn require_uptime(
    result: CheckResult,
    container: &Container,
    context: &RunContext,
) -> CheckResult {
    let uptime = container.started_at.map_or(Duration::MAX, |at| duration_between(at, context.now));
    let is_proven = context.is_on_demand || container.health == Health::Healthy;
    match MIN_UPTIME.checked_sub(uptime).filter(|_| !is_proven) {
        Some(remaining_time) => CheckResult { ttl: Some(remaining_time), ..result }
            .with_missing_evidence("The container has just started, and may exit again"),
        None => result,
    }
}

/// Returns a failure if `container` has lost the network namespace that it shares. It keeps the old
/// namespace, with only loopback, when the owner stops, restarts or is recreated.
async fn check_shared_network(
    target: &ServiceTarget,
    container: &Container,
    context: &RunContext,
) -> Option<CheckResult> {
    let owner = container.network_mode.strip_prefix("container:")?;
    let is_owner_replaced = match context.resources.docker.inspect(owner, MAX_INSPECTION_AGE).await
    {
        Ok(owner)
            if matches!(owner.status, Status::Exited | Status::Restarting)
                || owner.started_at > container.started_at =>
        {
            false
        }
        Ok(_) => return None,
        Err(DockerError::NotFound) => true,
        Err(error) => return Some(docker_error_to_result(error)),
    };
    Some(
        build_network_lost_result(target)
            .with_repair(RepairAction::ReattachNetwork { is_owner_replaced }),
    )
}

fn build_network_lost_result(target: &ServiceTarget) -> CheckResult {
    let gateway = target.gateway.as_ref();
    CheckResult::fail(Diagnosis {
        observed: format!(
            "The container uses the network of {}, which has stopped or been replaced since the container started",
            gateway.map_or("another container", |gateway| &gateway.name)
        ),
        meaning: format!("{} has no network, and will not recover automatically", target.name),
        remedy: format!("When the container that owns the network is running, recreate this one with {}", target.format_recreate_command()),
    })
    .with_possible_causes(gateway.map(|gateway| FindingKey::new(CHECK.id).with_service(&gateway.id)))
}

/// Adds the error with which `container` failed to start, or else the end of its log.
pub(super) async fn attach_diagnostics(
    mut result: CheckResult,
    target: &ServiceTarget,
    container: &Container,
    context: &RunContext,
) -> CheckResult {
    let docker = &context.resources.docker;
    let redact = async |text: &str| join_lines(&docker.redact(container, target.kind, text).await);
    match &container.error {
        Some(error) => {
            result.observed = format!("{}: {}", result.observed, redact(error).await);
            result
        }
        None => {
            let log = docker.get_log_tail(container, LOG_LINE_COUNT).await.unwrap_or_default();
            result.with_log_excerpt(redact(&log).await)
        }
    }
}

fn join_lines(text: &str) -> String {
    text.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" | ")
}

fn evaluate_running(
    target: &ServiceTarget,
    container: &Container,
    health_output: &str,
    out_of_memory_at: Option<Timestamp>,
    now: Timestamp,
) -> CheckResult {
    let name = &target.name;
    let quoted_name = target.quote_container_name();
    let uptime_text = format!(
        "Running for {}",
        format_duration(duration_between(container.started_at.unwrap_or(now), now))
    );
    match (
        &container.health,
        out_of_memory_at.map(|at| duration_between(at, now)).filter(|&age| age < OOM_WARNING_PERIOD),
    ) {
        (Health::Unhealthy(_), _) => CheckResult::fail(Diagnosis {
            observed: format!("{uptime_text}, but its health check fails"),
            meaning: format!(
                "{name} is unhealthy, and Docker does not restart unhealthy containers"
            ),
            remedy: format!(
                "Read `docker logs --tail 50 {quoted_name}`, then run `docker restart {quoted_name}`"
            ),
        })
        .with_log_excerpt(join_lines(health_output))
        .with_repair(RepairAction::RestartContainer)
        .with_possible_causes([target.get_tunnel_key()])
        .with_duplicates([build_reachable_key(&target.id), target.build_key(CHECK.id).with_subject("api")]),
        (Health::Starting, _) => CheckResult::unverified(
            StateReason::Starting,
            Diagnosis {
                observed: format!("{uptime_text}, and its health check has not passed yet"),
                meaning: "The container is still starting".into(),
                remedy: format!("Wait, or watch it with `docker logs -f {quoted_name}`"),
            },
        ),
        (_, Some(age)) => CheckResult::warn(Diagnosis {
            observed: format!("{uptime_text}, but it ran out of memory {} ago", format_duration(age)),
            meaning: "The kernel killed the container or one of its processes, so some work was interrupted"
                .into(),
            remedy: format_memory_remedy(&quoted_name),
        })
        .with_possible_causes([target.build_key(ids::SERVICES_CRASH_LOOP)]),
        (Health::Healthy, None) => CheckResult::pass(format!("{uptime_text}, and its health check passes")),
        (Health::NotConfigured, None) => CheckResult::pass(uptime_text),
    }
}

fn format_forget_command(target: &ServiceTarget, command_prefix: &str) -> String {
    format!("`{command_prefix} forget --service {}`", shell_quote(&target.id))
}

/// Evaluates a container that finished, or was stopped, paused or removed through Docker.
fn evaluate_intentional_stop(
    target: &ServiceTarget,
    stop_reason: &StopReason,
    stop_policy: StopPolicy,
    command_prefix: &str,
) -> CheckResult {
    let start_remedy = target.format_restart_remedy(stop_reason);
    let build_diagnosis = |meaning: &str, remedy| Diagnosis {
        observed: format!("{} {}", target.name, stop_reason.describe()),
        meaning: meaning.into(),
        remedy,
    };
    match stop_policy {
        StopPolicy::Fail => {
            CheckResult::fail(build_diagnosis("The service is declared as always on", start_remedy))
        }
        _ if *stop_reason == StopReason::Finished => CheckResult::pass("Finished with status 0"),
        StopPolicy::Warn => {
            let meaning = format!("{} was running, and is now unavailable", target.name);
            let remedy = format!(
                "{start_remedy}. If this is intended, run {}",
                format_forget_command(target, command_prefix)
            );
            CheckResult::warn(build_diagnosis(&meaning, remedy))
                .with_alert_delay(AlertLevel::Warn, target.stop_grace)
                .with_dependents_inhibited()
        }
        StopPolicy::Skip => CheckResult::skipped(
            StateReason::Stopped,
            build_diagnosis("The service is not checked until it runs", start_remedy),
        )
        .with_alert_held(),
        StopPolicy::Allow => CheckResult::skipped(
            StateReason::Stopped,
            build_diagnosis("The label `stackproof.stopped` allows that", start_remedy),
        ),
    }
}

/// Evaluates a container whose `stop_reason` is not intentional.
fn evaluate_unexpected_stop(
    target: &ServiceTarget,
    stop_reason: &StopReason,
    command_prefix: &str,
) -> CheckResult {
    let name = &target.name;
    let quoted_name = target.quote_container_name();
    let start_remedy = target.format_restart_remedy(stop_reason);
    let forget_command = format_forget_command(target, command_prefix);
    let build_diagnosis = |meaning: &str, remedy| Diagnosis {
        observed: format!("{name} {}", stop_reason.describe()),
        meaning: meaning.into(),
        remedy,
    };
    let outage_meaning = format!("{name} is unavailable to its users and to dependent services");
    match stop_reason {
        StopReason::Killed
        | StopReason::Stopped
        | StopReason::Paused
        | StopReason::Removed
        | StopReason::NotStarted
        | StopReason::Finished => CheckResult::fail(build_diagnosis(&outage_meaning, start_remedy)),
        StopReason::ReplacementNotStarted => {
            CheckResult::fail(build_diagnosis(&outage_meaning, start_remedy))
                .with_alert_delay(AlertLevel::Fail, target.stop_grace.min(MAX_REPLACEMENT_DELAY))
                .with_dependents_inhibited()
        }
        StopReason::Crashed(_) => CheckResult::fail(build_diagnosis(
            &outage_meaning,
            format!("Find the cause with `docker logs --tail 50 {quoted_name}`. {start_remedy}"),
        )),
        StopReason::OutOfMemory => CheckResult::fail(build_diagnosis(
            &outage_meaning,
            format!("{}. {start_remedy}", format_memory_remedy(&quoted_name)),
        )),
        StopReason::StartFailed => CheckResult::fail(build_diagnosis(
            &outage_meaning,
            format!("Fix that error. {start_remedy}"),
        ))
        .with_possible_causes([target.build_key(ids::NETWORK_PORT_CONFLICT)]),
        StopReason::NotRestarted => CheckResult::fail(build_diagnosis(
            &outage_meaning,
            format!(
                "{start_remedy}, and give it `restart: unless-stopped`. If it is retired, remove it and run {forget_command}"
            ),
        )),
        StopReason::Unknown => CheckResult::unverified(
            StateReason::Unavailable,
            build_diagnosis(
                "The container may have been stopped, or may have crashed",
                format!(
                    "{start_remedy}. If this is intended, declare it `stopped: true`, or remove it and run {forget_command}"
                ),
            ),
        ),
        StopReason::NeverSeen => CheckResult::fail(build_diagnosis(
            &outage_meaning,
            "Create it, or correct `container`; `docker ps -a` lists the names".into(),
        )),
    }
}

fn format_memory_remedy(container: &str) -> String {
    format!(
        "Raise its memory limit, or free memory on the host; `docker stats --no-stream {container}` shows its usage"
    )
}
