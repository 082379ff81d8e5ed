//! Starting a VM, by booting it or as a clone.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use quickmatch_abi::frame;
use quickmatch_gateway::{Link, Policy};
use quickmatch_image::{MAX_ZIP_BYTES, Runtime, TASK_ROOT};
use quickmatch_protocol::{Disk, GUEST_MAC, MicroVm, Origin, WorkingSet};
use quickmatch_snapshotd::{Loan, Material, Name, Part, Regions, Resident, Store, Template};
use tokio::net::UnixStream;
use tokio::task::block_in_place;

use super::console::MAX_INPUT;
use super::driver::{self, Driver, Machine};
use super::guest::{Guest, dial_channel};
use super::request::{Boot, Linux, Unikernel};
use super::scratch::Scratch;
use super::uploads::Uploads;
use super::vm::{Flavour, Shape};
use super::vsock::Vsock;
use crate::backend::{Ended, Layout};
use crate::channel::{self, Channel, Loose};
use crate::error::{ApiError, Kind};
use crate::microvm::{MicroVms, Size};
use crate::preparer::Preparer;
use crate::templates::{self, Details, SavedVm, import_note, refusal};

const SECTOR: u64 = 512;

/// Starts one domain's VMs.
pub struct Launcher<'a> {
    pub host: &'a MicroVms,
    pub domain: &'a str,
    pub policy: Arc<Policy>,
    pub templates: &'a Arc<Store>,
    pub scratch: &'a Arc<Scratch>,
}

/// A VM's template, held in memory.
pub struct Loaded {
    pub name: Name,
    store: Arc<Store>,
    template: Arc<Template>,
    resident: Arc<Resident>,
    saved: SavedVm,
}

impl Loaded {
    /// Takes the pages that a clone's VMM reported, if they are more than those that are known.
    pub fn learn(&self, report: OwnedFd) -> io::Result<()> {
        self.store.learn(&self.template, report)
    }
}

/// What a VM is made of, beside its origin.
struct Makings<'a> {
    shape: Shape,
    unchanged: Vec<(Part, Material)>,
    /// The disk as it was uploaded, and all that has been written to it.
    disk: Option<(Arc<File>, Option<Arc<File>>)>,
    greeting: Greeting<'a>,
}

/// What a guest is told first.
enum Greeting<'a> {
    Nothing,
    Program(frame::Boot<'a>),
    /// It is a clone, whose template left these ends loose.
    Clone(&'a Loose),
}

/// Why a VM did not start.
enum Unstarted {
    Host(io::Error),
    /// The VMM would not run what it was given.
    Refused(io::Error),
}

impl From<io::Error> for Unstarted {
    fn from(error: io::Error) -> Self {
        Self::Host(error)
    }
}

impl Launcher<'_> {
    pub async fn boot(
        &self,
        boot: Boot,
        uploads: &Uploads,
        preparer: &Preparer,
    ) -> Result<Driver, ApiError> {
        match boot {
            Boot::Linux(linux, memory_mib) => self.linux(linux, memory_mib, uploads).await,
            Boot::Unikernel(program, memory_mib) => {
                self.unikernel(program, memory_mib, uploads, preparer).await
            }
        }
    }

    /// It blocks.
    pub fn load(&self, name: &Name) -> Result<Arc<Loaded>, ApiError> {
        let failed = refusal(format!("restore the template {name}"));
        let template = templates::get(
            self.templates,
            &templates::domain(self.domain).map_err(&failed)?,
            name,
        )?;
        let details =
            Details::of(&template.manifest()).map_err(|why| templates::unusable(name, why))?;
        let refuse = |why| {
            Err(Kind::ResourceConflict.because(format!("The template {name} has no clones. {why}")))
        };
        let saved = match details.origin {
            templates::Origin::Vm(saved) => saved,
            templates::Origin::Function(_) => {
                return refuse("It is a function's: invoke that".into());
            }
            templates::Origin::Import => return refuse(import_note(name)),
        };
        let resident = self.templates.load(&template).map_err(failed)?;
        Ok(Arc::new(Loaded {
            name: name.clone(),
            store: self.templates.clone(),
            template,
            resident,
            saved,
        }))
    }

    /// If the template has no working set, a clone that `may_learn` finds it.
    pub async fn restore(&self, loaded: &Arc<Loaded>, may_learn: bool) -> Result<Driver, ApiError> {
        let Loaded { name, template, resident, saved, .. } = &**loaded;
        let (loan, hot) = (resident.regions.lend().map_err(failed)?, resident.prefault());
        let working_set = match &hot {
            Some(hot) => WorkingSet::Prepopulate(hot.pages.as_fd()),
            None if may_learn => WorkingSet::Learn,
            None => WorkingSet::Ignore,
        };
        let unchanged = [Part::Runtime, Part::Code, Part::Disk].into_iter();
        let unchanged = unchanged.filter(|part| template.manifest().parts.contains_key(part));
        let makings = Makings {
            shape: saved.shape,
            unchanged: unchanged
                .map(|part| (part, Material::Inherited(template.clone())))
                .collect(),
            disk: resident.disk.clone().map(|base| (base, resident.layer.clone())),
            greeting: Greeting::Clone(&saved.loose),
        };
        let origin =
            Origin::Template { memory: loan.memory(), state: resident.state.as_fd(), working_set };
        let started = self.start(origin, &loan, makings).await;
        let mut driver = started.map_err(|unstarted| match unstarted {
            Unstarted::Host(error) => failed(error),
            Unstarted::Refused(why) => Kind::ResourceConflict
                .because(format!("The template {name} cannot be restored: {why}")),
        })?;
        driver.machine.template = Some(loaded.clone());
        if may_learn && hot.is_none() {
            driver.machine.lessons = driver::lessons();
        }
        Ok(driver)
    }

    async fn linux(
        &self,
        Linux { kernel, initrd, disk, cmdline, vcpus }: Linux,
        memory_mib: u32,
        uploads: &Uploads,
    ) -> Result<Driver, ApiError> {
        let kernel = uploads.read(self.domain, &kernel)?;
        let initrd = initrd.map(|name| uploads.read(self.domain, &name)).transpose()?;
        let shape = Shape { kind: Flavour::Linux, memory_mib, vcpus };
        let mut makings =
            Makings { shape, unchanged: Vec::new(), disk: None, greeting: Greeting::Nothing };
        if let Some(name) = disk {
            let base = Arc::new(uploads.read(self.domain, &name)?);
            if base.metadata().map_err(failed)?.len() < SECTOR {
                return Err(ApiError::invalid(format!(
                    "The disk {name} is smaller than one sector"
                )));
            }
            makings.unchanged.push((Part::Disk, Material::File(base.clone())));
            makings.disk = Some((base, None));
        }
        let images = Regions::new([]).map_err(failed)?;
        let loan = images.lend().map_err(failed)?;
        let origin = Origin::Kernel {
            kernel: kernel.as_fd(),
            initrd: initrd.as_ref().map(AsFd::as_fd),
            cmdline,
            vcpus,
            ram_mib: shape.ram_mib(),
            images: loan.memory(),
        };
        self.start(origin, &loan, makings).await.map_err(|it| match it {
            Unstarted::Host(error) => failed(error),
            Unstarted::Refused(why) => ApiError::invalid(format!("The VM cannot boot: {why}")),
        })
    }

    async fn unikernel(
        &self,
        Unikernel { command, runtime, code, env }: Unikernel,
        memory_mib: u32,
        uploads: &Uploads,
        preparer: &Preparer,
    ) -> Result<Driver, ApiError> {
        let runtime = block_in_place(|| match runtime.map(|name| name.parse::<Runtime>()) {
            Some(Ok(runtime)) => preparer.check_runtime(runtime).map(|()| runtime),
            Some(Err(unknown)) => Err(ApiError::invalid(unknown)),
            None => preparer.preferred_python(),
        })?;
        let mut pooled = Vec::new();
        if let Some(name) = &code {
            let mut zip = Vec::new();
            // One byte too many is enough to have it refused.
            let read = |path: &_| File::open(path)?.take(MAX_ZIP_BYTES + 1).read_to_end(&mut zip);
            uploads.with(self.domain, name, read)?;
            let image = block_in_place(|| preparer.code.image(self.domain, &zip))?;
            let image = File::open(&image).map_err(failed)?;
            pooled.push(self.host.pool(self.domain, Part::Code, image).await.map_err(failed)?);
        }
        let runtime = preparer.runtime_image(runtime).await?;
        pooled.insert(0, self.host.pool_runtime(runtime.path().into()).await.map_err(failed)?);
        let images = Regions::new(pooled.iter().cloned().map(quickmatch_snapshotd::Region::Pooled))
            .map_err(failed)?;
        let loan = images.lend().map_err(failed)?;

        let mut variables = runtime.environment();
        variables
            .retain(|pair| pair.split_once('=').is_none_or(|(name, _)| !env.contains_key(name)));
        variables.extend(env.iter().map(|(name, value)| format!("{name}={value}")));
        let program = frame::Boot {
            refresh: channel::refresh().map_err(failed)?,
            mounts: Layout::Zip.mounts()[..pooled.len()].to_vec(),
            argv: command.iter().map(String::as_str).collect(),
            env: variables.iter().map(String::as_str).collect(),
            cwd: if code.is_some() { TASK_ROOT } else { "/tmp" },
            memory_mib,
            is_function: false,
            service_port: None,
            gates: frame::Gates::On,
            trace: false,
        };
        let shape = Shape { kind: Flavour::Unikernel, memory_mib, vcpus: 1 };
        let origin = Origin::Kernel {
            kernel: self.host.unikernel(),
            initrd: None,
            cmdline: String::new(),
            vcpus: shape.vcpus,
            ram_mib: shape.ram_mib(),
            images: loan.memory(),
        };
        let unchanged =
            [Part::Runtime, Part::Code].into_iter().zip(pooled.into_iter().map(Material::Pooled));
        let makings = Makings {
            shape,
            unchanged: unchanged.collect(),
            disk: None,
            greeting: Greeting::Program(program),
        };
        self.start(origin, &loan, makings)
            .await
            .map_err(|(Unstarted::Host(it) | Unstarted::Refused(it))| failed(it))
    }

    /// Makes a VM's own devices, and has a sandbox run it. `origin` has the memory of `loan`.
    async fn start(
        &self,
        origin: Origin<BorrowedFd<'_>>,
        loan: &Loan<'_>,
        Makings { shape, unchanged, disk, greeting }: Makings<'_>,
    ) -> Result<Driver, Unstarted> {
        let (vsock, listener) = Vsock::bind(self.scratch)?;
        let (serial, console) = UnixStream::pair()?;
        let own = disk.as_ref().map(|_| tempfile::tempfile_in(&self.scratch.path)).transpose()?;
        let card =
            (shape.kind == Flavour::Linux).then(|| Link::pair(self.policy.clone(), GUEST_MAC));
        let (link, frames) = card.transpose()?.unzip();
        let vm = MicroVm {
            origin,
            disk: disk.as_ref().zip(own.as_ref()).map(|((base, inherited), own)| Disk {
                base: base.as_fd(),
                inherited: inherited.as_ref().map(AsFd::as_fd),
                own: own.as_fd(),
            }),
            frames: frames.as_ref().map(AsFd::as_fd),
            vsock: listener.as_fd(),
            console: console.as_fd(),
        };
        let size = Size { ram_mib: shape.ram_mib(), vcpus: shape.vcpus };
        let sandbox = self.host.start(vm, size).await?.tied(loan.tether())?;
        // With the VMM's ends open here too, its death would go unseen.
        drop((listener, console, frames));
        sandbox.wait_for(driver::running).await.map_err(Unstarted::Refused)?;

        let (guest, input) = match link {
            Some(mut link) => {
                if let Greeting::Clone(loose) = greeting {
                    link.sever(&loose.flows);
                }
                (Guest::Linux(Some(link.into())), None)
            }
            None => {
                let stream = dial_channel(&vsock).await;
                let stream =
                    stream.map_err(|it| io::Error::other(sandbox.explain(Ended::Lost(it))))?;
                let mut channel = Channel::new(stream).with_network(self.policy.clone());
                let (input, stdin) = tokio::io::duplex(MAX_INPUT);
                match greeting {
                    Greeting::Nothing => {}
                    Greeting::Program(boot) => channel.launch(boot, stdin)?,
                    Greeting::Clone(loose) => channel.adopt(loose, stdin)?,
                }
                (Guest::Unikernel(channel.into()), Some(input))
            }
        };
        let machine = Machine {
            sandbox,
            guest,
            shape,
            vsock: Arc::new(vsock),
            unchanged,
            scratch: self.scratch.clone(),
            template: None,
            lessons: Vec::new(),
            drafts: Default::default(),
            is_enlarged: false,
        };
        Ok(Driver { machine, serial, input })
    }
}

fn failed(error: io::Error) -> ApiError {
    ApiError::host("start a VM", error)
}
