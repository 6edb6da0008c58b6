//! Notification delivery: each channel's payload, and outages of the receiver or of `serve`.

use serde_json::Value;

use crate::{
    alerts::{create_blog_env, write_blog_config},
    support::*,
};

/// Returns a service name that, unless escaped and truncated, would mention users, inject a header,
/// break JSON or exceed a length limit.
fn build_unsafe_service_name() -> String {
    format!("@everyone <!channel> \"é\"\r\nBcc: x@example.org {}", "[ö](x)".repeat(900))
}

fn create_webhook_env(target: &MockHttpServer, webhook: &MockHttpServer) -> TestEnv {
    create_blog_env(
        target,
        &format!("channels: [{{webhook: {{url: '{}/hook/MARKED-token-in-path'}}}}]", webhook.url()),
    )
}

fn get_header<'a>(request: &'a str, name: &str) -> &'a str {
    request.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap()
}

#[test]
fn kill_repeats_only_in_flight_delivery_and_loses_no_recovery() {
    let target = MockHttpServer::with_status(500);
    let webhook = MockHttpServer::new(|_| None);
    let env = create_webhook_env(&target, &webhook);
    let server = env.start_server();
    let interrupted_request = webhook.wait_for_request(0);
    drop(server);

    webhook.set_status(200);
    let server = env.start_server();
    assert_eq!(webhook.wait_for_request(1), interrupted_request);
    let firing_payload = parse_json_body(&interrupted_request);
    assert_eq!(
        (
            &firing_payload["version"],
            &firing_payload["status"],
            &firing_payload["commonLabels"]["subject"]
        ),
        (&"4".into(), &"firing".into(), &"home".into())
    );
    wait_until("the delivery to be recorded", || {
        server.get_metric_value(&["stackproof_deliveries_total"]) == Some(1.0)
    });
    drop(server);

    target.set_status(200);
    let server = env.start_server();
    let recovery_request = webhook.wait_for_request(2);
    assert_ne!(
        get_header(&recovery_request, "Idempotency-Key"),
        get_header(&interrupted_request, "Idempotency-Key")
    );
    let [firing_alert, resolved_alert] = [firing_payload, parse_json_body(&recovery_request)]
        .map(|payload| payload["alerts"][0].clone());
    assert_eq!(
        (&resolved_alert["status"], &resolved_alert["annotations"]["resolution"]),
        (&"resolved".into(), &"recovered".into())
    );
    for field in ["labels", "fingerprint", "startsAt"] {
        assert_eq!(firing_alert[field], resolved_alert[field]);
    }
    server.stop();
    assert_eq!(webhook.get_requests().len(), 3);
}

#[test]
fn failing_channel_is_reported_and_outbox_is_delivered_in_order() {
    let target = MockHttpServer::with_status(200);
    let webhook =
        MockHttpServer::new(|request| build_response(503, "", request.lines().next().unwrap()));
    let env = create_webhook_env(&target, &webhook);
    let server = env.start_server();
    server
        .wait_for_finding("alerting.channel", "skipped/no_history", 0)
        .assert_state("skipped/no_history", "channels test webhook");
    target.set_status(500);
    server
        .wait_for_finding("alerting.channel", "fail", 2)
        .assert_state("fail", "503 Service Unavailable: POST /hook/[redacted]");
    wait_until("StackproofChannelFailing", || {
        env.run_expect_success("alerts").contains("StackproofChannelFailing")
    });
    target.set_status(200);
    wait_until("the recovery to be queued", || {
        server.get_metric_value(&["stackproof_outbox_notices"]) == Some(2.0)
    });

    webhook.set_status(200);
    wait_until("the outbox to empty", || {
        server.get_metric_value(&["stackproof_outbox_notices"]) == Some(0.0)
    });
    server.wait_for_finding("alerting.channel", "pass", 0);
    let mut statuses: Vec<_> = webhook
        .get_requests()
        .iter()
        .map(|request| parse_json_body(request)["status"].clone())
        .collect();
    statuses.dedup();
    assert_eq!(statuses, ["firing", "resolved"]);
    assert!(
        ![env.run_expect_success("state export"), server.read_log(), server.get_body("/metrics")]
            .concat()
            .contains("MARKED")
    );
}

#[test]
fn rejected_notification_does_not_block_others() {
    let target = MockHttpServer::with_status(500);
    let webhook = MockHttpServer::new(|request| {
        build_response(if request.contains("The blog") { 400 } else { 200 }, "", "")
    });
    let env = create_webhook_env(&target, &webhook);
    let server = env.start_server();
    webhook.wait_for_request(0);
    env.run_shell(&format!(
        "sed -i 's/^proofs: ./&{{id: nas, tcp: {{address: \"{}\"}}}}, /' config.yml",
        reserve_closed_port()
    ));
    wait_until("the second alert to be delivered", || {
        server.get_metric_value(&["stackproof_deliveries_total"]) == Some(1.0)
    });
    assert_eq!(server.get_metric_value(&["stackproof_outbox_notices"]), Some(1.0));
}

#[test]
fn recovery_is_delivered_after_instance_rename() {
    let target = MockHttpServer::with_status(500);
    let webhook = MockHttpServer::with_status(200);
    let env = create_webhook_env(&target, &webhook);
    let server = env.start_server();
    webhook.wait_for_request(0);
    env.run_shell("sed -i 's/group_wait/instance: renamed, &/' config.yml");
    wait_until("the new name", || server.get_body("/api/v1/alerts").contains("renamed"));
    target.set_status(200);
    assert_eq!(parse_json_body(&webhook.wait_for_request(1))["status"], "resolved");
}

#[test]
fn retry_after_header_delays_next_delivery() {
    let target = MockHttpServer::with_status(500);
    let webhook = MockHttpServer::new(|_| build_response(429, "Retry-After: 3600\r\n", ""));
    let env = create_webhook_env(&target, &webhook);
    let server = env.start_server();
    wait_until("400 rule evaluations", || {
        server
            .get_metric_value(&["stackproof_rule_evaluations_total"])
            .is_some_and(|count| count > 400.0)
    });
    assert_eq!(webhook.get_requests().len(), 1);
}

#[test]
fn instances_with_same_hostname_have_distinct_identities() {
    let target = MockHttpServer::with_status(500);
    let webhook = MockHttpServer::with_status(200);
    let envs = [create_webhook_env(&target, &webhook), create_webhook_env(&target, &webhook)];
    let _servers = envs.each_ref().map(TestEnv::start_server);
    let [first_alert, second_alert] =
        [0, 1].map(|index| parse_json_body(&webhook.wait_for_request(index))["alerts"][0].clone());
    assert!(
        first_alert["fingerprint"] != second_alert["fingerprint"]
            && first_alert["labels"]["instance"] != second_alert["labels"]["instance"]
    );
}

#[test]
fn heartbeat_is_sent_only_to_channels_that_enable_it() {
    let target = MockHttpServer::with_status(500);
    let heartbeat_receiver = MockHttpServer::with_status(200);
    let alert_receiver = MockHttpServer::with_status(200);
    let channels = format!(
        "channels: [{{name: switch, severities: [], heartbeat: 1s, webhook: {{url: '{}'}}}}, {{webhook: {{url: '{}'}}}}]",
        heartbeat_receiver.url(),
        alert_receiver.url()
    );
    let env = create_blog_env(&target, &channels);
    let _server = env.start_server();
    let get_alert_name = |receiver: &MockHttpServer, index| {
        parse_json_body(&receiver.wait_for_request(index))["commonLabels"]["alertname"].clone()
    };
    assert_eq!(
        [
            get_alert_name(&alert_receiver, 0),
            get_alert_name(&heartbeat_receiver, 0),
            get_alert_name(&heartbeat_receiver, 2)
        ],
        ["StackproofFindingFailing", "StackproofHeartbeat", "StackproofHeartbeat"]
    );
    assert_eq!(alert_receiver.get_requests().len(), 1);
}

/// Creates an environment with a working webhook, and an ntfy channel whose URL is a login page.
fn create_env_with_misdirected_ntfy() -> TestEnv {
    let webhook = MockHttpServer::with_status(200);
    let portal = MockHttpServer::new(|_| build_response(200, "", "<html>Log in</html>"));
    let channels = format!(
        "channels: [{{webhook: {{url: '{}'}}}}, {{ntfy: {{url: '{}/topic'}}}}]",
        webhook.url(),
        portal.url()
    );
    create_blog_env(&MockHttpServer::with_status(200), &channels)
}

#[test]
fn channels_test_without_serve_reports_result_of_each_channel() {
    let env = create_env_with_misdirected_ntfy();
    let output = env.run_command("channels test");
    assert_eq!(
        (output.exit_code, &*output.stdout),
        (1, "✓ webhook\n✗ ntfy: unexpected response: the server is not ntfy\n")
    );
    let report = env.run_doctor("--only alerting");
    report.find_by_subject("webhook").assert_state("pass", "The last delivery succeeded");
    report.find_by_subject("ntfy").assert_state("skipped/no_history", "No delivery");
}

#[test]
fn channels_test_with_serve_selects_channel_by_name() {
    let env = create_env_with_misdirected_ntfy();
    let _server = env.start_server();
    assert_eq!(env.run_expect_success("channels test webhook"), "✓ webhook\n");
    env.run_command("channels test nfty").assert_failure(64, "did you mean `ntfy`?");
}

#[test]
fn invalid_channel_config_is_rejected_at_load() {
    for (channels, expected_error) in [
        ("{name: a}", "exactly one of"),
        (
            "{ntfy: {url: 'http://a/b'}}, {ntfy: {url: 'http://a/c'}}",
            "give one of them a different `name`",
        ),
        ("{ntfy: {url: 'http://a'}}", "end with a topic"),
        ("{webhook: {url: 'http://a', body: '{\"text\": \"{{ .Text }}\"}'}}", "toJson"),
        ("{webhook: {url: 'http://a', body: '{{ .Text '}}", "body"),
        ("{email: {host: a, from: me, to: me@example.org}}", "email address"),
        ("{severities: [urgent], discord: {url: 'http://a'}}", "critical, warning or info"),
    ] {
        TestEnv::new(&format!("alerting: {{channels: [{channels}]}}"))
            .run_command("config check")
            .assert_failure(64, expected_error);
    }
}

/// A mock server replaces the hosted services. Each request is checked against the limits of the
/// service that it is addressed to.
#[test]
fn example_channels_escape_title_and_respect_length_limits() {
    let target = MockHttpServer::with_status(500);
    let receiver = MockHttpServer::new(|_| {
        build_response(
            200,
            "",
            r#"{"event": "message", "ok": true, "id": 1, "status": 1, "event_id": "e"}"#,
        )
    });
    let example = include_str!("../../examples/channels.yml");
    let origin_pattern = regex::Regex::new(r"https?://([\w.]+)(:9093)?").unwrap();
    let channels = origin_pattern.replace_all(
        example.split_once("  channels:").unwrap().1,
        format!("{}/$1", receiver.url()),
    );
    let channels = channels.replace(
        "smtp.example",
        &format!("127.0.0.1\n        port: {}", reserve_closed_port().port()),
    );
    let channels = ["telegram", "pushover"].iter().fold(
        channels.replace("escalate_after: 30m", ""),
        |channels, kind| {
            channels.replace(
                &format!("{kind}: {{"),
                &format!("{kind}: {{url: '{}/{kind}', ", receiver.url()),
            )
        },
    );
    let mut env = TestEnv::new("");
    write_blog_config(&env, &target, &build_unsafe_service_name(), "");
    env.run_shell("sed -i '/^alerting/d' config.yml");
    env.write_file(
        "config.yml",
        env.run_shell("cat config.yml")
            + "alerting:\n  interval: 200ms\n  group_wait: 0s\n  channels:"
            + &channels,
    );
    env.env_vars.extend(
        ["DISCORD_URL", "PING_URL", "SLACK_URL"]
            .map(|name| (name, format!("{}/{name}", receiver.url()))),
    );
    env.env_vars.extend(
        [
            "NTFY_TOKEN",
            "SMTP_PASSWORD",
            "GOTIFY_TOKEN",
            "PUSHOVER_TOKEN",
            "PUSHOVER_USER",
            "TELEGRAM_TOKEN",
            "MATRIX_TOKEN",
            "CHAT_KEY",
        ]
        .map(|name| (name, name.into())),
    );
    env.env_vars.push(("APPRISE_URL", format!("json://{}/apprise", receiver.address)));
    env.run_shell(&format!(
        "sed -i 's/Restart it./{}/' config.yml",
        "Turn it off & on. ".repeat(400)
    ));
    let _server = env.start_server();
    let wait_for_request = |path: &str| {
        wait_for_value(path, || {
            receiver.get_requests().into_iter().find(|request| {
                request.split_once(" /").is_some_and(|(_, rest)| rest.starts_with(path))
                    && request.contains("everyone")
            })
        })
    };
    let count_utf16_units = |text: &Value| text.as_str().unwrap().encode_utf16().count();

    let request = wait_for_request("DISCORD_URL?wait=true");
    let discord = parse_json_body(&request);
    assert!(
        count_utf16_units(&discord["content"]) <= 2000
            && discord["allowed_mentions"]["parse"] == Value::Array(vec![])
    );
    assert!(
        discord["content"]
            .as_str()
            .unwrap()
            .starts_with(r#"**Critical: \@everyone \<!channel\> "é"\\r\\nBcc"#)
    );

    for path in ["SLACK_URL", "chat.example/hook"] {
        let text = &parse_json_body(&wait_for_request(path))["text"];
        assert!(
            text.to_string().contains("&lt;!channel&gt;")
                && !text.to_string().contains('<')
                && count_utf16_units(text) <= 4000
        );
    }
    let telegram = parse_json_body(&wait_for_request("telegram/botTELEGRAM_TOKEN/sendMessage"));
    assert!(
        count_utf16_units(&telegram["text"]) <= 4096
            && !telegram.to_string().contains("@everyone")
            && telegram["parse_mode"].is_null()
    );

    let request = wait_for_request(
        "matrix.example/_matrix/client/v3/rooms/!abc:matrix.example/send/m.room.message/",
    );
    assert!(
        request.starts_with("PUT ")
            && get_header(&request, "Authorization") == "Bearer MATRIX_TOKEN"
    );
    assert_eq!(parse_json_body(&request)["m.mentions"], serde_json::json!({}));

    let request = wait_for_request("gotify.example/message");
    assert_eq!(
        (get_header(&request, "X-Gotify-Key"), &parse_json_body(&request)["priority"]),
        ("GOTIFY_TOKEN", &8.into())
    );

    let pushover = parse_json_body(&wait_for_request("pushover/1/messages.json"));
    assert!(
        count_utf16_units(&pushover["message"]) <= 1024
            && count_utf16_units(&pushover["title"]) <= 250
            && pushover["user"] == "PUSHOVER_USER"
    );

    let request = wait_for_request("ntfy.example/stack?title=Critical");
    assert!(
        get_header(&request, "Authorization") == "Bearer NTFY_TOKEN" && !request.contains("\nBcc")
    );
    wait_for_request("two.example/api/v2/alerts");
}

#[test]
#[ignore = "needs ntfy"]
fn real_ntfy_receives_alert_and_recovery() {
    let target = MockHttpServer::with_status(500);
    let env = TestEnv::new("");
    let ntfy = ExternalProcess::start(
        &env,
        reserve_closed_port(),
        "ntfy serve --listen-http ADDRESS --visitor-request-limit-exempt-hosts 127.0.0.1",
    );
    let topic_url = format!("http://{}/stack", ntfy.address);
    write_blog_config(
        &env,
        &target,
        &build_unsafe_service_name(),
        &format!("channels: [{{ntfy: {{url: '{topic_url}'}}}}]"),
    );
    env.run_shell(&format!(
        "sed -i 's/Restart it./{}/' config.yml",
        "Turn it öff and ön. ".repeat(400)
    ));
    let _server = env.start_server();
    let wait_for_message = |index| -> Value {
        wait_for_value("a message", || {
            serde_json::from_str(
                fetch_text(&format!("{topic_url}/json?poll=1"))?.lines().nth(index)?,
            )
            .ok()
        })
    };
    let alert = wait_for_message(0);
    assert!(
        alert["title"]
            .as_str()
            .unwrap_or_default()
            .starts_with("Critical: @everyone <!channel> \"é\""),
        "{alert}"
    );
    assert!(
        alert["message"].as_str().unwrap().contains("returned 500, not 2xx\nMeans: "),
        "{alert}"
    );
    assert_eq!((&alert["priority"], &alert["attachment"]), (&4.into(), &Value::Null));
    target.set_status(200);
    assert!(wait_for_message(1)["title"].as_str().unwrap().starts_with("Resolved: "));
}

#[test]
#[ignore = "needs python3-aiosmtpd"]
fn real_smtp_server_gets_one_recipient_and_no_injected_header() {
    let target = MockHttpServer::with_status(500);
    let env = TestEnv::new("");
    let smtp_server = ExternalProcess::start(
        &env,
        reserve_closed_port(),
        "/usr/bin/python3 -m aiosmtpd -n -l ADDRESS -c aiosmtpd.handlers.Mailbox mail",
    );
    let format_channels = |tls| {
        let port = smtp_server.address.port();
        format!(
            "channels: [{{email: {{host: 127.0.0.1, port: {port}, {tls} from: nas@example.org, to: me@example.org}}}}]"
        )
    };
    write_blog_config(&env, &target, "Blog", &format_channels(""));
    assert!(
        env.run_command("channels test").stdout.contains("STARTTLS"),
        "mail must not be sent in plaintext without `tls: none`"
    );

    write_blog_config(&env, &target, &build_unsafe_service_name(), &format_channels("tls: none,"));
    let _server = env.start_server();
    let mail = wait_for_value("the mail", || {
        Some(env.run_shell("cat mail/new/* 2>/dev/null || true")).filter(|mail| !mail.is_empty())
    });
    let headers = mail.split_once("\n\n").unwrap().0;
    assert!(
        get_header(headers, "X-RcptTo") == "me@example.org" && !headers.contains("\nBcc"),
        "{headers}"
    );
    assert!(
        get_header(headers, "Subject").starts_with("Critical: @everyone")
            && get_header(headers, "Message-ID").ends_with("@example.org>")
    );
}

#[test]
fn mass_outage_is_one_text_message_and_split_only_for_webhooks() {
    let webhook = MockHttpServer::with_status(200);
    let ntfy = MockHttpServer::new(|_| build_response(200, "", r#"{"event": "message"}"#));
    let env = TestEnv::new(&format!(
        "alerting: {{interval: 1s, group_wait: 0s, rule_files: [rules.yml], channels: [{{webhook: {{url: '{}'}}}}, {{ntfy: {{url: '{}/topic'}}}}]}}\n\
 proofs:\n{}",
        webhook.url(),
        ntfy.url(),
        String::from_iter((0..501).map(|index| format!(
            "- {{id: p{index}, interval: 1h, file: {{path: @/rules.yml}}}}\n"
        )))
    ));
    env.write_file("rules.yml", "groups: [{name: g, rules: [{alert: Many, labels: {severity: critical},
  expr: 'stackproof_finding_level{category=\"proofs\"} and on () count(stackproof_finding_level{category=\"proofs\"}) == 501'}]}]");
    let server = env.start_server();
    let count_alerts = |index| {
        parse_json_body(&webhook.wait_for_request(index))["alerts"].as_array().unwrap().len()
    };
    assert_eq!([0, 1].map(count_alerts), [500, 1]);
    assert!(ntfy.wait_for_request(0).contains("and+500+more"));
    server.wait_for_evaluations();
    assert_eq!(ntfy.get_requests().len(), 1);
}

#[test]
fn slow_channel_test_shows_progress_only_on_terminal() {
    let webhook = MockHttpServer::new(|_| {
        std::thread::sleep(std::time::Duration::from_secs(2));
        build_response(200, "", "")
    });
    let mut env = TestEnv::new(&format!(
        "alerting: {{channels: [{{webhook: {{url: '{}'}}}}]}}",
        webhook.url()
    ));
    env.env_vars.push(("TERM", "xterm".into()));
    assert!(env.run_on_terminal("channels test", "").stdout.contains("Sending the test message"));
    assert_eq!(env.run_command("channels test").stderr, "");
}

#[test]
fn successful_delivery_does_not_count_for_new_destination() {
    let webhook = MockHttpServer::with_status(200);
    let format_config = |path| {
        format!("alerting: {{channels: [{{webhook: {{url: '{}/{path}'}}}}]}}", webhook.url())
    };
    let env = TestEnv::new(&format_config("old"));
    let server = env.start_server();
    env.run_expect_success("channels test");
    env.run_check("alerting.channel").assert_state("pass", "succeeded");
    server.stop();
    env.write_config(&format_config("new"));
    let _server = env.start_server();
    assert_ne!(env.run_check("alerting.channel").state(), "pass");
}
