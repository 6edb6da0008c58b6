//! Unraid's array, whose driver replaces `/proc/mdstat` with `KEY=VALUE` lines.

use std::collections::BTreeMap;

use super::{ArrayHealth, ArrayKind, ArrayReport, parse_unix_time, sum_counts};

pub fn parse_array(text: &str) -> ArrayReport {
    let values: BTreeMap<_, _> = text.lines().filter_map(|line| line.split_once('=')).collect();
    let get_text = |key: &str| values.get(key).copied().unwrap_or_default();
    let get_count = |key: &str| get_text(key).parse::<u64>().ok();
    let list_slots = |prefix: &'static str| {
        values.iter().filter_map(move |(key, value)| Some((key.strip_prefix(prefix)?, *value)))
    };
    // An unused parity slot is "not present, disabled" too, but has never had a disk.
    let is_faulty = |(slot, status): &(&str, &str)| {
        !matches!(*status, "DISK_OK" | "DISK_NP") && !get_text(&format!("diskId.{slot}")).is_empty()
    };
    let faulty_members = list_slots("rdevStatus.").filter(is_faulty).map(|(slot, _)| match slot {
        "0" => "parity".into(),
        "29" => "parity 2".into(),
        slot => format!("disk {slot}"),
    });
    let health =
        if get_text("mdState") == "STARTED" { ArrayHealth::Healthy } else { ArrayHealth::Failed };
    let is_rebuilding = get_text("mdResyncAction").starts_with("recon");
    let rebuild_size = get_count("mdResync").filter(|&size| size > 0 && is_rebuilding);
    ArrayReport {
        rebuild_ratio: get_count("mdResyncPos")
            .zip(rebuild_size)
            .map(|(position, size)| position as f64 / size as f64),
        error_count: sum_counts(
            list_slots("rdevNumErrors.").filter_map(|(_, count)| count.parse().ok()),
        ),
        expects_scrub: get_text("rdevStatus.0") == "DISK_OK",
        scrubbed_at: parse_unix_time(get_text("sbSynced2"))
            .or(parse_unix_time(get_text("sbSynced"))),
        ..ArrayReport::new(ArrayKind::Unraid, "array", Some(health))
            .with_faulty_members(faulty_members.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_array_reports_disabled_disk_and_not_unused_slot() {
        let array = parse_array(
            "sbSynced=1700000000\nsbSynced2=0\nmdState=STARTED\nmdResyncAction=recon D1\nmdResync=400\nmdResyncPos=100\n\
             diskId.0=P\nrdevStatus.0=DISK_OK\nrdevNumErrors.0=2\ndiskId.1=A\nrdevStatus.1=DISK_INVALID\nrdevNumErrors.1=3\n\
             diskId.29=\nrdevStatus.29=DISK_NP_DSBL\n",
        );
        assert_eq!(
            (array.health, array.rebuild_ratio, array.error_count),
            (Some(ArrayHealth::Degraded), Some(0.25), Some(5))
        );
        assert_eq!(array.faulty_members, ["disk 1"]);
        assert_eq!(array.scrubbed_at, parse_unix_time("1700000000"));
    }
}
