//! Converts errors and missing prerequisites to check results.

use crate::{
    checks::{ids, target::service::ServiceTarget},
    client::{
        docker::{DockerError, ExecError},
        net::ConnectError,
    },
    model::{CheckResult, Diagnosis, FindingKey, StateReason},
    util::{format_duration, format_root_cause},
};

/// The remedy for a file or a program of the Docker host that stackproof cannot access.
pub const HOST_MOUNT_REMEDY: &str =
    "Run stackproof on the Docker host, or in a container there with the volume `/:/host:ro`";

/// Converts a Docker API error to an `unverified` result.
pub fn docker_error_to_result(error: DockerError) -> CheckResult {
    let (reason, observed, remedy) = match error {
        DockerError::Denied => (
            StateReason::Permission,
            "The Docker daemon, or a socket proxy, refused the request".into(),
            "Allow containers, images, info, networks and events in the socket proxy",
        ),
        DockerError::Unreachable(message) => (
            StateReason::Unavailable,
            format!("The Docker daemon cannot be reached: {message}"),
            "Start the daemon, or give stackproof access to its socket",
        ),
        DockerError::NotFound => (
            StateReason::Unavailable,
            "The container was removed during the check".into(),
            "Run the check again",
        ),
        DockerError::Failed(message) => {
            (StateReason::Unavailable, message, "Read `journalctl -u docker -n 50`")
        }
    };
    let diagnosis = Diagnosis {
        observed,
        meaning: "The state of the container is unknown".into(),
        remedy: remedy.into(),
    };
    CheckResult::unverified(reason, diagnosis)
        .with_possible_causes([FindingKey::new(ids::ENVIRONMENT_DAEMON)])
}

/// Converts an exec error to an `unverified` result. `location` names what the command was to
/// access, and `alternative` is a remedy that needs no exec.
pub fn exec_error_to_result(
    error: ExecError,
    target: &ServiceTarget,
    location: &str,
    alternative: &str,
) -> CheckResult {
    let (reason, observed, remedy) = match error {
        ExecError::MissingTool(tool) => (
            StateReason::NotInstalled,
            format!("{}'s image has no `{tool}`", target.name),
            alternative.into(),
        ),
        ExecError::Docker(DockerError::Denied) => (
            StateReason::Permission,
            "The Docker daemon, or a socket proxy, does not allow running a command in a container"
                .into(),
            format!(
                "Allow exec, which docker-socket-proxy does with `EXEC=1` and `POST=1`. Or: {alternative}"
            ),
        ),
        ExecError::NoOutput => (
            StateReason::Unavailable,
            format!(
                "A command in {} produced no output; a socket proxy may have dropped it",
                target.name
            ),
            format!("Allow upgraded connections in the socket proxy. Or: {alternative}"),
        ),
        ExecError::TimedOut(timeout) => (
            StateReason::Timeout,
            format!("No response from {location} after {}", format_duration(timeout)),
            "Check the disk or NAS, and the network path to it".into(),
        ),
        ExecError::Docker(error) => return docker_error_to_result(error),
    };
    let meaning = "The container's files and access there could not be checked".into();
    CheckResult::unverified(reason, Diagnosis { observed, meaning, remedy })
}

/// Converts a failed connection to `address` to a result.
pub fn connect_error_to_result(
    address: &str,
    error: &ConnectError,
    meaning: &str,
    remedy: String,
) -> CheckResult {
    if let ConnectError::ResourceExhausted(io_error) = error {
        return resource_exhausted_result(&format_root_cause(io_error));
    }
    let observed = error.describe(address);
    CheckResult::fail(Diagnosis { observed, meaning: meaning.into(), remedy }).retryable()
}

/// Builds the result for any check of a service that is declared `stopped: true`.
pub fn build_declared_stopped_result(name: &str) -> CheckResult {
    CheckResult::skipped(
        StateReason::Stopped,
        Diagnosis {
            observed: format!("{name} is declared as stopped"),
            meaning: "The service is not expected to respond".into(),
            remedy: "Remove `stopped: true` when it runs again".into(),
        },
    )
}

/// Returns the result for a `resource` of the Docker host that stackproof cannot access.
pub fn host_not_accessible_result(resource: &str, remedy: &str) -> CheckResult {
    CheckResult::unverified(
        StateReason::HostNotAccessible,
        Diagnosis {
            observed: format!("stackproof cannot access {resource} from where it runs"),
            meaning: "A result from stackproof's own container or machine would not apply to the Docker host"
                .into(),
            remedy: remedy.into(),
        },
    )
}

/// Builds the result for a run in which this process ran out of file descriptors or memory.
pub fn resource_exhausted_result(error: &str) -> CheckResult {
    CheckResult::unverified(
        StateReason::Unavailable,
        Diagnosis {
            observed: format!("The check could not run: {error}"),
            meaning: "stackproof itself has run out of file descriptors or memory".into(),
            remedy: "Raise its open file limit to at least 1,024 (`ulimit -n`), and free memory"
                .into(),
        },
    )
}

#[cfg(test)]
mod tests {
    use std::{io::ErrorKind, time::Duration};

    use super::*;
    use crate::checks::test_support::{assert_result, build_service_target};

    #[test]
    fn exec_error_to_result_any_error_is_unverified() {
        let cases = [
            (ExecError::MissingTool("sh".into()), "unverified/not_installed", "no `sh`"),
            (ExecError::NoOutput, "unverified/unavailable", "no output"),
            (ExecError::TimedOut(Duration::from_secs(25)), "unverified/timeout", "from /data"),
            (ExecError::Docker(DockerError::Denied), "unverified/permission", "running a command"),
            (ExecError::Docker(DockerError::NotFound), "unverified/unavailable", "was removed"),
        ];
        for (error, expected_state, expected_text) in cases {
            let result =
                exec_error_to_result(error, &build_service_target("app"), "/data", "Retry");
            assert_result(&result, expected_state, expected_text);
        }
    }

    #[test]
    fn connect_error_to_result_fails_unless_cause_is_local() {
        let cases = [
            (ConnectError::Refused(ErrorKind::ConnectionRefused.into()), "fail", "app:80 failed"),
            (ConnectError::Dns(ErrorKind::NotFound.into()), "fail", "does not resolve"),
            (ConnectError::Timeout(Duration::from_secs(4)), "fail", "No connection"),
            (
                ConnectError::ResourceExhausted(ErrorKind::OutOfMemory.into()),
                "unverified/unavailable",
                "could not run",
            ),
        ];
        for (error, expected_state, expected_text) in cases {
            let result = connect_error_to_result("app:80", &error, "It is down", "Start it".into());
            assert_result(&result, expected_state, expected_text);
            assert_eq!(result.is_network_failure, expected_state == "fail", "{error:?}");
        }
    }
}
