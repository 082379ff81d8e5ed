//! What the first release stored must serve as it did then. Never make `fixtures/v1` again.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use base64::prelude::*;
use quickmatch_api_server::{ClusterSettings, Presence};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::nodes::{Etcd, folder, refusal};
use crate::rig::{FUNCTIONS, Rig, eventually};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/v1");

const IMAGE: &str =
    "code/111111111111/0aa1a4aa34c72e6793f0a0093cb46107b02973f0411fc4203c1c3c47c67617b3";

/// The members of answers that are not stored, or that differ from one copy to the next.
const PASSING: [&str; 4] = ["Location", "StateReason", "next", "uploaded_at"];

#[test]
fn a_data_folder_of_format_1_is_served_whole() {
    let dir = copy();
    let Ok(Presence::Stopped(before)) = Presence::of(dir.path()) else { panic!("no last server") };
    let rig = serve(dir, None);
    let now = rig.server.access();
    assert_eq!(
        [&now.access_key_id, &now.secret_access_key, &now.token],
        [&before.access_key_id, &before.secret_access_key, &before.token]
    );
    // Its event is too old by now, and so goes to its destination.
    let log = |name| rig.get(&format!("/v1/functions/{name}/logs")).body.to_string();
    eventually(|| log("web").contains("EventAgeExceeded") && log("sink").contains("handling"));
    check(&rig);
}

#[test]
fn a_cluster_of_format_1_is_served_whole() {
    let (etcd, dir) = (Etcd::new(), copy());
    let put = |key: &str, value: &str| {
        let [key, value] = [key, value].map(|it| BASE64_STANDARD.encode(it));
        etcd.call(0, "kv/put", json!({"key": key, "value": value})).unwrap();
    };
    read::<BTreeMap<String, String>>("etcd.json").iter().for_each(|(key, value)| put(key, value));
    fs::copy(format!("{FIXTURES}/cluster.json"), dir.path().join("cluster.json")).unwrap();
    for lone in ["metadata.redb", "events.redb"] {
        fs::remove_file(dir.path().join(lone)).unwrap();
    }
    // The node that is listed had another folder.
    assert!(refusal(&dir, Some(etcd.settings("a"))).contains("is named a too"));
    let listed = BASE64_STANDARD.encode("quickmatch/nodes/live/a");
    etcd.call(0, "kv/deleterange", json!({"key": listed})).unwrap();

    let rig = serve(dir, Some(etcd.settings("a")));
    check(&rig);
    let undrain = || rig.send("PATCH", "/v1/nodes/b", &[], r#"{"drained": false}"#).status;
    assert_eq!([undrain(), undrain()], [200, 404]);
}

fn copy() -> TempDir {
    let (dir, mut copy) = (folder(), Command::new("cp"));
    assert!(
        copy.arg("-RT").arg(format!("{FIXTURES}/data")).arg(dir.path()).status().unwrap().success()
    );
    // The repository has the container's image without the zeros at its end.
    let image = fs::File::options().write(true).open(dir.path().join(IMAGE)).unwrap();
    image.set_len(2 << 20).unwrap();
    dir
}

fn serve(dir: TempDir, cluster: Option<ClusterSettings>) -> Rig {
    // So that it listens on none of the stored ports.
    Rig::with(dir, |config| (config.cluster, config.publish_ports) = (cluster, 0..=0))
}

fn read<T: serde::de::DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&fs::read(format!("{FIXTURES}/{name}")).unwrap()).unwrap()
}

/// `answers.json` has, for each account's token, what each path gave.
fn check(rig: &Rig) {
    let provisioned = "/2019-09-30/functions/web/provisioned-concurrency?Qualifier=live";
    eventually(|| rig.get(provisioned).body["Status"] == "READY");
    let mut invoked = 0;
    for (token, answers) in read::<BTreeMap<String, BTreeMap<String, Value>>>("answers.json") {
        let bearer = format!("Bearer {token}");
        let send = |method, path: &str| rig.send(method, path, &[("authorization", &bearer)], "");
        for (path, expected) in &answers {
            assert_eq!(&lasting(rig, send("GET", path).body), expected, "{path}");
        }
        // This reads its code and its layers, and checks their hashes.
        let all = &answers[&format!("{FUNCTIONS}?FunctionVersion=ALL")]["Functions"];
        for arn in all.as_array().unwrap().iter().map(|it| it["FunctionArn"].as_str().unwrap()) {
            assert_eq!(send("POST", &format!("{FUNCTIONS}/{arn}/invocations")).body["arn"], arn);
            invoked += 1;
        }
    }
    assert_eq!((invoked, rig.dir.path().join("byways").read_dir().unwrap().count()), (6, 1));
}

fn lasting(rig: &Rig, answer: Value) -> Value {
    match answer {
        Value::Object(members) => {
            let members = members.into_iter().filter(|(name, _)| !PASSING.contains(&&**name));
            members.map(|(name, value)| (name, lasting(rig, value))).collect()
        }
        Value::Array(items) => items.into_iter().map(|it| lasting(rig, it)).collect(),
        Value::String(text) => text.replace(&rig.server.access().endpoint, "").into(),
        other => other,
    }
}
