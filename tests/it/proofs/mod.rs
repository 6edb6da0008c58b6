//! Declared proofs, against working and faulty servers and programs.

mod contained;
mod http;
mod local;
mod network;
mod plugins;
mod secure;

use crate::support::*;

impl TestEnv {
    /// Configures and runs one proof with the YAML `keys`, and returns its finding.
    pub fn run_proof(&self, keys: &str) -> Finding {
        self.write_config(&format!("proofs: [{{id: p, {keys}}}]"));
        self.run_doctor("--only proofs").find_by_subject("p")
    }

    /// Writes an executable shell script.
    fn write_script(&self, name: &str, body: &str) {
        chmod(&self.write_file(name, self.expand_paths(&format!("#!/bin/sh\n{body}\n"))), 0o755);
    }
}

/// Returns whether the command line of any process starts with `command_prefix`.
fn is_process_running(command_prefix: &str) -> bool {
    let command_lines =
        glob::glob("/proc/[0-9]*/cmdline").unwrap().flatten().flat_map(std::fs::read);
    command_lines
        .into_iter()
        .any(|line| String::from_utf8_lossy(&line).replace('\0', " ").starts_with(command_prefix))
}

#[test]
fn documented_config_examples_are_valid() {
    let mut env = TestEnv::new("");
    env.env_vars =
        ["PASSWORD", "JOB_TOKEN", "IMMICH_KEY", "DEN_PC_TOKEN", "BOX_TOKEN", "BORG_PASSWORD"]
            .map(|name| (name, format!("a {name}")))
            .into();
    let pages = [
        include_str!("../../../docs/proofs.md"),
        include_str!("../../../docs/plugins.md"),
        include_str!("../../../docs/fleet.md"),
        include_str!("../../../docs/backups.md"),
        include_str!("../../../docs/hosts.md"),
        include_str!("../../../docs/repair.md"),
    ]
    .concat();
    let code_blocks =
        pages.split("```yaml\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned());
    let table_cells =
        pages.lines().filter_map(|line| line.strip_suffix("}` |")?.rsplit_once("| `"));
    let examples: Vec<_> = code_blocks
        .chain(table_cells.map(|(_, keys)| format!("proofs: [{{id: p, {keys}}}}}]")))
        .collect();
    assert!(examples.len() > 25, "{}", examples.len());
    let (plugins, configs): (Vec<_>, Vec<_>) =
        examples.iter().partition(|example| example.starts_with("name:"));
    env.write_file("my-scripts.yml", plugins[0]);
    env.write_file("restic-password", "a password");
    env.run_shell(concat!("cp -r ", env!("CARGO_MANIFEST_DIR"), "/examples/plugins ."));
    for config in configs {
        env.write_config(config);
        let expected_text = if config.starts_with("plugins") { "7 plugins" } else { "is valid" };
        assert!(env.run_expect_success("config check").contains(expected_text));
    }
}
