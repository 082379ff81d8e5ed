//! Every route of the API.

use std::time::Instant;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::monitor::{Monitor, NO_HOTPLUG, NO_TEMPLATES, check_id};
use super::{Refusal, Result, VERSION, logger, require};
use crate::devices::virtio::Balloon;
use crate::http::{Request, Response};
use crate::mmds;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Action {
    action_type: ActionType,
}

#[derive(Deserialize)]
enum ActionType {
    InstanceStart,
    SendCtrlAltDel,
    FlushMetrics,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Wish {
    state: State,
}

#[derive(Deserialize)]
enum State {
    Paused,
    Resumed,
}

pub fn answer(monitor: &mut Monitor, request: &Request) -> Response {
    let Request { method, path, body, .. } = request;
    log::info!("The API server received a {method} request on {path:?}.");
    let names = Vec::from_iter(path.split('/').filter(|name| !name.is_empty()));
    let outcome = match (&**method, &names[..]) {
        (_, ["cpu-config"]) => Err(NO_TEMPLATES.into()),
        (_, ["hotplug", "memory"]) => Err(NO_HOTPLUG.into()),
        ("DELETE", ["drives" | "pmem" | "network-interfaces", _]) => {
            Err("Removing a device needs PCI, which is not supported.".into())
        }
        ("GET", _) if !body.is_empty() => Err("GET request cannot have a body.".into()),
        ("GET", names) => get(monitor, names).map(|it| it.map(|value| Response::json(200, &value))),
        ("PUT", _) if body.is_empty() => Err("Empty PUT request.".into()),
        ("PUT", names) => put(monitor, names, body).map(|it| it.and(Some(Response::NO_CONTENT))),
        ("PATCH", names) => {
            patch(monitor, names, body).map(|it| it.and(Some(Response::NO_CONTENT)))
        }
        _ => Ok(None),
    };
    if let Some(outcome) = outcome.as_ref().map(Option::as_ref).transpose() {
        monitor.metrics.count_request(method, names.first().unwrap_or(&""), outcome.is_ok());
    }
    let unknown = || format_args!("Invalid request method and/or path: {method} {path}.").into();
    outcome.and_then(|response| response.ok_or_else(unknown)).unwrap_or_else(|why| refuse(&why))
}

pub fn refuse(Refusal { status, message }: &Refusal) -> Response {
    log::error!("Received Error. Status code: {status}. Message: {}", message.escape_debug());
    Response::json(*status, &json!({ "fault_message": message }))
}

/// Like `put` and `patch`, it gives `None` where there is no such route.
fn get(monitor: &mut Monitor, names: &[&str]) -> Result<Option<Value>> {
    Ok(Some(match names {
        [] => monitor.describe(),
        ["version"] => json!({ "firecracker_version": VERSION }),
        ["vm", "config"] => serde_json::to_value(&monitor.config)?,
        ["machine-config"] => json!(monitor.machine()),
        ["mmds"] => monitor.mmds.lock().get(),
        ["balloon"] => json!(monitor.balloon()?),
        ["balloon", "statistics"] => after(monitor)?.balloon_statistics()?,
        ["balloon", "hinting", "status"] => after(monitor)?.hinting(|balloon| balloon.hinting())?,
        _ => return Ok(None),
    }))
}

fn put(monitor: &mut Monitor, names: &[&str], body: &[u8]) -> Result<Option<()>> {
    match names {
        ["actions"] => act(monitor, parse(body)?),
        ["boot-source"] => configure(monitor, parse(body)?, Monitor::put_boot_source),
        ["machine-config"] => configure(monitor, parse(body)?, Monitor::put_machine),
        ["drives", id @ ..] => configure(monitor, named(id, "drive_id", body)?, Monitor::put_drive),
        ["pmem", id @ ..] => configure(monitor, named(id, "id", body)?, Monitor::put_pmem),
        ["network-interfaces", id @ ..] => {
            configure(monitor, named(id, "iface_id", body)?, Monitor::put_interface)
        }
        ["vsock"] => configure(monitor, parse(body)?, Monitor::put_vsock),
        ["balloon"] => configure(monitor, parse(body)?, Monitor::put_balloon),
        ["entropy"] => configure(monitor, parse(body)?, |monitor, entropy| {
            monitor.config.entropy = Some(entropy);
            Ok(())
        }),
        ["ivshmem"] => configure(monitor, parse(body)?, |monitor, ivshmem| {
            monitor.config.ivshmem = Some(ivshmem);
            Ok(())
        }),
        ["mmds", "config"] => configure(monitor, parse(body)?, Monitor::put_mmds),
        ["mmds"] => monitor.mmds.lock().put(parse(body)?).map_err(overfull),
        ["serial"] => before(monitor)?.put_serial(parse(body)?),
        ["logger"] => before(monitor).and_then(|_| logger::change(&parse(body)?)),
        ["metrics"] => before(monitor)?.metrics.start(parse(body)?),
        ["snapshot", "create"] => monitor.create_snapshot(parse(body)?),
        ["snapshot", "load"] => before(monitor)?.load_snapshot(parse(body)?),
        _ => return Ok(None),
    }
    .map(Some)
}

fn patch(monitor: &mut Monitor, names: &[&str], body: &[u8]) -> Result<Option<()>> {
    match names {
        ["balloon", "hinting", "start"] if body.is_empty() => {
            after(monitor)?.start_hinting(Default::default())
        }
        ["balloon", "hinting", "start"] => after(monitor)?.start_hinting(parse(body)?),
        ["balloon", "hinting", "stop"] => after(monitor)?.hinting(Balloon::stop_hinting),
        _ if body.is_empty() => Err("Empty PATCH request.".into()),
        ["vm"] => set_state(monitor, parse(body)?),
        ["machine-config"] => configure(monitor, parse(body)?, Monitor::patch_machine),
        ["mmds"] => monitor.mmds.lock().patch(parse(body)?).map_err(overfull),
        ["drives", id @ ..] => after(monitor)?.patch_drive(named(id, "drive_id", body)?),
        ["pmem", id @ ..] => after(monitor)?.patch_pmem(named(id, "id", body)?),
        ["network-interfaces", id @ ..] => {
            after(monitor)?.patch_interface(named(id, "iface_id", body)?)
        }
        ["balloon"] => after(monitor)?.resize_balloon(parse(body)?),
        ["balloon", "statistics"] => after(monitor)?.pace_balloon(parse(body)?),
        _ => return Ok(None),
    }
    .map(Some)
}

fn act(monitor: &mut Monitor, action: Action) -> Result {
    match action.action_type {
        ActionType::InstanceStart => before(monitor)?.boot(),
        ActionType::FlushMetrics => after(monitor)?.flush_metrics(),
        ActionType::SendCtrlAltDel => require(
            monitor.started()?.press_ctrl_alt_del()?,
            "The guest is not reading its keyboard.",
        ),
    }
}

fn set_state(monitor: &mut Monitor, wish: Wish) -> Result {
    let (began, vm) = (Instant::now(), monitor.started()?);
    let name = match wish.state {
        State::Paused => {
            vm.pause();
            "pause_vm"
        }
        State::Resumed => {
            vm.resume();
            "resume_vm"
        }
    };
    monitor.metrics.time(name, began);
    Ok(())
}

fn before(monitor: &mut Monitor) -> Result<&mut Monitor> {
    let why = "The requested operation is not supported after starting the microVM.";
    require(monitor.vm.is_none(), why).and(Ok(monitor))
}

fn after(monitor: &mut Monitor) -> Result<&mut Monitor> {
    monitor.started()?;
    Ok(monitor)
}

/// Sets a part of the VM that is to be booted.
fn configure<T>(monitor: &mut Monitor, part: T, put: fn(&mut Monitor, T) -> Result) -> Result {
    put(before(monitor)?, part)?;
    monitor.is_for_booting = true;
    Ok(())
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).map_err(|why| {
        format_args!("An error occurred when deserializing the json body of a request: {why}.")
            .into()
    })
}

/// A body whose `field` repeats the id in the path.
fn named<T: DeserializeOwned>(path: &[&str], field: &str, body: &[u8]) -> Result<T> {
    let id = path.join("/");
    check_id(&id)?;
    let parsed = parse(body)?;
    let is_same = parse::<Value>(body)?[field] == id;
    require(is_same, "The id from the path does not match the id from the body!").and(Ok(parsed))
}

fn overfull(why: mmds::Refused) -> Refusal {
    Refusal { status: if let mmds::Refused::TooLarge(_) = why { 413 } else { 400 }, ..why.into() }
}
