//! Limits automatic repairs. The time is a parameter.

use std::time::Duration;

use jiff::Timestamp;

use super::{RepairPlan, RepairRecord};
use crate::{
    findings::{Finding, Snapshot},
    model::{AlertLevel, FindingKey},
    util::duration_between,
};

const MAX_ATTEMPT_COUNT: usize = 3;
/// Each wait between attempts is this many times the one before.
const BACKOFF_FACTOR: u32 = 4;
/// A problem that begins this long after the last attempt gets attempts of its own.
const RESET_PERIOD: Duration = Duration::from_hours(1);

#[derive(Debug, PartialEq)]
pub enum AutomaticStep {
    Attempt(RepairPlan),
    /// The attempts are used up. Holds the id of the last one, and their number.
    GiveUp(RepairPlan, String, usize),
}

#[derive(Debug, PartialEq)]
enum Decision<'a> {
    Attempt,
    Wait,
    GiveUp(&'a str),
}

/// Returns the next step for a confirmed finding that `is_eligible`. `initial_backoff` is the wait
/// after a first attempt.
pub fn select_automatic_step<'a>(
    snapshot: &Snapshot,
    records: impl Iterator<Item = &'a RepairRecord> + Clone,
    is_eligible: impl Fn(&FindingKey) -> bool,
    initial_backoff: Duration,
) -> Option<AutomaticStep> {
    let is_confirmed =
        |finding: &&Finding| finding.level() > AlertLevel::Clear || finding.is_unresponsive();
    let mut findings = snapshot
        .findings
        .iter()
        .filter(|finding| is_eligible(&finding.record.key))
        .filter(is_confirmed);
    findings.find_map(|finding| {
        let plan = RepairPlan::from_unattended_finding(finding)
            .filter(|plan| !plan.action.deletes_data())?;
        let related =
            records.clone().filter(|record| has_same_target(&record.key, &plan.key)).collect();
        let onset = finding.record.confirmation.onset().unwrap_or(snapshot.taken_at);
        match decide_step(related, onset, initial_backoff, snapshot.taken_at) {
            Decision::Attempt => Some(AutomaticStep::Attempt(plan)),
            Decision::Wait => None,
            Decision::GiveUp(id) => Some(AutomaticStep::GiveUp(plan, id.into(), MAX_ATTEMPT_COUNT)),
        }
    })
}

/// One fault of a container moves between its checks, so they share their attempts.
fn has_same_target(left: &FindingKey, right: &FindingKey) -> bool {
    let is_about_container = |key: &FindingKey| {
        key.service.is_some() && !matches!(&*key.check, "services.seasons" | "vpn.port_match")
    };
    left == right
        || (left.service == right.service && is_about_container(left) && is_about_container(right))
}

/// Decides from the `records` of one target, whose current problem began at `onset`.
fn decide_step(
    mut records: Vec<&RepairRecord>,
    onset: Timestamp,
    initial_backoff: Duration,
    now: Timestamp,
) -> Decision<'_> {
    records.sort_by_key(|record| std::cmp::Reverse(record.started_at));
    let mut episode_start = onset;
    let is_in_episode = |record: &&RepairRecord| {
        let gap = duration_between(record.started_at, episode_start);
        episode_start = episode_start.min(record.started_at);
        // A repair by the operator starts a new count.
        gap < RESET_PERIOD && (record.is_automatic || record.is_undone)
    };
    let attempts: Vec<_> = records.into_iter().take_while(is_in_episode).collect();
    let Some(last) = attempts.first() else { return Decision::Attempt };
    if last.has_given_up || last.is_undone {
        Decision::Wait
    } else if attempts.len() >= MAX_ATTEMPT_COUNT {
        Decision::GiveUp(&last.id)
    } else if duration_between(last.started_at, now)
        >= initial_backoff.saturating_mul(BACKOFF_FACTOR.pow(attempts.len() as u32 - 1))
    {
        Decision::Attempt
    } else {
        Decision::Wait
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::{RepairAction, Severity};

    const MINUTE: Duration = Duration::from_mins(1);

    fn to_timestamp(minute: u32) -> Timestamp {
        Timestamp::UNIX_EPOCH + MINUTE * minute
    }

    fn build_record(minute: u32) -> RepairRecord {
        let plan = RepairPlan {
            key: FindingKey::new("services.health"),
            action: RepairAction::RestartContainer,
            problem: String::new(),
            service_name: String::new(),
            severity: Severity::Critical,
        };
        RepairRecord::new(&plan, true, to_timestamp(minute))
    }

    #[test]
    fn decide_step_backs_off_and_resets_only_for_a_later_problem() {
        let decide = |records: &[RepairRecord], onset, now| {
            decide_step(records.iter().collect(), to_timestamp(onset), MINUTE, to_timestamp(now))
                == Decision::Attempt
        };
        let mut records = vec![build_record(0), build_record(1)];
        assert!(!decide(&records, 0, 4) && decide(&records, 0, 5));
        records.push(RepairRecord { has_given_up: true, ..build_record(5) });
        assert!(
            !decide(&records, 0, 5000) && !decide(&records, 64, 5000) && decide(&records, 65, 65)
        );
        assert!(!decide(
            &[RepairRecord { is_undone: true, is_automatic: false, ..build_record(0) }],
            10,
            5000
        ));
    }

    proptest! {
        #![proptest_config(crate::build_proptest_config())]

        #[test]
        fn recurring_problem_gets_bounded_attempts_and_one_notice(steps in prop::collection::vec((0..4_u32, any::<bool>()), 0..15)) {
            let (mut records, mut notice_count, mut onset, mut now) = (Vec::new(), 0, 0, 0);
            for (elapsed_minutes, has_recurred) in steps {
                now += elapsed_minutes;
                onset = if has_recurred { now } else { onset };
                match decide_step(records.iter().collect(), to_timestamp(onset), MINUTE, to_timestamp(now)) {
                    Decision::Attempt => records.push(build_record(now)),
                    Decision::Wait => {}
                    Decision::GiveUp(_) => {
                        notice_count += 1;
                        records.last_mut().unwrap().has_given_up = true;
                    }
                }
            }
            prop_assert!(records.len() <= MAX_ATTEMPT_COUNT && notice_count <= 1);
        }
    }
}
