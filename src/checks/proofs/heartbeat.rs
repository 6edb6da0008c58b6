//! `proofs.heartbeat`: checks that a job sends its heartbeat on time.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ProofResult, ProofTarget, plan::plan_jobs};
use crate::{
    checks::{Check, RunContext},
    config::HeartbeatProof,
    fleet::HeartbeatRecord,
    model::{CheckResult, Diagnosis, MetricDescriptor, StateReason},
    util::{duration_between, format_duration, format_local_time},
};

pub const CHECK: Check = Check::new(
    "proofs.heartbeat",
    "A job has sent its heartbeat on time, and reports success",
    |plan_context| plan_jobs(plan_context, &CHECK),
)
.with_interval(Duration::from_mins(5))
.with_state::<HeartbeatState>();

static LAST_HEARTBEAT: MetricDescriptor = MetricDescriptor::gauge(
    "stackproof_proof_heartbeat_timestamp_seconds",
    "When the job last sent a heartbeat.",
);

static RUN_DURATION: MetricDescriptor = MetricDescriptor::gauge(
    "stackproof_proof_heartbeat_duration_seconds",
    "How long the job's last finished run took.",
);

const DEFAULT_REMEDY: &str = "Read the job's log, and run it manually";

type HeartbeatProofTarget = ProofTarget<HeartbeatProof>;

/// The state kept between runs. Release 0.1.0 stored the first two fields as an array, so their
/// order is fixed.
#[derive(Serialize, Deserialize)]
struct HeartbeatState {
    /// The start of the wait if there is no heartbeat, or if the last one is `future_call_at`.
    waiting_since: Timestamp,
    /// The time of a heartbeat that is in the future because the clock was set back.
    future_call_at: Option<Timestamp>,
    /// The deadline that was missed while stackproof was listening.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    missed: Option<Deadline>,
}

/// Identifies one deadline. Only a new heartbeat or a new period replaces it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Deadline {
    last_call_at: Option<Timestamp>,
    period: Duration,
}

pub(super) async fn run(proof: Arc<HeartbeatProofTarget>, context: RunContext) -> ProofResult {
    let heartbeat = context.resources.fleet.heartbeats.get(&context.key.id());
    let listening_since = context.resources.clock.get_listening_since();
    Ok(evaluate_heartbeat(
        &proof,
        &heartbeat.unwrap_or_default(),
        context.load_state(),
        listening_since,
        context.now,
    ))
}

fn evaluate_heartbeat(
    proof: &HeartbeatProofTarget,
    heartbeat: &HeartbeatRecord,
    stored_state: Option<HeartbeatState>,
    listening_since: Option<Timestamp>,
    now: Timestamp,
) -> CheckResult {
    let last_call_at = heartbeat.received_at;
    let mut state = stored_state.unwrap_or(HeartbeatState {
        waiting_since: now,
        future_call_at: None,
        missed: None,
    });
    state.waiting_since = state.waiting_since.min(now);
    if last_call_at > Some(now) && last_call_at != state.future_call_at {
        state.waiting_since = now;
        state.future_call_at = last_call_at;
    }
    let wait_start = last_call_at
        .filter(|_| last_call_at != state.future_call_at)
        .unwrap_or(state.waiting_since);
    let time_until_due = proof.spec.get_time_until_due(wait_start);
    let max_wait = time_until_due + proof.spec.get_grace();
    // A run that starts late does not clear the failure until it finishes.
    let started_at = (heartbeat.unfinished.map(|runs| runs.first_started_at))
        .filter(|&at| duration_between(wait_start, at) <= max_wait);
    let period = started_at
        .map_or(max_wait, |at| duration_between(wait_start, at) + proof.spec.get_max_duration());
    let deadline = Deadline { last_call_at, period };
    // Setting the clock back does not count as a heartbeat.
    state.missed.take_if(|missed| *missed != deadline);
    let time_left = deadline
        .period
        .checked_sub(duration_between(wait_start, now))
        .filter(|_| state.missed.is_none());

    // The end of a run cannot have been missed if stackproof has listened since its start.
    let is_run_observed = listening_since.zip(started_at).is_some_and(|(since, at)| since <= at);

    let result = match (last_call_at, time_left) {
        (Some(received_at), _) if heartbeat.failure.is_some() => {
            let failure = heartbeat.failure.as_deref().unwrap_or_default();
            let observed =
                format!("At {} the job reported {failure}", format_local_time(received_at));
            CheckResult::fail(proof.build_diagnosis(observed, "ran, and failed", DEFAULT_REMEDY))
        }
        (Some(received_at), Some(time_left)) => {
            let mut observed =
                format!("The last heartbeat arrived at {}", format_local_time(received_at));
            observed.extend(
                heartbeat
                    .duration
                    .map(|duration| format!(", after a run of {}", format_duration(duration))),
            );
            CheckResult::pass(observed).with_ttl(time_left)
        }
        (None, Some(time_left)) => build_first_heartbeat_result().with_ttl(time_left),
        (_, None) => match get_remaining_grace(proof, listening_since, now)
            .filter(|_| state.missed.is_none() && !is_run_observed)
        {
            Some(grace) => build_not_listening_result().with_ttl(grace),
            None => {
                state.missed = Some(deadline);
                match started_at {
                    Some(started_at) => build_unfinished_result(proof, started_at),
                    None => build_overdue_result(
                        proof,
                        last_call_at,
                        state.waiting_since,
                        wait_start + time_until_due,
                    ),
                }
            }
        },
    };
    let result = last_call_at
        .iter()
        .fold(result, |result, at| result.with_metric(&LAST_HEARTBEAT, at.as_second() as f64));
    let result = heartbeat.duration.iter().fold(result, |result, &duration| {
        result.with_metric(&RUN_DURATION, duration.as_secs_f64()).with_latency(duration)
    });
    result.with_state(&state).skip_confirmation()
}

/// Returns the remaining grace period, or `None` if it has ended. It starts at `listening_since`,
/// because a job cannot send a heartbeat while stackproof is stopped or suspended.
fn get_remaining_grace(
    proof: &HeartbeatProofTarget,
    listening_since: Option<Timestamp>,
    now: Timestamp,
) -> Option<Duration> {
    proof.spec.get_grace().checked_sub(duration_between(listening_since.unwrap_or(now), now))
}

fn build_first_heartbeat_result() -> CheckResult {
    let diagnosis = Diagnosis {
        observed: "No heartbeat has arrived yet".into(),
        meaning: "The first heartbeat is not due yet".into(),
        remedy: "Make the job send a heartbeat when it ends, and run it once".into(),
    };
    CheckResult::unverified(StateReason::NoHistory, diagnosis)
}

fn build_not_listening_result() -> CheckResult {
    let diagnosis = Diagnosis {
        observed: "The heartbeat was due while stackproof was not listening".into(),
        meaning: "The job may have run. Its grace period starts when `serve` listens again".into(),
        remedy: "Run the job once while `serve` is running".into(),
    };
    CheckResult::unverified(StateReason::HostOffline, diagnosis)
}

fn build_unfinished_result(proof: &HeartbeatProofTarget, started_at: Timestamp) -> CheckResult {
    let observed = format!(
        "The run that started at {} did not finish within {}",
        format_local_time(started_at),
        humantime::format_duration(proof.spec.get_max_duration())
    );
    let remedy = "Read the job's log. If the run needs more time, raise `max_duration`";
    CheckResult::fail(proof.build_diagnosis(observed, "is stuck, or was killed", remedy))
}

fn build_overdue_result(
    proof: &HeartbeatProofTarget,
    last_call_at: Option<Timestamp>,
    declared_at: Timestamp,
    due_at: Timestamp,
) -> CheckResult {
    let since = last_call_at.map_or_else(
        || format!("the proof was declared, at {}", format_local_time(declared_at)),
        format_local_time,
    );
    let expectation = match proof.spec.interval {
        Some(interval) => format!("runs every {}", humantime::format_duration(interval.0)),
        None => format!("was due at {}", format_local_time(due_at)),
    };
    let observed = format!("No heartbeat has arrived since {since}, and the job {expectation}");
    CheckResult::fail(proof.build_diagnosis(
        observed,
        "has not run, is stuck, or cannot reach stackproof",
        DEFAULT_REMEDY,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::{
        proofs::test_support::build_proof,
        test_support::{NOW, assert_result},
    };
    use crate::fleet::HeartbeatEvent;

    /// The default grace period is 10 minutes, so a heartbeat is overdue after 110.
    const SPEC: &str = "{token: 0123456789abcdefghijklmnopqrstuv, every: 100m}";

    fn subtract_minutes(minutes: u64) -> Timestamp {
        NOW - Duration::from_mins(minutes)
    }

    fn build_record(
        finish_age_minutes: Option<u64>,
        start_ages_minutes: &[u64],
    ) -> HeartbeatRecord {
        let received_at = finish_age_minutes.map(subtract_minutes);
        start_ages_minutes
            .iter()
            .fold(HeartbeatRecord { received_at, ..HeartbeatRecord::default() }, |record, &age| {
                record.with_event(HeartbeatEvent::Started, subtract_minutes(age))
            })
    }

    #[test]
    fn evaluate_heartbeat_started_run_must_finish_within_max_duration() {
        for (finish_age, start_ages, state, text) in [
            (160, &[60][..], "pass", "last heartbeat arrived"),
            (161, &[61], "fail", "did not finish within 1h"),
            (70, &[61], "fail", "did not finish within 1h"),
            (161, &[61, 1], "fail", "did not finish within 1h"),
            (120, &[1], "fail", "No heartbeat has arrived since"),
        ] {
            let heartbeat = build_record(Some(finish_age), start_ages);
            let listening_since = Some(subtract_minutes(999));
            let result =
                evaluate_heartbeat(&build_proof(SPEC), &heartbeat, None, listening_since, NOW);
            assert_result(&result, state, text);
        }
    }

    #[test]
    fn evaluate_heartbeat_schedule_is_due_only_at_its_times() {
        let proof =
            build_proof("{token: example, schedule: '0 3 * * 1-5', time_zone: Europe/Berlin}");
        // The job ran on a Friday, by a clock that is five seconds ahead.
        let received_at = "2027-01-08T01:59:55Z".parse().ok();
        let heartbeat = HeartbeatRecord { received_at, ..HeartbeatRecord::default() };
        for (now, state, text) in [
            ("2027-01-10T12:00Z", "pass", "last heartbeat arrived"),
            ("2027-01-11T03:00Z", "pass", "last heartbeat arrived"),
            ("2027-01-11T03:01Z", "fail", "the job was due at"),
        ] {
            let result =
                evaluate_heartbeat(&proof, &heartbeat, None, received_at, now.parse().unwrap());
            assert_result(&result, state, text);
        }
    }

    #[test]
    fn evaluate_heartbeat_failure_or_missed_deadline_fails() {
        for (age_minutes, failure, listening_minutes, state, text) in [
            (110, None, Some(999), "pass", "last heartbeat arrived"),
            (111, None, Some(999), "fail", "No heartbeat has arrived since"),
            (0, Some("exit code 2"), Some(999), "fail", "reported exit code 2"),
            (111, None, None, "unverified/away", "not listening"),
            (111, None, Some(10), "unverified/away", "not listening"),
            (111, None, Some(11), "fail", "runs every 1h 40m"),
        ] {
            let heartbeat = HeartbeatRecord {
                failure: failure.map(String::from),
                ..build_record(Some(age_minutes), &[])
            };
            let listening_since = listening_minutes.map(subtract_minutes);
            let result =
                evaluate_heartbeat(&build_proof(SPEC), &heartbeat, None, listening_since, NOW);
            assert_result(&result, state, text);
        }
    }

    #[test]
    fn evaluate_heartbeat_no_first_heartbeat_fails_after_deadline() {
        for (waiting_minutes, state, text) in
            [(110, "unverified/no_history", "yet"), (111, "fail", "the proof was declared")]
        {
            let waiting_since = subtract_minutes(waiting_minutes);
            let stored_state = HeartbeatState { waiting_since, future_call_at: None, missed: None };
            let result = evaluate_heartbeat(
                &build_proof(SPEC),
                &HeartbeatRecord::default(),
                Some(stored_state),
                Some(waiting_since),
                NOW,
            );
            assert_result(&result, state, text);
        }
    }

    #[test]
    fn evaluate_heartbeat_restart_after_missed_deadline_still_fails() {
        let proof = build_proof(SPEC);
        let heartbeat = build_record(Some(111), &[]);
        let overdue =
            evaluate_heartbeat(&proof, &heartbeat, None, Some(subtract_minutes(999)), NOW);
        let stored_state = HeartbeatState::deserialize(&*overdue.persisted_state.unwrap()).ok();
        let result = evaluate_heartbeat(&proof, &heartbeat, stored_state, Some(NOW), NOW);
        assert_result(&result, "fail", "No heartbeat has arrived since");
    }
}
