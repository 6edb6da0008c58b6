//! `storage.array`: evaluates a host's mdraid, Unraid, ZFS, Btrfs and SnapRAID arrays.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    checks::{
        Check, Job, PlanContext, RunContext, Trigger,
        target::host::{
            HostTarget,
            devices::merge_device_results,
            missing::{MissingDevice, format_forget_command, include_missing_devices},
            sections::{SectionAccessor, build_not_applicable_result},
        },
    },
    model::{
        CheckResult, CheckState, CounterTrend, Diagnosis, MetricDescriptor, StateReason, TrendPhase,
    },
    system::arrays::{self, ArrayHealth, ArrayKind, ArrayReport, ArraysSection},
    util::{duration_between, format_count, format_duration, join_truncated, shell_quote},
};

pub const CHECK: Check = Check::new(
    "storage.array",
    "Each array has all its members, no new errors, and a recent scrub",
    plan,
)
.with_interval(Duration::from_mins(1))
.with_disk_timeout()
.with_state::<KnownArrays>()
.with_triggers(&[Trigger::HostReport]);

const SECTION: SectionAccessor<ArraysSection> =
    SectionAccessor { display_name: "arrays", get_section: |host| &host.arrays };
/// Allows a quarterly scrub, and the time that it takes.
const MAX_SCRUB_AGE: Duration = Duration::from_hours(100 * 24);
const MAX_SYNC_AGE: Duration = Duration::from_hours(14 * 24);

static FAULTY_MEMBERS: MetricDescriptor = MetricDescriptor::per_host_gauge(
    "stackproof_array_faulty_members",
    "Members of an array that are faulty or missing.",
);
static ERRORS: MetricDescriptor = MetricDescriptor::per_host_gauge(
    "stackproof_array_errors",
    "Read, write and checksum errors since an array's counters were reset.",
);
static REBUILD: MetricDescriptor = MetricDescriptor::per_host_gauge(
    "stackproof_array_rebuild_ratio",
    "The progress of a running rebuild.",
);
static SCRUBBED: MetricDescriptor = MetricDescriptor::per_host_gauge(
    "stackproof_array_scrub_timestamp_seconds",
    "When an array was last scrubbed.",
);

/// Keyed by display name.
type KnownArrays = BTreeMap<String, ArrayState>;

#[derive(Serialize, Deserialize)]
struct ArrayState {
    /// The last known scrub, or else when the array was first seen.
    scrubbed_at: Timestamp,
    errors: Option<CounterTrend>,
    is_failing: bool,
    is_single_device: bool,
}

/// The commands of one kind of array, in backticks, or what to do instead.
struct ArrayCommands {
    inspect: String,
    scrub: String,
    restore: String,
}

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    HostTarget::list_all(plan_context)
        .map(|target| target.into_job(CHECK.id, "Arrays of", run))
        .collect()
}

async fn run(target: Arc<HostTarget>, context: RunContext) -> CheckResult {
    let evaluate = |section: &ArraysSection, now| {
        let known_arrays = context.load_state().unwrap_or_default();
        evaluate_arrays(
            &section.arrays,
            known_arrays,
            &target,
            &format_forget_command(&target, &context),
            now,
        )
    };
    target
        .evaluate_local_or_reported(
            &SECTION,
            arrays::collect(&context.resources.path_executor),
            &context,
            evaluate,
        )
        .await
}

fn evaluate_arrays(
    arrays: &[ArrayReport],
    mut previous: KnownArrays,
    target: &HostTarget,
    forget_command: &str,
    now: Timestamp,
) -> CheckResult {
    let mut current = KnownArrays::new();
    let mut results = Vec::new();
    for array in arrays {
        let name = format!("{} {}", array.kind.as_str(), array.name);
        let old = previous.remove(&name);
        if target.is_ignored(&array.name) {
            continue;
        }
        let mut state = ArrayState {
            scrubbed_at: array
                .scrubbed_at
                .or(old.as_ref().map(|old| old.scrubbed_at))
                .unwrap_or(now),
            errors: CounterTrend::observe(old.and_then(|old| old.errors), array.error_count, now),
            is_failing: false,
            is_single_device: array.is_single_device,
        };
        let result = evaluate_array(&name, array, &state, now);
        state.is_failing = result.state == CheckState::Fail;
        results.push(add_metrics(result, &name, array));
        current.insert(name, state);
    }
    // `storage.free_space` reports an unmounted filesystem, and knows which are removable.
    previous.retain(|_, state| !state.is_single_device || state.is_failing);
    let missing = previous
        .iter()
        .map(|(name, state)| MissingDevice { name: name.clone(), was_failing: state.is_failing });
    let result = merge_device_results(results)
        .unwrap_or_else(|| build_not_applicable_result("The host has no array"));
    let result = include_missing_devices(result, &Vec::from_iter(missing), forget_command);
    current.extend(previous);
    result.with_state(&current)
}

fn evaluate_array(
    name: &str,
    array: &ArrayReport,
    state: &ArrayState,
    now: Timestamp,
) -> CheckResult {
    let ArrayCommands { inspect, scrub, restore } = format_commands(array);
    let diagnose = |predicate: String, meaning: &str, remedy| Diagnosis {
        observed: format!("{name} {predicate}"),
        meaning: meaning.into(),
        remedy,
    };
    let members = match &array.faulty_members[..] {
        [] => String::new(),
        members => format!(", without {}", join_truncated(members.iter().map(String::as_str))),
    };
    let rebuild = array
        .rebuild_ratio
        .map(|ratio| format!(", and is rebuilding ({:.0}% done)", 100.0 * ratio));
    let scrub_age = duration_between(state.scrubbed_at, now);
    let sync_age =
        array.synced_at.map(|at| duration_between(at, now)).filter(|&age| age > MAX_SYNC_AGE);
    let errors = state.errors.filter(|errors| errors.value > 0);
    let error_text = errors
        .map(|errors| format_count(errors.value as usize, "read, write or checksum error"))
        .unwrap_or_default();

    if array.health == Some(ArrayHealth::Failed) {
        CheckResult::fail(diagnose(
            format!("is not running{members}"),
            "The array's files are unavailable",
            format!("Check the disks and their cables; {inspect} shows which are missing"),
        ))
    } else if let Some(count @ 1..) = array.damaged_count {
        CheckResult::fail(diagnose(
            format!("has {}{members}", format_count(count as usize, "unrepaired data error")),
            "Some files are damaged",
            restore,
        ))
    } else if array.health == Some(ArrayHealth::Degraded) {
        const MEANING: &str = "The array has lost redundancy, and another failure can lose data";
        match rebuild {
            Some(rebuild) => CheckResult::warn(diagnose(
                format!("is degraded{rebuild}"),
                MEANING,
                format!("Avoid heavy use until the rebuild ends; {inspect} shows its progress"),
            )),
            None => CheckResult::fail(diagnose(
                format!("is degraded{members}"),
                MEANING,
                format!(
                    "Check that your backups are current, then mount, reconnect or replace the disk. {inspect} shows more"
                ),
            )),
        }
    } else if let Some(phase) =
        errors.map(|errors| errors.phase).filter(|&phase| phase != TrendPhase::Static)
    {
        let growth = if let TrendPhase::Growing(start) = phase {
            format!(", up from {start}")
        } else {
            String::new()
        };
        CheckResult::warn(diagnose(
            format!("has had {error_text}{growth}"),
            "A disk, a cable or the memory may be failing",
            format!(
                "Find the disk with {inspect}, check its cable and its SMART data, then run {scrub}"
            ),
        ))
    } else if array.health.is_none() {
        let reason = array.read_error.as_deref().unwrap_or("its state is missing");
        CheckResult::unverified(
            StateReason::Unavailable,
            diagnose(
                format!("cannot be read: {reason}"),
                "A failed disk could go unnoticed",
                format!("Run stackproof as root, and check that {inspect} works"),
            ),
        )
    } else if array.is_sync_incomplete || sync_age.is_some() {
        let predicate = sync_age.map_or("has an unfinished sync".into(), |age| {
            format!("has had no sync for {}", format_duration(age))
        });
        CheckResult::warn(diagnose(
            predicate,
            "Files that changed since the last complete sync have no parity",
            format!("Run `sudo snapraid -c {} sync`, and schedule it", shell_quote(&array.name)),
        ))
    } else if array.expects_scrub && scrub_age > MAX_SCRUB_AGE {
        CheckResult::warn(diagnose(
            format!("has had no scrub for {}", format_duration(scrub_age)),
            "Silent corruption could go unnoticed until it cannot be repaired",
            format!("Run {scrub}, and schedule it"),
        ))
    } else {
        let static_errors = errors.map(|_| format!(", with {error_text} from earlier"));
        let unread = array
            .read_error
            .as_ref()
            .map(|error| format!(". Its errors and scrubs were not read: {error}"));
        CheckResult::pass(format!(
            "{name} is healthy{}",
            String::from_iter([static_errors, rebuild, unread].into_iter().flatten())
        ))
    }
}

fn format_commands(array: &ArrayReport) -> ArrayCommands {
    let name = shell_quote(&array.name);
    let (inspect, scrub) = match array.kind {
        ArrayKind::Mdraid => {
            let device = shell_quote(format_args!("/dev/{}", array.name));
            (
                format!("`sudo mdadm --detail {device}`"),
                format!("`sudo mdadm --action=check {device}`"),
            )
        }
        ArrayKind::Unraid => ("Unraid's Main page".into(), "a parity check".into()),
        ArrayKind::Zfs => {
            (format!("`sudo zpool status -v {name}`"), format!("`sudo zpool scrub {name}`"))
        }
        ArrayKind::Btrfs => (
            format!("`sudo btrfs device stats {name}`"),
            format!("`sudo btrfs scrub start {name}`"),
        ),
        ArrayKind::Snapraid => (
            format!("`sudo snapraid -c {name} status`"),
            format!("`sudo snapraid -c {name} scrub`"),
        ),
    };
    let restore = match array.kind {
        ArrayKind::Snapraid => format!(
            "Run `sudo snapraid -c {name} -e fix`, then `sudo snapraid -c {name} -p bad scrub`"
        ),
        ArrayKind::Btrfs => format!(
            "Restore the files that `sudo dmesg | grep -i btrfs` names from a backup, then run {scrub}"
        ),
        _ => format!("Restore the files that {inspect} names from a backup, then run {scrub}"),
    };
    ArrayCommands { inspect, scrub, restore }
}

fn add_metrics(result: CheckResult, name: &str, array: &ArrayReport) -> CheckResult {
    let values = [
        (&FAULTY_MEMBERS, array.health.map(|_| array.faulty_members.len() as f64)),
        (&ERRORS, array.error_count.map(|count| count as f64)),
        (&REBUILD, array.rebuild_ratio),
        (&SCRUBBED, array.scrubbed_at.map(|at| at.as_second() as f64)),
    ];
    result.with_metrics(
        values
            .into_iter()
            .filter_map(|(metric, value)| Some(metric.build_sample("array", name, value?))),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::test_support::{NOW, assert_result, build_plan_context};

    #[test]
    fn evaluate_arrays_follows_one_pool_through_its_life() {
        let target = HostTarget::list_all(&build_plan_context("{}")).next().unwrap();
        let mut known_arrays = KnownArrays::new();
        for (day, fields, state, text) in [
            (
                0,
                Some("health: healthy, error_count: 2"),
                "warn",
                "2 read, write or checksum errors",
            ),
            (2, Some("health: healthy, error_count: 2"), "pass", "from earlier"),
            (3, Some("health: healthy, error_count: 5"), "warn", "up from 2"),
            (4, Some("read_error: denied"), "warn", "up from 2"),
            (
                5,
                Some("health: degraded, faulty_members: [sdb], error_count: 0"),
                "fail",
                "degraded, without sdb",
            ),
            (6, None, "fail", "ZFS tank was failing, and has disappeared"),
            (7, Some("health: degraded, rebuild_ratio: 0.4"), "warn", "40% done"),
            (8, Some("read_error: denied"), "unverified/unavailable", "denied"),
            (9, Some("health: healthy, damaged_count: 1"), "fail", "1 unrepaired data error"),
            (101, Some("health: healthy"), "warn", "no scrub for 101 days"),
            (102, None, "warn", "has disappeared"),
        ] {
            let parse = |fields| {
                serde_yaml::from_str(&format!(
                    "{{kind: ZFS, name: tank, expects_scrub: true, {fields}}}"
                ))
                .unwrap()
            };
            let now = NOW + Duration::from_hours(24 * day);
            let result = evaluate_arrays(
                &Vec::from_iter(fields.map(parse)),
                known_arrays,
                &target,
                "forget",
                now,
            );
            assert_result(&result, state, text);
            known_arrays = KnownArrays::deserialize(&*result.persisted_state.unwrap()).unwrap();
        }
    }
}
