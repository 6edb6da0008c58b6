//! Reads the pending security updates of Debian and Ubuntu from the existing package lists.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    collect::{CollectError, Collected, MAX_LIST_LENGTH, read_modified_time, run_collector},
    host_root,
};

const LIST_DIRECTORY: &str = "/var/lib/apt/lists";

/// The `apt` section of a report.
#[derive(Clone, Serialize, Deserialize)]
pub struct AptSection {
    /// The names of the packages that have a security update, sorted.
    pub security_updates: Vec<String>,
    /// When the package lists were last downloaded.
    pub refreshed_at: Option<Timestamp>,
    /// When a package last requested a reboot that has not happened.
    pub reboot_required_at: Option<Timestamp>,
}

pub async fn collect() -> Collected<AptSection> {
    let mut lists = host_root::resolve(LIST_DIRECTORY).read_dir().into_iter().flatten().flatten();
    // An appliance that is based on Debian has APT, and no lists.
    if !lists.any(|entry| entry.file_name().to_string_lossy().contains("_Packages")) {
        return Err(CollectError::NotApplicable("This machine has no APT package lists".into()));
    }
    // A simulation takes no lock, so it cannot block an upgrade.
    let arguments = ["--simulate", "-o", "Debug::NoLocking=true", "dist-upgrade"];
    let output = run_collector("apt-get", &arguments).await?;
    // A list file has the server's modification time, but each new list changes the directory.
    let refresh_markers = [LIST_DIRECTORY, "/var/lib/apt/periodic/update-success-stamp"];
    Ok(AptSection {
        security_updates: parse_security_updates(&output),
        refreshed_at: refresh_markers.into_iter().filter_map(read_modified_time).max(),
        reboot_required_at: read_modified_time("/run/reboot-required"),
    })
}

/// Parses lines such as `Inst libssl3 [3.0.11] (3.0.13 Debian-Security:12/stable-security [amd64])`.
pub fn parse_security_updates(output: &str) -> Vec<String> {
    let parse_line = |line: &str| {
        let (name, rest) = line.strip_prefix("Inst ")?.split_once(' ')?;
        let (_version, origins) = rest.split_once('(')?.1.split_once(' ')?;
        origins.split(')').next()?.to_lowercase().contains("-security").then(|| name.to_owned())
    };
    let mut names: Vec<_> = output.lines().filter_map(parse_line).collect();
    names.sort();
    names.truncate(MAX_LIST_LENGTH);
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_security_updates_selects_by_origin() {
        let output = "\
Inst openssl [3.0.2-0ubuntu1.9] (3.0.2-0ubuntu1.10 Ubuntu:22.04/jammy-updates, Ubuntu:22.04/jammy-security [amd64])
Inst debian-security-support [1:12] (1:13 Debian:12.5/stable [all]) [other-security:amd64 ]
Inst libssl3 [3.0.11] (3.0.13 Debian-Security:12/stable-security [amd64]) []
Conf libssl3 (3.0.13 Debian-Security:12/stable-security [amd64])";
        assert_eq!(parse_security_updates(output), ["libssl3", "openssl"]);
    }
}
