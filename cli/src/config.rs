//! The TOML file of `--config`.
//!
//! Its keys are the command's flags, and become flags, so the two cannot come to differ. Only what
//! holds secrets has tables of its own.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, Command};
use quickmatch_api_server::{Registry, Role};
use serde::Deserialize;
use toml::{Table, Value};

use crate::text::without_mark;

const MAX_BYTES: u64 = 1 << 20;

/// What no flag can say.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Tables {
    pub role: Vec<Role>,
    pub registry: Vec<Registry>,
}

/// Adds to `words` the flags that a file which they name has, and they lack.
pub fn complete(mut program: Command, words: &mut Vec<OsString>) -> Result<Tables> {
    let matches = program.clone().ignore_errors(true).try_get_matches_from(&*words);
    let Some((name, given)) = matches.as_ref().ok().and_then(ArgMatches::subcommand) else {
        return Ok(Tables::default());
    };
    program.build();
    let (Ok(Some(path)), Some(command)) =
        (given.try_get_one::<PathBuf>("config"), program.find_subcommand(name))
    else {
        return Ok(Tables::default());
    };
    let mut add = || {
        let (table, tables) = read(path)?;
        words.extend(flags(table, command, given)?.into_iter().map(OsString::from));
        anyhow::Ok(tables)
    };
    add().with_context(|| format!("cannot use {}", path.display()))
}

fn read(path: &Path) -> Result<(Table, Tables)> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is over {MAX_BYTES} bytes");
    let text = String::from_utf8(without_mark(bytes)?).context("it is not UTF-8")?;
    // The parser would quote the line, which may hold a secret.
    let explain = |error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow!("line {}: {}", before.matches('\n').count() + 1, error.message())
    };
    Ok((toml::from_str(&text).map_err(explain)?, toml::from_str(&text).map_err(explain)?))
}

fn flags(table: Table, command: &Command, given: &ArgMatches) -> Result<Vec<String>> {
    let mut flags = Vec::new();
    for (key, value) in table.into_iter().filter(|(key, _)| key != "role" && key != "registry") {
        let settings = || {
            command
                .get_arguments()
                .filter(|it| it.get_action().takes_values() && it.get_id() != "config")
        };
        let Some(flag) = settings().find(|it| it.get_long() == Some(&key)) else {
            let known = Vec::from_iter(settings().filter_map(|it| it.get_long())).join(", ");
            bail!("{key:?} is no setting. There are {known}, role and registry");
        };
        if given.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine) {
            continue;
        }
        for value in if let Value::Array(all) = value { all } else { vec![value] } {
            flags.push(match value {
                Value::String(text) => format!("--{key}={text}"),
                Value::Integer(number) => format!("--{key}={number}"),
                other => bail!(
                    "{key} must be text, a whole number or a list, and is a {}",
                    other.type_str()
                ),
            });
        }
    }
    Ok(flags)
}
