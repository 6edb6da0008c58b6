//! Tests of incidents, uptime, compaction and import, on a simulated clock and store.

use std::time::Instant;

use proptest::prelude::*;

use super::*;
use crate::{
    checks::{ALL_CHECKS, PlanContext},
    config::LoadedConfig,
    findings::{FindingTracker, OwnershipPolicy},
    model::{
        CheckResult,
        CheckState::{self, *},
        Diagnosis, FindingKey, MaintenancePeriod, Severity, StateReason,
    },
    notify::Resolution,
    store::Changes,
};

const RETENTION: Duration = Duration::from_hours(400 * 24);
const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;

/// The history of `serve` with the proofs `a` and `b`.
struct Fixture {
    history: History,
    findings: FindingTracker,
    plan: Plan,
    store: Changes,
    time_zone: TimeZone,
    now: Timestamp,
}

impl Fixture {
    /// Starts two days before daylight saving time does in Berlin.
    fn new() -> Self {
        let mut fixture = Self {
            history: History::default(),
            findings: FindingTracker::default(),
            plan: Plan::default(),
            store: Changes::new(),
            time_zone: TimeZone::get("Europe/Berlin").unwrap(),
            now: "2027-03-25T23:00:00Z".parse().unwrap(),
        };
        fixture.configure_proofs(&["a", "b"]);
        fixture
    }

    fn configure_proofs(&mut self, ids: &[&str]) {
        let proofs =
            Vec::from_iter(ids.iter().map(|id| format!("{{id: {id}, tcp: {{address: 'x:1'}}}}")));
        let config = LoadedConfig::parse(
            "/c.yml".as_ref(),
            &format!("proofs: [{}]", proofs.join(", ")),
            &[],
        );
        let checks =
            Vec::from_iter(ALL_CHECKS.iter().copied().filter(|check| check.id == "proofs.tcp"));
        self.plan = Plan::new(&checks, &PlanContext::from_config(config.unwrap()));
        self.findings.set_plan(&self.plan, OwnershipPolicy::default(), self.now);
        self.update();
    }

    fn update(&mut self) {
        self.history.advance(self.now);
        let snapshot = self.findings.take_snapshot(self.now);
        self.history.update_incidents(&snapshot, Some(&self.plan));
        self.history.update_statuses(&snapshot);
    }

    fn record_state(&mut self, id: &str, state: CheckState) {
        let diagnosis = Diagnosis {
            observed: format!("Is {}", state.as_str()),
            meaning: "m".into(),
            remedy: "r".into(),
        };
        self.record_result(
            id,
            match state {
                Pass => CheckResult::pass("Works"),
                Warn => CheckResult::warn(diagnosis),
                Fail => CheckResult::fail(diagnosis),
                Errored => CheckResult::errored(diagnosis),
                Unverified => CheckResult::unverified(StateReason::Unavailable, diagnosis),
                Skipped => CheckResult::skipped(StateReason::Stopped, diagnosis),
            },
        );
    }

    fn record_result(&mut self, id: &str, result: CheckResult) {
        let key = FindingKey::new("proofs.tcp").with_subject(id);
        let mut completed_run = CompletedRun {
            display_names: self.plan.find_job(&key).unwrap().display_names.clone(),
            key,
            is_listing: false,
            output: result.into(),
            started_at: Instant::now(),
            elapsed: Duration::ZERO,
            finished_at: self.now,
        };
        self.history.record_latency(&mut completed_run);
        self.findings.apply_run(completed_run);
        self.update();
    }

    /// Lets `seconds` pass while the process runs.
    fn run_for(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while self.now < end {
            self.now = end.min(self.now + Duration::from_secs(15));
            self.history.advance(self.now);
        }
        self.history.compact(RETENTION, &self.time_zone, self.now);
        self.store.extend(self.history.take_changes());
    }

    /// Loses all that is not stored, and starts again after `downtime_seconds`.
    fn kill_and_restart(&mut self, downtime_seconds: u64) {
        self.store
            .extend(self.history.take_changes().into_iter().chain(self.findings.take_changes()));
        self.history = History::default();
        self.findings = FindingTracker::default();
        for (key, value) in
            self.store.iter().filter_map(|(key, value)| Some((key, value.as_ref()?.as_bytes())))
        {
            assert!(
                self.history.restore_record(key, value)
                    || self.findings.restore_record(key, value, &[]),
                "{key}"
            );
        }
        self.now += Duration::from_secs(downtime_seconds);
        self.configure_proofs(&["a", "b"]);
    }

    fn take_view(&self) -> HistoryView {
        self.history.take_view(RETENTION, self.now)
    }

    /// Returns the up, down and maintenance seconds of `id`.
    fn sum_seconds(&self, id: &str) -> [u32; 3] {
        let summary = &self.take_view().summarize_recent(&[id], RETENTION)[0];
        [summary.up_seconds, summary.down_seconds, summary.maintenance_seconds]
    }

    /// Returns the severity, duration in seconds and resolution of each incident, oldest first.
    fn list_incidents(&self) -> Vec<(Severity, Option<i64>, Option<Resolution>)> {
        let incidents = self.take_view().list_incidents(&FindingFilter::default(), RETENTION);
        let summarize = |incident: &Incident| {
            let seconds =
                incident.ended_at.map(|at| at.as_second() - incident.started_at.as_second());
            (incident.severity, seconds, incident.resolution)
        };
        incidents.iter().rev().map(|incident| summarize(incident)).collect()
    }

    fn run_states(&mut self, states: &[CheckState]) {
        for &state in states {
            self.record_state("a", state);
            self.run_for(100);
        }
    }
}

#[test]
fn incident_spans_inconclusive_results_and_keeps_its_highest_severity() {
    let mut fixture = Fixture::new();
    fixture.run_states(&[Pass, Warn, Fail, Unverified, Warn, Pass, Warn]);
    let expected = [
        (Severity::Critical, Some(400), Some(Resolution::Recovered)),
        (Severity::Warning, None, None),
    ];
    assert_eq!(fixture.list_incidents(), expected);
    assert_eq!(fixture.sum_seconds("a"), [500, 100, 0]);
}

#[test]
fn incident_without_a_pass_never_ends_as_recovered() {
    let mut fixture = Fixture::new();
    fixture.run_states(&[Fail, Skipped, Unverified, Fail]);
    fixture.kill_and_restart(50);
    fixture.configure_proofs(&["b"]);
    fixture.record_state("b", Warn);
    fixture.history.mark_forgotten(&FindingFilter::default(), fixture.now);
    let expected = [
        (Severity::Critical, Some(100), Some(Resolution::Stopped)),
        (Severity::Critical, Some(150), Some(Resolution::Unconfigured)),
        (Severity::Warning, Some(0), Some(Resolution::Forgotten)),
    ];
    assert_eq!(fixture.list_incidents(), expected);
}

#[test]
fn incident_lists_only_recent_related_events_and_names_the_likely_cause() {
    let mut fixture = Fixture::new();
    fixture.run_states(&[Pass]);
    let now = fixture.now;
    let build_event = |kind, service, summary: &str, minutes| {
        Event::new(kind, summary, now - Duration::from_mins(minutes)).with_service(service)
    };
    fixture.history.record_event(build_event(EventKind::Reboot, None, "Too old", 16));
    fixture.history.record_event(build_event(EventKind::ImageChanged, Some("b"), "Unrelated", 2));
    fixture.history.record_event(build_event(EventKind::Reload, None, "Reloaded", 1));
    fixture.record_state("a", Fail);
    fixture.history.record_event(build_event(
        EventKind::ImageChanged,
        Some("a"),
        "a was updated",
        3,
    ));
    let incident = &fixture.take_view().list_incidents(&FindingFilter::default(), RETENTION)[0];
    assert_eq!(
        Vec::from_iter(incident.preceding_events.iter().map(|event| &*event.summary)),
        ["a was updated", "Reloaded"]
    );
    assert_eq!(incident.describe_likely_cause().unwrap(), "a was updated 3 minutes earlier");
}

#[test]
fn incidents_beyond_one_batch_are_archived_and_all_kept() {
    let mut fixture = Fixture::new();
    (0..300).for_each(|_| fixture.run_states(&[Fail, Pass]));
    fixture.kill_and_restart(0);
    assert_eq!(fixture.history.incidents.closed.archives.len(), 1);
    assert_eq!(
        fixture.list_incidents(),
        [(Severity::Critical, Some(100), Some(Resolution::Recovered)); 300]
    );
}

#[test]
fn uptime_counts_maintenance_apart() {
    let mut fixture = Fixture::new();
    fixture.run_states(&[Pass]);
    let period =
        MaintenancePeriod::new(Some("a".into()), None, Duration::from_secs(200), None, fixture.now);
    fixture.findings.maintenance.add_period(period.unwrap());
    fixture.run_states(&[Fail, Pass, Fail]);
    assert_eq!(fixture.sum_seconds("a"), [100, 100, 200]);
}

#[test]
fn uptime_after_restart_is_unknown_until_the_first_result() {
    let mut fixture = Fixture::new();
    fixture.record_state("a", Pass);
    fixture.run_for(120);
    fixture.kill_and_restart(HOUR);
    fixture.run_for(600);
    assert_eq!(fixture.sum_seconds("a"), [120, 0, 0]);
}

#[test]
fn uptime_by_day_follows_daylight_saving_after_compaction() {
    let mut fixture = Fixture::new();
    fixture.record_state("a", Pass);
    fixture.run_for(11 * DAY - HOUR);
    let boundaries = list_day_boundaries(12, &fixture.time_zone, fixture.now);
    let days = fixture.take_view().summarize(&["a"], &boundaries).concat();
    let hours = Vec::from_iter(days.iter().map(|day| u64::from(day.up_seconds) / HOUR));
    assert_eq!(hours, [24, 24, 23, 24, 24, 24, 24, 24, 24, 24, 24, 0]);
    // Four days, the hours of the other seven, and the minutes of the last hour.
    assert_eq!(fixture.history.uptime.blocks.len(), 4 + (7 * 24 - 1) + 60);
}

#[test]
fn uptime_after_backward_clock_jump_does_not_exceed_the_period() {
    let mut fixture = Fixture::new();
    fixture.run_states(&[Pass; 6]);
    fixture.now -= Duration::from_secs(600);
    fixture.run_states(&[Fail, Pass, Pass, Pass, Pass, Pass]);
    let summary = &fixture.take_view().summarize_recent(&["a"], Duration::from_secs(600))[0];
    assert_eq!((summary.up_seconds, summary.down_seconds), (500, 100));
}

#[test]
fn latency_quantiles_are_within_seven_percent_after_compaction() {
    let mut fixture = Fixture::new();
    for milliseconds in 1..=200 {
        fixture.record_result(
            "a",
            CheckResult::pass("Works").with_latency(Duration::from_millis(milliseconds)),
        );
        fixture.run_for(90);
    }
    let summary = &fixture.take_view().summarize_recent(&["a"], RETENTION)[0];
    for (quantile, expected_seconds) in [(0.5, 0.1), (0.95, 0.19)] {
        let ratio =
            summary.get_latency_quantile(quantile).unwrap().as_secs_f64() / expected_seconds;
        assert!((0.93..1.07).contains(&ratio), "{quantile}: {ratio}");
    }
}

#[test]
fn compact_deletes_all_that_is_older_than_the_retention() {
    let mut fixture = Fixture::new();
    fixture.history.record_event(Event::new(EventKind::Reload, "Reloaded", fixture.now));
    (0..300).for_each(|_| fixture.run_states(&[Fail, Pass]));
    fixture.configure_proofs(&[]);
    fixture.history.flush();
    fixture.now += RETENTION + Duration::from_secs(2 * DAY);
    fixture.run_for(0);
    assert_eq!(fixture.history.export_records(), BTreeMap::new());
}

#[test]
fn import_into_another_store_keeps_both_histories_and_is_idempotent() {
    let mut source = Fixture::new();
    source.run_states(&[Pass, Fail, Pass]);
    source.history.flush();
    let records = source.history.export_records();

    let mut destination =
        Fixture { history: History::default(), now: source.now, ..Fixture::new() };
    // Its targets get other indexes.
    destination.configure_proofs(&["b"]);
    destination.configure_proofs(&["a", "b"]);
    destination.run_states(&[Warn, Pass]);
    for _ in 0..2 {
        destination.history.import_records(&records, Timestamp::UNIX_EPOCH);
        assert_eq!(
            [destination.sum_seconds("a"), destination.sum_seconds("b")],
            [[400, 100, 0], [0; 3]]
        );
        assert_eq!(destination.list_incidents().len(), 2);
    }
}

#[derive(Clone, Debug)]
enum Step {
    Observe(CheckState),
    Run(u64),
    /// The machine sleeps, or its clock jumps forward.
    Suspend(u64),
    Kill(u64),
}

fn generate_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => prop::sample::select(&[Pass, Warn, Fail, Unverified][..]).prop_map(Step::Observe),
        4 => (1..200_u64).prop_map(Step::Run),
        1 => (1..2 * HOUR).prop_map(Step::Run),
        1 => (16..9 * DAY).prop_map(Step::Suspend),
        1 => (0..DAY).prop_map(Step::Kill),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..crate::build_proptest_config() })]

    #[test]
    fn history_under_random_steps_matches_a_simple_model(steps in prop::collection::vec(generate_step(), 1..40)) {
        let mut fixture = Fixture::new();
        let mut state = Unverified;
        let mut expected_seconds = [0, 0];
        let mut max_lost_seconds = 0;
        let mut incident_count = 0;
        let mut is_open = false;
        for step in steps {
            match step {
                Step::Observe(new_state) => {
                    state = new_state;
                    incident_count += usize::from(state.is_warn_or_fail() && !is_open);
                    is_open = state.is_warn_or_fail() || (is_open && state != Pass);
                    fixture.record_state("a", state);
                }
                Step::Run(seconds) => {
                    fixture.run_for(seconds);
                    if state != Unverified {
                        expected_seconds[usize::from(state == Fail)] += seconds;
                    }
                }
                Step::Suspend(seconds) => {
                    fixture.now += Duration::from_secs(seconds);
                    fixture.update();
                }
                Step::Kill(seconds) => {
                    fixture.kill_and_restart(seconds);
                    state = Unverified;
                    max_lost_seconds += 60;
                }
            }
        }
        let [up_seconds, down_seconds, _] = fixture.sum_seconds("a").map(u64::from);
        prop_assert!(up_seconds <= expected_seconds[0] && down_seconds <= expected_seconds[1]);
        prop_assert!(up_seconds + down_seconds + max_lost_seconds >= expected_seconds[0] + expected_seconds[1]);
        let incidents = fixture.list_incidents();
        prop_assert_eq!(incidents.len(), incident_count);
        prop_assert_eq!(incidents.iter().filter(|incident| incident.1.is_none()).count(), usize::from(is_open));
    }
}
