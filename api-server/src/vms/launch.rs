//! Starting a VM, by booting it or as a clone.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use quickmatch_abi::frame;
use quickmatch_gateway::Link;
use quickmatch_image::{MAX_ZIP_BYTES, MOUNTS, Runtime, TASK_ROOT};
use quickmatch_protocol::{Disk, GUEST_MAC, MicroVm, Origin, WorkingSet};
use tokio::net::UnixStream;
use tokio::task::block_in_place;

use super::console::MAX_INPUT;
use super::driver::{self, Driver, Machine};
use super::folder::{Folder, Part, Scratch};
use super::guest::{Guest, dial_channel};
use super::request::{Boot, Linux, Unikernel, invalid};
use super::templates::Template;
use super::uploads::Uploads;
use super::vm::{Flavour, Shape};
use super::vsock::Vsock;
use crate::backend::Ended;
use crate::channel::{self, Channel, Loose};
use crate::error::{ApiError, Kind};
use crate::microvm::{MicroVms, PooledMemory, Size};
use crate::preparer::Preparer;

const SECTOR: u64 = 512;

/// Starts one domain's VMs.
pub struct Launcher<'a> {
    pub host: &'a MicroVms,
    pub domain: &'a str,
    pub scratch: &'a Arc<Scratch>,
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
        let parts = Arc::new(block_in_place(|| self.scratch.folder()).map_err(failed)?);
        match boot {
            Boot::Linux(linux, memory_mib) => self.linux(linux, memory_mib, parts, uploads).await,
            Boot::Unikernel(program, memory_mib) => {
                self.unikernel(program, memory_mib, parts, uploads, preparer).await
            }
        }
    }

    /// If the template has no working set, a clone that `may_learn` finds it.
    pub async fn restore(
        &self,
        template: &Arc<Template>,
        may_learn: bool,
    ) -> Result<Driver, ApiError> {
        let manifest = template.manifest()?;
        let memory = template.load(self.host, self.domain).await.map_err(failed)?;
        let (state, hot) = (template.folder.read(Part::State).map_err(failed)?, template.hot());
        let working_set = match &hot {
            Some(hot) => WorkingSet::Prepopulate(hot.prefault.as_fd()),
            None if may_learn => WorkingSet::Learn,
            None => WorkingSet::Ignore,
        };
        let origin = Origin::Template { memory: memory.lend(), state: state.as_fd(), working_set };
        let greeting = Greeting::Clone(&manifest.loose);
        let started = self.start(origin, manifest.shape, template.folder.clone(), greeting).await;
        let mut driver = started.map_err(|unstarted| match unstarted {
            Unstarted::Host(error) => failed(error),
            Unstarted::Refused(why) => Kind::ResourceConflict
                .because(format!("The template {} cannot be restored: {why}", template.name)),
        })?;
        driver.machine.template = Some(template.clone());
        if may_learn && hot.is_none() {
            driver.machine.lessons = driver::lessons();
        }
        Ok(driver)
    }

    async fn linux(
        &self,
        Linux { kernel, initrd, disk, cmdline, vcpus }: Linux,
        memory_mib: u32,
        parts: Arc<Folder>,
        uploads: &Uploads,
    ) -> Result<Driver, ApiError> {
        let kernel = uploads.read(self.domain, &kernel)?;
        let initrd = initrd.map(|name| uploads.read(self.domain, &name)).transpose()?;
        if let Some(name) = disk {
            let link = |path: &_| {
                parts.link(Part::Disk, path).and_then(|()| parts.path(Part::Disk).metadata())
            };
            if uploads.with(self.domain, &name, link)?.len() < SECTOR {
                return Err(invalid(format!("The disk {name} is smaller than one sector")));
            }
        }
        let shape = Shape { kind: Flavour::Linux, memory_mib, vcpus };
        let images = PooledMemory::new(Vec::new()).map_err(failed)?;
        let origin = Origin::Kernel {
            kernel: kernel.as_fd(),
            initrd: initrd.as_ref().map(AsFd::as_fd),
            cmdline,
            vcpus,
            ram_mib: shape.ram_mib(),
            images: images.lend(),
        };
        self.start(origin, shape, parts, Greeting::Nothing).await.map_err(|it| match it {
            Unstarted::Host(error) => failed(error),
            Unstarted::Refused(why) => invalid(format!("The VM cannot boot: {why}")),
        })
    }

    async fn unikernel(
        &self,
        Unikernel { command, runtime, code, env }: Unikernel,
        memory_mib: u32,
        parts: Arc<Folder>,
        uploads: &Uploads,
        preparer: &Preparer,
    ) -> Result<Driver, ApiError> {
        let runtime = block_in_place(|| match runtime.map(|name| name.parse::<Runtime>()) {
            Some(Ok(runtime)) => preparer.check_runtime(runtime).map(|()| runtime),
            Some(Err(unknown)) => Err(invalid(unknown)),
            None => preparer.preferred_python(),
        })?;
        if let Some(name) = &code {
            let mut zip = Vec::new();
            // One byte too many is enough to have it refused.
            let read = |path: &_| File::open(path)?.take(MAX_ZIP_BYTES + 1).read_to_end(&mut zip);
            uploads.with(self.domain, name, read)?;
            let image = block_in_place(|| preparer.code.image(self.domain, &zip))?;
            parts.link(Part::Code, &image).map_err(failed)?;
        }
        let runtime = preparer.runtime_image(runtime).await?;
        parts.link(Part::Runtime, runtime.path()).map_err(failed)?;
        let images = async {
            let mut images = vec![self.host.pool_runtime(runtime.path().into()).await?];
            if let Some(image) = parts.find(Part::Code)? {
                images.push(self.host.pool_code(self.domain, image).await?);
            }
            PooledMemory::new(images)
        };
        let images = images.await.map_err(failed)?;

        let mut variables = runtime.environment();
        variables
            .retain(|pair| pair.split_once('=').is_none_or(|(name, _)| !env.contains_key(name)));
        variables.extend(env.iter().map(|(name, value)| format!("{name}={value}")));
        let program = frame::Boot {
            refresh: channel::refresh().map_err(failed)?,
            mounts: MOUNTS[..images.regions.len()].to_vec(),
            argv: command.iter().map(String::as_str).collect(),
            env: variables.iter().map(String::as_str).collect(),
            cwd: if code.is_some() { TASK_ROOT } else { "/tmp" },
            memory_mib,
            is_function: false,
            trace: false,
        };
        let shape = Shape { kind: Flavour::Unikernel, memory_mib, vcpus: 1 };
        let origin = Origin::Kernel {
            kernel: self.host.unikernel(),
            initrd: None,
            cmdline: String::new(),
            vcpus: shape.vcpus,
            ram_mib: shape.ram_mib(),
            images: images.lend(),
        };
        let started = self.start(origin, shape, parts, Greeting::Program(program)).await;
        let mut driver =
            started.map_err(|(Unstarted::Host(it) | Unstarted::Refused(it))| failed(it))?;
        driver.machine._images = Some(images);
        Ok(driver)
    }

    /// Makes a VM's own devices, and has a sandbox run it.
    async fn start(
        &self,
        origin: Origin<BorrowedFd<'_>>,
        shape: Shape,
        parts: Arc<Folder>,
        greeting: Greeting<'_>,
    ) -> Result<Driver, Unstarted> {
        let (vsock, listener) = Vsock::bind(self.scratch)?;
        let (serial, console) = UnixStream::pair()?;
        let (base, inherited) = (parts.find(Part::Disk)?, parts.find(Part::Layer)?);
        let own = base.as_ref().map(|_| tempfile::tempfile_in(&self.scratch.path)).transpose()?;
        let card =
            (shape.kind == Flavour::Linux).then(|| Link::pair(self.host.policy(), GUEST_MAC));
        let (link, frames) = card.transpose()?.unzip();
        let vm = MicroVm {
            origin,
            disk: base.as_ref().zip(own.as_ref()).map(|(base, own)| Disk {
                base: base.as_fd(),
                inherited: inherited.as_ref().map(AsFd::as_fd),
                own: own.as_fd(),
            }),
            frames: frames.as_ref().map(AsFd::as_fd),
            vsock: listener.as_fd(),
            console: console.as_fd(),
        };
        let sandbox =
            self.host.start(vm, Size { ram_mib: shape.ram_mib(), vcpus: shape.vcpus }).await?;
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
                let mut channel = Channel::new(stream).with_network(self.host.policy());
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
            parts,
            scratch: self.scratch.clone(),
            template: None,
            _images: None,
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
