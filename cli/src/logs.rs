//! `quickmatch logs`.

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use ureq::http::Method;

use crate::client::Client;
use crate::data_dir::DataDir;
use crate::{table, terminal};

/// The time between two looks at a log that has no more.
const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Options {
    /// The function's name or ARN
    name: String,
    /// Go on, and show new lines as they come
    #[arg(short, long)]
    follow: bool,
    /// Begin with only the newest lines [default: all that are kept]
    #[arg(short = 'n', long, value_name = "LINES")]
    tail: Option<u32>,
}

pub fn run(
    Options { name, follow, tail }: Options,
    data_dir: &DataDir,
    json: bool,
) -> Result<ExitCode> {
    let client = Client::find(data_dir)?;
    let mut query = tail.map(|count| format!("last={count}")).unwrap_or_default();
    loop {
        let page = client.call(
            Method::GET,
            &format!("/v1/functions/{{name}}/logs?{query}"),
            &name,
            None,
        )?;
        match table::items(&page["lines"]).iter().try_for_each(|line| print(line, json)) {
            // As in `quickmatch logs -f NAME | head`.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(ExitCode::SUCCESS),
            printed => printed?,
        }
        query = format!("after={}", page["next"].as_str().unwrap_or_default());
        match (page["more"] == true, follow) {
            (true, _) => {}
            (false, true) => std::thread::sleep(POLL),
            (false, false) => return Ok(ExitCode::SUCCESS),
        }
    }
}

fn print(line: &Value, json: bool) -> io::Result<()> {
    if json {
        return terminal::print_json(line);
    }
    let [time, request, text] = ["time", "request_id", "text"].map(|key| table::cell(&line[key]));
    writeln!(
        io::stdout(),
        "{}",
        terminal::escape(format!("{time} {request:8.8} {text}").as_bytes())
    )
}
