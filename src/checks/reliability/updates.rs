//! `reliability.updates`: checks that a host installs its updates. This file evaluates Windows Update.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{HostTarget, apt_updates};
use crate::{
    checks::{
        Check, Job, PlanContext, RunContext, Trigger, ids, target::host::sections::SectionAccessor,
    },
    fleet::{
        ReportTimestamps,
        telemetry::{TimestampOrDate, UpdateAttempt, UpdateSection},
    },
    model::{CheckResult, Diagnosis, StateReason},
    system::apt,
    util::{format_count, format_duration, join_truncated},
};

pub const CHECK: Check =
    Check::new(ids::RELIABILITY_UPDATES, "The host checks for updates, and they install", plan)
        .with_interval(Duration::from_hours(6))
        .with_disk_timeout()
        .with_state::<apt_updates::PendingState>()
        .with_triggers(&[Trigger::HostReport]);

pub(super) const SECTION: SectionAccessor<UpdateSection> =
    SectionAccessor { display_name: "updates", get_section: |host| &host.win_update };

const MAX_UPDATE_CHECK_AGE: Duration = Duration::from_hours(7 * 24);
/// An update that has failed this many times, on `STUCK_DAY_COUNT` different days, will not install
/// automatically.
const STUCK_FAILURE_COUNT: usize = 3;
const STUCK_DAY_COUNT: usize = 2;

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    HostTarget::list_all(plan_context)
        .map(|target| target.into_job(CHECK.id, "Updates of", run))
        .collect()
}

async fn run(target: Arc<HostTarget>, context: RunContext) -> CheckResult {
    if target.get_host_record(&context).is_ok_and(|host| host.win_update.is_some()) {
        return target.evaluate_section(&SECTION, &context, evaluate_section);
    }
    let state = context.load_state().unwrap_or_default();
    let evaluate = |section: &_, now| apt_updates::evaluate_section(section, &state, now);
    target
        .evaluate_local_or_reported(&apt_updates::SECTION, apt::collect(), &context, evaluate)
        .await
}

pub(super) fn evaluate_section(
    updates: &UpdateSection,
    _: &HostTarget,
    timestamps: ReportTimestamps,
) -> CheckResult {
    let failures_by_update = group_failures(updates.recent.as_deref().unwrap_or_default());
    let is_stuck = |update_attempts: &&Vec<&UpdateAttempt>| {
        let days: BTreeSet<_> = update_attempts
            .iter()
            .filter_map(|attempt| attempt.installed_at.map(TimestampOrDate::to_utc_date))
            .collect();
        update_attempts.len() >= STUCK_FAILURE_COUNT && days.len() >= STUCK_DAY_COUNT
    };
    let describe_failures = |update_attempts: &Vec<&UpdateAttempt>| {
        let name = update_attempts
            .iter()
            .find_map(|attempt| attempt.title.as_deref().or(attempt.kb.as_deref()));
        format!(
            "{} has failed {}",
            name.unwrap_or("An update"),
            format_count(update_attempts.len(), "time")
        )
    };
    let build_diagnosis = |observed, meaning: &str| Diagnosis {
        observed,
        meaning: meaning.into(),
        remedy: "Restart it, check that it has free space, and run Windows Update manually".into(),
    };
    let stuck_descriptions: Vec<_> =
        failures_by_update.iter().filter(is_stuck).map(describe_failures).collect();
    // For a failure with no date, it is not known whether the update was installed later.
    let is_undated =
        |attempt: &UpdateAttempt| has_result(attempt, "failed") && attempt.installed_at.is_none();
    let last_check_age = updates.last_check.and_then(|at| at.get_age(timestamps.collected_at));
    match last_check_age {
        _ if !stuck_descriptions.is_empty() => CheckResult::fail(build_diagnosis(
            join_truncated(stuck_descriptions),
            "The update will not install automatically, so the machine lacks its fixes",
        )),
        _ if !failures_by_update.is_empty() => CheckResult::warn(build_diagnosis(
            join_truncated(failures_by_update.iter().map(describe_failures)),
            "The machine lacks the update's fixes until Windows installs it",
        )),
        Some(age) if age > MAX_UPDATE_CHECK_AGE => CheckResult::warn(build_diagnosis(
            format!("The host has not checked for updates for {}", format_duration(age)),
            "The machine is not receiving security fixes",
        )),
        Some(_) if updates.recent.as_ref().is_some_and(|attempts| !attempts.iter().any(is_undated)) => {
            CheckResult::pass("The host has checked for updates in the last 7 days, and none is failing")
        }
        _ => CheckResult::unverified(
            StateReason::Unavailable,
            build_diagnosis(
                "The agent could not determine the time of the last update check, or the installation results".into(),
                "The machine may be missing security fixes",
            ),
        ),
    }
}

fn has_result(attempt: &UpdateAttempt, expected: &str) -> bool {
    attempt.result.eq_ignore_ascii_case(expected)
}

/// Whether `attempt` updates a Store app, whose title starts with a product id. Such an update
/// fails whenever the app is open.
fn is_store_app(attempt: &UpdateAttempt) -> bool {
    const PRODUCT_ID_LENGTH: usize = 12;
    attempt.title.as_deref().and_then(|title| title.split_once('-')).is_some_and(|(id, _)| {
        id.len() == PRODUCT_ID_LENGTH
            && id.starts_with('9')
            && id.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit())
    })
}

/// Returns, for each update, the failed attempts since its last successful installation.
fn group_failures(attempts: &[UpdateAttempt]) -> Vec<Vec<&UpdateAttempt>> {
    let mut updates = BTreeMap::<_, Vec<&UpdateAttempt>>::new();
    for attempt in attempts.iter().filter(|attempt| !is_store_app(attempt)) {
        let kb = attempt.kb.as_ref().filter(|kb| !kb.is_empty());
        updates.entry(kb.or(attempt.title.as_ref())).or_default().push(attempt);
    }
    for update_attempts in updates.values_mut() {
        let last_installed_at = update_attempts
            .iter()
            .filter(|attempt| has_result(attempt, "succeeded"))
            .map(|attempt| attempt.installed_at)
            .max();
        update_attempts.retain(|attempt| {
            has_result(attempt, "failed") && Some(attempt.installed_at) > last_installed_at
        });
    }
    updates.into_values().filter(|update_attempts| !update_attempts.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::{
        reliability::test_support::{TIMESTAMPS, build_host_target},
        test_support::{NOW, assert_result},
    };

    fn build_attempt(title: &str, result: &str, age_days: Option<u64>) -> UpdateAttempt {
        let installed_at =
            age_days.map(|days| TimestampOrDate(NOW - Duration::from_hours(days * 24)));
        UpdateAttempt { kb: None, title: Some(title.into()), result: result.into(), installed_at }
    }

    fn evaluate_updates(
        check_age_hours: Option<u64>,
        recent: Option<Vec<UpdateAttempt>>,
    ) -> CheckResult {
        let last_check =
            check_age_hours.map(|hours| TimestampOrDate(NOW - Duration::from_hours(hours)));
        evaluate_section(&UpdateSection { last_check, recent }, &build_host_target(""), TIMESTAMPS)
    }

    #[test]
    fn evaluate_section_old_or_unknown_update_check_does_not_pass() {
        for (check_age_hours, recent, state, text) in [
            (Some(7 * 24), Some(vec![]), "pass", "none is failing"),
            (Some(7 * 24 + 1), Some(vec![]), "warn", "for 7 days"),
            (None, Some(vec![]), "unverified/unavailable", "last update check"),
            (Some(1), None, "unverified/unavailable", "installation results"),
        ] {
            assert_result(&evaluate_updates(check_age_hours, recent), state, text);
        }
    }

    #[test]
    fn evaluate_section_state_follows_failures_since_last_installation() {
        let build_failure = |age_days| build_attempt("KB1", "failed", Some(age_days));
        let success = build_attempt("KB1", "succeeded", Some(2));
        for (attempts, state, text) in [
            ([1, 2].map(build_failure).into(), "warn", "KB1 has failed 2 times"),
            ([1, 1, 1].map(build_failure).into(), "warn", "KB1 has failed 3 times"),
            ([1, 1, 2].map(build_failure).into(), "fail", "KB1 has failed 3 times"),
            (vec![build_failure(3), success.clone()], "pass", "none is failing"),
            (vec![build_failure(3), success.clone(), build_failure(1)], "warn", "failed 1 time"),
            (vec![build_attempt("KB1", "failed", None), success], "unverified/unavailable", ""),
            (vec![build_attempt("9WZDNCRFJBMP-Store", "failed", Some(1))], "pass", ""),
        ] {
            assert_result(&evaluate_updates(Some(1), Some(attempts)), state, text);
        }
    }
}
