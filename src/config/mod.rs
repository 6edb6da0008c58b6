//! The sections of the configuration file, and their loading and validation. Shared value types,
//! secrets and the YAML parser are in `config_types`.
//!
//! Doc comments on the types and fields are also their descriptions in the JSON Schema.

mod alerting;
mod backup;
mod file_patterns;
mod finding_policy;
mod include;
mod label_proof;
mod load;
mod maintenance;
mod plugin;
mod proof;
mod redacted;
mod reliability;
mod repair;
mod rule_loader;
mod service;
mod status_page;
mod storage;
mod validate;
mod vpn;
pub mod web;

use std::{collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    config_types::{
        ConfigDuration, DockerEndpoint, Id, Secret,
        scalars::{OneOrMore, deserialize_one_or_more},
    },
    model::{FindingFilter, FindingKey},
};

pub use self::{
    alerting::{AlertingConfig, IssueTrackerConfig, IssueTrackerKind},
    backup::BackupConfig,
    file_patterns::expand_glob,
    finding_policy::{CustomLabelName, FindingPolicy},
    label_proof::parse_label_proof,
    load::{ConfigSource, LoadedConfig},
    maintenance::MaintenanceWindow,
    plugin::{Plugin, PluginSource, Plugins},
    proof::{
        Argv, Comparison, DnsProof, ExecutionLocation, ExpectedText, FileExpectation, FileProof,
        HeartbeatProof, HttpExpectation, HttpProof, IcmpExpectation, IcmpProof, LatencyLimits,
        PartialHostPort, Proof, ProofKind, RequestUrl, RunProof, TcpProof, TlsProof,
    },
    redacted::dump_redacted_config,
    reliability::{ClassificationRule, LlmApi, LlmConfig, ReliabilityConfig, ReportingHost},
    repair::REPAIRABLE_CHECK_IDS,
    repair::RepairConfig,
    service::{Exposure, ServiceConfig},
    status_page::PublicStatusPageConfig,
    storage::{DirectoryPath, HardLinkPair, StorageConfig},
    validate::validate,
    vpn::{PortSource, VpnConfig},
};

/// The stackproof configuration. Every key is optional.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(title = "stackproof configuration", extend("patternProperties" = {"^x-": true}))]
pub struct Config {
    /// Paths or globs of files with more `proofs`, `services`, `storage`, channels and maintenance windows.
    #[serde(deserialize_with = "deserialize_one_or_more")]
    #[schemars(with = "OneOrMore<String>", skip_serializing)]
    pub include: Vec<String>,
    /// The interval of inexpensive checks. Expensive checks have longer defaults. Default: 30s.
    pub interval: ConfigDuration,
    /// The Docker endpoint: `auto`, `off`, a socket path, or a `unix://` or `tcp://` URL.
    pub docker: DockerEndpoint,
    /// Intervals and timeouts, by category or check id. A check's entry overrides its category's.
    pub checks: BTreeMap<String, ScheduleConfig>,
    /// The directories that the stack depends on.
    pub storage: Vec<StorageConfig>,
    /// The services, by id.
    pub services: BTreeMap<Id, ServiceConfig>,
    /// Overrides for the discovered VPN settings. `off` declares that no VPN is expected.
    #[serde(deserialize_with = "vpn::deserialize_vpn_or_off")]
    #[schemars(with = "vpn::VpnOrOff")]
    pub vpn: VpnConfig,
    /// Event log and disk monitoring of this host and of reporting hosts.
    pub reliability: ReliabilityConfig,
    /// The restic and Borg repositories to check.
    pub backups: Vec<BackupConfig>,
    /// User-defined proofs.
    pub proofs: Vec<Proof>,
    /// Plugin directories or files.
    pub plugins: Vec<PluginSource>,
    /// The built-in rule engine and its notification channels.
    pub alerting: AlertingConfig,
    /// Automatic repairs.
    pub repair: RepairConfig,
    /// The history of incidents, events and uptime.
    pub history: HistoryConfig,
    /// How long the onset of a finding is retained after its removal from the configuration. Default: 1d.
    pub forget_after: ConfigDuration,
    /// How long a container may be stopped before an alert fires. Default: 5m.
    pub stop_grace: ConfigDuration,
    /// The public status page for users of the services.
    #[serde(rename = "household")]
    pub public_status_page: PublicStatusPageConfig,
    /// Public host names of `serve`, such as `nas.example.com`. Other names are rejected unless
    /// basic auth or TLS is configured.
    pub allowed_hosts: Vec<Id>,
    /// The bearer token for HTTP write requests. If unset, writes are rejected.
    pub api_token: Option<Secret>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            include: Vec::new(),
            interval: ConfigDuration(Duration::from_secs(30)),
            docker: DockerEndpoint::Auto,
            checks: BTreeMap::new(),
            storage: Vec::new(),
            services: BTreeMap::new(),
            vpn: VpnConfig::default(),
            reliability: ReliabilityConfig::default(),
            backups: Vec::new(),
            proofs: Vec::new(),
            plugins: Vec::new(),
            alerting: AlertingConfig::default(),
            repair: RepairConfig::default(),
            history: HistoryConfig::default(),
            forget_after: ConfigDuration(Duration::from_hours(24)),
            stop_grace: ConfigDuration(Duration::from_mins(5)),
            public_status_page: PublicStatusPageConfig::default(),
            allowed_hosts: Vec::new(),
            api_token: None,
        }
    }
}

impl Config {
    /// Returns each heartbeat proof with the key of its finding.
    pub fn list_heartbeats(&self) -> impl Iterator<Item = (FindingKey, &HeartbeatProof)> {
        let heartbeats =
            self.proofs.iter().filter_map(|proof| Some((proof, proof.heartbeat.as_deref()?)));
        heartbeats.map(|(proof, heartbeat)| {
            (proof.get_finding_key(proof.service.as_deref(), None), heartbeat)
        })
    }

    /// Returns the configured interval and timeout of `check`.
    pub fn get_schedule(&self, check: &str) -> ScheduleConfig {
        // A check id sorts after its category, so the later entry is the more specific.
        let entries =
            self.checks.iter().filter(|(name, _)| FindingFilter::matches_check_name(name, check));
        entries.fold(ScheduleConfig::default(), |general, (_, specific)| ScheduleConfig {
            interval: specific.interval.or(general.interval),
            timeout: specific.timeout.or(general.timeout),
        })
    }
}

/// The history of incidents, events and uptime.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct HistoryConfig {
    /// How long the history is retained. Default: 400d.
    pub retention: ConfigDuration,
}

impl Default for HistoryConfig {
    fn default() -> Self {
        Self { retention: ConfigDuration(Duration::from_hours(400 * 24)) }
    }
}

/// The interval and timeout of a check.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScheduleConfig {
    /// The interval between runs under `serve`.
    pub interval: Option<ConfigDuration>,
    /// The timeout of one run.
    pub timeout: Option<ConfigDuration>,
}

/// Returns the JSON Schema of the configuration file, for editors.
pub fn generate_schema() -> schemars::Schema {
    schemars::generate::SchemaSettings::draft07().into_generator().into_root_schema_for::<Config>()
}

#[cfg(test)]
mod tests;
