//! Reads YAML files. Errors include the line number and never a value, which may be a secret.

pub mod expansion_limit;
pub mod prescan;

use std::{
    fmt,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use regex::Regex;
use serde::de::{self, DeserializeOwned, DeserializeSeed, IgnoredAny};
use serde_path_to_error::Segment;
use serde_yaml::Value;

use self::prescan::prescan;
use super::secret;
use crate::util::{format_bytes, format_root_cause, format_unknown_name, truncate_chars};

/// Enough for about 50,000 proofs.
const MAX_FILE_BYTES: u64 = 8 << 20;

/// An error in a file, with its location.
#[derive(Debug, thiserror::Error)]
#[error("{}{}: {message}", file.display(), line.map(|line| format!(":{line}")).unwrap_or_default())]
pub struct Error {
    pub file: PathBuf,
    /// The 1-based line number.
    pub line: Option<usize>,
    pub message: String,
    /// Whether the only error is a secret reference that this process cannot resolve.
    pub is_unresolved_reference: bool,
}

impl Error {
    /// Creates an error without a line number.
    pub fn new(file: &Path, message: impl Into<String>) -> Self {
        Self {
            file: file.to_owned(),
            line: None,
            message: message.into(),
            is_unresolved_reference: false,
        }
    }

    /// Creates an error at the YAML `path` in `text`, the content of `file`.
    pub fn at_path(file: &Path, text: &str, path: &[PathSegment], message: String) -> Self {
        let formatted_path: String = path.iter().map(PathSegment::to_string).collect();
        let message = match formatted_path.trim_start_matches('.') {
            "" => message,
            formatted_path => format!("{formatted_path}: {message}"),
        };
        Self { line: find_line(text, path), ..Self::new(file, rewrite_message(&message)) }
    }

    fn from_yaml(file: &Path, error: &serde_yaml::Error) -> Self {
        let line = error.location().map(|location| location.line());
        Self { line, ..Self::new(file, rewrite_message(&error.to_string())) }
    }
}

/// Reads a text file in UTF-8, or in UTF-16 with a byte order mark.
pub fn read(file: &Path) -> Result<String, Error> {
    let mut bytes = Vec::new();
    File::open(file)
        .and_then(|reader| reader.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::new(file, format_root_cause(&error)))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::new(file, format!("larger than {}", format_bytes(MAX_FILE_BYTES))));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err(Error::new(file, "not UTF-8 text; save it as UTF-8")),
    }
}

/// Parses `text`, the content of `file`. Returns `None` if it is empty or contains only comments.
pub fn parse<T: DeserializeOwned>(file: &Path, text: &str) -> Result<Option<T>, Error> {
    parse_adjusted(file, text, |_| {})
}

/// Like `parse`, for a file whose values are all strings, even if they look like integers or booleans.
pub fn parse_as_text<T: DeserializeOwned>(file: &Path, text: &str) -> Result<Option<T>, Error> {
    parse_adjusted(file, text, stringify_scalars)
}

fn stringify_scalars(tree: &mut Value) {
    match tree {
        Value::Mapping(map) => map.values_mut().for_each(stringify_scalars),
        Value::Sequence(list) => list.iter_mut().for_each(stringify_scalars),
        Value::Bool(boolean) => *tree = boolean.to_string().into(),
        // A float is left to be rejected, because `1.10` would become `1.1`.
        Value::Number(number) if !number.is_f64() => *tree = number.to_string().into(),
        _ => {}
    }
}

/// Calls `deserialize`, and adds hints to its error.
///
/// `adjust` is called only for a file with merge or `x-` keys, whose scalars have lost their original spelling.
fn parse_adjusted<T: DeserializeOwned>(
    file: &Path,
    text: &str,
    adjust: fn(&mut Value),
) -> Result<Option<T>, Error> {
    deserialize(file, text, adjust).map_err(|mut error| {
        if let Some(line) = find_duplicate_line(text, &error) {
            error.message += "; merge the two entries";
            error.line = Some(line);
        }
        // Text copied from a web page can contain no-break spaces, which look like normal spaces.
        let lines = text.lines().zip(1..).take(error.line.unwrap_or_default());
        let mut nearby_lines = lines.skip(error.line.unwrap_or_default().saturating_sub(2));
        if let Some((_, line)) = nearby_lines.find(|(text, _)| text.contains('\u{a0}')) {
            error.message +=
                &format!("; line {line} has a no-break space, so replace it with a normal space");
        }
        // Inside braces a comma ends a value, so the rest of a password would be shown as a key.
        let error_line = error
            .line
            .and_then(|line| text.lines().nth(line.saturating_sub(1)))
            .unwrap_or_default();
        let unknown_key =
            error.message.split_once("unknown key `").and_then(|(_, rest)| rest.split('`').next());
        if unknown_key.is_some_and(|key| !error_line.contains(&format!("{key}:")))
            && error_line.contains('{')
            && secret::is_sensitive_name(error_line)
        {
            error.message =
                "a key here has no value; put quotes around any secret with a comma in it".into();
        }
        error
    })
}

/// Returns the line of the second key, if `error` reports a duplicate key of a block mapping. The
/// library reports the mapping's first line.
fn find_duplicate_line(text: &str, error: &Error) -> Option<usize> {
    let key = error.message.split_once("duplicate entry with key \"")?.1.strip_suffix('"')?;
    let mut lines = text.lines().zip(1..).skip(error.line?.saturating_sub(1)).peekable();
    let first_line = lines.peek()?.0;
    let indentation = first_line.len() - first_line.trim_start_matches([' ', '-']).len();
    let has_key = |line: &str| {
        line.get(indentation..)
            .and_then(|rest| rest.strip_prefix(key))
            .is_some_and(|rest| rest.starts_with(':'))
    };
    lines.filter(|(line, _)| has_key(line)).map(|(_, line_number)| line_number).nth(1)
}

fn deserialize<T: DeserializeOwned>(
    file: &Path,
    text: &str,
    adjust: fn(&mut Value),
) -> Result<Option<T>, Error> {
    let text = &*prescan(text)
        .map_err(|(line, message)| Error { line: Some(line), ..Error::new(file, message) })?;
    if expansion_limit::exceeds_expansion_limit(text) {
        return Err(Error::new(
            file,
            "YAML aliases expand beyond the size limit; use fewer aliases",
        ));
    }
    let to_error = |error| Error::from_yaml(file, &error);
    let mut tree: Value = serde_yaml::from_str(text).map_err(to_error)?;
    if tree.is_null() {
        return Ok(None);
    }
    if !has_compose_extensions(&tree) {
        drop(tree);
        // Only deserializing from the text preserves the spelling of a secret such as `0123`.
        return serde_yaml::from_str(text).map(Some).map_err(to_error);
    }
    // An anchor may itself contain a merge key, and each pass resolves one level.
    while has_merge(&tree) {
        tree.apply_merge().map_err(to_error)?;
    }
    if let Value::Mapping(root) = &mut tree {
        root.retain(|key, _| !is_extension(key));
    }
    adjust(&mut tree);
    serde_path_to_error::deserialize(tree).map(Some).map_err(|error| {
        let path: Vec<_> = error.path().iter().filter_map(PathSegment::from_segment).collect();
        Error::at_path(file, text, &path, error.inner().to_string())
    })
}

/// Whether the file has merge keys, or the top-level `x-` keys that hold anchors in Compose files.
fn has_compose_extensions(tree: &Value) -> bool {
    has_merge(tree) || tree.as_mapping().is_some_and(|root| root.keys().any(is_extension))
}

fn is_extension(key: &Value) -> bool {
    key.as_str().is_some_and(|key| key.starts_with("x-"))
}

fn has_merge(tree: &Value) -> bool {
    match tree {
        Value::Mapping(map) => map.contains_key("<<") || map.values().any(has_merge),
        Value::Sequence(list) => list.iter().any(has_merge),
        _ => false,
    }
}

/// Rewrites a serde error message for operators. Removes values, because a misplaced value may be a secret.
fn rewrite_message(message: &str) -> String {
    static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
        [
            r" at line \d+ column \d+$| at position \d+$",
            r#"(?s)(invalid (?:type|value): [a-z ]+?) (?:`.*`|".*"[a-z ]*), expected"#,
            r"(?s)unknown (field|variant) `([^:= `]*).*?`, expected (?:one of )?(.*)",
        ]
        .map(|pattern| Regex::new(pattern).expect("the pattern is a constant"))
    });
    let [position, value, unknown] = &*PATTERNS;
    let message = position.replace(message, "");
    let message = value.replace(&message, "$1, expected");
    let message = unknown.replace(&message, |captures: &regex::Captures| {
        let noun = if &captures[1] == "field" { "key" } else { "value" };
        let list_known_names = || captures[3].split('`').skip(1).step_by(2);
        if list_known_names().any(|key| *key == captures[2]) {
            format!("`{}` needs a colon and a space after it", &captures[2])
        } else {
            format_unknown_name(noun, &captures[2], list_known_names())
        }
    });
    let mut message = message.replace("missing field", "missing key");
    if let Some((prefix, _)) = message.split_once("expected struct ") {
        message = format!("{prefix}expected a mapping");
    }
    if message.contains("cannot start any token") || message.contains("tab character") {
        message.push_str("; indent with spaces, not tabs, and quote text that starts with @ or %");
    } else if message.contains("flow mapping") {
        message.push_str("; inside { }, put quotes around URLs and \"${NAME}\"");
    }
    truncate_chars(&mut message, 400);
    message
}

/// One segment of the path from the document root to a value.
#[derive(Clone, Debug)]
pub enum PathSegment {
    Key(String),
    Index(usize),
}

impl PathSegment {
    fn from_segment(segment: &Segment) -> Option<Self> {
        match segment {
            Segment::Seq { index } => Some(Self::Index(*index)),
            Segment::Map { key } | Segment::Enum { variant: key } => Some(key.as_str().into()),
            Segment::Unknown => None,
        }
    }
}

impl From<&str> for PathSegment {
    fn from(key: &str) -> Self {
        Self::Key(key.to_owned())
    }
}

impl fmt::Display for PathSegment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            // Without a space after the colon, the key includes its value, which may be a secret.
            Self::Key(key) => write!(f, ".{}", key.split([':', '=']).next().unwrap_or_default()),
            Self::Index(index) => write!(f, "[{index}]"),
        }
    }
}

/// Returns the line of the value at `path`, or of its deepest existing ancestor.
///
/// The library exposes positions only in errors, so `LineLocator` descends to the value and
/// returns an error there.
fn find_line(text: &str, path: &[PathSegment]) -> Option<usize> {
    let error = LineLocator(path).deserialize(serde_yaml::Deserializer::from_str(text)).err()?;
    error.location().map(|location| location.line())
}

/// Holds the remaining path, and fails at the value where it ends. See `find_line`.
struct LineLocator<'a>(&'a [PathSegment]);

impl<'de> DeserializeSeed<'de> for LineLocator<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> de::Visitor<'de> for LineLocator<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a mapping or a sequence")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        if let [PathSegment::Key(expected_key), rest @ ..] = self.0 {
            while let Some(key) = map.next_key::<String>()? {
                if key == *expected_key {
                    return map.next_value_seed(LineLocator(rest));
                }
                map.next_value::<IgnoredAny>()?;
            }
        }
        Err(de::Error::custom("end of path"))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        if let [PathSegment::Index(index), rest @ ..] = self.0 {
            for _ in 0..*index {
                list.next_element::<IgnoredAny>()?;
            }
            list.next_element_seed(LineLocator(rest))?;
        }
        Err(de::Error::custom("end of path"))
    }
}
