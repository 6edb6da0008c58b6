//! The repair of a file's mode, through the command, the API and the page.

use serde_json::{Value, json};

use super::*;
use crate::page::{TOKEN, get_page_url, start_browser};

const ARGUMENTS: &str = "--check config.permissions";

fn expose_secret_file(env: &TestEnv, extra_config: &str) {
    chmod(&env.write_file("token", TOKEN), 0o644);
    env.write_config(&format!(
        "storage: [{{path: @/, warn_below: 0}}]\napi_token: '${{file:@/token}}'\n{extra_config}"
    ));
}

fn read_mode(env: &TestEnv) -> String {
    env.run_shell("stat -Lc %a token").trim().into()
}

#[test]
fn file_mode_changes_only_when_confirmed_and_undo_respects_later_change() {
    let env = TestEnv::new("");
    expose_secret_file(&env, "");
    assert_message(
        &assert_repairs(&env, "--dry-run --yes", &["restrict_file_mode planned"])[0],
        "can no longer read it",
    );
    assert_repairs(&env, ARGUMENTS, &["restrict_file_mode declined"]);
    assert_eq!(env.run_on_terminal("repair", "n\n").exit_code, 1);
    assert_eq!((read_mode(&env), read_repair_events(&env)), ("644".into(), String::new()));

    let entries = assert_repairs(&env, "--yes", &["restrict_file_mode fixed"]);
    assert_eq!(read_mode(&env), "640");
    let undo_command = format_undo_command(&entries[0]);
    chmod(&env.get_path("token"), 0o600);
    env.run_command(&undo_command).assert_failure(1, "its mode was changed");
    chmod(&env.get_path("token"), 0o640);
    env.run_expect_success(&undo_command);
    assert_eq!(read_mode(&env), "644");
    env.run_command(&undo_command).assert_failure(1, "already undone");
    let events = read_repair_events(&env);
    assert!(
        ["started", "fixed the problem", "was undone"].iter().all(|text| events.contains(text)),
        "{events}"
    );

    env.run_shell("mv token target; ln -s target token");
    assert_message(
        &assert_repairs(&env, "--yes", &["restrict_file_mode failed"])[0],
        "it is a link",
    );
    assert_eq!(read_mode(&env), "644");
}

#[test]
fn api_needs_token_and_checks_again_before_acting() {
    let env = TestEnv::new("");
    expose_secret_file(&env, "");
    let server = env.start_server();
    let finding = wait_for_value("the finding", || {
        server.get_report().findings().find(|finding| finding.state() == "warn")
    });
    let body = json!({"finding_id": finding["id"]}).to_string();
    assert_eq!(server.send_request("POST", "/api/v1/repairs", &[], &body).status(), 401);
    assert_eq!(read_mode(&env), "644");

    let send_repair = || -> Value {
        serde_json::from_slice(
            server
                .send_request("POST", "/api/v1/repairs", &[("x-stackproof-token", TOKEN)], &body)
                .body(),
        )
        .unwrap()
    };
    chmod(&env.get_path("token"), 0o600);
    assert_ne!(send_repair()[0]["outcome"], "fixed");
    assert_eq!((read_mode(&env), read_repair_events(&env)), ("600".into(), String::new()));
    chmod(&env.get_path("token"), 0o644);
    env.run_doctor("--only config.permissions");
    assert_eq!(send_repair()[0]["outcome"], "fixed");
}

#[test]
#[ignore = "needs root and Chromium"]
fn page_button_states_effect_and_repairs() {
    let (env, browser) = start_browser();
    expose_secret_file(&env, "");
    let server = env.start_server();
    wait_until("the finding", || server.get_body("/").contains("data-plan"));
    browser.open_url(&get_page_url(&server));
    browser.click("article [data-action=repair]");
    browser.wait_for_text("dialog", "Remove other users' access");
    browser.fill_input("[name=token]", &format!("{TOKEN}\n"));
    wait_until("the repair", || read_mode(&env) == "640");
}

#[test]
fn automatic_rejects_checks_without_safe_repair() {
    for (check, expected) in
        [("queue.stuck", "deletes data"), ("vpn.port_mach", "did you mean `vpn.port_match`")]
    {
        TestEnv::new(&format!("repair: {{automatic: [{check}]}}"))
            .run_command("config check")
            .assert_failure(64, expected);
    }
}
