//! Fixtures for the unit tests of checks.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::{sync::watch, time::Instant};

use super::{
    PlanContext, RunContext, SharedResources,
    target::{api::ApiTarget, service::ServiceTarget},
};
use crate::{
    checks::target::host::HostTarget,
    client::docker::DockerClient,
    config::LoadedConfig,
    config_types::DockerEndpoint,
    fleet::HostRecord,
    model::{CheckResult, FindingKey},
};

/// The time of every test run: 2027-01-15 08:00 UTC.
pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

pub fn build_plan_context(config_yaml: &str) -> PlanContext {
    PlanContext::from_config(LoadedConfig::parse("/config.yml".as_ref(), config_yaml, &[]).unwrap())
}

pub fn build_resources() -> Arc<SharedResources> {
    Arc::new(SharedResources {
        state_dir: "/state".into(),
        command_prefix: "stackproof".into(),
        hostname: "host".into(),
        store_status: watch::channel(Ok(())).1,
        alerting: watch::channel(Default::default()).1,
        docker: DockerClient::new(DockerEndpoint::Off).into(),
        sessions: Default::default(),
        disruption_locks: Default::default(),
        suppressions: watch::channel(Default::default()).1,
        classifier: Default::default(),
        fleet: Default::default(),
        path_executor: Default::default(),
        clock: Default::default(),
    })
}

/// Returns the context of a scheduled run at `NOW`, with no stored state.
pub fn build_run_context() -> RunContext {
    RunContext {
        resources: build_resources(),
        key: FindingKey::new("test.check"),
        now: NOW,
        is_on_demand: false,
        is_named: false,
        is_forced: false,
        allow_disruptive: false,
        deadline: Instant::now() + Duration::from_secs(10),
        connect_timeout: Duration::from_secs(4),
        states: Default::default(),
    }
}

/// Returns a declared service `id`, with a URL and no container.
pub fn build_service_target(id: &str) -> ServiceTarget {
    let stack =
        build_plan_context(&format!("services: {{{id}: {{url: 'http://127.0.0.1:1'}}}}")).stack;
    ServiceTarget::new(&stack.services[id], &stack)
}

/// Returns a declared service whose id and kind are `kind`.
pub fn build_api_target(kind: &str) -> ApiTarget {
    let config_yaml = format!("services: {{{kind}: {{kind: {kind}, url: 'http://127.0.0.1:1'}}}}");
    let stack = build_plan_context(&config_yaml).stack;
    ApiTarget::new(&stack.services[kind], &stack).unwrap()
}

/// Asserts the state, written as `fail` or `unverified/timeout`, and a fragment of `observed`.
#[track_caller]
pub fn assert_result(result: &CheckResult, expected_state: &str, expected_text: &str) {
    let reason = result.reason.map(|reason| format!("/{}", reason.as_str())).unwrap_or_default();
    let state = format!("{}{reason}", result.state.as_str());
    assert!(
        state == expected_state && result.observed.contains(expected_text),
        "expected {expected_state} with {expected_text:?}, got {state} with {:?}",
        result.observed
    );
}

/// Returns the remote host `pc`. `settings` are further entries of its YAML mapping.
pub fn build_host_target(settings: &str) -> HostTarget {
    let token = "0123456789abcdefghijklmnopqrstuv";
    let config_yaml = format!("reliability: {{hosts: {{pc: {{token: {token}, {settings}}}}}}}");
    HostTarget::list_declared(&build_plan_context(&config_yaml)).next().unwrap()
}

/// Returns the record of a host that reported `snapshot`, `age` before `NOW`.
pub fn build_host_record(snapshot: &serde_json::Value, age: Duration) -> HostRecord {
    let report =
        serde_json::json!({"agent_id": "pc", "collected_at": NOW - age, "snapshot": snapshot});
    HostRecord::default()
        .ingest_report("pc", &report, &Default::default(), NOW - age)
        .unwrap()
        .host
        .unwrap()
}
