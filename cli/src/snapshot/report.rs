//! The server's replies about templates, laid out for reading.

use std::fmt::Write;

use indicatif::BinaryBytes;
use serde_json::{Value, json};

use crate::table::{self, cell, items};

/// The most ranges that are shown for one part.
const RANGES: usize = 8;

pub fn stored(template: &Value) -> String {
    format!("Stored {}\n{}", cell(&template["name"]), note(template))
}

pub fn exported(reply: &Value) -> String {
    let (mem, state) = (size(&reply["mem_bytes"]), size(&reply["state_bytes"]));
    format!("Wrote {mem} of memory and {state} of state\n{}", note(&reply["template"]))
}

pub fn transfer(reply: &Value) -> String {
    let (name, moved, all) =
        (cell(&reply["template"]["name"]), size(&reply["moved_bytes"]), size(&reply["bytes"]));
    format!("{name}: moved {moved} of {all}")
}

pub fn collected(reply: &Value) -> String {
    format!("Freed {}, and kept {}", size(&reply["freed_bytes"]), size(&reply["kept_bytes"]))
}

pub fn census(reply: &Value) -> String {
    let row = |name: String, tally: &Value| {
        let [bytes, shared, unique, zero, hot] =
            ["bytes", "shared_bytes", "unique_bytes", "zero_bytes", "hot_bytes"]
                .map(|key| size(&tally[key]));
        json!({"part": name, "tier": name, "medium": tally["medium"], "error": tally["error"],
            "bytes": bytes, "shared": shared, "unique": unique, "zero": zero, "hot": hot})
    };
    let parts =
        reply["parts"].as_object().into_iter().flatten().map(|(name, it)| row(name.clone(), it));
    let parts = parts.chain([row("total".into(), &reply["total"])]).collect();
    let tiers = items(&reply["tiers"]).iter().map(|tier| row(cell(&tier["name"]), tier)).collect();
    let mut template = reply["template"].clone();
    template.as_object_mut().map(|fields| fields.remove("pages"));
    [
        table::fields(&template),
        table::rows(&parts, &["part", "bytes", "shared", "unique", "zero", "hot"]),
        table::rows(&tiers, &["tier", "medium", "bytes", "shared", "unique", "hot", "error"]),
    ]
    .join("\n")
}

pub fn difference(reply: &Value) -> String {
    if reply["identical"] == true {
        return "They are identical".into();
    }
    let parts = reply["parts"].as_object().into_iter().flatten().map(|(name, part)| {
        let ranges = items(&part["ranges"]);
        let hex = |range: &Value| [0, 1].map(|end| format!("{:#x}", range[end].as_u64().unwrap_or(0))).join("-");
        let shown = ranges.iter().take(RANGES).map(hex).chain((ranges.len() > RANGES).then(|| "...".into()));
        json!({"part": name, "first": size(&part["first_bytes"]), "second": size(&part["second_bytes"]),
            "changed": size(&part["changed_bytes"]), "at": Vec::from_iter(shown).join(" ")})
    });
    table::rows(&parts.collect(), &["part", "first", "second", "changed", "at"])
}

pub fn verdict(reply: &Value) -> String {
    let (damaged, mut text) = (items(&reply["damaged"]), String::new());
    for damage in damaged {
        let outcome = if damage["repaired"] == true {
            "It has been repaired"
        } else {
            "No other copy could mend it"
        };
        _ = writeln!(
            text,
            "{} is damaged: {}. {outcome}",
            cell(&damage["name"]),
            cell(&damage["error"])
        );
    }
    _ = write!(text, "Templates verified: {}", reply["templates"]);
    if !damaged.is_empty() || reply["damaged_pages"] != 0 {
        _ = write!(
            text,
            ". Damaged: {}. Pages newly found wrong: {}",
            damaged.len(),
            reply["damaged_pages"]
        );
    }
    text
}

fn note(template: &Value) -> &str {
    template["note"].as_str().unwrap_or_default()
}

fn size(bytes: &Value) -> String {
    bytes.as_u64().map_or_else(|| cell(bytes), |bytes| BinaryBytes(bytes).to_string())
}
