//! The `clone` benchmark: from asking for clones of a Linux VM until the shell of each has answered.

use std::fs::{self, File};
use std::io::{self, PipeWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use quickmatch_api_server::Config;
use serde_json::{Value, json};
use tokio::runtime::{Builder, Handle};

use crate::bench::Bench;
use crate::client::Client;
use crate::figures::{Figures, micros, percentile};
use crate::options::Options;
use crate::systems::firecracker::{Process, loading, saving};
use crate::systems::{memory_file, path_of};
use crate::usage;

const MEMORY_MIB: u32 = 192;

/// The console's echo of the question is not its answer.
const QUESTION: &[u8] = b"echo $((6 * 7))up\n";
const ANSWER: &str = "42up";

const GLANCE: Duration = Duration::from_micros(500);

/// A guest that is booting drops its input.
const ASK_AGAIN: Duration = Duration::from_secs(1);

const PATIENCE: Duration = Duration::from_secs(300);

/// The time in which the first clone teaches its template.
const LESSON: Duration = Duration::from_secs(2);

/// A running VM, which ends when it is dropped.
trait Vm {
    fn ask(&self) -> Result<()>;
    fn console(&self) -> Result<Vec<u8>>;
}

/// Starts so many clones.
type Cloner<'a> = Box<dyn Fn(usize) -> Result<Vec<Box<dyn Vm + 'a>>> + 'a>;

pub fn run(options: &Options) -> Result<Figures> {
    let (bench, mut figures) = (Bench::new(options)?, Figures::default());
    let (kernel, initrd) =
        options.kernel.as_deref().zip(options.initrd.as_deref()).context("no kernel")?;
    let folder = tempfile::tempdir_in(&bench.cache)?;
    let config = Config { listen: ([127, 0, 0, 1], 0).into(), ..Config::new(folder.path()) };
    let server = bench.serve(config)?;
    let (client, reaper) =
        (Client::connect(&server)?, Builder::new_multi_thread().enable_all().build()?);
    let _entered = reaper.enter();

    eprintln!("Booting.");
    let mut systems = vec![("quickmatch", ours(&client, [kernel, initrd], &options.cmdline)?)];
    if let Some(binary) = &options.firecracker {
        systems.push(("firecracker", stock(binary, [kernel, initrd], &options.cmdline)?));
    }
    for count in [1, options.clones.into()] {
        let mut samples = vec![(Vec::new(), Vec::new()); systems.len()];
        for _ in 0..if count == 1 { options.rounds(11, 51) } else { options.rounds(3, 7) } {
            for ((_, clone), (times, bytes)) in systems.iter().zip(&mut samples) {
                let (floor, began) = (usage::used_at_rest()?, Instant::now());
                let vms = clone(count)?;
                answered(&vms)?;
                times.push(micros(began.elapsed()));
                bytes.push((usage::used()? - floor) as f64);
            }
        }
        for ((system, _), (times, bytes)) in systems.iter().zip(samples) {
            figures.add_latencies(&count.to_string(), system, &times);
            figures.add(&count.to_string(), system, "host_bytes", percentile(bytes, 50));
        }
    }
    Ok(figures)
}

/// Returns once each has answered one more time.
fn answered(vms: &[Box<dyn Vm + '_>]) -> Result<()> {
    let (began, mut asked) = (Instant::now(), Instant::now());
    vms.iter().try_for_each(|vm| vm.ask())?;
    for vm in vms {
        while !String::from_utf8_lossy(&vm.console()?).contains(ANSWER) {
            ensure!(began.elapsed() < PATIENCE, "a guest's console has no shell that answers");
            if asked.elapsed() > ASK_AGAIN {
                asked = vm.ask().map(|()| Instant::now())?;
            }
            thread::sleep(GLANCE);
        }
    }
    Ok(())
}

/// Waits for a guest's shell, and for it to have dealt with every question, so that no clone
/// answers one that was put to its template.
fn booted<'a>(vm: impl Vm + 'a) -> Result<Box<dyn Vm + 'a>> {
    let vms: [Box<dyn Vm>; 1] = [Box::new(vm)];
    answered(&vms)?;
    let ([vm], mut seen) = (vms, Vec::new());
    for _ in 0..PATIENCE.as_secs() {
        if std::mem::replace(&mut seen, vm.console()?) == seen {
            break;
        }
        thread::sleep(ASK_AGAIN);
    }
    Ok(vm)
}

struct Ours<'a> {
    client: &'a Client,
    route: String,
}

impl<'a> Ours<'a> {
    fn new(client: &'a Client, vm: &Value) -> Self {
        Self { client, route: format!("/v1/vms/{}", vm["id"].as_str().unwrap_or_default()) }
    }
}

fn ours<'a>(client: &'a Client, files: [&Path; 2], cmdline: &str) -> Result<Cloner<'a>> {
    for (name, file) in ["kernel", "initrd"].into_iter().zip(files) {
        client.call(&format!("PUT /v1/uploads/{name}"), &fs::read(file)?)?;
    }
    let linux = json!({ "kernel": "kernel", "initrd": "initrd", "cmdline": cmdline });
    let vm = Ours::new(
        client,
        &client.ask("POST /v1/vms", json!({ "linux": linux, "memory_mib": MEMORY_MIB }))?,
    );
    let snapshot = format!("POST {}/snapshot", vm.route);
    let _vm = booted(vm)?;
    client.ask(&snapshot, json!({ "name": "base" }))?;

    let clone: Cloner = Box::new(move |count| {
        let made = client.ask("POST /v1/templates/base/clones", json!({ "count": count }))?;
        let vms = made["vms"]
            .as_array()
            .filter(|vms| vms.len() == count)
            .context("clones are missing")?;
        Ok(vms.iter().map(|vm| Box::new(Ours::new(client, vm)) as _).collect())
    });
    let pupil = clone(1)?;
    answered(&pupil)?;
    thread::sleep(LESSON);
    Ok(clone)
}

impl Vm for Ours<'_> {
    fn ask(&self) -> Result<()> {
        self.client.call(&format!("POST {}/console", self.route), QUESTION).map(drop)
    }

    fn console(&self) -> Result<Vec<u8>> {
        self.client.call(&format!("GET {}/console", self.route), b"")
    }
}

impl Drop for Ours<'_> {
    fn drop(&mut self) {
        // If it is left, it ends with the server.
        let _ = self.client.call(&format!("DELETE {}", self.route), b"");
    }
}

struct Stock {
    process: Arc<Process>,
    input: PipeWriter,
    output: File,
}

impl Stock {
    fn new(binary: &Path, calls: &[(&str, Value)]) -> Result<Self> {
        let ((theirs, input), output) = (io::pipe()?, memory_file()?);
        let process = Process::spawn(binary, theirs.into(), output.try_clone()?.into())?;
        process.call(calls)?;
        Ok(Self { process: process.into(), input, output })
    }
}

fn stock<'a>(binary: &'a Path, [kernel, initrd]: [&Path; 2], cmdline: &str) -> Result<Cloner<'a>> {
    let source =
        json!({ "kernel_image_path": kernel, "initrd_path": initrd, "boot_args": cmdline });
    let boot = [
        ("PUT /boot-source", source),
        ("PUT /machine-config", json!({ "vcpu_count": 1, "mem_size_mib": MEMORY_MIB })),
        ("PUT /actions", json!({ "action_type": "InstanceStart" })),
    ];
    let (vm, state, ram) = (Stock::new(binary, &boot)?, memory_file()?, memory_file()?);
    let (process, _vm) = (vm.process.clone(), booted(vm)?);
    process.call(&saving(&state, &ram))?;

    Ok(Box::new(move |count| {
        let (load, runtime) = ([loading(&state, &ram)], Handle::current());
        let start = || {
            let _entered = runtime.enter();
            Stock::new(binary, &load)
        };
        thread::scope(|scope| {
            let threads = Vec::from_iter((0..count).map(|_| scope.spawn(start)));
            let vms = threads.into_iter().map(|it| it.join().expect("a start panicked"));
            vms.map(|vm| Ok(Box::new(vm?) as _)).collect()
        })
    }))
}

impl Vm for Stock {
    fn ask(&self) -> Result<()> {
        Ok((&self.input).write_all(QUESTION)?)
    }

    fn console(&self) -> Result<Vec<u8>> {
        Ok(fs::read(path_of(&self.output))?)
    }
}

pub fn table(figures: &Figures) -> String {
    figures.table(&["p50_us", "host_bytes"])
}
