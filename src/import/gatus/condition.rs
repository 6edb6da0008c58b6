//! Parses a Gatus condition, such as `len([BODY].data) < 5`.

use std::time::Duration;

use crate::import::json_path::convert_to_pointer;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operator {
    Equal,
    NotEqual,
    AtMost,
    AtLeast,
    Above,
    Below,
}

/// The value that a condition tests.
#[derive(Debug, PartialEq)]
pub(super) enum Subject {
    Status,
    ResponseTime,
    Connected,
    DnsRcode,
    CertificateExpiration,
    /// The value at this JSON pointer, or the whole body if it is empty.
    Body(String),
    /// `len` of a `Body`.
    Length(String),
    /// `has` of a `Body`.
    Existence(String),
}

#[derive(Debug, PartialEq)]
pub(super) struct Condition<'a> {
    pub subject: Subject,
    pub operator: Operator,
    /// A literal, `any(…)` or `pat(…)`.
    pub operand: &'a str,
}

impl<'a> Condition<'a> {
    /// Returns `None` unless `text` compares one supported placeholder with a constant.
    pub fn parse(text: &'a str) -> Option<Self> {
        use Operator::{Above, AtLeast, AtMost, Below, Equal, NotEqual};
        // In Gatus's order of precedence, each with its equivalent for swapped sides.
        const OPERATORS: [(&str, Operator, Operator); 6] = [
            (" == ", Equal, Equal),
            (" != ", NotEqual, NotEqual),
            (" <= ", AtMost, AtLeast),
            (" >= ", AtLeast, AtMost),
            (" > ", Above, Below),
            (" < ", Below, Above),
        ];
        let ((left, right), operator, swapped_operator) =
            OPERATORS.into_iter().find_map(|(symbol, operator, swapped)| {
                Some((text.split_once(symbol)?, operator, swapped))
            })?;
        let [left, right] = [left.trim(), right.trim()];
        let condition = match (parse_subject(left), parse_subject(right)) {
            (Some(subject), None) => Self { subject, operator, operand: right },
            (None, Some(subject)) => Self { subject, operator: swapped_operator, operand: left },
            _ => return None,
        };
        Some(condition).filter(|condition| !condition.operand.contains("${"))
    }

    /// Returns the argument of `pat`.
    pub fn get_glob(&self) -> Option<&'a str> {
        strip_call(self.operand, "pat")
    }

    /// Returns the arguments of `any`, or else the operand.
    pub fn list_alternatives(&self) -> Vec<&'a str> {
        strip_call(self.operand, "any")
            .map_or(vec![self.operand], |list| list.split(',').map(str::trim).collect())
    }

    /// Returns the operand as a duration. A number is in milliseconds.
    pub fn get_duration(&self) -> Option<Duration> {
        self.operand
            .parse()
            .map(Duration::from_millis)
            .ok()
            .or_else(|| humantime::parse_duration(self.operand).ok())
    }

    /// Returns the value that a boolean subject must have.
    pub fn get_expected_bool(&self) -> Option<bool> {
        let operand: bool = self.operand.parse().ok()?;
        match self.operator {
            Operator::Equal => Some(operand),
            Operator::NotEqual => Some(!operand),
            _ => None,
        }
    }

    /// Returns a predicate on an integer subject, or `None` if the operand is invalid.
    pub fn build_predicate(&self) -> Option<impl Fn(u16) -> bool + use<>> {
        let pattern = self.get_glob().map(glob::Pattern::new).transpose().ok()?;
        let numbers: Vec<i64> = match pattern {
            Some(_) => Vec::new(),
            None => self
                .list_alternatives()
                .iter()
                .map(|text| text.parse().ok())
                .collect::<Option<_>>()?,
        };
        let operator = self.operator;
        Some(move |value: u16| {
            let is_equal = numbers.contains(&value.into())
                || pattern.as_ref().is_some_and(|pattern| pattern.matches(&value.to_string()));
            let ordering = i64::from(value).cmp(numbers.first().unwrap_or(&0));
            match operator {
                Operator::Equal => is_equal,
                Operator::NotEqual => !is_equal,
                Operator::AtMost => ordering.is_le(),
                Operator::AtLeast => ordering.is_ge(),
                Operator::Above => ordering.is_gt(),
                Operator::Below => ordering.is_lt(),
            }
        })
    }
}

fn strip_call<'a>(text: &'a str, function: &str) -> Option<&'a str> {
    text.strip_prefix(function)?.strip_prefix('(')?.strip_suffix(')')
}

fn parse_subject(text: &str) -> Option<Subject> {
    let parse_body = |text: &str| {
        let (_, path) = text
            .split_at_checked("[BODY]".len())
            .filter(|(name, _)| name.eq_ignore_ascii_case("[BODY]"))?;
        convert_to_pointer(path)
    };
    Some(match &*text.to_uppercase() {
        "[STATUS]" => Subject::Status,
        "[RESPONSE_TIME]" => Subject::ResponseTime,
        "[CONNECTED]" => Subject::Connected,
        "[DNS_RCODE]" => Subject::DnsRcode,
        "[CERTIFICATE_EXPIRATION]" => Subject::CertificateExpiration,
        _ => match (strip_call(text, "len"), strip_call(text, "has")) {
            (Some(argument), _) => Subject::Length(parse_body(argument)?),
            (_, Some(argument)) => Subject::Existence(parse_body(argument)?),
            (None, None) => Subject::Body(parse_body(text)?),
        },
    })
}

/// Converts the argument of `pat` to an unanchored regular expression.
pub(super) fn convert_glob(glob: &str) -> String {
    let mut pattern = String::new();
    let mut characters = glob.chars();
    while let Some(character) = characters.next() {
        match character {
            '*' => pattern.push_str(".*"),
            '?' => pattern.push('.'),
            '[' => {
                let class: String =
                    characters.by_ref().take_while(|&character| character != ']').collect();
                pattern.extend(["[", &class, "]"]);
            }
            '\\' => pattern.push_str(&regex::escape(&String::from_iter(characters.next()))),
            _ => pattern.push_str(&regex::escape(&character.to_string())),
        }
    }
    pattern
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn parse_swapped_sides_and_any_letter_case_are_normalized() {
        let expected = Condition {
            subject: Subject::Length("/a/0".into()),
            operator: Operator::Above,
            operand: "5",
        };
        assert_eq!(Condition::parse("5 < len([body].a[0])"), Some(expected));
    }

    #[test]
    fn parse_unsupported_condition_returns_none() {
        for text in
            ["[STATUS]==200", "[IP] == 1.1.1.1", "[BODY].a == [BODY].b", "[BODY] == ${A}", "1 == 1"]
        {
            assert_eq!(Condition::parse(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::build_proptest_config())]

        #[test]
        fn convert_glob_matches_like_the_glob(glob in "(\\*?([ab.?]|\\[a-b\\])){0,5}", text in "[ab.c]{0,6}") {
            let pattern = regex::Regex::new(&format!("^{}$", convert_glob(&glob))).unwrap();
            prop_assert_eq!(pattern.is_match(&text), glob::Pattern::new(&glob).unwrap().matches(&text));
        }
    }
}
