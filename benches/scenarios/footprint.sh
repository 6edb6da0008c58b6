# shellcheck shell=bash
# Memory and CPU of the whole job, against the four peers.

# Each side monitors this machine and 100 URLs, half of them HTTPS, evaluates the bundled rules, and
# has a webhook receiver. Only stackproof starts with a year of history.
run_footprint() {
  local peers=() pid initial_cpu
  write_proofs_config 100 15s
  echo "alerting: {channels: [{webhook: {url: 'http://$nginx_address/'}}]}" >>"$STACKPROOF_CONFIG"
  sed -i "/id: p[0-9]*[02468],/s|http://$nginx_address|https://$ecdsa_address|" "$STACKPROOF_CONFIG"
  import_history 100
  start_server
  echo "{route: {receiver: hook}, receivers: [{name: hook, webhook_configs: [{url: 'http://$nginx_address/'}]}]}" >"$work_directory/alertmanager.yml"
  cat >"$work_directory/prometheus.yml" <<CONF
global: {scrape_interval: 15s, evaluation_interval: 15s}
rule_files: [$PWD/rules/*.yml]
alerting: {alertmanagers: [{static_configs: [{targets: ['127.0.0.1:18093']}]}]}
scrape_configs:
  - {job_name: node, static_configs: [{targets: ['$node_exporter_address']}]}
  - job_name: pages
    metrics_path: /probe
    static_configs: [{targets: [$(seq -s, -f "'http://$nginx_address/%g'" 1 2 100), $(seq -s, -f "'https://$ecdsa_address/%g'" 2 2 100)]}]
    relabel_configs:
      - {source_labels: [__address__], target_label: instance}
      - {source_labels: [__address__], target_label: __param_target}
      - {target_label: __address__, replacement: '$blackbox_address'}
CONF
  start_blackbox_exporter
  peers+=($!)
  start_node_exporter
  peers+=($!)
    "$peer_root/usr/bin/prometheus-alertmanager" --config.file "$work_directory/alertmanager.yml" --storage.path "$work_directory/alerts" \
    --web.listen-address 127.0.0.1:18093 --cluster.listen-address= 2>/dev/null &
  peers+=($!)
    start_prometheus
peers+=($!)
    sleep 70
  initial_cpu="$(get_cpu_milliseconds "$server_pid") $(get_cpu_milliseconds "${peers[@]}")"
  sleep 120
  print_row "CPU a minute with 100 pages, stackproof" "$((($(get_cpu_milliseconds "$server_pid") - ${initial_cpu% *}) / 2)) ms"
  print_row "blackbox, node, Alertmanager and Prometheus" "$((($(get_cpu_milliseconds "${peers[@]}") - ${initial_cpu#* }) / 2)) ms"
  print_row "Memory with 100 pages, stackproof" "$(get_resident_mib "$server_pid") MiB"
  print_row "blackbox, node, Alertmanager and Prometheus, $(curl -s "http://$prometheus_address/api/v1/query?query=sum(probe_success)" | jq -r '.data.result[0].value[1]') pages up" \
    "$(for pid in "${peers[@]}"; do get_resident_mib "$pid" && echo; done | paste -sd+) MiB"
  stop_processes "${peers[@]}" "$server_pid"
}
