//! The `repair` section.

use schemars::JsonSchema;
use serde::Deserialize;

use super::validate::ValidationError;
use crate::{
    config_types::scalars::{OneOrMore, deserialize_one_or_more},
    util::format_unknown_name,
};

/// The checks that have a repair. Only that of the first deletes data.
pub const REPAIRABLE_CHECK_IDS: [&str; 8] = [
    "queue.stuck",
    "config.permissions",
    "network.reachable",
    "services.crash_loop",
    "services.health",
    "services.seasons",
    "storage.root",
    "vpn.port_match",
];

/// What `serve` repairs without being asked.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct RepairConfig {
    /// The ids of the checks whose findings are repaired automatically. Default: none.
    #[serde(deserialize_with = "deserialize_one_or_more")]
    #[schemars(with = "OneOrMore<String>", skip_serializing)]
    pub automatic: Vec<String>,
}

impl RepairConfig {
    pub(super) fn validate(&self) -> Result<(), ValidationError> {
        let [deleting_id, automatic_ids @ ..] = REPAIRABLE_CHECK_IDS;
        let message = match self.automatic.iter().find(|id| !automatic_ids.contains(&id.as_str())) {
            None => return Ok(()),
            Some(id) if id == deleting_id => {
                format!("the repair of {id} deletes data, so it cannot be automatic")
            }
            Some(id) => format_unknown_name("repairable check", id, automatic_ids),
        };
        Err((vec!["repair".into(), "automatic".into()], message))
    }
}
