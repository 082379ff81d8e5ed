//! `quickmatch doctor`.

mod host;
mod jails;
mod kvm;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};
use serde::Serialize;

use crate::data_dir::DataDir;
use crate::terminal;

/// What one check found.
#[derive(Serialize)]
struct Finding {
    status: Status,
    detail: String,
    /// What to do about it.
    advice: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Functions run, but more slowly, or only some of them.
    Warn,
    /// No function can run.
    Fail,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

impl Finding {
    fn ok(detail: impl Into<String>) -> Self {
        Self { status: Status::Ok, detail: detail.into(), advice: None }
    }

    fn warn(detail: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { status: Status::Warn, detail: detail.into(), advice: Some(advice.into()) }
    }

    fn fail(detail: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { status: Status::Fail, ..Self::warn(detail, advice) }
    }
}

pub fn run(data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    let mut findings = match kvm::create_vm() {
        Ok(vm) => vec![
            ("kvm", Finding::ok("made a VM and a vCPU")),
            ("kvm capabilities", kvm::capabilities(&vm)),
            ("paging", kvm::paging()),
            ("KVM_PRE_FAULT_MEMORY", kvm::pre_fault(&vm)),
            ("protection keys", kvm::keys()),
        ],
        Err(finding) => vec![("kvm", finding)],
    };
    findings.push(("vmm", host::vmm()));
    findings.extend(crate::host::vmm_path().map(|vmm| ("jails", jails::check(&vmm))));
    findings.extend([
        ("userfaultfd", host::userfaultfd()),
        ("huge pages", host::huge_pages()),
        ("vm.max_map_count", host::max_map_count()),
        ("open files", host::open_files()),
        ("runtimes", host::runtimes(&data_dir.path()?)),
        ("pip", host::pip()),
        ("data folder", host::data_dir(&data_dir.path()?)),
    ]);
    let checks: Vec<_> =
        findings.into_iter().map(|(name, finding)| Check { name, finding }).collect();
    let ready = checks.iter().all(|check| check.finding.status != Status::Fail);
    if json {
        terminal::print_json(&serde_json::json!({"ready": ready, "checks": checks}))?;
    } else {
        print(&checks, ready)?;
    }
    Ok(if ready { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Fails, with advice, on a host that cannot make a VM.
pub fn require_kvm() -> Result<()> {
    match kvm::create_vm() {
        Ok(_) => Ok(()),
        Err(Finding { detail, advice, .. }) => bail!("{detail}. {}", advice.unwrap_or_default()),
    }
}

fn print(checks: &[Check], ready: bool) -> io::Result<()> {
    let mut stdout = io::stdout();
    for Check { name, finding } in checks {
        let status = match finding.status {
            Status::Ok => "ok",
            Status::Warn => "warn",
            Status::Fail => "FAIL",
        };
        writeln!(stdout, "{status:6}{name:22}{}", terminal::escape(finding.detail.as_bytes()))?;
        if let Some(advice) = &finding.advice {
            writeln!(stdout, "{:28}{advice}", "")?;
        }
    }
    writeln!(stdout, "\nThis host {} run functions.", if ready { "can" } else { "cannot yet" })
}
