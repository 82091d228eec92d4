//! Finds the document in a line of JSON.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;

use super::{DocumentKind, TextOptions};

/// The document in `line`, which `scratch` comes to hold.
pub(super) fn document<'a>(
    line: &str,
    options: &TextOptions,
    scratch: &'a mut String,
) -> Result<&'a str, String> {
    let column = options.column();
    if options.kind == DocumentKind::Conversation {
        let messages = &record(line, column)?[column];
        if !messages.is_array() {
            return Err(no_messages(column, messages));
        }
        // A template prints keys in their order, which only the line itself has.
        line.clone_into(scratch);
        return Ok(scratch);
    }
    let mut parser = serde_json::Deserializer::from_str(line);
    match parser
        .deserialize_map(Record { column, text: scratch })
        .and_then(|found| parser.end().map(|()| found))
    {
        Ok(true) => Ok(scratch),
        // The slower parse can say what is wrong.
        _ => Err(no_text(column, &record(line, column)?[column])),
    }
}

/// The object in `line`, provided that it has `column`.
fn record(line: &str, column: &str) -> Result<Value, String> {
    let remedy = "each line must be one whole JSON object";
    let value = serde_json::from_str(line.trim_ascii_end()).map_err(|cause| {
        format!("it is not JSON ({}); {remedy}", cause.to_string().replace("line 1 column", "byte"))
    })?;
    match &value {
        Value::Object(record) if record.contains_key(column) => Ok(value),
        Value::Object(record) => {
            let keys: Vec<_> = record.keys().take(20).map(String::as_str).collect();
            Err(format!("it has no `{column}`; choose one of its keys ({}) with `column`", keys.join(", ")))
        }
        other => Err(format!("it is {}; {remedy}", kind_of(other))),
    }
}

fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "text",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}

/// What is wrong with a column that holds `value` in place of text.
pub(super) fn no_text(column: &str, value: &Value) -> String {
    match value {
        Value::String(_) => format!("it has `{column}` twice"),
        _ if value[0].is_object() => {
            format!("its `{column}` is a list of objects; read conversations with `chat`")
        }
        _ => format!("its `{column}` is {}, not text", kind_of(value)),
    }
}

/// What is wrong with a column that holds `value` in place of messages.
pub(super) fn no_messages(column: &str, value: &Value) -> String {
    format!("its `{column}` is {}, not a list of messages", kind_of(value))
}

/// Copies the text of an object's `column`, and passes over its other values. It gives whether there was any.
struct Record<'a> {
    column: &'a str,
    text: &'a mut String,
}

impl<'de> Visitor<'de> for Record<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<bool, A::Error> {
        let mut is_found = false;
        while let Some(is_column) = map.next_key_seed(WithText(|key: &str| key == self.column))? {
            if is_column {
                map.next_value_seed(WithText(|text: &str| text.clone_into(self.text)))?;
                is_found = true;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(is_found)
    }
}

/// Shows a string to a function, without allocating it.
struct WithText<F>(F);

impl<'de, T, F: FnOnce(&str) -> T> DeserializeSeed<'de> for WithText<F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<T, D::Error> {
        parser.deserialize_str(self)
    }
}

impl<T, F: FnOnce(&str) -> T> Visitor<'_> for WithText<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text")
    }

    fn visit_str<E>(self, text: &str) -> Result<T, E> {
        Ok(self.0(text))
    }
}
