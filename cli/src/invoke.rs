//! `quickmatch invoke`.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use ureq::http::Method;

use crate::client::{Client, Reply};
use crate::data_dir::DataDir;
use crate::terminal;
use crate::text::without_mark;

/// Lambda's limit on an event, in bytes.
const MAX_EVENT: usize = 6 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// The function's name or ARN
    name: String,
    /// The event, as JSON, or - to read it from standard input [default: {}]
    #[arg(allow_negative_numbers = true)]
    payload: Option<String>,
    /// Read the event from a file, or - for standard input
    #[arg(long, value_name = "PATH", conflicts_with = "payload")]
    file: Option<PathBuf>,
    /// Show the last 4 KB of the function's log, on standard error
    #[arg(long)]
    log: bool,
}

pub fn run(options: Options, data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    let payload = match (options.payload, options.file) {
        (Some(dash), _) if dash == "-" => read(Path::new(&dash))?,
        (Some(payload), _) => payload.into_bytes(),
        (None, Some(path)) => read(&path)?,
        (None, None) => Vec::new(),
    };
    let client = Client::find(data_dir)?;
    let request = client
        .request(Method::POST, "/2015-03-31/functions/{name}/invocations", &options.name)
        .header("x-amz-log-type", if options.log { "Tail" } else { "None" });
    let Reply { headers, body } = client.send(request, without_mark(payload)?)??;

    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let log = header("x-amz-log-result").map(|log| BASE64_STANDARD.decode(log)).transpose()?;
    let function_error = header("x-amz-function-error");
    if json {
        let text = || String::from_utf8_lossy(&body).into();
        terminal::print_json(&json!({
            "payload": serde_json::from_slice::<Value>(&body).unwrap_or_else(|_| text()),
            "function_error": function_error,
            "start": header("x-quickmatch-start"),
            "request_id": header("x-amzn-requestid"),
            "log": log.as_deref().map(String::from_utf8_lossy),
        }))?;
    } else {
        terminal::print_log(&log.unwrap_or_default())?;
        let mut stdout = io::stdout();
        if stdout.is_terminal() {
            writeln!(stdout, "{}", terminal::escape(&body).trim_end())?;
        } else {
            // A newline cannot change what JSON means. Anything else is passed on exactly.
            let is_json = serde_json::from_slice::<IgnoredAny>(&body).is_ok();
            let newline = is_json && !body.ends_with(b"\n");
            stdout.write_all(&body)?;
            stdout.write_all(if newline { b"\n" } else { b"" })?;
            stdout.flush()?;
        }
    }
    Ok(if function_error.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let (mut bytes, limit) = (Vec::new(), MAX_EVENT as u64 + 1);
    if path == "-" {
        io::stdin().take(limit).read_to_end(&mut bytes).context("cannot read standard input")?;
    } else {
        File::open(path)
            .and_then(|file| file.take(limit).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {}", path.display()))?;
    }
    // More likely a step before this one failed than that `{}` was meant.
    ensure!(!bytes.is_empty(), "the event is empty; for no event, give none or {{}}");
    ensure!(bytes.len() <= MAX_EVENT, "an event must be at most {MAX_EVENT} bytes");
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_file_is_not_taken_for_an_event() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert!(read(file.path()).unwrap_err().to_string().contains("empty"));
    }
}
