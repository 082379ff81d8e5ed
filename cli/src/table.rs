//! The server's JSON, laid out for reading.

use serde_json::Value;

pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// The members of a list. Anything else has none.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The cells of a list, joined.
pub fn joined(list: &Value, separator: &str) -> String {
    Vec::from_iter(items(list).iter().map(cell)).join(separator)
}

/// A line for each field of `object` that has a value.
pub fn fields(object: &Value) -> String {
    let fields = object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    align(fields.map(|(name, value)| vec![name.clone(), cell(value)]).collect())
}

/// A heading, and a line for each object in `list`.
pub fn rows(list: &Value, columns: &[&str]) -> String {
    let heading = columns.iter().map(|name| name.to_uppercase()).collect();
    let rows =
        items(list).iter().map(|object| columns.iter().map(|name| cell(&object[name])).collect());
    align([heading].into_iter().chain(rows).collect())
}

fn align(rows: Vec<Vec<String>>) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).map(width));
    let lines = rows.iter().map(|row| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  "));
        String::from_iter(cells).trim_end().to_owned() + "\n"
    });
    lines.collect()
}
