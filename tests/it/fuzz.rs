//! Runs the fuzz targets on their seeds, on deterministic mutations of those, and on regression inputs.

#[path = "../fuzz/converters.rs"]
mod converters;
#[path = "../fuzz/seeds.rs"]
mod seeds;
#[path = "../fuzz/targets.rs"]
mod targets;

use proptest::{
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed, TestRunner},
};
use serde_json::{Value, json};

use self::targets::*;
// `seeds` imports this from its parent module.
use crate::support::get_test_data_path;

/// Returns the output of `target` for `input`, or its error message.
fn run_target(target: fn(&[u8]) -> TargetResult, input: impl AsRef<[u8]>) -> String {
    target(input.as_ref()).unwrap_or_else(|error| error.to_string())
}

#[test]
fn every_target_accepts_a_seed_and_survives_mutations() {
    for Target { name, run, load_seeds } in TARGETS {
        let seeds = load_seeds();
        assert!(seeds.iter().any(|seed| run(seed).is_ok()), "{name} rejects all its seeds");

        // Each mutation overwrites one byte, and deletes or repeats one range.
        let parameters =
            (select(seeds), any::<[Index; 2]>(), 1..9_usize, select(&[0, 2, 300][..]), any::<u8>());
        let mutations = parameters.prop_map(|(mut seed, indices, length, repeat_count, byte)| {
            let [start, byte_index] = indices.map(|index| index.index(seed.len()));
            seed[byte_index] = byte;
            let range = start..seed.len().min(start + length);
            seed.splice(range.clone(), seed[range].repeat(repeat_count));
            seed
        });
        let rng_seed = RngSeed::Fixed(0x57ac);
        let config =
            Config { cases: 100, rng_seed, failure_persistence: None, ..Config::default() };
        let result = TestRunner::new(config).run(&mutations, |input| {
            drop(run(&input));
            Ok(())
        });
        assert_eq!(result, Ok(()), "{name}");
    }
}

#[test]
fn promql_string_with_escaped_non_ascii_letter_is_rejected() {
    assert_eq!(run_target(fuzz_query, r"up{a=~'\é'}"), "a string has a bad escape sequence");
    assert!(fuzz_series_syntax(r"{a=~'\é'}".as_bytes()).is_err());
    assert_eq!(run_target(fuzz_query, r"up{a=~'\\\\é', b=~`\\é`}"), "Vector([])");
}

/// Case folding makes each class slow to compile.
#[test]
fn case_insensitive_regex_with_too_many_classes_is_rejected() {
    let large_regex = format!("(?i){}", r"\p{Any}".repeat(4000));
    let small_regex = format!("(?i){}", "[a-z]".repeat(60));
    let proof = json!({"id": "a", "http": {"url": "/", "expect": {"body_matches": large_regex}}});
    for error in [
        run_target(fuzz_query, format!("up{{a=~`{large_regex}`}}")),
        run_target(
            fuzz_query,
            format!("label_replace(up{{a=~`{small_regex}`}}, 'a', '', '', `{small_regex}`)"),
        ),
        run_target(fuzz_template, format!("{{{{ match `{large_regex}` `a` }}}}")),
        run_target(fuzz_plugin, json!({"name": "a", "proofs": [proof]}).to_string()),
    ] {
        assert!(error.contains("may have 100 classes"), "{error:.200}");
    }
    assert_eq!(run_target(fuzz_query, format!("up{{a=~`{small_regex}`}}")), "Vector([])");
}

const TIMESTAMP: &str = "2027-01-02T10:00:00Z";

/// Returns a telemetry report with one event group for each of `event_counts`.
fn build_report(truncated_count: u64, event_counts: &[u64]) -> String {
    let build_group = |(id, count)| json!({"source": "a", "event_id": id, "count": count, "last_seen": TIMESTAMP});
    let events: Value = event_counts.iter().enumerate().map(build_group).collect();
    let log = json!({"events": events, "truncated_count": truncated_count});
    json!({"agent_id": "den-pc", "collected_at": TIMESTAMP, "snapshot": {"reliability": log}})
        .to_string()
}

#[test]
fn report_with_maximum_counts_does_not_overflow() {
    let report = build_report(u64::MAX, &[1; 501]);
    assert!(run_target(fuzz_host_requests, report).starts_with("1 records, 0 corrupt"));
    let extra_event = json!({"ProviderName": "a", "Id": 0, "Level": 2, "TimeCreated": TIMESTAMP});
    let log = format!("{}{extra_event}", build_report(0, &[u64::MAX]));
    assert!(run_target(fuzz_log, log).starts_with("2 records, 0 corrupt"));
}

#[test]
fn yaml_aliases_above_expansion_limit_are_rejected() {
    let aliases = "*a,".repeat(2000);
    let long_list = format!("[{}]", "1,".repeat(2000));
    for anchored_value in [long_list, format!("{:.2000}", 1.0), "x".repeat(2000)] {
        let error = run_target(fuzz_plugin, format!("a: &a {anchored_value}\nb: [{aliases}]"));
        assert!(error.contains("aliases expand beyond the size limit"), "{error}");
    }
}

#[test]
fn yaml_anchor_merged_into_2000_proofs_is_accepted() {
    let proofs: String = (0..2000).map(|id| format!("- {{<<: *a, id: p{id}}}\n")).collect();
    let anchor = "x-a: &a {timeout: 5s, http: {url: 'http://a.example/', expect: {status: 200}}}";
    let output = run_target(fuzz_config, format!("{anchor}\nproofs:\n{proofs}"));
    assert!(output.starts_with("2000 proofs"), "{output}");
}

fn build_webhook_config(body: &str) -> String {
    json!({"alerting": {"channels": [{"webhook": {"url": "http://a.example/", "body": body}}]}})
        .to_string()
}

/// Returns a template with `length` branches of the form `else KEYWORD`.
fn build_else_chain(keyword: &str, length: usize) -> String {
    let branches = format!("{{{{ else {keyword} 0 }}}}").repeat(length);
    format!("{{{{ if 0 }}}}{branches}1{{{{ end }}}}")
}

#[test]
fn template_above_depth_or_size_limit_is_rejected() {
    for (template, expected_error) in [
        (build_else_chain("if", 20_000), "may have `else`"),
        (build_else_chain("with", 20_000), "may have `else`"),
        (format!(r"{{{{ `\` {} }}}}", "| js ".repeat(40)), "too long"),
        (
            "{{ $x := `a` }}{{ range 60 }}{{ if $x = print $x $x }}{{ end }}{{ end }}".into(),
            "too long",
        ),
        ("{{ $x := printf `%65000d` 1 }}{{ range 9999999 }}{{ $x }}{{ end }}".into(), "write"),
    ] {
        for error in [
            run_target(fuzz_template, &template),
            run_target(fuzz_config, build_webhook_config(&template)),
        ] {
            // A slow machine reaches the time limit before the size limit.
            assert!(
                error.contains(expected_error) || error.contains("ran for more than"),
                "{template:.80}: {error:.200}"
            );
        }
    }
}

#[test]
fn template_with_else_chain_within_limit_is_evaluated() {
    assert_eq!(run_target(fuzz_template, build_else_chain("if", 199)), "");
}

#[test]
fn rule_template_function_with_oversized_result_fails() {
    for (template, expected_error) in [
        ("{{ $x := printf `%65000d` 1 }}{{ reReplaceAll `` $x $x }}", "too long"),
        (
            "{{ $x := 1 }}{{ range 60 }}{{ $x = args $x $x }}{{ end }}{{ print $x }}",
            "too many nested maps",
        ),
        ("{{ $x := 1 }}{{ range 99999 }}{{ $x = args $x }}{{ end }}", "too many nested maps"),
    ] {
        assert!(run_target(fuzz_template, template).contains(expected_error), "{template}");
    }
}

#[test]
fn yaml_tag_before_comma_is_rejected_and_quoted_text_is_kept() {
    for config in
        ["{api_token: !text, docker: off}", "{api_token: !, docker: off}", "include: [a,!b,!c,d]"]
    {
        let error = run_target(fuzz_config, config);
        assert!(error.contains("put quotes around text that starts with !"), "{config}: {error}");
    }
    assert_eq!(
        run_target(fuzz_config, "{api_token: 'a !long-text, b', docker: off}"),
        "0 proofs, 0 windows open"
    );
}
