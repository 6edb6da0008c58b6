//! Selects the action for a finding.

use crate::{
    checks::ids,
    findings::Finding,
    model::{CheckState, FindingKey, RepairAction, Severity, StateReason},
    util::compute_fingerprint,
};

/// The action for one finding.
#[derive(Clone, Debug, PartialEq)]
pub struct RepairPlan {
    pub key: FindingKey,
    pub action: RepairAction,
    /// The statement of the problem.
    pub problem: String,
    /// The display name of the finding's service.
    pub service_name: String,
    /// The severity of the finding's alert.
    pub severity: Severity,
}

impl RepairPlan {
    /// Returns `None` unless `finding` is a root cause that has an action.
    pub fn from_finding(finding: &Finding) -> Option<Self> {
        let record = &finding.record;
        let is_liveness_check = *record.key.check == *ids::NETWORK_REACHABLE
            || (*record.key.check == *ids::SERVICES_HEALTH && record.key.subject.is_some());
        let action = match &record.result.repair {
            Some(action) if finding.state().is_warn_or_fail() => RepairAction::clone(action),
            _ if is_liveness_check && record.result.reason == Some(StateReason::Timeout) => {
                RepairAction::RestartContainer
            }
            _ => return None,
        };
        // A client reports the same stalled downloads as its manager, and counts as their cause.
        let is_root_cause = finding
            .cause
            .as_ref()
            .is_none_or(|cause| action.deletes_data() && cause.key.check == record.key.check);
        is_root_cause.then(|| Self {
            key: record.key.clone(),
            action,
            problem: record.get_problem().to_string(),
            severity: if finding.state() == CheckState::Warn {
                Severity::Warning
            } else {
                Severity::Critical
            },
            service_name: record.display_names.service_name.as_deref().unwrap_or_default().into(),
        })
    }

    /// Like `from_finding`, but leaves out what the operator has chosen to leave as it is.
    pub fn from_unattended_finding(finding: &Finding) -> Option<Self> {
        Self::from_finding(finding).filter(|plan| {
            !(finding.suppressed || finding.is_in_maintenance || plan.action.overrides_operator())
        })
    }

    /// Identifies exactly what would be done, so that a confirmation applies to nothing else.
    pub fn compute_id(&self) -> String {
        compute_fingerprint([&*self.key.id(), &format!("{:?}", self.action)])
    }

    pub fn describe_change(&self) -> String {
        self.action.describe_change(&self.service_name)
    }

    /// Returns what will be changed and disturbed.
    pub fn describe(&self) -> String {
        format!("{}. {}", self.describe_change(), self.action.describe_disruption())
    }
}
