//! `quickmatch account`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use quickmatch_api_server::{Access, REGION};
use serde_json::{Value, json};
use ureq::http::Method;

use crate::client::Client;
use crate::data_dir::DataDir;
use crate::{env, table, terminal};

const ALL: &str = "/v1/accounts";
const ONE: &str = "/v1/accounts/{name}";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add an account, and print its credentials as `quickmatch env` would
    Add {
        name: String,
        /// Its 12 digits, such as those that it has on AWS [default: random]
        #[arg(long)]
        id: Option<String>,
        #[command(flatten)]
        terms: Terms,
    },
    /// List accounts
    Ls,
    /// Change an account's quotas or egress rules
    Set {
        name: String,
        #[command(flatten)]
        terms: Terms,
    },
    /// Give an account a new key, and print it
    Rotate {
        name: String,
        /// How long the last key goes on working
        #[arg(long, value_name = "SECONDS", default_value_t = 0)]
        grace: u32,
    },
    /// Remove an account that owns nothing
    Rm {
        name: String,
        /// Delete its functions, layers, logs, VMs, uploads and templates too
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
pub struct Terms {
    /// Calls at once [at first: 100]
    #[arg(long, value_name = "N")]
    concurrency: Option<u32>,
    /// Functions and their versions [at first: 1000]
    #[arg(long, value_name = "N")]
    functions: Option<u32>,
    /// The code of functions and layers [at first: 10240]
    #[arg(long, value_name = "MIB")]
    code: Option<u32>,
    /// Events that wait [at first: 256]
    #[arg(long, value_name = "MIB")]
    queue: Option<u32>,
    /// VMs at once [at first: 20]
    #[arg(long, value_name = "N")]
    vms: Option<u32>,
    /// An egress rule, as for `serve`. Those given replace all, and `--allow=` leaves none
    #[arg(long, value_name = "RULE")]
    allow: Option<Vec<String>>,
    /// Close public addresses and DNS too, but for what a rule opens
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    sealed: Option<bool>,
    /// The node of a cluster that answers for its VMs, uploads and templates
    #[arg(long, value_name = "NODE")]
    home: Option<String>,
}

pub fn run(command: Command, data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    let client = Client::find(data_dir)?;
    match command {
        Command::Add { name, id, terms } => {
            let mut request = terms.request();
            (request["name"], request["id"]) = (name.into(), id.into());
            print_key(&client, &client.call(Method::POST, ALL, "", Some(request))?, json)?;
        }
        Command::Rotate { name, grace } => {
            let request = Some(json!({"grace_seconds": grace}));
            print_key(
                &client,
                &client.call(Method::POST, "/v1/accounts/{name}/keys", &name, request)?,
                json,
            )?;
        }
        Command::Ls => {
            terminal::print_reply(&client.call(Method::GET, ALL, "", None)?, json, |it| {
                list(&it["accounts"])
            })?;
        }
        Command::Set { name, terms } => {
            let account = client.call(Method::PATCH, ONE, &name, Some(terms.request()))?;
            terminal::print_reply(&account, json, |it| list(&json!([it])))?;
        }
        Command::Rm { name, force } => {
            let deleted = client.delete_all(&format!("{ONE}?force={force}"), vec![name])?;
            terminal::print_reply(&deleted, json, terminal::silence)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Terms {
    fn request(self) -> Value {
        let Self { concurrency, functions, code, queue, vms, allow, sealed, home } = self;
        json!({
            "quotas": {"concurrency": concurrency, "functions": functions, "code_mib": code, "queue_mib": queue, "vms": vms},
            "allow": allow.map(|rules| Vec::from_iter(rules.into_iter().filter(|it| !it.is_empty()))),
            "sealed": sealed,
            "home": home,
        })
    }
}

fn list(accounts: &Value) -> String {
    let rows = table::items(accounts).iter().map(|account| {
        let mut row = account["quotas"].clone();
        ["name", "id", "sealed"].into_iter().for_each(|key| row[key] = account[key].clone());
        row["allow"] =
            Some(table::joined(&account["allow"], " ")).filter(|it| !it.is_empty()).into();
        row["key"] = account["keys"][0]["access_key_id"].clone();
        row
    });
    let columns = [
        "name",
        "id",
        "key",
        "concurrency",
        "functions",
        "code_mib",
        "queue_mib",
        "vms",
        "sealed",
        "allow",
    ];
    table::rows(&rows.collect(), &columns)
}

fn print_key(client: &Client, account: &Value, json: bool) -> io::Result<()> {
    if json {
        return terminal::print_json(account);
    }
    let [access_key_id, secret_access_key, token] = ["access_key_id", "secret_access_key", "token"]
        .map(|it| table::cell(&account["keys"][0][it]));
    let (endpoint, ca_bundle) = (client.endpoint.clone(), client.ca_bundle.clone());
    let access = Access {
        endpoint,
        access_key_id,
        secret_access_key,
        region: REGION.into(),
        token,
        ca_bundle,
    };
    write!(io::stdout(), "{}", terminal::escape(env::exports(access).as_bytes()))
}
