//! Lists the failed systemd units.

use serde::{Deserialize, Serialize};

use super::collect::{Collected, MAX_LIST_LENGTH, query_systemd};

/// The `units` section of a report.
#[derive(Clone, Serialize, Deserialize)]
pub struct UnitsSection {
    /// The names of the failed units. The failed job of a timer is a failed service.
    pub failed: Vec<String>,
}

pub async fn collect() -> Collected<UnitsSection> {
    let arguments =
        ["list-units", "--state=failed", "--plain", "--no-legend", "--no-pager", "--full"];
    let output = query_systemd("systemctl", &arguments).await?;
    let names =
        output.lines().filter_map(|line| line.split_whitespace().find(|word| word.contains('.')));
    // A scope is a login session or a container, which has failed if it was killed.
    let failed = names.filter(|name| !name.ends_with(".scope")).take(MAX_LIST_LENGTH);
    Ok(UnitsSection { failed: failed.map(String::from).collect() })
}
