# shellcheck shell=bash
# Functions that several scenarios use.

wait_for_url() {
  local deadline=$((SECONDS + 120))
  until curl -sf -o /dev/null "$1"; do
    ((SECONDS < deadline))
    sleep 0.01
  done
}

# COMMAND...: runs it, and sets `elapsed_ms`.
time_command() {
  local start=${EPOCHREALTIME/./}
  "$@" >/dev/null || true
  elapsed_ms=$(((${EPOCHREALTIME/./} - start) / 1000))
}

# PID...: prints their total CPU time.
get_cpu_milliseconds() {
  local stats=("${@/#//proc/}")
  awk -v hz="$(getconf CLK_TCK)" '{ ticks += $14 + $15 } END { print ticks * 1000 / hz }' "${stats[@]/%//stat}"
}

# PID: prints its resident memory.
get_resident_mib() {
  awk '/VmRSS/ { printf "%.1f", $2 / 1024 }' "/proc/$1/status"
}

# PID: prints its peak resident memory.
get_peak_mib() {
  awk '/VmHWM/ { printf "%.1f", $2 / 1024 }' "/proc/$1/status"
}

# COMMAND: prints its median duration in milliseconds.
measure_median() {
  hyperfine -N -i --warmup 1 --runs "${2:-9}" --export-json "$work_directory/times.json" "$1" >/dev/null 2>&1
  jq '.results[0].median * 1e4 | round / 10' "$work_directory/times.json"
}

print_row() {
  printf '%-62s %s\n' "$1" "$2"
}

# COUNT INTERVAL [URL]: removes the state and configures COUNT HTTP proofs.
write_proofs_config() {
  rm -rf "$STACKPROOF_STATE_DIR"
  printf 'docker: off\ninterval: %s\nproofs:\n' "$2" >"$STACKPROOF_CONFIG"
  seq "$1" | sed "s|.*|- {id: p&, service: s&, http: {url: '${3:-http://$nginx_address}/&'}}|" >>"$STACKPROOF_CONFIG"
}

# COUNT: stores 400 days of history for the services of the first COUNT proofs.
import_history() {
  seq -f 's%g' "$1" | xargs target/release/history | "$program" state import >/dev/null
}

start_server() {
  "$program" serve --web.listen-address $server_address --log.level error &
  server_pid=$!
  wait_for_url "http://$server_address/-/ready"
}

start_blackbox_exporter() {
  echo 'modules: {http_2xx: {prober: http, http: {preferred_ip_protocol: ip4}}}' >"$work_directory/blackbox.yml"
    "$peer_root/usr/bin/prometheus-blackbox-exporter" --config.file "$work_directory/blackbox.yml" --web.listen-address $blackbox_address 2>/dev/null &
  wait_for_url "http://$blackbox_address/"
}

start_node_exporter() {
    "$peer_root/usr/bin/prometheus-node-exporter" --web.listen-address $node_exporter_address 2>/dev/null &
  wait_for_url "http://$node_exporter_address/"
}

# Starts Prometheus on prometheus.yml in the work directory, with no stored samples.
start_prometheus() {
  "$peer_root/usr/bin/prometheus" --config.file "$work_directory/prometheus.yml" --storage.tsdb.path "$(mktemp -d -p "$work_directory")" \
    --web.listen-address $prometheus_address 2>/dev/null &
}

# Starts monit on the targets of the configured proofs, with their timeout of 10 s.
start_monit() {
  printf 'set daemon 1\nset log %s\n' "$work_directory/monit.log" >"$work_directory/monitrc"
  printf "set %sfile $work_directory/monit.%s\n" pid pid id id state state >>"$work_directory/monitrc"
  sed -n "s|.*id: \(p[0-9]*\),.*$nginx_address\([^']*\).*|check host \1 with address ${nginx_address%:*} if failed port ${nginx_address#*:} protocol http request \"\2\" timeout 10 seconds then alert|p" \
    "$STACKPROOF_CONFIG" >>"$work_directory/monitrc"
  chmod 600 "$work_directory/monitrc" && : >"$work_directory/monit.log"
  monit -I -c "$work_directory/monitrc" >/dev/null 2>&1 &
}

stop_processes() {
  kill "$@"
  wait "$@" || true
}

count_series() {
  curl -s "http://$1/metrics" | grep -cv '^#'
}
