//! The accounts that exist: this node's copy of them, and the way to change them.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};
use quickmatch_gateway::{Egress, SharedEgress, Supervisor};
use quickmatch_ivshmem_device::Monitor;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use crate::account::{Account, Key, OPERATOR};
use crate::data_dir::write_durably;
use crate::error::{ApiError, Kind, excerpt};
use crate::store::{Change, Mirror, Revision, Store, Writer};
use crate::versioned::Versioned;

const PREFIX: &str = "accounts/";
const MAX_ACCOUNTS: usize = 1000;
const INITS_AT_ONCE: usize = 8;

/// An account as it was at one moment, with what this node keeps for it across changes.
pub struct Tenant {
    pub account: Account,
    pub egress: SharedEgress,
    pub shares: Shares,
    revision: Revision,
}

/// An account's counts of what would otherwise let it crowd out the others.
#[derive(Clone)]
pub struct Shares {
    /// The calls under way that no function has been promised.
    pub unreserved: Arc<AtomicU32>,
    pub vms: Arc<AtomicU32>,
    /// Pulls of images, and work on templates.
    pub long_work: Arc<AtomicU32>,
    /// Turns at making a template. Each takes a VM, for as long as the function likes.
    pub inits: Arc<Semaphore>,
    /// Its shared memory, once it has used any.
    pub monitor: Arc<Mutex<Option<Arc<Monitor>>>>,
    /// Its gateway worker, likewise.
    pub worker: Arc<Mutex<Option<Arc<Supervisor>>>>,
}

impl Default for Shares {
    fn default() -> Self {
        let (unreserved, vms, long_work, monitor, worker) = Default::default();
        Self {
            unreserved,
            vms,
            long_work,
            monitor,
            worker,
            inits: Semaphore::new(INITS_AT_ONCE).into(),
        }
    }
}

/// Every account.
pub struct Tenants {
    mirror: Mirror,
    /// What `serve` was told. Its rules are for the operator's account alone.
    egress: Egress,
    /// The file to which the operator's newest key is copied.
    credentials: PathBuf,
    index: RwLock<Index>,
}

#[derive(Default)]
struct Index {
    by_id: BTreeMap<String, Arc<Tenant>>,
    by_key_id: HashMap<String, Holder>,
    /// By its hash, so that the time of a search tells nothing of a token.
    by_token: HashMap<[u8; 32], Holder>,
}

/// An account, and one of its keys.
#[derive(Clone)]
pub struct Holder {
    pub tenant: Arc<Tenant>,
    place: usize,
}

impl Holder {
    pub fn key(&self) -> &Key {
        &self.tenant.account.keys[self.place]
    }

    fn is_good_at(&self, now: Timestamp) -> bool {
        self.key().expires_at.is_none_or(|end| now < end)
    }
}

impl Tenant {
    pub fn domain(&self) -> &str {
        &self.account.id
    }
}

impl Tenants {
    /// Follows the accounts in `store`, and makes the operator's if there is none.
    pub async fn open(
        store: Arc<dyn Store>,
        egress: Egress,
        credentials: PathBuf,
    ) -> io::Result<Arc<Self>> {
        let (mirror, index) = (Mirror::new(store), RwLock::default());
        let tenants = Arc::new(Self { mirror, egress, credentials, index });
        let copy = tenants.clone();
        tenants.mirror.follow(PREFIX, move |changes| copy.apply(changes)).await?;
        if tenants.find(OPERATOR.0).is_err() {
            let operator = Account::generate(Some(OPERATOR.0.into()), OPERATOR.1.into())?;
            match tenants.add(operator).await {
                // Another node has come first.
                Err(error) if error.kind == Kind::ResourceConflict => {
                    tenants.mirror.await_any().await?
                }
                added => _ = added.map_err(|error| io::Error::other(error.message))?,
            }
        }
        Ok(tenants)
    }

    /// By its id or its name.
    pub fn find(&self, text: &str) -> Result<Arc<Tenant>, ApiError> {
        let tenants = &self.index.read().by_id;
        let named = || tenants.values().find(|tenant| tenant.account.answers_to(text));
        tenants.get(text).or_else(named).cloned().ok_or_else(|| {
            Kind::ResourceNotFound.because(format!("There is no account {}", excerpt(text)))
        })
    }

    /// The same, unless it is being removed and so may gain nothing.
    pub fn living(&self, domain: &str) -> Result<Arc<Tenant>, ApiError> {
        let tenant = self.find(domain).ok().filter(|tenant| !tenant.account.keys.is_empty());
        tenant.ok_or_else(|| Kind::AccessDenied.because("The account has been removed"))
    }

    /// In order of id.
    pub fn all(&self) -> Vec<Arc<Tenant>> {
        self.index.read().by_id.values().cloned().collect()
    }

    pub fn operators_key(&self) -> Option<Key> {
        self.index.read().by_id.get(OPERATOR.0)?.account.keys.first().cloned()
    }

    /// The key with this id, if it is good at `now`.
    pub fn with_key_id(&self, id: &str, now: Timestamp) -> Option<Holder> {
        self.index.read().by_key_id.get(id).filter(|it| it.is_good_at(now)).cloned()
    }

    pub fn with_token(&self, token: &str, now: Timestamp) -> Option<Holder> {
        self.index.read().by_token.get(&hash(token)).filter(|it| it.is_good_at(now)).cloned()
    }

    pub async fn add(&self, account: Account) -> Result<Arc<Tenant>, ApiError> {
        let writer = self.mirror.writer().await;
        if let Some(taken) =
            [&account.name, &account.id].into_iter().find(|it| self.find(it).is_ok())
        {
            return Err(Kind::ResourceConflict.because(format!("The account {taken} exists")));
        }
        if self.index.read().by_id.len() >= MAX_ACCOUNTS {
            return Err(Kind::TooManyRequests.because(format!("There are {MAX_ACCOUNTS} accounts")));
        }
        self.put(&writer, None, account).await
    }

    pub async fn change(
        &self,
        id: &str,
        change: impl FnOnce(&mut Account) -> io::Result<()>,
    ) -> Result<Arc<Tenant>, ApiError> {
        let writer = self.mirror.writer().await;
        let old = self.living(id)?;
        let mut account = old.account.clone();
        change(&mut account).map_err(|error| ApiError::host("change the account", error))?;
        self.put(&writer, Some(old.revision), account).await
    }

    /// Forgets an account, which must own nothing.
    pub async fn delete(&self, id: &str) -> Result<(), ApiError> {
        let writer = self.mirror.writer().await;
        Ok(writer.swap(Some(self.find(id)?.revision), vec![([PREFIX, id].concat(), None)]).await?)
    }

    async fn put(
        &self,
        writer: &Writer<'_>,
        expected: Option<Revision>,
        account: Account,
    ) -> Result<Arc<Tenant>, ApiError> {
        account.check()?;
        let record =
            account.encode().map_err(|error| ApiError::host("encode an account", error))?;
        writer.swap(expected, vec![([PREFIX, &account.id].concat(), Some(record))]).await?;
        self.find(&account.id)
    }

    fn apply(&self, changes: Vec<Change>) -> io::Result<()> {
        let mut by_id = self.index.read().by_id.clone();
        let mut has_operator = false;
        for Change { key, value, revision } in changes {
            let old = by_id.remove(&key[PREFIX.len()..]);
            let Some(record) = value else { continue };
            let account = Account::decode(&record, &key)?;
            let (egress, shares) =
                old.map(|it| (it.egress.clone(), it.shares.clone())).unwrap_or_default();
            let mut rules = account.rules().map_err(|error| io::Error::other(error.message))?;
            if account.is_operator() {
                rules.extend(self.egress.rules.iter().cloned());
                has_operator = true;
            }
            egress.set(Egress { rules, resolver: self.egress.resolver, is_sealed: account.sealed });
            by_id.insert(account.id.clone(), Tenant { account, egress, shares, revision }.into());
        }
        let mut index = Index::default();
        for tenant in by_id.values() {
            for (place, key) in tenant.account.keys.iter().enumerate() {
                let holder = Holder { tenant: tenant.clone(), place };
                index.by_key_id.insert(key.access_key_id.clone(), holder.clone());
                index.by_token.insert(hash(&key.token), holder.clone());
            }
        }
        *self.index.write() = Index { by_id, ..index };
        match self.operators_key().filter(|_| has_operator) {
            Some(key) => write_durably(&self.credentials, &key.encode()?),
            None => Ok(()),
        }
    }
}

fn hash(token: &str) -> [u8; 32] {
    Sha256::digest(token).into()
}
