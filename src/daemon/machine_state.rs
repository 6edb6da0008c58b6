//! Stored state that describes this machine, and is therefore neither exported nor imported.

use std::{collections::BTreeSet, path::PathBuf};

use crate::{
    repair::RepairRecord,
    store::{DynTable, Table, TableSet},
    system::clock::ClockJump,
};

const JUMP_KEY: &str = "jump";
const BOOT_ID_KEY: &str = "id";
const POPULATED_KEY: &str = "populated";

#[derive(Default)]
pub(super) struct MachineState {
    clock: Table<ClockJump>,
    files: Table<BTreeSet<PathBuf>>,
    boot: Table<String>,
    /// Keyed by repair id.
    pub repairs: Table<RepairRecord>,
}

impl MachineState {
    pub fn get_clock_jump(&self) -> Option<ClockJump> {
        self.clock.get(JUMP_KEY).cloned()
    }

    /// Stores `jump`. `None` leaves the stored jump unchanged.
    pub fn set_clock_jump(&mut self, jump: Option<ClockJump>) {
        if let Some(jump) = jump {
            self.clock.insert(JUMP_KEY.into(), jump);
        }
    }

    /// Stores `boot_id`, and returns whether it replaced another.
    pub fn replace_boot_id(&mut self, boot_id: String) -> bool {
        let has_changed = self.boot.get(BOOT_ID_KEY).is_some_and(|previous| *previous != boot_id);
        self.boot.insert(BOOT_ID_KEY.into(), boot_id);
        has_changed
    }

    /// Returns the configuration files that had content when `serve` last loaded them.
    pub fn get_populated_files(&self) -> BTreeSet<PathBuf> {
        self.files.get(POPULATED_KEY).cloned().unwrap_or_default()
    }

    pub fn set_populated_files(&mut self, files: &BTreeSet<PathBuf>) {
        // JSON cannot hold a path that is not UTF-8.
        let files = files.iter().filter(|path| path.to_str().is_some()).cloned().collect();
        if files != self.get_populated_files() {
            self.files.insert(POPULATED_KEY.into(), files);
        }
    }
}

impl TableSet for MachineState {
    fn tables(&mut self) -> Vec<(&'static str, &mut dyn DynTable)> {
        vec![
            ("clock", &mut self.clock),
            ("files", &mut self.files),
            ("boot", &mut self.boot),
            ("repair", &mut self.repairs),
        ]
    }
}
