//! The result for disks and volumes that a machine had, and no longer lists.

use super::HostTarget;
use crate::{
    checks::RunContext,
    model::{CheckResult, CheckState, Diagnosis},
    util::{join_truncated, shell_quote},
};

/// A disk or volume that is absent from a complete listing.
pub struct MissingDevice {
    pub name: String,
    pub was_failing: bool,
}

/// Returns the command that deletes the running check's stored devices for `target`.
pub fn format_forget_command(target: &HostTarget, context: &RunContext) -> String {
    format!(
        "{} forget --check {} --subject {}",
        context.resources.command_prefix,
        context.key.check,
        shell_quote(&target.name)
    )
}

/// Adds the `missing` devices to `result`, which is about the present ones. A missing device is a
/// warning, or a failure if it was failing.
pub fn include_missing_devices(
    result: CheckResult,
    missing: &[MissingDevice],
    forget_command: &str,
) -> CheckResult {
    if missing.is_empty() {
        return result;
    }
    let describe_device = |device: &MissingDevice| {
        let history = if device.was_failing { "was failing, and has" } else { "has" };
        format!("{} {history} disappeared", device.name)
    };
    let observed = join_truncated(missing.iter().map(describe_device));
    let was_failing = missing.iter().any(|device| device.was_failing);
    if result.state == CheckState::Fail {
        let mut result = result;
        result.observed = format!("{}. {observed}", result.observed);
        return result;
    }
    let diagnosis = Diagnosis {
        observed: if result.state == CheckState::Warn {
            format!("{observed}. {}", result.observed)
        } else {
            observed
        },
        meaning:
            "The device has failed, or is disconnected or unmounted. Its files are unavailable"
                .into(),
        remedy: format!(
            "Check the disk and its cables. If you removed or replaced it, run `{forget_command}`"
        ),
    };
    let missing_result =
        if was_failing { CheckResult::fail(diagnosis) } else { CheckResult::warn(diagnosis) };
    missing_result.with_dependents_inhibited().with_metrics(result.samples)
}
