//! Applies the results of a completed run to the findings.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;

use super::{
    ConfirmationState, FindingRecord, FindingTracker,
    confirmation::Observation,
    list_limits::{self, build_unchecked_result},
    root_cause,
};
use crate::{
    model::{
        AlertLevel, CheckOutput, CheckResult, CheckState, CompletedRun, ConfirmedLevel,
        DisplayNames, FindingKey, FindingOptions, Liveness, Severity, StateReason, SubjectResult,
    },
    util::duration_between,
};

/// The maximum delay before rerunning after a first warning or failure, or while a service is starting.
const CONFIRMATION_DELAY: Duration = Duration::from_secs(20);
/// The maximum delay before rerunning after a first timeout, which has already taken several seconds.
const TIMEOUT_CONFIRMATION_DELAY: Duration = Duration::from_secs(5);
/// The maximum delay before retrying an infrequent check that timed out.
const TIMEOUT_RETRY_DELAY: Duration = Duration::from_mins(5);

/// A request to run a check before its next scheduled time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RerunRequest {
    /// Rerun this finding within the duration, because it warned, failed or was inconclusive.
    Confirm(FindingKey, Duration),
    /// Rerun this possible cause, because a finding that it could explain has changed state.
    Dependency(FindingKey),
    /// Rerun this finding, because a possible cause of it has improved.
    Dependent(FindingKey),
    /// Evaluate the alert rules immediately, because a suppression has changed a level.
    EvaluateRules,
}

#[derive(Clone, Copy)]
struct RunTiming {
    /// The start time on the monotonic clock.
    started_at: Instant,
    elapsed: Duration,
    /// The end time on the wall clock.
    finished_at: Timestamp,
}

impl FindingTracker {
    /// Updates the findings with the output of `completed_run`.
    pub fn apply_run(&mut self, completed_run: CompletedRun) {
        let CompletedRun {
            key,
            display_names,
            is_listing,
            output,
            started_at,
            elapsed,
            finished_at,
        } = completed_run;
        let timing = RunTiming { started_at, elapsed, finished_at };
        let known_subjects: Vec<_> =
            root_cause::list_matching_findings(&self.active, &key.get_wildcard_key())
                .take_while(|_| is_listing)
                .cloned()
                .collect();
        match output {
            CheckOutput::Single(result) => {
                // If the job lists subjects, a single result means that none of the known subjects was checked.
                for subject in known_subjects {
                    let display_names = subject.display_names.clone();
                    self.apply_result(
                        &subject.key,
                        display_names,
                        build_unchecked_result(&key, &result),
                        timing,
                    );
                }
                self.apply_result(&key, display_names, result, timing);
            }
            CheckOutput::Listing { items, summary, is_complete } => {
                let is_open = |item: &SubjectResult| {
                    self.active
                        .get(&key.get_item_key(&item.subject))
                        .is_some_and(|record| record.confirmation.onset().is_some())
                };
                let unverified_result = summary
                    .as_ref()
                    .filter(|_| !is_complete)
                    .map(|summary| build_unchecked_result(&key, summary));
                let (items, summary) = list_limits::limit_subjects(items, summary, is_open);
                let summary = if is_complete {
                    summary
                } else {
                    Some(list_limits::build_partial_summary(summary))
                };
                // The summary is applied first, because it may be the cause of the subjects' results.
                match summary {
                    Some(summary) => {
                        self.apply_result(&key, display_names.clone(), summary, timing)
                    }
                    None => self.remove_finding(key.clone()),
                }
                let mut listed_keys = BTreeSet::new();
                for item in items {
                    let item_key = key.get_item_key(item.subject);
                    let title = item.title.into();
                    self.apply_result(
                        &item_key,
                        DisplayNames { title, ..display_names.clone() },
                        item.result,
                        timing,
                    );
                    listed_keys.insert(item_key);
                }
                for absent in
                    known_subjects.iter().filter(|record| !listed_keys.contains(&record.key))
                {
                    match &unverified_result {
                        Some(unverified_result) => self.apply_result(
                            &absent.key,
                            absent.display_names.clone(),
                            unverified_result.clone(),
                            timing,
                        ),
                        None if is_complete => self.remove_finding(absent.key.clone()),
                        None => {}
                    }
                }
            }
        }
    }

    /// Returns the reruns required by the results applied since the last call.
    pub fn take_rerun_requests(&mut self) -> Vec<RerunRequest> {
        let improved_findings = std::mem::take(&mut self.improved_findings);
        if !improved_findings.is_empty() {
            let has_improved = |cause: &FindingKey| {
                improved_findings
                    .range(cause.get_lower_bound()..)
                    .next()
                    .is_some_and(|key| cause.matches(key))
            };
            let has_improved_cause = |record: &&Arc<FindingRecord>| {
                record.result.state != CheckState::Pass
                    && record.result.possible_causes.iter().any(has_improved)
            };
            let symptoms = self.active.values().filter(has_improved_cause);
            self.rerun_requests
                .extend(symptoms.map(|record| RerunRequest::Dependent(record.key.clone())));
        }
        std::mem::take(&mut self.rerun_requests)
    }

    /// Removes a finding that is absent from a complete listing.
    fn remove_finding(&mut self, key: FindingKey) {
        if self.active.remove(&key).is_some_and(|record| !record.is_pending()) {
            self.changed_findings.insert(key.clone());
            self.improved_findings.insert(key);
            self.has_transitions = true;
        }
    }

    /// Updates or creates the finding `key`, and queues the reruns that `result` requires.
    fn apply_result(
        &mut self,
        key: &FindingKey,
        display_names: DisplayNames,
        mut result: CheckResult,
        timing: RunTiming,
    ) {
        let mut shared_record = self.active.remove(key).unwrap_or_else(|| {
            FindingRecord::new_pending(
                key.clone(),
                display_names.clone(),
                self.ownership_policy.owner.clone(),
                timing.finished_at,
            )
            .into()
        });
        let record = Arc::make_mut(&mut shared_record);
        let previous_confirmation = record.confirmation.clone();
        if previous_confirmation.onset().is_some() {
            result = result.reject_unproven_recovery();
        }
        let has_state_changed =
            (result.state, result.reason) != (record.result.state, record.result.reason);
        self.has_transitions |= has_state_changed || !record.has_run();
        record.finished_at = Some(timing.started_at + timing.elapsed);
        if has_state_changed {
            record.changed_at = record.finished_at;
        }
        let previous_alert_status = record.get_alert_status();
        self.update_confirmation(record, &result, timing);
        let alert_limit = self.build_maintenance_test(timing.finished_at)(key)
            .then(|| previous_alert_status.limit_to(record.confirmation.get_alert_status()));
        let has_limit_changed =
            std::mem::replace(&mut record.alert_limit, alert_limit) != alert_limit;
        self.has_transitions |= record.confirmation != previous_confirmation;
        self.has_alert_changes |= record.get_alert_status() != previous_alert_status;
        record.update_problem(&display_names.title, &result);
        let previous_result = &record.result;
        let checked_at = result.collected_at.unwrap_or(timing.finished_at);
        if result.is_lowered() != previous_result.is_lowered() {
            self.rerun_requests.push(RerunRequest::EvaluateRules);
        }

        let could_explain =
            !record.is_pending() && record.get_causal_state().can_explain(CheckState::Unverified);
        if could_explain && result.state > previous_result.state {
            record.improved_at = Some(timing.started_at + timing.elapsed);
            self.improved_findings.insert(key.clone());
        }
        let rerun_delay =
            compute_rerun_delay(&previous_confirmation, &record.confirmation, &result, timing)
                .into_iter()
                .chain(result.ttl)
                .min();
        self.rerun_requests
            .extend(rerun_delay.map(|delay| RerunRequest::Confirm(key.clone(), delay)));
        if has_state_changed {
            self.request_cause_reruns(&result);
            if result.state != CheckState::Pass || !record.is_pending() {
                let check = &*key.check;
                let service = key.service.as_deref();
                let subject = key.subject.as_deref();
                tracing::info!(
                    check,
                    service,
                    subject,
                    observed = result.observed,
                    "{}",
                    result.state.as_str()
                );
            }
        }

        let check_state = result
            .persisted_state
            .take()
            .filter(|check_state| record.check_state.as_ref() != Some(check_state));
        if has_state_changed
            || has_limit_changed
            || check_state.is_some()
            || record.confirmation != previous_confirmation
            || result.possible_causes != previous_result.possible_causes
        {
            self.changed_findings.insert(key.clone());
        }
        record.check_state = check_state.or(record.check_state.take());
        record.display_names = display_names;
        record.result = result;
        record.checked_at = checked_at;
        record.elapsed = timing.elapsed;
        record.is_unsaved = true;
        if record.expire_acknowledgement() {
            self.changed_findings.insert(key.clone());
        }
        self.active.insert(key.clone(), shared_record);
    }

    /// Applies `result` to the onset and level of `record`, which still has its previous result.
    fn update_confirmation(
        &self,
        record: &mut FindingRecord,
        result: &CheckResult,
        timing: RunTiming,
    ) {
        let FindingRecord { key, confirmation, changed_at, .. } = record;
        let is_inhibited =
            |level| self.is_inhibited_by_cause(key, result, *changed_at, level, timing);
        if let Some(delay) = result.alert_delay {
            confirmation.observe_delayed(
                delay,
                result.state.is_warn_or_fail(),
                timing.finished_at,
                is_inhibited,
            );
            return;
        }
        confirmation.cancel_delay();

        let failure_threshold =
            self.policy.get_options(key).and_then(|options| options.failure_threshold);
        let failure_threshold =
            failure_threshold.unwrap_or(FindingOptions::DEFAULT_FAILURE_THRESHOLD);
        let is_repeated =
            result.collected_at == Some(record.checked_at) && result.state == record.result.state;
        match result.state.to_alert_level() {
            Some(severity)
                if result.skips_confirmation || result.confirmed.is_some() || !is_repeated =>
            {
                let immediate_confirmation = result
                    .skips_confirmation
                    .then(|| ConfirmedLevel { level: severity, ..ConfirmedLevel::default() });
                let observation = Observation {
                    severity,
                    at: timing.finished_at,
                    confirmed: result.confirmed.or(immediate_confirmation),
                    failure_threshold,
                };
                confirmation.observe(observation, is_inhibited);
            }
            None if result.is_intentional() => confirmation.clear_alert(),
            _ => result
                .confirmed
                .into_iter()
                .for_each(|confirmed| confirmation.lower_level(confirmed)),
        }
        if result.liveness == Some(Liveness::TimedOut) && result.state != CheckState::Fail {
            confirmation.observe_timeout(timing.finished_at, failure_threshold, || {
                is_inhibited(AlertLevel::Fail)
            });
        } else {
            confirmation.observe_completion(result.state.to_alert_level());
        }
    }

    /// Requests a rerun of each passing possible cause: it may have failed since, and should be
    /// detected before its symptom alerts.
    fn request_cause_reruns(&mut self, result: &CheckResult) {
        let is_passing = |key: &&FindingKey| {
            root_cause::list_matching_findings(&self.active, key)
                .all(|record| record.result.state == CheckState::Pass)
        };
        let possible_causes = result.possible_causes.iter().filter(is_passing);
        self.rerun_requests.extend(possible_causes.cloned().map(RerunRequest::Dependency));
    }

    /// Returns the severity of an alert at `level` about the finding `key`.
    fn cap_severity(&self, key: &FindingKey, level: AlertLevel) -> Severity {
        let severity =
            if level == AlertLevel::Fail { Severity::Critical } else { Severity::Warning };
        let max_severity = self.policy.get_options(key).and_then(|options| options.max_severity);
        severity.min(max_severity.unwrap_or(severity))
    }

    /// Whether a cause prevents the finding `key` from rising to `level`. `changed_at` is when the
    /// finding entered its current state.
    fn is_inhibited_by_cause(
        &self,
        key: &FindingKey,
        result: &CheckResult,
        changed_at: Option<Instant>,
        level: AlertLevel,
        timing: RunTiming,
    ) -> bool {
        let mut possible_causes =
            result.possible_causes.iter().filter_map(|cause_key| self.active.get(cause_key));
        let last_improved_at = possible_causes.clone().filter_map(|cause| cause.improved_at).max();
        let may_be_cause = |cause: &Arc<FindingRecord>| {
            // This run began before the cause cleared, so it observed the old fault.
            let has_just_cleared = cause.improved_at.is_some_and(|at| at > timing.started_at);
            // A hang takes a whole timeout to detect, so its symptoms appear first.
            let is_being_rechecked = self.ownership_policy.takes_ownership
                && !result.skips_confirmation
                && cause.result.liveness.is_some()
                && cause.result.state == CheckState::Pass
                && cause.finished_at < changed_at;
            // When a stopped stack starts, a service is `skipped` until its own check has rerun.
            let is_outdated_stop = cause.result.reason == Some(StateReason::Stopped)
                && cause.finished_at < last_improved_at;
            has_just_cleared
                || is_outdated_stop
                || is_being_rechecked
                || cause.result.reason == Some(StateReason::Starting)
        };
        let mut duplicates =
            result.duplicates.iter().filter_map(|duplicate_key| self.active.get(duplicate_key));
        let causal_state =
            if result.state.is_warn_or_fail() { result.state } else { CheckState::Fail };
        possible_causes.any(may_be_cause)
            || duplicates.any(|duplicate| duplicate.confirmation.is_unresponsive())
            || root_cause::find_root_cause(&self.active, key, result, causal_state).is_some_and(
                |root| {
                    ((root.confirmation.may_alert_at(level) || root.result.explains_any_level)
                        && self.cap_severity(&root.key, level) >= self.cap_severity(key, level))
                        || self.is_suppressed(&root.key, timing.finished_at)
                },
            )
    }
}

/// Returns the maximum delay before the finding's next run, regardless of the check's interval.
fn compute_rerun_delay(
    previous: &ConfirmationState,
    current: &ConfirmationState,
    result: &CheckResult,
    timing: RunTiming,
) -> Option<Duration> {
    let remaining_delay =
        result.alert_delay.and_then(|delay| current.get_remaining_delay(delay, timing.finished_at));
    if remaining_delay.is_some() {
        remaining_delay
    } else if current.has_timeouts() && !previous.has_timeouts() {
        Some(TIMEOUT_CONFIRMATION_DELAY)
    } else if current.last_severity() > previous.last_severity().max(current.level())
        || result.reason == Some(StateReason::Starting)
    {
        Some(CONFIRMATION_DELAY)
    } else if result.reason == Some(StateReason::Timeout) {
        Some(TIMEOUT_RETRY_DELAY)
    } else {
        // A new fault is likely to be fixed soon. Back off for an old fault, so that disks can
        // spin down, and for a slow listing, to limit the load on its server.
        let onset = current.onset().filter(|_| result.state.is_warn_or_fail())?;
        Some(
            (duration_between(onset, timing.finished_at) / 4)
                .max(Duration::from_mins(1))
                .max(timing.elapsed * 30),
        )
    }
}
