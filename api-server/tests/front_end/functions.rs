//! Creating, replacing, listing and keeping functions.

use std::sync::atomic::Ordering::SeqCst;
use std::{fs, thread};

use serde_json::json;

use crate::rig::{FUNCTIONS, Rig, code, creation, eventually};

#[test]
fn only_the_health_check_is_open_to_strangers() {
    let rig = Rig::new();
    let stranger = [("authorization", "Bearer wrong")];
    assert_eq!(rig.send("GET", "/healthz", &stranger, "").status, 200);
    for path in [FUNCTIONS, "/v1/functions/f/instances", "/v1/functions/f", "/nowhere"] {
        let answer = rig.send("GET", path, &stranger, "");
        assert_eq!(answer.refusal(), (403, "UnrecognizedClientException"), "{path}");
        assert_eq!(answer.header("x-amzn-requestid").len(), 36);
    }
    assert_eq!(rig.get("/nowhere").refusal(), (404, "UnknownOperationException"));
}

#[test]
fn a_call_to_a_pending_function_waits_for_its_one_initialisation() {
    let rig = Rig::new();
    assert_eq!(rig.create("f", json!({"Handler": "hold"})).body["State"], "Pending");
    thread::scope(|scope| {
        let call = scope.spawn(|| rig.invoke("f", ""));
        eventually(|| !rig.strings.specs.lock().is_empty());
        assert_eq!(rig.configuration("f")["State"], "Pending");
        rig.strings.gate.add_permits(1);
        assert_eq!(call.join().unwrap().body["served"], 1);
    });
    assert_eq!(rig.configuration("f")["State"], "Active");
    assert_eq!(rig.strings.specs.lock().len(), 1);
}

#[test]
fn a_failing_initialisation_is_tried_again_by_each_call_and_a_hosts_fault_is_a_failed_state() {
    let rig = Rig::new();
    rig.create("f", json!({"Handler": "raise"}));
    eventually(|| rig.configuration("f")["State"] == "Active");
    for tries in [2, 3] {
        let answer = rig.invoke("f", "");
        assert_eq!((answer.status, answer.header("x-amz-function-error")), (200, "Unhandled"));
        assert_eq!(answer.body, json!({"errorType": "ImportError"}));
        assert!(answer.log().contains("importing\nEND"));
        assert_eq!(rig.strings.specs.lock().len(), tries);
    }
    rig.create("g", json!({"Handler": "unlucky"}));
    assert_eq!(rig.invoke("g", "").refusal(), (500, "ServiceException"));
    assert_eq!(rig.configuration("g")["State"], "Failed");
}

#[test]
fn a_refused_or_deleted_function_leaves_nothing_behind() {
    let rig = Rig::new();
    for code in [json!({"ZipFile": "bm90IGEgemlw"}), code("../escape")] {
        let answer = rig.create("f", json!({"Code": code}));
        assert_eq!(answer.refusal(), (400, "InvalidParameterValueException"));
    }
    let mut statuses = thread::scope(|scope| {
        let racers = [(); 4].map(|()| scope.spawn(|| rig.create("f", json!({})).status));
        racers.map(|racer| racer.join().unwrap())
    });
    statuses.sort();
    assert_eq!(statuses, [201, 409, 409, 409]);
    assert_eq!(rig.invoke("f", "").start(), "cold");
    assert_eq!(rig.send("DELETE", &format!("{FUNCTIONS}/f"), &[], "").status, 204);
    assert_eq!(rig.invoke("f", "").refusal(), (404, "ResourceNotFoundException"));
    assert_eq!(rig.strings.alive.load(SeqCst), 0);
    eventually(|| rig.code_files().is_empty());
}

#[test]
fn paging_visits_each_function_once_even_if_the_marked_one_is_deleted() {
    let rig = Rig::new();
    for name in ["a", "a-b", "a_b", "ab", "b"] {
        rig.create(name, json!({}));
    }
    let (mut seen, mut query) = (Vec::new(), String::new());
    for _ in 0..3 {
        let page = rig.get(&format!("{FUNCTIONS}/?MaxItems=2{query}")).body;
        let functions = page["Functions"].as_array().unwrap();
        seen.extend(functions.iter().map(|it| it["FunctionName"].as_str().unwrap().to_owned()));
        query = page["NextMarker"].as_str().map_or(String::new(), |marker| {
            rig.send("DELETE", &format!("{FUNCTIONS}/{marker}"), &[], "");
            format!("&Marker={marker}")
        });
    }
    seen.sort();
    assert_eq!(seen, ["a", "a-b", "a_b", "ab", "b"]);
    assert_eq!(query, "");
}

#[test]
fn a_deploy_replaces_a_function_only_if_it_initialises() {
    let rig = Rig::new();
    let deploy = |changes| rig.send("PUT", "/v1/functions/f", &[], &creation("f", changes));
    let first = deploy(json!({}));
    assert_eq!((first.status, rig.invoke("f", "").start()), (201, "cold"));

    let bad = deploy(json!({"Handler": "raise"}));
    assert_eq!((bad.status, &bad.body["Log"]), (400, &json!("importing\n")));
    assert_eq!((rig.configuration("f"), rig.invoke("f", "").start()), (first.body.clone(), "warm"));

    let change = json!({"MemorySize": 256, "RevisionId": first.body["RevisionId"]});
    assert_eq!(deploy(change.clone()).status, 200);
    assert_eq!(deploy(change).refusal(), (412, "PreconditionFailedException"));
    assert!(rig.invoke("f", "").log().contains("Memory Size: 256 MB"));
    assert_eq!((rig.strings.specs.lock().len(), rig.strings.alive.load(SeqCst)), (3, 1));
}

#[test]
fn a_restart_keeps_functions_sweeps_litter_and_notices_damaged_code() {
    let rig = Rig::new();
    rig.create("f", json!({"Environment": {"Variables": {"KEY": "value"}}, "Tags": {"a": "b"}}));
    let first = rig.code_files();
    rig.create("g", json!({"Code": code("other")}));
    // Until it is initialised, its scratch files lie beside its zip.
    rig.invoke("g", "");
    let damaged = rig.code_files().into_iter().find(|path| !first.contains(path)).unwrap();
    rig.invoke("f", "");
    let before = rig.configuration("f");
    let Rig { server, strings, dir } = rig;
    drop(server);
    assert_eq!(strings.alive.load(SeqCst), 0);
    let code = dir.path().join("code/000000000000");
    fs::write(code.join("litter.zip"), "").unwrap();
    fs::write(damaged, "rot").unwrap();

    let rig = Rig::with(dir, |_| {});
    assert_eq!((rig.configuration("f"), rig.code_files().len()), (before, 2));
    assert_eq!(rig.get("/2017-03-31/tags/f").body, json!({"Tags": {"a": "b"}}));
    assert_eq!(rig.get("/v1/functions/f/template").status, 404);
    assert_eq!(rig.invoke("f", "").start(), "cold");
    assert!(rig.strings.specs.lock()[0].env.contains(&"KEY=value".into()));
    assert_eq!(rig.get("/v1/functions/f/template").body, json!({"starts": 1}));
    assert!(rig.invoke("g", "").body["message"].as_str().unwrap().contains("damaged"));
}

#[test]
fn a_call_whose_function_is_deleted_while_its_template_is_made_again_finds_no_function() {
    let rig = Rig::new();
    rig.create("f", json!({"Handler": "hold"}));
    let rig = Rig::with(rig.stop(), |_| {});
    thread::scope(|scope| {
        let call = scope.spawn(|| rig.invoke("f", ""));
        eventually(|| !rig.strings.specs.lock().is_empty());
        assert_eq!(rig.send("DELETE", &format!("{FUNCTIONS}/f"), &[], "").status, 204);
        assert_eq!(call.join().unwrap().refusal(), (404, "ResourceNotFoundException"));
    });
    assert_eq!(rig.get("/2016-08-19/account-settings").body["AccountUsage"]["TotalCodeSize"], 0);
}
