//! A tier as an operator names it.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use percent_encoding::percent_decode_str;

use crate::{Cxl, Medium, Name, Peer, S3, S3Settings, Tier};

/// `NAME=URL`. docs/tiers.md lists the URLs.
#[derive(Clone, Debug)]
pub struct TierAddress {
    pub(crate) name: Name,
    place: Place,
}

#[derive(Clone, Debug)]
enum Place {
    Cxl { path: PathBuf, old_writer: Option<String> },
    Peer { medium: Medium, address: String, key: PathBuf },
    S3(S3Settings),
}

impl TierAddress {
    /// The name by which requests know the tier.
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// Whether its pages are used where they lie. Those of the others are fetched, and then kept.
    pub fn is_memory(&self) -> bool {
        matches!(self.place, Place::Cxl { .. })
    }

    /// `node` is this host's id.
    pub(crate) fn open(&self, node: &str) -> io::Result<Arc<dyn Tier>> {
        Ok(match &self.place {
            Place::Cxl { path, old_writer } => {
                let cxl = Cxl::open(path, node)?;
                old_writer.iter().try_for_each(|id| cxl.take_over(id))?;
                Arc::new(cxl)
            }
            Place::Peer { medium: Medium::Rdma, address, key } => {
                Arc::new(Peer::rdma(address, key)?)
            }
            Place::Peer { address, key, .. } => Arc::new(Peer::tcp(address, key)?),
            Place::S3(settings) => Arc::new(S3::open(settings.clone(), node)?),
        })
    }
}

impl FromStr for TierAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = "a tier is NAME=URL, and its URL starts cxl://, rdma://, tcp:// or s3://";
        let (start, rest) = text.split_once("://").ok_or(malformed)?;
        let (name, scheme) = start.split_once('=').ok_or(malformed)?;
        if matches!(name, "memory" | "disk") {
            return Err(format!("{name} is the name of this host's own tier"));
        }
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (path, mut settings) = (decode(path)?, BTreeMap::new());
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            if value.is_empty() || settings.insert(key, decode(value)?).is_some() {
                return Err(format!("give {key:?} one value"));
            }
        }
        let place = match scheme {
            "cxl" if path.starts_with('/') => {
                Place::Cxl { path: path.into(), old_writer: settings.remove("take-over") }
            }
            "cxl" => return Err("a cxl:// URL has an absolute path, as in cxl:///mnt/pool".into()),
            "rdma" | "tcp" => Place::Peer {
                medium: if scheme == "rdma" { Medium::Rdma } else { Medium::Tcp },
                key: settings.remove("key").ok_or("a peer's URL ends in ?key=FILE")?.into(),
                address: path,
            },
            "s3" => {
                let (bucket, prefix) = path.split_once('/').unwrap_or((&path, ""));
                let [endpoint, region] = ["endpoint", "region"].map(|key| settings.remove(key));
                Place::S3(S3Settings {
                    bucket: bucket.into(),
                    prefix: prefix.into(),
                    endpoint,
                    region,
                })
            }
            _ => return Err(malformed.into()),
        };
        if let Some(key) = settings.keys().next() {
            return Err(format!("{key:?} means nothing to {scheme}://"));
        }
        Ok(Self { name: name.parse().map_err(|error| format!("{error}"))?, place })
    }
}

fn decode(text: &str) -> Result<String, String> {
    let decoded = percent_decode_str(text).decode_utf8();
    decoded.map(Into::into).map_err(|_| format!("{text:?} is not UTF-8 once it is decoded"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_in_a_url_is_refused_by_name() {
        for (text, why) in [
            ("cxl:///mnt", "a tier is NAME=URL"),
            ("a=nfs://host", "a tier is NAME=URL"),
            ("disk=cxl:///mnt", "this host's own tier"),
            ("a b=cxl:///mnt", "a name has"),
            ("a=cxl://mnt", "an absolute path"),
            ("a=tcp://host:1", "?key=FILE"),
            ("a=tcp://host:1?key=k&key=l", "give \"key\" one value"),
            ("a=s3://bucket?endpiont=http://host", "\"endpiont\" means nothing to s3://"),
            ("a=cxl:///%ff", "not UTF-8"),
        ] {
            let error = text.parse::<TierAddress>().unwrap_err();
            assert!(error.contains(why), "{text}: {error}");
        }
    }

    #[test]
    fn an_endpoint_is_a_url_inside_a_url() {
        let address: TierAddress = "cold=s3://b/p%20q/r?endpoint=http://h:9".parse().unwrap();
        let Place::S3(S3Settings { bucket, prefix, endpoint, region }) = address.place else {
            panic!()
        };
        assert_eq!(
            (&*bucket, &*prefix, endpoint.as_deref(), region),
            ("b", "p q/r", Some("http://h:9"), None)
        );
    }
}
