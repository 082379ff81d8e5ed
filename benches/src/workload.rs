//! The functions that are measured.

use std::io::{Cursor, Write};

use serde_json::{Value, json};
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

pub const HELLO: Function = Function(include_str!("../workloads/hello.py"));
pub const NEIGHBOUR: Function = Function(include_str!("../workloads/neighbour.py"));

/// The source of a Python function.
#[derive(Clone, Copy)]
pub struct Function(pub &'static str);

impl Function {
    pub const FILE: &str = "app.py";
    pub const HANDLER: &str = "app.handler";

    pub fn zip(self) -> anyhow::Result<Vec<u8>> {
        let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
        zip.start_file(Self::FILE, SimpleFileOptions::default())?;
        zip.write_all(self.0.as_bytes())?;
        Ok(zip.finish()?.into_inner())
    }
}

/// An event for [`HELLO`], and the only right answer to it.
pub struct Greeting {
    pub event: Vec<u8>,
    answer: Value,
}

impl Greeting {
    /// The input on which working sets are learnt. It is never measured.
    pub fn for_learning() -> Self {
        Self::to("learner")
    }

    /// An input to measure. Each differs, so that a stale reply is a wrong one.
    pub fn numbered(number: usize) -> Self {
        Self::to(&format!("visitor number {number}"))
    }

    pub fn check(&self, reply: &[u8]) -> anyhow::Result<()> {
        let right = serde_json::from_slice::<Value>(reply).is_ok_and(|reply| reply == self.answer);
        anyhow::ensure!(right, "wanted {}, got {:?}", self.answer, String::from_utf8_lossy(reply));
        Ok(())
    }

    fn to(name: &str) -> Self {
        let event = json!({ "name": name }).to_string().into_bytes();
        Self { event, answer: json!({ "message": format!("Hello, {name}!") }) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reply_to_another_event_is_wrong() {
        let reply = br#"{"message": "Hello, visitor number 1!"}"#;
        assert!(Greeting::numbered(1).check(reply).is_ok());
        assert!(Greeting::numbered(2).check(reply).is_err());
    }
}
