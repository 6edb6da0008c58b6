//! Reads SMART data with `smartctl`.

use std::{fs, io, process::Stdio, time::Duration};

use futures_util::future::join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{process::Command, time::timeout};

use crate::{
    model::{CounterTrend, WearTrend},
    util::{compute_fingerprint, duration_between, format_duration, format_root_cause},
};

/// The time between readings. Each query resets the standby timer of some disks.
pub const READ_INTERVAL: Duration = Duration::from_hours(6);
/// How long a reading stays valid for a disk that has been in standby since.
const MAX_STANDBY_READING_AGE: Duration = Duration::from_hours(30 * 24);
const SMARTCTL_TIMEOUT: Duration = Duration::from_secs(20);
/// The exit status requested for a disk in standby. No other outcome uses it.
const STANDBY_EXIT_STATUS: u64 = 3;

/// One disk in a version 0.19 telemetry report, with additional fields from `smartctl`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SmartReport {
    pub model: Option<String>,
    /// `Healthy`, `Warning` or `Unhealthy`.
    pub health_status: Option<String>,
    /// Whether the disk predicts its own failure.
    pub predictive_failure: Option<bool>,
    /// The percentage of the rated life that is used.
    pub wear: Option<f64>,
    /// In degrees Celsius.
    pub temperature_c: Option<f64>,
    /// The device name in the output of `smartctl`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    /// The number of pending or offline uncorrectable sectors.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unreadable_sectors: Option<u64>,
    /// The number of reallocated sectors.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaced_sectors: Option<u64>,
    /// The number of uncorrected read and write errors.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uncorrected_errors: Option<u64>,
    /// Whether the last self-test passed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub self_test_passed: Option<bool>,
    /// The names of the attributes that are currently below their thresholds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failing_attributes: Option<Vec<String>>,
    /// The time of the last reading while the disk was not in standby.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_at: Option<Timestamp>,
    /// Why `health_status` is absent.
    #[serde(rename = "unread", skip_serializing_if = "Option::is_none")]
    pub read_error: Option<String>,
    /// Whether it is attached by USB or a card reader.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub removable: Option<bool>,
    /// A hash of the serial number, which distinguishes disks of one model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serial_hash: Option<String>,
    /// Set by the check from its earlier readings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trends: Option<Box<DiskTrends>>,
}

/// The history of the fields of `SmartReport` with the same names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DiskTrends {
    pub unreadable_sectors: Option<CounterTrend>,
    pub replaced_sectors: Option<CounterTrend>,
    pub uncorrected_errors: Option<CounterTrend>,
    pub wear: WearTrend,
}

/// Reads every disk that is not in standby. For the others, reuses `previous_reports`.
pub async fn read_disks(
    previous_reports: &[SmartReport],
    now: Timestamp,
) -> io::Result<Vec<SmartReport>> {
    // Unlike `--scan-open`, this opens no device.
    let scan = run_smartctl(&["--scan"]).await?;
    let read_disk = async |scan_entry: &Value| {
        let [name, scanned_type, device] = ["name", "type", "info_name"]
            .map(|field| scan_entry[field].as_str().unwrap_or_default());
        let standby_argument = format!("--nocheck=standby,{STANDBY_EXIT_STATUS}");
        let mut arguments = vec!["--all", &standby_argument];
        arguments.extend(
            get_device_type(name, scanned_type)
                .into_iter()
                .flat_map(|device_type| ["--device", device_type]),
        );
        arguments.extend(["--", name]);
        let build_error_report =
            |reason: String| SmartReport { read_error: Some(reason), ..SmartReport::default() };
        let is_reusable = |disk: &&SmartReport| {
            disk.device.as_deref() == Some(device)
                && disk
                    .read_at
                    .is_some_and(|read_at| duration_between(read_at, now) < MAX_STANDBY_READING_AGE)
        };
        let disk = match run_smartctl(&arguments).await {
            Ok(output) if output["smartctl"]["exit_status"] == STANDBY_EXIT_STATUS => {
                let build_standby_report =
                    || build_error_report("the disk is in standby and was not woken".into());
                previous_reports
                    .iter()
                    .find(is_reusable)
                    .cloned()
                    .unwrap_or_else(build_standby_report)
            }
            Ok(output) => {
                SmartReport { read_at: Some(now), ..SmartReport::from_smartctl_json(&output) }
            }
            Err(error) => build_error_report(format_root_cause(&error)),
        };
        SmartReport {
            device: Some(device.into()),
            removable: is_on_usb(name).then_some(true),
            ..disk
        }
    };
    Ok(join_all(scan["devices"].as_array().into_iter().flatten().map(read_disk)).await)
}

fn is_on_usb(device_path: &str) -> bool {
    let sysfs_path = fs::read_link(device_path.replacen("/dev/", "/sys/block/", 1));
    sysfs_path.is_ok_and(|path| path.to_string_lossy().contains("/usb"))
}

/// Returns the `--device` value for the disk at the path `name`, or `None` for autodetection, which
/// can wake the disk. The scan reports a SATA or USB disk as `scsi`.
fn get_device_type<'a>(name: &str, scanned_type: &'a str) -> Option<&'a str> {
    if scanned_type != "scsi" {
        return Some(scanned_type).filter(|scanned_type| !scanned_type.is_empty());
    }
    let vendor_path = format!("/sys/block/{}/device/vendor", name.strip_prefix("/dev/")?);
    (fs::read_to_string(vendor_path).ok()?.trim() == "ATA").then_some("sat")
}

/// Returns the JSON output of `smartctl`. Its exit status is a bit mask of disk conditions, so only
/// the output shows whether the run succeeded.
async fn run_smartctl(arguments: &[&str]) -> io::Result<Value> {
    let mut command = Command::new("smartctl");
    command.arg("--json").args(arguments).stdin(Stdio::null()).kill_on_drop(true);
    let build_timeout_error = |_| {
        io::Error::other(format!(
            "`smartctl` timed out after {}",
            format_duration(SMARTCTL_TIMEOUT)
        ))
    };
    let output =
        timeout(SMARTCTL_TIMEOUT, command.output()).await.map_err(build_timeout_error)??;
    serde_json::from_str(&String::from_utf8_lossy(&output.stdout))
        .map_err(|_| io::Error::other("`smartctl` printed no JSON; version 7 or later is required"))
}

fn list_attributes(output: &Value) -> impl Iterator<Item = &Value> {
    output["ata_smart_attributes"]["table"].as_array().into_iter().flatten()
}

/// Whether an NVMe health `log` has a critical warning only because the rated life is used up.
fn is_only_worn(log: &Value) -> bool {
    const RELIABILITY_DEGRADED: u64 = 0x04;
    log["critical_warning"] == RELIABILITY_DEGRADED
        && log["percentage_used"].as_u64() >= Some(100)
        && log["media_errors"] == 0
}

/// Returns the percentage of rated life used, for a `smartctl` that does not compute it.
fn find_ata_wear(output: &Value) -> Option<f64> {
    const REMAINING_LIFE_NAMES: [&str; 6] = [
        "Media_Wearout_Indicator",
        "Percent_Life_Remaining",
        "Percent_Lifetime_Remain",
        "Remaining_Lifetime_Perc",
        "SSD_Life_Left",
        "Wear_Leveling_Count",
    ];
    // Some models leave the attribute at 0 from new. Those that use it stop at 1.
    let remaining_percent = list_attributes(output)
        .filter(|row| REMAINING_LIFE_NAMES.iter().any(|name| row["name"] == *name))
        .filter_map(|row| row["value"].as_u64().filter(|value| (1..=100).contains(value)))
        .min()?;
    Some(if remaining_percent == 1 { 100.0 } else { (100 - remaining_percent) as f64 })
}

/// Returns whether the newest self-test that was not aborted passed.
fn find_self_test_result(output: &Value) -> Option<bool> {
    let ata_tests = output["ata_smart_self_test_log"]["standard"]["table"].as_array();
    let nvme_tests = output["nvme_self_test_log"]["table"].as_array();
    ata_tests.or(nvme_tests)?.iter().find_map(|test| {
        match test["self_test_result"]["value"].as_u64() {
            Some(0) => Some(true),
            Some(5..=7) => Some(false),
            _ => test["status"]["passed"].as_bool(),
        }
    })
}

impl SmartReport {
    /// Parses the `output` of `smartctl --json` for one disk.
    pub fn from_smartctl_json(output: &Value) -> Self {
        // Vendors reuse some attribute ids, and pack other values into the upper bits of the raw
        // value.
        let get_raw_attribute = |id: u64, name: &str| -> Option<u64> {
            let row = list_attributes(output).find(|row| row["id"] == id)?;
            row["name"].as_str()?.contains(name).then_some(())?;
            Some(row["raw"]["value"].as_u64()? & 0xffff)
        };
        let nvme = &output["nvme_smart_health_information_log"];
        let passed =
            output["smart_status"]["passed"].as_bool().map(|passed| passed || is_only_worn(nvme));
        let failing_attributes: Vec<_> = list_attributes(output)
            .filter(|row| row["when_failed"] == "now")
            .filter_map(|row| row["name"].as_str().map(String::from))
            .collect();
        let uncorrected = output["scsi_error_counter_log"].as_object().map(|log| {
            let counts =
                log.values().filter_map(|counters| counters["total_uncorrected_errors"].as_u64());
            counts.fold(0, u64::saturating_add)
        });
        let error_message = output["smartctl"]["messages"][0]["string"].as_str();

        Self {
            model: output["model_name"]
                .as_str()
                .or(output["scsi_model_name"].as_str())
                .map(Into::into),
            health_status: passed.map(|passed| if passed { "Healthy" } else { "Unhealthy" }.into()),
            predictive_failure: passed.map(|passed| !passed),
            wear: (nvme["percentage_used"].as_f64())
                .or(output["scsi_percentage_used_endurance_indicator"].as_f64())
                .or(output["endurance_used"]["current_percent"].as_f64())
                .or_else(|| find_ata_wear(output)),
            temperature_c: output["temperature"]["current"].as_f64(),
            unreadable_sectors: get_raw_attribute(197, "Pending")
                .max(get_raw_attribute(198, "Uncorrect")),
            replaced_sectors: get_raw_attribute(5, "Realloc")
                .or(output["scsi_grown_defect_list"].as_u64()),
            uncorrected_errors: nvme["media_errors"].as_u64().or(uncorrected),
            self_test_passed: find_self_test_result(output),
            serial_hash: output["serial_number"]
                .as_str()
                .map(|serial| compute_fingerprint([serial])),
            failing_attributes: Some(failing_attributes).filter(|names| !names.is_empty()),
            read_error: error_message.filter(|_| passed.is_none()).map(Into::into),
            ..Self::default()
        }
    }
}
