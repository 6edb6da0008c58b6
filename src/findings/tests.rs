//! Tests of confirmation, root causes, listings and retention.

use std::time::Instant;

use proptest::prelude::*;

use super::*;
use crate::{
    checks::{Check, Job, PlanContext},
    config::LoadedConfig,
    config_types,
    model::{
        AlertLevel, CheckOutput, CheckResult,
        CheckState::{self, *},
        CompletedRun, Diagnosis, DisplayNames, Liveness, StateReason, SubjectResult,
    },
    store::Changes,
};

/// One listing job for each declared service.
const CHECK: Check = Check::new("test.it", "", |plan_context| {
    let build_job = |id: &config_types::Id| {
        Job::new(build_key(id), "It", (), |_, _| async { build_result(Pass) }).with_listing()
    };
    plan_context.loaded_config.config.services.keys().map(build_job).collect()
});

fn build_key(service: &str) -> FindingKey {
    FindingKey::new("test.it").with_service(service)
}

fn build_diagnosis() -> Diagnosis {
    Diagnosis { observed: "o".into(), meaning: "m".into(), remedy: "r".into() }
}

fn build_result(state: CheckState) -> CheckResult {
    match state {
        Pass => CheckResult::pass("o"),
        Warn => CheckResult::warn(build_diagnosis()),
        Fail => CheckResult::fail(build_diagnosis()),
        Errored => CheckResult::errored(build_diagnosis()),
        Unverified => CheckResult::unverified(StateReason::Unavailable, build_diagnosis()),
        Skipped => CheckResult::skipped(StateReason::NotConfigured, build_diagnosis()),
    }
}

/// A tracker with a simulated store, and a clock that advances ten seconds per run.
struct Fixture {
    tracker: FindingTracker,
    store: Changes,
    start: Instant,
    seconds: u64,
}

impl Fixture {
    fn new() -> Self {
        let mut fixture = Self {
            tracker: FindingTracker::default(),
            store: Changes::new(),
            start: Instant::now(),
            seconds: 0,
        };
        fixture.configure("/c.yml", "a, b, c");
        fixture
    }

    fn now(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH + Duration::from_secs(self.seconds)
    }

    /// Sets a plan owned by `file`, with one job for each of the comma-separated `services`.
    fn configure(&mut self, file: &str, services: &str) {
        let text = format!("services: {{{}}}", services.replace(',', ": {},") + ": {}");
        let plan_context =
            PlanContext::from_config(LoadedConfig::parse(file.as_ref(), &text, &[]).unwrap());
        let ownership_policy = OwnershipPolicy {
            owner: file.into(),
            takes_ownership: false,
            retention: Duration::from_hours(1),
        };
        self.tracker.set_plan(&Plan::new(&[CHECK], &plan_context), ownership_policy, self.now());
    }

    /// Returns the number of records written.
    fn save(&mut self) -> usize {
        let changes = self.tracker.take_changes();
        self.store.extend(changes.clone());
        changes.len()
    }

    fn kill_and_restart(&mut self) {
        self.save();
        self.tracker = FindingTracker::default();
        for (key, value) in &self.store {
            assert!(value.as_ref().is_none_or(|value| self.tracker.restore_record(
                key,
                value.as_bytes(),
                &[]
            )));
        }
        self.configure("/c.yml", "a, b, c");
    }

    /// Advances the clock, and applies a run that started at `start_seconds`.
    fn run_since(&mut self, start_seconds: u64, service: &str, output: impl Into<CheckOutput>) {
        self.seconds += 10;
        self.tracker.apply_run(CompletedRun {
            is_listing: true,
            key: build_key(service),
            display_names: DisplayNames { title: "It".into(), service_name: None },
            output: output.into(),
            started_at: self.start + Duration::from_secs(start_seconds),
            elapsed: Duration::from_secs(self.seconds - start_seconds),
            finished_at: self.now(),
        });
    }

    fn run(&mut self, service: &str, output: impl Into<CheckOutput>) {
        self.run_since(self.seconds + 1, service, output);
    }

    fn run_twice(&mut self, service: &str, result: CheckResult) {
        self.run(service, result.clone());
        self.run(service, result);
    }

    fn run_listing(&mut self, subjects: &[(&str, CheckState)], is_complete: bool) {
        let build_item = |&(subject, state): &(&str, _)| SubjectResult {
            subject: subject.into(),
            title: "It".into(),
            result: build_result(state),
        };
        self.run(
            "a",
            CheckOutput::Listing {
                items: subjects.iter().map(build_item).collect(),
                summary: None,
                is_complete,
            },
        );
    }

    /// Suppresses the findings of `service`, and returns the suppression id.
    fn suppress(&mut self, service: &str, duration: Option<Duration>) -> String {
        let category_suppression =
            Suppression::new(Some("test".into()), "why".into(), self.now(), duration);
        let suppression = Suppression { service: Some(service.into()), ..category_suppression };
        self.tracker.add_suppression(suppression.clone());
        suppression.id()
    }

    fn find(&self, key: &FindingKey) -> Option<Finding> {
        self.tracker
            .take_snapshot(self.now())
            .findings
            .into_iter()
            .find(|finding| finding.record.key == *key)
    }

    fn get_level(&self, service: &str) -> AlertLevel {
        self.find(&build_key(service)).unwrap().level()
    }

    fn get_onset(&self, service: &str) -> Option<Timestamp> {
        self.find(&build_key(service)).unwrap().record.confirmation.onset()
    }

    fn get_cause(&self, service: &str) -> Option<FindingKey> {
        self.find(&build_key(service)).unwrap().cause.map(|cause| cause.key.clone())
    }
}

fn build_result_with_cause(state: CheckState, cause: &str) -> CheckResult {
    build_result(state).with_possible_causes([build_key(cause)])
}

#[test]
fn take_changes_steady_state_returns_nothing() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.save(), 0);
    fixture.run_twice("a", build_result(Fail));
    fixture.run("b", CheckResult::pass("3 ms").with_state(&1));
    assert_eq!(fixture.save(), 2);
    fixture.run("a", build_result(Fail));
    fixture.run("b", CheckResult::pass("4 ms").with_state(&1));
    assert_eq!(fixture.save(), 0);
}

#[test]
fn rerun_delay_persistent_failure_increases() {
    let mut fixture = Fixture::new();
    // Each run takes 9 s, so the backoff of 30 times the duration exceeds the one-minute minimum.
    for (skipped_seconds, expected_delay) in [(0, 20), (0, 270), (3980, 1000)] {
        fixture.seconds += skipped_seconds;
        fixture.run("a", build_result(Fail));
        assert_eq!(
            fixture.tracker.take_rerun_requests(),
            [RerunRequest::Confirm(build_key("a"), Duration::from_secs(expected_delay))]
        );
    }
}

#[test]
fn level_final_result_rises_without_confirmation() {
    let mut fixture = Fixture::new();
    fixture.run("a", build_result(Fail).skip_confirmation());
    assert_eq!(fixture.get_level("a"), AlertLevel::Fail);
}

#[test]
fn level_repeated_cached_result_stays_unconfirmed() {
    let mut fixture = Fixture::new();
    fixture.run_twice("a", build_result(Fail).with_collected_at(Timestamp::UNIX_EPOCH));
    assert_eq!(fixture.get_level("a"), AlertLevel::Clear);
    fixture.run("a", build_result(Fail).with_collected_at(fixture.now()));
    assert_eq!(fixture.get_level("a"), AlertLevel::Fail);
}

#[test]
fn intentional_stop_clears_alert_and_keeps_onset() {
    let mut fixture = Fixture::new();
    fixture.run_twice("a", build_result(Fail));
    let onset = fixture.get_onset("a");
    for result in
        [CheckResult::skipped(StateReason::Stopped, build_diagnosis()), build_result(Fail)]
    {
        fixture.run("a", result);
        assert_eq!((fixture.get_level("a"), fixture.get_onset("a")), (AlertLevel::Clear, onset));
    }
}

#[test]
fn root_cause_chain_follows_only_explaining_states() {
    let mut fixture = Fixture::new();
    fixture.run("c", build_result_with_cause(Unverified, "b"));
    assert_eq!(fixture.get_cause("c"), None, "a pending finding cannot be a cause");
    fixture.run("b", build_result_with_cause(Fail, "a"));
    fixture.run("a", build_result(Unverified));
    assert_eq!((fixture.get_cause("c"), fixture.get_cause("b")), (Some(build_key("b")), None));
    fixture.run("a", build_result(Warn));
    assert_eq!(
        (fixture.get_cause("c"), fixture.get_cause("b")),
        (Some(build_key("a")), Some(build_key("a")))
    );
}

#[test]
fn root_cause_cycle_alerts_on_both_findings() {
    let mut fixture = Fixture::new();
    for _ in 0..2 {
        fixture.run("a", build_result_with_cause(Fail, "b"));
        fixture.run("b", build_result_with_cause(Fail, "a"));
    }
    assert_eq!(
        (fixture.get_level("a"), fixture.get_level("b"), fixture.get_cause("a")),
        (AlertLevel::Fail, AlertLevel::Fail, None)
    );
}

#[test]
fn symptom_failing_root_is_inhibited_until_rerun_after_recovery() {
    let mut fixture = Fixture::new();
    fixture.run("a", build_result(Fail));
    fixture.run_twice("b", build_result_with_cause(Fail, "a"));
    assert_eq!(fixture.get_level("b"), AlertLevel::Clear, "the root awaits confirmation");
    fixture.run("a", build_result(Fail));
    fixture.run("b", build_result_with_cause(Fail, "a"));
    assert_eq!(
        (fixture.get_level("a"), fixture.get_level("b")),
        (AlertLevel::Fail, AlertLevel::Clear)
    );

    let seconds_before_recovery = fixture.seconds;
    fixture.tracker.take_rerun_requests();
    fixture.run("a", build_result(Pass));
    assert_eq!(fixture.tracker.take_rerun_requests(), [RerunRequest::Dependent(build_key("b"))]);
    fixture.run_since(seconds_before_recovery, "b", build_result_with_cause(Fail, "a"));
    assert_eq!(
        fixture.get_level("b"),
        AlertLevel::Clear,
        "the run started before the cause recovered"
    );
    fixture.run("b", build_result_with_cause(Fail, "a"));
    assert_eq!(fixture.get_level("b"), AlertLevel::Fail);
}

#[test]
fn symptom_stays_inhibited_between_the_start_of_the_stack_and_the_rerun_of_its_service() {
    let build_stop = || CheckResult::skipped(StateReason::Stopped, build_diagnosis());
    let build_symptom = || build_result(Fail).with_possible_causes(["a", "b"].map(build_key));
    let mut fixture = Fixture::new();
    let stack_stop = build_stop().with_alert_delay(AlertLevel::Warn, Duration::ZERO);
    fixture.run("a", stack_stop.with_dependents_inhibited());
    fixture.run("b", build_stop());
    fixture.run_twice("c", build_symptom());
    fixture.run("a", build_result(Pass));
    fixture.run_twice("c", build_symptom());
    assert_eq!(fixture.get_level("c"), AlertLevel::Clear);
    fixture.run("b", build_stop());
    fixture.run("c", build_symptom());
    assert_eq!(fixture.get_level("c"), AlertLevel::Fail);
}

#[test]
fn symptom_more_severe_than_root_rises_and_keeps_level() {
    let mut fixture = Fixture::new();
    fixture.run_twice("a", build_result(Warn));
    fixture.run_twice("b", build_result_with_cause(Fail, "a"));
    assert_eq!(fixture.get_level("b"), AlertLevel::Fail);
    fixture.run_twice("a", build_result(Fail));
    fixture.run("b", build_result_with_cause(Fail, "a"));
    assert_eq!(fixture.get_level("b"), AlertLevel::Fail);
}

#[test]
fn suppressed_root_inhibits_symptoms_until_expiry() {
    let mut fixture = Fixture::new();
    fixture.run_twice("a", build_result(Warn));
    fixture.suppress("a", Some(Duration::from_secs(25)));
    fixture.run_twice("b", build_result_with_cause(Fail, "a"));
    assert_eq!(
        (fixture.get_level("a"), fixture.get_level("b")),
        (AlertLevel::Clear, AlertLevel::Clear)
    );
    fixture.seconds += 5;
    assert_eq!(fixture.get_level("a"), AlertLevel::Warn);
}

#[test]
fn absent_subject_is_removed_only_by_complete_listing() {
    let mut fixture = Fixture::new();
    let get_subject_status = |fixture: &Fixture| {
        fixture
            .find(&build_key("a").with_subject("x"))
            .map(|finding| (finding.state(), finding.level()))
    };
    fixture.run_listing(&[("x", Fail), ("x", Fail)], true);
    assert_eq!(get_subject_status(&fixture), Some((Fail, AlertLevel::Clear)));
    fixture.run_listing(&[("x", Fail), ("y", Pass)], true);
    fixture.run_listing(&[("y", Pass)], false);
    assert_eq!(get_subject_status(&fixture), Some((Fail, AlertLevel::Fail)));
    assert_eq!(fixture.find(&build_key("a")).unwrap().state(), Unverified);
    fixture.run("a", build_result(Errored));
    fixture.kill_and_restart();
    assert_eq!(get_subject_status(&fixture), Some((Unverified, AlertLevel::Fail)));
    fixture.run_listing(&[("y", Pass)], true);
    fixture.kill_and_restart();
    assert_eq!(get_subject_status(&fixture), None);
    assert!(fixture.find(&build_key("a")).is_none());
}

#[test]
fn removed_finding_is_hidden_and_deleted_after_retention() {
    for (file, removed_seconds, is_kept) in
        [("/c.yml", 3500, true), ("/c.yml", 3700, false), ("/other.yml", 99_000, true)]
    {
        let mut fixture = Fixture::new();
        fixture.run_twice("a", build_result(Fail));
        let onset = fixture.get_onset("a");
        fixture.configure(file, "b");
        assert!(fixture.find(&build_key("a")).is_none());
        fixture.seconds += removed_seconds;
        fixture.tracker.remove_expired(fixture.now());
        fixture.kill_and_restart();
        assert_eq!(
            fixture.get_onset("a"),
            onset.filter(|_| is_kept),
            "{file} for {removed_seconds} s"
        );
    }
}

#[derive(Clone, Debug)]
enum Event {
    Observe(CheckState),
    Restart,
    Suppress,
    Unsuppress,
    Reload,
}

fn generate_events() -> impl Strategy<Value = Vec<Event>> {
    let others = [Event::Restart, Event::Suppress, Event::Unsuppress, Event::Reload];
    let event = prop_oneof![3 => prop::sample::select(CheckState::ALL).prop_map(Event::Observe), 1 => prop::sample::select(others.to_vec())];
    prop::collection::vec(event, 1..40)
}

proptest! {
    #![proptest_config(crate::build_proptest_config())]

    /// The tracker's incremental state must match the rules applied to the whole history.
    #[test]
    fn onset_and_level_depend_only_on_conclusive_observations(events in generate_events()) {
        let mut fixture = Fixture::new();
        let mut suppression = None;
        let mut observations: Vec<(AlertLevel, Timestamp)> = Vec::new();
        for event in events {
            match event {
                Event::Observe(state) => {
                    fixture.run("a", build_result(state));
                    observations.extend(state.to_alert_level().map(|severity| (severity, fixture.now())));
                }
                Event::Restart => fixture.kill_and_restart(),
                Event::Suppress => suppression = Some(fixture.suppress("a", None)),
                Event::Unsuppress => suppression.take().into_iter().for_each(|id| drop(fixture.tracker.remove_suppression(&id))),
                Event::Reload => ["b", "a, b, c"].into_iter().for_each(|services| fixture.configure("/c.yml", services)),
            }
            let onset = observations.iter().rev().take_while(|(severity, _)| *severity > AlertLevel::Clear).last();
            let expected_level = match observations[..] {
                [.., (before, _), (last, _)] if suppression.is_none() => before.min(last),
                _ => AlertLevel::Clear,
            };
            prop_assert_eq!((fixture.get_onset("a"), fixture.get_level("a")), (onset.map(|(_, observed_at)| *observed_at), expected_level));
        }
    }
}

// Each step of these reopens the store.
proptest! {
    #![proptest_config(ProptestConfig { cases: 32, ..crate::build_proptest_config() })]

    /// `None` is a timeout. The tracker restarts after each run.
    #[test]
    fn target_after_two_timeouts_is_unresponsive_until_observed_working(
        results in prop::collection::vec(prop::sample::select(vec![None, None, Some(Pass), Some(Warn), Some(Fail), Some(Unverified)]), 1..30)
    ) {
        let mut fixture = Fixture::new();
        fixture.run("a", build_result(Pass));
        let mut timeout_count = 0;
        let mut is_expected_unresponsive = false;
        for result in results {
            let is_failing = fixture.get_level("a") == AlertLevel::Fail;
            let mut check_result = build_result(result.unwrap_or(Unverified));
            check_result.liveness = Some(if result.is_some() { Liveness::Completed } else { Liveness::TimedOut });
            fixture.run("a", check_result);
            fixture.kill_and_restart();

            timeout_count = if result.is_none() && !is_failing { timeout_count + 1 } else { 0 };
            is_expected_unresponsive = timeout_count >= 2 || (is_expected_unresponsive && !matches!(result, Some(Pass | Warn)));
            prop_assert_eq!(fixture.find(&build_key("a")).unwrap().record.confirmation.is_unresponsive(), is_expected_unresponsive);
        }
    }

    /// Runs are 10 s apart, so a delay of 25 s ends at the fourth consecutive one.
    #[test]
    fn delayed_alert_fires_only_after_uninterrupted_delay(stops in prop::collection::vec(prop::bool::weighted(0.8), 1..30)) {
        let mut fixture = Fixture::new();
        let mut stop_count = 0;
        for is_stopped in stops {
            let stop = build_result(Warn).with_alert_delay(AlertLevel::Warn, Duration::from_secs(25));
            fixture.run("a", if is_stopped { stop } else { build_result(Pass) });
            fixture.kill_and_restart();

            stop_count = if is_stopped { stop_count + 1 } else { 0 };
            let expected_level = if stop_count >= 4 { AlertLevel::Warn } else { AlertLevel::Clear };
            prop_assert_eq!((fixture.get_level("a"), fixture.get_onset("a").is_some()), (expected_level, is_stopped));
        }
    }
}
