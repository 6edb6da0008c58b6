//! Reads the systemd journal through `journalctl -o json`.

use std::{
    borrow::Cow,
    fmt,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use jiff::Timestamp;
use nix::unistd::{AccessFlags, eaccess};
use serde::{
    Deserialize, Deserializer,
    de::{self, SeqAccess, Visitor},
};
use serde_json::Value;

use super::{LogReadError, MAX_RECORD_BYTES, READ_BUFFER_BYTES};
use crate::{
    eventlog::{
        EventAggregator, SCORING_WINDOW,
        boots::{BOOT_MARKER_SOURCES, BootMarker},
        builtin_rules,
        event::{Event, EventLevel},
    },
    system::host_root,
    util::format_root_cause,
};

const JOURNAL_DIRECTORIES: [&str; 2] = ["/var/log/journal", "/run/log/journal"];
/// The `journalctl` hint about missing permissions has three lines.
const STDERR_LINE_COUNT: usize = 4;
const OUTPUT_FIELDS_ARGUMENT: &str = "--output-fields=MESSAGE,PRIORITY,SYSLOG_IDENTIFIER,_COMM,_HOSTNAME,_UID,_PID,_TRANSPORT,CONTAINER_ID";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "SCREAMING_SNAKE_CASE", bound(deserialize = "'de: 'a"))]
pub(super) struct JournalEntry<'a> {
    #[serde(rename = "__REALTIME_TIMESTAMP")]
    timestamp: Field<'a>,
    #[serde(rename = "__CURSOR")]
    cursor: Field<'a>,
    #[serde(rename = "_BOOT_ID")]
    boot: Field<'a>,
    #[serde(rename = "_HOSTNAME")]
    host: Field<'a>,
    #[serde(rename = "_COMM")]
    command: Field<'a>,
    #[serde(rename = "_UID")]
    uid: Field<'a>,
    #[serde(rename = "_PID")]
    pid: Field<'a>,
    #[serde(rename = "_TRANSPORT")]
    transport: Field<'a>,
    syslog_identifier: Field<'a>,
    container_id: Field<'a>,
    priority: Field<'a>,
    message: Field<'a>,
}

/// A journal field. Its JSON value is a string, an array of bytes, an array of values, or null.
#[derive(Default)]
struct Field<'a>(Cow<'a, str>);

/// The result of reading the local journal.
pub enum JournalReadResult {
    /// The journal was read to its end or until the deadline.
    Success {
        /// The cursor of the last entry, if any entry was read.
        cursor: Option<String>,
        /// Whether the end of the journal was reached.
        is_complete: bool,
    },
    /// There is no journal.
    NotFound,
    /// A journal exists, but `journalctl` is not installed.
    JournalctlMissing,
    /// The process lacks permission to read some journal files.
    PermissionDenied,
    /// `journalctl` failed with this message.
    Failed(String),
}

/// Whether the first line of `prefix` is a journal entry.
pub(super) fn starts_with_entry(prefix: &[u8]) -> bool {
    let line = prefix.split(|&byte| byte == b'\n').next().unwrap_or_default();
    String::from_utf8_lossy(line).contains("\"__REALTIME_TIMESTAMP\"")
}

/// Adds entries while `should_continue` returns true. Returns the last entry's cursor, and whether
/// the end of the input was reached.
pub(super) fn read_lines(
    mut text: impl BufRead,
    aggregator: &mut EventAggregator,
    should_continue: impl Fn() -> bool,
) -> io::Result<(String, bool)> {
    let mut line_buffer = Vec::new();
    let mut cursor = String::new();
    let mut add_line = |line: &[u8]| {
        // `-- No entries --` and the like.
        if line.trim_ascii().is_empty() || line.starts_with(b"-- ") {
            return;
        }
        let added = sonic_rs::from_slice::<JournalEntry>(line).ok().and_then(|entry| {
            entry.cursor.0.as_ref().clone_into(&mut cursor);
            entry.add_to(aggregator)
        });
        aggregator.summary.corrupt_count += u64::from(added.is_none());
    };
    while should_continue() {
        // Parse in place: copying each line out of the buffer would take 10% of the run time.
        let buffer = text.fill_buf()?;
        if let Some(end) = memchr::memchr(b'\n', buffer) {
            add_line(&buffer[..end]);
            text.consume(end + 1);
            continue;
        }
        line_buffer.clear();
        if text.by_ref().take(MAX_RECORD_BYTES as u64).read_until(b'\n', &mut line_buffer)? == 0 {
            return Ok((cursor, true));
        } else if line_buffer.len() == MAX_RECORD_BYTES {
            text.skip_until(b'\n')?;
        }
        add_line(&line_buffer);
    }
    Ok((cursor, false))
}

/// Reads a binary journal file, which requires `journalctl`.
pub(super) fn read_journal_file(
    path: &Path,
    aggregator: &mut EventAggregator,
) -> Result<(), LogReadError> {
    // `journalctl --file` treats the path as a glob pattern.
    let escaped_path: String = path
        .to_string_lossy()
        .chars()
        .flat_map(|c| "*?[\\".contains(c).then_some('\\').into_iter().chain([c]))
        .collect();
    match run_journalctl(
        Command::new("journalctl").arg(format!("--file={escaped_path}")),
        aggregator,
        || true,
    ) {
        Ok(JournalctlOutput { stderr, .. })
            if aggregator.summary.record_count == 0 && !stderr.is_empty() =>
        {
            Err(LogReadError::Other(stderr))
        }
        Ok(JournalctlOutput { stderr, .. }) => {
            aggregator.summary.corrupt_count += u64::from(!stderr.is_empty());
            Ok(())
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Err(LogReadError::Other(
            "the file is a journal file, and `journalctl` is not installed".into(),
        )),
        Err(error) => Err(error.into()),
    }
}

/// Adds the entries after `cursor` from the local journal, or from the journal in `directory`.
pub fn read_local_journal(
    directory: Option<&Path>,
    cursor: Option<&str>,
    aggregator: &mut EventAggregator,
    deadline: Instant,
) -> JournalReadResult {
    let files = list_journal_paths(
        directory.map_or(JOURNAL_DIRECTORIES.map(host_root::resolve).into(), |directory| {
            vec![directory.into()]
        }),
    );
    // Without full read permission, `journalctl` shows a partial log that appears to have no
    // errors.
    if files.iter().any(|file| eaccess(file, AccessFlags::R_OK) == Err(nix::Error::EACCES)) {
        return JournalReadResult::PermissionDenied;
    }
    let has_journal = files.iter().any(|file| file.is_file());
    let not_installed_result = if has_journal {
        JournalReadResult::JournalctlMissing
    } else {
        JournalReadResult::NotFound
    };
    // A configured `directory` is a path of this process, not of the host.
    let command = match directory {
        Some(_) => Ok(Command::new("journalctl")),
        None => host_root::build_command("journalctl"),
    };
    let Ok(mut command) = command else { return not_installed_result };
    command.args(directory.map(|directory| format!("--directory={}", directory.display()))).arg(
        match cursor {
            Some(cursor) => format!("--after-cursor={cursor}"),
            None => format!("--since=@{}", (aggregator.now - SCORING_WINDOW).as_second()),
        },
    );
    // Otherwise the cursor would advance past entries after `now`, which are not counted.
    command.arg(format!(
        "--until=@{}.{:06}",
        aggregator.now.as_second(),
        aggregator.now.subsec_microsecond()
    ));
    if let Some(sources) = builtin_rules::list_any_level_sources(aggregator.get_user_rules()) {
        let sources = sources.into_iter().chain(BOOT_MARKER_SOURCES);
        command
            .args((0..=3).map(|priority| format!("PRIORITY={priority}")))
            .arg("+")
            .args(sources.map(|source| format!("SYSLOG_IDENTIFIER={source}")));
    }
    match run_journalctl(&mut command, aggregator, || Instant::now() < deadline) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => not_installed_result,
        Err(error) => JournalReadResult::Failed(format_root_cause(&error)),
        Ok(JournalctlOutput { stderr, .. })
            if stderr.contains("not seeing messages")
                || stderr.contains("insufficient permissions") =>
        {
            JournalReadResult::PermissionDenied
        }
        Ok(JournalctlOutput { cursor, .. }) if cursor.is_empty() && !has_journal => {
            JournalReadResult::NotFound
        }
        Ok(JournalctlOutput { has_failed: true, stderr, .. }) => JournalReadResult::Failed(stderr),
        Ok(JournalctlOutput { cursor, is_complete, .. }) => JournalReadResult::Success {
            cursor: Some(cursor).filter(|cursor| !cursor.is_empty()),
            is_complete,
        },
    }
}

/// Returns the directories in `paths`, and the subdirectories and journal files up to two levels
/// below.
fn list_journal_paths(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    let list_children = |directories: &[PathBuf]| -> Vec<_> {
        directories
            .iter()
            .flat_map(|directory| directory.read_dir().into_iter().flatten().flatten())
            .map(|entry| entry.path())
            .collect()
    };
    let children = list_children(&paths);
    paths.extend(list_children(&children).into_iter().chain(children));
    paths.retain(|path| {
        path.is_dir()
            || path
                .extension()
                .is_some_and(|extension| extension == "journal" || extension == "journal~")
    });
    paths
}

/// The result of one `journalctl` run.
struct JournalctlOutput {
    /// The cursor of the last entry, or empty.
    cursor: String,
    /// Whether stdout was read to the end.
    is_complete: bool,
    has_failed: bool,
    /// The last lines of stderr, or the exit status if a failed run wrote none.
    stderr: String,
}

fn run_journalctl(
    command: &mut Command,
    aggregator: &mut EventAggregator,
    should_continue: impl Fn() -> bool,
) -> io::Result<JournalctlOutput> {
    let mut stderr_file = tempfile::tempfile().or_else(|_| tempfile::tempfile_in("/dev/shm"))?;
    command
        .args(["--output=json", "--all", "--no-pager", OUTPUT_FIELDS_ARGUMENT])
        .env("LC_ALL", "C");
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(stderr_file.try_clone()?)
        .spawn()?;
    let output = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    // Dropping the pipe terminates `journalctl` if it is still running.
    let read_result = read_lines(
        BufReader::with_capacity(READ_BUFFER_BYTES, output),
        aggregator,
        should_continue,
    );
    let status = child.wait()?;
    io::Seek::rewind(&mut stderr_file)?;
    let lines: Vec<_> = BufReader::new(stderr_file).lines().collect::<Result<_, _>>()?;
    let (cursor, is_complete) = read_result?;
    // Per-file warnings come first, and the fatal error comes last.
    let mut stderr = lines[lines.len().saturating_sub(STDERR_LINE_COUNT)..].join(" ");
    let has_failed = (is_complete && !status.success()) || stderr.contains("Failed");
    if has_failed && stderr.is_empty() {
        stderr = status.to_string();
    }
    Ok(JournalctlOutput { cursor, is_complete, has_failed, stderr })
}

impl JournalEntry<'_> {
    /// Adds the entry to `aggregator`. Returns `None` if its timestamp is invalid.
    pub fn add_to(&self, aggregator: &mut EventAggregator) -> Option<()> {
        let timestamp = Timestamp::from_microsecond(self.timestamp.0.parse().ok()?).ok()?;
        let mut source_candidates = [&self.syslog_identifier, &self.command, &self.transport]
            .into_iter()
            .map(|field| &*field.0);
        let source = if self.container_id.0.is_empty() {
            source_candidates.find(|name| !name.is_empty()).unwrap_or("unknown")
        } else {
            "container"
        };
        let message = &*self.message.0;
        let level = EventLevel::from_syslog_priority(self.priority.0.parse().unwrap_or(6));
        aggregator.select_part(if self.boot.0.is_empty() { &self.host.0 } else { &self.boot.0 });
        aggregator.count_record(timestamp, &self.host.0);
        let local_time = aggregator.to_local_time(timestamp);
        if local_time <= aggregator.now && !self.boot.0.is_empty() {
            // Root also has a per-user systemd instance.
            let is_user_session = !matches!(&*self.uid.0, "" | "0")
                || (source == "systemd" && !matches!(&*self.pid.0, "" | "1"));
            aggregator.summary.boots.record_marker(
                &self.boot.0,
                &BootMarker { timestamp: local_time, source, message, level, is_user_session },
            );
        }
        let record_id = if self.cursor.0.is_empty() {
            &format!("{timestamp} {message}")
        } else {
            &*self.cursor.0
        };
        aggregator.add_event(&Event {
            timestamp,
            source,
            event_id: None,
            level,
            text: message.lines().next().unwrap_or_default(),
            record_id,
        });
        Some(())
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Field<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(FieldVisitor).map(Self)
    }
}

struct FieldVisitor;

impl<'de> Visitor<'de> for FieldVisitor {
    type Value = Cow<'de, str>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a journal field")
    }

    fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<Self::Value, E> {
        Ok(text.into())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        Ok(text.to_owned().into())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self::Value, E> {
        Ok(number.to_string().into())
    }

    fn visit_unit<E: de::Error>(self) -> Result<Self::Value, E> {
        Ok("".into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
        let list = Vec::<Value>::deserialize(de::value::SeqAccessDeserializer::new(list))?;
        let decode_bytes = |list: &[Value]| {
            String::from_utf8_lossy(
                &list
                    .iter()
                    .filter_map(|value| value.as_u64()?.try_into().ok())
                    .collect::<Vec<u8>>(),
            )
            .into_owned()
        };
        Ok(match list.first() {
            Some(Value::String(first)) => first.clone(),
            Some(Value::Array(first)) => decode_bytes(first),
            _ => decode_bytes(&list),
        }
        .into())
    }
}
