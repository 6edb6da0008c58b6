//! `reliability.verdicts`: reports errors in a host's log that have no classification.

use std::{sync::Arc, time::Duration};

use super::{HostTarget, LOG_SECTION, LogSnapshot, ScoringInput, journal};
use crate::{
    checks::{Check, Job, PlanContext, RunContext, Trigger, ids},
    eventlog::score::{Score, ScoredPattern},
    model::{CheckResult, ClassificationState, Diagnosis, FindingKey, StateReason},
    util::format_count,
};

pub const CHECK: Check = Check::new(
    "reliability.verdicts",
    "Every recent error in the machine's log has been classified",
    plan,
)
.with_interval(Duration::from_mins(5))
.with_listing_timeout()
.with_triggers(&[Trigger::HostReport, Trigger::ScoringChange]);

/// The prefix of the finding's title, which the host's name follows.
pub const TITLE_PREFIX: &str = "Error classification for";

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    let build_job = |target: HostTarget| {
        let journal_key =
            target.get_remote_config().is_none().then(|| target.build_key(ids::RELIABILITY_EVENTS));
        target.into_job(CHECK.id, TITLE_PREFIX, run).with_state_from(journal_key)
    };
    HostTarget::list_all(plan_context).map(build_job).collect()
}

async fn run(target: Arc<HostTarget>, context: RunContext) -> CheckResult {
    let snapshot = match target.get_remote_config() {
        None => journal::collect_journal(&target, &context)
            .await
            .map(|collection| (collection.snapshot.clone(), None)),
        Some(_) => target.get_host_record(&context).and_then(|host| {
            let (_, remaining_time) = target.get_fresh_section(&host, &LOG_SECTION, &context)?;
            Ok((LogSnapshot::from(&*host).into(), Some(remaining_time)))
        }),
    };
    match snapshot {
        Ok((snapshot, remaining_time)) => {
            evaluate_classification(&target.classify_patterns(snapshot, &context).await)
                .with_ttl(remaining_time)
        }
        Err(early_result) => {
            early_result.with_possible_causes([target.build_key(ids::RELIABILITY_EVENTS)])
        }
    }
}

/// Evaluates whether every pattern in a host's log is classified.
pub fn evaluate_classification(input: &ScoringInput) -> CheckResult {
    let score = input.compute_score();
    let log = &input.snapshot.log;
    let build_unverified_result = |reason, observed, remedy: &str| {
        let meaning = "A serious error may be among them".into();
        CheckResult::unverified(reason, Diagnosis { observed, meaning, remedy: remedy.into() })
    };
    let losses = [
        (log.corrupt_count, "Damaged records that could not be read"),
        (log.dropped_count, "The list was truncated; omitted"),
    ];
    let losses = losses
        .into_iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, description)| format!("{description}: {count}"));
    let observed = describe_unclassified(input, &score)
        .into_iter()
        .chain(losses)
        .collect::<Vec<_>>()
        .join(". ");
    let manual_remedy = "Look at them in the details of the host's reliability, and classify each under `reliability.verdicts` or suppress it";
    let unclassified_count = score.iter_unclassified().count();
    match (
        &input.snapshot.unverified_result,
        &input.scoring_context.classification_cache,
        &input.scoring_context.unavailable_reason,
    ) {
        (Some(early_result), ..) => {
            early_result.clone().with_possible_causes([
                FindingKey::new(ids::RELIABILITY_EVENTS).with_subject(&input.host)
            ])
        }
        _ if score.iter_unclassified().any(is_pending) => build_unverified_result(
            StateReason::AwaitingClassification,
            observed,
            "Wait for the model",
        ),
        (_, None, _) if unclassified_count > 0 => build_unverified_result(
            StateReason::Unavailable,
            observed,
            &format!("{manual_remedy}. Or configure a `model` to classify them"),
        ),
        (.., Some(_)) if unclassified_count > 0 => build_unverified_result(
            StateReason::Unavailable,
            observed,
            "Check that the model responds, and that its key and `daily_limit` are correct",
        ),
        _ if unclassified_count > 0 => {
            build_unverified_result(StateReason::Unavailable, observed, manual_remedy)
        }
        _ if log.dropped_count > 0 => build_unverified_result(
            StateReason::TooLarge,
            observed,
            "Fix whatever floods the log, so that the rest fits",
        ),
        _ if log.corrupt_count > 0 => build_unverified_result(
            StateReason::Unavailable,
            observed,
            "Export the log again, and check the drive if it is still damaged",
        ),
        _ => match score.patterns.iter().filter(|pattern| pattern.is_scored()).count() {
            0 => CheckResult::pass("There is no recent error to classify"),
            count => CheckResult::pass(format!(
                "{} seen recently, all classified",
                format_count(count, "pattern")
            )),
        },
    }
    .with_detail("unjudged", unclassified_count)
}

fn is_pending(pattern: &ScoredPattern) -> bool {
    pattern.classification == ClassificationState::Pending
}

/// Describes how many patterns are unclassified, and why. Returns `None` if there are none.
pub(super) fn describe_unclassified(input: &ScoringInput, score: &Score) -> Option<String> {
    let prefix = match score.iter_unclassified().count() {
        0 => return None,
        1 => "1 kind of error has".into(),
        count => format!("{count} kinds of error have"),
    };
    Some(match &input.scoring_context.unavailable_reason {
        _ if score.iter_unclassified().any(is_pending) => {
            format!("{prefix} no classification yet, and one is pending")
        }
        Some(reason) => format!("{prefix} no classification, and {reason}"),
        None => format!("{prefix} no classification, because the model could not determine one"),
    })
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
    fn evaluate_classification_unclassified_or_omitted_error_is_unverified() {
        for (section, state, text) in [
            (json!({"events": []}), "pass", "no recent error"),
            (json!({"events": [build_event("disk", 7, 1, 1)]}), "pass", "1 pattern seen recently"),
            (json!({"events": [build_event("Acme", 1, 1, 49)]}), "pass", "no recent error"),
            (
                json!({"events": [build_event("Acme", 1, 1, 1)]}),
                "unverified/unavailable",
                "no model is configured",
            ),
            (
                json!({"events": [build_event("disk", 7, 1, 1)], "truncated_count": 3}),
                "unverified/too_large",
                "omitted: 3",
            ),
            (json!({"stability_index": 10}), "unverified/no_history", ""),
        ] {
            assert_result(&evaluate_classification(&build_scoring_input(&section)), state, text);
        }
    }

    #[test]
    fn evaluate_classification_with_model_reason_follows_its_availability() {
        for (unavailable_reason, state, text) in [
            (None, "unverified/awaiting_verdict", "one is pending"),
            (Some("the model is down"), "unverified/unavailable", "the model is down"),
        ] {
            let mut input = build_scoring_input(&json!({"events": [build_event("Acme", 1, 1, 1)]}));
            input.scoring_context.classification_cache = Some(Arc::default());
            input.scoring_context.unavailable_reason = unavailable_reason.map(String::from);
            assert_result(&evaluate_classification(&input), state, text);
        }
    }

    #[test]
    fn evaluate_classification_corrupt_record_is_unverified() {
        let mut input = build_scoring_input(&json!({"events": []}));
        Arc::get_mut(&mut input.snapshot).unwrap().log.corrupt_count = 2;
        assert_result(&evaluate_classification(&input), "unverified/unavailable", "not be read: 2");
    }
}
