//! In-memory tables of records that track which keys must be written to the store.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Changes, encode_record};

/// A map that tracks its dirty keys.
pub struct Table<T> {
    records: BTreeMap<String, T>,
    dirty_keys: BTreeSet<String>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { records: BTreeMap::new(), dirty_keys: BTreeSet::new() }
    }
}

impl<T> std::ops::Deref for Table<T> {
    type Target = BTreeMap<String, T>;

    fn deref(&self) -> &Self::Target {
        &self.records
    }
}

impl<T> Table<T> {
    /// Adds or replaces a record.
    pub fn insert(&mut self, key: String, record: T) {
        self.dirty_keys.insert(key.clone());
        self.records.insert(key, record);
    }

    /// Removes and returns the record for `key`.
    pub fn remove(&mut self, key: &str) -> Option<T> {
        let (key, record) = self.records.remove_entry(key)?;
        self.dirty_keys.insert(key);
        Some(record)
    }

    /// Returns the record for `key`, and marks it dirty.
    pub fn get_mut(&mut self, key: &str) -> Option<&mut T> {
        let record = self.records.get_mut(key)?;
        self.dirty_keys.insert(key.to_owned());
        Some(record)
    }

    /// Returns the record without marking it dirty, for text and numbers that change constantly.
    /// They are stored with the record's next tracked change.
    pub fn get_mut_untracked(&mut self, key: &str) -> Option<&mut T> {
        self.records.get_mut(key)
    }

    /// Calls `update` on every record, and marks dirty those for which it returns `true`.
    pub fn update_all(&mut self, mut update: impl FnMut(&str, &mut T) -> bool) {
        let dirty_keys = self
            .records
            .iter_mut()
            .filter_map(|(key, record)| update(key, record).then(|| key.clone()));
        self.dirty_keys.extend(dirty_keys);
    }

    /// Removes the records for which `keep` returns `false`.
    pub fn retain(&mut self, mut keep: impl FnMut(&str, &T) -> bool) {
        self.dirty_keys.extend(
            self.records.extract_if(.., |key, record| !keep(key, record)).map(|(key, _)| key),
        );
    }
}

/// A `Table` with its record type erased.
pub trait DynTable {
    /// Whether `record` deserializes to the table's record type.
    fn can_deserialize(&self, record: &[u8]) -> bool;
    /// Deserializes and inserts `record`, and marks it dirty if `is_new`. Returns `false` if
    /// `record` is invalid.
    fn load_record(&mut self, key: &str, record: &[u8], is_new: bool) -> bool;
    /// Returns the changes since the last call.
    fn take_changes(&mut self) -> Changes;
    fn count_changes(&self) -> usize;
    /// Returns up to `limit` of the changes that are not removals.
    fn take_writes(&mut self, limit: usize) -> Changes;
    /// Marks every record as changed.
    fn mark_all_changed(&mut self);
    fn contains_record(&self, key: &str) -> bool;
    fn export_records(&self) -> Vec<(String, Value)>;
}

impl<T: Serialize + DeserializeOwned> DynTable for Table<T> {
    fn can_deserialize(&self, record: &[u8]) -> bool {
        serde_json::from_slice::<T>(record).is_ok()
    }

    fn load_record(&mut self, key: &str, record: &[u8], is_new: bool) -> bool {
        let Ok(record) = serde_json::from_slice(record) else { return false };
        self.records.insert(key.to_owned(), record);
        self.dirty_keys.extend(is_new.then(|| key.to_owned()));
        true
    }

    fn take_changes(&mut self) -> Changes {
        let build_change = |key: String| {
            let record = self.records.get(&key).map(encode_record);
            (key, record)
        };
        std::mem::take(&mut self.dirty_keys).into_iter().map(build_change).collect()
    }

    fn count_changes(&self) -> usize {
        self.dirty_keys.len()
    }

    fn take_writes(&mut self, limit: usize) -> Changes {
        let keys = self.dirty_keys.extract_if(.., |key| self.records.contains_key(key)).take(limit);
        keys.map(|key| {
            let record = self.records.get(&key).map(encode_record);
            (key, record)
        })
        .collect()
    }

    fn mark_all_changed(&mut self) {
        self.dirty_keys.extend(self.records.keys().cloned());
    }

    fn contains_record(&self, key: &str) -> bool {
        self.records.contains_key(key)
    }

    fn export_records(&self) -> Vec<(String, Value)> {
        self.records.iter().map(|(key, record)| (key.clone(), serde_json::json!(record))).collect()
    }
}

/// An owner of tables. A record's key in the store is `TABLE/KEY`.
pub trait TableSet {
    /// Returns each table with its name.
    fn tables(&mut self) -> Vec<(&'static str, &mut dyn DynTable)>;

    /// Loads one stored record. Returns `false` if no table accepts it.
    fn restore_record(&mut self, key: &str, value: &[u8]) -> bool {
        find_table(self.tables(), key)
            .is_some_and(|(table, key)| table.load_record(key, value, false))
    }

    /// Whether `key` belongs to a table that can deserialize `record`.
    fn is_valid_record(&mut self, key: &str, record: &Value) -> bool {
        find_table(self.tables(), key)
            .is_some_and(|(table, _)| table.can_deserialize(encode_record(record).as_bytes()))
    }

    fn contains_record(&mut self, key: &str) -> bool {
        find_table(self.tables(), key).is_some_and(|(table, key)| table.contains_record(key))
    }

    /// Adds or replaces an exported record that passed `is_valid_record`.
    fn import_record(&mut self, key: &str, record: &Value) {
        if let Some((table, key)) = find_table(self.tables(), key) {
            table.load_record(key, encode_record(record).as_bytes(), true);
        }
    }

    /// Marks every record as changed.
    fn mark_all_changed(&mut self) {
        for (_, table) in self.tables() {
            table.mark_all_changed();
        }
    }

    fn export_records(&mut self) -> BTreeMap<String, Value> {
        let export_table = |(name, table): (&'static str, &mut dyn DynTable)| {
            table
                .export_records()
                .into_iter()
                .map(move |(key, record)| (format!("{name}/{key}"), record))
        };
        self.tables().into_iter().flat_map(export_table).collect()
    }

    /// Returns the changes since the last call.
    fn take_changes(&mut self) -> Changes {
        let mut changes = Changes::new();
        for (name, table) in self.tables() {
            for (key, record) in table.take_changes() {
                changes.insert(format!("{name}/{key}"), record);
            }
        }
        changes
    }

    /// If the tables `names` have more than `limit` changes, returns up to `limit` writes of the first
    /// that has any. Removals are never returned, because one may belong to a write in another table.
    fn take_excess_writes(&mut self, names: &[&str], limit: usize) -> Option<Changes> {
        let mut tables = self.tables();
        tables.retain(|(name, _)| names.contains(name));
        if tables.iter().map(|(_, table)| table.count_changes()).sum::<usize>() <= limit {
            return None;
        }
        tables.into_iter().find_map(|(name, table)| {
            let writes = table
                .take_writes(limit)
                .into_iter()
                .map(|(key, record)| (format!("{name}/{key}"), record));
            Some(writes.collect::<Changes>()).filter(|writes| !writes.is_empty())
        })
    }
}

impl<const N: usize> TableSet for [&mut dyn TableSet; N] {
    fn tables(&mut self) -> Vec<(&'static str, &mut dyn DynTable)> {
        self.iter_mut().flat_map(|table_set| table_set.tables()).collect()
    }
}

/// Splits `store_key`, which is `TABLE/KEY`, and returns that table and `KEY`.
fn find_table<'a, 'k>(
    tables: Vec<(&str, &'a mut dyn DynTable)>,
    store_key: &'k str,
) -> Option<(&'a mut dyn DynTable, &'k str)> {
    let (name, key) = store_key.split_once('/')?;
    tables.into_iter().find(|(table_name, _)| *table_name == name).map(|(_, table)| (table, key))
}
