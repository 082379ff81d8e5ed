//! Runtime images, built from this host's installation.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock};
use std::thread;

use quickmatch_image::{Addition, FunctionSpec, Runtime, RuntimeError, RuntimeImage, RuntimeStore};
use serde_json::{Value, json};
use tempfile::TempDir;

static PYTHON: LazyLock<Arc<RuntimeImage>> = LazyLock::new(|| {
    let store = RuntimeStore::new(Path::new(env!("CARGO_TARGET_TMPDIR")).join("runtimes"));
    store.image(Runtime::available()[0]).unwrap()
});

fn function<'a>(name: &'a str, variables: &'a BTreeMap<String, String>) -> FunctionSpec<'a> {
    let (version, handler, region) = ("$LATEST", "app.handler", "us-east-1");
    FunctionSpec { name, version, handler, region, memory_mib: 128, variables }
}

fn extract(image: &Path) -> TempDir {
    let out = TempDir::new().unwrap();
    let mut fsck = Command::new("fsck.erofs");
    fsck.arg(format!("--extract={}", out.path().display())).arg(image);
    assert!(fsck.status().expect("erofs-utils is installed").success());
    out
}

fn names(folder: PathBuf) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn names_are_lambdas() {
    for name in ["python3.11", "provided.al2", "provided.al2023"] {
        assert_eq!(name.parse::<Runtime>().unwrap().to_string(), name);
    }
    for name in ["python3.9", "python3.011", "python3.11/..", "cobol", ""] {
        assert!(name.parse::<Runtime>().unwrap_err().to_string().contains("not supported"));
    }
}

#[test]
fn a_python_that_the_host_lacks_is_named_beside_those_it_has() {
    let folder = TempDir::new().unwrap();
    let error = RuntimeStore::new(folder.path()).image(Runtime::Python(99)).unwrap_err();
    assert!(matches!(error, RuntimeError::Missing { .. }));
    assert!(error.to_string().contains("python3.99 is not installed"));
    assert!(error.to_string().contains(&Runtime::available()[0].to_string()));
    assert!(names(folder.path().into()).is_empty());
}

#[test]
fn an_image_is_rebuilt_only_when_its_manifest_no_longer_holds() {
    let folder = TempDir::new().unwrap();
    let open = || RuntimeStore::new(folder.path()).image(Runtime::ProvidedAl2023).unwrap();
    let manifest = folder.path().join("provided.al2023/manifest.json");
    let path = open().path().to_owned();
    let is_rebuilt = || {
        let before = File::open(&path).unwrap();
        assert_eq!(open().path(), path, "the same inputs give the same image");
        before.metadata().unwrap().nlink() == 0
    };

    assert!(!is_rebuilt());
    for (field, value) in [
        ("/format", json!(0)),
        ("/recipe", json!("another wrapper")),
        ("/inputs/0/mtime", json!(-1)),
        ("/image", json!("lost.erofs")),
    ] {
        let mut stored: Value = serde_json::from_slice(&fs::read(&manifest).unwrap()).unwrap();
        *stored.pointer_mut(field).unwrap() = value;
        fs::write(&manifest, stored.to_string()).unwrap();
        assert!(is_rebuilt(), "{field}");
    }
}

#[test]
fn callers_that_race_after_a_killed_build_get_one_image() {
    let folder = TempDir::new().unwrap();
    fs::create_dir_all(folder.path().join("provided.al2.partial/runtime/debris")).unwrap();
    let store = RuntimeStore::new(folder.path());
    let [a, b] = thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| store.image(Runtime::ProvidedAl2))).map(|t| t.join())
    });
    assert!(Arc::ptr_eq(&a.unwrap().unwrap(), &b.unwrap().unwrap()));
    assert_eq!(names(folder.path().into()), ["provided.al2", "provided.al2.lock"]);
    assert!(names(folder.path().join("provided.al2/runtime")).is_empty());
}

#[test]
fn a_python_image_has_the_standard_library_and_nothing_else_of_the_hosts() {
    let out = extract(PYTHON.path());
    let list = |path: &str| names(out.path().join(path));
    assert_eq!(
        list(""),
        ["bin", "dev", "etc", "lib", "lib64", "opt", "proc", "sys", "tmp", "usr", "var"]
    );
    assert_eq!(
        list("etc"),
        [
            "group",
            "hosts",
            "nsswitch.conf",
            "passwd",
            "pki",
            "protocols",
            "resolv.conf",
            "services",
            "ssl"
        ]
    );
    assert_eq!(fs::read_to_string(out.path().join("etc/passwd")).unwrap().lines().count(), 2);

    let lib = list("var/lang").into_iter().find(|name| name.starts_with("lib")).unwrap();
    let library = list(&format!("var/lang/{lib}/{}", Runtime::available()[0]));
    let has = |prefix| library.iter().any(|name| name.starts_with(prefix));
    assert!(["ssl.py", "__pycache__", "lib-dynload"].into_iter().all(has));
    assert!(!["site-packages", "sitecustomize", "test", "config-"].into_iter().any(has));
}

#[test]
fn extra_certificates_come_without_their_keys_and_stay_until_they_are_withdrawn() {
    const CERTIFICATE: &str = "-----BEGIN CERTIFICATE-----\nMIEDb3Vy\n-----END CERTIFICATE-----\n";
    const KEY: &str = "-----BEGIN PRIVATE KEY-----\nc2VjcmV0\n-----END PRIVATE KEY-----\n";
    let folder = TempDir::new().unwrap();
    let (store, pem) = (|| RuntimeStore::new(folder.path()), [folder.path().join("ca.pem")]);
    let bundle = |store: RuntimeStore| {
        let out = extract(store.image(Runtime::ProvidedAl2).unwrap().path());
        fs::read_to_string(out.path().join("etc/ssl/certs/ca-certificates.crt")).unwrap()
    };

    fs::write(&pem[0], KEY).unwrap();
    let refusal = store().with_certificates(&pem).unwrap_err().to_string();
    assert!(refusal.contains("ca.pem: it holds no PEM certificate"), "{refusal}");

    fs::write(&pem[0], [KEY, CERTIFICATE, KEY].concat()).unwrap();
    let extended = bundle(store().with_certificates(&pem).unwrap());
    assert!(bundle(store()) == extended);
    assert!(bundle(store().with_certificates(&[]).unwrap()) + CERTIFICATE == extended);
}

#[test]
fn additions_merge_into_an_image_through_its_links() {
    let folder = TempDir::new().unwrap();
    let image = RuntimeStore::new(folder.path()).image(Runtime::ProvidedAl2).unwrap();
    let (etc, variant) = (folder.path().join("etc"), folder.path().join("variant"));
    fs::create_dir_all(etc.join("empty")).unwrap();
    fs::write(etc.join("hosts"), "ours").unwrap();
    let add = |host: &Path, guest: &str| Addition { host: host.into(), guest: guest.into() };

    let additions = [add(&etc, "/etc/"), add(&etc.join("hosts"), "/bin/new")];
    image.write_with(&additions, File::create(&variant).unwrap()).unwrap();
    let out = extract(&variant);
    for path in ["etc/hosts", "usr/bin/new"] {
        assert_eq!(fs::read_to_string(out.path().join(path)).unwrap(), "ours");
    }
    assert!(out.path().join("etc/empty").is_dir() && out.path().join("etc/passwd").is_file());

    for (guest, cause) in
        [("etc", "absolute"), ("/usr/../tmp/x", "its own"), ("/etc/passwd/x", "inside a file")]
    {
        let error = image.write_with(&[add(&etc, guest)], Vec::new()).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn functions_start_python_alike_unless_a_variable_is_read_at_start() {
    let shape = |name, variables: &[(&str, &str)]| {
        let variables = variables.iter().map(|&(k, v)| (k.into(), v.into())).collect();
        let launch = PYTHON.launch(&function(name, &variables));
        (launch.argv, launch.env.iter().map(String::len).collect::<Vec<_>>())
    };
    assert_eq!(shape("a", &[]), shape("a-longer-name", &[("TABLE", &"é".repeat(2000))]));
    assert_ne!(shape("a", &[]), shape("a", &[("PYTHONOPTIMIZE", "1")]));
}

#[test]
fn an_exec_wrapper_is_given_the_command_line_and_the_whole_environment() {
    let variables = BTreeMap::from([("AWS_LAMBDA_EXEC_WRAPPER".into(), "/opt/wrap".into())]);
    let wrapped = PYTHON.launch(&function("a", &variables));
    assert_eq!(wrapped.argv[0], "/opt/wrap");
    assert_eq!(wrapped.argv[1..], PYTHON.launch(&function("a", &BTreeMap::new())).argv);
    assert!(wrapped.env.contains(&"_HANDLER=app.handler".into()));
}

/// Reads a request to the Runtime API: its first line, and its body.
fn request(connection: &mut BufReader<TcpStream>) -> (String, Vec<u8>) {
    let lines = connection.lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let length = |line: &String| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok();
    let mut body = vec![0; head.iter().find_map(length).unwrap_or(0)];
    connection.read_exact(&mut body).unwrap();
    (head[0].clone(), body)
}

#[test]
fn the_wrapper_reseeds_and_restores_inside_the_first_next() {
    const APP: &str = r#"
import os, random, sys
from snapshot_restore_py import register_after_restore, register_before_snapshot

steps = []
register_before_snapshot(steps.append, "before")
register_after_restore(steps.append, "after")
random.seed(1)

def handler(event, context):
    reseeded = random.random() != random.Random(1).random()
    return [steps, reseeded, context.function_name, sys.path[0], dict(os.environ)]
"#;
    let task = TempDir::new().unwrap();
    fs::write(task.path().join("app.py"), APP).unwrap();
    let variables = BTreeMap::from([("GREETING".into(), "\"héllo\"\n=".into())]);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let mut command = PYTHON.native(&function("native", &variables), task.path(), &address);
    let python = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let waiter = thread::spawn(move || {
        print!("{}", String::from_utf8_lossy(&python.wait_with_output().unwrap().stderr));
        // If Python died early, this connection ends the wait for its own.
        TcpStream::connect(address).unwrap();
    });

    let mut connection = BufReader::new(listener.accept().unwrap().0);
    assert!(request(&mut connection).0.starts_with("GET /2018-06-01/runtime/invocation/next "));
    let event = "HTTP/1.1 200 OK\r\nLambda-Runtime-Aws-Request-Id: first\r\n\
                 Lambda-Runtime-Deadline-Ms: 99999999999\r\nContent-Type: application/json\r\n\
                 Content-Length: 2\r\n\r\n{}";
    connection.get_mut().write_all(event.as_bytes()).unwrap();
    let (line, body) = request(&mut connection);
    // A refusal is what makes the client exit.
    connection.get_mut().write_all(b"HTTP/1.1 400 No\r\nContent-Length: 0\r\n\r\n").unwrap();
    waiter.join().unwrap();

    assert!(line.starts_with("POST /2018-06-01/runtime/invocation/first/response "), "{line}");
    let (steps, reseeded, name, first_path, env): (Value, bool, String, PathBuf, Value) =
        serde_json::from_slice(&body).unwrap();
    assert_eq!((steps, reseeded), (json!(["before", "after"]), true));
    assert_eq!((name.as_str(), first_path.as_path()), ("native", task.path()));
    assert_eq!(env["GREETING"], variables["GREETING"]);
    for hidden in ["_QUICKMATCH_ENVIRONMENT", "LD_BIND_NOW"] {
        assert_eq!(env.get(hidden), None);
    }
}
