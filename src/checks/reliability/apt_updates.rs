//! The part of `reliability.updates` for Debian and Ubuntu.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    checks::target::host::sections::SectionAccessor,
    model::{CheckResult, Diagnosis, MetricDescriptor},
    system::apt::AptSection,
    util::{duration_between, format_count, format_duration, join_truncated},
};

pub(super) const SECTION: SectionAccessor<AptSection> =
    SectionAccessor { display_name: "updates", get_section: |host| &host.apt };
/// How long a security update or a reboot may be pending.
const MAX_PENDING_TIME: Duration = Duration::from_hours(7 * 24);
const MAX_LIST_AGE: Duration = Duration::from_hours(14 * 24);

static SECURITY_UPDATES: MetricDescriptor = MetricDescriptor::per_host_gauge(
    "stackproof_reliability_pending_security_updates",
    "Packages that have a security update.",
);

/// Since when each update, and the reboot, has been pending.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct PendingState {
    packages: BTreeMap<String, Timestamp>,
    /// Each further update touches the marker file, so its own time can be too late.
    reboot: Option<Timestamp>,
}

pub(super) fn evaluate_section(
    apt: &AptSection,
    previous: &PendingState,
    now: Timestamp,
) -> CheckResult {
    let get_pending_since =
        |name: &String| (name.clone(), previous.packages.get(name).copied().unwrap_or(now));
    let state = PendingState {
        packages: apt.security_updates.iter().map(get_pending_since).collect(),
        reboot: apt.reboot_required_at.map(|at| previous.reboot.unwrap_or(at).min(at)),
    };
    let get_age = |since: Timestamp| duration_between(since, now);
    let overdue = state.packages.iter().filter(|(_, since)| get_age(**since) > MAX_PENDING_TIME);
    let overdue: Vec<_> = overdue.map(|(name, _)| name.as_str()).collect();
    let build_warning = |observed, remedy: &str| {
        CheckResult::warn(Diagnosis {
            observed,
            meaning: "The machine may run software with known vulnerabilities".into(),
            remedy: remedy.into(),
        })
    };
    let result = if !overdue.is_empty() {
        build_warning(
            format!(
                "Security updates have been pending for over {}: {}",
                format_duration(MAX_PENDING_TIME),
                join_truncated(overdue)
            ),
            "Run `sudo apt update && sudo apt full-upgrade`. The package unattended-upgrades installs them automatically",
        )
    } else if let Some(age) = state.reboot.map(get_age).filter(|&age| age > MAX_PENDING_TIME) {
        build_warning(
            format!("A reboot has been pending for {}", format_duration(age)),
            "Run `sudo reboot` at a convenient time",
        )
    } else if let Some(age) = apt.refreshed_at.map(get_age).filter(|&age| age > MAX_LIST_AGE) {
        build_warning(
            format!("The host has not checked for updates for {}", format_duration(age)),
            "Run `sudo apt update`. The package unattended-upgrades does so daily",
        )
    } else {
        let reboot = if state.reboot.is_some() { " and a reboot" } else { "" };
        CheckResult::pass(format!(
            "{}{reboot} pending, none overdue",
            format_count(state.packages.len(), "security update")
        ))
    };
    result.with_metric(&SECURITY_UPDATES, state.packages.len() as f64).with_state(&state)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::test_support::{NOW, assert_result};

    #[test]
    fn evaluate_section_warns_only_for_what_stays_pending() {
        let get_time = |day: u64| NOW + Duration::from_hours(24 * day);
        let mut state = PendingState::default();
        for (day, packages, refresh_day, reboot_day, expected_state, expected_text) in [
            (0, &["curl"][..], 0, None, "pass", "1 security update pending"),
            (8, &["openssl"], 8, None, "pass", "none overdue"),
            (16, &["curl", "openssl"], 16, None, "warn", "7 days: openssl"),
            (17, &[], 17, Some(17), "pass", "and a reboot"),
            (25, &[], 25, Some(24), "warn", "reboot has been pending for 8 days"),
            (40, &[], 25, None, "warn", "not checked for updates for 15 days"),
        ] {
            let apt = AptSection {
                security_updates: packages.iter().map(|&name| name.into()).collect(),
                refreshed_at: Some(get_time(refresh_day)),
                reboot_required_at: reboot_day.map(get_time),
            };
            let result = evaluate_section(&apt, &state, get_time(day));
            assert_result(&result, expected_state, expected_text);
            state = PendingState::deserialize(&*result.persisted_state.unwrap()).unwrap();
        }
    }
}
