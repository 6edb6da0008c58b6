//! Shared fixtures, mocks and assertions for the integration tests.

mod browser;
mod certificates;
mod clients;
mod clock;
mod docker;
mod external_process;
pub mod fakes;
mod inbox;
pub mod logs;
mod mock_http;
mod mounts;
mod server_process;
mod spec;
mod systemd;
mod test_data;
mod vpn;

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sys::{
        signal::{Signal, kill},
        wait::{WaitPidFlag, waitpid},
    },
    unistd::Pid,
};
use serde_json::Value;
use tempfile::TempDir;

pub use browser::Browser;
pub use certificates::CertificateAuthority;
pub use clients::{
    DownloadClient, TOOLS_DIRECTORY, build_qbittorrent_settings, enter_network_namespace,
};
pub use clock::FakeClock;
pub use docker::DockerTestHost;
pub use external_process::{ExternalProcess, fetch_text};
pub use inbox::WebhookReceiver;
pub use mock_http::{MockHttpServer, build_response, parse_json_body, reserve_closed_port};
pub use mounts::{FuseMount, env_with_mount_namespace};
pub use server_process::{ServerProcess, build_http_client, find_sample_value};
pub use spec::OpenApiSpec;
pub use systemd::SystemdContainer;
pub use test_data::{get_test_data_path, get_test_size};
pub use vpn::{ECHO_CONFIG, HOST_PUBLIC_PREFIXES, VpnTestEnv};

const PROJECT_ROOT: &str = env!("CARGO_MANIFEST_DIR");
pub const PROGRAM_PATH: &str = env!("CARGO_BIN_EXE_stackproof");
pub const NOBODY_UID: u32 = 65534;

/// A temporary directory with its own configuration file and state directory.
pub struct TestEnv {
    directory: TempDir,
    is_mounted: bool,
    pub program: PathBuf,
    pub env_vars: Vec<(&'static str, String)>,
    pub uid: Option<u32>,
}

/// Returns an environment that declares `services`: each is an id, a fake and extra YAML keys.
pub fn env_with_services(services: &[(&str, &fakes::FakeService, &str)]) -> TestEnv {
    let entries = services.iter().map(|(id, fake, extra_keys)| {
        format!("  {id}: {{{}, {extra_keys}}}\n", fake.format_service_entry())
    });
    TestEnv::new(&format!("services:\n{}", entries.collect::<String>()))
}

impl TestEnv {
    /// `@/` in `config` expands to the temporary directory.
    ///
    /// `STACKPROOF_PROGRAM` names another build to run, such as a release build.
    pub fn new(config: &str) -> Self {
        let directory = tempfile::Builder::new().prefix("lab").tempdir().unwrap();
        chmod(directory.path(), 0o755);
        let program =
            std::env::var_os("STACKPROOF_PROGRAM").map_or(PROGRAM_PATH.into(), PathBuf::from);
        let env = Self { directory, is_mounted: false, program, env_vars: Vec::new(), uid: None };
        env.write_config(config);
        env
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn expand_paths(&self, text: &str) -> String {
        text.replace("@/", &format!("{}/", self.directory.path().display()))
    }

    /// Writes `config.yml`. Docker and the journal are disabled unless `config` has their sections,
    /// so that this machine's daemon and logs do not affect the test.
    pub fn write_config(&self, config: &str) {
        let docker = if config.contains("docker:") { "" } else { "docker: off\n" };
        let reliability =
            if config.contains("reliability:") { "" } else { "reliability: {local: false}\n" };
        self.write_file(
            "config.yml",
            self.expand_paths(&format!("{docker}{reliability}{config}\n")),
        );
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.get_path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Runs `script` in the temporary directory, asserts that it succeeds, and returns its stdout.
    pub fn run_shell(&self, script: &str) -> String {
        let output = CommandOutput::capture(
            Command::new("sh").args(["-ec", script]).current_dir(self.directory.path()),
        );
        assert_eq!(output.exit_code, 0, "{script}\n{}", output.stderr);
        output.stdout
    }

    /// Makes subsequent commands run as the unprivileged user `nobody`.
    pub fn drop_root(&mut self) {
        // Other users may have no access to the build directory.
        fs::copy(&self.program, self.get_path("stackproof")).unwrap();
        self.run_shell(&format!("mkdir -p state; chown -R {NOBODY_UID} state"));
        self.program = self.get_path("stackproof");
        self.uid = Some(NOBODY_UID);
    }

    pub fn build_command(&self, arguments: &str) -> Command {
        use std::os::unix::process::CommandExt;

        let mut command = Command::new(&self.program);
        command
            .args(shlex::split(&self.expand_paths(arguments)).unwrap())
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .envs(std::env::var_os("DOCKER_CONFIG").map(|path| ("DOCKER_CONFIG", path)))
            .env("TZ", "UTC")
            .env("STACKPROOF_CONFIG", self.get_path("config.yml"))
            .env("STACKPROOF_STATE_DIR", self.get_path("state"))
            .envs(self.env_vars.iter().map(|(name, value)| (name, self.expand_paths(value))))
            .stdin(Stdio::null());
        if let Some(uid) = self.uid {
            command.uid(uid).gid(uid);
        }
        command
    }

    /// Runs the program on a pseudo-terminal, types `input`, and returns everything that it printed.
    pub fn run_on_terminal(&self, arguments: &str, input: &str) -> CommandOutput {
        let program = self.build_command(arguments);
        let words = [program.get_program()].into_iter().chain(program.get_args());
        let command_line = shlex::try_join(words.map(|word| word.to_str().unwrap())).unwrap();
        let variables = program.get_envs().map(|(name, value)| (name, value.unwrap()));
        let input_file = fs::File::open(self.write_file("typed", input)).unwrap();
        let mut script = Command::new("script");
        script.args(["--quiet", "--return", "--command", &command_line, "/dev/null"]);
        CommandOutput::capture(script.env_clear().envs(variables).stdin(input_file))
    }

    pub fn run_command(&self, arguments: &str) -> CommandOutput {
        CommandOutput::capture(&mut self.build_command(arguments))
    }

    /// Runs the program with `arguments`, asserts exit code 0, and returns its stdout.
    pub fn run_expect_success(&self, arguments: &str) -> String {
        let output = self.run_command(arguments);
        assert_eq!(output.exit_code, 0, "{arguments}\n{}", output.stderr);
        output.stdout
    }

    /// Runs the program with `arguments` and `--json`, and parses its output.
    pub fn run_json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run_expect_success(&format!("{arguments} --json"))).unwrap()
    }

    pub fn run_doctor(&self, arguments: &str) -> Report {
        self.run_report(&format!("doctor --json {arguments}"))
    }

    /// Runs a command that prints a report, and asserts that its exit code matches `overall`.
    pub fn run_report(&self, arguments: &str) -> Report {
        let output = self.run_command(arguments);
        let report = Report::parse(&output.stdout).unwrap_or_else(|| panic!("{}", output.stderr));
        let expected_overall =
            ["healthy", "degraded", "broken", "unknown"][output.exit_code as usize];
        assert_eq!(report.0["overall"], expected_overall);
        report
    }

    /// Runs one check, and returns its only finding.
    pub fn run_check(&self, check: &str) -> Finding {
        self.run_doctor(&format!("--only {check}")).find_by_check(check)
    }

    pub fn start_server(&self) -> ServerProcess {
        ServerProcess::start(self, "")
    }
}

/// The exit code and output of a finished process.
pub struct CommandOutput {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    pub fn capture(command: &mut Command) -> Self {
        let output =
            command.output().unwrap_or_else(|error| panic!("{:?}: {error}", command.get_program()));
        let decode = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            exit_code: output.status.code().unwrap_or(-1),
            stdout: decode(&output.stdout),
            stderr: decode(&output.stderr),
        }
    }

    /// Asserts that the exit code is `expected_code` and that stderr contains `expected_text`.
    #[track_caller]
    pub fn assert_failure(&self, expected_code: i32, expected_text: &str) {
        assert!(
            self.exit_code == expected_code && self.stderr.contains(expected_text),
            "expected exit code {expected_code} and {expected_text:?}, got {}: {}",
            self.exit_code,
            self.stderr
        );
    }
}

/// A child process that is killed on drop.
pub struct ChildGuard(pub Child);

impl ChildGuard {
    fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    pub fn send_signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    /// Sends SIGSTOP, and returns once every thread of the process has stopped.
    pub fn suspend(&self) {
        self.send_signal(Signal::SIGSTOP);
        waitpid(self.pid(), Some(WaitPidFlag::WUNTRACED)).unwrap();
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        self.0.kill().ok();
        // An unresponsive mount can block even a killed process, and a failed test must still end.
        let deadline = Instant::now() + Duration::from_secs(30);
        while matches!(self.0.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

pub struct Report(pub Value);

impl Report {
    pub fn parse(json: &str) -> Option<Self> {
        serde_json::from_str(json).ok().map(Self)
    }

    pub fn findings(&self) -> impl Iterator<Item = Finding> {
        self.0["findings"].as_array().unwrap().iter().cloned().map(Finding)
    }

    /// Returns the only finding of `check`.
    #[track_caller]
    pub fn find_by_check(&self, check: &str) -> Finding {
        self.find_single("check", check)
    }

    /// Returns the finding of `check` for `service` and `subject`, either of which may be empty.
    #[track_caller]
    pub fn find_by_key(&self, check: &str, service: &str, subject: &str) -> Finding {
        let is_match = |finding: &Finding| {
            [
                (&finding["check"], check),
                (&finding["service"]["id"], service),
                (&finding["subject"], subject),
            ]
            .iter()
            .all(|(actual, expected)| actual.as_str().unwrap_or_default() == *expected)
        };
        self.findings()
            .find(is_match)
            .unwrap_or_else(|| panic!("no {check} {service} {subject} in\n{self}"))
    }

    /// Returns a one-line summary of each finding that is not a pass, a skip or a symptom.
    pub fn list_problems(&self) -> Vec<String> {
        let is_problem = |finding: &Finding| {
            finding["state"] != "pass"
                && finding["state"] != "skipped"
                && finding["caused_by"].is_null()
        };
        let summarize = |finding: Finding| {
            [&finding["state"], &finding["check"], &finding["service"]["id"], &finding["subject"]]
                .map(Value::as_str)
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
                .join(" ")
        };
        self.findings().filter(is_problem).map(summarize).collect()
    }

    /// Returns the only finding for `subject`.
    #[track_caller]
    pub fn find_by_subject(&self, subject: &str) -> Finding {
        self.find_single("subject", subject)
    }

    #[track_caller]
    fn find_single(&self, field: &str, value: &str) -> Finding {
        let mut matches: Vec<_> =
            self.findings().filter(|finding| finding[field] == value).collect();
        assert_eq!(matches.len(), 1, "findings with {field} {value} in\n{self}");
        matches.remove(0)
    }
}

/// Formats one line per finding.
impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.findings().try_for_each(|finding| {
            let service = &finding["service"]["id"];
            let cause = &finding["caused_by"];
            writeln!(
                f,
                "{} {} {service} {} {} {cause}",
                finding.state(),
                finding["check"],
                finding["subject"],
                finding["observed"]
            )
        })
    }
}

pub struct Finding(pub Value);

impl std::ops::Deref for Finding {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl Finding {
    /// Asserts the state, written as `fail` or `unverified/timeout`, and that `observed`, `meaning`
    /// or `remedy` contains `expected_text`. All three must be non-empty unless the state is `pass`.
    #[track_caller]
    pub fn assert_state(&self, expected_state: &str, expected_text: &str) -> &Self {
        assert_eq!(self.state(), expected_state, "{:#}", self.0);
        let texts =
            ["observed", "meaning", "remedy"].map(|field| self[field].as_str().unwrap_or_default());
        assert!(
            texts.iter().any(|text| text.contains(expected_text)),
            "no {expected_text:?} in {:#}",
            self.0
        );
        assert!(expected_state == "pass" || texts.iter().all(|text| !text.is_empty()));
        self
    }

    #[track_caller]
    pub fn assert_caused_by(&self, cause: &Finding) {
        assert_eq!(self["caused_by"], cause["id"], "{:#}", self.0);
    }

    pub fn state(&self) -> String {
        let parts = [&self["state"], &self["reason"]].map(Value::as_str);
        parts.into_iter().flatten().collect::<Vec<_>>().join("/")
    }

    pub fn onset(&self) -> Option<jiff::Timestamp> {
        self["onset"].as_str().map(|onset| onset.parse().unwrap())
    }
}

/// Calls `poll` until it returns a value. The timeout only prevents a failing test from hanging.
#[track_caller]
pub fn wait_for_value<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(60), "timed out waiting for {description}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

#[track_caller]
pub fn wait_until(description: &str, mut predicate: impl FnMut() -> bool) {
    wait_for_value(description, || predicate().then_some(()));
}

pub fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}
