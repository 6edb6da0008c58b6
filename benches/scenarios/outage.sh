# shellcheck shell=bash
# Notification time and memory when every proof fails at once.

# NAME: prints the sum of that metric of `serve`.
query_sum() {
  curl -sf --data-urlencode "query=sum($1)" "http://$server_address/api/v1/query" | jq -r '.data.result[0].value[1] // 0'
}

run_outage() {
  local count=10000 deadline
  write_proofs_config $count 30s "http://$nginx_address/switch"
  echo "alerting: {channels: [{webhook: {url: 'http://$nginx_address/hook'}}]}" >>"$STACKPROOF_CONFIG"
  start_server
  sleep 25
  : >"$work_directory/hook.log"
  touch "$work_directory/outage"
  deadline=$((SECONDS + 300))
  until (($(query_sum 'ALERTS{alertname="StackproofFindingFailing"}') >= count)); do
    ((SECONDS < deadline))
    sleep 2
  done
  # The outbox's metric is from the previous evaluation.
  sleep 35
  until [ "$(query_sum stackproof_outbox_notices)" = 0 ]; do
    ((SECONDS < deadline))
    sleep 2
  done
  print_row "$count proofs fail: from the first notification to the last" \
    "$(awk 'NR == 1 { first = $1 } END { printf "%.1f s for %d notifications", $1 - first, NR }' "$work_directory/hook.log")"
  print_row "From the outage to the first notification" "$(jq -n "$(head -n 1 "$work_directory/hook.log") - $(stat -c %Y "$work_directory/outage") | round") s"
  print_row "Memory afterwards, and at its peak" "$(get_resident_mib "$server_pid") MiB, $(get_peak_mib "$server_pid") MiB"
  stop_processes "$server_pid"
  rm "$work_directory/outage"
}
