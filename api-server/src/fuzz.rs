//! Entry points for fuzzing. Each panics if a parser breaks a promise, and has valid samples.

use std::io::{Read, Write};
use std::net::Shutdown;

use bytes::Bytes;
use futures_util::FutureExt;
use quickmatch_abi::flow::{Flow, Transport};
use quickmatch_abi::frame::{self, ExitCause, Outcome, Stream, ToHost};
use quickmatch_abi::shm;
use quickmatch_mmtemplate::ZERO;
use quickmatch_snapshotd::{self as snapshotd, Manifest, Part};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::account::OPERATOR;
use crate::backend::{Ended, Invocation, Log, Piece, Reply};
use crate::channel::Channel;
use crate::cluster::calls::Step;
use crate::cluster::{Ask, Need, Subject, link};
use crate::code::Blob;
use crate::error::ApiError;
use crate::events::TwinAsk;
use crate::failure::Failure;
use crate::function::request::{self, Creation};
use crate::function::{Family, Function, Layer, Package, Settings, Target, Traits};
pub use crate::http::sigv4::fuzz::{signature, signature_samples};
use crate::instances::Start;
use crate::invoke::Call;
use crate::survey::Query;
use crate::templates::bundle::{Header, MAGIC};
use crate::templates::{Details, Origin, SavedFunction, SavedVm};
use crate::versioned::Versioned;
use crate::vms::{Flavour, Shape};

const BLOB: Blob = Blob { sha256: [7; 32], size: 9 };

/// What a guest says to an invocation. The channel must make of it what a plain reading does.
pub fn channel(bytes: &[u8]) -> Option<()> {
    // No more than a socket holds.
    let bytes = &bytes[..bytes.len().min(64 << 10)];
    let ((sink, mut passed_on), mut log) =
        (tokio::sync::mpsc::channel(bytes.len() + 1), Log::default());
    let invocation = Invocation { sink: Some(&sink), ..Invocation::SAMPLE };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let ending = runtime.block_on(async {
        // It has no network, so its flows reach nothing.
        let (mut channel, mut guest) = Channel::pair().unwrap();
        guest.write_all(bytes).and_then(|()| guest.shutdown(Shutdown::Write)).unwrap();
        match channel.invoke(&invocation, &mut log).await {
            Ok(reply) => Some(Ok(reply)),
            Err(Ended::Exit { cause, .. }) => Some(Err(cause)),
            Err(Ended::Lost(_)) => None,
            Err(ended) => panic!("{ended}"),
        }
    });

    let (mut rest, mut printed, mut pieces, mut may_be_lost) = (bytes, vec![], vec![], false);
    let expected = loop {
        let Ok(Some((message, size))) = frame::decode(rest) else { break None };
        rest = &rest[size..];
        match message {
            ToHost::Output(_, output) => printed.extend_from_slice(output),
            ToHost::Flow(..) | ToHost::Shm(_) => may_be_lost = true,
            ToHost::Begin(kind) if pieces.is_empty() => pieces.push(kind.as_bytes()),
            ToHost::Chunk(chunk @ [_, ..]) if !pieces.is_empty() => pieces.push(chunk),
            ToHost::Reply { outcome, peak_mib, body } => {
                break Some(Ok(Reply { outcome, peak_mib, body: body.to_vec().into() }));
            }
            ToHost::Exit { cause, .. } => break Some(Err(cause)),
            _ => break None,
        }
    };
    if ending.is_some() || !may_be_lost {
        let passed_on = std::iter::from_fn(|| passed_on.try_recv().ok()).map(|piece| match piece {
            Piece::Begin(kind) => Bytes::from(kind),
            Piece::Chunk(chunk) => chunk,
        });
        assert_eq!(ending, expected);
        assert_eq!(Vec::from_iter(passed_on), pieces);
        assert_eq!(log.tail(), &printed[printed.len().saturating_sub(Log::LIMIT)..]);
    }
    ending.map(drop)
}

/// A reply, a stream, an exit, and requests of the host.
pub fn channel_samples() -> Vec<Vec<u8>> {
    let reply = || ToHost::Reply { outcome: Outcome::Result, peak_mib: 9, body: b"{}" };
    let flow = |step| ToHost::Flow(1, step);
    let conversations = [
        vec![ToHost::Output(Stream::Stdout, b"line\n"), reply(), ToHost::Ready],
        vec![ToHost::Begin("text/plain"), ToHost::Chunk(b"a"), ToHost::Chunk(b"b"), reply()],
        vec![ToHost::Exit { cause: ExitCause::Signal(11), peak_mib: 9 }],
        vec![
            flow(Flow::Connect(Transport::Tcp, ([127, 0, 0, 1], 0).into())),
            flow(Flow::Data(b"data")),
            flow(Flow::Close(0)),
            ToHost::Shm(shm::Ask::Connect { id: 1, function: "f", port: 80 }),
            reply(),
        ],
    ];
    let encode = |messages: Vec<ToHost>| {
        let mut bytes = Vec::new();
        messages.iter().for_each(|message| frame::encode(message, &mut bytes).unwrap());
        bytes
    };
    conversations.map(encode).into()
}

/// A function's result at its URL. The response is a final one, and says nothing of its connection.
pub fn url_reply(bytes: &[u8]) -> Option<()> {
    let response = crate::http::visit::reply::whole(&bytes.to_vec().into()).ok()?;
    let headers = response.headers();
    assert!((200..600).contains(&response.status().as_u16()));
    assert!(headers.contains_key("content-type"));
    for name in ["connection", "content-length", "transfer-encoding", "upgrade"] {
        assert!(!headers.contains_key(name));
    }
    assert!(headers.values().flat_map(|it| it.as_bytes()).all(|it| matches!(it, b' '..=b'~')));
    Some(())
}

/// Results that describe a response, and one that is a body.
pub fn url_reply_samples() -> Vec<Vec<u8>> {
    let headers = json!({"X-Note": "é\r\n", "Content-Length": 9, "Connection": "close"});
    let results = [
        json!({"statusCode": 201, "headers": headers, "cookies": ["a=b"], "body": {"a": 1}}),
        json!({"statusCode": "404", "body": "aGk=", "isBase64Encoded": true}),
        json!("text"),
    ];
    results.map(|it| it.to_string().into()).into()
}

/// A request of another node's, or its answer to a call. What is read means the same if it is sent on.
pub fn node_message(bytes: &[u8]) -> Option<()> {
    // A change to a head would seldom keep its length right.
    let lengths = [bytes.len().saturating_sub(8) as u32, 0].map(u32::to_le_bytes);
    let mended = [lengths.as_flattened(), bytes.get(8..).unwrap_or_default()].concat();
    let [as_it_is, _] = [bytes, &mended].map(|bytes| {
        let (ask, answer) = (pass_on::<Ask>(bytes), pass_on::<Result<Step, ()>>(bytes));
        if let Some(Ok(Step::Done { failure: Some(failure), .. })) = &answer {
            let body = failure.body("id");
            assert!(body.is_empty() || serde_json::from_slice::<Value>(&body).is_ok());
        }
        (ask.is_some() || answer.is_some()).then_some(())
    });
    as_it_is
}

fn pass_on<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let mut rest = bytes;
    let (head, body) = link::receive::<T>(&mut rest).now_or_never().unwrap().ok()?;
    assert!(bytes[..bytes.len() - rest.len()].ends_with(&body));
    let sent = message(&head, &body);
    let (again, same) = link::receive::<T>(&mut &sent[..]).now_or_never().unwrap().unwrap();
    assert_eq!(message(&again, &same), sent);
    Some(head)
}

fn message(head: &impl Serialize, body: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    link::send(&mut bytes, head, body).now_or_never().unwrap().unwrap();
    bytes
}

/// Requests of several kinds, and the end of a call.
pub fn node_message_samples() -> Vec<Vec<u8>> {
    let function = sample_function();
    let subject = || Subject::whatever_its_revision(&function);
    let call = Call::new(Uuid::nil(), &function.target(), Some("trace"), Bytes::new());
    let failure = Some(Failure::Exit(ExitCause::Status(1)));
    vec![
        message(&Ask::Invoke { subject: subject(), call, streams: true }, b"{}"),
        message(&Ask::Bid(subject(), Need::Call), b""),
        message(&Ask::KeepCode(OPERATOR.0.into(), BLOB, "a".into()), b""),
        message(&Ask::Twin(TwinAsk::Needs("a".into(), vec![(1, Uuid::nil())])), b""),
        message(&Ask::Survey(Query::Log(subject(), vec![("a".into(), 9)], Some(1))), b""),
        message(&Ok::<_, ()>(Step::Done { start: Start::Cold, failure, log_bytes: 3 }), b"log"),
    ]
}

/// The body of CreateFunction. What is accepted is read back from its record, or no server could start.
pub fn function_request(bytes: &[u8]) -> Option<()> {
    let family = create(bytes).ok()?;
    let read = Family::decode(&family.encode().unwrap(), "it").unwrap();
    assert_eq!((&read.latest, &read.tags), (&family.latest, &family.tags));
    let target = read.latest.target();
    assert_eq!(Target::parse(OPERATOR.0, &target.arn(), None).unwrap(), target);
    assert!(!target.name.contains(['/', '.']));
    read.latest.settings.noted.echo(target.name, &mut json!({}));
    Some(())
}

fn create(body: &[u8]) -> Result<Family, ApiError> {
    let mut request: Creation = request::parse(body)?;
    let (is_zip, tags) = (request.source()?.is_zip(), request.tags.unwrap_or_default());
    let name = request.function_name.unwrap_or_default();
    let target = Target::unqualified(OPERATOR.0, &name)?;
    let layer = |arn: &str| Ok(Layer { arn: arn.into(), blob: BLOB });
    let settings = request.changes.apply(Settings::default(), is_zip, layer)?;
    Traits::check(&tags)?;
    let package = Package { blob: BLOB, image: None };
    Ok(Family::new(Uuid::nil(), Function::new(&target, package, settings, Traits::of(&tags)), tags))
}

/// A zip with many settings, and a container.
pub fn function_request_samples() -> Vec<Vec<u8>> {
    let role = "arn:aws:iam::000000000000:role/any";
    let zip = json!({
        "FunctionName": "f", "Role": role, "Runtime": "python3.11", "Handler": "app.handler",
        "Code": {"ZipFile": "UEs="}, "Timeout": 9, "MemorySize": 128, "Layers": ["a:1", "b:1"],
        "Environment": {"Variables": {"AB": "c"}}, "Tags": {"quickmatch:service": "80"},
        "EphemeralStorage": {"Size": 600}, "TracingConfig": {"Mode": "Active"},
        "LoggingConfig": {"LogFormat": "JSON"}, "VpcConfig": {"SubnetIds": ["a"]},
    });
    let container = json!({
        "FunctionName": "arn:aws:lambda:us-east-1:000000000000:function:f", "Role": role,
        "PackageType": "Image", "Code": {"ImageUri": "upload:a"}, "ImageConfig": {"Command": ["a"]},
    });
    [zip, container].map(|it| it.to_string().into()).into()
}

fn sample_function() -> Function {
    let made = create(&function_request_samples()[0]).unwrap().latest;
    Function { revision_id: Uuid::nil(), last_modified: String::new(), ..made }
}

/// An exported state file. What is accepted would be exported as it came.
pub fn bundle(bytes: &[u8]) -> Option<()> {
    let rest = bytes.strip_prefix(MAGIC)?;
    let header = Header::read(&mut rest.take(rest.len() as u64)).ok()?;
    let parts = bytes.strip_prefix(&header.encode().unwrap()[..]).unwrap();
    assert_eq!(parts.len() as u64, header.parts.values().sum::<u64>());
    assert!(!header.parts.contains_key(&Part::Ram));
    Some(())
}

/// One for each kind of template.
pub fn bundle_samples() -> Vec<Vec<u8>> {
    let encode = |mut header: Header| {
        header.parts.remove(&Part::Ram);
        [header.encode().unwrap(), vec![1; header.parts.len()]].concat()
    };
    sample_templates().map(encode).into()
}

/// A template's description, with the length of each part. One that is accepted has its guest's RAM.
pub fn template_details(bytes: &[u8]) -> Option<()> {
    let Header { details, parts } = serde_json::from_slice(bytes).ok()?;
    let entry = |(&part, &bytes)| (part, snapshotd::Blob { bytes, root: ZERO }.into());
    let manifest = Manifest { details, parts: parts.iter().map(entry).collect() };
    let details = Details::of(&manifest).ok()?;
    let ram_mib = match &details.origin {
        Origin::Vm(vm) => Some(vm.shape.ram_mib()),
        Origin::Function(saved) => {
            let memory_mib = saved.function().unwrap().settings.memory_mib;
            Some(quickmatch_abi::ram_mib(memory_mib.min(1 << 20)))
        }
        Origin::Import => None,
    };
    assert!(ram_mib.is_none_or(|mib| parts[&Part::Ram] == u64::from(mib) << 20));
    assert!(parts.contains_key(&Part::State));
    Details::of(&Manifest { details: details.to_value().unwrap(), ..manifest }).unwrap();
    Some(())
}

/// One for each kind of template.
pub fn template_details_samples() -> Vec<Vec<u8>> {
    sample_templates().map(|it| serde_json::to_vec(&it).unwrap()).into()
}

/// Each part but the RAM is one byte long.
fn sample_templates() -> [Header; 3] {
    let header = |origin, ram_mib: u32, others: &[Part]| {
        let parts = others.iter().chain(&[Part::State]).map(|&part| (part, 1));
        let parts = parts.chain([(Part::Ram, u64::from(ram_mib) << 20)]).collect();
        Header { details: Details { created_at: String::new(), origin }.to_value().unwrap(), parts }
    };
    let vm = |kind, others: &[Part]| {
        let shape = Shape { kind, memory_mib: 128, vcpus: 1 };
        let saved = SavedVm { shape, frames: frame::VERSION, loose: Default::default() };
        header(Origin::Vm(saved), shape.ram_mib(), others)
    };
    let function = Origin::Function(SavedFunction {
        function: sample_function().to_value().unwrap(),
        build: "build".into(),
        runtime_image: None,
        held: Vec::new(),
        has_credentials: false,
    });
    [
        vm(Flavour::Linux, &[Part::Disk, Part::Layer]),
        vm(Flavour::Unikernel, &[Part::Runtime, Part::Code]),
        header(function, quickmatch_abi::ram_mib(128), &[Part::Runtime, Part::Code, Part::Zip]),
    ]
}
