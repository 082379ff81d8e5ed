//! What nodes make of an etcd that is away, silent, full, wiped, or behind TLS.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{fs, io, thread};

use base64::prelude::*;
use quickmatch_api_server::{ClusterSettings, Tls};
use serde_json::json;

use crate::nodes::{Etcd, folder, on, refusal, start};
use crate::rig::{FUNCTIONS, eventually};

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
    let c = start(folder(), etcd.through("c", &[&etcd.urls[2]]));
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
fn a_deletion_at_the_very_revision_of_a_compaction_is_not_missed() {
    let mut etcd = Etcd::new();
    let [a, _b] = ["a", "b"].map(|name| etcd.node(name));
    assert_eq!(a.deploy("f", json!({})), 201);
    etcd.stop();
    etcd.start(2);
    let key = BASE64_STANDARD.encode("quickmatch/functions/000000000000/f");
    let deleted = etcd.call(2, "kv/deleterange", json!({"key": key})).unwrap();
    let compaction = json!({"revision": deleted["header"]["revision"], "physical": true});
    etcd.call(2, "kv/compaction", compaction).unwrap();
    etcd.call(2, "kv/put", json!({"key": "AA=="})).unwrap();
    etcd.stop();
    etcd.start(0);
    eventually(|| a.get(&format!("{FUNCTIONS}/f")).status == 404);
}

#[test]
fn an_etcd_that_is_full_is_not_taken_for_away_and_still_deletes() {
    let etcd = Etcd::new();
    let [a, _b] = ["a", "b"].map(|name| etcd.node(name));
    assert_eq!(a.deploy("f", json!({})), 201);
    let alarm = json!({"action": "ACTIVATE", "alarm": "NOSPACE", "memberID": "1"});
    etcd.call(0, "maintenance/alarm", alarm).unwrap();
    let refused = a.create("g", json!({}));
    assert!(refused.status == 503 && refused.body.to_string().contains("space exceeded"));
    assert_eq!(a.get("/v1/nodes").body["has_etcd"], true);
    assert_eq!(a.send("DELETE", &format!("{FUNCTIONS}/f"), &[], "").status, 204);
}

/// The URL of a member that passes everything on to `real`, until it `is_silent`.
fn stand_in(real: &str, is_silent: &Arc<AtomicBool>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, real) =
        (format!("http://{}", listener.local_addr().unwrap()), real["http://".len()..].to_owned());
    let is_silent = is_silent.clone();
    let pass = move |mut from: &TcpStream, mut to: &TcpStream| -> io::Result<()> {
        let mut bytes = [0; 4096];
        while let len @ 1.. = from.read(&mut bytes)? {
            to.write_all(&bytes[..if is_silent.load(SeqCst) { 0 } else { len }])?;
        }
        Ok(())
    };
    thread::spawn(move || -> io::Result<()> {
        loop {
            let both = Arc::new([listener.accept()?.0, TcpStream::connect(&real)?]);
            for from in 0..2 {
                let (both, pass) = (both.clone(), pass.clone());
                thread::spawn(move || pass(&both[from], &both[1 - from]));
            }
        }
    });
    url
}

#[test]
fn a_member_that_falls_silent_costs_no_node_its_lease() {
    let (etcd, is_silent) = (Etcd::new(), Arc::default());
    let settings = etcd.through("a", &[&stand_in(&etcd.urls[0], &is_silent), &etcd.urls[0]]);
    let (life, _node) = (settings.timeout, start(folder(), settings));
    let leases = || etcd.call(0, "lease/leases", json!({})).unwrap()["leases"].take();
    let before = leases();
    is_silent.store(true, SeqCst);
    thread::sleep(life * 5 / 4);
    assert_eq!((before.as_array().unwrap().len(), leases()), (1, before));
}

#[test]
fn an_etcd_that_has_lost_its_data_is_not_followed_and_takes_no_change() {
    let mut etcd = Etcd::new();
    let [a, _b] = ["a", "b"].map(|name| etcd.node(name));
    assert!(["f", "g", "h"].iter().all(|name| a.deploy(name, json!({})) == 201));
    etcd.stop();
    fs::remove_dir_all(etcd.dir.path().join("default.etcd")).unwrap();
    etcd.start(0);
    eventually(|| {
        let refused = a.send("DELETE", &format!("{FUNCTIONS}/h"), &[], "");
        refused.status == 503 && refused.body.to_string().contains("Restart this node")
    });
    assert_eq!(a.invoke("f", "{}").status, 200);
}

#[test]
fn nodes_and_etcd_check_each_others_certificates() {
    let mut etcd = Etcd::new();
    let script = "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        for name in authority rival; do $new -subj /CN=$name -keyout $name.key -out $name.pem; done
        for name in etcd node; do
            $new -subj /O=$name -keyout $name.key -out $name.pem -CA authority.pem -CAkey authority.key \
                -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1
        done";
    assert!(
        Command::new("sh")
            .args(["-ec", script])
            .current_dir(&etcd.dir)
            .output()
            .unwrap()
            .status
            .success()
    );
    etcd.stop();
    etcd.urls[0] = etcd.urls[0].replace("http", "https");
    let flags = "--cert-file etcd.pem --key-file etcd.key --trusted-ca-file authority.pem --client-cert-auth";
    etcd.spawn(0, &Vec::from_iter(flags.split(' ')));

    let file = |name: &str| etcd.dir.path().join(name);
    let settings = |name, authority, shows_itself: bool| {
        let mut settings: ClusterSettings = etcd.settings(name);
        settings.etcd.authority = Some(file(authority));
        settings.etcd.identity =
            shows_itself.then(|| Tls { certificate: file("node.pem"), key: file("node.key") });
        settings
    };
    eventually(|| {
        refusal(&folder(), Some(settings("a", "rival.pem", true))).contains("UnknownIssuer")
    });
    let [a, b] = ["a", "b"].map(|name| start(folder(), settings(name, "authority.pem", true)));
    assert_eq!((a.deploy("f", json!({})), b.invoke("f", "{}").status), (201, 200));
    assert!(
        refusal(&folder(), Some(settings("c", "authority.pem", false)))
            .contains("etcd cannot be used")
    );
}
