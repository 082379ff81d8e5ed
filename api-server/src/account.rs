//! What is stored of a tenant: its keys, its quotas and its rules.

use std::io;
use std::time::Duration;

use jiff::Timestamp;
use quickmatch_gateway::Rule;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::{ApiError, excerpt};
use crate::function::is_word;
use crate::versioned::Versioned;

/// The region in every ARN.
pub const REGION: &str = "us-east-1";

/// The id and the name of the account that a server is born with. It manages the others.
pub const OPERATOR: (&str, &str) = ("000000000000", "operator");

const MAX_RULES: usize = 256;

/// A tenant. Its id names its domain.
#[derive(Clone, Serialize, Deserialize)]
pub struct Account {
    pub id: String,
    pub name: String,
    /// The newest first. An account that is being removed has none.
    pub keys: Vec<Key>,
    /// The `PYTHONHASHSEED` of all its functions. With one seed their interpreters build the same
    /// tables, and so share pages; kept secret, it still defeats inputs made to collide.
    pub hash_seed: u32,
    pub quotas: Quotas,
    /// Egress rules, as they were written.
    pub allow: Vec<String>,
    /// Whether its guests can reach only what those open.
    pub sealed: bool,
    /// In a cluster, the node that has its VMs, uploads and templates, once it has any.
    #[serde(default)]
    pub home: Option<String>,
}

impl Versioned for Account {
    const FORMAT: u32 = 1;
}

/// One set of credentials.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key {
    pub access_key_id: String,
    pub secret_access_key: String,
    pub token: String,
    /// Set once a newer one has taken its place.
    pub expires_at: Option<Timestamp>,
}

impl Versioned for Key {
    const FORMAT: u32 = 1;
}

/// The most that an account may have.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Quotas {
    /// Calls at once. The server's limit on instances applies too.
    pub concurrency: u32,
    /// Functions and their published versions.
    pub functions: u32,
    /// The code of functions and of layers, on disk.
    pub code_mib: u32,
    /// Events that wait or run.
    pub queue_mib: u32,
    pub vms: u32,
}

impl Quotas {
    const OF_OPERATOR: Self = Self {
        concurrency: 1_000_000,
        functions: 100_000,
        code_mib: 1 << 20,
        queue_mib: 1024,
        vms: 1000,
    };

    const OF_OTHERS: Self =
        Self { concurrency: 100, functions: 1000, code_mib: 10_240, queue_mib: 256, vms: 20 };
}

impl Account {
    /// An account with new secrets and the default quotas. With no `id` it gets a random one.
    pub fn generate(id: Option<String>, name: String) -> io::Result<Self> {
        let drawn = u64::from_le_bytes(random()?) % 900_000_000_000 + 100_000_000_000;
        let id = id.unwrap_or_else(|| drawn.to_string());
        Ok(Self {
            quotas: if id == OPERATOR.0 { Quotas::OF_OPERATOR } else { Quotas::OF_OTHERS },
            id,
            name,
            keys: vec![Key::generate()?],
            // Zero would turn Python's hash randomisation off.
            hash_seed: u32::from_le_bytes(random()?).max(1),
            allow: Vec::new(),
            sealed: false,
            home: None,
        })
    }

    pub fn is_operator(&self) -> bool {
        self.id == OPERATOR.0
    }

    /// Whether `text` is its id or its name. No name looks like an id.
    pub fn answers_to(&self, text: &str) -> bool {
        self.id == text || self.name == text
    }

    /// Adds a key. The last one works for `grace` more, and any before that stops now.
    pub fn rotate(&mut self, grace: Duration) -> io::Result<()> {
        self.keys.truncate(usize::from(!grace.is_zero()));
        self.keys.iter_mut().for_each(|key| key.expires_at = Some(Timestamp::now() + grace));
        Key::generate().map(|key| self.keys.insert(0, key))
    }

    pub fn rules(&self) -> Result<Vec<Rule>, ApiError> {
        let bad = |text, why| ApiError::invalid(format!("The rule {:?}: {why}", excerpt(text)));
        self.allow.iter().map(|text| text.parse().map_err(|why| bad(text, why))).collect()
    }

    /// Refuses what the operator cannot have meant.
    pub fn check(&self) -> Result<(), ApiError> {
        if !is_account_id(&self.id) {
            return Err(ApiError::constraint(&self.id, "id", "be 12 digits"));
        }
        let starts_well = self.name.starts_with(|first: char| first.is_ascii_alphabetic());
        if !starts_well || !is_word(&self.name, 64) {
            let must = "be a letter, and then up to 63 letters, digits, hyphens and underscores";
            return Err(ApiError::constraint(&self.name, "name", must));
        }
        if let Some(home) = self.home.as_ref().filter(|it| !is_word(it, 63)) {
            return Err(ApiError::constraint(home, "home", "be the name of a node"));
        }
        if self.allow.len() > MAX_RULES {
            return Err(ApiError::invalid(format!("An account may have {MAX_RULES} rules")));
        }
        self.rules().map(drop)
    }
}

impl Key {
    pub fn generate() -> io::Result<Self> {
        Ok(Self {
            access_key_id: format!("QMAK{}", hex::encode_upper(random::<8>()?)),
            secret_access_key: hex::encode(random::<20>()?),
            token: format!("qm_{}", hex::encode(random::<32>()?)),
            expires_at: None,
        })
    }
}

pub fn is_account_id(text: &str) -> bool {
    text.len() == 12 && text.bytes().all(|byte| byte.is_ascii_digit())
}

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}
