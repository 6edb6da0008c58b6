//! `environment.clock`: verifies that the host's clock is synchronised.

use std::{sync::Arc, time::Duration};

use crate::{
    checks::{
        Check, Job, PlanContext, RunContext, Trigger,
        target::host::{HostTarget, sections::SectionAccessor},
    },
    model::{AlertLevel, CheckResult, Diagnosis, MetricDescriptor},
    system::clock_sync::{self, ClockSection},
};

pub const CHECK: Check =
    Check::new("environment.clock", "The clock is synchronised with a time server", plan)
        .with_interval(Duration::from_mins(15))
        .with_triggers(&[Trigger::HostReport]);

const SECTION: SectionAccessor<ClockSection> =
    SectionAccessor { display_name: "clock", get_section: |host| &host.clock };
/// A clock is not synchronised for a while after a boot or a resume.
const ALERT_DELAY: Duration = Duration::from_mins(30);

static SYNCHRONIZED: MetricDescriptor = MetricDescriptor::per_host_gauge(
    "stackproof_host_clock_synchronized",
    "Whether the clock is synchronised.",
);

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    HostTarget::list_all(plan_context)
        .map(|target| target.into_job(CHECK.id, "Clock of", run))
        .collect()
}

async fn run(target: Arc<HostTarget>, context: RunContext) -> CheckResult {
    target
        .evaluate_local_or_reported(&SECTION, clock_sync::collect(), &context, |section, _| {
            evaluate_clock(section)
        })
        .await
}

fn evaluate_clock(&ClockSection { is_synchronized }: &ClockSection) -> CheckResult {
    let result = if is_synchronized {
        CheckResult::pass("The clock is synchronised")
    } else {
        CheckResult::warn(Diagnosis {
            observed: "The clock is not synchronised with a time server".into(),
            meaning: "As the clock drifts, one-time passwords, certificates and scheduled jobs stop working".into(),
            remedy: "Run `sudo timedatectl set-ntp true`, and check that outbound UDP port 123 is open. In a virtual machine whose host sets the clock, suppress this finding".into(),
        })
        .with_alert_delay(AlertLevel::Warn, ALERT_DELAY)
    };
    result.with_metric(&SYNCHRONIZED, is_synchronized.into())
}
