//! Which cluster a data folder belongs to.
//!
//! A server deletes the code and the logs of functions that its store lacks. So a folder must never
//! be used with any store but its own.

use std::collections::{BTreeMap, HashMap};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::ClusterSettings;
use crate::account::Account;
use crate::data_dir::{DataDir, METADATA, write_durably};
use crate::store::etcd::{Etcd, MAX_WRITES};
use crate::store::{Change, Embedded, MAX_SWAP_BYTES, Store, SwapError, Write, size};
use crate::versioned::Versioned;

const KEY: &str = "identity";
const MARKER: &str = "cluster.json";
const ACCOUNTS: &str = "accounts/";

/// It is both in etcd and in each node's folder.
#[derive(Serialize, Deserialize)]
struct Identity {
    id: Uuid,
    /// Of the cluster's key.
    #[serde(with = "hex")]
    fingerprint: [u8; 32],
}

impl Versioned for Identity {
    const FORMAT: u32 = 1;
}

/// Refuses a cluster's folder to a server that is to run alone.
pub fn check_alone(data: &DataDir) -> io::Result<()> {
    match data.join(MARKER).try_exists()? {
        true => Err(io::Error::other("it is a cluster node's, so give --etcd")),
        false => Ok(()),
    }
}

/// Founds the cluster if `etcd` has none, and makes the folder one of its own if that loses nothing.
pub async fn check(
    etcd: &Etcd,
    settings: &ClusterSettings,
    data: &DataDir,
    fingerprint: [u8; 32],
) -> io::Result<()> {
    let marked = match fs::read(data.join(MARKER)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        record => Some(Identity::decode(&record?, MARKER)?),
    };
    let has_own_store = marked.is_none() && data.join(METADATA).try_exists()?;
    if has_own_store && !settings.imports {
        return Err(io::Error::other(
            "it is a lone server's. Add --import to move its data into the cluster",
        ));
    }
    if marked.is_none() {
        let new = Identity { id: Uuid::new_v4(), fingerprint }.encode()?;
        match etcd.swap(None, vec![(KEY.into(), Some(new))]).await {
            Ok(_) | Err(SwapError::Conflict) => {}
            Err(error) => return Err(io::Error::other(error)),
        }
    }
    let found = etcd.list(KEY).await?.pop().and_then(|it| it.value);
    let found =
        found.map(|record| Identity::decode(&record, "the cluster's identity")).transpose()?;
    let Some(found) = found.filter(|it| marked.as_ref().is_none_or(|own| own.id == it.id)) else {
        return Err(io::Error::other("it belongs to a cluster that this etcd does not hold"));
    };
    if found.fingerprint != fingerprint {
        return Err(io::Error::other(format!(
            "{} is not the cluster's key",
            settings.key.display()
        )));
    }
    if has_own_store {
        import(etcd, &Embedded::open(&data.join(METADATA))?, &settings.name).await?;
    }
    marked.map_or_else(|| write_durably(&data.join(MARKER), &found.encode()?), |_| Ok(()))
}

/// Copies every record, unless any would replace another. If it is cut short, it can be done again.
async fn import(etcd: &Etcd, own: &Embedded, node: &str) -> io::Result<()> {
    let there =
        HashMap::<_, _>::from_iter(etcd.list("").await?.into_iter().map(|it| (it.key.clone(), it)));
    let accounts = there.values().filter(|it| it.key.starts_with(ACCOUNTS));
    let accounts =
        accounts.map(|it| Account::decode(it.value.as_deref().unwrap_or_default(), &it.key));
    let accounts = accounts.collect::<io::Result<Vec<_>>>()?;

    // A function's versions can be written only along with its own record.
    let (mut groups, mut clashes) = (BTreeMap::<String, Vec<Write>>::new(), Vec::new());
    for Change { key, mut value, .. } in own.watch("").await?.present {
        if let Some(record) = value.as_mut().filter(|_| key.starts_with(ACCOUNTS)) {
            let account = Account { home: Some(node.into()), ..Account::decode(record, &key)? };
            let is_namesake = |it: &Account| it.name == account.name && it.id != account.id;
            clashes.extend(accounts.iter().any(is_namesake).then(|| account.name.clone()));
            *record = account.encode()?;
        }
        clashes.extend(there.get(&key).filter(|it| it.value != value).map(|_| key.clone()));
        groups
            .entry(Vec::from_iter(key.split('/').take(3)).join("/"))
            .or_default()
            .push((key, value));
    }
    if let [first, ..] = &clashes[..] {
        let count = clashes.len();
        return Err(io::Error::other(format!(
            "nothing was imported, since the cluster has another {first} ({count} in all)"
        )));
    }

    for (key, mut writes) in groups {
        let (first, mut revision) = (writes.remove(0), there.get(&key).map(|it| it.revision));
        writes.retain(|it| !there.contains_key(&it.0));
        while revision.is_none() || !writes.is_empty() {
            let mut swap = Vec::from_iter([first.clone()].into_iter().chain(writes.pop()));
            let mut bytes: usize = swap.iter().map(size).sum();
            while swap.len() < MAX_WRITES
                && let Some(next) = writes.pop_if(|it| bytes + size(it) <= MAX_SWAP_BYTES)
            {
                bytes += size(&next);
                swap.push(next);
            }
            revision = Some(etcd.swap(revision, swap).await.map_err(io::Error::other)?);
        }
    }
    Ok(())
}
