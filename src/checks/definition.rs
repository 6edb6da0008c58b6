//! The definition of a check: its id, schedule, triggers and planning function.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Job, PlanContext, ids};
use crate::{config::Config, model::FindingKey};

/// The definition of one check.
#[derive(Clone, Copy, Debug)]
pub struct Check {
    /// `category.name`.
    pub id: &'static str,
    /// What the check verifies, and how.
    pub description: &'static str,
    /// The time between runs. `None` uses the configuration's `interval`.
    pub interval: Option<Duration>,
    /// Selects the default timeout.
    pub timeout_class: TimeoutClass,
    /// What the check disrupts under `--disruptive`, and for how long.
    pub disruption: Option<&'static str>,
    /// Whether the check runs only under `--disruptive`.
    pub is_opt_in: bool,
    /// Whether the check plans jobs for discovered containers.
    pub needs_discovery: bool,
    /// The events that rerun the check before its interval has elapsed.
    pub triggers: &'static [Trigger],
    /// Whether a rerun after a Docker event waits for the service to start.
    pub waits_for_startup: bool,
    /// Builds the check's jobs. It performs no I/O.
    pub plan: fn(&PlanContext) -> Vec<Job>,
    /// Validates the state that the check stores. `None` if it stores none.
    pub state_validator: Option<StateValidator>,
}

/// Returns an error if the stored state of the finding with the given key cannot be deserialized.
pub type StateValidator = fn(&FindingKey, &Value) -> serde_json::Result<()>;

/// A `StateValidator` that accepts any `state` that deserializes to `T`.
pub fn validate_state<T: DeserializeOwned>(
    _: &FindingKey,
    state: &Value,
) -> serde_json::Result<()> {
    T::deserialize(state).map(drop)
}

/// Validates `state` with the check in `checks` that owns `key`.
pub fn validate_stored_state(
    checks: &[Check],
    key: &FindingKey,
    state: &Value,
) -> serde_json::Result<()> {
    let check = checks.iter().find(|check| check.id == &*key.check);
    let validator = check.and_then(|check| check.state_validator);
    validator.map_or(Ok(()), |validate| validate(key, state))
}

impl Check {
    /// Creates a non-disruptive check with the default interval and timeout.
    pub const fn new(
        id: &'static str,
        description: &'static str,
        plan: fn(&PlanContext) -> Vec<Job>,
    ) -> Self {
        Self {
            id,
            description,
            interval: None,
            timeout_class: TimeoutClass::Local,
            disruption: None,
            is_opt_in: false,
            needs_discovery: false,
            triggers: &[],
            waits_for_startup: true,
            plan,
            state_validator: None,
        }
    }

    /// Declares the type of the state that the check stores, which is validated when a store is
    /// opened or an export is imported.
    pub const fn with_state<T: DeserializeOwned>(self) -> Self {
        self.with_state_validator(validate_state::<T>)
    }

    /// Like `with_state`, for a check whose state type depends on the finding's key.
    pub const fn with_state_validator(self, validator: StateValidator) -> Self {
        Self { state_validator: Some(validator), ..self }
    }

    /// Sets a longer interval, for a check that is expensive or whose result seldom changes.
    pub const fn with_interval(self, interval: Duration) -> Self {
        Self { interval: Some(interval), ..self }
    }

    /// Selects `TimeoutClass::Disk`, which allows a disk to spin up.
    pub const fn with_disk_timeout(self) -> Self {
        Self { timeout_class: TimeoutClass::Disk, ..self }
    }

    /// Selects `TimeoutClass::Listing`.
    pub const fn with_listing_timeout(self) -> Self {
        Self { timeout_class: TimeoutClass::Listing, ..self }
    }

    /// Selects `TimeoutClass::Internet`.
    pub const fn with_internet_timeout(self) -> Self {
        Self { timeout_class: TimeoutClass::Internet, ..self }
    }

    /// Selects `TimeoutClass::Backup`.
    pub const fn with_backup_timeout(self) -> Self {
        Self { timeout_class: TimeoutClass::Backup, ..self }
    }

    /// Makes `doctor` run discovery before this check.
    pub const fn with_discovery(self) -> Self {
        Self { needs_discovery: true, ..self }
    }

    /// Reruns the check on each of `triggers`.
    pub const fn with_triggers(self, triggers: &'static [Trigger]) -> Self {
        Self { triggers, ..self }
    }

    /// Reruns the check immediately after a Docker event, because it does not contact the service.
    pub const fn without_startup_delay(self) -> Self {
        Self { waits_for_startup: false, ..self }
    }

    /// Whether `doctor` must run discovery before this check. Container labels can declare proofs.
    pub fn requires_discovery(&self) -> bool {
        self.needs_discovery || self.id.starts_with(ids::PROOF_PREFIX)
    }

    /// Makes the check run only under `--disruptive`. `description` states what it disrupts.
    pub const fn with_required_disruption(self, description: &'static str) -> Self {
        Self { is_opt_in: true, ..self.with_optional_disruption(description) }
    }

    /// Describes the additional work that the check does if `RunContext::allow_disruptive` is set.
    pub const fn with_optional_disruption(self, description: &'static str) -> Self {
        Self { disruption: Some(description), ..self }
    }

    /// Returns the check's interval in `config`, or else the longer of its default and the global
    /// `interval`.
    pub fn get_interval(&self, config: &Config) -> Duration {
        let default_interval = config.interval.0.max(self.interval.unwrap_or_default());
        config.get_schedule(self.id).interval.map_or(default_interval, |interval| interval.0)
    }

    /// Returns the check's timeout in `config`, or else that of its timeout class.
    pub fn get_timeout(&self, config: &Config) -> Duration {
        config
            .get_schedule(self.id)
            .timeout
            .map_or(self.timeout_class.get_default_timeout(), |timeout| timeout.0)
    }
}

/// An event that invalidates a check's results. An event of a container always reruns the jobs of
/// its service, and needs no trigger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    /// The connection to the Docker daemon was lost or restored.
    DaemonEvent,
    /// An image was pulled, built, tagged or removed.
    ImageEvent,
    /// A host sent a report or a log. Reruns the job whose subject is that host.
    HostReport,
    /// The suppressions or the LLM's classifications changed.
    ScoringChange,
    /// Store writes started or stopped failing.
    StoreStatus,
    /// Deliveries to a channel started or stopped failing. Reruns the job whose subject is that channel.
    ChannelStatus,
    /// The rules were evaluated for the first time, or the number of failing rules changed.
    RuleStatus,
}

/// The kind of operation that a check waits for, which determines its default timeout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeoutClass {
    /// One request to a program or a host.
    Local,
    /// Several attempts over the internet.
    Internet,
    /// A request for a long list.
    Listing,
    /// A filesystem operation.
    Disk,
    /// Reading a backup repository. A request that names the check waits for the whole timeout.
    Backup,
}

impl TimeoutClass {
    pub fn get_default_timeout(self) -> Duration {
        match self {
            Self::Local => Duration::from_secs(10),
            Self::Internet => Duration::from_mins(1),
            Self::Listing => Duration::from_mins(5),
            Self::Disk => Duration::from_mins(2),
            Self::Backup => Duration::from_hours(1),
        }
    }
}
