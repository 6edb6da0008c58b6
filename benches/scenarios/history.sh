# shellcheck shell=bash
# Size and speed of 400 days of history for 200 services, and for 2,000.

run_history() {
  measure_history 200
  measure_history 2000
}

# SERVICE_COUNT
measure_history() {
  local count=$1 path
  write_proofs_config "$count" 30s
    import_history "$count"
  start_server
  
  for path in '' '?service=s1&since=400d' '?timeline&since=400d' 'api/v1/uptime?since=400d' 'api/v1/history?since=400d' 'badge/s1/uptime.svg?since=400d'; do
        print_row "GET /$path, $count services" "$(measure_median "curl -sf http://$server_address/$path" 5) ms"
  done
    print_row "uptime --since 400d" "$(measure_median "$program uptime --since 400d" 5) ms"
  print_row "history --since 400d" "$(measure_median "$program history --since 400d" 5) ms"
  print_row "Memory with that history" "$(get_resident_mib "$server_pid") MiB"
  print_row "Its store" "$(du -sm "$STACKPROOF_STATE_DIR" | cut -f1) MiB"
  stop_processes "$server_pid"
}
