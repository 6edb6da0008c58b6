//! `reliability.events`: reports recent user-visible incidents in a host's event log.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{HostTarget, LOG_SECTION, LogSnapshot, ScoringInput, journal, metrics, verdicts};
use crate::{
    checks::{Check, Job, PlanContext, RunContext, Trigger, ids},
    eventlog::{
        self,
        score::{Incident, Score, compute_stability_level},
    },
    model::{AlertLevel, CheckResult, Diagnosis, Impact},
    util::{duration_between, format_count, format_duration, shell_quote},
};

pub const CHECK: Check = Check::new(
    ids::RELIABILITY_EVENTS,
    "The machine's log has no recent user-visible incident",
    plan,
)
.with_interval(Duration::from_mins(5))
.with_listing_timeout()
.with_state::<eventlog::JournalState>()
.with_triggers(&[Trigger::HostReport, Trigger::ScoringChange]);

const MAX_SYMPTOM_COUNT: usize = 3;

/// The prefix of the finding's title, which the host's name follows.
pub const TITLE_PREFIX: &str = "Reliability of";

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    let build_job = |target: HostTarget| {
        target.into_job(CHECK.id, TITLE_PREFIX, run).with_shared_state_persistence(true)
    };
    HostTarget::list_all(plan_context).map(build_job).collect()
}

async fn run(target: Arc<HostTarget>, context: RunContext) -> CheckResult {
    if target.get_remote_config().is_some() {
        return evaluate_remote_log(&target, &context)
            .await
            .unwrap_or_else(|early_result| *early_result);
    }
    match journal::collect_journal(&target, &context).await.as_deref() {
        Ok(journal::JournalCollection { snapshot, state }) => {
            evaluate_log(&target.classify_patterns(snapshot.clone(), &context).await)
                .with_state(state)
        }
        Err(early_result) => CheckResult::clone(early_result),
    }
}

async fn evaluate_remote_log(
    target: &HostTarget,
    context: &RunContext,
) -> Result<CheckResult, Box<CheckResult>> {
    let host = target.get_host_record(context)?;
    let input = target.classify_patterns(LogSnapshot::from(&*host).into(), context).await;
    let result = match target.get_fresh_section(&host, &LOG_SECTION, context) {
        Ok((_, remaining_time)) => evaluate_log(&input).with_ttl(remaining_time),
        // A stale log cannot end an alert, but a suppression of its patterns can.
        Err(early_result) => {
            let score = input.compute_score();
            metrics::attach_metrics_and_details(
                early_result.with_confirmed_level(
                    score.compute_confirmed_level(&input.snapshot.previous_counts),
                ),
                &input,
                &score,
            )
        }
    };
    // The log is decompressed again for each report, because a fleet's logs are too large to keep
    // in memory.
    let ScoringInput { host: host_name, scoring_context, .. } = input;
    Ok(result.with_lazy_details(move || {
        metrics::build_details(&LogSnapshot::from(&*host), &host_name, &scoring_context)
    }))
}

/// Evaluates a host's log.
pub fn evaluate_log(input: &ScoringInput) -> CheckResult {
    let score = input.compute_score();
    let snapshot = &input.snapshot;
    let incidents = score.list_incidents();
    let unclassified_note = verdicts::describe_unclassified(input, &score)
        .map(|note| format!(". {note}"))
        .unwrap_or_default();
    let build_diagnosis = || Diagnosis {
        observed: format_symptoms(&incidents, &score, snapshot.scored_at) + &unclassified_note,
        meaning: select_meaning(&incidents).into(),
        remedy: format_remedy(input, &incidents),
    };
    let confirmed_level = score.compute_confirmed_level(&snapshot.previous_counts);
    let result = match (score.compute_level(), &snapshot.unverified_result) {
        (AlertLevel::Clear, Some(unverified_result)) => unverified_result.clone(),
        (AlertLevel::Clear, None) => {
            CheckResult::pass(format_pass_summary(&score) + &unclassified_note)
        }
        (AlertLevel::Warn, _) => CheckResult::warn(build_diagnosis()),
        (AlertLevel::Fail, _) => CheckResult::fail(build_diagnosis()),
    };
    // A partial log must not change the confirmed level.
    let result = if result.state.to_alert_level().is_some() {
        result.with_confirmed_level(confirmed_level)
    } else {
        result
    };
    metrics::attach_metrics_and_details(result, input, &score)
}

fn format_pass_summary(score: &Score) -> String {
    let suppressed_count =
        score.patterns.iter().filter(|pattern| pattern.is_active && pattern.is_suppressed).count();
    match suppressed_count {
        0 => "No recent user-visible incident is known".into(),
        _ => format!(
            "No recent user-visible incident is known, apart from {}",
            format_count(suppressed_count, "suppressed pattern")
        ),
    }
}

/// Describes the worst incidents, without any source, event id or error code.
fn format_symptoms(incidents: &[Incident], score: &Score, now: Timestamp) -> String {
    let format_symptom = |incident: &Incident| {
        let symptom = &incident.assessment.symptom;
        let age = duration_between(incident.last_seen, now);
        let ago =
            if age < Duration::from_mins(2) { "moments".into() } else { format_duration(age) };
        match incident.count {
            1 => format!("{symptom} (once, {ago} ago)"),
            2 => format!("{symptom} (twice, last {ago} ago)"),
            count => format!("{symptom} ({count} times, last {ago} ago)"),
        }
    };
    let omitted = incidents
        .len()
        .checked_sub(MAX_SYMPTOM_COUNT)
        .filter(|&omitted| omitted > 0)
        .map(|omitted| format!("And {omitted} more"));
    let low_index = score
        .stability_index
        .filter(|&index| compute_stability_level(Some(index)) > AlertLevel::Clear);
    let stability = low_index.map(|index| {
        format!("Windows's stability index is {:.1} of 10", (index * 10.0).floor() / 10.0)
    });
    incidents
        .iter()
        .take(MAX_SYMPTOM_COUNT)
        .map(format_symptom)
        .chain(omitted)
        .chain(stability)
        .collect::<Vec<_>>()
        .join(". ")
}

fn select_meaning(incidents: &[Incident]) -> &'static str {
    match incidents.first().map(|incident| (incident.assessment.impact, incident.compute_level())) {
        Some((Impact::DataAtRisk, AlertLevel::Fail)) => {
            "Files may be damaged or lost, and it keeps happening"
        }
        Some((Impact::DataAtRisk, _)) => {
            "Files may have been damaged or lost. If a drive is failing, it will soon happen again"
        }
        Some((Impact::Crashed, AlertLevel::Fail)) => {
            "The crashes keep happening, and unsaved work is lost each time"
        }
        Some((Impact::Crashed, _)) => {
            "Unsaved work may have been lost. A single crash may be incidental"
        }
        Some(_) => "A feature that the host's user may rely on did not work",
        None => "According to Windows, programs or the system have recently failed often",
    }
}

fn format_remedy(input: &ScoringInput, incidents: &[Incident]) -> String {
    let Some(worst) = incidents.first() else {
        return "Open Reliability Monitor there, with `perfmon /rel`, and see what keeps failing"
            .into();
    };
    let fix = match &*worst.assessment.category {
        "storage" | "backup" => {
            "Back up what matters now, then check the drive, its cable and its free space"
        }
        "power" => {
            "Check its power supply, cables and cooling. After a restart, ask whether someone turned it off"
        }
        "system" | "drivers" | "graphics" => {
            "Update the system and its drivers, or undo the last such update"
        }
        "hardware" => "Check its cooling, test its memory, and undo any overclocking",
        "memory" => "Find what uses its memory, then limit that program or add memory",
        "applications" => "Update or reinstall the program",
        "devices" => "Plug the device in again, and update its driver",
        "network" => "Check its cable or wireless signal, and the router",
        "updates" => "Restart it, and run its updates manually",
        "services" => {
            "Read the service's own log and fix the cause, then start it if it is not running"
        }
        _ if worst.assessment.impact == Impact::DataAtRisk => {
            "Back up what matters now, then look at the pattern's cause in the details"
        }
        _ => "Look at the pattern's cause in the details",
    };
    let suppress_command = format!(
        "{} suppress add --pattern {} --host {} --reason known",
        input.command_prefix,
        worst.pattern_id,
        shell_quote(&input.host)
    );
    format!("{fix}. If this is known and accepted, run `{suppress_command}`")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::{
        reliability::test_support::{build_event, build_scoring_input},
        test_support::assert_result,
    };
    use serde_json::json;

    #[test]
    fn evaluate_log_state_follows_impact_count_and_age() {
        for (source, event_id, count, age_hours, state, text) in [
            ("CAPI2", 4176, 99, 1, "pass", "No recent user-visible incident"),
            ("Acme", 1, 99, 1, "pass", "1 kind of error has no classification"),
            ("BTHUSB", 17, 9, 1, "warn", "9 times"),
            ("Kernel-Power", 41, 1, 1, "warn", "once, 60 min ago"),
            ("Kernel-Power", 41, 2, 1, "fail", "twice, last 60 min ago"),
            ("disk", 7, 1, 2, "warn", "once, 2 h ago"),
            ("disk", 7, 2, 47, "fail", "twice, last 47 h ago"),
            ("disk", 7, 2, 49, "pass", "No recent user-visible incident"),
        ] {
            let section = json!({"events": [build_event(source, event_id, count, age_hours)]});
            assert_result(&evaluate_log(&build_scoring_input(&section)), state, text);
        }
    }

    #[test]
    fn evaluate_log_low_stability_index_warns_or_fails() {
        for (index, state, text) in [
            (6.0, "pass", ""),
            (5.99, "warn", "5.9 of 10"),
            (3.0, "warn", "3.0 of 10"),
            (2.99, "fail", "2.9 of 10"),
        ] {
            let section = json!({"stability_index": index, "events": []});
            assert_result(&evaluate_log(&build_scoring_input(&section)), state, text);
        }
    }

    #[test]
    fn evaluate_log_stability_index_without_log_cannot_pass() {
        for (index, state) in [(10, "unverified/no_history"), (1, "fail")] {
            assert_result(
                &evaluate_log(&build_scoring_input(&json!({"stability_index": index}))),
                state,
                "",
            );
        }
    }
}
