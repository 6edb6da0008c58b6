# shellcheck shell=bash
# Duration and memory of rule evaluation, against Prometheus.

# URL METRIC: the median of 11 readings of the group's duration, in milliseconds.
measure_group_duration() {
  for _ in $(seq 11); do
    curl -s "$1/metrics" | awk -v metric="$2" 'index($1, metric) == 1 && /rules.yml;bench/ { print $2 * 1000 }'
    sleep 3
  done | sort -n | awk 'NR == 6 { printf "%.2f", $1 }'
}

run_rules() {
  compare_rule_time '20 rules' "$PWD/benches/rules.yml" 3200
}

run_firing() {
  compare_rule_time '5,000 firing alerts' "$PWD/benches/firing.rules.yml" 5000
}

# LABEL FILE PROOF_COUNT: Prometheus scrapes the series that the built-in engine reads, and both run FILE.
compare_rule_time() {
  write_proofs_config "$3" 15s
  echo "alerting: {interval: 3s, rule_files: [$2]}" >>"$STACKPROOF_CONFIG"
start_server
  cat >"$work_directory/prometheus.yml" <<CONF
global: {scrape_interval: 3s, evaluation_interval: 3s}
rule_files: [$2]
scrape_configs: [{job_name: stackproof, static_configs: [{targets: ['$server_address']}]}]
CONF
    start_prometheus
# Long enough to fill the longest range.
  sleep 65
  print_row "$1 over $(count_series $server_address) series, stackproof" \
    "$(measure_group_duration "http://$server_address" stackproof_rule_group_last_duration_seconds) ms, $(get_resident_mib "$server_pid") MiB"
  print_row "The same, Prometheus" "$(measure_group_duration "http://$prometheus_address" prometheus_rule_group_last_duration_seconds) ms, $(get_resident_mib $!) MiB"
  stop_processes $! "$server_pid"
}
