//! Which data folder is meant, and finding its server.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use quickmatch_api_server::Presence;

/// How long to wait for a server, so that `quickmatch serve &` needs no sleep after it.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct DataDir {
    /// The server's folder [default: $QUICKMATCH_DATA_DIR, or ~/.local/share/quickmatch]
    #[arg(long = "data-dir", value_name = "DIR", global = true, display_order = 100)]
    pub given: Option<PathBuf>,
}

impl DataDir {
    pub fn path(&self) -> Result<PathBuf> {
        let variable = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let shared =
            || variable("XDG_DATA_HOME").or_else(|| Some(env::home_dir()?.join(".local/share")));
        (self.given.clone())
            .or_else(|| variable("QUICKMATCH_DATA_DIR"))
            .or_else(|| Some(shared()?.join("quickmatch")))
            .context("there is no home folder, so give --data-dir")
    }

    /// The folder, which is made as private as a server would make it if it is missing.
    pub fn create(&self) -> Result<PathBuf> {
        let path = self.path()?;
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
        made.with_context(|| format!("cannot create {}", path.display()))?;
        Ok(path)
    }

    /// Looks for the folder's server, and gives one that is starting a moment to do so.
    pub fn presence(&self) -> Result<Presence> {
        let (path, began) = (self.path()?, Instant::now());
        loop {
            let presence =
                Presence::of(&path).with_context(|| format!("cannot read {}", path.display()))?;
            if matches!(presence, Presence::Running(_)) || began.elapsed() > PATIENCE {
                return Ok(presence);
            }
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// What to say when it has none.
    pub fn no_server(&self) -> Result<String> {
        let path = self.path()?;
        Ok(format!("no server is running on {}; start one with `quickmatch serve`", path.display()))
    }
}
