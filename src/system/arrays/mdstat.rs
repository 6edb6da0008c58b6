//! Linux software RAID, from `/proc/mdstat` and sysfs.

use std::{fs, io};

use super::{ArrayHealth, ArrayKind, ArrayReport, find_ratio, sum_counts, unraid};
use crate::{system::host_root, util::format_root_cause};

pub const FILE: &str = "/proc/mdstat";
/// Synology mirrors its system partitions over every possible bay, including the empty ones.
const SYNOLOGY_SYSTEM_ARRAYS: [&str; 2] = ["md0", "md1"];

pub fn read_arrays() -> Vec<ArrayReport> {
    let text = match fs::read_to_string(FILE) {
        Ok(text) if text.contains("mdState=") => return vec![unraid::parse_array(&text)],
        Ok(text) => text,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Vec::new(),
        Err(error) => {
            return vec![ArrayReport::from_error(
                ArrayKind::Mdraid,
                FILE,
                format_root_cause(&error),
            )];
        }
    };
    let arrays = parse_arrays(&text, host_root::resolve("/etc/synoinfo.conf").exists());
    arrays
        .into_iter()
        .map(|array| ArrayReport { error_count: read_error_count(&array.name), ..array })
        .collect()
}

/// Returns the number of read errors that the members of `name` have had corrected.
fn read_error_count(name: &str) -> Option<u64> {
    let entries = fs::read_dir(format!("/sys/block/{name}/md")).ok()?.flatten();
    sum_counts(entries.filter_map(|entry| {
        fs::read_to_string(entry.path().join("errors")).ok()?.trim().parse().ok()
    }))
}

pub fn parse_arrays(text: &str, is_synology: bool) -> Vec<ArrayReport> {
    let lines: Vec<_> = text.lines().collect();
    let blocks = lines.chunk_by(|_, next_line| next_line.starts_with([' ', '\t']));
    blocks
        .filter_map(|block| parse_array(block.first()?, &block[1..].join(" "), is_synology))
        .collect()
}

/// Parses a `header` such as `md0 : active raid1 sdb1[1](F) sda1[0]`, and its indented `details`.
fn parse_array(header: &str, details: &str, is_synology: bool) -> Option<ArrayReport> {
    let (name, description) =
        header.split_once(" : ").filter(|(name, _)| name.starts_with("md"))?;
    let is_active = description.starts_with("active");
    // The container of firmware RAID is always inactive. Its arrays are listed separately.
    if !is_active && details.contains("super external:") {
        return None;
    }
    let mut faulty_members: Vec<_> = description
        .split_whitespace()
        .filter(|member| member.contains("(F)") || member.contains("(E)"))
        .filter_map(|member| Some(member.split_once('[')?.0.to_owned()))
        .collect();
    let missing_count = details
        .split_whitespace()
        .find_map(|word| {
            let (expected, active) = word.strip_prefix('[')?.strip_suffix(']')?.split_once('/')?;
            expected.parse::<usize>().ok()?.checked_sub(active.parse().ok()?)
        })
        .filter(|_| !(is_synology && SYNOLOGY_SYSTEM_ARRAYS.contains(&name)))
        .unwrap_or_default();
    let removed_count =
        missing_count.saturating_sub(faulty_members.len()).min(usize::from(u8::MAX));
    faulty_members.extend(std::iter::repeat_n("a missing device".into(), removed_count));
    let progress =
        ["recovery", "resync", "reshape"].iter().find_map(|action| details.split_once(action));
    let health = if is_active { ArrayHealth::Healthy } else { ArrayHealth::Failed };
    Some(ArrayReport {
        rebuild_ratio: progress.and_then(|(_, progress)| find_ratio(progress)),
        ..ArrayReport::new(ArrayKind::Mdraid, name, Some(health))
            .with_faulty_members(faulty_members)
    })
}

#[cfg(test)]
mod tests {
    use super::{ArrayHealth::*, *};

    #[test]
    fn parse_arrays_reads_each_kernel_format() {
        for (block, expected_health, expected_members, expected_ratio) in [
            // Linux 2.6, with no superblock version.
            (
                "md0 : active raid1 hdb1[1] hda1[0]\n      104320 blocks [2/2] [UU]",
                Healthy,
                &[][..],
                None,
            ),
            (
                "md0 : active (auto-read-only) raid1 sdb1[1] sdc1[2](S) sda1[0]\n      9 blocks super 1.2 [2/2] [UU]\n      \tresync=PENDING",
                Healthy,
                &[],
                None,
            ),
            (
                "md0 : active raid0 sdb[1] sda[0]\n      9 blocks super 1.2 512k chunks",
                Healthy,
                &[],
                None,
            ),
            (
                "md0 : active raid1 sdb1[1] sda1[0]\n      9 blocks [2/2] [UU]\n      [==>....]  check = 12.0% (1/9) finish=9min",
                Healthy,
                &[],
                None,
            ),
            (
                "md0 : active raid1 sdb1[1] sda1[0]\n      9 blocks [2/2] [UU]\n      [==>....]  resync = 25.0% (1/9) finish=9min",
                Healthy,
                &[],
                Some(0.25),
            ),
            // Linux 3 to 6.
            (
                "md0 : active raid5 sdc[2](W)(F) sdb[1] sda[0]\n      9 blocks super 1.2 level 5, 512k chunk, algorithm 2 [3/2] [UU_]\n      bitmap: 1/8 pages [4KB], 65536KB chunk",
                Degraded,
                &["sdc"],
                None,
            ),
            (
                "md0 : active raid1 sdc[2] sda[0]\n      9 blocks super 1.2 [2/1] [U_]\n      [=>.....]  recovery = 50.0% (4/9) finish=1.0min speed=1K/sec",
                Degraded,
                &["a missing device"],
                Some(0.5),
            ),
            ("md0 : inactive sda[0](S)\n      9 blocks super 1.2", Failed, &[], None),
            // Linux 5.4 and later.
            (
                "md0 : broken raid0 sdb[1] sda[0]\n      9 blocks super 1.2 512k chunks",
                Failed,
                &[],
                None,
            ),
        ] {
            let text =
                format!("Personalities : [raid1]\n{block}\n      \nunused devices: <none>\n");
            let [array] = &parse_arrays(&text, false)[..] else { panic!("{block}") };
            assert_eq!(
                (array.health, array.rebuild_ratio),
                (Some(expected_health), expected_ratio),
                "{block}"
            );
            assert_eq!(array.faulty_members, expected_members, "{block}");
        }
    }

    #[test]
    fn parse_arrays_ignores_firmware_container_and_empty_synology_bays() {
        let text = "md127 : inactive sda[1](S)\n      9 blocks super external:imsm\n\n\
                    md2 : active raid1 sata1p5[0]\n      9 blocks super 1.2 [2/1] [U_]\n\n\
                    md0 : active raid1 sata1p1[0] sata2p1[1]\n      9 blocks [4/2] [UU__]\n";
        let states = Vec::from_iter(
            parse_arrays(text, true).into_iter().map(|array| (array.name, array.health)),
        );
        assert_eq!(states, [("md2".into(), Some(Degraded)), ("md0".into(), Some(Healthy))]);
    }
}
