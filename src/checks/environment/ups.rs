//! `environment.ups`: evaluates each UPS that Network UPS Tools monitors.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use crate::{
    checks::{
        Check, Job, PlanContext, RunContext, Trigger,
        target::host::{
            HostTarget,
            devices::merge_device_results,
            missing::format_forget_command,
            sections::{SectionAccessor, build_not_applicable_result},
        },
    },
    model::{CheckResult, Diagnosis, MetricDescriptor, StateReason},
    system::ups::{self, UpsReport, UpsSection},
    util::{format_duration, shell_quote},
};

pub const CHECK: Check =
    Check::new("environment.ups", "Each UPS has mains power and a good battery", plan)
        // The state is the names of the devices that were seen.
        .with_state::<BTreeSet<String>>()
        .with_triggers(&[Trigger::HostReport]);

const SECTION: SectionAccessor<UpsSection> =
    SectionAccessor { display_name: "UPS", get_section: |host| &host.ups };
const UNPROTECTED_MEANING: &str = "A power failure would stop the machine without a clean shutdown";

static CHARGE: MetricDescriptor = MetricDescriptor::per_host_gauge(
    "stackproof_ups_charge_ratio",
    "The charge of a UPS's battery.",
);
static RUNTIME: MetricDescriptor = MetricDescriptor::per_host_gauge(
    "stackproof_ups_runtime_seconds",
    "How long a UPS expects its battery to last.",
);

fn plan(plan_context: &PlanContext) -> Vec<Job> {
    HostTarget::list_all(plan_context)
        .map(|target| target.into_job(CHECK.id, "UPS of", run))
        .collect()
}

async fn run(target: Arc<HostTarget>, context: RunContext) -> CheckResult {
    let evaluate = |section: &UpsSection, _| {
        let mut names: BTreeSet<String> = context.load_state().unwrap_or_default();
        names.extend(section.devices.iter().map(|ups| ups.name.clone()));
        names.retain(|name| !target.is_ignored(name));
        let evaluate_name =
            |name: &String| match section.devices.iter().find(|ups| ups.name == *name) {
                Some(ups) => evaluate_ups(ups),
                None => CheckResult::warn(Diagnosis {
                    observed: format!("{name} was monitored, and no NUT server lists it now"),
                    meaning: UNPROTECTED_MEANING.into(),
                    remedy: format!(
                        "Run `sudo systemctl restart nut-server`. If you removed the UPS, run `{}`",
                        format_forget_command(&target, &context)
                    ),
                }),
            };
        match merge_device_results(names.iter().map(evaluate_name).collect()) {
            Some(result) => result.with_state(&names),
            None => build_not_applicable_result("Network UPS Tools monitors no UPS here"),
        }
    };
    target.evaluate_local_or_reported(&SECTION, ups::collect(), &context, evaluate).await
}

fn evaluate_ups(ups: &UpsReport) -> CheckResult {
    let has_flag = |flag| {
        ups.status.iter().flat_map(|status| status.split(' ')).any(|set_flag| set_flag == flag)
    };
    let runtime = ups.runtime_seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let battery = [
        ups.charge_percent.map(|percent| format!(", at {percent:.0}%")),
        runtime.map(|runtime| format!(", for about {}", format_duration(runtime))),
    ];
    let battery: String = battery.into_iter().flatten().collect();
    let diagnose = |predicate: &str, meaning: &str, remedy: &str| Diagnosis {
        observed: format!("{} {predicate}", ups.name),
        meaning: meaning.into(),
        remedy: remedy.into(),
    };
    // A UPS that tests or calibrates its battery runs on it.
    let is_on_battery = has_flag("OB") && !has_flag("CAL");
    let result = if has_flag("FSD") || (is_on_battery && has_flag("LB")) {
        CheckResult::fail(diagnose(
            &format!("is on battery, which is low{battery}"),
            "The machine is about to shut down or lose power",
            "Restore mains power, or shut down now",
        ))
    } else if is_on_battery {
        CheckResult::warn(diagnose(
            &format!("is on battery{battery}"),
            "Mains power has failed",
            "Check the circuit breaker and the UPS's plug. Shut down what is not needed",
        ))
    } else if ups.is_stale {
        CheckResult::warn(diagnose(
            "has stale data",
            UNPROTECTED_MEANING,
            "Check the UPS's data cable, then restart its driver with `sudo upsdrvctl start`",
        ))
    } else if has_flag("RB") {
        CheckResult::warn(diagnose(
            "needs a new battery",
            UNPROTECTED_MEANING,
            "Replace the battery",
        ))
    } else if has_flag("LB") {
        CheckResult::warn(diagnose(
            &format!("has a low battery{battery}"),
            UNPROTECTED_MEANING,
            "Let it charge. If it stays low, replace the battery",
        ))
    } else if ["OVER", "BYPASS"].into_iter().any(has_flag) {
        CheckResult::warn(diagnose(
            "is overloaded or bypassed",
            UNPROTECTED_MEANING,
            "Reduce its load, and check its display",
        ))
    } else if has_flag("OL") || has_flag("CAL") {
        CheckResult::pass(format!("{} has mains power. Its battery is ready{battery}", ups.name))
    } else {
        let reason = ups.read_error.as_deref().unwrap_or("it reports no power source");
        let remedy =
            format!("Check that NUT runs; `upsc {}` shows what it reports", shell_quote(&ups.name));
        CheckResult::unverified(
            StateReason::Unavailable,
            diagnose(
                &format!("cannot be read: {reason}"),
                "A power failure could go unnoticed",
                &remedy,
            ),
        )
    };
    result
        .with_metrics(
            ups.charge_percent
                .map(|percent| CHARGE.build_sample("ups", &ups.name, percent / 100.0)),
        )
        .with_metrics(
            ups.runtime_seconds.map(|seconds| RUNTIME.build_sample("ups", &ups.name, seconds)),
        )
}
