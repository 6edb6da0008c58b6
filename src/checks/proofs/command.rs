//! `proofs.command`: runs a program that follows the monitoring-plugins convention.

use std::{path::Path, sync::Arc};

use super::{ProofResult, ProofTarget, perfdata, plan::plan_jobs};
use crate::{
    checks::{
        Check, RunContext,
        common::results::{exec_error_to_result, resource_exhausted_result},
    },
    client::{docker::Container, redact},
    config::{Argv, ExecutionLocation},
    model::{CheckResult, StateReason},
    system::{
        host,
        process::{self, MAX_OUTPUT_BYTES, ProcessOutput, Termination},
    },
    util::{format_bytes, format_root_cause},
};

pub const CHECK: Check = Check::new(
    "proofs.command",
    "A program that follows the monitoring-plugins convention reports OK",
    |plan_context| plan_jobs(plan_context, &CHECK),
);

type CommandProofTarget = ProofTarget<Argv>;

pub(super) async fn run(proof: Arc<CommandProofTarget>, context: RunContext) -> ProofResult {
    let defaults_to_container = proof.plugin.is_some()
        && proof.service.as_ref().is_some_and(|service| service.container_name.is_some());
    let process_output = match proof.execution_location.unwrap_or(if defaults_to_container {
        ExecutionLocation::Container
    } else {
        ExecutionLocation::Host
    }) {
        ExecutionLocation::Host => run_on_host(&proof).await?,
        ExecutionLocation::Container => run_in_container(&proof, &context).await?,
    };
    Ok(evaluate_output(&proof, &process_output))
}

async fn run_on_host(proof: &CommandProofTarget) -> ProofResult<ProcessOutput> {
    proof.require_trusted_plugin("run a program on this machine")?;
    let program = &proof.spec.0[0];
    let arguments = &proof.spec.0[1..];
    // A relative path in a plugin is resolved against the plugin's directory.
    let plugin_directory = proof
        .plugin
        .as_ref()
        .and_then(|plugin| plugin.file.parent())
        .filter(|_| program.contains('/'));
    let path = plugin_directory.map_or(program.into(), |directory| directory.join(program));
    let process_output =
        process::run_program(&path.to_string_lossy(), arguments).await.map_err(|error| {
            Box::new(if host::is_resource_exhausted(&error) {
                resource_exhausted_result(&format_root_cause(&error))
            } else {
                proof.build_errored_result(format!(
                    "{program} could not be started: {}{}",
                    format_root_cause(&error),
                    if program.contains(' ') {
                        "; separate the arguments in `command` with commas"
                    } else {
                        ""
                    }
                ))
            })
        })?;
    Ok(ProcessOutput {
        stdout: redact::remove_known_secrets(&process_output.stdout),
        stderr: redact::remove_known_secrets(&process_output.stderr),
        ..process_output
    })
}

async fn run_in_container(
    proof: &CommandProofTarget,
    context: &RunContext,
) -> ProofResult<ProcessOutput> {
    let service = proof.require_container_service()?;
    let container = proof.require_running(context).await?;
    if has_host_access(&container) {
        proof.require_trusted_plugin(
            "run a program in a container that has privileged access to this machine",
        )?;
    }
    let process_output = context
        .resources
        .docker
        .run_in_container(&container, service.find_user(&container, context).await, &proof.spec.0)
        .await;
    let mut process_output = process_output.map_err(|error| {
        exec_error_to_result(error, service, "its container", "Run the program on the host instead")
    })?;
    for stream in [&mut process_output.stdout, &mut process_output.stderr] {
        *stream = context.resources.docker.redact(&container, service.kind, stream).await;
    }
    Ok(process_output)
}

/// Whether a program in `container` can reach the host through privileges, host networking or a
/// sensitive bind mount.
fn has_host_access(container: &Container) -> bool {
    const SENSITIVE_PATHS: [&str; 9] =
        ["/", "/bin", "/boot", "/etc", "/home", "/lib", "/root", "/usr", "/var"];
    const SENSITIVE_PREFIXES: [&str; 8] = [
        "/dev",
        "/etc/cron.d",
        "/etc/systemd",
        "/proc",
        "/run",
        "/sys",
        "/var/lib/docker",
        "/var/run",
    ];
    let is_sensitive = |source: &Path| {
        source.extension().is_some_and(|extension| extension == "sock")
            || source.ends_with(".ssh")
            || source.parent() == Some("/home".as_ref())
            || SENSITIVE_PATHS.iter().any(|path| source == Path::new(path))
            || SENSITIVE_PREFIXES.iter().any(|path| source.starts_with(path))
    };
    container.is_privileged
        || container.has_host_access
        || container.network_mode == "host"
        || container.mounts.iter().any(|mount| mount.is_bind && is_sensitive(&mount.source))
}

/// Returns the exit status, or a description of the abnormal termination.
pub(super) fn get_exit_status(termination: Termination) -> Result<i32, String> {
    match termination {
        Termination::Exited(status) => Ok(status),
        Termination::Killed(signal) => Err(format!("was killed by signal {signal}")),
        Termination::OutputLimitExceeded => Err(format!(
            "printed more than {}, and was terminated",
            format_bytes(MAX_OUTPUT_BYTES as u64)
        )),
    }
}

fn evaluate_output(proof: &CommandProofTarget, process_output: &ProcessOutput) -> CheckResult {
    let ProcessOutput { termination, stdout, stderr } = process_output;
    let program = &proof.spec.0[0];
    let (message, samples) = perfdata::parse(stdout);
    let message = redact::sanitize_message(if message.is_empty() {
        stderr.trim().lines().last().unwrap_or_default()
    } else {
        message
    });
    let is_binary = |c: char| c.is_control() && !"\t\r\n\x1b".contains(c);
    let status = match get_exit_status(*termination) {
        Err(description) => return proof.build_errored_result(format!("{program} {description}")),
        Ok(_) if stdout.contains(is_binary) => {
            return proof
                .build_errored_result(format!("{program} printed something that is not text"));
        }
        Ok(status @ 0..=3) => status,
        Ok(status) => {
            let suffix = if message.is_empty() { message } else { format!(": {message}") };
            let mut result = proof.build_errored_result(format!(
                "{program} exited with {status}, which is not from 0 to 3{suffix}"
            ));
            if proof.plugin.is_none() {
                result.meaning = Some("The exit code does not say whether the target works".into());
                result.remedy = Some(
                    "If every error means a failure, use `command: [sh, -c, 'COMMAND || exit 2']`"
                        .into(),
                );
            }
            return result;
        }
    };
    let observed =
        if message.is_empty() { format!("{program} exited with {status}") } else { message };
    let build_diagnosis = |meaning| {
        proof.build_diagnosis(
            observed.clone(),
            meaning,
            "Run the command manually, and fix what it reports",
        )
    };
    let result = match status {
        0 => CheckResult::pass(observed),
        1 => CheckResult::warn(build_diagnosis("needs attention")),
        2 => CheckResult::fail(build_diagnosis("is not working")),
        _ => CheckResult::unverified(
            StateReason::Unavailable,
            build_diagnosis("could not be checked"),
        ),
    };
    result.with_metrics(samples)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::{proofs::test_support::build_proof, test_support::assert_result};

    #[test]
    fn evaluate_output_state_follows_monitoring_plugins_convention() {
        use Termination::{Exited, Killed, OutputLimitExceeded};
        let proof = build_proof("[check_load]");
        for (termination, stdout, stderr, state, text) in [
            (Exited(0), "OK | load=1\nmore", "", "pass", "OK"),
            (Exited(0), "", "", "pass", "check_load exited with 0"),
            (Exited(1), "WARNING", "ignored", "warn", "WARNING"),
            (Exited(2), "", "first\nlast\n", "fail", "last"),
            (Exited(3), "UNKNOWN", "", "unverified/unavailable", "UNKNOWN"),
            (Exited(4), "usage", "", "errored", "not from 0 to 3: usage"),
            (Exited(0), "\0", "", "errored", "not text"),
            (Killed(9), "OK", "", "errored", "killed by signal 9"),
            (OutputLimitExceeded, "OK", "", "errored", "more than 64.0 KiB"),
        ] {
            let output =
                ProcessOutput { termination, stdout: stdout.into(), stderr: stderr.into() };
            assert_result(&evaluate_output(&proof, &output), state, text);
        }
    }
}
