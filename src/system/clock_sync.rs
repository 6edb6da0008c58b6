//! Reads whether the kernel considers its clock synchronised.

use serde::{Deserialize, Serialize};

use super::collect::{CollectError, Collected, query_systemd};

/// The `clock` section of a report.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClockSection {
    pub is_synchronized: bool,
}

/// systemd-timesyncd, chrony and ntpd all set the kernel's flag, which `timedatectl` prints.
pub async fn collect() -> Collected<ClockSection> {
    match query_systemd("timedatectl", &["show", "--property=NTPSynchronized", "--value"])
        .await?
        .trim()
    {
        answer @ ("yes" | "no") => Ok(ClockSection { is_synchronized: answer == "yes" }),
        _ => Err(CollectError::Failed("`timedatectl` printed neither yes nor no".into())),
    }
}
