//! The byways that are measured, and the proof from their counts that each did what it is there for.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::Client;
use crate::host::output;

const FAULTY: &str = "faulty";
const SOURCES: [(&str, &str); 2] = [
    ("faulty.c", include_str!("faulty.c")),
    ("quickmatch_byway.h", include_str!("../../../gateway/sdk/quickmatch_byway.h")),
];

/// Counts come a little late.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub enum Fault {
    Spin,
    Crash,
}

#[derive(Clone, Copy)]
pub enum Rights {
    /// Delivery is guaranteed.
    Watch,
    /// Each packet waits for the function.
    Filter,
}

/// A byway of one function, on one port.
pub struct Byway<'a> {
    client: &'a Client,
    name: &'static str,
}

#[derive(Debug, Deserialize)]
struct Status {
    restarts: u64,
    offered: u64,
}

pub fn upload_faulty(client: &Client, cache: &Path) -> Result<()> {
    let folder = TempDir::new_in(cache)?;
    for (name, text) in SOURCES {
        fs::write(folder.path().join(name), text)?;
    }
    let arguments = ["-static", "-O2", "-o", FAULTY, SOURCES[0].0];
    output(Command::new("cc").args(arguments).current_dir(&folder))?;
    let program = fs::read(folder.path().join(FAULTY))?;
    client.call(&format!("PUT /v1/uploads/{FAULTY}"), &program).map(drop)
}

impl<'a> Byway<'a> {
    pub fn passing(client: &'a Client, port: SocketAddr) -> Result<Self> {
        Self { client, name: "passing" }.add(port, json!({"builtin": "pass"}), Rights::Filter)
    }

    pub fn faulty(
        client: &'a Client,
        port: SocketAddr,
        fault: Fault,
        rights: Rights,
    ) -> Result<Self> {
        let argument = match fault {
            Fault::Spin => "spin",
            Fault::Crash => "crash",
        };
        let function = json!({"upload": FAULTY, "arguments": [argument]});
        Self { client, name: FAULTY }.add(port, function, rights)
    }

    fn add(self, port: SocketAddr, mut function: Value, rights: Rights) -> Result<Self> {
        function["rights"] = match rights {
            Rights::Watch => json!(["rx-net", "rx-vm"]),
            Rights::Filter => json!(["rx-net", "rx-vm", "filter-vm", "filter-net"]),
        };
        let byway = json!({
            "name": self.name,
            "ports": [port],
            "on_failure": "closed",
            "functions": [function],
        });
        self.client.ask("POST /v1/byways", byway).and(Ok(self))
    }

    /// Fails if its function saw fewer than `packets`.
    pub fn remove_having_passed(self, packets: u64) -> Result<()> {
        let wanted = format!("passed {packets} packets");
        self.remove(&wanted, |it| it.offered >= packets && it.restarts == 0)
    }

    /// Fails unless its function has crashed, or has spun until now.
    pub fn remove_having(self, fault: Fault) -> Result<()> {
        match fault {
            Fault::Spin => self.remove("kept spinning", |it| it.offered > 0 && it.restarts == 0),
            Fault::Crash => self.remove("crashed again and again", |it| it.restarts > 1),
        }
    }

    fn remove(self, wanted: &str, has_done_so: impl Fn(&Status) -> bool) -> Result<()> {
        let (path, deadline) = (format!("/v1/byways/{}", self.name), Instant::now() + PATIENCE);
        loop {
            let byway = self.client.ask(&format!("GET {path}"), Value::Null)?;
            let status = &byway["status"][0];
            if has_done_so(&Status::deserialize(status)?) {
                return self.client.call(&format!("DELETE {path}"), b"").map(drop);
            }
            ensure!(Instant::now() < deadline, "a function should have {wanted}, and has {status}");
            thread::sleep(Duration::from_millis(20));
        }
    }
}
