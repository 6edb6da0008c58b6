//! ZFS pools, from `zpool status`.

use std::fs;

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

use super::{ArrayHealth, ArrayKind, ArrayReport, find_ratio, sum_counts};
use crate::system::{
    collect::{CollectError, run_collector},
    host,
};

const KSTAT_DIRECTORY: &str = "/proc/spl/kstat/zfs";
const FAULTY_STATES: [&str; 5] = ["DEGRADED", "FAULTED", "OFFLINE", "REMOVED", "UNAVAIL"];

pub async fn read_pools() -> Vec<ArrayReport> {
    match run_collector("zpool", &["status"]).await {
        Ok(output) => parse_status(&output),
        // Without the kernel module, there is no pool.
        Err(CollectError::Failed(error) | CollectError::NotApplicable(error)) => {
            read_kernel_states(&error)
        }
    }
}

/// Returns the pools with only their health, which the kernel shows to every process. That
/// counts as healthy only in a container, which has no access to `/dev/zfs` by default.
fn read_kernel_states(zpool_error: &str) -> Vec<ArrayReport> {
    let entries = fs::read_dir(KSTAT_DIRECTORY).into_iter().flatten().flatten();
    let read_pool = |entry: fs::DirEntry| {
        let state = fs::read_to_string(entry.path().join("state")).ok()?;
        let health = parse_health(state.trim()).filter(|&health| {
            health != ArrayHealth::Healthy || host::detect_container_runtime().is_some()
        });
        Some(ArrayReport {
            health,
            ..ArrayReport::from_error(
                ArrayKind::Zfs,
                entry.file_name().to_string_lossy(),
                zpool_error.into(),
            )
        })
    };
    entries.filter_map(read_pool).collect()
}

fn parse_health(state: &str) -> Option<ArrayHealth> {
    match state {
        "" => None,
        "ONLINE" => Some(ArrayHealth::Healthy),
        "DEGRADED" => Some(ArrayHealth::Degraded),
        _ => Some(ArrayHealth::Failed),
    }
}

pub fn parse_status(output: &str) -> Vec<ArrayReport> {
    let lines: Vec<_> = output.lines().collect();
    let blocks = lines.chunk_by(|_, next_line| !next_line.starts_with("  pool: "));
    blocks.filter_map(parse_pool).collect()
}

fn parse_pool(lines: &[&str]) -> Option<ArrayReport> {
    // A field continues on the lines that start with a tab.
    let get_field = |label: &str| -> Vec<&str> {
        let has_label =
            |line: &str| !line.starts_with('\t') && line.trim_start().starts_with(label);
        let mut rest = lines.iter().copied().skip_while(|line| !has_label(line));
        let first_line = rest.next().and_then(|line| line.trim_start().strip_prefix(label));
        first_line
            .into_iter()
            .chain(rest.take_while(|line| line.is_empty() || line.starts_with('\t')))
            .collect()
    };
    let get_text = |label| get_field(label).join(" ").trim().to_owned();
    let name = Some(get_text("pool:")).filter(|name| !name.is_empty())?;
    let scan = get_text("scan:");
    let rows: Vec<_> = get_field("config:").into_iter().filter_map(DeviceRow::parse).collect();
    let is_leaf =
        |index: usize| rows.get(index + 1).is_none_or(|next| next.depth <= rows[index].depth);
    let faulty_members = rows
        .iter()
        .enumerate()
        .filter(|(index, row)| is_leaf(*index) && FAULTY_STATES.contains(&row.state));
    let is_rebuilding = scan.starts_with("resilver") && scan.contains("in progress");
    let errors = get_text("errors:");
    Some(ArrayReport {
        rebuild_ratio: is_rebuilding.then(|| find_ratio(&scan).unwrap_or_default()),
        error_count: sum_counts(rows.iter().map(|row| row.error_count)),
        damaged_count: match errors.split(' ').next() {
            Some("No") => Some(0),
            Some("Permanent") => Some(1),
            count => count.and_then(|count| count.parse().ok()),
        },
        expects_scrub: true,
        scrubbed_at: parse_scan_time(&scan),
        ..ArrayReport::new(ArrayKind::Zfs, name, parse_health(&get_text("state:")))
            .with_faulty_members(faulty_members.map(|(_, row)| row.name.into()).collect())
    })
}

/// One row of the `config` table.
struct DeviceRow<'a> {
    depth: usize,
    name: &'a str,
    state: &'a str,
    error_count: u64,
}

impl<'a> DeviceRow<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.split_whitespace();
        Some(Self {
            depth: line.len() - line.trim_start().len(),
            name: words.next()?,
            state: words.next()?,
            error_count: sum_counts(words.take(3).map_while(parse_count)).unwrap_or_default(),
        })
    }
}

/// Parses a count such as `12` or `1.5K`.
fn parse_count(text: &str) -> Option<u64> {
    let exponent = "KMGT".find(text.chars().last()?).map_or(0, |index| index as i32 + 1);
    let number: f64 = text.trim_end_matches(['K', 'M', 'G', 'T']).parse().ok()?;
    Some((number * 1024_f64.powi(exponent)) as u64)
}

/// Returns the date in a `scan` such as `scrub repaired 0B in 01:02:03 with 0 errors on Sun Jan  3
/// 00:24:01 2027`. A resilver replaces the record of the last scrub, so it counts too.
fn parse_scan_time(scan: &str) -> Option<Timestamp> {
    let (_, date) =
        scan.split_once("errors on ").or_else(|| scan.split_once("in progress since "))?;
    let date = Vec::from_iter(date.split_whitespace().skip(1).take(4)).join(" ");
    TimeZone::UTC.to_timestamp(DateTime::strptime("%b %d %H:%M:%S %Y", date).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::{ArrayHealth::*, *};

    fn parse_single(state: &str, scan: &str, rows: &str, errors: &str) -> ArrayReport {
        let output = format!(
            "  pool: tank\n state: {state}\nstatus: One or more devices\n\terrors: none\n{scan}config:\n\n\
             \tNAME        STATE     READ WRITE CKSUM\n\ttank        {state}       0     0     0\n{rows}\nerrors: {errors}\n"
        );
        let [pool] = parse_status(&output).try_into().unwrap();
        pool
    }

    #[test]
    fn parse_status_reads_scrub_time_of_each_version() {
        for (scan, expected) in [
            // 0.7, 0.8, and 2.0 to 2.3.
            (
                "  scan: scrub repaired 0B in 2h3m with 0 errors on Sun Jan  3 02:27:01 2027\n",
                Some("2027-01-03T02:27:01Z"),
            ),
            (
                "  scan: scrub repaired 0B in 0 days 02:03:00 with 0 errors on Sun Dec 13 02:27:01 2026\n",
                Some("2026-12-13T02:27:01Z"),
            ),
            (
                "  scan: scrub repaired 0B in 02:03:00 with 0 errors on Sun Jan  3 02:27:01 2027\n",
                Some("2027-01-03T02:27:01Z"),
            ),
            (
                "  scan: scrub in progress since Sun Jan  3 00:24:01 2027\n\t1G / 4G scanned, 0B repaired, 25.00% done\n",
                Some("2027-01-03T00:24:01Z"),
            ),
            ("  scan: scrub canceled on Sun Jan  3 00:24:01 2027\n", None),
            ("  scan: none requested\n", None),
            ("", None),
        ] {
            let pool = parse_single(
                "ONLINE",
                scan,
                "\t  sda  ONLINE  0 0 0\n\tspares\n\t  sdc  AVAIL\n",
                "No known data errors",
            );
            assert_eq!(pool.scrubbed_at, expected.map(|time| time.parse().unwrap()), "{scan}");
            assert_eq!(
                (pool.health, pool.rebuild_ratio, pool.damaged_count),
                (Some(Healthy), None, Some(0))
            );
        }
    }

    #[test]
    fn parse_status_reports_faulty_leaves_resilver_and_errors() {
        let rows = "\t  mirror-0  DEGRADED  0 0 0\n\t    sda  ONLINE  0 0 2\n\t    replacing-1  DEGRADED  0 0 0\n\
                    \t      sdb  FAULTED  1.5K 0 0  too many errors\n\t      sdc  ONLINE  0 0 0  (resilvering)\n";
        let scan = "  scan: resilver in progress since Sun Jan  3 00:24:01 2027\n\t1G scanned at 1G/s\n\t1G resilvered, 12.50% done, 00:01:00 to go\n";
        let pool = parse_single("DEGRADED", scan, rows, "3 data errors, use '-v' for a list");
        assert_eq!(pool.faulty_members, ["sdb"]);
        assert_eq!((pool.health, pool.rebuild_ratio), (Some(Degraded), Some(0.125)));
        assert_eq!((pool.error_count, pool.damaged_count), (Some(1538), Some(3)));
        assert_eq!(
            parse_single("SUSPENDED", "", "", "List of errors unavailable").health,
            Some(Failed)
        );
        assert_eq!(parse_status("no pools available\n"), []);
    }
}
