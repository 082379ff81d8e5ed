//! Stored records: JSON objects that carry the number of their format.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A type that is stored.
pub trait Versioned: Serialize + DeserializeOwned {
    /// Raised whenever an older Quickmatch would misread the record.
    const FORMAT: u32;

    /// The bytes to store.
    fn encode(&self) -> io::Result<Vec<u8>> {
        Ok(serde_json::to_vec(&Envelope { format: Self::FORMAT, record: self })?)
    }

    /// Reads what [`Self::encode`] wrote. Errors call the record `name`.
    fn decode(bytes: &[u8], name: &str) -> io::Result<Self> {
        let damaged = |error| io::Error::other(format!("{name} is damaged: {error}"));
        let header: Envelope<Unread> = serde_json::from_slice(bytes).map_err(damaged)?;
        check_format(name, header.format.into(), Self::FORMAT.into())?;
        serde_json::from_slice(bytes).map_err(damaged)
    }

    /// The same two, for a record inside another.
    fn to_value(&self) -> io::Result<Value> {
        Ok(serde_json::to_value(Envelope { format: Self::FORMAT, record: self })?)
    }

    fn from_value(value: &Value, name: &str) -> io::Result<Self> {
        Self::decode(&serde_json::to_vec(value)?, name)
    }
}

/// Refuses data in a format other than the one `known`.
pub fn check_format(name: &str, found: u64, known: u64) -> io::Result<()> {
    if found == known {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "{name} is in format {found}, and this version of Quickmatch reads format {known}"
    )))
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    #[serde(flatten)]
    record: T,
}

#[derive(Deserialize)]
struct Unread {}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::account::Account;
    use crate::byways::Stored;
    use crate::cluster::Member;
    use crate::function::{Family, Function};
    use crate::layers::Layer;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Note {
        text: String,
    }

    impl Versioned for Note {
        const FORMAT: u32 = 1;
    }

    #[test]
    fn a_record_is_read_back() {
        let note = Note { text: "hello".into() };
        assert_eq!(Note::decode(&note.encode().unwrap(), "note").unwrap(), note);
    }

    #[test]
    fn no_field_of_a_record_of_format_1_is_lost() {
        fn again<T: Versioned>(record: &str) -> Value {
            T::decode(record.as_bytes(), "it").unwrap().to_value().unwrap()
        }
        let stored: BTreeMap<String, String> =
            serde_json::from_str(include_str!("../fixtures/v1/etcd.json")).unwrap();
        for (key, record) in &stored {
            let again = match Vec::from_iter(key.split('/'))[1..] {
                ["accounts", _] => again::<Account>(record),
                ["byways", _, _] => again::<Stored>(record),
                ["functions", _, _] => again::<Family>(record),
                ["functions", _, _, _] => again::<Function>(record),
                ["layers", _, _] => again::<Layer>(record),
                ["nodes", "live", _] => again::<Member>(record),
                // A node compares all of the one, and the other is empty.
                ["identity"] | ["nodes", "drained", _] => continue,
                _ => panic!("{key} is of no known kind"),
            };
            assert_eq!(again, serde_json::from_str::<Value>(record).unwrap(), "{key}");
        }
    }

    #[test]
    fn a_newer_format_is_refused_by_name_whatever_its_shape() {
        let error = Note::decode(br#"{"format":2,"text":[]}"#, "note").unwrap_err();
        assert!(error.to_string().starts_with("note is in format 2"), "{error}");
    }
}
