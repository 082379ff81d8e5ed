//! Several servers on a real etcd. What needs guests, or a node's death, is in `tests/cluster_cases.py`.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::{fs, thread};

use quickmatch_api_server::{ClusterSettings, Config, EtcdSettings, Server};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::puppet::Puppet;
use crate::rig::{FUNCTIONS, Rig, creation, eventually};

struct Etcd {
    process: Option<Child>,
    dir: TempDir,
    /// For clients, for its peers, and for clients while the nodes must not find it.
    urls: [String; 3],
}

impl Etcd {
    fn new() -> Self {
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let urls = listeners.map(|it| format!("http://{}", it.local_addr().unwrap()));
        let mut etcd = Self { process: None, dir: tempfile::tempdir().unwrap(), urls };
        fs::write(etcd.dir.path().join("key"), [7; 32]).unwrap();
        etcd.start(0);
        etcd
    }

    fn start(&mut self, place: usize) {
        let (url, mut command) = (&self.urls[place], Command::new("etcd"));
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
        eventually(|| self.call(place, "kv/range", json!({"key": "AA=="})).is_some());
    }

    fn stop(&mut self) {
        self.process.take().into_iter().for_each(|mut it| _ = it.kill().and_then(|()| it.wait()));
    }

    fn call(&self, place: usize, method: &str, request: Value) -> Option<Value> {
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        let reply =
            agent.post(format!("{}/v3/{method}", self.urls[place])).send(request.to_string());
        serde_json::from_slice(&reply.ok()?.body_mut().read_to_vec().ok()?).ok()
    }

    fn settings(&self, name: &str) -> ClusterSettings {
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

    fn node(&self, name: &str) -> Rig {
        start(folder(), self.settings(name))
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.stop();
    }
}

/// One for a node, with a runtime that has been built once for them all.
fn folder() -> TempDir {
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

fn start(dir: TempDir, settings: ClusterSettings) -> Rig {
    Rig::with(dir, |config| config.cluster = Some(settings))
}

fn refusal(dir: &TempDir, cluster: Option<ClusterSettings>) -> String {
    let config =
        Config { listen: "127.0.0.1:0".parse().unwrap(), cluster, ..Config::new(dir.path()) };
    Server::start(config, |_| Ok(Arc::new(Puppet::new()))).err().unwrap().to_string()
}

impl Rig {
    fn deploy(&self, name: &str, changes: Value) -> u16 {
        self.send("PUT", &format!("/v1/functions/{name}"), &[], &creation(name, changes)).status
    }

    fn reserve(&self, name: &str, count: u32) {
        let request = json!({"ReservedConcurrentExecutions": count}).to_string();
        assert_eq!(
            self.send("PUT", &format!("/2017-10-31/functions/{name}/concurrency"), &[], &request)
                .status,
            200
        );
    }

    fn handled(&self) -> usize {
        self.strings.handled.load(SeqCst)
    }

    fn stop(self) -> TempDir {
        self.dir
    }
}

fn on(nodes: &str) -> Value {
    json!({"Tags": {"quickmatch:nodes": nodes}})
}

#[test]
fn any_node_takes_any_request_and_a_call_goes_to_the_instance_that_there_is() {
    let etcd = Etcd::new();
    let nodes @ [a, b, c] = &["a", "b", "c"].map(|name| etcd.node(name));
    assert_eq!(a.deploy("f", json!({})), 201);
    assert!(
        b.dir.path().join("code/000000000000").exists()
            || c.dir.path().join("code/000000000000").exists()
    );
    let served = nodes.each_ref().map(|node| node.invoke("f", "{}").body["served"].clone());
    assert_eq!((served, a.handled()), ([1, 2, 3].map(Value::from), 3));
    assert!(c.invoke("f", "{}").log().contains("handling"));
    assert_eq!(b.invoke("f", r#""die""#).header("x-amz-function-error"), "Unhandled");

    let path = format!("{FUNCTIONS}/f");
    assert_eq!(b.send("POST", &format!("{path}/versions"), &[], "{}").body["Version"], "1");
    let alias = json!({"Name": "live", "FunctionVersion": "1"}).to_string();
    assert_eq!(c.send("POST", &format!("{path}/aliases"), &[], &alias).status, 201);
    assert_eq!(a.invoke("f:live", "{}").header("x-amz-executed-version"), "1");
    assert_eq!(c.get("/v1/functions/f:live/instances").body["instances"][0]["node"], "b");
    let figures = &c.get("/v1/functions").body["functions"][0];
    assert_eq!([&figures["cold"], &figures["warm"], &figures["errors"]], [2, 4, 1]);
    let page = c.get("/v1/functions/f/logs").body;
    assert_eq!(
        page["lines"].as_array().unwrap().iter().filter(|it| it["text"] == "handling").count(),
        6
    );
    assert_eq!(
        b.get(&format!("/v1/functions/f/logs?after={}", page["next"].as_str().unwrap())).body["lines"],
        json!([])
    );

    let account = c.send("POST", "/v1/accounts", &[], r#"{"name": "team"}"#).body;
    let token = format!("Bearer {}", account["keys"][0]["token"].as_str().unwrap());
    let as_team = [("authorization", token.as_str())];
    assert_eq!(a.send("PUT", "/v1/uploads/one", &as_team, "bytes").status, 201);
    assert_eq!(b.send("PUT", "/v1/uploads/two", &as_team, "bytes").status, 201);
    assert_eq!(
        c.send("GET", "/v1/uploads", &as_team, "").body["uploads"].as_array().unwrap().len(),
        2
    );
    assert_eq!(
        c.send("GET", "/v1/uploads", &[as_team[0], ("x-quickmatch-node", "b")], "").body["uploads"],
        json!([])
    );
    assert_eq!(c.send("GET", "/v1/nodes", &as_team, "").status, 403);
    assert!(
        b.send("DELETE", "/v1/accounts/team", &[], "").body["message"]
            .to_string()
            .contains("uploads: 2")
    );
    assert_eq!(b.send("DELETE", "/v1/accounts/team?force=true", &[], "").status, 204);
    assert_eq!(a.send("GET", "/v1/uploads", &as_team, "").status, 403);
}

#[test]
fn limits_hold_across_nodes_and_work_spills_from_one_that_is_full_or_drained() {
    let etcd = Etcd::new();
    let small = |name| {
        Rig::with(folder(), |it| (it.cluster, it.max_instances) = (Some(etcd.settings(name)), 1))
    };
    let nodes = &["a", "b", "c"].map(small);
    let handled = || nodes.each_ref().map(Rig::handled);
    assert_eq!(nodes[0].deploy("f", json!({})), 201);
    nodes[1].reserve("f", 2);
    thread::scope(|scope| {
        for count in 1..=2 {
            scope.spawn(|| assert_eq!(nodes[0].invoke("f", r#""hold""#).status, 200));
            eventually(|| handled().iter().sum::<usize>() == count);
        }
        for node in nodes {
            assert_eq!(
                node.invoke("f", "{}").body["Reason"],
                "ReservedFunctionConcurrentInvocationLimitExceeded"
            );
        }
        nodes.iter().for_each(|node| node.strings.gate.add_permits(1));
    });
    nodes[2].reserve("f", 1);
    assert!(nodes.iter().cycle().take(30).all(|node| node.invoke("f", "{}").status == 200));

    let drain = |name: &str, drained: bool| {
        nodes[0]
            .send(
                "PATCH",
                &format!("/v1/nodes/{name}"),
                &[],
                &json!({"drained": drained}).to_string(),
            )
            .status
    };
    assert_eq!(["a", "b", "c", "d"].map(|name| drain(name, true)), [200, 200, 200, 404]);
    eventually(|| nodes[0].states("f").is_empty());
    assert_eq!(nodes[1].invoke("f", "{}").refusal(), (503, "ServiceUnavailableException"));
    let before = (drain("c", false), handled()).1;
    assert_eq!(
        (nodes[0].invoke("f", "{}").status, handled()),
        (200, [before[0], before[1], before[2] + 1])
    );
}

#[test]
fn code_and_events_outlast_their_node_and_an_event_that_was_adopted_runs_once() {
    let etcd = Etcd::new();
    let a = etcd.node("a");
    assert_eq!(a.deploy("f", json!({})), 503);
    let b = etcd.node("b");
    assert_eq!((a.deploy("f", on("c")), a.deploy("g", json!({}))), (201, 201));
    let path = format!("{FUNCTIONS}/f/invocations");
    assert!(
        (0..5)
            .all(|_| a.send("POST", &path, &[("x-amz-invocation-type", "Event")], "{}").status
                == 202)
    );
    let stopped = a.stop();
    eventually(|| b.get("/v1/nodes").body["nodes"][0]["load"]["events"] == 5);
    assert_eq!(b.invoke("g", "{}").status, 200);

    let (a, c) = (start(stopped, etcd.settings("a")), etcd.node("c"));
    let queued =
        || [&a, &b, &c].map(|it| it.get("/v1/functions").body["functions"][0]["queued"].clone());
    eventually(|| queued() == [0; 3].map(Value::from));
    assert_eq!(c.handled(), 5);
}

#[test]
fn while_etcd_is_away_calls_go_on_and_changes_wait_and_what_was_missed_is_caught_up() {
    let mut etcd = Etcd::new();
    let [a, b] = ["a", "b"].map(|name| etcd.node(name));
    assert_eq!((a.deploy("f", on("b")), a.deploy("gone", json!({}))), (201, 201));
    etcd.stop();
    assert_eq!(a.invoke("f", "{}").status, 200);
    assert_eq!(a.create("new", json!({})).refusal(), (503, "ServiceUnavailableException"));
    eventually(|| b.get("/v1/nodes").body["has_etcd"] == false);

    // Behind their backs the cluster changes, their leases end, and etcd forgets how.
    etcd.start(2);
    let hidden = |name| ClusterSettings {
        etcd: EtcdSettings { urls: vec![etcd.urls[2].clone()], ..Default::default() },
        ..etcd.settings(name)
    };
    let c = start(folder(), hidden("c"));
    assert_eq!(c.send("DELETE", &format!("{FUNCTIONS}/gone"), &[], "").status, 204);
    c.reserve("f", 7);
    eventually(|| c.get("/v1/nodes").body["nodes"].as_array().unwrap().len() == 1);
    drop(c);
    let now = etcd.call(2, "kv/range", json!({"key": "AA=="})).unwrap();
    etcd.call(2, "kv/compaction", json!({"revision": now["header"]["revision"]})).unwrap();
    etcd.stop();
    etcd.start(0);
    for node in [&a, &b] {
        eventually(|| node.get(&format!("{FUNCTIONS}/gone")).status == 404);
        assert_eq!(
            node.get(&format!("{FUNCTIONS}/f")).body["Concurrency"]["ReservedConcurrentExecutions"],
            7
        );
    }
    eventually(|| a.create("new", json!({})).status == 201);
    eventually(|| {
        a.invoke("f", "{}").status == 200 && b.configuration("new")["FunctionName"] == "new"
    });
}

#[test]
fn a_lone_servers_data_moves_in_whole_and_no_folder_is_used_with_the_wrong_store() {
    let (etcd, lone) = (Etcd::new(), Rig::with(folder(), |_| {}));
    assert_eq!(lone.deploy("f", json!({})), 201);
    // More than one transaction can hold.
    for version in 1..=130 {
        let update = json!({"Description": version.to_string()}).to_string();
        eventually(|| {
            lone.send("PUT", &format!("{FUNCTIONS}/f/configuration"), &[], &update).status == 200
        });
        assert_eq!(lone.send("POST", &format!("{FUNCTIONS}/f/versions"), &[], "{}").status, 201);
    }
    let (token, dir) = (lone.server.access().token.clone(), lone.stop());
    assert!(refusal(&dir, Some(etcd.settings("a"))).contains("--import"));
    let (a, b) =
        (start(dir, ClusterSettings { imports: true, ..etcd.settings("a") }), etcd.node("b"));
    assert_eq!(b.server.access().token, token);
    assert!(refusal(&folder(), Some(etcd.settings("b"))).contains("is named b too"));
    eventually(|| {
        b.dir.path().join("code/000000000000").exists()
            && b.code_files().iter().any(|it| it.file_name().unwrap().len() == 64)
    });

    let dir = a.stop();
    assert_eq!(b.invoke("f:130", "{}").header("x-amz-executed-version"), "130");
    assert!(refusal(&dir, None).contains("--etcd"));
    let other = Etcd::new();
    assert!(refusal(&dir, Some(other.settings("a"))).contains("this etcd does not hold"));
    fs::write(other.dir.path().join("key"), [8; 32]).unwrap();
    let stranger = ClusterSettings { key: other.dir.path().join("key"), ..etcd.settings("c") };
    assert!(refusal(&folder(), Some(stranger)).contains("not the cluster's key"));

    let rival = Rig::with(folder(), |_| {});
    assert_eq!(rival.deploy("f", json!({})), 201);
    let importing = ClusterSettings { imports: true, ..etcd.settings("c") };
    assert!(refusal(&rival.stop(), Some(importing)).contains("nothing was imported"));
    assert_eq!(b.send("DELETE", &format!("{FUNCTIONS}/f"), &[], "").status, 204);
    assert_eq!(etcd.node("d").get(FUNCTIONS).body["Functions"], json!([]));
}
