//! The result of one check run for one finding.

use std::{borrow::Cow, fmt, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    AlertLevel, CheckState, FindingKey, Impact, MetricDescriptor, MetricSample, RepairAction,
    StateReason,
};

/// The three texts that every result other than a pass must have.
///
/// Values that change belong in `observed`. `remedy` becomes a metric label, so each distinct text
/// creates a new series.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    /// The observed facts.
    pub observed: String,
    /// The consequence for users.
    pub meaning: String,
    /// The action to take, with any command in backticks and quoted for a shell.
    pub remedy: String,
}

/// An alert level that the check confirms itself, because consecutive observations may have
/// different causes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConfirmedLevel {
    pub level: AlertLevel,
    /// The worst impact that contributes to `level`.
    pub impact: Option<Impact>,
    /// Whether a suppression lowers `level`.
    pub is_lowered: bool,
}

/// An alert level that applies only once its condition has lasted for `duration`.
#[derive(Clone, Copy, Debug)]
pub struct AlertDelay {
    /// The level after the delay.
    pub level: AlertLevel,
    /// The length of the delay.
    pub duration: Duration,
}

/// What one run of a liveness check observed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    /// The run finished before its timeout.
    Completed,
    /// The target did not respond before the timeout.
    TimedOut,
}

/// Details that are too large to store, and are built for each report that shows them.
#[derive(Clone)]
pub struct LazyDetails(pub Arc<dyn Fn() -> Map<String, Value> + Send + Sync>);

impl fmt::Debug for LazyDetails {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("LazyDetails")
    }
}

impl Serialize for LazyDetails {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0().serialize(serializer)
    }
}

/// A check state with its diagnosis and metric samples.
///
/// Only the constructors create one, so every state other than a pass has a remedy.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CheckResult {
    pub state: CheckState,
    /// Set for `unverified` and `skipped`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<StateReason>,
    pub observed: String,
    /// `None` for a pass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub meaning: Option<String>,
    /// `None` for a pass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
    /// Machine-readable values for the JSON report.
    pub details: Map<String, Value>,
    /// Additional details, which are not stored.
    #[serde(skip)]
    pub lazy_details: Option<LazyDetails>,
    /// Overrides the level that `FindingTracker` would confirm. In an inconclusive state, this can
    /// only lower the level.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confirmed: Option<ConfirmedLevel>,
    /// Findings whose warning or failure would explain this result, most likely first.
    pub possible_causes: Vec<FindingKey>,
    /// Metric samples to export. They are not stored, so a restart cannot export stale values.
    #[serde(skip)]
    pub samples: Vec<MetricSample>,
    /// The state to pass to the check's next run. `None` keeps the previous state.
    #[serde(skip)]
    pub persisted_state: Option<Arc<Value>>,
    /// Whether the result needs no confirmation by a second observation.
    #[serde(skip)]
    pub skips_confirmation: bool,
    /// Whether the cause is a network error, which the scheduler retries once.
    #[serde(skip)]
    pub is_network_failure: bool,
    /// When the data was collected, if before this run.
    #[serde(skip)]
    pub collected_at: Option<Timestamp>,
    /// The time until the result expires.
    #[serde(skip)]
    pub ttl: Option<Duration>,
    /// Log lines that follow `observed`. They are shown only to authenticated readers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log_excerpt: Option<String>,
    /// Whether an open alert stays open, although `reason` would normally end it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub holds_alert: bool,
    /// Whether it inhibits the alerts of dependent findings even if they are more severe.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub explains_any_level: bool,
    /// Replaces confirmation by a second observation with a delay.
    #[serde(skip)]
    pub alert_delay: Option<AlertDelay>,
    /// Set by the scheduler for liveness checks.
    #[serde(skip)]
    pub liveness: Option<Liveness>,
    /// The response time of the target, for the history.
    #[serde(skip)]
    pub latency: Option<Duration>,
    /// Liveness findings whose alert already reports this fault while they are unresponsive.
    #[serde(skip)]
    pub duplicates: Box<[FindingKey]>,
    /// The evidence that this pass lacks. If the finding has an onset, the pass becomes `unverified`.
    #[serde(skip)]
    pub missing_evidence: Option<&'static str>,
    /// The action that would fix this warning or failure.
    #[serde(skip)]
    pub repair: Option<Box<RepairAction>>,
}

impl CheckResult {
    /// The target works.
    pub fn pass(observed: impl Into<String>) -> Self {
        Self {
            state: CheckState::Pass,
            reason: None,
            observed: observed.into(),
            meaning: None,
            remedy: None,
            details: Map::new(),
            lazy_details: None,
            confirmed: None,
            possible_causes: Vec::new(),
            samples: Vec::new(),
            persisted_state: None,
            skips_confirmation: false,
            is_network_failure: false,
            collected_at: None,
            ttl: None,
            log_excerpt: None,
            holds_alert: false,
            explains_any_level: false,
            alert_delay: None,
            liveness: None,
            latency: None,
            duplicates: Box::default(),
            missing_evidence: None,
            repair: None,
        }
    }

    /// The target works, but is degraded or at risk.
    pub fn warn(diagnosis: Diagnosis) -> Self {
        Self::from_diagnosis(CheckState::Warn, None, diagnosis)
    }

    /// The target is broken.
    pub fn fail(diagnosis: Diagnosis) -> Self {
        Self::from_diagnosis(CheckState::Fail, None, diagnosis)
    }

    /// The state of the target could not be determined.
    pub fn unverified(reason: StateReason, diagnosis: Diagnosis) -> Self {
        Self::from_diagnosis(CheckState::Unverified, Some(reason), diagnosis)
    }

    /// The check does not apply, or a prerequisite is missing.
    pub fn skipped(reason: StateReason, diagnosis: Diagnosis) -> Self {
        Self::from_diagnosis(CheckState::Skipped, Some(reason), diagnosis)
    }

    /// The check itself has a bug.
    pub fn errored(diagnosis: Diagnosis) -> Self {
        Self::from_diagnosis(CheckState::Errored, None, diagnosis)
    }

    fn from_diagnosis(
        state: CheckState,
        reason: Option<StateReason>,
        diagnosis: Diagnosis,
    ) -> Self {
        let Diagnosis { observed, meaning, remedy } = diagnosis;
        Self { state, reason, meaning: Some(meaning), remedy: Some(remedy), ..Self::pass(observed) }
    }

    /// Converts the result to `unverified` with the same texts, for a check that cannot confirm the
    /// failure or only depends on the failed target.
    pub fn into_unverified(self, reason: StateReason) -> Self {
        Self {
            state: CheckState::Unverified,
            reason: Some(reason),
            is_network_failure: false,
            ..self
        }
    }

    /// Converts the result to `skipped` with the same texts.
    pub fn into_skipped(self, reason: StateReason) -> Self {
        Self { state: CheckState::Skipped, ..self.into_unverified(reason) }
    }

    /// Converts a failure that may be intentional to a warning. Appends `remedy_suffix` to the
    /// remedy.
    pub fn into_warning(self, meaning: &str, remedy_suffix: &str) -> Self {
        let remedy = self.remedy.as_ref().map(|remedy| format!("{remedy}. {remedy_suffix}"));
        Self { state: CheckState::Warn, meaning: Some(meaning.into()), remedy, ..self }
    }

    /// Adds findings whose warning or failure would explain this result.
    pub fn with_possible_causes(mut self, causes: impl IntoIterator<Item = FindingKey>) -> Self {
        self.possible_causes.extend(causes);
        self
    }

    /// Offers `action` to `repair`.
    pub fn with_repair(self, action: impl Into<Option<RepairAction>>) -> Self {
        Self { repair: action.into().map(Box::new), ..self }
    }

    /// Adds an entry to the report's `details`.
    pub fn with_detail(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.details.insert(name.to_owned(), value.into());
        self
    }

    /// Adds details that `build_details` computes for each report.
    pub fn with_lazy_details(
        self,
        build_details: impl Fn() -> Map<String, Value> + Send + Sync + 'static,
    ) -> Self {
        Self { lazy_details: Some(LazyDetails(Arc::new(build_details))), ..self }
    }

    pub fn with_confirmed_level(self, confirmed: ConfirmedLevel) -> Self {
        Self { confirmed: Some(confirmed), ..self }
    }

    /// Exports a sample with the finding's labels.
    pub fn with_metric(mut self, metric: &'static MetricDescriptor, value: f64) -> Self {
        self.samples.push(MetricSample { metric, labels: Vec::new(), value });
        self
    }

    /// Exports samples that have additional labels.
    pub fn with_metrics(mut self, samples: impl IntoIterator<Item = MetricSample>) -> Self {
        self.samples.extend(samples);
        self
    }

    pub fn with_latency(self, latency: Duration) -> Self {
        Self { latency: Some(latency), ..self }
    }

    /// Persists `state` for the next run. Each change causes a disk write.
    pub fn with_state(mut self, state: &impl Serialize) -> Self {
        self.persisted_state = serde_json::to_value(state).ok().map(Arc::new);
        self
    }

    /// Marks a result that cannot be observed again, or needs no confirmation.
    pub fn skip_confirmation(mut self) -> Self {
        self.skips_confirmation = true;
        self
    }

    /// Marks a network failure, which the scheduler retries once.
    pub fn retryable(mut self) -> Self {
        self.is_network_failure = true;
        self
    }

    /// Marks a result from stored data, so that repeating it does not count as a new observation.
    pub fn with_collected_at(mut self, collected_at: Timestamp) -> Self {
        self.collected_at = Some(collected_at);
        self
    }

    /// Schedules the next run after `ttl`, regardless of the check's interval.
    pub fn with_ttl(self, ttl: impl Into<Option<Duration>>) -> Self {
        Self { ttl: ttl.into(), ..self }
    }

    /// Separates `observed` from a log excerpt in a report.
    pub const LOG_EXCERPT_PREFIX: &str = ". Its log ends: ";

    /// Attaches log lines, unless `excerpt` is empty.
    pub fn with_log_excerpt(self, excerpt: String) -> Self {
        Self { log_excerpt: Some(excerpt).filter(|excerpt| !excerpt.is_empty()), ..self }
    }

    /// Returns `observed`, followed by any log excerpt.
    pub fn format_observed_with_log(&self) -> Cow<'_, str> {
        match &self.log_excerpt {
            Some(excerpt) => {
                format!("{}{}{excerpt}", self.observed, Self::LOG_EXCERPT_PREFIX).into()
            }
            None => self.observed.as_str().into(),
        }
    }

    /// Keeps an open alert open until the check runs again.
    pub fn with_alert_held(self) -> Self {
        Self { holds_alert: true, ..self }
    }

    /// Inhibits the alerts of dependent findings, regardless of their level.
    pub fn with_dependents_inhibited(self) -> Self {
        Self { explains_any_level: true, ..self }
    }

    /// Raises the level to `level` only once this result has lasted for `duration`.
    pub fn with_alert_delay(self, level: AlertLevel, duration: Duration) -> Self {
        Self { alert_delay: Some(AlertDelay { level, duration }), ..self }
    }

    /// Names the liveness findings that report the same fault while they are unresponsive.
    pub fn with_duplicates(self, duplicates: impl IntoIterator<Item = FindingKey>) -> Self {
        Self { duplicates: duplicates.into_iter().collect(), ..self }
    }

    /// Marks a pass that cannot end a fault. `missing_evidence` says what was not observed.
    pub fn with_missing_evidence(self, missing_evidence: impl Into<Option<&'static str>>) -> Self {
        Self { missing_evidence: missing_evidence.into().or(self.missing_evidence), ..self }
    }

    /// Converts a pass with missing evidence to `unverified`, for a finding that warned or failed.
    pub fn reject_unproven_recovery(self) -> Self {
        let Some(missing_evidence) =
            self.missing_evidence.filter(|_| self.state == CheckState::Pass)
        else {
            return self;
        };
        Self {
            observed: format!("{}. {missing_evidence}", self.observed),
            meaning: Some("The earlier fault has not been observed to be fixed".into()),
            remedy: Some("Wait for the next check. If the fault no longer applies, drop it with `stackproof forget`".into()),
            ..self.into_unverified(StateReason::Unavailable)
        }
    }

    /// Whether a suppression of some events lowers the level.
    pub fn is_lowered(&self) -> bool {
        self.confirmed.is_some_and(|confirmed| confirmed.is_lowered)
    }

    /// Whether the operator stopped the service or disabled the check, and the alert therefore ends.
    pub fn is_intentional(&self) -> bool {
        self.reason.is_some_and(StateReason::is_intentional) && !self.holds_alert
    }
}
