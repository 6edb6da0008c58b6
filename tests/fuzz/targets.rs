//! The fuzz targets. A target only parses and evaluates: it runs no program, and opens no path or
//! address from its input. A failure is a panic, a hang, a stack overflow or memory exhaustion.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, LazyLock},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use stackproof::{
    checks::{
        self,
        reliability::{LogSnapshot, ScoringInput, events, verdicts},
    },
    client::{
        docker::{FetchResult, NetworkInfo},
        redact,
        services::Version,
    },
    config::{self, Comparison, Config, LoadedConfig, Plugin},
    config_types::{Error, SecretRedactor, yaml},
    discovery,
    eventlog::{
        EventAggregator, LogSummary,
        llm::Classifier,
        parse,
        score::{PreviousCounts, ScoringContext},
    },
    fleet::HostRecord,
    model::MetricDescriptor,
    promql::{self, EvalOptions, Labels, Query, Retention, SeriesStore, series_syntax},
    rules::{
        Evaluator, RuleSet, RuleSettings,
        file::{GroupSpec, RuleFile, RuleSpec, TestFile},
    },
    system::{
        apt,
        arrays::{mdstat, snapraid, unraid, zfs},
        mounts,
        smart::SmartReport,
        ups,
    },
};

use super::{converters, seeds};

/// A summary of the parsed input, or the error that rejected it.
pub type TargetResult = Result<String, Box<dyn std::error::Error + Send + Sync>>;

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]) -> TargetResult,
    pub load_seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: &[Target] = &[
    Target { name: "evtx", run: fuzz_evtx, load_seeds: seeds::load_evtx_seeds },
    Target { name: "log", run: fuzz_log, load_seeds: seeds::load_log_seeds },
    Target { name: "host", run: fuzz_host_requests, load_seeds: seeds::load_host_request_seeds },
    Target { name: "query", run: fuzz_query, load_seeds: seeds::load_query_seeds },
    Target {
        name: "notation",
        run: fuzz_series_syntax,
        load_seeds: seeds::load_series_syntax_seeds,
    },
    Target { name: "rules", run: fuzz_rule_file, load_seeds: seeds::load_rule_file_seeds },
    Target { name: "template", run: fuzz_template, load_seeds: seeds::load_template_seeds },
    Target { name: "config", run: fuzz_config, load_seeds: seeds::load_config_seeds },
    Target { name: "plugin", run: fuzz_plugin, load_seeds: seeds::load_plugin_seeds },
    Target { name: "json", run: fuzz_json, load_seeds: seeds::load_json_seeds },
    Target { name: "output", run: fuzz_output, load_seeds: seeds::load_output_seeds },
    Target {
        name: "host_output",
        run: fuzz_host_output,
        load_seeds: seeds::load_host_output_seeds,
    },
    Target { name: "labels", run: fuzz_labels, load_seeds: seeds::load_label_seeds },
    Target { name: "gatus", run: converters::fuzz_gatus, load_seeds: seeds::load_gatus_seeds },
    Target {
        name: "blackbox",
        run: converters::fuzz_blackbox,
        load_seeds: seeds::load_blackbox_seeds,
    },
    Target {
        name: "uptime_kuma",
        run: converters::fuzz_uptime_kuma,
        load_seeds: seeds::load_uptime_kuma_seeds,
    },
    Target {
        name: "rule_test",
        run: converters::fuzz_rule_test,
        load_seeds: seeds::load_rule_test_seeds,
    },
    Target {
        name: "migration",
        run: converters::fuzz_migration,
        load_seeds: seeds::load_migration_seeds,
    },
];

/// 2027-01-02T10:00:00Z, the time of the seeds.
const NOW: Timestamp = Timestamp::constant(1_798_884_000, 0);
/// The file name in error messages.
const FILE_NAME: &str = "input.yml";
const MINUTE: SignedDuration = SignedDuration::from_mins(1);

static LOADED_CONFIG: LazyLock<Arc<LoadedConfig>> = LazyLock::new(|| {
    let text = "api_token: hunter2-token
reliability: {verdicts: [{source: Acme, event_id: 7, impact: degraded, symptom: A fan stopped}]}";
    LoadedConfig::parse(Path::new(FILE_NAME), text, &[]).expect("the config should be valid").into()
});

fn decode_text(input: &[u8]) -> String {
    String::from_utf8_lossy(input).into_owned()
}

/// `input` is the chunks of an `.evtx` file. The header is constant, because the parser skips it.
pub fn fuzz_evtx(input: &[u8]) -> TargetResult {
    let mut header = b"ElfFile\0".to_vec();
    header.resize(4096, 0);
    fuzz_log(&[&header, input].concat())
}

/// `input` is a log in any format. It is scored as of its newest record.
pub fn fuzz_log(input: &[u8]) -> TargetResult {
    if input.starts_with(b"LPKSHHRH") {
        return Err("a binary journal file would run journalctl".into());
    }
    let read_summaries = |now| {
        let mut aggregator =
            EventAggregator::new(LogSummary::default(), LOADED_CONFIG.clone(), now)
                .with_host_splitting();
        parse::read_log(input, None, &mut aggregator)
            .map(|()| LogSummary::merge_by_host(aggregator.take_summaries(), None))
    };
    let scored_at =
        read_summaries(NOW)?.iter().filter_map(|log| log.newest_record_at).max().unwrap_or(NOW);
    let score_log = |mut log: LogSummary| {
        log.prepare_for_scoring(scored_at);
        evaluate_snapshot(LogSnapshot {
            previous_counts: PreviousCounts::from_summary(&log, scored_at),
            log,
            scored_at,
            unverified_result: None,
        })
    };
    Ok(read_summaries(scored_at)?.into_iter().map(score_log).collect())
}

fn evaluate_snapshot(snapshot: LogSnapshot) -> String {
    let LogSummary { record_count, corrupt_count, .. } = snapshot.log;
    let scoring_input = ScoringInput {
        host: "den-pc".into(),
        snapshot: snapshot.into(),
        scoring_context: ScoringContext::new(
            &LOADED_CONFIG,
            &Classifier::default(),
            Arc::default(),
        ),
        command_prefix: "stackproof".into(),
    };
    let states = [
        events::evaluate_log(&scoring_input).state,
        verdicts::evaluate_classification(&scoring_input).state,
    ];
    format!("{record_count} records, {corrupt_count} corrupt: {states:?}")
}

/// `input` is one host's request bodies, separated by form feeds. The host record is serialized and
/// deserialized after each.
pub fn fuzz_host_requests(input: &[u8]) -> TargetResult {
    let mut host = HostRecord::default();
    let mut now = NOW;
    for body in input.split(|&byte| byte == b'\x0c').take(4) {
        now += MINUTE * 15;
        let ingested = match serde_json::from_slice::<Value>(body) {
            Ok(report) if report.get("agent_id").is_some() => {
                host.clone().ingest_report("den-pc", &report, &LOADED_CONFIG, now)?
            }
            _ if body.starts_with(b"LPKSHHRH") => continue,
            // The first line of an upload may be its timestamp.
            _ => {
                let line = body.split(|&byte| byte == b'\n').next().unwrap_or_default();
                let timestamp = decode_text(line).parse().ok();
                let body = if timestamp.is_some() { &body[line.len()..] } else { body };
                host.clone().ingest_upload(body, timestamp, &LOADED_CONFIG, now)?
            }
        };
        let stored = serde_json::to_vec(&ingested.host.unwrap_or(host))?;
        host = serde_json::from_slice(&stored).expect("a serialized record should deserialize");
    }
    Ok(evaluate_snapshot(LogSnapshot::from(&host)))
}

pub fn fuzz_query(input: &[u8]) -> TargetResult {
    thread_local!(static STORE: SeriesStore = build_series_store());
    let query = Query::parse(&decode_text(input))?;
    Retention::default().extend_for_query(&query, Duration::ZERO);
    let options = EvalOptions {
        timestamp: NOW,
        step: MINUTE.unsigned_abs(),
        timeout: Duration::from_millis(100),
        max_sample_count: 5_000_000,
    };
    Ok(format!("{:?}", STORE.with(|store| store.evaluate_query(&query, options))?))
}

/// Returns series that end at `NOW`, with a counter reset, gaps, extreme values and a histogram.
fn build_series_store() -> SeriesStore {
    const SERIES: [(&str, &str); 9] = [
        ("up{job='a',instance='a:1'}", "1x9"),
        ("up{job='b',instance='é'}", "1 0 _ _ 1 stale _ 0 0 1"),
        ("http_requests{job='a',instance='a:1'}", "0+10x4 0+5x4"),
        ("http_requests{job='a',instance='b:2'}", "1e308 -1e308 Inf -Inf NaN 0 -0 5e-324 9e18 NaN"),
        ("metric", "_x8 -1 1e19"),
        ("bucket{le='0.1'}", "0+1x9"),
        ("bucket{le='1'}", "0+3x9"),
        ("bucket{le='NaN'}", "NaNx9"),
        ("bucket{le='+Inf'}", "0+2x9"),
    ];
    let mut store = SeriesStore::default();
    store.set_retention(Retention::unlimited());
    for step in 0..10 {
        for (name, values) in SERIES {
            let series = series_syntax::parse_series(name).expect("the series should be valid");
            let values = series_syntax::parse_sequence(values).expect("the values should be valid");
            store.insert(NOW - MINUTE * (9 - step), &series, values[step as usize]);
        }
    }
    store
}

/// `input` is a duration, a series name or a sequence of values.
pub fn fuzz_series_syntax(input: &[u8]) -> TargetResult {
    let text = decode_text(input);
    let duration = promql::parse_duration(&text).map(|duration| format!("{duration:?}"));
    let name = series_syntax::parse_series(&text).map(|labels| labels.to_string());
    Ok(duration
        .or(name)
        .or(series_syntax::parse_sequence(&text).map(|values| format!("{} values", values.len())))?)
}

/// `input` is a rule file, which is also evaluated, or a rule test file.
pub fn fuzz_rule_file(input: &[u8]) -> TargetResult {
    let text = decode_text(input);
    let tests = yaml::parse::<TestFile>(Path::new(FILE_NAME), &text);
    match RuleFile::parse(Path::new(FILE_NAME), &text) {
        Ok(rules) => evaluate_rules(rules),
        Err(error) => Ok(format!("{:?}", tests.map_err(|_| error)?)),
    }
}

pub fn fuzz_template(input: &[u8]) -> TargetResult {
    let rule = RuleSpec {
        alert: Some("Down".into()),
        expr: "up".into(),
        annotations: [("summary".into(), decode_text(input))].into(),
        ..RuleSpec::default()
    };
    let mut rules = RuleFile::default();
    rules.groups.push(GroupSpec { name: "g".into(), rules: vec![rule], ..GroupSpec::default() });
    evaluate_rules(rules)
}

/// Evaluates `rules` twice, and returns the concatenated annotations of their alerts.
fn evaluate_rules(rules: RuleFile) -> TargetResult {
    let settings = RuleSettings {
        interval: MINUTE.unsigned_abs(),
        external_labels: Labels::from_iter([("site", "home")]),
        external_url: "http://host/path".into(),
    };
    let rules = RuleSet::compile(vec![rules]).into();
    let mut evaluator = Evaluator::new(rules, settings, Vec::new(), NOW);
    for now in [NOW, NOW + MINUTE] {
        evaluator.scrape(now, &Labels::from_iter([("instance", "é.example:80")]), |sink| {
            sink.write_family(
                &MetricDescriptor::gauge("stackproof_finding_level", ""),
                &mut |emit| {
                    emit(&[("check", "storage.hardlink")], 2.0);
                    emit(&[("check", "vpn.egress")], f64::NAN);
                },
            );
        });
        evaluator.evaluate(now, true);
    }
    evaluator.list_api_rules(None);
    match evaluator.collect_errors().pop() {
        Some(error) => Err(error.into()),
        None => Ok(evaluator
            .alerts()
            .flat_map(|alert| alert.annotations.iter().map(|(_, value)| value.to_owned()))
            .collect()),
    }
}

/// `input` is a configuration. Its rule files and plugins are not read, and secret files are rejected.
pub fn fuzz_config(input: &[u8]) -> TargetResult {
    let text = decode_text(input);
    let config =
        SecretRedactor::run_restricted(|| yaml::parse::<Config>(Path::new(FILE_NAME), &text))
            .0?
            .unwrap_or_default();
    config::validate(&config, &checks::list_selector_names(&checks::ALL_CHECKS))
        .map_err(|(path, message)| Error::at_path(Path::new(FILE_NAME), &text, &path, message))?;
    let open_windows = config.alerting.maintenance.iter().filter(|window| window.contains(NOW));
    Ok(format!("{} proofs, {} windows open", config.proofs.len(), open_windows.count()))
}

pub fn fuzz_plugin(input: &[u8]) -> TargetResult {
    Ok(Plugin::parse(Path::new(FILE_NAME), &decode_text(input))?.name.to_string())
}

/// `input` is `smartctl` output, or a proof's JSON value in `found` with its comparison in `expect`.
pub fn fuzz_json(input: &[u8]) -> TargetResult {
    let document: Value = serde_json::from_slice(input)?;
    let expected =
        SecretRedactor::run_restricted(|| serde_json::from_value(document["expect"].clone())).0;
    let mismatch = expected.map(|comparison: Comparison| {
        checks::compare_json("/", document.get("found"), &comparison)
    });
    Ok(json!([SmartReport::from_smartctl_json(&document), mismatch.ok()]).to_string())
}

/// `input` is the output of a monitoring plugin, the kernel, a container's shell or a service.
pub fn fuzz_output(input: &[u8]) -> TargetResult {
    let text = decode_text(input);
    let (_, metrics) = checks::parse_perfdata(&text);
    assert!(metrics.iter().all(|metric| metric.value.is_finite()));
    let table = mounts::parse_mount_table(input);
    mounts::list_data_filesystems(&table);
    mounts::find_mount_by_prefix(&table, Path::new("/mnt/big disk"));
    NetworkInfo::parse(&text);
    FetchResult::parse(&text);
    Version::parse(&text).map(|version| version.is_before(&[4, 0]));

    let (secret, rest) = text.split_once('\n').unwrap_or(("", &text));
    let mut redacted = redact::sanitize_message(&redact::redact_secrets(rest, [secret]));
    SecretRedactor::from_values([secret]).redact(&mut redacted);
    Ok(redacted)
}

/// `input` is the status of an array, or the output of NUT or APT.
pub fn fuzz_host_output(input: &[u8]) -> TargetResult {
    let text = decode_text(input);
    let reports = serde_json::to_string(&(
        mdstat::parse_arrays(&text, false),
        mdstat::parse_arrays(&text, true),
        zfs::parse_status(&text),
        unraid::parse_array(&text),
        snapraid::parse_status(FILE_NAME, &text),
        ups::parse_monitored(&text),
        ups::parse_variables(&text),
        apt::parse_security_updates(&text),
    ));
    Ok(reports.expect("the reports should serialize"))
}

/// `input` is a container's labels, as lines of `NAME=VALUE`.
pub fn fuzz_labels(input: &[u8]) -> TargetResult {
    let text = decode_text(input);
    let labels = BTreeMap::from_iter(text.lines().filter_map(|line| line.split_once('=')));
    let proof_count =
        labels.iter().flat_map(|(id, value)| config::parse_label_proof(id, value)).count();
    Ok(format!("{proof_count} proofs, {:?}", discovery::list_proxy_routes(&labels)))
}
