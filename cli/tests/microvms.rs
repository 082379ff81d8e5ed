//! Templates, sharing and rewinds, on real VMs and below the HTTP API.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Cursor, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, UNIX_EPOCH};

use quickmatch_api_server::backend::{
    Cloning, Instance, Invocation, Log, Network, Outcome, Spec, Template,
};
use quickmatch_api_server::channel::Channel;
use quickmatch_api_server::microvm::{MicroVm, MicroVms, Sandbox, Size, Tuning, VmTemplate};
use quickmatch_guest::KERNEL;
use quickmatch_image::{FunctionSpec, Runtime, RuntimeImage, RuntimeStore, TASK_ROOT};
use quickmatch_jailer::Pool;
use quickmatch_mmtemplate::{Layout, PAGE_SIZE, Wire};
use quickmatch_protocol::{Attach, Boot, Carrier, Memory, Report, Request, WorkingSet, blob};
use quickmatch_snapshotd::{Settings, Store};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

const PROBE: &str = include_str!("microvms.py");
const SUM: &str = "def handler(event, context):\n    return sum(event)\n";
const MEAN: &str =
    "import math\ndef handler(event, _):\n    return math.fsum(event) / len(event)\n";

const PATIENCE: Duration = Duration::from_secs(60);

static PYTHON: LazyLock<Arc<RuntimeImage>> = LazyLock::new(|| {
    let python = Runtime::available().into_iter().find(|it| matches!(it, Runtime::Python(_)));
    let store = RuntimeStore::new(Path::new(env!("CARGO_TARGET_TMPDIR")).join("runtimes"));
    store.image(python.expect("the host has no Python")).unwrap()
});

fn backend(tuning: Tuning) -> MicroVms {
    let jails = Pool::open(None, 0).unwrap();
    // It must outlast the templates, which may outlast the backend.
    let folder =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(std::thread::current().name().unwrap());
    _ = std::fs::remove_dir_all(&folder);
    let store = Store::open(&folder, &Settings::default()).unwrap().into();
    MicroVms::tuned(store, env!("CARGO_BIN_EXE_quickmatch-vmm").as_ref(), jails, KERNEL, tuning)
        .unwrap()
}

/// Functions that run [`PROBE`] are rewound, and the others are not.
fn spec(folder: &Path, domain: &str, name: &str, source: &str) -> Spec {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file("app.py", zip::write::SimpleFileOptions::default()).unwrap();
    zip.write_all(source.as_bytes()).unwrap();
    let (zip, code_image, code_zip) =
        (zip.finish().unwrap(), folder.join("code"), folder.join("zip"));
    quickmatch_image::build_code_image(zip.get_ref(), &code_image).unwrap();
    std::fs::write(&code_zip, zip.get_ref()).unwrap();

    let function = FunctionSpec {
        name,
        version: "$LATEST",
        handler: "app.handler",
        region: "us-east-1",
        memory_mib: 128,
        // As the server does for each account: Python keeps a hash in every string.
        variables: &BTreeMap::from([("PYTHONHASHSEED".into(), "7".into())]),
    };
    let launch = PYTHON.launch(&function);
    Spec {
        domain: domain.into(),
        name: name.into(),
        version: function.version.into(),
        runtime_image: PYTHON.path().into(),
        code_image,
        layout: quickmatch_api_server::backend::Layout::Zip,
        code_zip,
        record: Value::Null,
        argv: launch.argv,
        env: launch.env,
        cwd: TASK_ROOT.into(),
        memory_mib: function.memory_mib,
        fresh: source == PROBE,
        gates: Default::default(),
        service_port: None,
        cloning: Cloning::UnlessConnected,
        network: Network::default(),
    }
}

async fn deploy(backend: &MicroVms, domain: &str, name: &str, source: &str) -> Arc<VmTemplate> {
    let folder = tempfile::tempdir().unwrap();
    let spec = spec(folder.path(), domain, name, source);
    let mut log = Log::default();
    match timeout(PATIENCE, backend.build(&spec, &mut log)).await {
        Ok(Ok(template)) => Arc::new(template),
        failed => panic!("{:?}\n{}", failed.map(Result::err), String::from_utf8_lossy(log.tail())),
    }
}

/// The one invocation that a VM serves before it is rewound or dropped.
fn invocation(payload: &[u8]) -> Invocation<'_> {
    Invocation {
        request_id: "request",
        deadline_ms: (UNIX_EPOCH.elapsed().unwrap() + PATIENCE).as_millis() as u64,
        function_arn: "arn:aws:lambda:us-east-1:000000000000:function:test",
        trace_id: "",
        client_context: "",
        last: true,
        payload,
        sink: None,
    }
}

async fn invoke(vm: &mut MicroVm, event: Value) -> Value {
    let (payload, mut log) = (serde_json::to_vec(&event).unwrap(), Log::default());
    match timeout(PATIENCE, vm.invoke(&invocation(&payload), &mut log)).await {
        Ok(Ok(reply)) if reply.outcome == Outcome::Result => {
            serde_json::from_slice(&reply.body).unwrap()
        }
        failed => panic!("{failed:?}\n{}", String::from_utf8_lossy(log.tail())),
    }
}

async fn start_and_invoke(template: &Arc<VmTemplate>, event: Value) -> Value {
    invoke(&mut template.clone().clone_vm().await.unwrap(), event).await
}

/// How many pages of all guest memory are not the template's.
async fn differences(vm: &MicroVm) -> u64 {
    let verified = vm.sandbox().ask(Request::Verify, |report| match report {
        Report::Verified(difference) => Some(difference.count),
        _ => None,
    });
    verified.await.unwrap()
}

fn figure(template: &VmTemplate, name: &str) -> u64 {
    template.figures().into_iter().find(|figure| figure.0 == name).unwrap().1
}

#[tokio::test]
async fn after_a_rewind_all_memory_is_the_templates() {
    let template = deploy(&backend(Tuning::default()), "a", "probe", PROBE).await;
    start_and_invoke(&template, json!({ "do": "greet", "name": "learner" })).await;
    let learnt = figure(&template, "hot_written_pages");
    assert!(learnt > 0);

    let mut vm = template.clone_vm().await.unwrap();
    let untouched = json!({ "calls": 0, "cold": [b't'], "files": [], "new_memory": [0] });
    // The event is many times the size of the ring, all of which the host therefore writes.
    let padding = "secret".repeat(500_000);
    for _ in 0..3 {
        let scribble = json!({ "do": "scribble", "padding": padding });
        assert_eq!(invoke(&mut vm, scribble).await, padding.len());
        assert!(differences(&vm).await > learnt + 2048, "8 MiB outside the learnt set differ");
        vm.rewind().unwrap();
        assert_eq!(differences(&vm).await, 0);

        // A translation that outlived the rewind would show here, though memory is right.
        assert_eq!(invoke(&mut vm, json!({ "do": "inspect" })).await, untouched);
        vm.rewind().unwrap();
        assert_eq!(differences(&vm).await, 0);
    }
}

#[tokio::test]
async fn the_data_of_the_request_that_taught_a_template_stays_out_of_it() {
    let template = deploy(&backend(Tuning::default()), "a", "probe", PROBE).await;
    assert_eq!(figure(&template, "hot_written_pages"), 0);
    start_and_invoke(&template, json!({ "do": "scribble", "padding": "secret" })).await;
    assert!(figure(&template, "hot_written_pages") > 2048);
    let seen = start_and_invoke(&template, json!({ "do": "inspect" })).await;
    assert_eq!(seen, json!({ "calls": 0, "cold": [b't'], "files": [], "new_memory": [0] }));
}

#[tokio::test]
async fn a_second_function_shares_the_runtime_image_and_a_third_of_its_ram() {
    let backend = backend(Tuning::default());
    let first = deploy(&backend, "a", "sum", SUM).await;
    let second = deploy(&backend, "a", "arithmetic-mean", MEAN).await;
    let ([ram, runtime, _], [first_ram, first_runtime, _]) =
        &second.regions().zip(first.regions()).unwrap();
    assert_eq!(runtime.bytes_in_common(first_runtime), runtime.nonzero_bytes());
    let (shared, nonzero) = (ram.bytes_in_common(first_ram), ram.nonzero_bytes());
    assert!(3 * shared >= nonzero, "{shared} of {nonzero} bytes: {:?}", second.figures());

    assert_eq!(start_and_invoke(&first, json!([1, 2, 6])).await, 9);
    drop(first);
    assert_eq!(start_and_invoke(&second, json!([1, 2, 6])).await, 3.0);
}

#[tokio::test]
async fn two_domains_share_only_the_public_pool() {
    let backend = backend(Tuning::default());
    let (a, b) = (deploy(&backend, "a", "sum", SUM).await, deploy(&backend, "b", "sum", SUM).await);
    let segments = |template: &VmTemplate| {
        Vec::from_iter(
            template.regions().unwrap().iter().flat_map(|it| it.segments()).map(Arc::as_ptr),
        )
    };
    let public = Vec::from_iter(a.regions().unwrap()[1].segments().iter().map(Arc::as_ptr));
    let (in_both, only_a): (Vec<_>, Vec<_>) =
        segments(&a).into_iter().partition(|segment| segments(&b).contains(segment));
    assert!(!in_both.is_empty() && in_both.iter().all(|segment| public.contains(segment)));
    // Even the code, which is the same to the byte, is held twice.
    assert_eq!(a.regions().unwrap()[2].contents(), b.regions().unwrap()[2].contents());
    assert!(only_a.len() >= 2);
}

#[tokio::test]
async fn a_start_succeeds_with_no_sandbox_ready() {
    let backend = backend(Tuning { sandboxes: 0, ..Tuning::default() });
    let template = deploy(&backend, "a", "sum", SUM).await;
    assert_eq!(start_and_invoke(&template, json!([1, 2])).await, 3);
}

/// Dials the guest as one does under Firecracker.
async fn dial(socket: &Path) -> Channel {
    let mut stream = UnixStream::connect(socket).await.unwrap();
    stream.write_all(format!("CONNECT {}\n", quickmatch_abi::VSOCK_PORT).as_bytes()).await.unwrap();
    assert_eq!(stream.read_u8().await.unwrap(), b'O');
    while stream.read_u8().await.unwrap() != b'\n' {}
    Channel::new(stream)
}

/// The layouts of regions that are each one whole file.
fn flat(files: &[&File]) -> std::os::fd::OwnedFd {
    let layouts = Vec::from_iter(files.iter().zip(0..).map(|(file, segment)| {
        let mut layout = Layout::flat((file.metadata().unwrap().len() / PAGE_SIZE as u64) as u32);
        layout.extents[0].segment = segment;
        layout
    }));
    blob::seal("layouts", &layouts.encode()).unwrap()
}

#[tokio::test]
async fn the_guest_serves_over_vsock_and_takes_a_new_connection_after_a_restore() {
    const ECHO: &str =
        "import time\ndef handler(event, _):\n    time.sleep(0.01)\n    return event\n";
    let vmm = Path::new(env!("CARGO_BIN_EXE_quickmatch-vmm"));
    let folder = tempfile::tempdir().unwrap();
    let (spec, mut log) = (spec(folder.path(), "a", "echo", ECHO), Log::default());
    let [runtime, code] = [&spec.runtime_image, &spec.code_image].map(|it| File::open(it).unwrap());
    let sockets = ["boot", "clone"].map(|name| folder.path().join(name));
    let listeners = sockets.each_ref().map(|path| UnixListener::bind(path).unwrap());

    let (jails, size) = (Arc::new(Pool::open(None, 0).unwrap()), Size::of_program(spec.memory_mib));

    let served = timeout(PATIENCE, async {
        let (kernel, layout) = (blob::seal("kernel", KERNEL).unwrap(), flat(&[&runtime, &code]));
        let first = Sandbox::spawn(vmm, &jails, size).await.unwrap();
        let boot = Boot {
            kernel: kernel.as_fd(),
            ram_mib: size.ram_mib,
            images: Memory {
                tether: None,
                layout: layout.as_fd(),
                segments: vec![runtime.as_fd(), code.as_fd()],
            },
            carrier: Carrier::Vsock(listeners[0].as_fd()),
        };
        first.send(Request::Boot(boot)).unwrap();
        let mut channel = dial(&sockets[0]).await;
        channel.boot(&spec, &mut log).await.unwrap();
        let snapshot = first.ask(Request::Snapshot, |report| match report {
            Report::Snapshot { state, ram } => Some((state, File::from(ram))),
            _ => None,
        });
        let (state, ram) = snapshot.await.unwrap();

        let files = [&ram, &runtime, &code];
        let (layout, clone) = (flat(&files), Sandbox::spawn(vmm, &jails, size).await.unwrap());
        let attach = Attach {
            memory: Memory {
                layout: layout.as_fd(),
                segments: files.map(AsFd::as_fd).into(),
                tether: None,
            },
            state: state.as_fd(),
            working_set: WorkingSet::Ignore,
            rewindable: false,
            lean: false,
            carrier: Carrier::Vsock(listeners[1].as_fd()),
        };
        clone.send(Request::Attach(attach)).unwrap();
        // Many times the credit that either side gives.
        let event = format!("\"{}\"", "0123456789".repeat(500_000));
        let reply = dial(&sockets[1]).await.invoke(&invocation(event.as_bytes()), &mut log).await;
        reply.unwrap().body == event
    });
    assert_eq!(served.await, Ok(true), "{}", String::from_utf8_lossy(log.tail()));
}
