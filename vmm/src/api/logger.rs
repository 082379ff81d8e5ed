//! The log, in Firecracker's layout. A guest can cause no line but its boot time, so there is no
//! limit on the rate.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::SystemTime;

use log::{LevelFilter, Log, Metadata, Record};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::{Result, files};

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LoggerConfig {
    pub log_path: Option<PathBuf>,
    pub level: Option<Level>,
    pub module: Option<String>,
    pub show_level: Option<bool>,
    pub show_log_origin: Option<bool>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Level(LevelFilter);

impl FromStr for Level {
    type Err = String;

    fn from_str(name: &str) -> std::result::Result<Self, String> {
        let usual = if name.eq_ignore_ascii_case("warning") { "warn" } else { name };
        usual
            .parse()
            .map(Self)
            .or(Err(format!("{name:?} is not Off, Error, Warn, Info, Debug or Trace")))
    }
}

impl TryFrom<String> for Level {
    type Error = String;

    fn try_from(name: String) -> std::result::Result<Self, String> {
        name.parse()
    }
}

impl From<Level> for String {
    fn from(level: Level) -> Self {
        level.0.to_string()
    }
}

struct Settings {
    id: String,
    /// With none, lines go to standard output.
    file: Option<File>,
    module: String,
    show_level: bool,
    show_origin: bool,
}

struct Logger(RwLock<Settings>);

static LOGGER: Logger = Logger(RwLock::new(Settings {
    id: String::new(),
    file: None,
    module: String::new(),
    show_level: false,
    show_origin: false,
}));

pub fn start(id: &str, config: &LoggerConfig) -> Result {
    LOGGER.0.write().id = id.into();
    log::set_logger(&LOGGER)?;
    log::set_max_level(LevelFilter::Info);
    change(config)
}

/// Changes the settings that `config` has.
pub fn change(config: &LoggerConfig) -> Result {
    let file = config.log_path.as_deref().map(files::open_log).transpose()?;
    let settings = &mut *LOGGER.0.write();
    settings.file = file.or(settings.file.take());
    settings.module = config.module.as_ref().unwrap_or(&settings.module).clone();
    settings.show_level = config.show_level.unwrap_or(settings.show_level);
    settings.show_origin = config.show_log_origin.unwrap_or(settings.show_origin);
    config.level.into_iter().for_each(|level| log::set_max_level(level.0));
    Ok(())
}

impl Log for Logger {
    /// Libraries log what guests do wrong, without bound.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let module = metadata.target();
        module.starts_with(env!("CARGO_CRATE_NAME")) && module.starts_with(&self.0.read().module)
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let Settings { id, file, show_level, show_origin, .. } = &*self.0.read();
        let mut source = format!("{id}:{}", std::thread::current().name().unwrap_or("-"));
        if *show_level {
            source += &format!(":{}", record.level());
        }
        if *show_origin {
            source += &format!(":{}:{}", record.file().unwrap_or("?"), record.line().unwrap_or(0));
        }
        let time = humantime::format_rfc3339_nanos(SystemTime::now()).to_string();
        let line = format!("{} [{source}] {}\n", time.trim_end_matches('Z'), record.args());
        // A line that finds a pipe full is lost. A guest can fill standard output.
        let _ = match file.as_ref() {
            Some(mut file) => file.write_all(line.as_bytes()),
            None => crate::host::write_what_fits(io::stdout(), line.as_bytes()).map(drop),
        };
    }

    fn flush(&self) {}
}
