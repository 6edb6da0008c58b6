//! A streaming pass over YAML for problems that the deserializer cannot detect or limit.

use std::{
    borrow::Cow,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::LazyLock,
};

use libyaml_safer::{Event, EventData, Parser, ScalarStyle};
use regex::{Captures, Regex};

/// The scanner's run time is quadratic in the depth, and its own limit applies only afterwards.
const MAX_NESTING_DEPTH: usize = 512;
const STANDARD_TAG_PREFIX: &str = "tag:yaml.org,2002:";

/// A 1-based line number and an error message.
pub type PrescanError = (usize, String);

/// Rejects deep nesting, custom tags and values that parse as a comment. Returns `text`
/// with quotes around each integer that is not decimal, so that `0x80070005` is preserved.
///
/// A syntax error ends the pass. The deserializer reports it.
pub fn prescan(text: &str) -> Result<Cow<'_, str>, PrescanError> {
    // `Parser` panics on a tag that ends at a comma, as in `{password: !text, user: a}`.
    static TAG_BEFORE_COMMA: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?-u)[\s\[{,:?]![!-;=-~]*,").expect("the pattern is a constant")
    });
    let parsed_text = TAG_BEFORE_COMMA.replace_all(text, |found: &Captures| {
        let (separator, tag) = found[0].split_at(1);
        separator.to_owned() + &tag.replace(',', " ")
    });
    let mut input = parsed_text.as_bytes();
    let mut parser = Parser::new();
    parser.set_input_string(&mut input);

    let mut depth = 0_usize;
    let mut quoted_text = String::new();
    let mut copied_until = 0;
    let mut line = 1;
    while let Some(Ok(event)) = catch_unwind(AssertUnwindSafe(|| parser.next()))
        .map_err(|_| (line, "invalid YAML".to_owned()))?
    {
        line = event.start_mark.line as usize + 1;
        let range = event.start_mark.index as usize..event.end_mark.index as usize;
        reject_custom_tag(&event).map_err(|message| (line, message))?;
        match &event.data {
            EventData::SequenceStart { .. } | EventData::MappingStart { .. } => depth += 1,
            EventData::SequenceEnd | EventData::MappingEnd => depth = depth.saturating_sub(1),
            EventData::Scalar { value, style: ScalarStyle::Plain, tag: None, .. } => {
                let rest = text.get(range.end..).unwrap_or_default();
                if value.is_empty() && starts_with_unspaced_comment(rest) {
                    return Err((
                        line,
                        "this value starts with #, which makes it a comment; put quotes around it"
                            .into(),
                    ));
                }
                // An anchor is part of the event's range.
                let start = range.end.saturating_sub(value.len());
                if is_non_decimal_integer(value) && text.get(start..range.end) == Some(value) {
                    quoted_text.extend([&text[copied_until..start], "'", value, "'"]);
                    copied_until = range.end;
                }
            }
            _ => {}
        }
        if depth > MAX_NESTING_DEPTH {
            return Err((
                line,
                format!("recursion limit exceeded: values nest deeper than {MAX_NESTING_DEPTH}"),
            ));
        }
    }
    Ok(if copied_until == 0 { text.into() } else { (quoted_text + &text[copied_until..]).into() })
}

/// Rejects any tag outside the YAML standard. The deserializer would drop the tag of
/// `!secret NAME`, and use `NAME` as the secret.
fn reject_custom_tag(event: &Event) -> Result<(), String> {
    match &event.data {
        EventData::Scalar { tag: Some(tag), .. }
        | EventData::SequenceStart { tag: Some(tag), .. }
        | EventData::MappingStart { tag: Some(tag), .. }
            if !tag.starts_with(STANDARD_TAG_PREFIX) =>
        {
            // The tag is not shown, because it may be a password that starts with `!`.
            Err("YAML tags such as !secret are not supported; write ${NAME} or ${file:PATH} for a secret, and put quotes around text that starts with !".into())
        }
        _ => Ok(()),
    }
}

/// Whether `rest_of_file` starts with `#text`. A real comment has a space after the `#`.
fn starts_with_unspaced_comment(rest_of_file: &str) -> bool {
    let comment = rest_of_file
        .strip_prefix(' ')
        .and_then(|rest| rest.trim_start_matches(' ').strip_prefix('#'));
    comment.is_some_and(|comment| comment.starts_with(|character: char| !character.is_whitespace()))
}

fn is_non_decimal_integer(scalar: &str) -> bool {
    let unsigned = scalar.strip_prefix(['+', '-']).unwrap_or(scalar);
    let has_radix = |(prefix, radix): (&str, u32)| {
        unsigned
            .strip_prefix(prefix)
            .is_some_and(|digits| u128::from_str_radix(digits, radix).is_ok())
    };
    [("0x", 16), ("0o", 8), ("0b", 2)].into_iter().any(has_radix)
        || (scalar.starts_with('+') && unsigned.parse::<u128>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prescan_non_decimal_integer_adds_quotes() {
        let text = "é: [0x1F, 31, +49, &a 0o7]\r\nb: |\n  0x1F\nc: 0xZ\n";
        let expected = "é: ['0x1F', 31, '+49', &a '0o7']\r\nb: |\n  0x1F\nc: 0xZ\n";
        assert_eq!(prescan(text).unwrap(), expected);
    }

    #[test]
    fn prescan_comment_or_standard_tag_returns_input() {
        for text in [
            "a: # comment\n",
            "a: #comment\n  b: 1\n",
            "a: 1 #comment\n",
            "a:\n#b: 1\n",
            "a: !!str 1",
        ] {
            assert_eq!(prescan(text).unwrap(), text);
        }
    }

    #[test]
    fn prescan_ambiguous_value_fails_with_line() {
        for text in ["a: 1\nb: #hunter2\n", "a: 1\nb: !secret name\n", "a: 1\nb: !hunter2\n"] {
            let (line, message) = prescan(text).unwrap_err();
            assert_eq!(line, 2, "{text}");
            assert!(message.contains("quotes") && !message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn prescan_quoted_brackets_do_not_affect_depth() {
        let (_, message) = prescan(&format!("a: {}", r#"["]","#.repeat(40_000))).unwrap_err();
        assert!(message.contains("nest deeper"), "{message}");
        assert!(prescan(&format!("a: '{}'", "[".repeat(1000))).is_ok());
    }
}
