//! `quickmatch runtime`. It works on the data folder, whether or not a server is running.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use quickmatch_image::{Runtime, RuntimeStore};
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
        #[arg(long, value_name = "DIR")]
        from: Option<PathBuf>,
    },
    /// List the runtimes that functions can use
    Ls,
    /// Delete a runtime's image, and forget where it was added from
    Rm {
        /// Lambda's name for it
        name: Runtime,
    },
}

#[derive(Serialize)]
struct Row {
    name: Runtime,
    interpreter: Option<PathBuf>,
    /// `None` until the image is built.
    image_bytes: Option<u64>,
}

impl Row {
    fn of(store: &RuntimeStore, name: Runtime) -> Result<Self> {
        let image = store.stored(name).and_then(|image| fs::metadata(image.path()).ok());
        let image_bytes = image.map(|image| image.len());
        Ok(Self { name, interpreter: store.interpreter(name)?, image_bytes })
    }

    fn line(&self) -> String {
        let size = self.image_bytes.map_or("not built".into(), |it| format!("{} MiB", it >> 20));
        let from = self.interpreter.as_ref().map(|it| it.as_os_str().as_encoded_bytes());
        format!("{:<17}{size:<11}{}", self.name.to_string(), terminal::escape(from.unwrap_or(b"-")))
    }
}

pub fn run(command: Command, data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    let data = data_dir.path()?;
    let store = RuntimeStore::new(data.join("runtimes"));
    let (value, text) = match command {
        Command::Add { name, from } => {
            data_dir.create()?;
            match from {
                Some(folder) => store.add(name, &folder)?,
                None => store.image(name)?,
            };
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
