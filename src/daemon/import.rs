//! Merging an export into the state. Newer observations win.

use jiff::Timestamp;

use super::{PersistentState, RequestError};
use crate::{
    findings::StateExport,
    store::{self, TableSet},
};

const INSTANCE_KEY: &str = "identity/instance";
/// The key prefixes of the records that track sent notifications.
const NOTIFICATION_PREFIXES: [&str; 2] = ["alert/", "episode/"];

impl PersistentState {
    /// Merges all of `export` or, on an error, none of it. Returns the count of its findings and
    /// suppressions.
    pub(super) fn merge_export(
        &mut self,
        mut export: StateExport,
        now: Timestamp,
    ) -> Result<usize, RequestError> {
        self.validate_export(&export).map_err(RequestError::Invalid)?;
        let exported_at = export.findings.iter().map(|record| record.checked_at).max();
        let is_outdated = exported_at < self.findings.get_last_checked_at();
        let instance = self.dispatcher.get_stored_instance();
        let is_from_this_store = instance.is_some()
            && instance == export.records.get(INSTANCE_KEY).and_then(|name| name.as_str());
        let history_records =
            export.records.extract_if(.., |key, record| self.history.is_valid_record(key, record));
        let history_records = history_records.collect();
        self.history.import_records(&history_records, now);
        {
            let mut tables = self.get_table_set();
            for (key, record) in &export.records {
                // This store has since delivered and dropped it. Restoring it would repeat a message.
                let is_own_notification = is_from_this_store
                    && NOTIFICATION_PREFIXES.iter().any(|prefix| key.starts_with(prefix));
                let is_superseded = is_outdated
                    && key != INSTANCE_KEY
                    && (is_own_notification || tables.contains_record(key));
                if !is_superseded {
                    tables.import_record(key, record);
                }
            }
        }
        let record_count = export.findings.len() + export.suppressions.len();
        self.findings.import_state(export);
        self.fleet_tables.publish_loaded_records();
        self.defer_changes();
        Ok(record_count)
    }

    fn validate_export(&mut self, export: &StateExport) -> Result<(), String> {
        if export.format > store::FORMAT_VERSION {
            return Err(format!("format {} is too new for the running `serve`", export.format));
        }
        for record in &export.findings {
            record.validate_state(self.checks).map_err(|error| {
                format!(
                    "the export's state for {} ({}) is corrupt: {error}",
                    record.key.check, record.display_names.title
                )
            })?;
        }
        let mut tables = self.get_table_set();
        match export.records.iter().find(|(key, record)| !tables.is_valid_record(key, record)) {
            Some((key, _)) => Err(format!("the export's record {key} is corrupt")),
            None => Ok(()),
        }
    }
}
