//! The AWS credentials that the operator gives to functions, by their `Role`.

mod desk;

use std::ffi::OsString;
use std::fmt;
use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;
use tokio::sync::Mutex;
use tokio::time::timeout;

pub use self::desk::{Desk, VARIABLES};
use crate::account::Account;

const COMMAND_LIMIT: Duration = Duration::from_secs(30);
const MAX_OUTPUT: u64 = 64 * 1024;

/// The server's own secrets. A command that finds these may well print them, for functions to have.
const WITHHELD: [&str; 7] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "QUICKMATCH_S3_ACCESS_KEY_ID",
    "QUICKMATCH_S3_SECRET_ACCESS_KEY",
    "QUICKMATCH_S3_SESSION_TOKEN",
    "QUICKMATCH_TOKEN",
];

/// The life of credentials that state none. AWS's SDKs need one, and ask again before it ends.
const LIFE: SignedDuration = SignedDuration::from_hours(1);

/// How long a command that has just run is left alone, whatever came of it.
const REST: SignedDuration = SignedDuration::from_secs(1);

/// One of the operator's roles: keys, or a command that prints some.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Role {
    arn: String,
    /// The names or ids of the accounts that may use it.
    #[serde(default = "only_the_operator")]
    accounts: Vec<String>,
    access_key_id: Option<String>,
    secret_access_key: Option<String>,
    session_token: Option<String>,
    /// A program and its arguments. It prints what AWS's `credential_process` does.
    #[serde(default)]
    command: Vec<String>,
}

pub fn only_the_operator() -> Vec<String> {
    vec![crate::account::OPERATOR.1.into()]
}

/// Every role.
pub struct Roles(Vec<Arc<Issuer>>);

/// A role, and the credentials that it last gave.
pub struct Issuer {
    role: Role,
    /// With the time after which they are to be got again.
    cached: Arc<Mutex<(Option<Credentials>, Timestamp)>>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Credentials {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<Timestamp>,
}

impl Role {
    /// Its command, for a server that has this `environment`.
    fn command(&self, environment: impl Iterator<Item = (OsString, OsString)>) -> Command {
        let passed = environment.filter(|(name, _)| WITHHELD.iter().all(|secret| name != secret));
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env_clear().envs(passed).env("QUICKMATCH_ROLE", &self.arn);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
        command
    }
}

impl Roles {
    pub fn new(roles: Vec<Role>) -> io::Result<Self> {
        for role in &roles {
            let keys = (&role.access_key_id, &role.secret_access_key, &role.session_token);
            if !matches!(
                (keys, &role.command[..]),
                ((Some(_), Some(_), _), []) | ((None, None, None), [_, ..])
            ) {
                return Err(io::Error::other(format!(
                    "the role {} needs either access-key-id and secret-access-key, or a command",
                    role.arn
                )));
            }
        }
        Ok(Self(
            roles.into_iter().map(|role| Issuer { role, cached: Arc::default() }.into()).collect(),
        ))
    }

    /// The first that has this ARN and is open to `account`.
    pub fn find(&self, account: &Account, arn: &str) -> Option<Arc<Issuer>> {
        let is_open = |role: &Role| role.accounts.iter().any(|name| account.answers_to(name));
        self.0.iter().find(|it| it.role.arn == arn && is_open(&it.role)).cloned()
    }
}

impl Issuer {
    /// Credentials that have not expired, if there are any to be had. Those who ask while the
    /// command runs share its result.
    async fn credentials(self: &Arc<Self>) -> Option<Credentials> {
        let Role { access_key_id, secret_access_key, session_token, .. } = self.role.clone();
        if let Some((access_key_id, secret_access_key)) = access_key_id.zip(secret_access_key) {
            let expiration = Some(Timestamp::now() + LIFE);
            return Some(Credentials {
                access_key_id,
                secret_access_key,
                session_token,
                expiration,
            });
        }
        let (issuer, mut cached) = (self.clone(), self.cached.clone().lock_owned().await);
        // A task, so that a slow command outlasts the SDK that gives up on it and asks again.
        let refresh = async move {
            let (credentials, due) = &mut *cached;
            if *due <= Timestamp::now() {
                *due = issuer.renew(credentials).await;
            }
            credentials.clone().filter(|it| it.expiration > Some(Timestamp::now()))
        };
        tokio::spawn(refresh).await.ok()?
    }

    /// Returns when to do so again: halfway through their life. A failure leaves the old ones.
    async fn renew(&self, credentials: &mut Option<Credentials>) -> Timestamp {
        let printed =
            timeout(COMMAND_LIMIT, self.run()).await.unwrap_or_else(|late| Err(late.into()));
        let now = Timestamp::now();
        match printed {
            Ok(mut new) => {
                let life = new.expiration.get_or_insert(now + LIFE).duration_since(now);
                *credentials = Some(new);
                now + (life / 2).max(REST)
            }
            Err(error) => {
                tracing::error!("The command of the role {} failed: {error}", self.role.arn);
                now + REST
            }
        }
    }

    async fn run(&self) -> io::Result<Credentials> {
        let mut child = self.role.command(std::env::vars_os()).spawn()?;
        let output = read(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?).await?;
        let status = child.wait().await?;
        if !status.success() {
            return Err(io::Error::other(status.to_string()));
        }
        // The parser's own message might quote a secret.
        let unreadable = |error: serde_json::Error| {
            let wanted = "AccessKeyId, SecretAccessKey, and perhaps SessionToken and Expiration";
            io::Error::other(format!("expected JSON with {wanted}, at column {}", error.column()))
        };
        let credentials: Credentials = serde_json::from_slice(&output).map_err(unreadable)?;
        match credentials.expiration.filter(|&end| end <= Timestamp::now()) {
            Some(end) => Err(io::Error::other(format!("its credentials expired at {end}"))),
            None => Ok(credentials),
        }
    }
}

async fn read(from: impl AsyncRead + Unpin) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(MAX_OUTPUT).read_to_end(&mut bytes).await.and(Ok(bytes))
}

/// It shows no secret.
impl fmt::Debug for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Role").field("arn", &self.arn).finish_non_exhaustive()
    }
}

impl fmt::Debug for Issuer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.role.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_command_has_the_servers_environment_without_its_secrets() {
        let role: Role =
            serde_json::from_str(r#"{"arn": "arn", "command": ["/usr/bin/env"]}"#).unwrap();
        let names = ["AWS_PROFILE", "AWS_SECRET_ACCESS_KEY", "QUICKMATCH_S3_SECRET_ACCESS_KEY"];
        let environment = names.into_iter().map(|name| (name.into(), "x".into()));
        let printed = role.command(environment).output().await.unwrap().stdout;
        assert_eq!(str::from_utf8(&printed), Ok("AWS_PROFILE=x\nQUICKMATCH_ROLE=arn\n"));
    }
}
