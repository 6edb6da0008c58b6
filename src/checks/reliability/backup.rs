//! `reliability.backup`: checks that a Windows host has some form of backup.

use std::{sync::Arc, time::Duration};

use super::HostTarget;
use crate::{
    checks::{
        Check, Job, PlanContext, RunContext, Trigger, target::host::sections::SectionAccessor,
    },
    fleet::{ReportTimestamps, telemetry::BackupSection},
    model::{CheckResult, Diagnosis, StateReason},
};

pub const CHECK: Check = Check::new(
    "reliability.backup",
    "The host has a recent restore point, or runs File History or OneDrive",
    plan,
)
.with_interval(Duration::from_mins(5))
.with_triggers(&[Trigger::HostReport]);

const SECTION: SectionAccessor<BackupSection> =
    SectionAccessor { display_name: "backups", get_section: |host| &host.backup_status };

const MAX_RESTORE_POINT_AGE: Duration = Duration::from_hours(30 * 24);

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    HostTarget::list_declared(plan_context)
        .map(|target| target.into_job(CHECK.id, "Backups of", run))
        .collect()
}

async fn run(target: Arc<HostTarget>, context: RunContext) -> CheckResult {
    target.evaluate_section(&SECTION, &context, evaluate_backups)
}

fn evaluate_backups(
    backup: &BackupSection,
    _: &HostTarget,
    timestamps: ReportTimestamps,
) -> CheckResult {
    let BackupSection { restore_points, file_history, onedrive } = backup.clone();
    let points = restore_points.unwrap_or_default();
    let history = file_history.unwrap_or_default();
    let onedrive = onedrive.unwrap_or_default();
    let age = points.latest.and_then(|at| at.get_age(timestamps.collected_at));
    let has_file_history = history.configured != Some(false)
        && history
            .service_state
            .as_ref()
            .is_some_and(|state| state.eq_ignore_ascii_case("running"));
    let indicators = [
        (
            age.is_some_and(|age| age <= MAX_RESTORE_POINT_AGE),
            "The host has a restore point from the last 30 days",
        ),
        (has_file_history, "File History is running"),
        (onedrive.running == Some(true), "OneDrive is running"),
    ];
    let indicators: Vec<_> = indicators
        .into_iter()
        .filter(|(is_present, _)| *is_present)
        .map(|(_, description)| description)
        .collect();
    let build_diagnosis = |observed: &str, meaning: &str| {
        Diagnosis {
        observed: observed.into(),
        meaning: meaning.into(),
        remedy: "Turn on File History or OneDrive there. If it is backed up some other way, suppress this".into(),
    }
    };
    if !indicators.is_empty() {
        CheckResult::pass(indicators.join(". "))
    } else if (points, history, onedrive) == Default::default() {
        CheckResult::unverified(
            StateReason::Unavailable,
            build_diagnosis(
                "The agent reported no backup information",
                "The host may have no backup",
            ),
        )
    } else {
        CheckResult::warn(build_diagnosis(
            "The host has no restore point from the last 30 days, and neither File History nor OneDrive is running",
            "After a drive failure or a bad update, there may be nothing to restore",
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::{
        reliability::test_support::{TIMESTAMPS, build_host_target},
        test_support::{NOW, assert_result},
    };
    use serde_json::json;

    #[test]
    fn evaluate_backups_passes_with_any_one_backup() {
        let oldest_recent = NOW - Duration::from_hours(30 * 24);
        for (section, state, text) in [
            (json!({"restore_points": {"latest": oldest_recent}}), "pass", "has a restore point"),
            (
                json!({"restore_points": {"latest": oldest_recent - Duration::from_secs(1)}}),
                "warn",
                "no restore point",
            ),
            (json!({"restore_points": {"latest": "2099-01-01"}}), "warn", "no restore point"),
            (
                json!({"file_history": {"service_state": "Running"}}),
                "pass",
                "File History is running",
            ),
            (
                json!({"file_history": {"service_state": "Running", "configured": false}}),
                "warn",
                "neither",
            ),
            (json!({"file_history": {"service_state": "Stopped"}}), "warn", "neither"),
            (json!({"onedrive": {"running": true}}), "pass", "OneDrive is running"),
            (json!({"onedrive": {"running": false}}), "warn", "neither"),
            (json!({"onedrive": {}}), "unverified/unavailable", "no backup information"),
        ] {
            println!("row: {section}");
            let section = serde_json::from_value(section).unwrap();
            assert_result(
                &evaluate_backups(&section, &build_host_target(""), TIMESTAMPS),
                state,
                text,
            );
        }
    }
}
