//! Telling a destination how an event has ended.

use bytes::Bytes;
use jiff::Timestamp;
use quickmatch_abi::frame::MAX_PAYLOAD;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use uuid::Uuid;

use super::Event;
use crate::catalog::{Catalog, Entry};
use crate::function::{EventRules, Target, Version};

/// A longer chain of destinations is taken for a loop. It is where Lambda stops one too.
const MAX_HOPS: u32 = 16;

/// Why an event is over, in Lambda's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Condition {
    Success,
    RetriesExhausted,
    EventAgeExceeded,
    ZeroReservedConcurrency,
}

pub struct Outcome {
    pub condition: Condition,
    /// The version that ran it last, and what that gave.
    pub response: Option<(Version, Bytes)>,
}

/// Lambda's invocation record.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    version: &'static str,
    timestamp: String,
    request_context: Value,
    request_payload: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    response_context: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    response_payload: Option<Box<RawValue>>,
}

impl Outcome {
    /// Counts and logs a failure, and makes the event for the destination if there is one.
    pub fn report(
        &self,
        catalog: &Catalog,
        entry: &Entry,
        rules: &EventRules,
        event: &Event,
        payload: &[u8],
    ) -> Option<(Event, Bytes)> {
        let note =
            |line: &str| entry.activity.journal.note(Some(&event.request_id.to_string()), line);
        let mut arn = &rules.on_success;
        if self.condition != Condition::Success {
            entry.activity.failed_events.add(1);
            note(&format!("the event is given up: {:?}", self.condition));
            arn = &rules.on_failure;
        }
        let arn = arn.as_ref()?;
        let pass_on = || {
            let target = Target::parse(&event.domain, arn, None).map_err(|error| error.message)?;
            let to = catalog.get(&target).map_err(|error| error.message)?;
            to.version(&target).map_err(|error| error.message)?;
            if event.hops >= MAX_HOPS {
                return Err(format!("it has been through {MAX_HOPS} destinations already"));
            }
            let record = self.record(event, payload).ok_or("its record is over 6 MiB")?;
            let next = Event::new(Uuid::new_v4(), &to, &target, event.trace_id.as_deref(), &record);
            Ok((Event { hops: event.hops + 1, ..next }, record.into()))
        };
        pass_on().inspect_err(|why| note(&format!("the event cannot go to {arn}: {why}"))).ok()
    }

    /// It leaves out a response for which there is no room.
    fn record(&self, event: &Event, payload: &[u8]) -> Option<Vec<u8>> {
        let (target, response) = (event.target(), self.response.as_ref());
        let mut record = Record {
            version: "1.0",
            timestamp: format!("{:.3}", Timestamp::now()),
            request_context: json!({
                "requestId": event.request_id,
                "functionArn": target.at(target.qualifier()).arn(),
                "condition": self.condition,
                "approximateInvokeCount": event.attempts,
            }),
            request_payload: embed(payload),
            response_context: response.map(|(version, _)| {
                let mut context = json!({"statusCode": 200, "executedVersion": version});
                if self.condition != Condition::Success {
                    context["functionError"] = "Unhandled".into();
                }
                context
            }),
            response_payload: response.and_then(|(_, body)| embed(body)),
        };
        let encode = |it: &Record| serde_json::to_vec(it).ok().filter(|it| it.len() <= MAX_PAYLOAD);
        encode(&record).or_else(|| {
            record.response_payload = None;
            encode(&record)
        })
    }
}

/// JSON as it is, whatever its depth, and anything else as a string.
fn embed(bytes: &[u8]) -> Option<Box<RawValue>> {
    serde_json::from_slice(bytes).or_else(|_| to_raw_value(&String::from_utf8_lossy(bytes))).ok()
}
