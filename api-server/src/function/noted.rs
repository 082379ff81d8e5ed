//! Settings that are kept and echoed as they were given, since tools expect them back.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::check::{no_longer, one_of, within};
use crate::error::{ApiError, excerpt};

const MAX_BYTES: usize = 4096;

/// Each one's name, with what happens in its place.
const KNOWN: [(&str, &str); 6] = [
    ("DeadLetterConfig", "failed events go only to an OnFailure destination"),
    ("EphemeralStorage", "/tmp counts against MemorySize"),
    ("KMSKeyArn", "variables are stored unencrypted"),
    (
        "LoggingConfig",
        "`quickmatch logs` shows the function's log, with all of the platform's lines",
    ),
    ("TracingConfig", "no trace is recorded"),
    ("VpcConfig", "the account's egress rules say where the function can connect"),
];

/// By their names in Lambda's API. Those at their defaults are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Noted(BTreeMap<String, Value>);

impl Noted {
    /// Takes a member of a request that has no other use. One that asks for something that cannot
    /// be done without is refused.
    pub fn set(&mut self, name: String, value: Value) -> Result<(), ApiError> {
        let is_default = is_blank(&value) || Some(&value) == default(&name).as_ref();
        match (KNOWN.iter().any(|known| known.0 == name), is_default) {
            _ if value.is_null() => {}
            (_, true) => _ = self.0.remove(&name),
            (true, false) => _ = self.0.insert(name, value),
            (false, false) => {
                return Err(ApiError::unsupported(format!("The given {}", excerpt(&name))));
            }
        }
        Ok(())
    }

    /// Refuses what a client could not read back. Nothing may be nested, either: a value lies deeper
    /// in its record than it did in its request, and JSON's parser has a limit on depth.
    pub fn check(&self) -> Result<(), ApiError> {
        for (name, value) in &self.0 {
            no_longer(&value.to_string(), name, MAX_BYTES)?;
            let text = |member: &str| value[member].as_str().unwrap_or_default();
            let is_texts =
                |it: &Value| it.as_array().is_some_and(|all| all.iter().all(Value::is_string));
            let has_only = |is_sound: &dyn Fn(&Value) -> bool| {
                value.as_object().is_some_and(|members| members.values().all(is_sound))
            };
            let is_sound = match name.as_str() {
                "DeadLetterConfig" => has_only(&Value::is_string),
                "EphemeralStorage" => {
                    let size = value["Size"].as_i64().unwrap_or_default();
                    within(size, "ephemeralStorage.size", 512..=10_240)?;
                    has_only(&Value::is_u64)
                }
                "KMSKeyArn" => value.is_string(),
                "LoggingConfig" => {
                    let format = value["LogFormat"].as_str().unwrap_or("Text");
                    one_of(format, "loggingConfig.logFormat", &["JSON", "Text"])?;
                    has_only(&|it| it.as_str().is_some_and(|text| !text.contains('\0')))
                }
                "TracingConfig" => {
                    one_of(text("Mode"), "tracingConfig.mode", &["Active", "PassThrough"])?;
                    has_only(&Value::is_string)
                }
                "VpcConfig" => has_only(&|it| it.is_boolean() || is_texts(it)),
                _ => false,
            };
            if !is_sound {
                return Err(ApiError::constraint(
                    value,
                    excerpt(name),
                    "have the type in Lambda's model",
                ));
            }
        }
        Ok(())
    }

    /// Adds them, and the defaults, to the `FunctionConfiguration` of `function`.
    pub fn echo(&self, function: &str, reply: &mut Value) {
        for (name, _) in KNOWN {
            if let Some(value) = self.0.get(name).cloned().or_else(|| default(name)) {
                reply[name] = value;
            }
        }
        if let Some(logging) = reply["LoggingConfig"].as_object_mut() {
            let group = format!("/aws/lambda/{function}");
            let mut defaults = vec![("LogFormat", "Text"), ("LogGroup", &group)];
            if self.log_level().is_some() {
                defaults.extend([("ApplicationLogLevel", "INFO"), ("SystemLogLevel", "INFO")]);
            }
            defaults
                .into_iter()
                .for_each(|(key, value)| _ = logging.entry(key).or_insert(value.into()));
        }
        if let Some(vpc) = reply.get_mut("VpcConfig") {
            // Terraform takes a VpcConfig without one for none at all.
            vpc["VpcId"] = "vpc-00000000".into();
        }
    }

    /// The level at which the runtime is to log, if it is to log in JSON.
    pub fn log_level(&self) -> Option<&str> {
        let logging = self.0.get("LoggingConfig").filter(|it| it["LogFormat"] == "JSON")?;
        Some(logging["ApplicationLogLevel"].as_str().unwrap_or("INFO"))
    }

    /// A sentence for each.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let given = KNOWN.into_iter().filter(|(name, _)| self.0.contains_key(*name));
        given.map(|(name, instead)| format!("{name} is stored but not enforced: {instead}."))
    }
}

fn default(name: &str) -> Option<Value> {
    match name {
        "Architectures" => Some(json!(["x86_64"])),
        "EphemeralStorage" => Some(json!({"Size": 512})),
        "LoggingConfig" => Some(json!({"LogFormat": "Text"})),
        "TracingConfig" => Some(json!({"Mode": "PassThrough"})),
        _ => None,
    }
}

/// The JSON parser has bounded the depth.
fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.values().all(is_blank),
        Value::Bool(true) | Value::Number(_) => false,
    }
}
