//! The drill's host: a Compose project, disks, a DNS server, a scheduled job and both alert routes.

use std::{fs, path::PathBuf, process::Command};

use nix::sys::signal::Signal;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
};

use super::{
    Timing,
    phone::{NtfySubscriber, Route},
};
use crate::support::{fakes::TEST_SECRET, *};

const PROJECT_ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// The drill has its own network namespace, so fixed ports are free.
const STACKPROOF_ADDRESS: &str = "127.0.0.1:10462";
const ALERTMANAGER_ADDRESS: &str = "127.0.0.1:9093";
const PROMETHEUS_ADDRESS: &str = "127.0.0.1:9090";
const DNS_ADDRESS: &str = "127.0.0.1:5353";

pub const EXTERNAL_URL: &str = "http://nas.example";
/// The proofs that go through the container `gateway`.
const PROXIED_PROOF_COUNT: usize = 30;

const SCALED_SETTINGS: &str = "
interval: 2s
stop_grace: 15s
checks:
  credentials: {interval: 3s, timeout: 4s}
  network.reachable: {timeout: 4s}
  proofs: {timeout: 4s}";

/// One step of a scenario.
pub enum Action {
    /// A script that runs in the project's directory, with tests/drill/functions.sh.
    Shell(&'static str),
    /// `stackproof repair` for this service, which must fix one problem.
    Repair(&'static str),
    StopDaemon,
    StartDaemon,
    StopDns,
    StartDns,
    ReloadStackproof,
    RestartStackproof,
}

pub struct Stack {
    pub subscriber: NtfySubscriber,
    server: Option<ServerProcess>,
    dns_server: Option<ExternalProcess>,
    _prometheus_route: [ExternalProcess; 2],
    _scheduled_job: ChildGuard,
    // It is last, so that it is dropped after the processes that use its directory.
    host: DockerTestHost,
}

impl Stack {
    pub fn start(timing: &Timing) -> Self {
        let mut host = DockerTestHost::new();
        let subscriber = NtfySubscriber::start(&host);
        write_drill_config(&host, &subscriber, timing);
        // Free space on this machine's disks must not affect the drill.
        for mount_point in host.run_shell("findmnt -rn -o TARGET,SOURCE | awk '$2 ~ /^\\/dev\\// || $1 == \"/\" { print $1 }'").lines() {
            host.run_expect_success(&format!("suppress add --check storage --subject {mount_point} --reason drill"));
        }
        write_certificates(&host);
        host.write_file(
            "home/qbittorrent/qBittorrent/config/qBittorrent.conf",
            build_qbittorrent_settings(&host, "/downloads"),
        );
        host.run_shell(&format!("{PROJECT_ROOT}/tests/drill/setup.sh"));
        wait_until("qBittorrent", || fetch_text("http://127.0.0.1:8081/").is_some());
        host.wait_for_container_field("home-job-1", ".State.Status", "exited");

        if is_in_container() {
            host.test_env.program = write_container_launcher(&host);
        }
        let mut stack = Self {
            _prometheus_route: start_prometheus_route(&host, &subscriber, timing),
            _scheduled_job: start_scheduled_job(&host),
            server: None,
            dns_server: None,
            subscriber,
            host,
        };
        stack.perform(&Action::StartDns);
        stack.perform(&Action::RestartStackproof);
        stack
    }

    pub fn server(&self) -> &ServerProcess {
        self.server.as_ref().unwrap()
    }

    pub fn perform(&mut self, action: &Action) {
        match action {
            Action::Shell(script) => drop(self.host.run_shell(&format!(
                "cd home; . {PROJECT_ROOT}/tests/drill/functions.sh; {script}"
            ))),
            Action::Repair(service) => {
                let entries = self.host.run_json(&format!("repair --yes --service {service}"));
                assert_eq!(entries[0]["outcome"], "fixed", "{entries:#}");
            }
            Action::StopDaemon => self.host.stop_daemon(),
            Action::StartDaemon => self.host.start_daemon(),
            Action::StopDns => self.dns_server = None,
            Action::StartDns => {
                let command = "dnsmasq -k -C /dev/null --pid-file= --no-resolv --no-hosts -z -a 127.0.0.1 -p 5353 --host-record=nas.lab,10.0.0.1";
                self.dns_server =
                    Some(ExternalProcess::start(&self.host, DNS_ADDRESS.parse().unwrap(), command));
            }
            Action::ReloadStackproof => self.server().process.send_signal(Signal::SIGHUP),
            Action::RestartStackproof => {
                if let Some(server) = self.server.take() {
                    server.stop();
                }
                self.server = Some(ServerProcess::start(
                    &self.host,
                    &format!("--web.listen-address {STACKPROOF_ADDRESS}"),
                ));
            }
        }
    }
}

/// Whether `STACKPROOF_DRILL_LOCATION` puts stackproof in its container.
pub fn is_in_container() -> bool {
    std::env::var("STACKPROOF_DRILL_LOCATION").is_ok_and(|location| location == "container")
}

/// Returns a script that runs `serve` in the image with the documented mounts, and any other
/// command in that container.
fn write_container_launcher(host: &DockerTestHost) -> PathBuf {
    host.build_stackproof_image();
    let script = host.expand_paths(
        r#"#!/bin/sh
[ "$1" = serve ] || exec docker exec stackproof stackproof "$@"
exec docker run --rm --name stackproof --network host -e DOCKER_CONFIG -e STACKPROOF_CONFIG \
  -v /var/run/docker.sock:/var/run/docker.sock -v /:/host:ro -v @/:@/:ro -v @/state:/var/lib/stackproof \
  stackproof "$@""#,
    );
    let launcher = host.write_file("launcher", script);
    chmod(&launcher, 0o755);
    launcher
}

/// Declares only what cannot be discovered: a credential, the proofs and the channel.
fn write_drill_config(env: &TestEnv, subscriber: &NtfySubscriber, timing: &Timing) {
    let (settings, alerting, job_schedule) = match timing.is_default {
        true => ("", "", "every: 1m"),
        false => (SCALED_SETTINGS, "interval: 1s, group_wait: 1s,", "every: 5s, grace: 10s"),
    };
    let format_proof =
        |index| format!("  - {{id: site-{index}, http: {{url: 'http://127.0.0.1:8010/{index}'}}}}");
    let proxied_proofs = Vec::from_iter((0..PROXIED_PROOF_COUNT).map(format_proof)).join("\n");
    env.write_config(&format!(
        "docker: auto
vpn: off
services:
  app: {{}}
  qbittorrent: {{username: lab, password: '${{file:qbittorrent-password}}'}}
proofs:
  - {{id: blog-page, http: {{url: 'http://127.0.0.1:8001/'}}}}
  - {{id: photos-page, service: photos, http: {{url: /}}}}
  - {{id: shop-page, http: {{url: 'http://127.0.0.1:8008/'}}}}
  - {{id: proxied-app, depends_on: app, http: {{url: 'http://127.0.0.1:8080/'}}}}
  - {{id: secure-site, http: {{url: 'https://localhost:8443/', tls: {{ca_file: ca.crt}}}}}}
  - {{id: home-dns, dns: {{server: '{DNS_ADDRESS}', name: nas.lab}}}}
  - {{id: nightly-backup, heartbeat: {{token: backup-token, {job_schedule}}}}}
{proxied_proofs}
alerting: {{{alerting} external_url: '{EXTERNAL_URL}', channels: [{{ntfy: {{url: '{}'}}}}]}}
{settings}",
        subscriber.get_topic_url(Route::BuiltIn)
    ));
    chmod(&env.get_path("config.yml"), 0o600);
    chmod(&env.write_file("qbittorrent-password", TEST_SECRET), 0o600);
}

fn write_certificates(env: &TestEnv) {
    let mut authority_params = CertificateParams::default();
    authority_params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority_params.distinguished_name.push(DnType::CommonName, "Authority");
    let authority =
        CertifiedIssuer::self_signed(authority_params, KeyPair::generate().unwrap()).unwrap();
    env.write_file("ca.crt", authority.pem());
    for (name, expiry_year) in [("valid", 2200), ("expired", 2020)] {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::new(["localhost".into()]).unwrap();
        params.not_after = date_time_ymd(expiry_year, 1, 1);
        let certificate = params.signed_by(&key, &authority).unwrap();
        env.write_file(&format!("home/proxy/{name}.pem"), certificate.pem() + &key.serialize_pem());
    }
}

/// Starts Alertmanager and Prometheus on the example configurations.
fn start_prometheus_route(
    env: &TestEnv,
    subscriber: &NtfySubscriber,
    timing: &Timing,
) -> [ExternalProcess; 2] {
    for name in ["alertmanager.yml", "prometheus.yml"] {
        let mut config = fs::read_to_string(format!("{PROJECT_ROOT}/examples/{name}"))
            .unwrap()
            .replace("https://ntfy.example", &subscriber.get_server_url())
            .replace("https://healthchecks.example", &MockHttpServer::with_status(200).url())
            .replace("../rules", &format!("{PROJECT_ROOT}/rules"));
        if !timing.is_default {
            config = [": 2m", ": 30s", ": 10s", ": 5s"]
                .iter()
                .fold(config, |config, interval| config.replace(interval, ": 1s"));
        }
        env.write_file(name, config);
    }
    [
        (ALERTMANAGER_ADDRESS, "prometheus-alertmanager --config.file=alertmanager.yml --storage.path=alertmanager --cluster.listen-address="),
        (PROMETHEUS_ADDRESS, "prometheus --config.file=prometheus.yml --storage.tsdb.path=tsdb"),
    ]
    .map(|(address, command)| ExternalProcess::start(env, address.parse().unwrap(), &format!("{command} --web.listen-address=ADDRESS")))
}

/// Starts a job that sends heartbeats until the file `job-disabled` exists.
fn start_scheduled_job(env: &TestEnv) -> ChildGuard {
    let script = format!(
        "while sleep 2; do
           [ -e job-disabled ] || curl -s -o /dev/null -X POST -H 'Authorization: Bearer backup-token' http://{STACKPROOF_ADDRESS}/api/v1/heartbeats/nightly-backup
         done"
    );
    ChildGuard(
        Command::new("sh").args(["-c", &script]).current_dir(env.get_path("")).spawn().unwrap(),
    )
}
