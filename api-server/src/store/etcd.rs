//! The store of a cluster: the keys under `quickmatch/` in etcd.

mod client;
mod follow;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::*;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

use self::client::Client;
use super::{Change, Revision, Store, SwapError, Watch, Write};
use crate::tls::Tls;

const ROOT: &str = "quickmatch/";

/// How many keys are read at once.
const PAGE: usize = 256;

/// The most writes in one swap. etcd takes 128 by default.
pub const MAX_WRITES: usize = 100;

/// Where etcd is.
#[derive(Clone, Debug, Default)]
pub struct EtcdSettings {
    /// Those of its members that may be asked, such as `https://10.0.0.1:2379`.
    pub urls: Vec<String>,
    /// A PEM file of the authorities that vouch for them, in place of the host's.
    pub authority: Option<PathBuf>,
    /// What this node shows them.
    pub identity: Option<Tls>,
}

pub struct Etcd {
    client: Arc<Client>,
    /// How far the watcher of each prefix has got.
    applied: Mutex<HashMap<String, watch::Receiver<Revision>>>,
}

/// Keeps keys for as long as it is renewed.
#[derive(Clone, Copy)]
pub struct Lease(u64);

impl Etcd {
    /// It connects when it is first used. A request may take `patience`.
    pub fn new(settings: &EtcdSettings, patience: Duration) -> io::Result<Self> {
        Ok(Self { client: Client::new(settings, patience)?.into(), applied: Mutex::default() })
    }

    /// Whether the last request was answered.
    pub fn is_reachable(&self) -> bool {
        self.client.failure().is_none()
    }

    pub async fn list(&self, prefix: &str) -> io::Result<Vec<Change>> {
        Ok(list(&self.client, prefix).await?.0)
    }

    /// Waits until this node has acted on the write to `key` that had `revision`.
    pub async fn catch_up(&self, key: &str, revision: Revision) {
        let applied =
            self.applied.lock().iter().find(|it| key.starts_with(it.0)).map(|it| it.1.clone());
        if let Some(mut applied) = applied {
            _ = applied.wait_for(|&applied| applied >= revision).await;
        }
    }

    pub async fn grant(&self, life: Duration) -> io::Result<Lease> {
        Ok(Lease(number(
            &self.client.call("lease/grant", json!({"TTL": life.as_secs()})).await?["ID"],
        )))
    }

    /// False if it has expired.
    pub async fn renew(&self, Lease(id): Lease) -> io::Result<bool> {
        let reply =
            self.client.call_briefly("lease/keepalive", json!({"ID": id.to_string()})).await?;
        Ok(number(&reply["result"]["TTL"]) > 0)
    }

    pub async fn revoke(&self, Lease(id): Lease) -> io::Result<()> {
        self.client.call("kv/lease/revoke", json!({"ID": id.to_string()})).await.map(drop)
    }

    /// [`Store::swap`] for keys that last as long as a `lease`, or for ever.
    pub async fn swap_under(
        &self,
        lease: Option<Lease>,
        expected: Option<Revision>,
        writes: &[Write],
    ) -> Result<Revision, SwapError> {
        let (first, _) = writes.first().ok_or(SwapError::Conflict)?;
        let below = format!("{first}/");
        let lease = lease.map_or(0, |it| it.0).to_string();
        let operation = |(key, value): &Write| match value {
            Some(value) => {
                let value = BASE64_STANDARD.encode(value);
                json!({"request_put": {"key": encode(key), "value": value, "lease": lease}})
            }
            None => json!({"request_delete_range": {"key": encode(key)}}),
        };
        // Only the deletion of a function with all its versions is so large.
        let is_erasure = |(key, value): &Write| value.is_none() && key.starts_with(&below);
        let operations = match writes.len() > MAX_WRITES && writes[1..].iter().all(is_erasure) {
            true => vec![operation(&writes[0]), json!({"request_delete_range": range(&below)})],
            false => writes.iter().map(operation).collect(),
        };
        let Revision(last) = expected.unwrap_or_default();
        let guard = json!({"key": encode(first), "target": "MOD", "result": "EQUAL", "mod_revision": last.to_string()});
        let reply =
            self.client.call("kv/txn", json!({"compare": [guard], "success": operations})).await;
        let reply = reply.map_err(SwapError::Unavailable)?;
        (reply["succeeded"] == true).then(|| revision_of(&reply)).ok_or(SwapError::Conflict)
    }
}

#[async_trait]
impl Store for Etcd {
    async fn swap(
        &self,
        expected: Option<Revision>,
        writes: Vec<Write>,
    ) -> Result<Revision, SwapError> {
        // Writers take turns, so each would otherwise wait out the silence of all before it.
        if let Some(failure) = self.client.failure() {
            return Err(SwapError::Unavailable(io::Error::other(failure)));
        }
        self.swap_under(None, expected, &writes).await
    }

    async fn watch(&self, prefix: &str) -> io::Result<Watch> {
        let (present, revision) = list(&self.client, prefix).await?;
        let ((sender, changes), (applied, reached)) =
            (mpsc::unbounded_channel(), watch::channel(revision));
        self.applied.lock().insert(prefix.into(), reached);
        tokio::spawn(
            follow::Follower::new(prefix, &present, revision, sender).run(self.client.clone()),
        );
        Ok(Watch { present, changes, applied })
    }
}

/// The keys under `prefix` at one revision, which it gives too.
async fn list(client: &Client, prefix: &str) -> io::Result<(Vec<Change>, Revision)> {
    let (mut request, mut all, mut revision) = (range(prefix), Vec::<Change>::new(), None);
    request["limit"] = PAGE.into();
    loop {
        let reply = client.call("kv/range", request.clone()).await?;
        let at = *revision.get_or_insert(revision_of(&reply));
        for pair in reply["kvs"].as_array().into_iter().flatten() {
            all.push(change(pair, false)?);
        }
        let Some(last) = all.last().filter(|_| reply["more"] == true) else { return Ok((all, at)) };
        (request["key"], request["revision"]) =
            (encode(&format!("{}\0", last.key)).into(), at.0.into());
    }
}

fn range(prefix: &str) -> Value {
    let end = [ROOT.as_bytes(), prefix.as_bytes(), &[0xff]].concat();
    json!({"key": encode(prefix), "range_end": BASE64_STANDARD.encode(end)})
}

fn encode(key: &str) -> String {
    BASE64_STANDARD.encode([ROOT, key].concat())
}

fn change(pair: &Value, is_deletion: bool) -> io::Result<Change> {
    let bytes = |field| {
        BASE64_STANDARD.decode(pair[field].as_str().unwrap_or_default()).map_err(io::Error::other)
    };
    let key = String::from_utf8_lossy(&bytes("key")?).strip_prefix(ROOT).map(String::from);
    Ok(Change {
        key: key.ok_or_else(|| io::Error::other("etcd gave a key that was not asked for"))?,
        value: if is_deletion { None } else { Some(bytes("value")?) },
        revision: Revision(number(&pair["mod_revision"])),
    })
}

fn revision_of(reply: &Value) -> Revision {
    Revision(number(&reply["header"]["revision"]))
}

/// etcd writes 64-bit numbers as text, and leaves out a zero.
fn number(value: &Value) -> u64 {
    value.as_str().and_then(|it| it.parse().ok()).unwrap_or(0)
}
