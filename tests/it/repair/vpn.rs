//! The repairs behind a real WireGuard gateway.

use super::*;
use crate::support::fakes::TEST_SECRET;

#[test]
#[ignore = "needs root, Docker and WireGuard"]
fn client_is_reattached_to_restarted_or_replaced_gateway_only_if_tunnel_works() {
    let env = VpnTestEnv::with_working_tunnel();
    env.recreate_client(
        "client/qbittorrent",
        "--network container:gateway -v /state -e MARKER=kept",
    );
    env.run_shell("docker exec qbittorrent touch /state/resume");
    env.run_doctor("--only services.health");
    let arguments = "--check services.health --yes";

    env.run_shell("docker exec gateway rm /ready; docker restart gateway");
    wait_until("the tunnel", || env.command_succeeds("docker exec gateway test -e /ready"));
    assert_repairs(&env, arguments, &["reattach_network fixed"]);
    assert!(env.is_tunnelled());

    env.run_shell("docker rm -f gateway");
    env.start_tunnel("gateway", "tunnel", "");
    env.write_docker_config("vpn: {echo: ['http://192.0.2.1:1/']}");
    assert_message(
        &assert_repairs(&env, arguments, &["reattach_network declined"])[0],
        "tunnel is not proven",
    );
    env.write_vpn_config("");
    assert_repairs(&env, arguments, &["reattach_network fixed"]);
    assert!(env.is_tunnelled());
    assert_eq!(
        env.run_shell(
            "docker exec qbittorrent sh -c 'ls /state; echo $MARKER'; docker ps -aq | wc -l"
        ),
        "resume\nkept\n2\n"
    );
}

#[test]
#[ignore = "needs root, Docker, WireGuard, qBittorrent and Transmission"]
fn real_torrent_clients_get_forwarded_port_and_undo_restores_theirs() {
    let env = VpnTestEnv::new();
    env.start_tunnel("gateway", "tunnel", "-e KILLSWITCH=off -p 127.0.0.1:8080:8080");
    env.build_image("clients", "qbittorrent-nox transmission-daemon");
    env.write_file(
        "config/qBittorrent/config/qBittorrent.conf",
        build_qbittorrent_settings(&env, "/tmp"),
    );
    for (kind, command) in [
        ("qbittorrent", "qbittorrent-nox --profile=/config".into()),
        (
            "transmission",
            format!(
                "transmission-daemon -f -g /config -O -Y -M -p 8080 -a '*' -t -u lab -v {TEST_SECRET}"
            ),
        ),
    ] {
        env.run_shell(&format!(
            "docker run -d --name {kind} -l stackproof.kind={kind} -l stackproof.port=8080 --network container:gateway -v $PWD/config:/config clients {command}"
        ));
        wait_until(kind, || fetch_text("http://127.0.0.1:8080/").is_some());
        env.write_docker_config(&format!(
            "vpn: {{{ECHO_CONFIG}, forwarded_port: 40001}}\nservices: {{{kind}: {{url: 'http://127.0.0.1:8080', username: lab, password: {TEST_SECRET}}}}}"
        ));
        let check_port =
            || env.run_doctor("--only vpn.port_match").find_by_key("vpn.port_match", kind, "");
        wait_until("the mismatch", || {
            check_port()["observed"].to_string().contains("The client listens on")
        });
        let entries =
            assert_repairs(&env, "--check vpn.port_match --yes", &["set_listen_port fixed"]);
        assert_message(&entries[0], "Listens on 40001, and accepts a connection");
        env.run_expect_success(&format_undo_command(&entries[0]));
        check_port().assert_state("warn", "and the forwarded port is 40001");
        env.run_shell(&format!("docker rm -f {kind}"));
    }
}
