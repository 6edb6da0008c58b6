//! `environment.units`: reports failed systemd units and timers.

use std::{sync::Arc, time::Duration};

use crate::{
    checks::{
        Check, Job, PlanContext, RunContext, Trigger,
        target::host::{HostTarget, sections::SectionAccessor},
    },
    model::{CheckResult, Diagnosis, MetricDescriptor},
    system::units::{self, UnitsSection},
    util::{join_truncated, shell_quote},
};

pub const CHECK: Check =
    Check::new("environment.units", "No systemd unit or timer has failed", plan)
        .with_interval(Duration::from_mins(5))
        .with_triggers(&[Trigger::HostReport]);

const SECTION: SectionAccessor<UnitsSection> =
    SectionAccessor { display_name: "systemd units", get_section: |host| &host.units };

static FAILED_UNITS: MetricDescriptor = MetricDescriptor::per_host_gauge(
    "stackproof_host_failed_units",
    "Failed systemd units that are not ignored.",
);

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    HostTarget::list_all(plan_context)
        .map(|target| target.into_job(CHECK.id, "Units of", run))
        .collect()
}

async fn run(target: Arc<HostTarget>, context: RunContext) -> CheckResult {
    target
        .evaluate_local_or_reported(&SECTION, units::collect(), &context, |section, _| {
            evaluate_units(section, &target)
        })
        .await
}

fn evaluate_units(section: &UnitsSection, target: &HostTarget) -> CheckResult {
    let is_ignored = |name: &str| {
        target.is_ignored(name) || target.is_ignored(name.trim_end_matches(".service"))
    };
    let failed: Vec<_> =
        section.failed.iter().map(String::as_str).filter(|name| !is_ignored(name)).collect();
    let result = match failed.first().map(shell_quote) {
        None => CheckResult::pass("No unit has failed"),
        Some(unit) => CheckResult::warn(Diagnosis {
            observed: format!("{} failed", join_truncated(failed.iter().copied())),
            meaning: "A service is not running, or a scheduled job did not complete".into(),
            remedy: format!(
                "Find the cause with `systemctl status -- {unit}`, then run `sudo systemctl restart -- {unit}`. If the unit is not needed, list it under the host's `ignore`"
            ),
        }),
    };
    result.with_metric(&FAILED_UNITS, failed.len() as f64).with_detail("failed", failed)
}
