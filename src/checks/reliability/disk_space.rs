//! `reliability.disk_space`: checks the free space that a remote host reports.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::HostTarget;
use crate::{
    checks::{
        Check, Job, PlanContext, RunContext, Trigger,
        common::thresholds::Thresholds,
        ids,
        target::host::{
            missing::{MissingDevice, format_forget_command, include_missing_devices},
            sections::{SectionAccessor, build_all_ignored_result},
        },
    },
    fleet::{
        ReportTimestamps,
        telemetry::{DiskSection, Volume},
    },
    model::{CheckResult, Diagnosis, MetricDescriptor, StateReason},
    util::{format_bytes, join_truncated},
};

pub const CHECK: Check = Check::new(
    ids::RELIABILITY_DISK_SPACE,
    "Each of the host's volumes has enough free space",
    plan,
)
.with_interval(Duration::from_mins(5))
.with_state::<ExpectedVolumes>()
.with_triggers(&[Trigger::HostReport]);

/// For each mount that was reported, whether it was failing. Healthy removable media are left out.
type ExpectedVolumes = BTreeMap<String, bool>;

pub(super) const SECTION: SectionAccessor<DiskSection> =
    SectionAccessor { display_name: "free space", get_section: |host| &host.disk };

static FREE: MetricDescriptor = MetricDescriptor::per_host_gauge(
    "stackproof_reliability_volume_free_bytes",
    "Space free on a host's volume.",
);
static SIZE: MetricDescriptor = MetricDescriptor::per_host_gauge(
    "stackproof_reliability_volume_size_bytes",
    "The size of a host's volume.",
);

#[derive(Clone, Copy)]
struct VolumeUsage {
    size: u64,
    free: u64,
}

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    HostTarget::list_declared(plan_context)
        .map(|target| target.into_job(CHECK.id, "Free space on", run))
        .collect()
}

async fn run(target: Arc<HostTarget>, context: RunContext) -> CheckResult {
    target.evaluate_section(&SECTION, &context, |section, target, timestamps| {
        let result = evaluate_section(section, target, timestamps);
        if !SECTION.is_complete(target, &context) {
            return result;
        }
        let mut expected: ExpectedVolumes = context.load_state().unwrap_or_default();
        let missing = update_expected_volumes(&mut expected, &section.volumes, target);
        include_missing_devices(result, &missing, &format_forget_command(target, &context))
            .with_state(&expected)
    })
}

/// Records `volumes`, a complete list, in `expected`. Returns the expected volumes that it lacks.
fn update_expected_volumes(
    expected: &mut ExpectedVolumes,
    volumes: &[Volume],
    target: &HostTarget,
) -> Vec<MissingDevice> {
    expected.retain(|mount, _| !target.is_ignored(mount));
    let present = volumes.iter().filter(|volume| volume.total_bytes != Some(0.0));
    let mut missing = expected.clone();
    for volume in present {
        missing.remove(&volume.mount);
        let Some(VolumeUsage { size, free }) = get_usage(volume) else { continue };
        let limits = Thresholds::from_size_bytes(size);
        if volume.removable == Some(true) && free >= limits.warn {
            expected.remove(&volume.mount);
        } else {
            expected.insert(volume.mount.clone(), free < limits.fail);
        }
    }
    missing.into_iter().map(|(name, was_failing)| MissingDevice { name, was_failing }).collect()
}

pub(super) fn evaluate_section(
    section: &DiskSection,
    target: &HostTarget,
    _: ReportTimestamps,
) -> CheckResult {
    // A card reader with no card has no size.
    let is_monitored =
        |volume: &&Volume| volume.total_bytes != Some(0.0) && !target.is_ignored(&volume.mount);
    let volumes: Vec<_> = section
        .volumes
        .iter()
        .filter(is_monitored)
        .map(|volume| (get_display_name(volume), get_usage(volume)))
        .collect();
    let list_measured = || volumes.iter().filter_map(|(mount, usage)| Some((*mount, (*usage)?)));
    let describe_below = |get_limit: fn(Thresholds) -> u64| {
        let low_volumes = list_measured()
            .filter(|(_, usage)| usage.free < get_limit(Thresholds::from_size_bytes(usage.size)));
        Some(join_truncated(low_volumes.map(|(mount, usage)| format_usage(mount, usage))))
            .filter(|names| !names.is_empty())
    };
    let unmeasured = join_truncated(
        volumes.iter().filter(|(_, usage)| usage.is_none()).map(|(mount, _)| *mount),
    );
    let build_diagnosis = |observed, meaning: &str| {
        Diagnosis {
        observed,
        meaning: meaning.into(),
        remedy: "Free some space on that host. If the volume is meant to be full, list it under the host's `ignore`".into(),
    }
    };
    let build_unverified_result = |observed| {
        let diagnosis = Diagnosis {
            observed,
            meaning: "The volume could fill up unnoticed".into(),
            remedy:
                "Check that the volume responds on that host, or list it under the host's `ignore`"
                    .into(),
        };
        CheckResult::unverified(StateReason::Unavailable, diagnosis)
    };
    let result = if let Some(full) = describe_below(|limits| limits.fail) {
        CheckResult::fail(build_diagnosis(
            full,
            "The volume is almost full: writes and updates will fail",
        ))
    } else if let Some(low_volumes) = describe_below(|limits| limits.warn) {
        CheckResult::warn(build_diagnosis(
            low_volumes,
            "One large download or update could fill it",
        ))
    } else if !unmeasured.is_empty() {
        build_unverified_result(format!("The agent could not measure {unmeasured}"))
    } else if volumes.is_empty()
        && section.volumes.iter().any(|volume| target.is_ignored(&volume.mount))
    {
        build_all_ignored_result("volumes")
    } else if volumes.is_empty() {
        build_unverified_result("The report has no volume to measure".into())
    } else {
        CheckResult::pass(join_truncated(
            list_measured().map(|(mount, usage)| format_usage(mount, usage)),
        ))
    };
    // Keyed by mount, because two volumes may have the same name, and two series may not.
    result.with_metrics(BTreeMap::from_iter(list_measured()).into_iter().flat_map(
        |(mount, usage)| {
            [
                SIZE.build_sample("mount", mount, usage.size as f64),
                FREE.build_sample("mount", mount, usage.free as f64),
            ]
        },
    ))
}

fn get_display_name(volume: &Volume) -> &str {
    if volume.mount.is_empty() { "a volume with no name" } else { &volume.mount }
}

fn get_usage(volume: &Volume) -> Option<VolumeUsage> {
    let size = volume.total_bytes?;
    let free = volume.free_bytes.or(volume.percent_used.map(|used| size * (1.0 - used / 100.0)))?;
    (size >= 1.0 && (0.0..=size).contains(&free))
        .then_some(VolumeUsage { size: size as u64, free: free as u64 })
}

fn format_usage(mount: &str, VolumeUsage { size, free }: VolumeUsage) -> String {
    format!("{mount} has {} free of {}", format_bytes(free), format_bytes(size))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::{
        reliability::test_support::{TIMESTAMPS, build_host_target},
        test_support::assert_result,
    };

    fn build_volume(mount: &str, size_gib: f64, free_gib: Option<f64>) -> Volume {
        const GIB: f64 = (1 << 30) as f64;
        Volume {
            mount: mount.into(),
            total_bytes: Some(size_gib * GIB),
            free_bytes: free_gib.map(|free| free * GIB),
            ..Volume::default()
        }
    }

    #[test]
    fn evaluate_section_state_follows_free_space() {
        let target = build_host_target("ignore: ['D:']");
        for (mount, size_gib, free_gib, state, text) in [
            ("C:", 100.0, Some(10.0), "pass", "10.0 GiB free"),
            ("C:", 100.0, Some(9.9), "warn", "9.9 GiB free"),
            ("C:", 100.0, Some(2.0), "warn", "2.0 GiB free"),
            ("C:", 100.0, Some(1.9), "fail", "1.9 GiB free"),
            ("C:", 9000.0, Some(100.0), "pass", "100.0 GiB free"),
            ("C:", 9000.0, Some(99.9), "warn", "99.9 GiB free"),
            ("C:", 9000.0, Some(10.0), "warn", "10.0 GiB free"),
            ("C:", 9000.0, Some(9.9), "fail", "9.9 GiB free"),
            ("C:", 100.0, None, "unverified/unavailable", "could not measure C:"),
            ("E:", 100.0, Some(101.0), "unverified/unavailable", "could not measure E:"),
            ("C:", 0.0, Some(0.0), "unverified/unavailable", "no volume"),
            ("d:\\", 100.0, Some(0.0), "skipped/turned_off", "`ignore`"),
        ] {
            let section = DiskSection { volumes: vec![build_volume(mount, size_gib, free_gib)] };
            assert_result(&evaluate_section(&section, &target, TIMESTAMPS), state, text);
        }
    }

    #[test]
    fn update_expected_volumes_missing_volume_alerts_unless_healthy_and_removable() {
        let target = build_host_target("");
        for (free_gib, is_removable, state, text) in [
            (50.0, false, "warn", "E: has disappeared"),
            (1.0, false, "fail", "E: was failing"),
            (50.0, true, "pass", ""),
            (5.0, true, "warn", "E: has disappeared"),
        ] {
            let volume = Volume {
                removable: Some(is_removable),
                ..build_volume("E:", 100.0, Some(free_gib))
            };
            let mut expected = ExpectedVolumes::new();
            update_expected_volumes(&mut expected, &[volume], &target);
            let missing = update_expected_volumes(&mut expected, &[], &target);
            assert_result(
                &include_missing_devices(CheckResult::pass(""), &missing, "forget"),
                state,
                text,
            );
        }
    }
}
