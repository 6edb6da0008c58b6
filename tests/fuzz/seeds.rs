//! Seed inputs from the project's examples and, if present, the public test data. Other paths are
//! relative to the project root.

use std::{fs, path::Path};

use serde_json::{Value, json};
use stackproof::rules::file::{RuleFile, RuleSpec};

use super::get_test_data_path;

type Seeds = Vec<Vec<u8>>;

const XML_EVENT: &str = "<Event xmlns='x'><System><Provider Name='Microsoft-Windows-Kernel-Power'/>\
    <EventID>41</EventID><Level>1</Level><TimeCreated SystemTime='2027-01-02T09:00:00Z'/>\
    <EventRecordID>7</EventRecordID><Computer>den-pc</Computer></System>\
    <EventData><Data>0 &amp; &#x31;</Data><Data/><Data><![CDATA[a]]></Data></EventData>\
    <RenderingInfo><Message>token=abcd</Message></RenderingInfo></Event>";
const POWERSHELL_EVENTS: &str = r#"[{"ProviderName": "Acme", "Id": 7, "Level": 2, "RecordId": 3,
    "MachineName": "den-pc", "TimeCreated": "/Date(1798880400000)/", "Message": "A fan",
    "Properties": [{"Value": "a"}, {"Value": 1}]}]"#;
const JOURNAL_LINES: &str = r#"{"__REALTIME_TIMESTAMP":"1798880400000000","_BOOT_ID":"a","SYSLOG_IDENTIFIER":"systemd","PRIORITY":"6","MESSAGE":[104,105]}
{"__REALTIME_TIMESTAMP":"1798880500000000","__CURSOR":"c","_BOOT_ID":"b","_HOSTNAME":"den-pc","SYSLOG_IDENTIFIER":"kernel","PRIORITY":3,"MESSAGE":["app[12]: segfault at 0 ip 1 in libc.so"],"X":{"y":[null]}}
"#;

fn to_seeds(texts: impl IntoIterator<Item = impl Into<String>>) -> Seeds {
    texts.into_iter().map(|text| text.into().into_bytes()).collect()
}

/// Returns the contents of the files in `directory` whose names end with `suffix`, sorted by name.
fn read_files(directory: &str, suffix: &str) -> Seeds {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.retain(|path| path.to_string_lossy().ends_with(suffix));
    paths.sort();
    paths.iter().flat_map(fs::read).collect()
}

fn read_text_files(directory: &str, suffix: &str) -> Vec<String> {
    read_files(directory, suffix).into_iter().flat_map(String::from_utf8).collect()
}

/// Returns the code blocks in `docs/` that are marked as `language`.
fn read_doc_examples(language: &str) -> Vec<String> {
    let pages = read_text_files("docs", ".md").concat();
    let fence = format!("```{language}\n");
    pages.split(&fence).skip(1).filter_map(|rest| Some(rest.split_once("```")?.0.into())).collect()
}

/// Returns chunks of the public `.evtx` files, each truncated after its first few records.
pub fn load_evtx_seeds() -> Seeds {
    let truncate_chunk = |chunk: &[u8]| {
        let mut end = 512;
        while end < 6000 {
            let size = u32::from_le_bytes(*chunk.get(end + 4..)?.first_chunk()?);
            end += Some(size as usize).filter(|&size| size > 0)?;
        }
        let mut chunk = chunk.get(..end)?.to_vec();
        chunk[48..52].copy_from_slice(&(end as u32).to_le_bytes());
        // These tables point to names and templates after the truncation point.
        chunk[128..512].fill(0);
        Some(chunk)
    };
    let logs = read_files(&get_test_data_path("eventlogs/evtx"), ".evtx");
    let chunks = logs.iter().flat_map(|log| log[4096..].chunks(64 << 10).take(4));
    [b"ElfChnk\0".to_vec()].into_iter().chain(chunks.filter_map(truncate_chunk)).collect()
}

pub fn load_log_seeds() -> Seeds {
    let mut seeds = to_seeds([XML_EVENT, POWERSHELL_EVENTS, JOURNAL_LINES]);
    seeds.push(format!("\u{feff}{XML_EVENT}").encode_utf16().flat_map(u16::to_le_bytes).collect());
    seeds.extend(to_seeds(read_doc_examples("json")));
    seeds.extend(read_files(&get_test_data_path("eventlogs/exports"), ".xml"));
    for journal in read_text_files(&get_test_data_path("eventlogs/journal"), ".jsonl") {
        seeds.extend(to_seeds(journal.lines().step_by(100)));
    }
    seeds
}

pub fn load_host_request_seeds() -> Seeds {
    let report = read_doc_examples("json").concat();
    let later_report = report.replace("T10:00", "T10:15");
    to_seeds([
        format!("{report}\x0c{later_report}"),
        format!("{XML_EVENT}\x0c{POWERSHELL_EVENTS}\x0c{report}"),
        format!("2027-01-02T10:10:00Z\n{JOURNAL_LINES}\x0c2027-01-03T10:10:00Z\n{JOURNAL_LINES}"),
    ])
}

fn read_bundled_rules() -> impl Iterator<Item = RuleSpec> {
    let file =
        RuleFile::read(Path::new("rules/stackproof.yml")).expect("the bundled rules should parse");
    file.groups.into_iter().flat_map(|group| group.rules)
}

pub fn load_query_seeds() -> Seeds {
    let mut seeds = to_seeds([
        r#"sum by (job) (rate(http_requests{job=~"a|\\w+"}[5m] offset 1m)) / on (job) group_right up"#,
        "histogram_quantile(0.9, bucket) > bool -1 or topk(1, metric @ 1798884000)",
        "quantile_over_time(0.5, predict_linear(http_requests[9m], 60)[5m:1m])",
        r#"count_values("v", label_replace(label_join(up, "a", "-", "job"), "b", "$1", "a", "(.*)"))"#,
    ]);
    seeds.extend(to_seeds(read_bundled_rules().map(|rule| rule.expr)));
    let tests = read_text_files(&get_test_data_path("promql/promqltest"), ".test").concat();
    let cases = tests.lines().filter_map(|line| line.strip_prefix("eval instant at "));
    seeds.extend(to_seeds(cases.filter_map(|rest| Some(rest.split_once(' ')?.1))));
    seeds
}

pub fn load_series_syntax_seeds() -> Seeds {
    to_seeds(["1y2w3d4h5m6s7ms", r#"up{job="a\n", "é"='b'}"#, "1 _ stale 5x2 _x3 -1e-3+2x3 NaN"])
}

pub fn load_rule_file_seeds() -> Seeds {
    let mut seeds =
        to_seeds(read_doc_examples("yaml").into_iter().filter(|text| text.contains("groups:")));
    seeds.extend(to_seeds(["x-a: &a {for: 1m, labels: {n: 1}}
groups:
  - {name: g, interval: 1m, query_offset: 1s, limit: 5, rules: [
     {record: r, expr: 'sum(stackproof_finding_level)', labels: {a: b}},
     {<<: *a, alert: A, expr: 'up or ALERTS', keep_firing_for: 2m, annotations: {s: '{{ $value }}'}}]}"]));
    seeds.extend(read_files(&get_test_data_path("promql/promtool"), ".yml"));
    seeds
}

pub fn load_template_seeds() -> Seeds {
    let mut seeds = to_seeds([
        r#"{{ range $i, $s := query "up[1m:] or up" }}{{ $i }}{{ else }}none{{ end }}"#,
        r#"{{ with query "up" | sortByLabel "a" | first }}{{ label "instance" . | stripPort | stripDomain | title }}{{ value . }}{{ strvalue . }}{{ end }}"#,
        r#"{{ define "t" }}{{ .arg0 | toUpper | urlQueryEscape }}{{ end }}{{ template "t" (args "é" 1) }}"#,
        r#"{{ humanize 1e9 }}{{ humanize1024 $value }}{{ humanizeDuration -90.5 }}{{ humanizePercentage "1" }}{{ humanizeTimestamp now }}"#,
        r#"{{ (toTime 1e9).UTC.Format "Mon Jan _2 15:04:05.000 -0700 2006" }}{{ (toTime 1).Unix }}{{ parseDuration "-1h" | toDuration }}"#,
        r#"{{ if match "^[[:alpha:]]{1,2}\\d" $labels.instance }}{{ else }}{{ reReplaceAll "(.)\\Q.\\E" "$1" "a.b" }}{{ end }}"#,
        r#"{{ $x := printf "%5.2f %q %x %v" $value "a" 255 $labels }}{{ slice $x 1 3 | len }}{{ index $externalLabels "site" | js | html }}"#,
        r#"{{ range 3 }}{{ if and (gt . 1) (not false) }}{{ break }}{{ end }}{{ graphLink "up" }}{{ pathPrefix }}{{ end }}"#,
    ]);
    let bundled = read_bundled_rules().flat_map(|rule| rule.annotations.into_values());
    seeds.extend(to_seeds(bundled.filter(|text| text.contains("{{"))));
    seeds
}

/// Variable references become plain text, because the target cannot resolve them.
pub fn load_config_seeds() -> Seeds {
    let configs = read_text_files("examples", ".yml").into_iter().chain(read_doc_examples("yaml"));
    to_seeds(configs.map(|text| text.replace("${", "_{")))
}

pub fn load_plugin_seeds() -> Seeds {
    read_files("examples/plugins", ".yml")
}

pub fn load_json_seeds() -> Seeds {
    let mut seeds = to_seeds([
        r#"{"model_name": "a", "smart_status": {"passed": true}, "ata_smart_attributes": {"table": [{"id": 5, "name": "Realloc", "raw": {"value": 1}}]}}"#,
        r#"{"found": "12", "expect": {"above": 1, "not": 3, "matches": "^1", "contains": "2", "one_of": ["12", 1.0], "type": "string", "length": {"at_most": 2}}}"#,
    ]);
    let reports = read_files(&get_test_data_path("eventlogs/smartctl/smartctl_exporter"), ".json");
    seeds.extend(reports.into_iter().step_by(10));
    seeds
}

pub fn load_output_seeds() -> Seeds {
    to_seeds([
        "OK - a=1 | /=2MB;3;4;0;5 'it''s time'=1,5ms none=U\nlong\nmore | load=5e1%;;",
        "1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n4 1 8:17 / /mnt/big\\040disk rw - nfs nas:/a ro",
        "namespace 7\ndevice 65534 0x91 - /sys/class/net/wg0/\ninet wg0 10.8.0.2\n\
         inet6 wg0 20010db8000000000000000000000002\nroute4 192.0.2.1 dev wg0\nok",
        "busybox\nwget: bad address\nstatus 1",
        "v5.2.0beta1",
        "hunter2\n\x1b[31mhunter2 Bearer abc.def.ghi apikey=1&keys=2 --db-password x \
         https://me:pw@host/a?b mysql -pX sk-0123456789abcdef",
    ])
}

pub fn load_host_output_seeds() -> Seeds {
    to_seeds([
        "md0 : active raid1 sdb1[1](F) sda1[0]\n      976 blocks super 1.2 [2/1] [U_]\n      [=>..]  recovery = 12.6% (1/9) finish=1.5min speed=1K/sec\n",
        "  pool: tank\n state: DEGRADED\n  scan: scrub repaired 0B in 00:01:02 with 0 errors on Sun Jan  3 00:25:03 2027\nconfig:\n\n\
         \tNAME STATE READ WRITE CKSUM\n\ttank DEGRADED 0 0 0\n\t  mirror-0 DEGRADED 0 0 0\n\t    sda FAULTED 1.2K 0 3 too many errors\n\n\
         errors: 2 data errors, use '-v' for a list\n",
        "  pool: a\n state: ONLINE\n  scan: resilver in progress since Sun Jan  3 00:25:03 2027\n\t1G resilvered, 12.50% done, 00:01:00 to go\n",
        "mdState=STARTED\nmdResyncPos=5\nmdResyncSize=9\nsbSynced2=1798884000\nrdevStatus.1=DISK_DSBL\nrdevName.1=sdb\nrdevNumErrors.1=4\n",
        "summary:has_unsynced:1\nsummary:has_bad:2:3:4\ninfo_time:1798884000:5:scrubbed\nsummary:exit:ok\n",
        "MONITOR \"ups@[::1]:3493\" 1 user password primary\nBEGIN LIST VAR ups\nVAR ups ups.status \"OB LB\"\nVAR ups battery.charge \"12.5\"\nERR DATA-STALE\n",
        "Inst libc6 [2.36-9] (2.36-9+deb12u4 Debian-Security:12/stable-security [amd64])\n",
    ])
}

pub fn load_label_seeds() -> Seeds {
    to_seeds([
        "traefik.http.routers.a.rule=(Host(`a.example`, `b.example`) || Host(`c.example`)) && PathPrefix(`/x`)\n\
         traefik.http.routers.a.entrypoints=websecure,web\ntraefik.http.routers.a.tls.certresolver=le",
        "caddy_0=http://a.example:81/x, b.example\ncaddy_0.reverse_proxy={{upstreams 80}}\ncaddy_0.tls=internal",
        "home={http: {url: /health, expect: {status: 200-399}}, interval: 1m}",
    ])
}

pub fn load_gatus_seeds() -> Seeds {
    to_seeds([r#"maintenance: {start: "23:00", duration: 1h, timezone: UTC, every: [Monday]}
connectivity: {checker: {target: "192.0.2.1:53", interval: 1m}}
alerting:
  ntfy: {topic: a, url: "https://ntfy.example", default-alert: {failure-threshold: 2}}
  email: {from: a@example.org, to: b@example.org, host: mail.example, port: 587, password: $PASSWORD}
endpoints:
  - name: a
    group: g
    url: "https://${DOMAIN}/a"
    method: POST
    body: "{a}"
    graphql: true
    headers: {A: b}
    client: {timeout: 1m30s, insecure: true, dns-resolver: "tcp://192.0.2.1:53"}
    alerts: [{type: ntfy, send-on-resolved: true}]
    conditions: ["[STATUS] == any(200, 204)", "[STATUS] < 500", "[BODY].a[0].b == pat(*[a-c]x?*)", "len([BODY].a) >= 2",
      "has([BODY].e) == false", "[RESPONSE_TIME] < 300", "[CERTIFICATE_EXPIRATION] > 48h", "[BODY] != pat(*a*)"]
  - {name: b, url: 192.0.2.1, dns: {query-name: a.example, query-type: A}, conditions: ["[DNS_RCODE] == NOERROR", "[BODY] == 192.0.2.2"]}
  - {name: c, url: "starttls://a.example:587", conditions: ["[CONNECTED] == true"], maintenance-windows: [{start: "01:00", duration: 5m}]}
external-endpoints: [{name: d, token: abcdefghijklmnop, heartbeat: {interval: 1h}}]"#])
}

pub fn load_blackbox_seeds() -> Seeds {
    let modules = r#"modules:
  h: {prober: http, timeout: 5s, http: {valid_status_codes: [200], method: POST, basic_auth: {username: a, password: b},
      fail_if_body_matches_regexp: ['\Qa.\E{'], fail_if_header_not_matches: [{header: A, regexp: b}], tls_config: {insecure_skip_verify: true}}}
  t: {prober: tcp, tcp: {tls: true, query_response: [{send: a}, {expect: "^b"}]}}
  d: {prober: dns, dns: {query_name: a.example, query_type: A, validate_answer_rrs: {fail_if_not_matches_regexp: [".*"]}}}"#;
    let format_seed = |(module, target)| {
        format!("{modules}\x0cscrape_configs:
  - job_name: a
    metrics_path: /probe
    scrape_interval: 1m
    params: {{module: [{module}]}}
    static_configs: [{{targets: ['{target}'], labels: {{group: g}}}}]
    relabel_configs:
      - {{source_labels: [__address__, group], separator: ';', regex: '(.*);.*', replacement: '${{1}}', target_label: __param_target}}
      - {{action: keep, source_labels: [group], regex: g}}
      - {{target_label: __address__, replacement: 'exporter:9115'}}")
    };
    to_seeds(
        [("h", "https://a.example/"), ("t", "a.example:22"), ("d", "192.0.2.1")].map(format_seed),
    )
}

pub fn load_uptime_kuma_seeds() -> Seeds {
    to_seeds([r#"{"monitor": [
  {"id": 1, "name": "g", "type": "group", "active": 1},
  {"id": 2, "name": "a", "type": "json-query", "parent": 1, "url": "https://a.example/", "interval": 60, "timeout": 4.5, "maxretries": 2,
   "accepted_statuscodes_json": ["200-299"], "headers": {"A": "b"}, "json_path": "a[0].b", "expected_value": "1", "json_path_operator": ">", "proxy_id": 1},
  {"id": 3, "name": "b", "type": "dns", "hostname": "a.example", "port": 53, "dns_resolve_server": "192.0.2.1", "dns_resolve_type": "A",
   "conditions": [{"variable": "record", "operator": "contains", "value": "1"}]},
  {"id": 4, "name": "c", "type": "push", "push_token": "abcdefghijklmnop", "interval": 3600}],
"notification": [{"id": 1, "name": "n", "config": {"type": "ntfy", "ntfyserverurl": "https://ntfy.example", "ntfytopic": "a"}}],
"monitor_notification": [{"monitor_id": 2, "notification_id": 1}],
"tag": [{"id": 1, "name": "t"}], "monitor_tag": [{"monitor_id": 2, "tag_id": 1, "value": "v"}],
"proxy": [{"id": 1, "protocol": "http", "host": "proxy.example", "port": 3128, "active": 1}],
"maintenance": [{"id": 1, "title": "m", "active": 1, "strategy": "recurring-weekday", "weekdays": [1, 0], "start_time": "01:00", "end_time": "02:30", "timezone": "UTC"}],
"monitor_maintenance": [{"monitor_id": 2, "maintenance_id": 1}]}"#])
}

pub fn load_rule_test_seeds() -> Seeds {
    to_seeds(["groups: [{name: g, query_offset: 1s, rules: [{record: r, expr: 'rate(up[2m])'},
  {alert: A, expr: up > 1, for: 1m, keep_firing_for: 1m, annotations: {s: '{{ $value }}'}}]}]\x0cevaluation_interval: 1m
fuzzy_compare: true
tests:
  - interval: 30s
    start_timestamp: 1798884000
    external_labels: {a: b}
    input_series: [{series: 'up{job=\"a\"}', values: '0+1x9 _ stale'}]
    alert_rule_test: [{eval_time: 3m, alertname: A, exp_alerts: [{exp_labels: {job: a}, exp_annotations: {s: '5'}}]}]
    promql_expr_test: [{expr: up, eval_time: 1m, exp_samples: [{labels: 'up{job=\"a\"}', value: 2}]}]"])
}

/// Returns one export for each finding and each other record of the fixture.
pub fn load_migration_seeds() -> Seeds {
    let export = fs::read("tests/fixtures/format-1/export.json").expect("the fixture should exist");
    let export: Value = serde_json::from_slice(&export).expect("the fixture should be JSON");
    let build_seed = |findings: Value, records: Value| {
        json!({"format": 1, "findings": findings, "suppressions": export["suppressions"], "records": records}).to_string()
    };
    let findings = export["findings"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|finding| build_seed(json!([finding]), json!({})));
    let records = export["records"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, record)| build_seed(json!([]), json!({key: record})));
    to_seeds(findings.chain(records))
}
