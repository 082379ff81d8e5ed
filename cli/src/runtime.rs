//! `quickmatch runtime`. It works on the data folder, whether or not a server is running.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use quickmatch_image::{Reference, Registries, Registry, Runtime, RuntimeStore, Source};
use serde::Serialize;
use serde_json::json;

use crate::data_dir::DataDir;
use crate::terminal;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Build a runtime's image now, and not when a function first needs it
    Add {
        /// Lambda's name for it, such as python3.12
        name: Runtime,
        /// The installation to build it from [default: the host's own]
        #[arg(long, value_name = "DIR", conflicts_with = "image")]
        from: Option<PathBuf>,
        #[command(flatten)]
        image: Image,
    },
    /// List the runtimes that functions can use
    Ls,
    /// Delete a runtime's image, and forget where it was added from
    Rm {
        /// Lambda's name for it
        name: Runtime,
    },
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Image {
    /// A container image to use instead: a registry's reference, or an archive's path
    #[arg(long, value_name = "IMAGE")]
    image: Option<String>,
    /// Reach the registry without TLS
    #[arg(long, requires = "image")]
    plain_http: bool,
    /// Sign in to the registry, with the password on standard input
    #[arg(long, value_name = "NAME", requires = "image")]
    username: Option<String>,
}

impl Image {
    fn import(&self, image: &str, store: &RuntimeStore, name: Runtime) -> Result<()> {
        if is_archive(image) {
            let archive = File::open(image).with_context(|| format!("cannot open {image}"))?;
            let origin = std::path::absolute(image)?;
            store.import(name, Source::Archive(&archive), &origin.to_string_lossy())?;
        } else {
            let registry = Registry {
                host: image.parse::<Reference>()?.host().into(),
                plain_http: self.plain_http,
                username: self.username.clone(),
                password: self.username.as_ref().map(|_| password()).transpose()?,
            };
            // It is the operator who names the image, so no address is out of bounds.
            let registries = Registries::new(vec![registry], |_| true)?;
            let source = Source::Registry { reference: image, registries: &registries };
            store.import(name, source, image)?;
        }
        Ok(())
    }
}

/// Whether an `--image` is a path. A mistyped one must not be looked for on Docker Hub.
pub fn is_archive(image: &str) -> bool {
    let has_ending = [".tar", ".gz", ".tgz", ".zst"].iter().any(|end| image.ends_with(end));
    has_ending || image.starts_with(['.', '/']) || Path::new(image).is_file()
}

fn password() -> Result<String> {
    const MAX_BYTES: u64 = 64 << 10;
    let text =
        io::read_to_string(io::stdin().take(MAX_BYTES)).context("cannot read the password")?;
    Ok(text.trim_end_matches(['\r', '\n']).into())
}

#[derive(Serialize)]
struct Row {
    name: Runtime,
    interpreter: Option<PathBuf>,
    /// The container image that it came from.
    #[serde(skip_serializing_if = "Option::is_none")]
    image: Option<String>,
    /// `None` until the image is built.
    image_bytes: Option<u64>,
}

impl Row {
    fn of(store: &RuntimeStore, name: Runtime) -> Result<Self> {
        let stored = store.stored(name);
        let image = stored.as_ref().and_then(|it| it.origin()).map(str::to_owned);
        let image_bytes = stored.and_then(|it| fs::metadata(it.path()).ok()).map(|it| it.len());
        Ok(Self { name, interpreter: store.interpreter(name)?, image, image_bytes })
    }

    fn line(&self) -> String {
        let size = self.image_bytes.map_or("not built".into(), |it| format!("{} MiB", it >> 20));
        let from = self.interpreter.as_ref().map(|it| it.as_os_str().as_encoded_bytes());
        let from = from.or(self.image.as_deref().map(str::as_bytes));
        format!("{:<17}{size:<11}{}", self.name.to_string(), terminal::escape(from.unwrap_or(b"-")))
    }
}

pub fn run(command: Command, data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    let data = data_dir.path()?;
    let store = RuntimeStore::new(data.join("runtimes"));
    let (value, text) = match command {
        Command::Add { name, from, image } => {
            data_dir.create()?;
            match (from, &image.image) {
                (Some(folder), _) => drop(store.add(name, &folder)?),
                (None, Some(named)) => image.import(named, &store, name)?,
                (None, None) => drop(store.image(name)?),
            }
            let row = Row::of(&store, name)?;
            (serde_json::to_value(&row)?, row.line())
        }
        Command::Ls => {
            let rows = store.available().into_iter().map(|name| Row::of(&store, name));
            let rows = rows.collect::<Result<Vec<_>>>()?;
            let lines: Vec<_> = rows.iter().map(Row::line).collect();
            let text = format!("{:<17}{:<11}FROM\n{}", "RUNTIME", "IMAGE", lines.join("\n"));
            (json!({"runtimes": serde_json::to_value(rows)?}), text)
        }
        Command::Rm { name } => {
            ensure!(store.remove(name)?, "{} has no image of {name}", data.display());
            (json!({"removed": name}), format!("Removed {name}"))
        }
    };
    if json {
        terminal::print_json(&value)?;
    } else {
        writeln!(io::stdout(), "{text}")?;
    }
    Ok(ExitCode::SUCCESS)
}
