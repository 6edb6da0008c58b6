# shellcheck shell=bash
# Duration of the commands and routes that take their own input, at a usual size and at ten times it.

# COUNT: writes the inputs of `import` and `rules test`, a format 1 export, and a journal.
write_command_inputs() {
  jq -n --argjson count "$1" '{endpoints: [range($count) | {name: "e\(.)", group: "g\(. % 9)", url: "https://e\(.).example/",
    conditions: ["[STATUS] == 200", "[BODY].state == up", "[RESPONSE_TIME] < 500"]}]}' >"$work_directory/gatus.yml"
  echo 'modules: {http_2xx: {prober: http}}' >"$work_directory/blackbox.yml"
  jq -n --argjson count "$1" '{scrape_configs: [{job_name: "pages", metrics_path: "/probe", params: {module: ["http_2xx"]},
    static_configs: [{targets: [range($count) | "https://e\(.).example/"]}],
    relabel_configs: [{source_labels: ["__address__"], target_label: "__param_target"}, {target_label: "__address__", replacement: "exporter:9115"}]}]}' \
    >"$work_directory/prometheus.yml"
  rm -f "$work_directory/kuma.db"
  sqlite3 "$work_directory/kuma.db" "CREATE TABLE monitor AS SELECT value AS id, 'm' || value AS name, 'http' AS type, 1 AS active,
    60 AS interval, 'https://e' || value || '.example/' AS url FROM generate_series(1, $1)"
  jq -n --argjson count "$1" --arg rules "$PWD/benches/firing.rules.yml" '{rule_files: [$rules], tests: [{
    input_series: [range($count) | {series: "stackproof_proof_latency_seconds{subject=\"p\(.)\"}", values: "0x30 1+1x30"}],
    promql_expr_test: [{expr: "count(ALERTS)", eval_time: "1h", exp_samples: [{labels: "{}", value: $count}]}]}]}' >"$work_directory/test.yml"
  jq --argjson count "$1" '.records = {} | .findings = [range($count * 10) as $index | .findings[$index % (.findings | length)] | .key.subject = "s\($index)"]' \
    tests/fixtures/format-1/export.json >"$work_directory/format-1.json"
  jq -nc --argjson count "$1" 'range($count * 100) | {__REALTIME_TIMESTAMP: "\(now - 3600 | floor)\(100000 + . % 900000)", _BOOT_ID: "a",
    _HOSTNAME: "pc", SYSLOG_IDENTIFIER: "unit\(. % 40)", PRIORITY: "\(3 + . % 4)", MESSAGE: "request \(.) failed"}' | gzip >"$work_directory/journal.gz"
}

run_commands() {
  local count command name rows=() server_url=http://$server_address
  local -A table
  install_packages sqlite3
  for count in 200 2000; do
    add_cell 'Size, and then milliseconds' $count
    write_command_inputs $count
    write_proofs_config $count 1h
    for command in 'import gatus @/gatus.yml' 'import blackbox @/blackbox.yml' 'import uptime-kuma @/kuma.db' 'rules test @/test.yml' 'repair --dry-run'; do
      add_cell "${command% @*}" "$(measure_median "$program ${command/@/$work_directory}" 3)"
    done
    add_cell 'state import of format 1, ten findings each' "$(measure_median "$program state import $work_directory/format-1.json" 3)"

    write_proofs_config 0 1h
    seq $count | sed 's/.*/- {id: job&, heartbeat: {token: token-of-the-job-&, every: 1h}}/' >>"$STACKPROOF_CONFIG"
    echo 'reliability: {hosts: {pc: {token: token-of-the-host}}}' >>"$STACKPROOF_CONFIG"
    start_server
    add_cell 'One heartbeat of each job' "$(measure_median "curl -sf $server_url/ping/token-of-the-job-[1-$count]" 3)"
    add_cell 'An upload, a hundred records each' \
      "$(measure_median "curl -sf -H 'Authorization: Bearer token-of-the-host' --data-binary @$work_directory/journal.gz $server_url/api/v1/hosts/pc/events" 3)"
    add_cell 'agent --once' "$(STACKPROOF_TOKEN=token-of-the-host measure_median "$program agent --once --name pc --server $server_url" 3)"
    stop_processes "$server_pid"
  done
  for name in "${rows[@]}"; do print_row "$name" "${table[$name]}"; done
}
