//! `backup.*`, on real restic and Borg repositories.

use std::fs;

use crate::support::{fakes::TEST_SECRET, *};

#[derive(Clone, Copy, PartialEq)]
enum Program {
    Restic,
    Borg,
}

/// A repository at `repository`, for the directory `source`.
struct Backup<'a> {
    env: &'a TestEnv,
    program: Program,
}

impl<'a> Backup<'a> {
    /// Creates the repository, and a source with an oddly named file and a SQLite database.
    fn create(env: &'a TestEnv, program: Program) -> Self {
        env.run_shell("mkdir -p source/app; head -c 300000 /dev/urandom >'source/app/-a [b] *.bin'; echo x >source/\"$(printf '\\377')\"");
        let database = rusqlite::Connection::open(env.get_path("source/app/app.db")).unwrap();
        database
            .execute_batch(
                "CREATE TABLE rows (value BLOB); INSERT INTO rows VALUES (zeroblob(20000))",
            )
            .unwrap();
        let backup = Self { env, program };
        backup.run_program(["restic init", "borg init -e repokey"]);
        env.write_config(&backup.format_config(""));
        backup
    }

    fn format_config(&self, extra_keys: &str) -> String {
        let key = ["restic", "borg"][self.program as usize];
        format!(
            "backups: [{{id: nightly, {key}: {{repository: @/repository, password: {TEST_SECRET}}}, {extra_keys}}}]"
        )
    }

    /// Runs the restic or the Borg form of a command.
    fn run_program(&self, commands: [&str; 2]) {
        self.env.run_shell(&format!(
            "export HOME=$PWD TZ=UTC RESTIC_REPOSITORY=$PWD/repository BORG_REPO=$PWD/repository RESTIC_PASSWORD={TEST_SECRET} BORG_PASSPHRASE={TEST_SECRET}\n{}",
            commands[self.program as usize]
        ));
    }

    /// Backs up `source`. The snapshot is dated `offset` from now, in the syntax of date(1).
    fn take_snapshot(&self, offset: &str) {
        self.run_program([
            &format!("restic backup --ignore-ctime --time \"$(date -d '{offset}' '+%F %T')\" source"),
            &format!("borg create --files-cache mtime,size --timestamp $(date -d '{offset}' +%FT%T) ::data-{{now:%Y-%m-%dT%H:%M:%S.%f}} $PWD/source"),
        ]);
    }

    fn list_repository_files(&self) -> String {
        self.env.run_shell("find repository -printf '%p %s %C@\\n' | sort")
    }
}

fn assert_restore_finds_each_defect(program: Program) {
    let env = TestEnv::new("");
    let backup = Backup::create(&env, program);
    backup.take_snapshot("+2 seconds");
    let files_before = backup.list_repository_files();
    let report = env.run_doctor("--only backup");
    report.find_by_check("backup.freshness").assert_state("pass", "1 source backed up");
    let restored = report.find_by_check("backup.restore");
    restored.assert_state("pass", "2 compared with unchanged live files, and 1 SQLite database");
    assert_eq!(backup.list_repository_files(), files_before);
    assert_eq!(env.run_shell("ls -A state/scratch"), "");

    // The job trusts the modification time, and so misses this change. Borg never trusts the newest file.
    env.run_shell("touch source/*; touch -d '1 hour ago' source/app/*");
    backup.take_snapshot("+3 seconds");
    env.run_shell("cd source/app; touch -r ./*.bin ../../time; printf changed | dd of=\"$(echo ./*.bin)\" conv=notrunc; touch -r ../../time ./*.bin");
    backup.take_snapshot("+4 seconds");
    env.run_check("backup.restore").assert_state("fail", "*.bin differs from the live file");

    env.run_shell("touch source/app/*.bin; dd if=/dev/zero of=source/app/app.db bs=4096 seek=1 count=1 conv=notrunc");
    backup.take_snapshot("+5 seconds");
    env.run_check("backup.restore").assert_state("fail", "app.db is corrupt");

    env.run_shell("find repository/data -type f -size +100k -exec dd if=/dev/zero of={} bs=1000 seek=150 count=1 conv=notrunc ';'");
    env.run_check("backup.restore").assert_state("fail", "cannot be restored");
    if program == Program::Borg {
        env.run_shell("find repository/data -type f -size +100k -delete");
        env.run_check("backup.restore").assert_state("fail", "cannot be restored");
    }
}

fn assert_freshness_follows_age_size_and_access(program: Program) {
    let env = TestEnv::new("");
    let backup = Backup::create(&env, program);
    env.run_check("backup.freshness").assert_state("fail", "has no snapshot");
    backup.take_snapshot("3 days ago");
    let receiver = WebhookReceiver::new();
    env.write_config(&format!(
        "interval: 1s\n{}\n{}",
        backup.format_config(""),
        receiver.format_config("")
    ));
    let server = env.start_server();
    let alert = receiver.wait_for_notification("firing FindingFailing nightly");
    assert!(
        alert.to_string().contains("is 3 days old") && !server.read_log().contains(TEST_SECRET),
        "{alert}"
    );
    server.stop();

    env.run_shell("rm source/app/*.bin");
    for offset in ["2 hours ago", "1 hour ago"] {
        backup.take_snapshot(offset);
        env.run_check("backup.freshness").assert_state("warn", "shrank from");
    }
    env.write_config(&backup.format_config("").replace(TEST_SECRET, "another-password"));
    env.run_check("backup.freshness").assert_state("unverified/permission", "rejects the password");
    env.write_config(&backup.format_config(""));
    env.run_shell("mv repository unmounted");
    env.run_check("backup.restore").assert_state("unverified/unavailable", "cannot be read");
}

#[test]
#[ignore = "needs restic"]
fn real_restic_restore_finds_each_defect() {
    assert_restore_finds_each_defect(Program::Restic);
}

#[test]
#[ignore = "needs Borg"]
fn real_borg_restore_finds_each_defect() {
    assert_restore_finds_each_defect(Program::Borg);
}

#[test]
#[ignore = "needs restic"]
fn real_restic_freshness_follows_age_size_and_access() {
    assert_freshness_follows_age_size_and_access(Program::Restic);
}

#[test]
#[ignore = "needs Borg"]
fn real_borg_freshness_follows_age_size_and_access() {
    assert_freshness_follows_age_size_and_access(Program::Borg);
}

#[test]
#[ignore = "needs restic and Borg"]
fn locked_repository_is_unverified() {
    for program in [Program::Restic, Program::Borg] {
        let env = TestEnv::new("");
        let backup = Backup::create(&env, program);
        // Each is killed while it holds an exclusive lock, which therefore stays.
        backup.run_program([
            "mkfifo repository/index/$(printf %064d 0); restic --no-cache check >/dev/null 2>&1 &
             until [ -n \"$(ls repository/locks | grep -v tmp)\" ]; do sleep 0.1; done; kill -9 $!; rm repository/index/0*",
            "borg with-lock :: sh -c 'kill -9 $PPID' || true",
        ]);
        env.run_check("backup.restore").assert_state("unverified/unavailable", "is locked");
    }
}

#[test]
#[ignore = "needs Borg"]
fn kill_during_restore_removes_restored_files_and_password_is_in_no_argument() {
    let mut env = TestEnv::new("");
    Backup::create(&env, Program::Borg).take_snapshot("now");
    let wrapper = "#!/bin/sh\necho \"$@\" >>@/arguments\n/usr/bin/borg \"$@\" || exit\n[ \"$2\" != extract ] || { touch @/restored; sleep 60; }";
    chmod(&env.write_file("bin/borg", env.expand_paths(wrapper)), 0o755);
    env.env_vars.push(("PATH", "@/bin:/usr/bin:/bin".into()));
    let doctor = ChildGuard(env.build_command("doctor --only backup.restore").spawn().unwrap());
    wait_until("the restore", || env.get_path("restored").exists());
    assert_eq!(
        env.run_shell("stat -c %a state/scratch/.tmp*; find state/scratch -size +100k | wc -l"),
        "700\n1\n"
    );
    drop(doctor);
    wait_until("the removal", || fs::read_dir(env.get_path("state/scratch")).unwrap().count() == 0);
    assert!(!env.run_shell("cat arguments").contains(TEST_SECRET));
}

#[test]
#[ignore = "needs root, Docker and Borg"]
fn coverage_names_only_populated_data_volumes_outside_snapshots() {
    let host = DockerTestHost::new();
    host.run_check("backup.coverage")
        .assert_state("skipped/not_configured", "No backup is declared");
    let backup = Backup::create(&host, Program::Borg);
    backup.take_snapshot("now");
    host.write_docker_config(&backup.format_config(""));
    host.run_shell(
        "mkdir notes empty films thumbnails; ln -s source/app linked; echo x | tee notes/a films/a thumbnails/a
         docker run -d --name wiki --restart always -v $PWD/linked:/config -v $PWD/notes:/data -v $PWD/empty:/uploads \
           -v $PWD/films:/movies -v $PWD/thumbnails:/app/cache box",
    );
    let report = host.run_doctor("--only backup.coverage");
    assert_eq!(
        report.list_problems(),
        [host.expand_paths("warn backup.coverage @/notes")],
        "{report}"
    );

    host.run_shell("mv repository unmounted");
    host.run_doctor("--only backup.coverage")
        .find_by_key("backup.coverage", "", "")
        .assert_state("unverified/unavailable", "cannot be read");
    host.run_shell("mv unmounted repository");
    backup.run_program(["", "borg create ::notes-{now} $PWD/notes"]);
    host.run_check("backup.coverage")
        .assert_state("pass", "3 volumes with the snapshots, and reported 0");
}

#[test]
fn backup_config_errors_name_their_cause() {
    for (entry, expected) in [
        ("{id: a}", "exactly one of `restic` and `borg`"),
        ("{id: a, borg: {repository: backups}}", "expected an absolute path"),
        ("{id: a, borg: {repository: /a}}, {id: a, borg: {repository: /b}}", "same id"),
    ] {
        TestEnv::new(&format!("backups: [{entry}]"))
            .run_command("config check")
            .assert_failure(64, expected);
    }
}
