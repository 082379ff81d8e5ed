//! Metrics, as a line of JSON each minute and on request. Counts are those since the last line.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Options, Result, files, require};
use crate::devices::Counts;

const PERIOD: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, Deserialize)]
pub struct MetricsConfig {
    pub metrics_path: PathBuf,
    #[serde(default)]
    pub emit_id: bool,
    pub properties: Option<BTreeMap<String, String>>,
}

pub struct Metrics {
    /// Where lines go, and when the next is due.
    output: Option<(File, Instant)>,
    id: String,
    /// What every line has.
    lasting: Value,
    requests: BTreeMap<String, BTreeMap<String, u64>>,
}

impl Metrics {
    pub fn new(options: &Options) -> Self {
        let since = |clock, then: Option<u64>| {
            let now =
                Duration::try_from(clock_gettime(clock)).unwrap_or_default().as_micros() as u64;
            then.map_or(0, |then| now.saturating_sub(then))
        };
        let cpu_us = since(ClockId::ProcessCPUTime, options.launched_cpu_us);
        let lasting = json!({
            "api_server": {
                "process_startup_time_us": since(ClockId::Monotonic, options.launched_us),
                "process_startup_time_cpu_us": cpu_us.saturating_add(options.launcher_cpu_us),
            },
            "latencies_us": {},
        });
        let requests =
            ["get", "put", "patch"].map(|it| (format!("{it}_api_requests"), BTreeMap::new()));
        Self { output: None, id: options.id.clone(), lasting, requests: requests.into() }
    }

    pub fn start(&mut self, config: MetricsConfig) -> Result {
        require(self.output.is_none(), "The metrics already have a path.")?;
        self.output = Some((files::open_log(&config.metrics_path)?, Instant::now() + PERIOD));
        if config.emit_id {
            self.lasting["id"] = json!(self.id);
        }
        config.properties.into_iter().for_each(|it| self.lasting["properties"] = json!(it));
        Ok(())
    }

    pub fn due(&self) -> Option<Instant> {
        self.output.as_ref().map(|output| output.1)
    }

    /// Notes how long the last action of a kind took.
    pub fn time(&mut self, action: &str, began: Instant) {
        self.lasting["latencies_us"][action] = json!(began.elapsed().as_micros() as u64);
    }

    /// Counts a request by the first name in its path.
    pub fn count_request(&mut self, method: &str, route: &str, succeeded: bool) {
        let name = match route {
            "" => "instance_info",
            "version" => "vmm_version",
            "boot-source" => "boot_source",
            "machine-config" => "machine_cfg",
            "drives" => "drive",
            "network-interfaces" => "network",
            "actions" | "logger" | "metrics" | "mmds" | "pmem" | "serial" | "vsock" => route,
            _ => return,
        };
        if let Some(group) =
            self.requests.get_mut(&format!("{}_api_requests", method.to_lowercase()))
        {
            *group.entry(format!("{name}_count")).or_default() += 1;
            *group.entry(format!("{name}_fails")).or_default() += u64::from(!succeeded);
        }
    }

    /// Writes a line. Devices with names such as `block_root` are also added up, as `block`.
    pub fn flush(&mut self, devices: impl Iterator<Item = (String, Counts)>) -> Result {
        let Some((file, due)) = &mut self.output else { return Ok(()) };
        *due = Instant::now() + PERIOD;
        let mut groups = BTreeMap::<String, Counts>::new();
        for (name, counts) in devices {
            if let Some((kind, _)) = name.split_once('_') {
                counts.add_to(groups.entry(kind.into()).or_default());
            }
            groups.insert(name, counts);
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let parts = [
            json!({ "utc_timestamp_ms": now }),
            self.lasting.clone(),
            json!(self.requests),
            json!(groups),
        ];
        let line = Map::from_iter(parts.iter().filter_map(Value::as_object).flat_map(Map::clone));
        self.requests.values_mut().flat_map(BTreeMap::values_mut).for_each(|count| *count = 0);
        Ok(file.write_all(format!("{}\n", Value::from(line)).as_bytes())?)
    }
}
