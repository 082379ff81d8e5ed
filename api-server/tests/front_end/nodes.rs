//! A real etcd, and servers that are its nodes.

use std::fs;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use quickmatch_api_server::{ClusterSettings, Config, EtcdSettings, Server};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::puppet::Puppet;
use crate::rig::{Rig, creation, eventually};

pub struct Etcd {
    process: Option<Child>,
    pub dir: TempDir,
    /// For clients, for its peers, and for clients while the nodes must not find it.
    pub urls: [String; 3],
}

impl Etcd {
    pub fn new() -> Self {
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let urls = listeners.map(|it| format!("http://{}", it.local_addr().unwrap()));
        let mut etcd = Self { process: None, dir: tempfile::tempdir().unwrap(), urls };
        fs::write(etcd.dir.path().join("key"), [7; 32]).unwrap();
        etcd.start(0);
        etcd
    }

    pub fn start(&mut self, place: usize) {
        self.spawn(place, &[]);
        eventually(|| self.call(place, "kv/range", json!({"key": "AA=="})).is_some());
    }

    pub fn spawn(&mut self, place: usize, flags: &[&str]) {
        let (url, mut command) = (&self.urls[place], Command::new("etcd"));
        command.args(flags);
        command.args(["--listen-client-urls", url, "--advertise-client-urls", url]);
        command.args([
            "--listen-peer-urls",
            &self.urls[1],
            "--heartbeat-interval=10",
            "--election-timeout=100",
        ]);
        self.process = Some(
            command
                .current_dir(&self.dir)
                .stderr(Stdio::null())
                .spawn()
                .expect("etcd is installed"),
        );
    }

    pub fn stop(&mut self) {
        self.process.take().into_iter().for_each(|mut it| _ = it.kill().and_then(|()| it.wait()));
    }

    pub fn call(&self, place: usize, method: &str, request: Value) -> Option<Value> {
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        let reply =
            agent.post(format!("{}/v3/{method}", self.urls[place])).send(request.to_string());
        serde_json::from_slice(&reply.ok()?.body_mut().read_to_vec().ok()?).ok()
    }

    pub fn settings(&self, name: &str) -> ClusterSettings {
        ClusterSettings {
            etcd: EtcdSettings { urls: vec![self.urls[0].clone()], ..Default::default() },
            key: self.dir.path().join("key"),
            name: name.into(),
            listen: "127.0.0.1:0".parse().unwrap(),
            // A busy machine must not look like a dead one.
            timeout: 2 * ClusterSettings::TIMEOUT,
            encrypts: None,
            imports: false,
        }
    }

    /// Those of a node that finds it at these.
    pub fn through(&self, name: &str, urls: &[&String]) -> ClusterSettings {
        let urls = urls.iter().map(|it| it.to_string()).collect();
        ClusterSettings { etcd: EtcdSettings { urls, ..Default::default() }, ..self.settings(name) }
    }

    pub fn node(&self, name: &str) -> Rig {
        start(folder(), self.settings(name))
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.stop();
    }
}

/// One for a node, with a runtime that has been built once for them all.
pub fn folder() -> TempDir {
    let (dir, runtimes) =
        (tempfile::tempdir().unwrap(), concat!(env!("CARGO_TARGET_TMPDIR"), "/cluster"));
    static BUILT: std::sync::Once = std::sync::Once::new();
    BUILT.call_once(|| {
        fs::create_dir_all(runtimes).unwrap();
        quickmatch_image::RuntimeStore::new(runtimes)
            .image("provided.al2023".parse().unwrap())
            .unwrap();
    });
    std::os::unix::fs::symlink(runtimes, dir.path().join("runtimes")).unwrap();
    dir
}

pub fn start(dir: TempDir, settings: ClusterSettings) -> Rig {
    Rig::with(dir, |config| config.cluster = Some(settings))
}

pub fn refusal(dir: &TempDir, cluster: Option<ClusterSettings>) -> String {
    let config =
        Config { listen: "127.0.0.1:0".parse().unwrap(), cluster, ..Config::new(dir.path()) };
    Server::start(config, |_| Ok(Arc::new(Puppet::new()))).err().unwrap().to_string()
}

impl Rig {
    pub fn deploy(&self, name: &str, changes: Value) -> u16 {
        self.send("PUT", &format!("/v1/functions/{name}"), &[], &creation(name, changes)).status
    }

    pub fn reserve(&self, name: &str, count: u32) {
        let request = json!({"ReservedConcurrentExecutions": count}).to_string();
        assert_eq!(
            self.send("PUT", &format!("/2017-10-31/functions/{name}/concurrency"), &[], &request)
                .status,
            200
        );
    }

    pub fn handled(&self) -> usize {
        self.strings.handled.load(SeqCst)
    }

    pub fn stop(self) -> TempDir {
        self.dir
    }
}

pub fn on(nodes: &str) -> Value {
    json!({"Tags": {"quickmatch:nodes": nodes}})
}
