//! The tenant that a server is born with, and its secrets.

use std::io;

use serde::{Deserialize, Serialize};

use crate::versioned::Versioned;

/// The region in every ARN.
pub const REGION: &str = "us-east-1";

const FIRST_ID: &str = "000000000000";

/// A tenant. Its id names its domain.
#[derive(Clone, Serialize, Deserialize)]
pub struct Account {
    pub id: String,
    pub access_key_id: String,
    pub secret_access_key: String,
    pub token: String,
    /// The `PYTHONHASHSEED` of all its functions. With one seed their interpreters build the same
    /// tables, and so share pages; kept secret, it still defeats inputs made to collide.
    pub hash_seed: u32,
}

impl Versioned for Account {
    const FORMAT: u32 = 1;
}

impl Account {
    /// The first account, with new secrets.
    pub fn generate() -> io::Result<Self> {
        Ok(Self {
            id: FIRST_ID.into(),
            access_key_id: format!("QMAK{}", hex::encode_upper(random::<8>()?)),
            secret_access_key: hex::encode(random::<20>()?),
            token: format!("qm_{}", hex::encode(random::<32>()?)),
            // Zero would turn Python's hash randomisation off.
            hash_seed: u32::from_le_bytes(random()?).max(1),
        })
    }
}

fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}
