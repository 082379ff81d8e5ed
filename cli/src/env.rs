//! `quickmatch env`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};
use quickmatch_api_server::{Access, Presence};
use serde_json::Value;

use crate::data_dir::DataDir;
use crate::terminal;

pub fn run(data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    let access = match data_dir.presence()? {
        Presence::Running(access) => access,
        Presence::Stopped(access) => {
            writeln!(io::stderr(), "quickmatch: warning: {}", data_dir.no_server()?)?;
            access
        }
        Presence::Never => bail!(data_dir.no_server()?),
    };
    if json {
        terminal::print_json(&variables(access).collect::<Value>())?;
    } else {
        write!(io::stdout(), "{}", exports(access))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Lines for a POSIX shell.
pub fn exports(access: Access) -> String {
    variables(access).map(|(name, value)| format!("export {name}={}\n", quote(&value))).collect()
}

fn variables(access: Access) -> impl Iterator<Item = (&'static str, String)> {
    // The second is for the JavaScript SDK.
    let trust = |path: String| [("AWS_CA_BUNDLE", path.clone()), ("NODE_EXTRA_CA_CERTS", path)];
    [
        ("AWS_ENDPOINT_URL", access.endpoint),
        ("AWS_ACCESS_KEY_ID", access.access_key_id),
        ("AWS_SECRET_ACCESS_KEY", access.secret_access_key),
        ("AWS_REGION", access.region.clone()),
        // boto3 and version 1 of the AWS CLI read only this one.
        ("AWS_DEFAULT_REGION", access.region),
        ("QUICKMATCH_TOKEN", access.token),
    ]
    .into_iter()
    .chain(access.ca_bundle.into_iter().flat_map(trust))
}

/// `text` as one word of a POSIX shell.
fn quote(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-./:_".contains(&byte);
    if !text.is_empty() && text.bytes().all(is_plain) {
        return text.into();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded() })]

        #[test]
        fn a_shell_reads_back_what_was_quoted(text in "[0:/' \"$~*\\\\\n\\[\\]é]{0,8}") {
            let script = format!("export VALUE={}; printf %s \"$VALUE\"", quote(&text));
            let output = Command::new("sh").args(["-c", &script]).output().unwrap();
            prop_assert_eq!(output.stdout, text.as_bytes());
        }
    }
}
