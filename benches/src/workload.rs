//! The functions that are measured. Each is a folder with a `bench.json`.

mod build;

use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use include_dir::{Dir, include_dir};
use quickmatch_image::{Runtime, RuntimeImage};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::bench::Bench;
use crate::systems::native;

static FOLDERS: Dir = include_dir!("$CARGO_MANIFEST_DIR/workloads");

pub const HELLO: &str = "hello";

/// After table 2 of TrEnv's paper.
#[rustfmt::skip]
pub const TEN: [&str; 10] = [
    "html", "json", "pagerank", "resnet", "rotate", "video", "table",
    "node-aes", "node-json", "node-rotate",
];

const MANIFEST: &str = "bench.json";

/// The seeds of the lesson, which is of middling size in each of the ten, and of the practice.
const UNMEASURED: RangeInclusive<usize> = 34..=42;

/// A function that is built, and whose right answers are known.
pub struct Workload {
    pub name: String,
    pub runtime: Runtime,
    pub image: Arc<RuntimeImage>,
    pub handler: String,
    pub memory_mib: u32,
    /// Its code, with its packages.
    pub folder: PathBuf,
    pub zip: PathBuf,
    /// The input on which working sets are learnt. It is never measured.
    pub lesson: Case,
    /// Further such inputs, for a system that goes on learning.
    pub practice: Vec<Case>,
    cases: Vec<Case>,
}

/// An event, and what the function answers to it as a host process.
#[derive(Clone, Default)]
pub struct Case {
    pub event: Vec<u8>,
    pub reply: Vec<u8>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest {
    /// Lambda's name for it, or `python` or `node` for the host's.
    runtime: String,
    handler: String,
    memory_mib: u32,
    /// The first is the lesson. With none, they are `{"seed": 1}` and so on.
    events: Option<Vec<Value>>,
    #[serde(default)]
    pip_flags: Vec<String>,
    prepare: Option<build::Preparation>,
}

impl Workload {
    /// One of those that come with the program.
    pub fn usual(bench: &Bench, name: &str) -> Result<Arc<Self>> {
        let Some(files) = FOLDERS.get_dir(name) else {
            bail!("there is no function {name:?}. There are {HELLO}, {}", TEN.join(", "));
        };
        let copy = TempDir::new()?;
        fs::create_dir(copy.path().join(name))?;
        files.extract(&copy)?;
        Self::in_folder(bench, &copy.path().join(name))
    }

    /// It is named after its folder.
    pub fn in_folder(bench: &Bench, source: &Path) -> Result<Arc<Self>> {
        let name = source.file_name().unwrap_or_default().to_string_lossy();
        Self::load(bench, &name, source)
            .with_context(|| format!("cannot build {name}"))
            .map(Arc::new)
    }

    fn load(bench: &Bench, name: &str, source: &Path) -> Result<Self> {
        let text = fs::read_to_string(source.join(MANIFEST)).context(MANIFEST)?;
        let manifest: Manifest =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).context(MANIFEST)?;
        let seeded =
            || UNMEASURED.chain(1..=bench.variety).map(|seed| json!({ "seed": seed })).collect();
        let events = manifest.events.clone().unwrap_or_else(seeded);
        ensure!(events.len() >= 2, "{MANIFEST} needs an event to learn on, and one to measure");

        let runtime = bench.runtime(&manifest.runtime)?;
        let (folder, zip) = build::build(bench, name, source, &manifest, runtime)?;
        let mut workload = Self {
            name: name.into(),
            runtime,
            image: bench.runtimes.image(runtime)?,
            handler: manifest.handler,
            memory_mib: manifest.memory_mib,
            folder,
            zip,
            lesson: Case::default(),
            practice: Vec::new(),
            cases: Vec::new(),
        };
        let events = Vec::from_iter(events.iter().map(|event| event.to_string().into_bytes()));
        let replies = native::answers(&workload, &events).context("as a host process")?;
        workload
            .cases
            .extend(events.into_iter().zip(replies).map(|(event, reply)| Case { event, reply }));
        workload.lesson = workload.cases.remove(0);
        workload.practice = match manifest.events {
            Some(_) => vec![workload.lesson.clone(); UNMEASURED.count() - 1],
            None => workload.cases.drain(..UNMEASURED.count() - 1).collect(),
        };
        Ok(workload)
    }

    /// An input to measure. Neighbours differ, so that a stale reply is a wrong one.
    pub fn case(&self, number: usize) -> &Case {
        &self.cases[number % self.cases.len()]
    }
}

impl Case {
    pub fn check(&self, reply: &[u8]) -> Result<()> {
        let shown = |bytes: &[u8]| {
            format!("{:.300}", String::from_utf8_lossy(bytes).escape_debug().to_string())
        };
        let Self { event, reply: right } = self;
        ensure!(
            reply == right,
            "for {}, wanted {} and got {}",
            shown(event),
            shown(right),
            shown(reply)
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reply_to_another_event_is_wrong() {
        let case = Case { event: b"1".into(), reply: b"one".into() };
        assert!(case.check(b"one").is_ok());
        assert_eq!(case.check(b"two").unwrap_err().to_string(), "for 1, wanted one and got two");
    }
}
