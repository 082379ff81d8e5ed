//! `quickmatch env`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};
use quickmatch_api_server::Presence;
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
    let variables = [
        ("AWS_ENDPOINT_URL", access.endpoint),
        ("AWS_ACCESS_KEY_ID", access.access_key_id),
        ("AWS_SECRET_ACCESS_KEY", access.secret_access_key),
        ("AWS_REGION", access.region.clone()),
        // boto3 and version 1 of the AWS CLI read only this one.
        ("AWS_DEFAULT_REGION", access.region),
        ("QUICKMATCH_TOKEN", access.token),
    ];
    if json {
        terminal::print_json(&Value::from_iter(variables))?;
    } else {
        for (name, value) in variables {
            writeln!(io::stdout(), "export {name}={}", quote(&value))?;
        }
    }
    Ok(ExitCode::SUCCESS)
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
