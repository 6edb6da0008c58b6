//! `reliability.disk_health`: evaluates the SMART data of a host's disks.

use std::{collections::BTreeMap, io, sync::Arc};

use super::{
    HostTarget,
    disk_trends::{TrendSummary, attach_trends, summarize_trends},
};
use crate::{
    checks::{
        Check, Job, PlanContext, RunContext, Trigger, ids,
        target::host::{
            missing::{MissingDevice, format_forget_command, include_missing_devices},
            sections::{SectionAccessor, build_all_ignored_result},
        },
    },
    fleet::{ReportTimestamps, telemetry::SmartSection},
    model::{CheckResult, CheckState, Diagnosis, MetricDescriptor, StateReason},
    system::smart::{self, SmartReport},
    util::{format_root_cause, join_truncated},
};

pub const CHECK: Check = Check::new(
    ids::RELIABILITY_DISK_HEALTH,
    "Each of the host's disks reports that it is healthy",
    plan,
)
.with_interval(smart::READ_INTERVAL)
.with_disk_timeout()
.with_state::<Vec<SmartReport>>()
.with_triggers(&[Trigger::HostReport]);

pub(super) const SECTION: SectionAccessor<SmartSection> =
    SectionAccessor { display_name: "disk health", get_section: |host| &host.disk_smart };

static TEMPERATURE: MetricDescriptor = MetricDescriptor::per_host_gauge(
    "stackproof_reliability_disk_temperature_celsius",
    "A disk's temperature when it was last read.",
);
static WEAR: MetricDescriptor = MetricDescriptor::per_host_gauge(
    "stackproof_reliability_disk_wear_ratio",
    "How much of a disk's rated life is used.",
);

static WEAR_OUT: MetricDescriptor = MetricDescriptor::per_host_gauge(
    "stackproof_reliability_disk_wear_out_timestamp_seconds",
    "When a disk will have used its rated life, at the rate of the last year.",
);

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    HostTarget::list_all(plan_context)
        .map(|target| target.into_job(CHECK.id, "Health of the disks of", run))
        .collect()
}

async fn run(target: Arc<HostTarget>, context: RunContext) -> CheckResult {
    let known_disks = context.load_state::<Vec<SmartReport>>().unwrap_or_default();
    let forget_command = format_forget_command(&target, &context);
    if target.get_remote_config().is_some() {
        return target.evaluate_section(&SECTION, &context, |health, target, timestamps| {
            let disks = attach_trends(&known_disks, &health.disks, timestamps.collected_at);
            if !SECTION.is_complete(target, &context) {
                return evaluate_disks(&disks, target);
            }
            let (result, disks) = compare_disks(known_disks, &disks, target, &forget_command);
            result.with_state(&disks.iter().map(reduce_to_identity).collect::<Vec<_>>())
        });
    }
    let build_diagnosis = |observed: String| {
        Diagnosis {
        observed,
        meaning: "A failing disk could go unnoticed".into(),
        remedy: "Install smartmontools. A container instead needs `--cap-add SYS_RAWIO` and a `--device` for each disk, and `--cap-add SYS_ADMIN` for NVMe".into(),
    }
    };
    match smart::read_disks(&known_disks, context.now).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound && known_disks.is_empty() => {
            CheckResult::skipped(
                StateReason::NotInstalled,
                build_diagnosis("`smartctl` is not installed".into()),
            )
        }
        Err(error) => {
            let observed =
                format!("`smartctl` could not list the disks: {}", format_root_cause(&error));
            CheckResult::unverified(StateReason::Unavailable, build_diagnosis(observed))
        }
        Ok(disks) if disks.is_empty() && known_disks.is_empty() => CheckResult::skipped(
            StateReason::Unsupported,
            build_diagnosis(
                "`smartctl` finds no disk to query, as in a virtual machine or a container".into(),
            ),
        ),
        Ok(disks) => {
            let disks = attach_trends(&known_disks, &disks, context.now);
            let (result, disks) = compare_disks(known_disks, &disks, &target, &forget_command);
            result.with_state(&disks)
        }
    }
}

/// Evaluates `current`, and the disks in `previous` that it lacks. Returns the result and the disks
/// to expect on the next run.
fn compare_disks(
    mut previous: Vec<SmartReport>,
    current: &[SmartReport],
    target: &HostTarget,
    forget_command: &str,
) -> (CheckResult, Vec<SmartReport>) {
    // Device names change across a reboot, so a disk is identified by its serial number or its model.
    let matchers: [fn(&SmartReport, &SmartReport) -> bool; 4] = [
        |old, new| old.serial_hash.is_some() && old.serial_hash == new.serial_hash,
        |old, new| old.model == new.model && old.device == new.device,
        |old, new| old.model.is_some() && old.model == new.model,
        |old, new| (old.model.is_none() || new.model.is_none()) && old.device == new.device,
    ];
    let mut expected = Vec::new();
    let mut unmatched: Vec<_> = current.iter().collect();
    for is_same_disk in matchers {
        unmatched.retain(|&disk| {
            let Some(index) = previous.iter().position(|old| is_same_disk(old, disk)) else {
                return true;
            };
            let old = previous.remove(index);
            // A disk that can no longer be read keeps its last reading.
            expected.push(if disk.health_status.is_none() { old } else { disk.clone() });
            false
        });
    }
    expected.extend(unmatched.into_iter().cloned());

    previous.retain(|disk| match evaluate_disk(disk).0 {
        _ if is_ignored(disk, target) => false,
        CheckState::Fail | CheckState::Warn => true,
        _ => disk.removable != Some(true) && (disk.model.is_some() || disk.health_status.is_some()),
    });
    let missing: Vec<_> = assign_unique_names(previous.iter())
        .into_iter()
        .map(|(name, disk)| MissingDevice {
            name,
            was_failing: evaluate_disk(disk).0 == CheckState::Fail,
        })
        .collect();
    expected.extend(previous);
    (include_missing_devices(evaluate_disks(current, target), &missing, forget_command), expected)
}

/// Returns only the identity, trends and overall health of `disk`, so that the stored state does not change
/// with each report.
fn reduce_to_identity(disk: &SmartReport) -> SmartReport {
    let health_status = match evaluate_disk(disk).0 {
        CheckState::Fail => Some("Unhealthy"),
        CheckState::Warn => Some("Warning"),
        CheckState::Pass => Some("Healthy"),
        _ => None,
    };
    SmartReport {
        model: disk.model.clone(),
        device: disk.device.clone(),
        removable: disk.removable,
        serial_hash: disk.serial_hash.clone(),
        trends: disk.trends.clone(),
        health_status: health_status.map(String::from),
        ..SmartReport::default()
    }
}

fn is_ignored(disk: &SmartReport, target: &HostTarget) -> bool {
    [&disk.device, &disk.model].into_iter().flatten().any(|name| target.is_ignored(name))
}

pub(super) fn evaluate_section(
    health: &SmartSection,
    target: &HostTarget,
    _: ReportTimestamps,
) -> CheckResult {
    evaluate_disks(&health.disks, target)
}

fn evaluate_disks(disks: &[SmartReport], target: &HostTarget) -> CheckResult {
    if !disks.is_empty() && disks.iter().all(|disk| is_ignored(disk, target)) {
        return build_all_ignored_result("disks");
    }
    let disks = assign_unique_names(disks.iter().filter(|disk| !is_ignored(disk, target)));
    let states: Vec<_> = disks.iter().map(|(name, disk)| (name, evaluate_disk(disk))).collect();
    let worst = states.iter().map(|(_, (state, _))| *state).min();
    let worst_disks = states.iter().filter(|(_, (state, _))| Some(*state) == worst);
    let observed =
        join_truncated(worst_disks.map(|(name, (_, description))| format!("{name} {description}")));
    let build_diagnosis = |observed, meaning: &str, remedy: &str| Diagnosis {
        observed,
        meaning: meaning.into(),
        remedy: remedy.into(),
    };
    let result = match worst {
        Some(CheckState::Pass) => CheckResult::pass(observed),
        Some(CheckState::Fail) => CheckResult::fail(build_diagnosis(
            observed,
            "The disk may fail at any time, with the loss of its files",
            "Copy its files off now, and replace it",
        )),
        Some(CheckState::Warn) => CheckResult::warn(build_diagnosis(
            observed,
            "Disks with these symptoms fail far more often than others",
            "Check that its files are backed up, and replace it if these counts grow",
        )),
        _ if ["Permission denied", "Operation not permitted"]
            .iter()
            .any(|error| observed.contains(error)) =>
        {
            CheckResult::unverified(
                StateReason::Permission,
                build_diagnosis(
                    observed,
                    "A failing disk could go unnoticed",
                    "Run as root. A container also needs `--cap-add SYS_RAWIO`, and `--cap-add SYS_ADMIN` for NVMe",
                ),
            )
        }
        _ => CheckResult::unverified(
            StateReason::Unavailable,
            build_diagnosis(
                if worst.is_some() { observed } else { "No disk was found to query".into() },
                "A failing disk could go unnoticed",
                "If a disk has no SMART data, like a USB stick, list it under the host's `ignore`",
            ),
        ),
    };
    result.with_metrics(disks.iter().flat_map(|(name, disk)| {
        let worn_out_at = disk.trends.as_ref().and_then(|trends| trends.wear.worn_out_at);
        let wear = disk.wear.map(|percent| WEAR.build_sample("disk", name, percent / 100.0));
        disk.temperature_c
            .map(|celsius| TEMPERATURE.build_sample("disk", name, celsius))
            .into_iter()
            .chain(wear)
            .chain(worn_out_at.map(|at| WEAR_OUT.build_sample("disk", name, at.as_second() as f64)))
    }))
}

/// Returns `disks` keyed by a unique display name.
fn assign_unique_names<'a>(
    disks: impl Iterator<Item = &'a SmartReport>,
) -> BTreeMap<String, &'a SmartReport> {
    let mut disks_by_name = BTreeMap::new();
    for (number, disk) in (1..).zip(disks) {
        let mut name = match (&disk.model, &disk.device) {
            (Some(model), Some(device)) => format!("{model} at {device}"),
            (Some(name), None) | (None, Some(name)) => name.clone(),
            (None, None) => "A disk".into(),
        };
        while disks_by_name.contains_key(&name) {
            name = format!("{name} ({number})");
        }
        disks_by_name.insert(name, disk);
    }
    disks_by_name
}

/// Returns the state of `disk`, and a predicate to follow its name.
fn evaluate_disk(disk: &SmartReport) -> (CheckState, String) {
    let status = disk.health_status.as_deref().unwrap_or_default().to_lowercase();
    let TrendSummary { symptoms: trend_symptoms, static_counts } = summarize_trends(disk);
    // A disk's overall status remains "passed" long after these symptoms appear.
    let symptoms = [
        (status == "warning").then(|| "reports a health warning".into()),
        (disk.self_test_passed == Some(false)).then(|| "failed its last self-test".into()),
        disk.failing_attributes
            .as_ref()
            .map(|names| format!("has {} below its threshold", names.join(", "))),
    ];
    let symptoms = Vec::from_iter(trend_symptoms.into_iter().chain(symptoms.into_iter().flatten()))
        .join(" and ");
    match &disk.read_error {
        _ if status == "unhealthy" || disk.predictive_failure == Some(true) => {
            (CheckState::Fail, "reports that it is failing".into())
        }
        _ if !symptoms.is_empty() => (CheckState::Warn, symptoms),
        _ if status == "healthy" => {
            (CheckState::Pass, [vec!["is healthy".into()], static_counts].concat().join(" and "))
        }
        Some(reason) => (CheckState::Unverified, format!("reports no health status: {reason}")),
        None => (CheckState::Unverified, "reports no health status".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::{
        reliability::test_support::build_host_target,
        test_support::{NOW, assert_result},
    };

    /// Parses a YAML list of disks, with the field names of a report.
    fn parse_disks(disks_yaml: &str) -> Vec<SmartReport> {
        serde_yaml::from_str(disks_yaml).unwrap()
    }

    #[test]
    fn evaluate_disks_state_follows_smart_data() {
        let target = build_host_target("ignore: [Stick]");
        for (fields, state, text) in [
            ("health_status: Healthy, replaced_sectors: 9, wear: 99", "pass", "is healthy"),
            ("health_status: Healthy, replaced_sectors: 10", "warn", "10 replaced sectors"),
            ("health_status: Warning", "warn", "health warning"),
            ("unreadable_sectors: 1", "warn", "1 unreadable sector"),
            ("uncorrected_errors: 1", "warn", "1 uncorrected error"),
            ("self_test_passed: false", "warn", "self-test"),
            ("failing_attributes: [Spin_Up_Time]", "warn", "Spin_Up_Time below"),
            ("wear: 100", "warn", "rated life"),
            ("health_status: Unhealthy, wear: 100", "fail", "is failing"),
            ("health_status: Healthy, predictive_failure: true", "fail", "is failing"),
            ("wear: 1", "unverified/unavailable", "no health status"),
            ("unread: Permission denied", "unverified/permission", "Permission denied"),
            ("model: Stick, health_status: Unhealthy", "skipped/turned_off", "`ignore`"),
        ] {
            assert_result(
                &evaluate_disks(&parse_disks(&format!("[{{{fields}}}]")), &target),
                state,
                text,
            );
        }
    }

    #[test]
    fn compare_disks_missing_disk_alerts_unless_removable_or_ignored() {
        let target = build_host_target("ignore: [Stick]");
        let current = parse_disks("[{model: A, device: sda, health_status: Healthy}]");
        for (previous, state, text) in [
            ("[{model: A, device: sdb, health_status: Healthy}]", "pass", "A at sda"),
            (
                "[{model: B, device: sda, health_status: Healthy}]",
                "warn",
                "B at sda has disappeared",
            ),
            ("[{model: B, health_status: Unhealthy}]", "fail", "B was failing"),
            ("[{model: B, health_status: Healthy, removable: true}]", "pass", "A at sda"),
            ("[{model: B, health_status: Warning, removable: true}]", "warn", "B has disappeared"),
            ("[{model: Stick, health_status: Unhealthy}]", "pass", "A at sda"),
        ] {
            let (result, _) = compare_disks(parse_disks(previous), &current, &target, "forget");
            assert_result(&result, state, text);
        }
    }

    #[test]
    fn counter_warns_once_while_static_and_again_when_it_grows() {
        let target = build_host_target("");
        let mut known_disks = Vec::new();
        for (day, devices, replaced_count, wear, state, text) in [
            (0, ["sda", "sdb"], 40, 70, "warn", "40 replaced sectors"),
            (2, ["sda", "sdb"], 40, 70, "pass", "40 replaced sectors, no longer growing"),
            (3, ["sdb", "sda"], 40, 70, "pass", "no longer growing"),
            (4, ["sdb", "sda"], 41, 70, "warn", "41 replaced sectors, up from 40"),
            (20, ["sdb", "sda"], 41, 71, "pass", "no longer growing"),
            (30, ["sdb", "sda"], 41, 85, "warn", "rated life in about 30 days"),
        ] {
            let [first, second] = devices
                .map(|device| format!("model: Twin, health_status: Healthy, device: {device}"));
            let current = parse_disks(&format!(
                "[{{{first}, serial_hash: a, replaced_sectors: {replaced_count}, wear: {wear}}}, {{{second}, serial_hash: b, replaced_sectors: 0}}]"
            ));
            let current = attach_trends(
                &known_disks,
                &current,
                NOW + std::time::Duration::from_hours(24 * day),
            );
            let (result, disks) = compare_disks(known_disks, &current, &target, "forget");
            assert_result(&result, state, text);
            known_disks = disks.iter().map(reduce_to_identity).collect();
        }
    }
}
