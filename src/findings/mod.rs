//! Tracks the onset, alert level, root cause and suppressions of each finding. Callers pass the time.

mod acknowledgement;
mod availability;
mod confirmation;
mod list_limits;
mod maintenance;
mod persistence;
mod problem;
mod record;
mod root_cause;
mod snapshot;
mod update;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use serde_json::Value;

use self::root_cause::Findings;
use crate::{
    checks::{StoredFinding, ids},
    config::FindingPolicy,
    model::{CheckState, FindingFilter, FindingKey, Suppression},
    scheduler::{CheckStateReader, Plan},
    util::duration_between,
};

pub use self::{
    acknowledgement::Acknowledgement,
    availability::{Target, TargetStatus},
    confirmation::ConfirmationState,
    maintenance::{MaintenanceSchedule, MaintenanceTransition},
    persistence::StateExport,
    record::FindingRecord,
    snapshot::{Finding, Snapshot},
    update::RerunRequest,
};

/// The state of all findings and suppressions.
#[derive(Default)]
pub struct FindingTracker {
    /// The findings in the current plan.
    active: Findings,
    /// Stored findings that are not in the current plan. They appear in no output.
    inactive: Findings,
    /// Keyed by suppression id.
    suppressions: BTreeMap<String, Suppression>,
    pub maintenance: MaintenanceSchedule,
    /// The findings that have been in maintenance since `take_findings_after_maintenance`.
    keys_in_maintenance: BTreeSet<FindingKey>,
    policy: Arc<FindingPolicy>,
    ownership_policy: OwnershipPolicy,
    /// Whether a state or a level has changed since the last call to `take_has_transitions`.
    has_transitions: bool,
    /// Whether an alert status has changed since this was last reset.
    pub has_alert_changes: bool,
    /// The keys of the findings that `take_changes` has yet to return.
    changed_findings: BTreeSet<FindingKey>,
    /// The ids of the suppressions that `take_changes` has yet to return.
    changed_suppressions: BTreeSet<String>,
    /// Findings that have improved since the last call to `take_rerun_requests`.
    improved_findings: BTreeSet<FindingKey>,
    rerun_requests: Vec<RerunRequest>,
}

/// Determines which findings this process owns, and how long removed findings are retained.
#[derive(Clone, Debug, Default)]
pub struct OwnershipPolicy {
    /// The path of the configuration file, or an empty string for the default configuration.
    pub owner: Arc<str>,
    /// Whether to take over findings from other configurations, as `serve` does.
    pub takes_ownership: bool,
    /// How long a finding is retained after its removal from the configuration.
    pub retention: Duration,
}

impl FindingTracker {
    /// Activates the findings in `plan` and deactivates all others.
    pub fn set_plan(&mut self, plan: &Plan, ownership_policy: OwnershipPolicy, now: Timestamp) {
        self.ownership_policy = ownership_policy;
        self.policy = plan.policy.clone();
        self.has_transitions = true;
        self.remove_expired(now);
        let records =
            std::mem::take(&mut self.active).into_iter().chain(std::mem::take(&mut self.inactive));
        let mut jobs_with_record = BTreeSet::new();
        for (key, mut shared_record) in records.filter(|(_, record)| !record.is_pending()) {
            let record = Arc::make_mut(&mut shared_record);
            let previous_ownership = (record.removed_at, record.owner.clone());
            let destination = if let Some(scheduled_job) = plan.find_job(&key) {
                record.removed_at = None;
                record
                    .display_names
                    .service_name
                    .clone_from(&scheduled_job.display_names.service_name);
                if key == scheduled_job.job.key {
                    record.display_names.title.clone_from(&scheduled_job.display_names.title);
                }
                if self.ownership_policy.takes_ownership {
                    record.owner.clone_from(&self.ownership_policy.owner);
                }
                jobs_with_record.insert(&scheduled_job.job.key);
                &mut self.active
            } else {
                if record.owner == self.ownership_policy.owner {
                    record.removed_at.get_or_insert(now);
                }
                &mut self.inactive
            };
            if previous_ownership != (record.removed_at, record.owner.clone()) {
                self.changed_findings.insert(key.clone());
            }
            destination.insert(key, shared_record);
        }
        for scheduled_job in plan
            .jobs()
            .iter()
            .filter(|scheduled_job| !jobs_with_record.contains(&scheduled_job.job.key))
        {
            let key = scheduled_job.job.key.clone();
            let record = FindingRecord::new_pending(
                key.clone(),
                scheduled_job.display_names.clone(),
                self.ownership_policy.owner.clone(),
                now,
            );
            self.active.insert(key, record.into());
        }
        self.track_maintenance(now);
    }

    /// Removes expired suppressions, and inactive findings whose retention has elapsed. Returns
    /// whether any suppression expired.
    pub fn remove_expired(&mut self, now: Timestamp) -> bool {
        let previous_count = self.suppressions.len();
        let expired_suppressions =
            self.suppressions.extract_if(.., |_, suppression| !suppression.is_active_at(now));
        self.changed_suppressions.extend(expired_suppressions.map(|(id, _)| id));
        let OwnershipPolicy { owner, retention, .. } = &self.ownership_policy;
        let expired_findings = self.inactive.extract_if(.., |_, record| {
            record.owner == *owner
                && record
                    .removed_at
                    .is_some_and(|removed_at| duration_between(removed_at, now) > *retention)
        });
        self.changed_findings.extend(expired_findings.map(|(key, _)| key));
        self.suppressions.len() < previous_count
    }

    /// Adds `suppression`, replacing any with the same scope. Returns the number of matching findings.
    pub fn add_suppression(&mut self, suppression: Suppression) -> usize {
        let match_count = self
            .active
            .keys()
            .chain(self.inactive.keys())
            .filter(|key| suppression.matches(key))
            .count();
        self.changed_suppressions.insert(suppression.id());
        self.suppressions.insert(suppression.id(), suppression);
        match_count
    }

    pub fn remove_suppression(&mut self, id: &str) -> Option<Suppression> {
        let removed = self.suppressions.remove(id)?;
        self.changed_suppressions.insert(id.to_owned());
        Some(removed)
    }

    /// Returns the suppressions that are active at `now`.
    pub fn list_active_suppressions(&self, now: Timestamp) -> impl Iterator<Item = &Suppression> {
        self.suppressions.values().filter(move |suppression| suppression.is_active_at(now))
    }

    /// Deletes the findings that match `filter`, and returns their count.
    pub fn forget_findings(&mut self, filter: &FindingFilter) -> usize {
        let is_selected = |key: &FindingKey, record: &mut Arc<FindingRecord>| {
            filter.matches(key) && !record.is_pending()
        };
        let removed = self
            .active
            .extract_if(.., is_selected)
            .chain(self.inactive.extract_if(.., is_selected));
        let keys: Vec<_> = removed.map(|(key, _)| key).collect();
        self.changed_findings.extend(keys.iter().cloned());
        keys.len()
    }

    /// Whether the health finding of the service is absent, passes, or reports a stop and not a crash.
    pub fn is_healthy_or_stopped(&self, service_id: &str) -> bool {
        let key = FindingKey::new(ids::SERVICES_HEALTH).with_service(service_id);
        self.active.get(&key).is_none_or(|record| {
            matches!(record.result.state, CheckState::Pass | CheckState::Skipped | CheckState::Warn)
        })
    }

    /// Lists the findings that have an onset or stored state, and have not been removed from the configuration.
    pub fn list_stored_findings(&self) -> Vec<StoredFinding> {
        let records = self.active.values().chain(self.inactive.values());
        records
            .filter(|record| record.removed_at.is_none())
            .filter(|record| record.check_state.is_some() || record.confirmation.onset().is_some())
            .map(|record| StoredFinding {
                key: record.key.clone(),
                title: record.display_names.title.clone(),
                state: record.check_state.clone(),
            })
            .collect()
    }

    /// Returns whether any finding has appeared, disappeared or changed its state or level since the last call.
    pub fn take_has_transitions(&mut self) -> bool {
        std::mem::take(&mut self.has_transitions)
    }

    /// Yields the key of each finding in the current plan.
    pub fn iter_keys(&self) -> impl Iterator<Item = &FindingKey> + Clone {
        self.active.keys()
    }

    fn is_suppressed(&self, key: &FindingKey, now: Timestamp) -> bool {
        self.list_active_suppressions(now).any(|suppression| suppression.matches(key))
    }
}

impl CheckStateReader for FindingTracker {
    fn load_state(&self, key: &FindingKey) -> Option<Arc<Value>> {
        self.active.get(key)?.check_state.clone()
    }

    fn load_states(&self, check: &str) -> Vec<(FindingKey, Arc<Value>)> {
        let findings =
            self.active.range(FindingKey::new(check)..).take_while(|(key, _)| *key.check == *check);
        findings
            .filter_map(|(key, record)| Some((key.clone(), record.check_state.clone()?)))
            .collect()
    }
}

#[cfg(test)]
mod tests;
