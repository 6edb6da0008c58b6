//! Jobs, and the contexts in which checks plan and run them.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{sync::watch, time::Instant};

use super::DisruptionLocks;
use crate::{
    client::{docker::DockerClient, services::Sessions},
    config::{LatencyLimits, LoadedConfig, ScheduleConfig},
    discovery::Stack,
    eventlog::llm::Classifier,
    fleet::Fleet,
    model::{AlertingStatus, CheckOutput, CheckResult, FindingKey, Suppression},
    store::WriteStatus,
    system::{PerPathExecutor, clock::Clock, mounts, write_test},
    util::compute_fingerprint,
};

/// The inputs to planning.
#[derive(Clone)]
pub struct PlanContext {
    pub loaded_config: Arc<LoadedConfig>,
    /// The local host name.
    pub hostname: Arc<str>,
    /// The mount points of the host's non-virtual filesystems.
    pub filesystems: Vec<PathBuf>,
    /// The declared and discovered services.
    pub stack: Arc<Stack>,
    /// The web configuration's files that hold secrets.
    pub web_secret_files: Vec<PathBuf>,
    /// The configuration, rule and web configuration files that are not empty.
    pub populated_files: BTreeSet<PathBuf>,
    /// The findings with an onset or stored state, whose jobs must outlive their source.
    /// It is set only while a plan is being built.
    pub stored_findings: Vec<StoredFinding>,
}

/// The part of a stored finding that planning reads.
#[derive(Clone)]
pub struct StoredFinding {
    pub key: FindingKey,
    pub title: Arc<str>,
    /// The state that its check stored.
    pub state: Option<Arc<Value>>,
}

impl PlanContext {
    /// Builds a context from `loaded_config`, the host name and the mount table.
    pub fn from_config(loaded_config: LoadedConfig) -> Self {
        // If the mount table cannot be read, the check of `/` reports that.
        let mut plan_context = Self {
            stack: Stack::from_config(&loaded_config).into(),
            loaded_config: loaded_config.into(),
            hostname: nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into(),
            filesystems: vec!["/".into()],
            web_secret_files: Vec::new(),
            populated_files: BTreeSet::new(),
            stored_findings: Vec::new(),
        };
        plan_context.refresh_filesystems();
        plan_context
    }

    /// Rereads the mount table, unless `storage` is configured. Keeps the previous value on an
    /// error.
    pub fn refresh_filesystems(&mut self) {
        if self.loaded_config.config.storage.is_empty()
            && let Ok(table) = mounts::read_host_mount_table()
        {
            self.filesystems = mounts::list_data_filesystems(&table);
        }
    }

    /// Whether `other` has the same `loaded_config` allocation, filesystems and file lists. `stack`
    /// is not compared.
    pub fn has_same_config_and_paths(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.loaded_config, &other.loaded_config)
            && self.filesystems == other.filesystems
            && self.web_secret_files == other.web_secret_files
            && self.populated_files == other.populated_files
    }
}

/// The handles that all runs share for the lifetime of the process.
pub struct SharedResources {
    pub state_dir: PathBuf,
    /// The command prefix with which a remedy invokes stackproof on the same state directory.
    pub command_prefix: String,
    pub hostname: String,
    /// The result of the last store write.
    pub store_status: watch::Receiver<WriteStatus>,
    /// The status of rule evaluation and notification delivery.
    pub alerting: watch::Receiver<AlertingStatus>,
    pub docker: Arc<DockerClient>,
    /// The sessions and caches of the service API clients.
    pub sessions: Sessions,
    /// The locks of disruptive checks.
    pub disruption_locks: DisruptionLocks,
    /// The active suppressions.
    pub suppressions: watch::Receiver<Arc<[Suppression]>>,
    /// Classifies log patterns with an LLM.
    pub classifier: Arc<Classifier>,
    /// The reports and heartbeats received from remote hosts and jobs.
    pub fleet: Arc<Fleet>,
    /// Runs blocking filesystem calls.
    pub path_executor: PerPathExecutor,
    /// The wall clock, with jump detection.
    pub clock: Clock,
}

type RunFunction = dyn Fn(RunContext) -> BoxFuture<'static, CheckOutput> + Send + Sync;

/// One check on one target: the unit of scheduling, timeouts and fault isolation.
pub struct Job {
    /// The key of the job's finding, or of its listing.
    pub key: FindingKey,
    /// The finding's title.
    pub title: String,
    /// Whether the job returns a list of subjects.
    pub is_listing: bool,
    /// The interval and timeout configured for this job alone.
    pub schedule: ScheduleConfig,
    /// The minimum time between runs, unless an interval is configured.
    pub min_interval: Duration,
    /// How long a stored result remains valid.
    pub max_result_age: Duration,
    /// Whether a change to any container invalidates the result.
    pub spans_containers: bool,
    /// The findings that would explain an `unverified` result. The job also receives their states.
    pub prerequisites: Box<[FindingKey]>,
    /// The findings that `depends_on` in the configuration names as possible causes.
    pub depends_on: Box<[FindingKey]>,
    /// More possible causes, which are known only once the job has run.
    pub late_dependencies: Option<Arc<OnceLock<Vec<FindingKey>>>>,
    /// Other findings whose states the job receives.
    pub state_source_keys: Box<[FindingKey]>,
    /// Checks for which the job receives the state of every finding.
    pub state_source_checks: &'static [&'static str],
    /// Whether the job also runs whenever a job that reads its state runs, to persist the data
    /// that both collect.
    pub persists_shared_state: bool,
    /// Whether consecutive timeouts mean that its target is down.
    pub is_liveness: bool,
    /// The findings that would explain a timeout, if not those in `prerequisites`.
    pub timeout_causes: Box<[FindingKey]>,
    /// The latency limits that the operator declared. They also apply to a timeout.
    pub latency_limits: LatencyLimits,
    /// Whether the listing contains every object, healthy or not, instead of only faults. A subject
    /// that is absent from it was removed, not fixed.
    pub lists_objects: bool,
    run: Box<RunFunction>,
}

impl Job {
    /// Creates a job that calls `run` with `input` on each run.
    pub fn new<T, F>(
        key: FindingKey,
        title: impl Into<String>,
        input: T,
        run: fn(Arc<T>, RunContext) -> F,
    ) -> Self
    where
        T: Send + Sync + 'static,
        F: Future<Output: Into<CheckOutput>> + Send + 'static,
    {
        let input = Arc::new(input);
        let run = Box::new(move |context| run(input.clone(), context).map(Into::into).boxed());
        Self {
            key,
            title: title.into(),
            is_listing: false,
            schedule: ScheduleConfig::default(),
            min_interval: Duration::ZERO,
            max_result_age: Duration::ZERO,
            spans_containers: false,
            prerequisites: Box::default(),
            depends_on: Box::default(),
            late_dependencies: None,
            state_source_keys: Box::default(),
            state_source_checks: &[],
            persists_shared_state: false,
            is_liveness: false,
            timeout_causes: Box::default(),
            latency_limits: LatencyLimits::default(),
            lists_objects: false,
            run,
        }
    }

    /// Creates a job that always returns `result`.
    pub fn from_result(key: FindingKey, title: impl Into<String>, result: CheckResult) -> Self {
        Self::new(key, title, result, |result, _| async move { CheckResult::clone(&result) })
    }

    /// Marks a job that returns a list of subjects.
    pub fn with_listing(self) -> Self {
        Self { is_listing: true, ..self }
    }

    /// Marks a job that lists every object, healthy or not. See `lists_objects`.
    pub fn with_object_listing(self) -> Self {
        Self { lists_objects: true, ..self.with_listing() }
    }

    /// Sets whether consecutive timeouts mean that its target is down.
    pub fn with_liveness(self, is_liveness: bool) -> Self {
        Self { is_liveness, ..self }
    }

    /// Sets the keys of the findings that would explain a timeout.
    pub fn with_timeout_causes(self, causes: impl IntoIterator<Item = FindingKey>) -> Self {
        Self { timeout_causes: causes.into_iter().collect(), ..self }
    }

    /// Sets the latency limits that the operator declared.
    pub fn with_latency_limits(self, latency_limits: LatencyLimits) -> Self {
        Self { latency_limits, ..self }
    }

    pub fn with_prerequisites(self, prerequisites: impl IntoIterator<Item = FindingKey>) -> Self {
        Self { prerequisites: prerequisites.into_iter().collect(), ..self }
    }

    pub fn with_dependencies(self, depends_on: Vec<FindingKey>) -> Self {
        Self { depends_on: depends_on.into(), ..self }
    }

    /// Adds the stored states of the findings `keys` to `RunContext::states`.
    pub fn with_state_from(self, keys: impl IntoIterator<Item = FindingKey>) -> Self {
        Self { state_source_keys: keys.into_iter().collect(), ..self }
    }

    /// Adds the stored state of every finding of `check_ids` to `RunContext::states`.
    pub fn with_state_from_checks(self, check_ids: &'static [&'static str]) -> Self {
        Self { state_source_checks: check_ids, ..self }
    }

    pub fn with_shared_state_persistence(self, persists_shared_state: bool) -> Self {
        Self { persists_shared_state, ..self }
    }

    /// Marks a job whose result is invalidated by a change to any container.
    pub fn with_rerun_on_container_change(self) -> Self {
        Self { spans_containers: true, ..self }
    }

    /// Raises `min_interval`, for a job that is more expensive than the others of its check.
    pub fn with_min_interval(self, min_interval: Duration) -> Self {
        Self { min_interval: min_interval.max(self.min_interval), ..self }
    }

    /// Sets the age up to which a stored result is not stale.
    pub fn with_max_result_age(self, max_result_age: Duration) -> Self {
        Self { max_result_age, ..self }
    }

    /// Overrides the check's interval and timeout.
    pub fn with_schedule(self, schedule: ScheduleConfig) -> Self {
        Self { schedule, ..self }
    }

    /// Starts one run.
    pub fn run(&self, context: RunContext) -> BoxFuture<'static, CheckOutput> {
        (self.run)(context)
    }
}

/// Persisted check states, each with the key of its finding.
pub type CheckStates = Arc<[(FindingKey, Arc<Value>)]>;

/// The inputs to one run.
#[derive(Clone)]
pub struct RunContext {
    pub resources: Arc<SharedResources>,
    pub key: FindingKey,
    /// The start time of the run.
    pub now: Timestamp,
    /// Whether a user requested this run, in which case caches are bypassed.
    pub is_on_demand: bool,
    /// Whether the request named this check or its category.
    pub is_named: bool,
    /// Whether the request named this check and service, which permits an attempt that risks a
    /// lockout.
    pub is_forced: bool,
    /// Whether the request has `--disruptive`.
    pub allow_disruptive: bool,
    /// When the scheduler cancels the run.
    pub deadline: Instant,
    /// The timeout for opening a connection. It leaves time for one retry.
    pub connect_timeout: Duration,
    /// The stored states of this job, its prerequisites and its state sources.
    pub states: CheckStates,
}

impl RunContext {
    /// Returns the state that this job stored on its previous run.
    pub fn load_state<T: DeserializeOwned>(&self) -> Option<T> {
        self.load_state_for(&self.key)
    }

    /// Returns the stored state of the finding `key`, if it is in `states`.
    pub fn load_state_for<T: DeserializeOwned>(&self, key: &FindingKey) -> Option<T> {
        let (_, state) = self.states.iter().find(|(owner, _)| owner == key)?;
        // `Check::with_state` validated it on load, so this fails only for an undeclared type.
        T::deserialize(&**state)
            .inspect_err(|error| {
                tracing::error!(check = &*key.check, %error, "stored check state has an unexpected type");
            })
            .ok()
    }

    /// Returns the instant at one third of the remaining time, when resumable work should stop.
    pub fn get_soft_deadline(&self) -> Instant {
        let now = Instant::now();
        now + self.deadline.saturating_duration_since(now) / 3
    }

    /// Returns a temporary file name that is unique to this job, host and state directory.
    pub fn build_temp_file_name(&self) -> String {
        let SharedResources { hostname, state_dir, .. } = &*self.resources;
        let owner = compute_fingerprint([hostname, &*state_dir.to_string_lossy(), &self.key.id()]);
        format!("{}{owner}", write_test::TEMP_FILE_PREFIX)
    }
}
