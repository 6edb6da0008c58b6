//! Combines the results of a host's devices into the one result of a check.

use crate::model::CheckResult;

/// Returns the worst of `results`, with the observations of all that are as bad or warn, and every sample.
pub fn merge_device_results(mut results: Vec<CheckResult>) -> Option<CheckResult> {
    results.sort_by_key(|result| result.state);
    results.into_iter().reduce(|mut worst, result| {
        if result.state == worst.state || result.state.is_warn_or_fail() {
            worst.observed = format!("{}. {}", worst.observed, result.observed);
        }
        worst.with_metrics(result.samples)
    })
}
