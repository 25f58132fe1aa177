//! The part of Python's literals that a header uses: strings, counts, bools and containers.

use std::fmt::Write;

use crate::pickle::{Kind, Value};

/// A record within a record takes two levels.
pub(super) const MAX_NESTING: usize = 64;

pub(super) fn read(text: &str) -> Option<Value> {
    let mut parser = Parser(text);
    parser.value(0).filter(|_| parser.0.trim_matches([' ', '\n', '\r', '\0']).is_empty())
}

/// What is left of the text.
struct Parser<'a>(&'a str);

impl Parser<'_> {
    fn take(&mut self, token: &str) -> bool {
        self.0.trim_start().strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn value(&mut self, depth: usize) -> Option<Value> {
        if depth > MAX_NESTING {
            None
        } else if self.take("(") {
            self.until(")", |parser| parser.value(depth + 1)).map(Value::tuple)
        } else if self.take("[") {
            self.until("]", |parser| parser.value(depth + 1)).map(Value::list)
        } else if self.take("{") {
            let entry = |parser: &mut Self| {
                let key = parser.value(depth + 1).filter(|_| parser.take(":"))?;
                Some((key, parser.value(depth + 1)?))
            };
            self.until("}", entry).map(Value::dict)
        } else if self.take("True") {
            Some(true.into())
        } else if self.take("False") {
            Some(false.into())
        } else {
            // Python 2 wrote `u'name'` and `10L`.
            self.take("u");
            let quote = ["'", "\""].into_iter().find(|quote| self.take(quote));
            match quote {
                Some(quote) => self.string(quote).map(Value::from),
                None => self.count().map(Value::from),
            }
        }
    }

    fn until<T>(&mut self, end: &str, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.take(end) {
            items.push(item(self)?);
            if !self.take(",") {
                return self.take(end).then_some(items);
            }
        }
        Some(items)
    }

    fn count(&mut self) -> Option<u64> {
        let text = self.0.trim_start();
        let (digits, rest) = text.split_at(text.find(|it: char| !it.is_ascii_digit())?);
        self.0 = rest.strip_prefix('L').unwrap_or(rest);
        digits.parse().ok()
    }

    fn letter(&mut self) -> Option<char> {
        let mut letters = self.0.chars();
        let letter = letters.next();
        self.0 = letters.as_str();
        letter
    }

    fn escaped(&mut self, digits: usize) -> Option<char> {
        let (code, rest) = self.0.split_at_checked(digits)?;
        self.0 = rest;
        char::from_u32(u32::from_str_radix(code, 16).ok()?)
    }

    fn string(&mut self, quote: &str) -> Option<String> {
        let mut text = String::new();
        loop {
            let letter = match self.letter()? {
                '\\' => match self.letter()? {
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    'x' => self.escaped(2)?,
                    'u' => self.escaped(4)?,
                    'U' => self.escaped(8)?,
                    letter @ ('\\' | '\'' | '"') => letter,
                    _ => return None,
                },
                letter if quote.starts_with(letter) => return Some(text),
                letter => letter,
            };
            text.push(letter);
        }
    }
}

/// As ASCII. `value` has only what [`read`] gives.
pub(super) fn write(value: &Value) -> String {
    let items = || Vec::from_iter(value.items().map(|item| write(&item))).join(", ");
    match value.kind() {
        Kind::Tuple if value.items().len() == 1 => format!("({},)", items()),
        Kind::Tuple => format!("({})", items()),
        Kind::List => format!("[{}]", items()),
        Kind::Dict => {
            let entry = |(key, value)| format!("{}: {}, ", write(&key), write(&value));
            format!("{{{}}}", String::from_iter(value.entries().map(entry)))
        }
        Kind::Bool => if value.as_bool() == Some(true) { "True" } else { "False" }.into(),
        Kind::Int => value.as_i128().unwrap_or_default().to_string(),
        _ => {
            let mut text = String::from("'");
            for letter in value.as_str().unwrap_or_default().chars() {
                match letter {
                    ' '..='~' if !matches!(letter, '\\' | '\'') => text.push(letter),
                    _ => write!(text, "\\U{:08x}", u32::from(letter)).expect("a string takes all"),
                }
            }
            text + "'"
        }
    }
}
