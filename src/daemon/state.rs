//! The persistent state (findings, alerts, services and hosts) and its store writer.

use std::{collections::BTreeSet, path::PathBuf};

use jiff::Timestamp;

use super::{
    EngineResponse, LogBuffer, RequestError, StateRequest, fleet_tables::FleetTables,
    machine_state::MachineState,
};
use crate::{
    alerting::Dispatcher,
    checks::Check,
    discovery::ServiceRegistry,
    findings::{FindingTracker, StateExport},
    history::History,
    model::FindingFilter,
    store::{Changes, Lock, Store, TableSet, WriteStatus, Writer},
};

/// The tables with a record for each alert or incident. After a kill, the next evaluation completes
/// a partly stored change of them, if the earlier tables of their `TableSet` were stored first.
const INCREMENTAL_TABLES: [&str; 5] =
    ["alert", "episode", "ticket", "incident", "incident-current"];
/// Bounds the memory used by encoded copies of their records.
const MAX_BATCH_RECORD_COUNT: usize = 512;

/// All persistent state. Changes are written through to the store.
pub struct PersistentState {
    pub(super) findings: FindingTracker,
    pub(super) dispatcher: Dispatcher,
    pub(super) history: History,
    pub(super) registry: ServiceRegistry,
    pub(super) fleet_tables: FleetTables,
    pub(super) machine_state: MachineState,
    pub(super) writer: Writer,
    pub(super) checks: &'static [Check],
}

impl PersistentState {
    /// Restores the state from the store that `lock` guards.
    pub fn open(lock: Lock, checks: &'static [Check]) -> anyhow::Result<Self> {
        let mut findings = FindingTracker::default();
        let mut dispatcher = Dispatcher::default();
        let mut history = History::default();
        let mut registry = ServiceRegistry::default();
        let mut fleet_tables = FleetTables::default();
        let mut machine_state = MachineState::default();
        let store = Store::open(lock, |key, value| {
            findings.restore_record(key, value, checks) || {
                let mut tables: [&mut dyn TableSet; _] = [
                    &mut dispatcher,
                    &mut history,
                    &mut registry,
                    &mut fleet_tables,
                    &mut findings.maintenance,
                    &mut machine_state,
                ];
                tables.restore_record(key, value)
            }
        })?;
        fleet_tables.publish_loaded_records();
        let writer = Writer::spawn(store)?;
        Ok(Self {
            findings,
            dispatcher,
            history,
            registry,
            fleet_tables,
            machine_state,
            writer,
            checks,
        })
    }

    /// Returns the configuration files that had content when `serve` last loaded them.
    pub fn get_populated_files(&self) -> BTreeSet<PathBuf> {
        self.machine_state.get_populated_files()
    }

    /// Commits the pending changes, if there are any.
    pub(super) async fn commit_if_changed(&mut self) {
        let changes = self.take_final_batch().await;
        if !changes.is_empty() {
            self.write_changes(changes).await.ok();
        }
    }

    /// Commits even if nothing has changed, which tests whether the store is writable.
    pub(super) async fn commit(&mut self) -> WriteStatus {
        let changes = self.take_final_batch().await;
        self.write_changes(changes).await
    }

    /// Commits `changes`, or every record if the store's files were removed.
    async fn write_changes(&mut self, changes: Changes) -> WriteStatus {
        let write_status = self.writer.commit(changes).await;
        if !self.writer.is_store_lost() {
            return write_status;
        }
        self.writer.begin_rewrite();
        self.findings.mark_all_changed();
        self.get_table_set().mark_all_changed();
        self.machine_state.mark_all_changed();
        self.defer_changes();
        let changes = self.take_final_batch().await;
        self.writer.commit(changes).await
    }

    /// Moves every change into the next commit, so that a kill leaves all of them or none.
    pub(super) fn defer_changes(&mut self) {
        let table_changes = self.get_table_set().take_changes();
        self.writer.defer_changes(table_changes);
        while self.findings.has_more_changes() {
            self.writer.defer_changes(self.findings.take_changes());
        }
    }

    /// Returns the tables that are exported and imported, after staging the LLM classifications.
    pub(super) fn get_table_set(&mut self) -> [&mut dyn TableSet; 5] {
        self.fleet_tables.stage_classifications();
        [
            &mut self.dispatcher,
            &mut self.history,
            &mut self.registry,
            &mut self.fleet_tables,
            &mut self.findings.maintenance,
        ]
    }

    /// Commits all but the last batch of the changed findings and `INCREMENTAL_TABLES`. Returns the
    /// last batch with all other changes, which must be committed atomically.
    async fn take_final_batch(&mut self) -> Changes {
        let mut changes = self.findings.take_changes();
        while self.findings.has_more_changes() {
            self.writer.commit(changes).await.ok();
            changes = self.findings.take_changes();
        }
        while let Some(writes) = self.take_excess_writes() {
            changes.extend(writes);
            self.writer.commit(std::mem::take(&mut changes)).await.ok();
        }
        changes.extend(self.get_table_set().take_changes());
        changes.extend(self.machine_state.take_changes());
        changes
    }

    fn take_excess_writes(&mut self) -> Option<Changes> {
        self.get_table_set().take_excess_writes(&INCREMENTAL_TABLES, MAX_BATCH_RECORD_COUNT)
    }

    /// Executes `request`. A change is durable before it is acknowledged.
    pub async fn handle_request(
        &mut self,
        request: StateRequest,
        now: Timestamp,
    ) -> Result<EngineResponse, RequestError> {
        let changed_count = match request {
            StateRequest::ListSuppressions => {
                return Ok(EngineResponse::Suppressions(
                    self.findings.list_active_suppressions(now).cloned().collect(),
                ));
            }
            StateRequest::ListAlerts => {
                return Ok(EngineResponse::Alerts(self.dispatcher.list_alerts(None, now)));
            }
            StateRequest::ListMaintenance => {
                return Ok(EngineResponse::Maintenance(
                    self.findings.maintenance.list_periods(now),
                ));
            }
            StateRequest::ListTickets => {
                return Ok(EngineResponse::Tickets(self.dispatcher.list_tickets()));
            }
            StateRequest::ListLog => return Ok(EngineResponse::Log(LogBuffer::read_lines())),
            StateRequest::GetScoringContext => {
                let suppressions = self.findings.list_active_suppressions(now).cloned().collect();
                return Ok(EngineResponse::ScoringContext(
                    suppressions,
                    self.fleet_tables.classifier.get_cache(),
                ));
            }
            StateRequest::MergeClassifications(classifications) => {
                self.fleet_tables.classifier.merge_classifications(classifications);
                0
            }
            StateRequest::Export => {
                self.history.flush();
                let records = self.get_table_set().export_records();
                return Ok(EngineResponse::StateExport(StateExport {
                    records,
                    ..self.findings.export_state()
                }));
            }
            StateRequest::Acknowledge(request) => {
                let findings = self.acknowledge(request, now)?;
                return self.confirm_change(EngineResponse::Acknowledged(findings)).await;
            }
            StateRequest::Suppress(suppression) => self.add_suppression(suppression, now)?,
            StateRequest::Unsuppress(id) => self.remove_suppression(&id, now).map(|()| 1)?,
            StateRequest::StartMaintenance(period) => {
                self.start_maintenance(period, now).map(|()| 1)?
            }
            StateRequest::StopMaintenance(id) => self.stop_maintenance(&id, now).map(|()| 1)?,
            StateRequest::Forget(filter) => match self.forget_matching(&filter) {
                0 => {
                    return Err(RequestError::NotFound(
                        "no stored finding matches the filter".into(),
                    ));
                }
                forgotten_count => {
                    self.dispatcher.mark_forgotten(&filter, now);
                    self.history.mark_forgotten(&filter, now);
                    forgotten_count
                }
            },
            StateRequest::Import(export) => self.merge_export(export, now)?,
        };
        self.confirm_change(EngineResponse::Changed(changed_count)).await
    }

    /// Returns `response` once the pending changes are durable.
    async fn confirm_change(
        &mut self,
        response: EngineResponse,
    ) -> Result<EngineResponse, RequestError> {
        self.commit().await.map(|()| response).map_err(|error| {
            RequestError::Failed(format!(
                "the change could not be stored ({error}), so it lasts only while `serve` runs"
            ))
        })
    }

    /// Deletes the state that matches `filter`, including the record of a service whose container
    /// was removed. Returns the largest of the deleted finding, host and service counts.
    fn forget_matching(&mut self, filter: &FindingFilter) -> usize {
        let service_id = filter
            .service
            .as_ref()
            .filter(|_| filter.checks.is_empty() && filter.subject.is_none());
        let container =
            service_id.and_then(|id| self.registry.find_container_name(id)).map(String::from);
        self.findings
            .forget_findings(filter)
            .max(self.fleet_tables.forget_hosts(filter))
            .max(self.registry.forget(|name, _| container.as_deref() == Some(name)))
    }
}
