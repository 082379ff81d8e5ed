//! `quickmatch deploy`.

mod guess;
mod image;
mod package;
mod settings;

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use base64::prelude::*;
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use quickmatch_image::Runtime;
use serde_json::{Value, json};
use ureq::SendBody;
use ureq::http::Method;

use crate::client::{Client, Refusal};
use crate::data_dir::DataDir;
use crate::request::variable;
use crate::terminal;

#[derive(clap::Args)]
#[command(after_help = "A function that exists keeps the settings that are not given, and is \
                        replaced only if the new one initialises.")]
pub struct Options {
    /// A folder or a zip
    #[arg(default_value = ".")]
    path: PathBuf,
    /// A container image in its place: a registry's reference, or an archive's path
    #[arg(long, value_name = "IMAGE", requires = "name", conflicts_with_all = ["path", "runtime", "handler"])]
    image: Option<String>,
    /// The function's name [default: the folder's or the zip's]
    #[arg(long)]
    name: Option<String>,
    /// Such as python3.11 [default: provided.al2023 for a bootstrap, nodejs20.x for an index.js,
    /// or the server's Python]
    #[arg(long)]
    runtime: Option<Runtime>,
    /// Such as app.handler [default: the one lambda_handler or handler in the code]
    #[arg(long)]
    handler: Option<String>,
    /// Set an environment variable; NAME= removes it
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, Value)>,
    /// Set a tag, such as quickmatch:isolation=fresh; KEY= removes it
    #[arg(long, value_name = "KEY=VALUE", value_parser = variable)]
    tag: Vec<(String, Value)>,
    /// The role whose credentials it is given
    #[arg(long, value_name = "ARN")]
    role: Option<String>,
    /// The memory size [default: 128]
    #[arg(long, value_name = "MIB")]
    memory: Option<u32>,
    /// How long a call may take [default: 3]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u32>,
}

pub fn run(options: Options, data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    let began = Instant::now();
    let name = options.name.clone().map_or_else(|| guess::name(&options.path), Ok)?;
    let progress = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    progress.enable_steady_tick(Duration::from_millis(100));
    stage(&progress, "Packing", None);
    let zip =
        options.image.is_none().then(|| package::load(&options.path, &progress)).transpose()?;

    let client = Client::find(data_dir)?;
    let get = client.request(Method::GET, "/2015-03-31/functions/{name}", &name);
    let existing = match client.send(get, ())? {
        Err(Refusal { status: 404, .. }) => Value::Null,
        reply => serde_json::from_slice(&reply?.body)?,
    };
    let image = options
        .image
        .as_ref()
        .map(|it| progress.suspend(|| image::Image::offer(&client, it)))
        .transpose()?;
    let mut request = settings::request(options, &existing, zip.as_deref())?;
    request["Code"] = json!({"ZipFile": zip.map(|zip| BASE64_STANDARD.encode(zip)), "ImageUri": image.as_ref().map(|it| &it.uri)});

    let body = serde_json::to_vec(&request)?;
    stage(&progress, "Uploading", Some(body.len() as u64));
    let put = client.request(Method::PUT, "/v1/functions/{name}", &name);
    let put = put.header("content-length", body.len());
    let reply = client.send(put, SendBody::from_reader(&mut Upload(&body, &progress)))?;
    progress.finish_and_clear();

    let function: Value = match reply {
        Err(Refusal { function_error: Some(error), message, log, .. }) => {
            return report_init_error(&message, &error, &log, json).map(|()| ExitCode::FAILURE);
        }
        reply => serde_json::from_slice(&reply?.body)?,
    };
    if json {
        terminal::print_json(&function)?;
    } else {
        let verb = if existing.is_null() { "Created" } else { "Replaced" };
        let kind = match (function["Runtime"].as_str(), function["Handler"].as_str()) {
            (Some(runtime), Some(handler)) => format!("{runtime}, {handler}"),
            _ => "an image".into(),
        };
        let (name, size) = (
            crate::table::cell(&function["FunctionName"]),
            HumanBytes(function["CodeSize"].as_u64().unwrap_or(0)),
        );
        let line =
            format!("{verb} {name} ({kind}, {size}) in {:.1} s", began.elapsed().as_secs_f32());
        writeln!(io::stdout(), "{}", terminal::escape(line.as_bytes()))?;
    }
    if let Some(warning) = function["StateReason"].as_str() {
        terminal::print_log(format!("quickmatch: warning: {warning}").as_bytes())?;
    }
    Ok(ExitCode::SUCCESS)
}

fn report_init_error(message: &str, error: &str, log: &str, json: bool) -> Result<()> {
    let error = serde_json::from_str(error).unwrap_or_else(|_| Value::from(error));
    if json {
        terminal::print_json(&json!({"error": message, "function_error": error, "log": log}))?;
    } else {
        terminal::print_log(log.as_bytes())?;
    }
    let cause = match (error["errorType"].as_str(), error["errorMessage"].as_str()) {
        (Some(kind), Some(detail)) => format!("{kind}: {detail}"),
        _ => error.to_string(),
    };
    Ok(terminal::print_log(format!("quickmatch: {message}. {cause}").as_bytes())?)
}

/// Shows what is being done, with a bar if the number of bytes is known.
fn stage(progress: &ProgressBar, doing: &'static str, bytes: Option<u64>) {
    let template = match bytes {
        Some(_) => "{spinner} {msg} {bar:30} {bytes}/{total_bytes}",
        None => "{spinner} {msg} {elapsed}",
    };
    progress.set_style(ProgressStyle::with_template(template).expect("both templates are valid"));
    progress.set_message(doing);
    progress.set_length(bytes.unwrap_or_default());
    progress.reset();
}

/// A request's body, which moves the bar as it is sent.
struct Upload<'a>(&'a [u8], &'a ProgressBar);

impl Read for Upload<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(rest, progress) = self;
        let count = rest.read(buffer)?;
        progress.inc(count as u64);
        if rest.is_empty() {
            stage(progress, "Initialising (a runtime's first use also builds its image)", None);
        }
        Ok(count)
    }
}
