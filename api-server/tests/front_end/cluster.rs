//! Several servers on a real etcd. What needs guests, or a node's death, is in `tests/cluster_cases.py`.

use std::io::Read;
use std::{fs, thread};

use quickmatch_api_server::ClusterSettings;
use serde_json::{Value, json};

use crate::nodes::{Etcd, folder, on, refusal, start};
use crate::rig::{FUNCTIONS, Rig, eventually};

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
fn a_node_that_calls_an_update_done_is_never_served_by_the_old_code() {
    let etcd = Etcd::new();
    let [a, b] = &["a", "b"].map(|name| etcd.node(name));
    assert_eq!((a.deploy("f", on("a")), b.invoke("f", "{}").status), (201, 200));
    let update = json!({"Handler": "hold"}).to_string();
    assert_eq!(a.send("PUT", &format!("{FUNCTIONS}/f/configuration"), &[], &update).status, 200);
    let status = [a, b].map(|it| it.configuration("f")["LastUpdateStatus"].clone());
    assert_eq!(status, ["InProgress", "Successful"]);
    assert_eq!(a.invoke("f", "{}").body["served"], 2);
    thread::scope(|scope| {
        let call = scope.spawn(|| b.invoke("f", "{}"));
        eventually(|| {
            call.is_finished() || a.get("/v1/nodes").body["nodes"][0]["load"]["calls"] == 1
        });
        a.strings.gate.add_permits(1);
        assert_eq!(call.join().unwrap().body["served"], 1);
    });
}

#[test]
fn a_node_that_is_stopping_waits_for_a_call_that_it_has_passed_on() {
    let etcd = Etcd::new();
    let [a, b] = ["a", "b"].map(|name| etcd.node(name));
    assert_eq!(a.deploy("f", on("b")), 201);
    let mut client = a.begin_call("f", r#""hold""#);
    eventually(|| b.handled() == 1);
    // It is asked only while there is a call to wait for.
    let mut permits = 1..2;
    a.server.drain(|| {
        b.strings.gate.add_permits(permits.next().unwrap_or(0));
        true
    });
    let mut reply = String::new();
    client.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 200") && reply.contains("served"), "{reply}");
}

#[test]
fn two_nodes_never_give_one_port_to_two_functions() {
    let etcd = Etcd::new();
    let nodes = &[("a", 2), ("b", 3)].map(|(name, last)| {
        Rig::with(folder(), |it| {
            (it.cluster, it.publish_address) =
                (Some(etcd.settings(name)), Some([127, 0, 0, last].into()));
        })
    });
    assert_eq!(["f0", "f1"].map(|name| nodes[0].deploy(name, json!({}))), [201; 2]);
    for port in 30_100..30_110 {
        let request = &json!({"ports": [{"node_port": port, "port": 80}]}).to_string();
        let path = |at| format!("/v1/functions/f{at}/ports");
        let statuses = thread::scope(|scope| {
            let ask =
                |at: usize| scope.spawn(move || nodes[at].send("PUT", &path(at), &[], request));
            [0, 1].map(ask).map(|it| it.join().unwrap().status)
        });
        assert!(matches!(statuses, [200 | 409, 409] | [409, 200]), "{statuses:?}");
        let listed = [0, 1].map(|at| nodes[0].get(&path(at)).body["ports"][0]["node_port"] == port);
        assert_eq!(statuses.map(|it| it == 200), listed);
        // Both may have given way.
        let winner = usize::from(listed[1]);
        eventually(|| nodes[1 - winner].send("PUT", &path(winner), &[], request).status == 200);
    }
}

#[test]
fn an_account_makes_things_only_at_a_home_that_is_not_drained_and_goes_only_with_it() {
    let etcd = Etcd::new();
    let [a, b] = ["a", "b"].map(|name| etcd.node(name));
    let account = a.send("POST", "/v1/accounts", &[], r#"{"name": "team"}"#).body;
    let token = format!("Bearer {}", account["keys"][0]["token"].as_str().unwrap());
    let at = |node| [("authorization", token.as_str()), ("x-quickmatch-node", node)];
    let other = a.send("POST", "/v1/accounts", &[], r#"{"name": "other"}"#).body;
    let other = format!("Bearer {}", other["keys"][0]["token"].as_str().unwrap());
    let upload = |node| {
        a.send("PUT", "/v1/uploads/one", &[("authorization", &other), at(node)[1]], "bytes").status
    };
    assert_eq!(["absent", "b", "a"].map(upload), [503, 201, 403]);
    assert_eq!(a.send("PATCH", "/v1/nodes/a", &[], r#"{"drained": true}"#).status, 200);
    assert_eq!(
        ["a", "b"].map(|node| a.send("PUT", "/v1/uploads/one", &at(node), "bytes").status),
        [403, 201]
    );
    let refused = a.send("POST", "/v1/vms", &at("a")[1..], "{}");
    assert!(refused.status == 503 && refused.body.to_string().contains("is drained"));

    let stopped = b.stop();
    assert_eq!(a.send("DELETE", "/v1/accounts/team?force=true", &[], "").status, 503);
    let _b = start(stopped, etcd.settings("b"));
    eventually(|| a.send("DELETE", "/v1/accounts/team?force=true", &[], "").status == 204);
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

    // It has only the operator's account, whose keys would be lost.
    let rival = Rig::with(folder(), |_| {});
    let importing = ClusterSettings { imports: true, ..etcd.settings("c") };
    assert!(refusal(&rival.stop(), Some(importing)).contains("nothing was imported"));
    assert_eq!(b.send("DELETE", &format!("{FUNCTIONS}/f"), &[], "").status, 204);
    assert_eq!(etcd.node("d").get(FUNCTIONS).body["Functions"], json!([]));
}
