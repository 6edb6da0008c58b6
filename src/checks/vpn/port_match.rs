//! `vpn.port_match`: verifies that a torrent client listens on the forwarded port.

use std::{sync::Arc, time::Duration};

use super::{RunResult, TunnelClient, forwarded_port};
use crate::{
    checks::{Check, Job, PlanContext, RunContext, ids, target::service::ServiceTarget},
    client::{docker::ExecError, egress::get_route_destinations, services::ServiceRole},
    config_types::HostPort,
    model::{CheckResult, CheckState, Diagnosis, RepairAction, StateReason},
};

pub const CHECK: Check = Check::new(
    "vpn.port_match",
    "The client listens on the forwarded port, and accepts a connection there",
    plan,
)
.with_interval(Duration::from_mins(5))
.with_internet_timeout()
.with_discovery();

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    let build_job = |client: TunnelClient| {
        let key = client.service.build_key(CHECK.id);
        let title = format!("Listening port of {}", client.service.name);
        client.into_api_job(key, title, run)
    };
    TunnelClient::list_all(plan_context)
        .filter(|client| client.target.gateway.is_some() && is_torrent_client(&client.service))
        .map(build_job)
        .collect()
}

fn is_torrent_client(client: &ServiceTarget) -> bool {
    client.kind.is_some_and(|kind| kind.role == ServiceRole::TorrentClient)
}

async fn run(client: Arc<TunnelClient>, context: RunContext) -> RunResult<CheckResult> {
    let TunnelClient { target, service } = &*client;
    let _shared_lock = target.acquire_shared_lock(&context).await;
    let exec_client =
        service.create_exec_client(&*service.require_running(&context).await?, &context).await;
    let causes = [
        service.build_key(ids::VPN_EGRESS),
        target.build_key(ids::VPN_TUNNEL),
        target.build_key(ids::VPN_FORWARDED_PORT),
    ];
    let build_unverified = |observed: &str| {
        let diagnosis = Diagnosis {
            observed: observed.into(),
            meaning: "Peers may not be able to connect".into(),
            remedy: "First make sure that the tunnel works and has a forwarded port".into(),
        };
        Box::new(
            CheckResult::unverified(StateReason::Unavailable, diagnosis)
                .with_possible_causes(causes.clone()),
        )
    };
    let expected_ports = forwarded_port::find_ports(target, &context)
        .await
        .map_err(|result| result.with_possible_causes(causes.clone()))?
        .listen_ports;
    let first_port =
        *expected_ports.first().ok_or_else(|| build_unverified("No port is assigned"))?;

    let network = exec_client
        .get_network_info(get_route_destinations(&target.config().echo))
        .await
        .map_err(|error| super::network_exec_error_to_result(error, service))?;
    if network.routes.is_none() {
        return Err(super::network_exec_error_to_result(
            ExecError::MissingTool("ip".into()),
            service,
        ));
    }
    let address = network
        .tunnels()
        .flat_map(|interface| &interface.addresses)
        .min()
        .ok_or_else(|| build_unverified("The client has no tunnel interface to listen on"))?;
    let listen_port = query_listen_port(&client, &context).await?;
    let port = listen_port.filter(|port| expected_ports.contains(port)).unwrap_or(first_port);
    let connection = exec_client
        .connect_tcp(&HostPort::from_ip(*address, port))
        .await
        .map_err(|error| super::network_exec_error_to_result(error, service))?;
    Ok(evaluate_listen_port(&client, port, listen_port, connection.is_ok()))
}

/// Returns the listening port that the client reports, or `None` if its API is not accessible.
async fn query_listen_port(client: &TunnelClient, context: &RunContext) -> RunResult<Option<u16>> {
    let Some(target) = client.to_api_target() else { return Ok(None) };
    let Some(download_client) = target.adapter.as_download_client() else { return Ok(None) };
    let request = async {
        Ok(download_client.get_peer_settings(&target.connect(context).await?).await?.listen_port)
    };
    match request.await {
        Ok(port) => Ok(port),
        Err(abort) => match target.abort_to_result(abort, context).await {
            result if result.state == CheckState::Skipped => Ok(None),
            result => Err(result.with_possible_causes(target.list_prerequisites()).into()),
        },
    }
}

/// Compares the forwarded `port` with the `listen_port` that the client reports, if any.
/// `is_accepted` is whether a connection to `port` succeeded.
fn evaluate_listen_port(
    TunnelClient { target, service }: &TunnelClient,
    port: u16,
    listen_port: Option<u16>,
    is_accepted: bool,
) -> CheckResult {
    let name = &service.name;
    let has_multiple_torrent_clients = target
        .clients
        .iter()
        .filter(|client| is_torrent_client(client) && !client.is_removed)
        .count()
        > 1;
    let build_warning = |observed, remedy| {
        CheckResult::warn(Diagnosis {
            observed,
            meaning:
                "Peers cannot connect to the client, so downloads are slower and little is seeded"
                    .into(),
            remedy,
        })
    };
    let build_port_remedy = || {
        format!(
            "Set {name}'s listening port to the forwarded port. Since that port changes, have the gateway set it, for example with Gluetun's VPN_PORT_FORWARDING_UP_COMMAND"
        )
    };
    match (listen_port, is_accepted) {
        (Some(actual_port), true) if actual_port == port => CheckResult::pass(format!("Listens on {port}, and accepts a connection there on the tunnel's address")),
        (Some(actual_port), false) if actual_port == port => build_warning(
            format!("The client is set to the forwarded port, {port}, but refuses a connection there on the tunnel's address"),
            format!("Restart the client with `docker restart {}`, and make sure that it is not bound to another interface", service.quote_container_name()),
        ),
        (_, true) if has_multiple_torrent_clients => CheckResult::pass(format!("Only one client behind {} can have the forwarded port, {port}, and one accepts a connection there", target.name())),
        (Some(actual_port), _) => build_warning(format!("The client listens on {actual_port}, and the forwarded port is {port}"), build_port_remedy())
            .with_repair((!has_multiple_torrent_clients).then_some(RepairAction::SetListenPort { port })),
        (None, true) => CheckResult::pass(format!("A connection to the forwarded port, {port}, is accepted on the tunnel's address")),
        (None, false) => build_warning(format!("Nothing accepts a connection on the forwarded port, {port}"), build_port_remedy()),
    }
    .with_possible_causes([target.build_key(ids::VPN_TUNNEL)])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::{test_support::assert_result, vpn::test_support::build_tunnel_client};

    #[test]
    fn evaluate_listen_port_warns_if_port_differs_or_refuses_connections() {
        let one_client = build_tunnel_client(&["qbittorrent", "sabnzbd"]);
        let two_clients = build_tunnel_client(&["qbittorrent", "deluge"]);
        let cases = [
            (&one_client, Some(40001), true, "pass", "Listens on 40001"),
            (&one_client, Some(40001), false, "warn", "refuses a connection"),
            (&one_client, Some(6881), true, "warn", "listens on 6881"),
            (&one_client, None, true, "pass", "is accepted"),
            (&one_client, None, false, "warn", "Nothing accepts"),
            (&two_clients, Some(6882), true, "pass", "Only one client"),
            (&two_clients, Some(6882), false, "warn", "listens on 6882"),
        ];
        for (client, listen_port, is_accepted, expected_state, expected_text) in cases {
            let result = evaluate_listen_port(client, 40001, listen_port, is_accepted);
            assert_result(&result, expected_state, expected_text);
        }
    }
}
