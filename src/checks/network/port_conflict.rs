//! `network.port_conflict`: whether another service or process uses a container's ports.

use std::{collections::HashMap, io::ErrorKind, path::Path, sync::Arc, time::Duration};

use futures_util::future::join_all;

use crate::{
    checks::{
        Check, Job, PlanContext, RunContext, common::results::host_not_accessible_result, ids,
        target::service::ServiceTarget,
    },
    client::docker::{Container, MAX_INSPECTION_AGE, Status},
    config_types::Port,
    discovery::RuntimeLocation,
    model::{CheckResult, CheckState, Diagnosis, StateReason},
    system::port::{self, PortOwner},
};

pub const CHECK: Check = Check::new(
    ids::NETWORK_PORT_CONFLICT,
    "No other service or process uses a container's ports",
    plan,
)
.with_discovery();

/// The processes that hold published ports for Docker and Podman.
const PORT_FORWARDERS: [&str; 5] =
    ["docker-proxy", "dockerd", "rootlesskit", "rootlessport", "conmon"];
/// How long a process that cannot be identified must hold a port, so that it is not Docker starting
/// or stopping the container.
const TRANSIENT_BIND_DURATION: Duration = Duration::from_secs(3);

struct PortConflictTarget {
    service: ServiceTarget,
    ports: Vec<Port>,
    /// Each port that another service also claims, with the name of that service.
    conflicts: Vec<(Port, String)>,
    can_access_host_processes: bool,
    /// Whether a bind by this process tests a port of the Docker host.
    uses_host_network: bool,
}

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    let mut services_by_port = HashMap::<_, Vec<_>>::new();
    for service in plan_context.stack.services.values().filter(|service| !service.is_removed) {
        // The port of a declared URL may belong to a proxy that another service runs.
        let ports = if service.container_record.is_some() {
            service.get_required_ports()
        } else {
            service.config.ports.clone()
        };
        for port in ports {
            services_by_port.entry((port.number, port.protocol)).or_default().push((port, service));
        }
    }
    let build_job = |service: ServiceTarget| {
        let ports = service.get_required_ports();
        if service.container_record.is_none() || service.is_removed || ports.is_empty() {
            return None;
        }
        let find_conflict = |port: &Port| {
            let (_, other) = services_by_port
                .get(&(port.number, port.protocol))?
                .iter()
                .find(|(other_port, other)| other.id != service.id && port.overlaps(*other_port))?;
            Some((*port, other.name.clone()))
        };
        let key = service.build_key(CHECK.id);
        let title = format!("Ports of {}", service.name);
        let health_key = service.get_health_key();
        let target = PortConflictTarget {
            conflicts: ports.iter().filter_map(find_conflict).collect(),
            ports,
            can_access_host_processes: plan_context.stack.runtime_location == RuntimeLocation::Host,
            uses_host_network: plan_context.stack.runtime_location.uses_host_network(),
            service,
        };
        Some(
            Job::new(key, title, target, run)
                .with_prerequisites(health_key)
                .with_rerun_on_container_change(),
        )
    };
    ServiceTarget::list_all(plan_context).filter_map(build_job).collect()
}

async fn run(target: Arc<PortConflictTarget>, context: RunContext) -> CheckResult {
    let service = &target.service;
    let container_name = service.container_name.as_deref().unwrap_or_default();
    let container = match context.resources.docker.inspect(container_name, MAX_INSPECTION_AGE).await
    {
        // A paused container keeps its ports.
        Ok(container) if container.status == Status::Paused => Ok(container),
        _ => service.require_running(&context).await,
    };
    let should_run = match container {
        Ok(container) if service.is_on_host_network() => {
            return check_listeners(&target, &container.id, &context).await;
        }
        Ok(_) => {
            return CheckResult::pass(format!(
                "Docker has reserved {}",
                format_ports(&target.ports)
            ));
        }
        Err(result) if !result.possible_causes.is_empty() => return *result,
        Err(result) => result.state != CheckState::Skipped,
    };
    if let Some((port, other_name)) = target.conflicts.first() {
        let observed = format!("{} and {other_name} both claim port {port}", service.name);
        return build_conflict_result(service, should_run, *port, observed);
    }
    if !target.uses_host_network {
        return host_not_accessible_result(
            "the Docker host's ports",
            "Run stackproof on the host, or give its container `network_mode: host`",
        );
    }
    for &port in target.ports.iter().filter(|&&port| is_in_use(port)) {
        let owner = find_port_owner(port, &context).await;
        let holder = identify_holder(service, port, owner.as_ref(), &context).await;
        let observed = describe_port_owner(port, owner.as_ref());
        match holder {
            PortHolder::Other if is_in_use(port) => {
                return build_conflict_result(service, should_run, port, observed);
            }
            PortHolder::Unknown if is_in_use(port) => {
                return build_unknown_holder_result(service, observed);
            }
            _ => {}
        }
    }
    CheckResult::pass(format!("No other process uses {}", format_ports(&target.ports)))
}

/// Whether another socket has bound `port`. Only root may bind a privileged port, so other bind
/// errors fall back to a search for a listener.
fn is_in_use(port: Port) -> bool {
    port::try_bind(port)
        .is_err_and(|error| error.kind() == ErrorKind::AddrInUse || port::has_listener(port))
}

/// Who holds a port of a container that is not running.
#[derive(Debug, PartialEq)]
enum PortHolder {
    /// The container, which has started since it was inspected.
    Own,
    Other,
    /// Docker, on behalf of no running container.
    Unknown,
}

async fn identify_holder(
    service: &ServiceTarget,
    port: Port,
    owner: Option<&PortOwner>,
    context: &RunContext,
) -> PortHolder {
    if owner.is_none() {
        tokio::time::sleep(TRANSIENT_BIND_DURATION).await;
    }
    let docker = &context.resources.docker;
    let container_name = service.container_name.as_deref().unwrap_or_default();
    let container = docker.inspect(container_name, Duration::ZERO).await.ok();
    if service.is_on_host_network() {
        let is_own = owner
            .zip(container)
            .is_some_and(|(owner, container)| owner.is_in_container(&container.id));
        return if is_own { PortHolder::Own } else { PortHolder::Other };
    }
    match classify_holder(container.as_deref(), owner) {
        PortHolder::Unknown if is_published_by_other(port, service, context).await => {
            PortHolder::Other
        }
        holder => holder,
    }
}

/// Classifies the `owner` of a port that `container` publishes.
///
/// Docker binds a container's ports before it starts the container, and releases them after it has
/// stopped. Its own process therefore proves no conflict, unless a start has failed on the port.
fn classify_holder(container: Option<&Container>, owner: Option<&PortOwner>) -> PortHolder {
    let is_bind_error = |error: &str| {
        error.contains("already allocated") || error.contains("address already in use")
    };
    match container {
        // Docker stops restarting a container whose published port it cannot bind.
        Some(Container {
            status: Status::Running | Status::Restarting | Status::Paused, ..
        }) => PortHolder::Own,
        Some(Container { error: Some(error), .. }) if is_bind_error(error) => PortHolder::Other,
        _ if owner.is_some_and(|owner| PORT_FORWARDERS.contains(&&*owner.name)) => {
            PortHolder::Unknown
        }
        _ => PortHolder::Other,
    }
}

/// Whether a running container that is not part of `service` publishes `port`.
async fn is_published_by_other(port: Port, service: &ServiceTarget, context: &RunContext) -> bool {
    let docker = &context.resources.docker;
    let names = docker.list_container_names().await.unwrap_or_default();
    let own_name = strip_temporary_prefix(service.container_name.as_deref().unwrap_or_default());
    let other_names = names.iter().filter(|name| strip_temporary_prefix(name) != own_name);
    let containers =
        join_all(other_names.map(|name| docker.inspect(name, MAX_INSPECTION_AGE))).await;
    containers.into_iter().flatten().any(|container| {
        matches!(container.status, Status::Running | Status::Paused)
            && container.ports.iter().any(|binding| binding.to_host_port().overlaps(port))
    })
}

/// While Compose recreates a container, both exist, and one of them is named `SHORT_ID_NAME`. Either
/// may be the service's container.
fn strip_temporary_prefix(container_name: &str) -> &str {
    let is_short_id =
        |text: &str| text.len() == 12 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    container_name
        .split_once('_')
        .filter(|(prefix, _)| is_short_id(prefix))
        .map_or(container_name, |(_, name)| name)
}

fn build_unknown_holder_result(service: &ServiceTarget, observed: String) -> CheckResult {
    let diagnosis = Diagnosis {
        observed,
        meaning: format!(
            "Docker is starting or stopping {}, or has not released the port",
            service.name
        ),
        remedy: "If this lasts, restart the Docker daemon".into(),
    };
    CheckResult::unverified(StateReason::Unavailable, diagnosis)
}

/// Checks that each listener on `target.ports` belongs to `container_id`. Docker reserves no ports
/// on the host network, so another process may have bound one first.
async fn check_listeners(
    target: &PortConflictTarget,
    container_id: &str,
    context: &RunContext,
) -> CheckResult {
    if !target.can_access_host_processes {
        return host_not_accessible_result("the Docker host's listening processes", "None is needed, because `network.reachable` tests the port. To identify its process, run stackproof on the host").into_skipped(StateReason::HostNotAccessible);
    }
    for &port in target.ports.iter().filter(|&&port| port::has_listener(port)) {
        let owner = find_port_owner(port, context).await;
        if !owner.as_ref().is_some_and(|owner| owner.is_in_container(container_id)) {
            return evaluate_other_listener(target, port, owner.as_ref());
        }
    }
    CheckResult::pass(format!("No other process uses {}", format_ports(&target.ports)))
}

/// Evaluates a listener on `port` whose `owner` is outside the container, or unknown.
fn evaluate_other_listener(
    target: &PortConflictTarget,
    port: Port,
    owner: Option<&PortOwner>,
) -> CheckResult {
    let mut observed = describe_port_owner(port, owner);
    if owner.is_none() {
        let diagnosis = Diagnosis {
            observed,
            meaning: format!("The process may or may not belong to {}", target.service.name),
            remedy: "Run stackproof as root".into(),
        };
        return CheckResult::unverified(StateReason::Permission, diagnosis);
    }
    if let Some((_, other_name)) = target.conflicts.iter().find(|(other, _)| *other == port) {
        observed += &format!(", and {other_name} also claims the port");
    }
    build_conflict_result(&target.service, true, port, observed)
}

pub(super) async fn find_port_owner(port: Port, context: &RunContext) -> Option<PortOwner> {
    context.resources.path_executor.run(Path::new("/proc"), move || port::find_owner(port)).await
}

pub(super) fn describe_port_owner(port: Port, owner: Option<&PortOwner>) -> String {
    match owner {
        Some(PortOwner { name, pid }) => format!("Port {port} is held by {name} (process {pid})"),
        None => format!("Port {port} is held by a process that stackproof may not inspect"),
    }
}

/// Returns `fail` for a service that `should_run`, and `warn` for one that was stopped on purpose.
fn build_conflict_result(
    service: &ServiceTarget,
    should_run: bool,
    port: Port,
    observed: String,
) -> CheckResult {
    let diagnosis = Diagnosis {
        observed,
        meaning: format!("{} cannot start or be reached while the port is in use", service.name),
        remedy: super::format_port_in_use_remedy(port, &service.name),
    };
    if should_run { CheckResult::fail(diagnosis) } else { CheckResult::warn(diagnosis) }
}

fn format_ports(ports: &[Port]) -> String {
    match ports.len() {
        ..=3 => ports.iter().map(Port::to_string).collect::<Vec<_>>().join(", "),
        port_count => format!("{port_count} ports"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::{
        target::test_support::build_container,
        test_support::{assert_result, build_service_target},
    };

    #[test]
    fn strip_temporary_prefix_removes_only_a_container_id() {
        assert_eq!(strip_temporary_prefix("0123456789ab_home_db_1"), "home_db_1");
        assert_eq!(strip_temporary_prefix("home_db_1"), "home_db_1");
    }

    #[test]
    fn classify_holder_port_forwarder_conflicts_only_after_bind_error() {
        for (status, error, owner_name, expected) in [
            (Status::Created, None, "docker-proxy", PortHolder::Unknown),
            (
                Status::Created,
                Some("executable file not found"),
                "docker-proxy",
                PortHolder::Unknown,
            ),
            (Status::Exited, None, "dockerd", PortHolder::Unknown),
            (Status::Created, Some("port is already allocated"), "docker-proxy", PortHolder::Other),
            (Status::Restarting, None, "docker-proxy", PortHolder::Own),
            (Status::Exited, None, "nginx", PortHolder::Other),
        ] {
            let container = Container { status, error: error.map(Into::into), ..build_container() };
            let owner = PortOwner { name: owner_name.into(), pid: 42 };
            assert_eq!(
                classify_holder(Some(&container), Some(&owner)),
                expected,
                "{status:?} {error:?}"
            );
        }
    }

    #[test]
    fn evaluate_other_listener_fails_only_if_owner_is_known() {
        let target = PortConflictTarget {
            service: build_service_target("app"),
            ports: Vec::new(),
            conflicts: vec![("80".parse().unwrap(), "proxy".into())],
            can_access_host_processes: true,
            uses_host_network: true,
        };
        let owner = PortOwner { name: "nginx".into(), pid: 42 };
        let cases = [
            ("81", Some(&owner), "fail", "held by nginx (process 42)"),
            ("80", Some(&owner), "fail", "proxy also claims"),
            ("80", None, "unverified/permission", "may not inspect"),
        ];
        for (port, owner, expected_state, expected_text) in cases {
            let result = evaluate_other_listener(&target, port.parse().unwrap(), owner);
            assert_result(&result, expected_state, expected_text);
        }
    }

    #[test]
    fn build_conflict_result_intentionally_stopped_service_only_warns() {
        for (should_run, expected_state) in [(true, "fail"), (false, "warn")] {
            let result = build_conflict_result(
                &build_service_target("app"),
                should_run,
                "80".parse().unwrap(),
                "In use".into(),
            );
            assert_result(&result, expected_state, "In use");
        }
    }
}
