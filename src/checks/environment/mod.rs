//! Checks of the platform, its services and power, and the Docker installation.

mod clock;
mod compose;
mod daemon;
mod docker;
mod platform;
mod units;
mod ups;
mod virtualisation;

use super::{
    Check, Job, PlanContext, RunContext,
    common::results::{HOST_MOUNT_REMEDY, host_not_accessible_result},
};
use crate::{
    config_types::DockerEndpoint,
    model::{CheckResult, CheckState, Diagnosis, FindingKey, StateReason},
    system::host_root,
    util::format_root_cause,
};

pub const CHECKS: &[Check] = &[
    platform::CHECK,
    virtualisation::CHECK,
    docker::CHECK,
    daemon::CHECK,
    compose::CHECK,
    units::CHECK,
    ups::CHECK,
    clock::CHECK,
];

/// Whether this check has ever found its program. If so, a missing program is a failure.
fn was_installed(context: &RunContext) -> bool {
    context.load_state().unwrap_or(false)
}

/// Records in the check's state that the program is installed, unless `result` is skipped or has
/// the reason `Unavailable`.
fn record_installed(result: CheckResult) -> CheckResult {
    if result.state == CheckState::Skipped || result.reason == Some(StateReason::Unavailable) {
        result
    } else {
        result.with_state(&true)
    }
}

/// Plans a job that checks a program on the host. A container without `/host` would find only its
/// own programs.
fn plan_host_program_job<F>(
    plan_context: &PlanContext,
    check_id: &'static str,
    title: &str,
    run: fn(RunContext) -> F,
) -> Vec<Job>
where
    F: Future<Output = CheckResult> + Send + 'static,
{
    let key = FindingKey::new(check_id);
    vec![if plan_context.loaded_config.config.docker == DockerEndpoint::Off {
        Job::from_result(key, title, docker_disabled_result())
    } else if plan_context.stack.runtime_location.is_in_container() && !host_root::is_mounted() {
        let result = host_not_accessible_result("the host's programs", HOST_MOUNT_REMEDY);
        Job::from_result(key, title, result)
    } else {
        Job::new(
            key,
            title,
            run,
            |run, context| async move { record_installed(run(context).await) },
        )
    }]
}

fn docker_disabled_result() -> CheckResult {
    CheckResult::skipped(
        StateReason::Disabled,
        Diagnosis {
            observed: "The configuration says `docker: off`".into(),
            meaning: "Nothing about Docker is checked".into(),
            remedy: "Set `docker: auto` to check Docker".into(),
        },
    )
}

/// Returns the result for a `program` that was not found.
fn program_not_found_result(program: &str, context: &RunContext) -> CheckResult {
    if !was_installed(context) {
        return CheckResult::skipped(
            StateReason::NotInstalled,
            Diagnosis {
                observed: format!("{program} is not installed"),
                meaning: "This matters only if the stack uses the program".into(),
                remedy: "If the stack uses the program, install it or add it to stackproof's PATH"
                    .into(),
            },
        );
    }
    CheckResult::fail(Diagnosis {
        observed: format!("{program} was installed, and is now missing"),
        meaning: "Services that rely on the program cannot be started or updated".into(),
        remedy: format!(
            "Reinstall the program. If you removed it on purpose, run `{} forget --check {}`",
            context.resources.command_prefix, context.key.check
        ),
    })
}

fn unreadable_kernel_result(error: &std::io::Error) -> CheckResult {
    CheckResult::unverified(
        StateReason::Unavailable,
        Diagnosis {
            observed: format!("Could not read the kernel's release: {}", format_root_cause(error)),
            meaning: "A platform that breaks links or bind mounts would go unnoticed".into(),
            remedy: "Run stackproof where it can read /proc/sys/kernel".into(),
        },
    )
}

#[cfg(test)]
mod tests {
    use std::{io, sync::Arc};

    use super::*;
    use crate::checks::test_support::{assert_result, build_run_context};

    #[test]
    fn program_not_found_previously_installed_fails() {
        let mut context = build_run_context();
        context.states = [(context.key.clone(), Arc::new(true.into()))].into();
        assert_result(&program_not_found_result("Compose", &context), "fail", "is now missing");
    }

    #[test]
    fn record_installed_skipped_or_unavailable_result_stores_nothing() {
        for (result, expected_is_stored) in [
            (CheckResult::pass("The program runs"), true),
            (program_not_found_result("Compose", &build_run_context()), false),
            (unreadable_kernel_result(&io::Error::other("EMFILE")), false),
        ] {
            let result = record_installed(result);
            assert_eq!(result.persisted_state.is_some(), expected_is_stored, "{}", result.observed);
        }
    }
}
