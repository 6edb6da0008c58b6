//! Reads the local systemd journal from the stored cursor.

use std::{path::Path, sync::Arc};

use super::{HostTarget, LogSnapshot};
use crate::{
    checks::{RunContext, ids},
    client::docker::MAX_INSPECTION_AGE,
    eventlog::{JournalState, parse::journal::JournalReadResult, score::PreviousCounts},
    model::{CheckResult, Diagnosis, StateReason},
    system::clock::MAX_JUMP_COMPENSATION,
};

/// The result of one read of the journal.
pub(super) struct JournalCollection {
    pub snapshot: Arc<LogSnapshot>,
    /// The state from which the next read resumes.
    pub state: JournalState,
}

/// Reads the journal through a short-lived cache, so that both log checks share one read.
pub(super) async fn collect_journal(
    target: &HostTarget,
    context: &RunContext,
) -> Result<Arc<JournalCollection>, Box<CheckResult>> {
    context
        .resources
        .sessions
        .get_host_cache()
        .get_or_fetch(MAX_INSPECTION_AGE, read_journal(target, context))
        .await
}

async fn read_journal(
    target: &HostTarget,
    context: &RunContext,
) -> Result<JournalCollection, Box<CheckResult>> {
    let previous_state =
        context.load_state_for::<JournalState>(&target.build_key(ids::RELIABILITY_EVENTS));
    let scored_at =
        context.resources.clock.subtract_forward_jump(context.now, MAX_JUMP_COMPENSATION);
    let previous_counts = previous_state
        .as_ref()
        .map(|journal| PreviousCounts::from_summary(&journal.summary, scored_at));
    let is_expected =
        previous_state.is_some() || target.loaded_config.config.reliability.journal.is_some();
    let loaded_config = target.loaded_config.clone();
    let now = context.now;
    let deadline = context.get_soft_deadline().into_std();
    let read_new_entries = move || {
        previous_state.unwrap_or_default().read_new_entries(
            &loaded_config,
            now,
            scored_at,
            deadline,
        )
    };
    let (read_result, journal_state) =
        context.resources.path_executor.run(Path::new("journal"), read_new_entries).await;
    let JournalReadResult::Success { is_complete, .. } = read_result else {
        return Err(read_error_to_result(read_result, is_expected).into());
    };
    let log = journal_state.summary.clone();
    let unverified_result = match log.newest_past_record_at {
        _ if !is_complete => Some(build_unverified_result(
            StateReason::Timeout,
            "Only a part of the journal has been read so far",
            "Run the check again; it resumes where it stopped",
        )),
        None => Some(build_unverified_result(
            StateReason::NoHistory,
            "The journal has nothing from the last 7 days",
            "Check that systemd-journald is running, and that the clock is correct",
        )),
        Some(_) => None,
    };
    let snapshot = LogSnapshot {
        log,
        scored_at,
        previous_counts: previous_counts.unwrap_or_default(),
        unverified_result,
    };
    Ok(JournalCollection { snapshot: snapshot.into(), state: journal_state })
}

/// Converts a failed read to a result. `is_expected` means that the journal is configured or was
/// read before, and so is never `skipped`.
fn read_error_to_result(read_result: JournalReadResult, is_expected: bool) -> CheckResult {
    match read_result {
        JournalReadResult::NotFound if !is_expected => CheckResult::skipped(
            StateReason::NotInstalled,
            Diagnosis {
                observed: "This machine has no systemd journal".into(),
                meaning: "There is no log to score".into(),
                remedy: "None is needed on a system without systemd. A container needs the volume `/:/host:ro` to read the host's journal".into(),
            },
        ),
        JournalReadResult::JournalctlMissing => build_unverified_result(StateReason::NotInstalled, "There is a journal, and no `journalctl` to read it with", "Install the package that has `journalctl`"),
        JournalReadResult::PermissionDenied => build_unverified_result(StateReason::Permission, "stackproof has no permission to read the whole journal, and a partial log could hide errors", "Add stackproof's user to the group `systemd-journal`, and start it again"),
        JournalReadResult::Failed(error) => build_unverified_result(StateReason::Unavailable, &format!("`journalctl` could not read the journal: {error}"), "Run `journalctl --verify`"),
        JournalReadResult::NotFound | JournalReadResult::Success { .. } => build_unverified_result(StateReason::Unavailable, "The journal is missing", "Check that its directory is mounted, and that systemd-journald is running"),
    }
}

fn build_unverified_result(reason: StateReason, observed: &str, remedy: &str) -> CheckResult {
    let meaning = "A crash or a failing drive could go unnoticed".into();
    CheckResult::unverified(
        reason,
        Diagnosis { observed: observed.into(), meaning, remedy: remedy.into() },
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::test_support::assert_result;

    #[test]
    fn read_error_to_result_is_skipped_only_if_no_journal_is_expected() {
        use JournalReadResult::{Failed, JournalctlMissing, NotFound, PermissionDenied};
        for (read_result, is_expected, state, text) in [
            (NotFound, false, "skipped/not_installed", "no systemd journal"),
            (NotFound, true, "unverified/unavailable", "is missing"),
            (JournalctlMissing, false, "unverified/not_installed", "no `journalctl`"),
            (PermissionDenied, false, "unverified/permission", "no permission"),
            (Failed("Bad message".into()), false, "unverified/unavailable", "Bad message"),
        ] {
            assert_result(&read_error_to_result(read_result, is_expected), state, text);
        }
    }
}
