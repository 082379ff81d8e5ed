//! The `import` benchmark: `quickmatch snapshot import` against hashing the same file, and against
//! writing it.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::figures::{Bound, Figures, percentile};
use crate::host::Leashed;
use crate::options::Options;
use crate::usage::kib;

const WORKLOAD: &str = "noise";

/// Each size in MiB, with the names of its systems: b3sum, dd, an import, and the same import again.
const IMAGES: [(u64, [&str; 4]); 2] = [
    (256, ["b3sum-256", "dd-256", "import-256", "again-256"]),
    (2560, ["b3sum-2560", "dd-2560", "import-2560", "again-2560"]),
];

const METRICS: [&str; 4] = ["mb_per_s", "server_heap_kib", "server_peak_kib", "client_peak_kib"];

const GLANCE: Duration = Duration::from_millis(2);

pub fn run(options: &Options) -> Result<Figures> {
    let (folder, mut figures) = (TempDir::new_in(crate::options::cache()?)?, Figures::default());
    let image = folder.path().join("image");
    for (mib, systems) in IMAGES {
        // No page of it is zero, or equal to another.
        let mut noise = blake3::Hasher::new().finalize_xof().take(mib << 20);
        let mut file = io::BufWriter::with_capacity(1 << 20, File::create(&image)?);
        io::copy(&mut noise, &mut file)?;
        file.into_inner()?.sync_all()?;

        let rounds = (0..options.rounds(3, 9)).map(|_| round(&image));
        let rounds = rounds.collect::<Result<Vec<_>>>()?;
        for (column, system) in systems.into_iter().enumerate() {
            let seconds = percentile(rounds.iter().map(|times| times[column].as_secs_f64()), 50);
            figures.add(WORKLOAD, system, METRICS[0], (mib << 20) as f64 / seconds / 1e6);
        }
        for (metric, kib) in METRICS[1..].iter().zip(weigh(&image)?) {
            figures.add(WORKLOAD, systems[2], metric, kib as f64);
        }
    }
    Ok(figures)
}

fn round(image: &Path) -> Result<[Duration; 4]> {
    let hashing = time(Command::new("b3sum").args(["--num-threads", "1"]).arg(image))?;
    let (mut dd, copy) = (Command::new("dd"), image.with_extension("copy"));
    dd.args([format!("if={}", image.display()), format!("of={}", copy.display())]);
    let writing = time(dd.args(["bs=2M", "oflag=direct", "conv=fsync", "status=none"]))?;
    fs::remove_file(copy)?;
    let server = Snapshotd::start(image)?;
    Ok([
        hashing,
        writing,
        time(&mut server.import("new", image))?,
        time(&mut server.import("again", image))?,
    ])
}

fn time(command: &mut Command) -> Result<Duration> {
    // What was deleted last must not be paid for now.
    rustix::fs::sync();
    let began = Instant::now();
    let status = command
        .stdout(Stdio::null())
        .status()
        .with_context(|| format!("cannot run {command:?}"))?;
    ensure!(status.success(), "{command:?} failed");
    Ok(began.elapsed())
}

/// The peaks of an import, in a pass of their own.
fn weigh(image: &Path) -> Result<[u64; 3]> {
    let server = Snapshotd::start(image)?;
    let (mut client, mut peaks) =
        (server.import("new", image).stdout(Stdio::null()).spawn()?, [0; 3]);
    loop {
        let now =
            [(&server.process.0, "RssAnon:"), (&server.process.0, "VmHWM:"), (&client, "VmHWM:")];
        for (peak, (process, field)) in peaks.iter_mut().zip(now) {
            let status = fs::read_to_string(format!("/proc/{}/status", process.id()))?;
            *peak = kib(&status, field).unwrap_or(0).max(*peak);
        }
        match client.try_wait()? {
            Some(status) => return status.success().then_some(peaks).context("an import failed"),
            None => std::thread::sleep(GLANCE),
        }
    }
}

/// A server with an empty store.
struct Snapshotd {
    program: PathBuf,
    process: Leashed,
    folder: TempDir,
}

impl Snapshotd {
    fn start(beside: &Path) -> Result<Self> {
        let program = std::env::current_exe()?.with_file_name("quickmatch");
        let folder = TempDir::new_in(beside.with_file_name(""))?;
        fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
        fs::write(folder.path().join("state"), "opaque")?;
        let mut command = Command::new(&program);
        command.args(["snapshotd", "--listen", "127.0.0.1:0", "--data-dir"]).arg(folder.path());
        let mut server =
            Self { process: Leashed(command.stdout(Stdio::piped()).spawn()?), program, folder };
        let said =
            server.process.0.stdout.take().and_then(|out| BufReader::new(out).lines().next());
        said.context("the server did not start")?.and(Ok(server)).map_err(Into::into)
    }

    fn import(&self, name: &str, image: &Path) -> Command {
        let mut command = Command::new(&self.program);
        command.args(["snapshot", "import", "--name", name, "--mem"]).arg(image);
        command
            .arg("--state")
            .arg(self.folder.path().join("state"))
            .arg("--data-dir")
            .arg(self.folder.path());
        command
    }
}

pub fn table(figures: &Figures) -> String {
    let ratios = IMAGES.map(|(_, [b3sum, _, import, _])| {
        let ratio = figures.over_best(WORKLOAD, import, &[b3sum], METRICS[0]);
        Bound::AtLeast(0.5).judge(&format!("{import} / {b3sum}"), ratio)
    });
    figures.table(&METRICS) + &ratios.concat()
}
