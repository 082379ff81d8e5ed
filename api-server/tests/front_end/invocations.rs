//! Calls, and the instances that serve them.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::rig::{FUNCTIONS, Rig, eventually};

#[test]
fn back_to_back_calls_are_warm_or_under_fresh_isolation_rewound() {
    let rig = Rig::new();
    rig.create("f", json!({}));
    rig.create("g", json!({"Tags": {"quickmatch:isolation": "fresh"}}));
    assert_eq!([rig.invoke("f", "").start(), rig.invoke("g", "").start()], ["cold"; 2]);
    for served in 2..50 {
        let (f, g) = (rig.invoke("f", ""), rig.invoke("g", ""));
        assert_eq!([f.start(), g.start()], ["warm", "rewind"]);
        assert_eq!([&f.body["served"], &g.body["served"]], [served, 1]);
        assert_eq!([&f.body["last"], &g.body["last"]], [false, true]);
    }
    assert_eq!(rig.send("DELETE", "/v1/functions/f/instances", &[], "").status, 204);
    assert_eq!([rig.invoke("f", "").start(), rig.invoke("g", "").start()], ["cold", "rewind"]);
}

#[test]
fn a_call_is_checked_before_any_instance_hears_of_it() {
    let rig = Rig::new();
    rig.create("f", json!({}));
    let path = format!("{FUNCTIONS}/000000000000%3Afunction%3Af/invocations?Qualifier=%24LATEST");
    let (kind, context) = ("x-amz-invocation-type", "x-amz-client-context");
    let huge = format!("\"{}\"", "x".repeat(20 << 20));
    for (header, event, refusal) in [
        ((kind, "DryRun"), "{}", (204, "")),
        ((kind, "Event"), "{", (400, "InvalidRequestContentException")),
        ((kind, "Later"), "{}", (400, "ValidationException")),
        ((context, "W10="), "{}", (400, "InvalidRequestContentException")),
        ((context, "e30="), "{", (400, "InvalidRequestContentException")),
        ((context, "e30="), &"[".repeat(1 << 20), (400, "InvalidRequestContentException")),
        ((context, "e30="), &huge, (413, "RequestTooLargeException")),
    ] {
        assert_eq!(rig.send("POST", &path, &[header], event).refusal(), refusal, "{header:?}");
    }
    assert_eq!(rig.strings.handled.load(SeqCst), 0);
    let seen = rig.send("POST", &path, &[(context, "ewp9")], "").body;
    assert_eq!(seen["arn"], "arn:aws:lambda:us-east-1:000000000000:function:f:$LATEST");
    assert_eq!(seen["context"], "{}");
}

#[test]
fn a_body_that_is_declared_too_long_is_refused_before_it_is_sent() {
    let rig = Rig::new();
    for request in [format!("POST {FUNCTIONS}/f/invocations"), "PUT /v1/uploads/disk".into()] {
        let mut client = TcpStream::connect(rig.server.address()).unwrap();
        let (token, length) = (&rig.server.access().token, 1u64 << 40);
        let head = format!("authorization: Bearer {token}\r\ncontent-length: {length}\r\n\r\n");
        write!(client, "{request} HTTP/1.1\r\n{head}").unwrap();
        let mut status = [0; 12];
        client.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 413");
    }
}

#[test]
fn a_timeout_keeps_what_was_printed_and_ends_the_instance() {
    let rig = Rig::new();
    rig.create("f", json!({"Timeout": 1}));
    let answer = rig.invoke("f", r#""hold""#);
    assert_eq!(answer.body["errorType"], "Sandbox.Timedout");
    let (id, log) = (answer.header("x-amzn-requestid"), answer.log());
    let opening =
        format!("START RequestId: {id} Version: $LATEST\nhandling\nEND RequestId: {id}\n");
    assert!(log.starts_with(&opening) && log.ends_with("Status: timeout\n"), "{log}");
    assert_eq!((rig.strings.alive.load(SeqCst), rig.invoke("f", "").start()), (0, "cold"));
}

#[test]
fn a_request_goes_to_another_instance_only_if_the_first_never_had_it() {
    let rig = Rig::new();
    rig.create("f", json!({}));
    rig.invoke("f", "");
    rig.strings.killed.store(1, SeqCst);
    assert_eq!(rig.invoke("f", "").body["served"], 1);
    let died = rig.invoke("f", r#""die""#);
    assert_eq!(died.body["errorType"], "Runtime.ExitError");
    assert!(died.log().contains("handling\nquickmatch: the instance was lost"));
    assert_eq!(rig.strings.handled.load(SeqCst), 3);
    rig.strings.killed.store(u32::MAX, SeqCst);
    assert_eq!(rig.invoke("f", "").refusal(), (500, "ServiceException"));
    assert_eq!((rig.strings.alive.load(SeqCst), rig.states("f").len()), (0, 0));
}

#[test]
fn a_call_whose_client_hangs_up_finishes_and_its_instance_serves_again() {
    let rig = Rig::new();
    rig.create("f", json!({}));
    let mut client = rig.begin_call("f", r#""hold""#);
    eventually(|| rig.strings.handled.load(SeqCst) == 1);
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(client.read(&mut [0]).unwrap(), 0, "the server lets the connection go");
    assert_eq!(rig.states("f"), ["busy"]);
    rig.strings.gate.add_permits(1);
    eventually(|| rig.states("f") != ["busy"]);
    assert_eq!(rig.invoke("f", "").body["served"], 2);
}

#[test]
fn a_runtime_that_is_slow_to_ask_for_work_delays_no_reply_and_gets_none_early() {
    let rig = Rig::new();
    rig.create("f", json!({}));
    assert_eq!(rig.invoke("f", r#""lag""#).body["served"], 1);
    assert_eq!(rig.invoke("f", "").start(), "cold");
    rig.strings.gate.add_permits(1);
    eventually(|| rig.states("f")[0] != "busy");
    assert_eq!(rig.strings.alive.load(SeqCst), 2);

    rig.create("g", json!({"Timeout": 1}));
    rig.invoke("g", r#""lag""#);
    eventually(|| rig.states("g").is_empty());
}

#[test]
fn load_scales_out_to_the_limit_and_idleness_back_to_zero() {
    let rig = Rig::with(tempfile::tempdir().unwrap(), |config| {
        (config.max_instances, config.keep_alive) = (3, Duration::from_millis(100));
    });
    rig.create("f", json!({}));
    thread::scope(|scope| {
        let calls = [(); 3].map(|()| scope.spawn(|| rig.invoke("f", r#""hold""#).status));
        eventually(|| rig.states("f") == ["busy"; 3]);
        assert_eq!(rig.invoke("f", "").refusal(), (429, "TooManyRequestsException"));
        rig.strings.gate.add_permits(3);
        assert_eq!(calls.map(|call| call.join().unwrap()), [200; 3]);
    });
    eventually(|| rig.strings.alive.load(SeqCst) == 0);
}
