//! Boots a jailed Linux guest with fctools, snapshots it, restores it in another jail, and presses
//! Ctrl-Alt-Del. Usage: VMM JAILER FOLDER KERNEL INITRD DISK BOOT_ARGS

use std::error::Error;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use fctools::process_spawner::DirectProcessSpawner;
use fctools::runtime::tokio::TokioRuntime;
use fctools::vm::api::VmApi;
use fctools::vm::configuration::{InitMethod, VmConfiguration, VmConfigurationData};
use fctools::vm::models::{
    BalloonDevice, BootSource, CreateSnapshot, Drive, EntropyDevice, MachineConfiguration,
    UpdateBalloonDevice, VsockDevice,
};
use fctools::vm::shutdown::{VmShutdownAction, VmShutdownMethod};
use fctools::vm::snapshot::PrepareVmFromSnapshotOptions;
use fctools::vmm::arguments::jailer::{JailerArguments, JailerCgroupVersion};
use fctools::vmm::arguments::{VmmApiSocket, VmmArguments};
use fctools::vmm::executor::jailed::{FlatVirtualPathResolver, JailedVmmExecutor};
use fctools::vmm::id::VmmId;
use fctools::vmm::installation::VmmInstallation;
use fctools::vmm::ownership::VmmOwnershipModel;
use fctools::vmm::resource::system::ResourceSystem;
use fctools::vmm::resource::{MovedResourceType, ResourceType};
use tokio::time::sleep;

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Executor = JailedVmmExecutor<FlatVirtualPathResolver>;
type Resources = ResourceSystem<DirectProcessSpawner, TokioRuntime>;
type Vm = fctools::vm::Vm<Executor, DirectProcessSpawner, TokioRuntime>;

const OWNER: VmmOwnershipModel = VmmOwnershipModel::Downgraded { uid: 4243, gid: 4243 };
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(300);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [vmm, jailer, folder, guest @ ..] = &args[..] else {
        return Err("too few arguments".into());
    };
    let mut resources = Resources::new(DirectProcessSpawner, TokioRuntime, OWNER);
    let data = configure(&mut resources, guest)?;
    let configuration = VmConfiguration::New { init_method: InitMethod::ViaApiCalls, data };
    let installation = VmmInstallation::new(vmm.as_str(), jailer, "no-snapshot-editor");
    let mut vm =
        Vm::prepare(jail(folder, "first")?, resources, installation, configuration).await?;
    vm.start(PATIENCE).await?;
    let script = "mount /dev/vda /mnt; cat /mnt/greeting; printf remembered >/tmp/note";
    println!("booted: {}", run(&vm, script).await?.trim());

    vm.update_balloon_device(UpdateBalloonDevice { amount_mib: 8 }).await?;
    while vm.get_balloon_statistics().await?.actual_mib < 8 {
        sleep(POLL).await;
    }
    println!("balloon: {} MiB", vm.get_balloon_device().await?.amount_mib);

    let mut clone = restore(&mut vm, jail(folder, "second")?).await?;
    end(&mut vm, VmShutdownMethod::Kill).await?;
    println!("restored: {}", run(&clone, "cat /tmp/note").await?);
    println!("ended: {}", end(&mut clone, VmShutdownMethod::CtrlAltDel).await?);
    Ok(())
}

fn jail(folder: &str, id: &str) -> Result<Executor> {
    let jailer = JailerArguments::new(VmmId::new(id)?)
        .chroot_base_dir(folder)
        .cgroup_version(JailerCgroupVersion::V2);
    let vmm = VmmArguments::new(VmmApiSocket::Enabled("/api".into()));
    Ok(Executor::new(vmm, jailer, FlatVirtualPathResolver))
}

fn configure(resources: &mut Resources, guest: &[String]) -> Result<VmConfigurationData> {
    let [kernel, initrd, disk, boot_args] = guest else { return Err("too few arguments".into()) };
    let mut file = |path: &str, kind| resources.create_resource(path, kind);
    let copied = ResourceType::Moved(MovedResourceType::Copied);
    Ok(VmConfigurationData {
        boot_source: BootSource {
            kernel_image: file(kernel, copied)?,
            initrd: Some(file(initrd, copied)?),
            boot_args: Some(boot_args.clone()),
        },
        drives: vec![Drive {
            drive_id: "root".into(),
            is_root_device: true,
            block: Some(file(disk, copied)?),
            cache_type: None,
            partuuid: None,
            is_read_only: None,
            rate_limiter: None,
            io_engine: None,
            socket: None,
        }],
        machine_configuration: MachineConfiguration {
            vcpu_count: 1,
            mem_size_mib: 192,
            smt: None,
            track_dirty_pages: None,
            huge_pages: None,
        },
        balloon_device: Some(BalloonDevice {
            amount_mib: 0,
            deflate_on_oom: true,
            stats_polling_interval_s: Some(1),
            free_page_reporting: None,
        }),
        vsock_device: Some(VsockDevice {
            guest_cid: 3,
            uds: file("/vsock", ResourceType::Produced)?,
        }),
        entropy_device: Some(EntropyDevice { rate_limiter: None }),
        pmem_devices: Vec::new(),
        network_interfaces: Vec::new(),
        cpu_template: None,
        logger_system: None,
        metrics_system: None,
        memory_hotplug_configuration: None,
        mmds_configuration: None,
    })
}

async fn restore(vm: &mut Vm, executor: Executor) -> Result<Vm> {
    vm.pause().await?;
    let mut file =
        |path| vm.get_resource_system_mut().create_resource(path, ResourceType::Produced);
    let (snapshot, mem_file) = (file("/state")?, file("/memory")?);
    let saved =
        vm.create_snapshot(CreateSnapshot { snapshot_type: None, snapshot, mem_file }).await?;
    let options = PrepareVmFromSnapshotOptions {
        executor,
        process_spawner: DirectProcessSpawner,
        runtime: TokioRuntime,
        moved_resource_type: MovedResourceType::HardLinked,
        ownership_model: OWNER,
        track_dirty_pages: None,
        resume_vm: Some(true),
        network_overrides: Vec::new(),
    };
    let mut clone = saved.prepare_vm(vm, options).await?;
    clone.start(PATIENCE).await?;
    Ok(clone)
}

async fn end(vm: &mut Vm, method: VmShutdownMethod) -> Result<std::process::ExitStatus> {
    let action = VmShutdownAction { method, timeout: Some(PATIENCE), graceful: true };
    Ok(vm.shutdown([action]).await?.exit_status)
}

/// What a command prints, once the guest's agent is there to run it.
async fn run(vm: &Vm, command: &str) -> Result<String> {
    let mut peer = loop {
        match dial(&vm.resolve_effective_path("/vsock"))? {
            Some(peer) => break peer,
            None => sleep(POLL).await,
        }
    };
    write!(peer.get_mut(), "{command}\0")?;
    let mut printed = String::new();
    peer.read_to_string(&mut printed)?;
    Ok(printed.strip_suffix('\0').ok_or_else(|| format!("`{command}` failed: {printed}"))?.into())
}

fn dial(path: &Path) -> Result<Option<BufReader<UnixStream>>> {
    let (mut peer, mut answer) = (BufReader::new(UnixStream::connect(path)?), String::new());
    let greeted =
        peer.get_mut().write_all(b"CONNECT 52\n").and_then(|()| peer.read_line(&mut answer));
    Ok((greeted.is_ok() && answer.starts_with("OK ")).then_some(peer))
}
