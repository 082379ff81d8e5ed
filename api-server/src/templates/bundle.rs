//! A template as two files: its RAM, and a state file.
//!
//! An import's state file is whatever it was. That of one of our own templates is a *bundle* of all
//! but its RAM: a magic word with the version, the length of a header in four little-endian bytes,
//! that header in JSON, and then each part that it lists.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::sync::Arc;

use quickmatch_snapshotd::{
    Blob, Clash, Domain, Draft, Manifest, Name, Part, Progress, Store, Template,
};
use serde::{Deserialize, Serialize};

use super::{Details, Origin};

pub const MAGIC: &[u8; 7] = b"QMBUNDL";
const VERSION: u8 = 1;

/// More than any VMM's state.
const MAX_OPAQUE_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
pub struct Header {
    pub details: serde_json::Value,
    /// The length of each.
    pub parts: BTreeMap<Part, u64>,
}

/// One of the two files of a template: `prefix`, and then `parts`.
pub struct Export {
    prefix: Vec<u8>,
    parts: BTreeMap<Part, u64>,
}

impl Header {
    /// All of a bundle that comes before its parts.
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let json = serde_json::to_vec(self)?;
        Ok([MAGIC, &[VERSION][..], &(json.len() as u32).to_le_bytes(), &json].concat())
    }

    /// Reads from after the magic word up to the parts, which must be all that is left of `state`.
    pub fn read(state: &mut io::Take<impl Read>) -> io::Result<Self> {
        let mut start = [0; 5];
        state.read_exact(&mut start).map_err(|_| damaged())?;
        let [version, len @ ..] = start;
        if version != VERSION {
            return Err(invalid(format!(
                "the state file is in format {version}, and this version of Quickmatch reads format {VERSION}"
            )));
        }
        let (len, mut json) = (u32::from_le_bytes(len) as usize, Vec::new());
        state.by_ref().take(len.min(Manifest::MAX_LEN) as u64).read_to_end(&mut json)?;
        let header: Self = serde_json::from_slice(&json).map_err(|_| damaged())?;
        let total = header.parts.values().try_fold(0u64, |sum, &len| sum.checked_add(len));
        // Any other spelling would not be exported as it came.
        if json.len() != len
            || serde_json::to_vec(&header)? != json
            || header.parts.contains_key(&Part::Ram)
            || total != Some(state.limit())
        {
            return Err(damaged());
        }
        Ok(header)
    }
}

impl Export {
    pub fn memory(manifest: &Manifest) -> io::Result<Self> {
        Self::plain(manifest, Part::Ram)
    }

    pub fn state(manifest: &Manifest) -> io::Result<Self> {
        if matches!(Details::of(manifest), Ok(Details { origin: Origin::Import, .. })) {
            return Self::plain(manifest, Part::State);
        }
        let parts = manifest.parts.iter().filter(|it| *it.0 != Part::Ram);
        let parts = parts.map(|(&part, entry)| (part, entry.blob.bytes)).collect();
        let header = Header { details: manifest.details.clone(), parts };
        Ok(Self { prefix: header.encode()?, parts: header.parts })
    }

    fn plain(manifest: &Manifest, part: Part) -> io::Result<Self> {
        Ok(Self { prefix: Vec::new(), parts: [(part, manifest.part(part)?.blob.bytes)].into() })
    }

    pub fn bytes(&self) -> u64 {
        self.prefix.len() as u64 + self.parts.values().sum::<u64>()
    }

    pub fn write(&self, store: &Store, template: &Template, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(&self.prefix)?;
        self.parts.keys().try_for_each(|&part| store.export(template, part, out))?;
        out.flush()
    }
}

/// Stores a state file of `state_bytes`, and the memory file that follows it in `files`.
pub fn import(
    store: &Store,
    domain: &Domain,
    name: &Name,
    state_bytes: u64,
    mut files: impl BufRead,
) -> io::Result<Arc<Template>> {
    let progress = Progress::default();
    let mut draft = store.disk().draft(domain, &progress)?;
    let (mut state, mut start) = (files.by_ref().take(state_bytes), Vec::new());
    state.by_ref().take(MAGIC.len() as u64).read_to_end(&mut start)?;
    let is_bundle = start == MAGIC;
    let mut manifest = if is_bundle {
        read_bundle(&mut draft, state)?
    } else if (1..=MAX_OPAQUE_BYTES).contains(&state_bytes) {
        let parts =
            [(Part::State, add(&mut draft, start.chain(state), state_bytes)?.into())].into();
        Manifest { parts, details: Details::now(Origin::Import)? }
    } else {
        return Err(invalid(format!(
            "a state file has from 1 byte to {} MiB, not {state_bytes} bytes. Are the two files swapped?",
            MAX_OPAQUE_BYTES >> 20
        )));
    };
    let ram = draft.add(files)?;
    if ram.bytes == 0 {
        return Err(invalid("the memory file is empty"));
    }
    manifest.parts.insert(Part::Ram, ram.into());
    let details = Details::of(&manifest)
        .map_err(|why| invalid(format!("the files are not a template: {why}")))?;
    if is_bundle && matches!(details.origin, Origin::Import) {
        return Err(damaged());
    }
    draft.publish(name, manifest, Clash::Refuse)
}

/// `state` begins after the magic word.
fn read_bundle(draft: &mut Draft<'_>, mut state: io::Take<impl BufRead>) -> io::Result<Manifest> {
    let header = Header::read(&mut state)?;
    let parts =
        header.parts.into_iter().map(|(part, len)| Ok((part, add(draft, &mut state, len)?.into())));
    Ok(Manifest { parts: parts.collect::<io::Result<_>>()?, details: header.details })
}

fn add(draft: &mut Draft<'_>, from: impl BufRead, len: u64) -> io::Result<Blob> {
    Some(draft.add(from.take(len))?)
        .filter(|blob| blob.bytes == len)
        .ok_or_else(|| invalid("the body ends within the state file"))
}

fn damaged() -> io::Error {
    invalid("the state file is one of Quickmatch's, but is cut short or damaged")
}

fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, why.into())
}
