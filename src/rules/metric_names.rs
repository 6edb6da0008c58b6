//! The metrics that a rule in the built-in engine can select.

/// A test compares this list with docs/metrics.md.
const EXPORTED_NAMES: &[&str] = &[
    "process_cpu_seconds_total",
    "process_max_fds",
    "process_open_fds",
    "process_resident_memory_bytes",
    "process_start_time_seconds",
    "process_threads",
    "process_virtual_memory_bytes",
    "stackproof_array_errors",
    "stackproof_array_faulty_members",
    "stackproof_array_rebuild_ratio",
    "stackproof_array_scrub_timestamp_seconds",
    "stackproof_backup_restore_timestamp_seconds",
    "stackproof_backup_snapshot_size_bytes",
    "stackproof_backup_snapshot_timestamp_seconds",
    "stackproof_backup_uncovered_volumes",
    "stackproof_build_info",
    "stackproof_check_period_seconds",
    "stackproof_config_last_reload_success_timestamp_seconds",
    "stackproof_config_last_reload_successful",
    "stackproof_container_restarts_total",
    "stackproof_credential_first_seen_timestamp_seconds",
    "stackproof_deliveries_total",
    "stackproof_delivery_failures_total",
    "stackproof_finding_acknowledged",
    "stackproof_finding_checked_timestamp_seconds",
    "stackproof_finding_duration_seconds",
    "stackproof_finding_info",
    "stackproof_finding_level",
    "stackproof_finding_lost_sight",
    "stackproof_finding_maintenance",
    "stackproof_finding_onset_timestamp_seconds",
    "stackproof_finding_onsets_total",
    "stackproof_finding_state",
    "stackproof_finding_suppressed",
    "stackproof_finding_unresponsive",
    "stackproof_findings",
    "stackproof_host_clock_synchronized",
    "stackproof_host_failed_units",
    "stackproof_indexer_response_seconds",
    "stackproof_library_items",
    "stackproof_library_seasonless_series",
    "stackproof_library_wanted_items",
    "stackproof_maintenance_end_timestamp_seconds",
    "stackproof_media_requests",
    "stackproof_open_tickets",
    "stackproof_outbox_dropped_notices_total",
    "stackproof_outbox_notices",
    "stackproof_overall_state",
    "stackproof_proof_certificate_expiry_timestamp_seconds",
    "stackproof_proof_file_size_bytes",
    "stackproof_proof_file_written_timestamp_seconds",
    "stackproof_proof_heartbeat_duration_seconds",
    "stackproof_proof_heartbeat_timestamp_seconds",
    "stackproof_proof_http_phase_seconds",
    "stackproof_proof_http_status",
    "stackproof_proof_latency_seconds",
    "stackproof_proof_loss_ratio",
    "stackproof_proof_performance",
    "stackproof_provider_expiry_timestamp_seconds",
    "stackproof_provider_quota_left",
    "stackproof_provider_quota_limit",
    "stackproof_queue_items",
    "stackproof_queue_left_bytes",
    "stackproof_reliability_disk_temperature_celsius",
    "stackproof_reliability_disk_wear_out_timestamp_seconds",
    "stackproof_reliability_disk_wear_ratio",
    "stackproof_reliability_events",
    "stackproof_reliability_findings",
    "stackproof_reliability_last_report_timestamp_seconds",
    "stackproof_reliability_level",
    "stackproof_reliability_patterns",
    "stackproof_reliability_pending_security_updates",
    "stackproof_reliability_stability_index",
    "stackproof_reliability_suppressed_patterns",
    "stackproof_reliability_volume_free_bytes",
    "stackproof_reliability_volume_size_bytes",
    "stackproof_rule_evaluation_failures_total",
    "stackproof_rule_evaluations_total",
    "stackproof_rule_faults",
    "stackproof_rule_group_last_duration_seconds",
    "stackproof_rule_group_last_evaluation_timestamp_seconds",
    "stackproof_service_info",
    "stackproof_service_response_seconds",
    "stackproof_storage_free_bytes",
    "stackproof_storage_free_inodes",
    "stackproof_storage_import_copies_bytes",
    "stackproof_storage_inodes",
    "stackproof_storage_last_write_timestamp_seconds",
    "stackproof_storage_queued_bytes",
    "stackproof_storage_size_bytes",
    "stackproof_storage_time_until_full_seconds",
    "stackproof_suppressions",
    "stackproof_target_latency_seconds",
    "stackproof_target_maintenance",
    "stackproof_target_up",
    "stackproof_ups_charge_ratio",
    "stackproof_ups_runtime_seconds",
    "stackproof_vpn_forwarded_port",
];

/// The series that the engine adds, as Prometheus does.
const SYNTHETIC_NAMES: [&str; 3] = ["ALERTS", "ALERTS_FOR_STATE", "up"];

pub(super) fn list_metric_names<'a>() -> impl Iterator<Item = &'a str> {
    EXPORTED_NAMES.iter().copied().chain(SYNTHETIC_NAMES)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn exported_names_match_metrics_documentation() {
        let documentation = include_str!("../../docs/metrics.md");
        let tokens = documentation.split(['`', '{']);
        let documented: BTreeSet<_> =
            tokens.filter(|token| token.starts_with("stackproof_")).collect();
        let listed = EXPORTED_NAMES.iter().copied().filter(|name| name.starts_with("stackproof_"));
        assert_eq!(listed.collect::<BTreeSet<_>>(), documented);
    }
}
