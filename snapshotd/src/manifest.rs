//! All that is stored of a template beside its pages.
//!
//! Its bytes are a line with the BLAKE3 hash of the rest, in hexadecimal, and then JSON.

use std::collections::BTreeMap;
use std::{fmt, io};

use quickmatch_mmtemplate::{PageSet, WorkingSet};
use serde::{Deserialize, Serialize};

use crate::{Blob, MAX_BYTES};

/// Raised whenever an older Quickmatch would misread a manifest.
const FORMAT: u32 = 1;

/// One of a template's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    /// The guest's RAM.
    Ram,
    /// A unikernel's first image.
    Runtime,
    /// Its second.
    Code,
    /// The state of the CPUs and the devices.
    State,
    /// A disk as it was uploaded.
    Disk,
    /// All that has been written to the disk.
    Layer,
    /// A function's code as it was deployed.
    Zip,
}

impl Part {
    /// Its name in a manifest.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ram => "ram",
            Self::Runtime => "runtime",
            Self::Code => "code",
            Self::State => "state",
            Self::Disk => "disk",
            Self::Layer => "layer",
            Self::Zip => "zip",
        }
    }

    /// For a region of guest memory, the most extents that it should have. Regions sort first, in
    /// the order in which a VMM takes them.
    pub const fn mappings(self) -> Option<usize> {
        match self {
            Self::Ram => Some(160),
            // So that it lies on huge pages as it does in the guest.
            Self::Runtime => Some(1),
            // Its pages are mostly all new, or all known.
            Self::Code => Some(4),
            Self::State | Self::Disk | Self::Layer | Self::Zip => None,
        }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What a manifest says of one part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Its content.
    #[serde(flatten)]
    pub blob: Blob,
    /// It is an operator's runtime, whose pages may go to the public pool.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub public: bool,
    /// The pages of a region that a start uses.
    #[serde(default, skip_serializing_if = "WorkingSet::is_empty", with = "runs")]
    pub hot: WorkingSet,
}

impl From<Blob> for Entry {
    fn from(blob: Blob) -> Self {
        Self { blob, public: false, hot: WorkingSet::default() }
    }
}

/// A template, by the hashes of its parts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// Its files.
    pub parts: BTreeMap<Part, Entry>,
    /// What the server needs to restore it. The store does not look inside.
    pub details: serde_json::Value,
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    #[serde(flatten)]
    body: T,
}

impl Manifest {
    /// The most bytes that one takes, encoded.
    pub const MAX_LEN: usize = 1 << 20;

    /// The most pages in a VM's working set: 64 MiB. A clone that touches more is a poor guide to
    /// the next, and to fetch that much would slow every small one.
    pub(crate) const MAX_HOT_PAGES: usize = 16_384;

    /// The most in a function's, whose invocations are more alike: 256 MiB.
    pub(crate) const MAX_FUNCTION_HOT_PAGES: usize = 4 * Self::MAX_HOT_PAGES;

    /// The length of all its parts.
    pub fn bytes(&self) -> u64 {
        self.parts.values().map(|entry| entry.blob.bytes).sum()
    }

    /// One that it must have.
    pub fn part(&self, part: Part) -> io::Result<&Entry> {
        self.parts.get(&part).ok_or_else(|| invalid(format!("has no {part}")))
    }

    /// Those that are guest memory, in the order in which a VMM takes them.
    pub fn regions(&self) -> impl Iterator<Item = (&Part, &Entry)> {
        self.parts.iter().filter(|(part, _)| part.mappings().is_some())
    }

    /// The size of its working set, which is 0 until that is learnt.
    pub fn hot_pages(&self) -> usize {
        self.parts.values().map(|entry| entry.hot.len()).sum()
    }

    /// Whether it has the same parts as `other`, whatever else has been learnt of either.
    pub fn has_parts_of(&self, other: &Self) -> bool {
        let blob = |(part, entry): (&Part, &Entry)| (*part, entry.blob);
        self.parts.iter().map(blob).eq(other.parts.iter().map(blob))
    }

    /// The bytes to store or send.
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let bytes = seal(self)?;
        Self::decode(&bytes).and(Ok(bytes))
    }

    /// Reads what [`Self::encode`] wrote, from a stranger.
    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        if bytes.len() > Self::MAX_LEN {
            return Err(invalid(format!("is over the limit of {} bytes", Self::MAX_LEN)));
        }
        unseal::<Self>(bytes)?.checked()
    }

    pub(crate) fn checked(self) -> io::Result<Self> {
        for (part, Entry { blob, hot, public }) in &self.parts {
            if blob.bytes > MAX_BYTES {
                return Err(invalid(format!("gives {part} over {} GiB", MAX_BYTES >> 30)));
            }
            if hot.pages().overlaps(blob.pages()..u32::MAX)
                || hot.len() > Self::MAX_FUNCTION_HOT_PAGES
            {
                return Err(invalid(format!("gives {part} an impossible working set")));
            }
            if *public && *part != Part::Runtime {
                return Err(invalid(format!("calls {part} public")));
            }
        }
        Ok(self)
    }
}

/// A record as JSON, with its format and its checksum.
pub(crate) fn seal(body: &impl Serialize) -> io::Result<Vec<u8>> {
    let json = serde_json::to_string(&Envelope { format: FORMAT, body })? + "\n";
    Ok(format!("{}\n{json}", blake3::hash(json.as_bytes())).into())
}

/// Reads what [`seal`] wrote. Errors call it a manifest.
pub(crate) fn unseal<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    #[derive(Deserialize)]
    struct Unread {}

    let (sum, json) = bytes.split_at(bytes.len().min(2 * blake3::OUT_LEN + 1));
    if sum != format!("{}\n", blake3::hash(json)).as_bytes() {
        return Err(invalid("is damaged".into()));
    }
    // A stranger's error could quote all of a stranger's text.
    let malformed = |error: serde_json::Error| {
        let said = error.to_string().replace(char::is_control, "?");
        invalid(format!("is malformed: {said:.200}"))
    };
    match serde_json::from_slice::<Envelope<Unread>>(json).map_err(malformed)?.format {
        FORMAT => Ok(serde_json::from_slice::<Envelope<T>>(json).map_err(malformed)?.body),
        other => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            format!(
                "its manifest is in format {other}, and this version of Quickmatch reads format {FORMAT}"
            ),
        )),
    }
}

fn invalid(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("its manifest {why}"))
}

/// A working set, as pairs of the first page of a run and the page after it.
mod runs {
    use serde::{Deserializer, Serializer};

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Runs {
        read: Vec<[u32; 2]>,
        written: Vec<[u32; 2]>,
    }

    pub fn serialize<S: Serializer>(hot: &WorkingSet, out: S) -> Result<S::Ok, S::Error> {
        let runs = |set: &PageSet| set.runs().iter().map(|run| [run.start, run.end]).collect();
        Runs { read: runs(&hot.read), written: runs(&hot.written) }.serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<WorkingSet, D::Error> {
        let set = |runs: Vec<[u32; 2]>| runs.into_iter().map(|[start, end]| start..end).collect();
        Runs::deserialize(from)
            .map(|it| WorkingSet { read: set(it.read), written: set(it.written) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Heap, file};

    fn sample() -> Manifest {
        let mut manifest = Heap::default().template([(Part::Ram, file(1..9))]);
        manifest.parts.get_mut(&Part::Ram).unwrap().hot.read = [1, 2, 7].into_iter().collect();
        manifest
    }

    #[test]
    fn every_flipped_bit_is_found() {
        let bytes = sample().encode().unwrap();
        assert_eq!(Manifest::decode(&bytes).unwrap(), sample());
        for bit in 0..8 * bytes.len() {
            let mut bytes = bytes.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(
                Manifest::decode(&bytes).unwrap_err().to_string(),
                "its manifest is damaged"
            );
        }
    }

    #[test]
    fn what_no_server_would_write_is_refused_by_name() {
        let refusal = |change: fn(&mut Entry)| {
            let mut manifest = sample();
            change(manifest.parts.get_mut(&Part::Ram).unwrap());
            Manifest::decode(&seal(&manifest).unwrap()).unwrap_err().to_string()
        };
        assert!(refusal(|ram| ram.blob.bytes = u64::MAX).ends_with("ram over 64 GiB"));
        assert!(refusal(|ram| ram.blob.bytes = 4096).ends_with("an impossible working set"));
        assert!(refusal(|ram| ram.public = true).ends_with("calls ram public"));
        let odd = seal(&serde_json::json!({"parts": {"\x1b[2J": 0}})).unwrap();
        assert!(Manifest::decode(&odd).unwrap_err().to_string().contains("`?[2J`"));
        let newer = "{\"format\":2,\"parts\":7}";
        let newer = format!("{}\n{newer}", blake3::hash(newer.as_bytes()));
        assert!(
            Manifest::decode(newer.as_bytes()).unwrap_err().to_string().contains("in format 2")
        );
    }
}
