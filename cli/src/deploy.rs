//! `quickmatch deploy`.

mod guess;
mod package;

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use base64::prelude::*;
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use quickmatch_image::Runtime;
use serde_json::{Value, json};
use ureq::SendBody;
use ureq::http::Method;

use crate::client::{Client, Refusal};
use crate::data_dir::DataDir;
use crate::terminal;

/// What a function keeps when it is deployed again, unless a flag says otherwise.
const KEPT: [&str; 9] = [
    "Description",
    "Environment",
    "Handler",
    "MemorySize",
    "RevisionId",
    "Role",
    "Runtime",
    "SnapStart",
    "Timeout",
];

#[derive(clap::Args)]
#[command(after_help = "A function that exists keeps the settings that are not given, and is \
                        replaced only if the new one initialises.")]
pub struct Options {
    /// A folder or a zip
    #[arg(default_value = ".")]
    path: PathBuf,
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
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    /// Set a tag, such as quickmatch:isolation=fresh; KEY= removes it
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    tag: Vec<(String, String)>,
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
    let zip = package::load(&options.path, &progress)?;

    let client = Client::find(data_dir)?;
    let get = client.request(Method::GET, "/2015-03-31/functions/{name}", &name);
    let existing = match client.send(get, ())? {
        Err(Refusal { status: 404, .. }) => Value::Null,
        reply => serde_json::from_slice(&reply?.body)?,
    };
    let mut request = settings(options, &existing, &zip)?;
    request["Code"] = json!({"ZipFile": BASE64_STANDARD.encode(&zip)});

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
        let text = |key| function[key].as_str().unwrap_or_default();
        let verb = if existing.is_null() { "Created" } else { "Replaced" };
        let [name, runtime, handler] = ["FunctionName", "Runtime", "Handler"].map(text);
        let (size, seconds) = (HumanBytes(zip.len() as u64), began.elapsed().as_secs_f32());
        let line = format!("{verb} {name} ({runtime}, {handler}, {size}) in {seconds:.1} s");
        writeln!(io::stdout(), "{}", terminal::escape(line.as_bytes()))?;
    }
    if let Some(warning) = function["StateReason"].as_str() {
        terminal::print_log(format!("quickmatch: warning: {warning}").as_bytes())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The flags, over what GetFunction said of the `existing` function, over guesses from the code.
fn settings(options: Options, existing: &Value, zip: &[u8]) -> Result<Value> {
    let mut request =
        Value::from_iter(KEPT.map(|key| (key, existing["Configuration"][key].clone())));
    request["Tags"] = existing["Tags"].clone();
    amend(&mut request["Tags"], options.tag);
    amend(&mut request["Environment"]["Variables"], options.env);
    for (key, given) in [("MemorySize", options.memory), ("Timeout", options.timeout)] {
        if let Some(given) = given {
            request[key] = given.into();
        }
    }

    let language = |runtime: &Value| {
        let mut words = runtime.as_str()?.split(|it: char| !it.is_ascii_alphabetic());
        words.next().map(str::to_owned)
    };
    let was = language(&request["Runtime"]);
    if let Some(runtime) = options.runtime {
        request["Runtime"] = json!(runtime);
    } else if was.is_none() {
        request["Runtime"] = json!(guess::runtime(zip)?);
    }
    // With no runtime named, the server picks its Python.
    let language = language(&request["Runtime"]).unwrap_or("python".into());
    request["Handler"] = match (options.handler, language.as_str()) {
        (Some(handler), _) => handler.into(),
        _ if was.as_ref() == Some(&language) => request["Handler"].take(),
        (None, "python") => guess::python_handler(zip)?.into(),
        (None, "nodejs") => "index.handler".into(),
        (None, "java") => bail!("give a --handler, such as example.Handler::handleRequest"),
        (None, _) => "bootstrap".into(),
    };
    Ok(request)
}

fn amend(map: &mut Value, changes: Vec<(String, String)>) {
    let mut members = map.as_object().cloned().unwrap_or_default();
    for (key, value) in changes {
        if value.is_empty() {
            members.remove(&key)
        } else {
            members.insert(key, value.into())
        };
    }
    *map = members.into();
}

fn pair(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').context("it has no `=`")?;
    Ok((key.into(), value.into()))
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

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::package::tests::zip_of;
    use super::*;

    fn request(flags: &[&str], existing: &Value, files: &[(&str, &str)]) -> Value {
        let words = ["quickmatch", "deploy"].iter().chain(flags);
        let crate::Command::Deploy(options) = crate::Options::parse_from(words).command else {
            panic!("not a deploy")
        };
        settings(options, existing, &zip_of(files)).unwrap()
    }

    fn existing() -> Value {
        json!({
            "Configuration": {
                "Runtime": "python3.11", "Handler": "old.run", "MemorySize": 512, "Timeout": 9,
                "Environment": {"Variables": {"KEEP": "1", "DROP": "2"}},
            },
            "Tags": {"quickmatch:isolation": "fresh"},
        })
    }

    #[test]
    fn deploying_again_changes_only_what_is_given() {
        let flags = ["--timeout", "5", "--env", "DROP=", "--env", "NEW=a=b"];
        let request = request(&flags, &existing(), &[("app.py", "def handler(")]);
        assert_eq!(request["Handler"], "old.run");
        assert_eq!([&request["MemorySize"], &request["Timeout"]], [512, 5]);
        assert_eq!(request["Environment"]["Variables"], json!({"KEEP": "1", "NEW": "a=b"}));
        assert_eq!(request["Tags"], existing()["Tags"]);
    }

    #[test]
    fn a_handler_does_not_outlive_its_language() {
        let request = request(&["--runtime", "provided.al2"], &existing(), &[("bootstrap", "")]);
        assert_eq!(request["Handler"], "bootstrap");
    }

    #[test]
    fn an_index_means_node_and_its_usual_handler_unless_there_is_a_python_one() {
        let node = request(&[], &Value::Null, &[("index.mjs", "")]);
        assert_eq!([&node["Runtime"], &node["Handler"]], ["nodejs20.x", "index.handler"]);
        let both = request(&[], &Value::Null, &[("index.js", ""), ("app.py", "def handler(")]);
        assert_eq!(both["Handler"], "app.handler");
    }

    #[test]
    fn a_bootstrap_means_a_custom_runtime() {
        assert_eq!(request(&[], &Value::Null, &[("bootstrap", "")])["Runtime"], "provided.al2023");
    }
}
