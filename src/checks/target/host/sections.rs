//! Evaluates one section of a host's state, if it is recent enough.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::HostTarget;
use crate::{
    checks::{RunContext, ids},
    fleet::{HostRecord, ReportTimestamps, Section},
    model::{CheckResult, CheckState, Diagnosis, StateReason},
    system::collect::{CollectError, Collected},
    util::{duration_between, format_local_time},
};

/// Selects one section of a host's report.
pub struct SectionAccessor<T> {
    /// The section's name in messages.
    pub display_name: &'static str,
    pub get_section: fn(&HostRecord) -> &Option<Section<T>>,
}

type SectionEvaluator<T> = fn(&T, &HostTarget, ReportTimestamps) -> CheckResult;

impl<T> SectionAccessor<T> {
    /// Whether the section that `target` last sent is complete.
    pub fn is_complete(&self, target: &HostTarget, context: &RunContext) -> bool {
        target.get_host_record(context).is_ok_and(|host| {
            (self.get_section)(&host).as_ref().is_some_and(|section| !section.is_partial)
        })
    }

    /// Whether the last section received evaluates to a failure, regardless of its age.
    pub fn has_failed(
        &self,
        host: &HostRecord,
        target: &HostTarget,
        evaluate: SectionEvaluator<T>,
    ) -> bool {
        let Some(Section { timestamps, content: Some(content), .. }) = (self.get_section)(host)
        else {
            return false;
        };
        evaluate(content, target, *timestamps).state == CheckState::Fail
    }
}

impl HostTarget {
    /// Returns the host's stored reports, or the result for a host that has never reported.
    pub fn get_host_record(
        &self,
        context: &RunContext,
    ) -> Result<Arc<HostRecord>, Box<CheckResult>> {
        context.resources.fleet.hosts.get(&self.name).ok_or_else(|| {
            let diagnosis = Diagnosis {
                observed: format!("{} has never reported", self.name),
                meaning: "The host's state is unknown".into(),
                remedy: "Set up its agent, and check its address and token".into(),
            };
            self.with_reporting_cause(
                CheckResult::unverified(StateReason::NoHistory, diagnosis),
                context,
            )
            .into()
        })
    }

    /// Builds the result for a host that has stopped reporting.
    pub fn build_host_offline_result(
        &self,
        host: &HostRecord,
        context: &RunContext,
    ) -> CheckResult {
        let diagnosis = Diagnosis {
            observed: format!(
                "{} has not reported since {}",
                self.name,
                format_local_time(host.latest_timestamps.last_seen_at)
            ),
            meaning:
                "The host is off, suspended or on another network. Its earlier problems may persist"
                    .into(),
            remedy: "If it is on, check that its agent is running and that its clock is correct"
                .into(),
        };
        self.with_reporting_cause(
            CheckResult::unverified(StateReason::HostOffline, diagnosis),
            context,
        )
    }

    /// Adds the host's `reliability.reporting` finding as a possible cause, unless that is the
    /// finding being evaluated.
    fn with_reporting_cause(&self, result: CheckResult, context: &RunContext) -> CheckResult {
        let reporting_key = self.build_key(ids::RELIABILITY_REPORTING);
        result.with_possible_causes((reporting_key != context.key).then_some(reporting_key))
    }

    /// Returns the time until a report with these `timestamps` is stale, or `None` if it already
    /// is.
    pub fn get_remaining_time(
        &self,
        timestamps: ReportTimestamps,
        context: &RunContext,
    ) -> Option<Duration> {
        self.get_remote_config()?
            .away_after
            .0
            .checked_sub(duration_between(timestamps.last_seen_at, context.now))
    }

    /// Returns a section and the time until it is stale, or the result if it is missing or stale.
    pub fn get_fresh_section<'a, T>(
        &self,
        host: &'a HostRecord,
        accessor: &SectionAccessor<T>,
        context: &RunContext,
    ) -> Result<(&'a T, Duration), Box<CheckResult>> {
        let host_remaining_time = self
            .get_remaining_time(host.latest_timestamps, context)
            .ok_or_else(|| self.build_host_offline_result(host, context))?;
        let name = &self.name;
        let display_name = accessor.display_name;
        let build_unverified_result =
            |observed| build_unreadable_result(observed).with_ttl(host_remaining_time);
        let Some(Section { timestamps, content, .. }) = (accessor.get_section)(host) else {
            return Err(build_unverified_result(format!(
                "{name} reports, and has not sent its {display_name}"
            ))
            .into());
        };
        let remaining_time = self.get_remaining_time(*timestamps, context).ok_or_else(|| {
            build_unverified_result(format!(
                "{name} has not sent its {display_name} since {}",
                format_local_time(timestamps.last_seen_at)
            ))
        })?;
        Ok((
            content.as_ref().ok_or_else(|| {
                build_unverified_result(format!("{name} could not read its {display_name}"))
            })?,
            remaining_time,
        ))
    }

    /// Evaluates the section that a remote host sent, or that `collect` reads on the local host.
    /// `evaluate` also gets the time of the collection.
    pub async fn evaluate_local_or_reported<T>(
        &self,
        accessor: &SectionAccessor<T>,
        collect: impl Future<Output = Collected<T>>,
        context: &RunContext,
        evaluate: impl FnOnce(&T, Timestamp) -> CheckResult,
    ) -> CheckResult {
        if self.get_remote_config().is_some() {
            return self.evaluate_section(accessor, context, |section, _, timestamps| {
                evaluate(section, timestamps.collected_at)
            });
        }
        match collect.await {
            Ok(section) => evaluate(&section, context.now),
            Err(CollectError::NotApplicable(reason)) => build_not_applicable_result(reason),
            Err(CollectError::Failed(observed)) => CheckResult::unverified(
                StateReason::Unavailable,
                Diagnosis {
                    observed,
                    meaning: format!(
                        "A problem with the host's {} could go unnoticed",
                        accessor.display_name
                    ),
                    remedy: "Run that program as stackproof's user, and fix its error".into(),
                },
            ),
        }
    }

    /// Evaluates a section as of the sender's clock. Evaluating the same report again is not a new
    /// observation.
    pub fn evaluate_section<T>(
        &self,
        accessor: &SectionAccessor<T>,
        context: &RunContext,
        evaluate: impl FnOnce(&T, &Self, ReportTimestamps) -> CheckResult,
    ) -> CheckResult {
        let evaluation = self.get_host_record(context).and_then(|host| {
            let Some(Section { timestamps, is_partial, .. }) = (accessor.get_section)(&host) else {
                return Ok(build_unreported_result(accessor.display_name));
            };
            let (content, remaining_time) = self.get_fresh_section(&host, accessor, context)?;
            let mut result = evaluate(content, self, *timestamps);
            if *is_partial && result.state == CheckState::Pass {
                result = build_unreadable_result(format!(
                    "{} could not read all of its {}",
                    self.name, accessor.display_name
                ));
            }
            Ok(result.with_collected_at(timestamps.last_seen_at).with_ttl(remaining_time))
        });
        evaluation.unwrap_or_else(|early_result| *early_result)
    }
}

/// Builds the result for a host that does not have what a check tests.
pub fn build_not_applicable_result(observed: impl Into<String>) -> CheckResult {
    CheckResult::skipped(
        StateReason::NotInstalled,
        Diagnosis {
            observed: observed.into(),
            meaning: "The check does not apply to this host".into(),
            remedy: "No action is needed".into(),
        },
    )
}

fn build_unreadable_result(observed: String) -> CheckResult {
    let diagnosis = Diagnosis {
        observed,
        meaning: "A problem on that host could go unnoticed".into(),
        remedy: "Run its agent manually, as root or an administrator, and read its output".into(),
    };
    CheckResult::unverified(StateReason::Unavailable, diagnosis)
}

fn build_unreported_result(display_name: &str) -> CheckResult {
    let diagnosis = Diagnosis {
        observed: format!("The host's agent does not report its {display_name}"),
        meaning: "This is not monitored on that host".into(),
        remedy: "No action is needed, unless it should be monitored".into(),
    };
    CheckResult::skipped(StateReason::NotConfigured, diagnosis)
}

/// Builds the result for a host whose devices are all listed under `ignore`.
pub fn build_all_ignored_result(display_name: &str) -> CheckResult {
    let diagnosis = Diagnosis {
        observed: format!("Each of the host's {display_name} is listed under `ignore`"),
        meaning: "None is monitored".into(),
        remedy: "Remove one from that list to monitor it".into(),
    };
    CheckResult::skipped(StateReason::Disabled, diagnosis)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::test_support::{
        assert_result, build_host_record, build_host_target, build_run_context,
    };
    use serde_json::json;

    #[test]
    fn evaluate_section_passes_only_if_recent_and_complete() {
        let complete = json!({"disk": {"volumes": []}});
        let partial = json!({"disk": {"status": "error", "volumes": []}});
        let failed = json!({"disk": {"status": "error"}});
        for (snapshot, age_minutes, state, text) in [
            (Some(&complete), 60, "pass", "evaluated"),
            (Some(&complete), 61, "unverified/away", "has not reported since"),
            (Some(&partial), 0, "unverified/unavailable", "could not read all of its free space"),
            (Some(&failed), 0, "unverified/unavailable", "could not read its free space"),
            (Some(&json!({})), 0, "skipped/not_configured", "does not report its free space"),
            (None, 0, "unverified/no_history", "has never reported"),
        ] {
            let context = build_run_context();
            let host = snapshot
                .map(|snapshot| build_host_record(snapshot, Duration::from_mins(age_minutes)));
            context
                .resources
                .fleet
                .hosts
                .publish(|hosts| hosts.extend(host.map(|host| ("pc".into(), host.into()))));
            let result = build_host_target("").evaluate_section(
                &SectionAccessor { display_name: "free space", get_section: |host| &host.disk },
                &context,
                |_, _, _| CheckResult::pass("evaluated"),
            );
            assert_result(&result, state, text);
        }
    }
}
