//! One run of one job, which always produces a result by its deadline.

use std::{any::Any, borrow::Cow, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::Instrument;

use super::{Plan, ScheduledJob, concurrency::ConcurrencyLimiter};
use crate::{
    checks::{CheckStates, Job, RunContext, SharedResources, TimeoutClass, ids},
    config_types::ConfigDuration,
    model::{
        CheckOutput, CheckResult, CheckState, CompletedRun, Diagnosis, FindingKey, Liveness,
        StateReason,
    },
    util::{format_duration, truncate_chars},
};

/// The time budget shared by all runs of one request. It leaves 1 s of 30 s for storing and
/// printing.
const REQUEST_TIME_BUDGET: Duration = Duration::from_secs(29);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(250);
/// The length limit of observed text, which may quote a server's response.
const MAX_TEXT_CHARS: usize = 600;

/// An on-demand request to run a job.
#[derive(Clone, Copy, Debug)]
pub struct RunRequest {
    pub requested_at: Instant,
    pub allow_disruptive: bool,
    /// Whether the request names both a check and a service.
    pub force: bool,
    /// Whether the request names checks or categories.
    pub names_checks: bool,
}

pub(super) struct JobRun {
    pub plan: Arc<Plan>,
    /// The job's index in `plan`.
    pub index: usize,
    pub resources: Arc<SharedResources>,
    pub limiter: Arc<ConcurrencyLimiter>,
    /// `None` for a scheduled run.
    pub request: Option<RunRequest>,
    pub check_states: CheckStates,
}

impl JobRun {
    pub async fn run(self) -> CompletedRun {
        let FindingKey { check, service, subject } = &self.plan.jobs()[self.index].job.key;
        let span = tracing::debug_span!(
            "job",
            check = &**check,
            service = service.as_deref(),
            subject = subject.as_deref()
        );
        let mut run = self.execute().instrument(span.clone()).await;
        let state =
            run.output.results_mut().map(|result| result.state).min().map(CheckState::as_str);
        tracing::debug!(parent: &span, state, duration = ?run.elapsed, "check finished");
        run
    }

    async fn execute(self) -> CompletedRun {
        let scheduled_job = &self.plan.jobs()[self.index];
        let timeout =
            scheduled_job.timeout.unwrap_or(scheduled_job.timeout_class.get_default_timeout());
        // A longer configured timeout extends the budget.
        let is_named = self.request.is_some_and(|request| request.names_checks);
        let extends_budget = scheduled_job.timeout.is_some()
            || (is_named && scheduled_job.timeout_class == TimeoutClass::Backup);
        let budget =
            if extends_budget { REQUEST_TIME_BUDGET.max(timeout) } else { REQUEST_TIME_BUDGET };
        let budget_deadline = self.request.map(|request| request.requested_at + budget);

        let permit = self.limiter.acquire_permit();
        let permit = match budget_deadline {
            Some(budget_deadline) => timeout_at(budget_deadline, permit).await.ok(),
            None => Some(permit.await),
        };
        let started_at = Instant::now();
        let deadline = budget_deadline.into_iter().fold(started_at + timeout, Instant::min);
        // The longer timeout of a listing does not apply to connecting.
        let base_timeout =
            scheduled_job.timeout.unwrap_or(TimeoutClass::Local.get_default_timeout());
        let context = RunContext {
            resources: self.resources.clone(),
            key: scheduled_job.job.key.clone(),
            now: self.resources.clock.now(),
            is_on_demand: self.request.is_some(),
            is_named,
            is_forced: self.request.is_some_and(|request| request.force),
            allow_disruptive: self.request.is_some_and(|request| request.allow_disruptive),
            deadline,
            connect_timeout: base_timeout
                .saturating_sub(compute_retry_delay(base_timeout))
                .mul_f64(0.45),
            states: self.check_states,
        };

        let mut liveness = Liveness::Completed;
        let mut output = match (scheduled_job.disruption, permit) {
            (Some(disruption), _) if !context.allow_disruptive => {
                build_opt_in_result(disruption, &context).into()
            }
            (_, None) => build_budget_exhausted_result().into(),
            (_, Some(permit)) => {
                let future = AssertUnwindSafe(run_with_retry(
                    &scheduled_job.job,
                    context,
                    compute_retry_delay(timeout),
                ))
                .catch_unwind();
                // Boxed, so that the thousands of futures that wait for a permit stay small.
                match permit.run(Box::pin(timeout_at(deadline, future))).await {
                    Ok(Ok(output)) => output,
                    Ok(Err(panic)) => build_panic_result(&*panic).into(),
                    Err(_) => {
                        // A run that the budget cut short did not get its whole timeout.
                        if deadline == started_at + timeout {
                            liveness = Liveness::TimedOut;
                        }
                        build_timeout_result(scheduled_job, started_at.elapsed()).into()
                    }
                }
            }
        };
        if let Some(result) = output.results_mut().next().filter(|_| scheduled_job.job.is_liveness)
        {
            result.liveness = Some(liveness);
        }
        output
            .results_mut()
            .for_each(|result| self.resources.disruption_locks.apply_grace_period(result));
        // Truncate last: a truncated secret would no longer be recognized.
        let sanitize = |text: &mut String| {
            self.plan.secrets.redact(text);
            self.resources.sessions.redact(text);
            truncate_chars(text, MAX_TEXT_CHARS);
        };
        output
            .results_mut()
            .for_each(|result| finalize_result(result, &scheduled_job.job, &sanitize));
        if let CheckOutput::Listing { items, .. } = &mut output {
            items
                .iter_mut()
                .flat_map(|item| [&mut item.subject, &mut item.title])
                .for_each(sanitize);
        }
        CompletedRun {
            key: scheduled_job.job.key.clone(),
            display_names: scheduled_job.display_names.clone(),
            is_listing: scheduled_job.job.is_listing,
            output,
            started_at: started_at.into_std(),
            elapsed: started_at.elapsed(),
            finished_at: Timestamp::now(),
        }
    }
}

fn compute_retry_delay(timeout: Duration) -> Duration {
    MAX_RETRY_DELAY.min(timeout / 10)
}

/// Runs `job`. After a network failure, runs it once more after `retry_delay`, and notes in the
/// result whether the failure was transient or persistent.
async fn run_with_retry(job: &Job, context: RunContext, retry_delay: Duration) -> CheckOutput {
    let first_observed = match job.run(context.clone()).await {
        CheckOutput::Single(result) if result.is_network_failure => result.observed,
        output => return output,
    };
    sleep(retry_delay).await;
    let mut retry_output = job.run(context).await;
    if let CheckOutput::Single(result) = &mut retry_output {
        let (kind, note) = if result.is_network_failure {
            ("persistent", " (persistent: tried twice)".to_owned())
        } else {
            (
                "transient",
                format!(" (on a second try, after a transient failure: {first_observed})"),
            )
        };
        result.observed.push_str(&note);
        result.details.insert("network_failure".into(), kind.into());
    }
    retry_output
}

/// Adds possible causes to `result` and sanitizes its text. This applies to every result, so that
/// no check can omit it.
fn finalize_result(result: &mut CheckResult, job: &Job, sanitize: &impl Fn(&mut String)) {
    let is_inconclusive =
        result.state == CheckState::Unverified && result.reason != Some(StateReason::OptIn);
    if result.reason == Some(StateReason::Timeout) && !job.timeout_causes.is_empty() {
        result.possible_causes.splice(0..0, job.timeout_causes.iter().cloned());
    } else if is_inconclusive || result.liveness == Some(Liveness::TimedOut) {
        result.possible_causes.splice(0..0, job.prerequisites.iter().cloned());
    }
    if result.state.is_warn_or_fail() || is_inconclusive {
        result.possible_causes.extend_from_slice(&job.depends_on);
        let late_dependencies = job.late_dependencies.as_ref().and_then(|keys| keys.get());
        result.possible_causes.extend(late_dependencies.into_iter().flatten().cloned());
    }
    sanitize(&mut result.observed);
    result.log_excerpt.iter_mut().for_each(sanitize);
    // The result stays in memory until the next run, with thousands of others.
    result.observed.shrink_to_fit();
    result.samples.shrink_to_fit();
    result.possible_causes.shrink_to_fit();
    result.details.values_mut().for_each(|value| sanitize_value(value, sanitize));
    for (_, text) in result.samples.iter_mut().flat_map(|sample| &mut sample.labels) {
        if let Cow::Owned(text) = text {
            sanitize(text);
        }
    }
}

fn sanitize_value(value: &mut Value, sanitize: &impl Fn(&mut String)) {
    match value {
        Value::String(text) => sanitize(text),
        Value::Array(list) => list.iter_mut().for_each(|value| sanitize_value(value, sanitize)),
        Value::Object(map) => map.values_mut().for_each(|value| sanitize_value(value, sanitize)),
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

fn build_opt_in_result(disruption: &str, context: &RunContext) -> CheckResult {
    CheckResult::unverified(
        StateReason::OptIn,
        Diagnosis {
            observed: format!("Not run, because it {disruption}"),
            meaning: "This check cannot verify anything without that disruption".into(),
            remedy: format!(
                "At a convenient time, run `{} doctor --disruptive --only {}`",
                context.resources.command_prefix, context.key.check
            ),
        },
    )
}

fn build_timeout_result(scheduled_job: &ScheduledJob, elapsed: Duration) -> CheckResult {
    let diagnose_latency = |limit: Option<ConfigDuration>| {
        let limit = humantime::format_duration(limit.filter(|limit| elapsed >= limit.0)?.0);
        Some(Diagnosis {
            observed: format!("No response after {}, and the limit is {limit}", format_duration(elapsed)),
            meaning: "The server is hung, or slower than `max_latency` allows".into(),
            remedy: "Check whether the server is overloaded, and restart it if it is hung. If it is only slow, raise `max_latency`".into(),
        })
    };
    let limits = scheduled_job.job.latency_limits;
    if let Some(diagnosis) = diagnose_latency(limits.fail) {
        return CheckResult::fail(diagnosis);
    } else if let Some(diagnosis) = diagnose_latency(limits.warn) {
        return CheckResult::warn(diagnosis);
    }
    let (meaning, advice) = match scheduled_job.timeout_class {
        TimeoutClass::Local | TimeoutClass::Internet | TimeoutClass::Listing => (
            "The target may be hung, or only slow",
            "Check whether the target is overloaded, and restart it if it is hung",
        ),
        TimeoutClass::Disk | TimeoutClass::Backup => (
            "The disk or share may be unresponsive, and any program that accesses it would hang too",
            "Check the disk or NAS, and its network connection",
        ),
    };
    let timeout_location = match &*scheduled_job.job.key.check {
        check if check.starts_with(ids::PROOF_PREFIX) => "in the proof".into(),
        check => format!("for `{check}` under `checks`"),
    };
    CheckResult::unverified(
        StateReason::Timeout,
        Diagnosis {
            observed: format!("No response after {}", format_duration(elapsed)),
            meaning: meaning.into(),
            remedy: format!(
                "{advice}. If it is only slow, set a longer `timeout` {timeout_location}"
            ),
        },
    )
}

fn build_budget_exhausted_result() -> CheckResult {
    CheckResult::unverified(
        StateReason::Timeout,
        Diagnosis {
            observed: "Not run: hung checks used up the time budget".into(),
            meaning: "This check has no new result".into(),
            remedy: "Run this check alone, with --only, --service or --subject".into(),
        },
    )
}

fn build_panic_result(panic: &(dyn Any + Send)) -> CheckResult {
    let message = panic.downcast_ref::<String>().map(String::as_str);
    let message = message.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    CheckResult::errored(Diagnosis {
        observed: format!("The check panicked: {message}"),
        meaning: "This is a bug in stackproof, and says nothing about your stack".into(),
        remedy: "Report the bug, with the output of `stackproof --version`".into(),
    })
}
