//! The body of CreateFunction, and Lambda's checks on it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::LazyLock;

use base64::prelude::*;
use quickmatch_image::{Runtime, is_reserved_variable};
use regex_lite::Regex;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{ISOLATION_TAG, SNAPSHOT_TAG, Settings};
use crate::error::{ApiError, Kind, excerpt};

const TIMEOUT_S: RangeInclusive<u32> = 1..=900;
const MEMORY_MIB: RangeInclusive<u32> = 128..=10_240;
const MAX_VARIABLES_BYTES: usize = 4096;
const MAX_TAGS: usize = 50;

/// What a request may hold beside its zip. It bounds the memory that parsing takes.
const MAX_SETTINGS_BYTES: usize = 256 * 1024;

static ROLE: Pattern =
    Pattern::new(|| whole(r"arn:(aws[a-zA-Z-]*)?:iam::\d{12}:role/?[a-zA-Z_0-9+=,.@\-_/]+"));
static HANDLER: Pattern = Pattern::new(|| whole(r"[^\s\x00]+"));
static VARIABLE: Pattern = Pattern::new(|| whole("[a-zA-Z]([a-zA-Z0-9_])+"));

type Pattern = LazyLock<(&'static str, Regex)>;

/// A request that is JSON of the right shape, and no more is known of it.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct CreateRequest {
    pub function_name: Option<String>,
    pub runtime: Option<String>,
    pub role: Option<String>,
    /// The revision that the caller means to replace.
    pub revision_id: Option<String>,
    handler: Option<String>,
    description: Option<String>,
    timeout: Option<i64>,
    memory_size: Option<i64>,
    environment: Option<Environment>,
    tags: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Environment {
    variables: Option<BTreeMap<String, String>>,
}

/// A first look at a request, which passes over everything but the zip.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Outline {
    code: Option<Code>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Code {
    zip_file: Option<String>,
}

impl CreateRequest {
    /// Reads a request, and the zip in it.
    pub fn parse(body: &[u8]) -> Result<(Self, Vec<u8>), ApiError> {
        let unreadable = |error: serde_json::Error| {
            let error = error.to_string();
            Kind::InvalidRequestContent
                .because(format!("Could not parse request body into json: {}", excerpt(&error)))
        };
        let outline: Outline = serde_json::from_slice(body).map_err(unreadable)?;
        let encoded = required(outline.code, "code")?
            .zip_file
            .ok_or_else(|| ApiError::unsupported("Code from anywhere but ZipFile"))?;
        // Some encoders escape every slash.
        let slashes = encoded.bytes().filter(|&byte| byte == b'/').count();
        if body.len() > encoded.len() + slashes + MAX_SETTINGS_BYTES {
            return Err(Kind::RequestEntityTooLarge.because(format!(
                "Apart from its ZipFile, a request must be under {MAX_SETTINGS_BYTES} bytes"
            )));
        }
        let zip = BASE64_STANDARD.decode(encoded).map_err(|error| {
            Kind::InvalidParameterValue.because(format!("ZipFile is not base64: {error}"))
        })?;
        let mut request: Self = serde_json::from_slice(body).map_err(unreadable)?;
        request.others.remove("Code");
        Ok((request, zip))
    }

    /// The name, which CreateFunction must give.
    pub fn take_name(&mut self) -> Result<String, ApiError> {
        required(self.function_name.take(), "functionName")
    }

    /// Checks everything but the name and the code.
    pub fn into_settings(self) -> Result<Settings, ApiError> {
        if let Some((name, _)) = self.others.iter().find(|(name, value)| !is_met(name, value)) {
            return Err(ApiError::unsupported(format!("The given {}", excerpt(name))));
        }
        let (Some(runtime), Some(handler)) = (self.runtime, self.handler) else {
            return Err(Kind::InvalidParameterValue.because(
                "Runtime and Handler are mandatory parameters for functions created with \
                 deployment packages.",
            ));
        };
        let runtime: Runtime = excerpt(&runtime)
            .parse()
            .map_err(|error| Kind::InvalidParameterValue.because(error))?;
        let settings = Settings {
            runtime,
            handler,
            role: required(self.role, "role")?,
            description: self.description.unwrap_or_default(),
            timeout_s: within(self.timeout.unwrap_or(3), "timeout", TIMEOUT_S)?,
            memory_mib: within(self.memory_size.unwrap_or(128), "memorySize", MEMORY_MIB)?,
            variables: self.environment.and_then(|it| it.variables).unwrap_or_default(),
            tags: self.tags.unwrap_or_default(),
            snap_start: self
                .others
                .get("SnapStart")
                .is_some_and(|it| it["ApplyOn"] == "PublishedVersions"),
        };
        settings.checked()
    }
}

impl Settings {
    /// Refuses any that Lambda would.
    pub fn checked(self) -> Result<Self, ApiError> {
        within(self.timeout_s.into(), "timeout", TIMEOUT_S)?;
        within(self.memory_mib.into(), "memorySize", MEMORY_MIB)?;
        no_longer(&self.handler, "handler", 128)?;
        matching(&self.handler, "handler", &HANDLER)?;
        no_longer(&self.role, "role", 2048)?;
        matching(&self.role, "role", &ROLE)?;
        no_longer(&self.description, "description", 256)?;
        check_variables(&self.variables)?;
        check_tags(&self.tags).and(Ok(self))
    }
}

/// Whether a setting that cannot be chosen here asks only for what every function gets.
fn is_met(name: &str, value: &Value) -> bool {
    match name {
        _ if is_blank(value) => true,
        "Architectures" => *value == json!(["x86_64"]),
        "EphemeralStorage" => *value == json!({"Size": 512}),
        "LoggingConfig" => *value == json!({"LogFormat": "Text"}),
        "PackageType" => value == "Zip",
        "SnapStart" => matches!(value["ApplyOn"].as_str(), Some("None" | "PublishedVersions")),
        "TracingConfig" => *value == json!({"Mode": "PassThrough"}),
        _ => false,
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

fn check_variables(variables: &BTreeMap<String, String>) -> Result<(), ApiError> {
    let refuse = |why: String| {
        Err(Kind::InvalidParameterValue.because(format!(
            "Lambda was unable to configure your environment variables because the environment \
             variables you have provided {why}"
        )))
    };
    let size = json!(variables).to_string().len();
    if size > MAX_VARIABLES_BYTES {
        return refuse(format!("exceeded the 4KB limit. Measured size: {size} bytes"));
    }
    let names = || variables.keys().map(String::as_str);
    let reserved: Vec<&str> = names().filter(|name| is_reserved_variable(name)).collect();
    if !reserved.is_empty() {
        return refuse(format!(
            "contains reserved keys that are currently not supported for modification. \
             Reserved keys used in this request: {}",
            reserved.join(", ")
        ));
    }
    names().try_for_each(|name| matching(name, "environment.variables", &VARIABLE))?;
    match variables.iter().find(|(_, value)| value.contains('\0')) {
        Some((name, _)) => refuse(format!("have a NUL character in the value of {name}")),
        None => Ok(()),
    }
}

fn check_tags(tags: &BTreeMap<String, String>) -> Result<(), ApiError> {
    let refuse = |why: String| Err(Kind::InvalidParameterValue.because(why));
    if tags.len() > MAX_TAGS {
        return refuse(format!("Number of tags exceeds resource tag limit of {MAX_TAGS}."));
    }
    for (key, value) in tags {
        no_longer(key, "tags", 128)?;
        no_longer(value, "tags", 256)?;
        if key.is_empty() {
            return refuse("A tag's key cannot be empty".into());
        }
        // A slip of the keyboard must not quietly cost a function its isolation.
        let ours = key.to_ascii_lowercase().starts_with("quickmatch:");
        if ours && !matches!((&**key, &**value), (ISOLATION_TAG, "fresh") | (SNAPSHOT_TAG, "off")) {
            return refuse(format!(
                "The tag {key}={value} means nothing. Did you mean {ISOLATION_TAG}=fresh, or \
                 {SNAPSHOT_TAG}=off?"
            ));
        }
    }
    Ok(())
}

fn required<T>(value: Option<T>, field: &str) -> Result<T, ApiError> {
    value.ok_or_else(|| ApiError::constraint("null", field, "not be null"))
}

fn within(value: i64, field: &str, range: RangeInclusive<u32>) -> Result<u32, ApiError> {
    u32::try_from(value).ok().filter(|value| range.contains(value)).ok_or_else(|| {
        let (side, bound) = match value < i64::from(*range.start()) {
            true => ("greater", range.start()),
            false => ("less", range.end()),
        };
        ApiError::constraint(value, field, format!("have value {side} than or equal to {bound}"))
    })
}

fn no_longer(text: &str, field: &str, max: usize) -> Result<(), ApiError> {
    if text.chars().count() <= max {
        return Ok(());
    }
    Err(ApiError::constraint(text, field, format!("have length less than or equal to {max}")))
}

fn matching(text: &str, field: &str, pattern: &Pattern) -> Result<(), ApiError> {
    let (source, regex) = &**pattern;
    if regex.is_match(text) {
        return Ok(());
    }
    Err(ApiError::constraint(text, field, format!("satisfy regular expression pattern: {source}")))
}

fn whole(source: &'static str) -> (&'static str, Regex) {
    (source, Regex::new(&format!("^(?:{source})$")).expect("the patterns above are valid"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The settings of a good request with `changes` made to it.
    fn settings(changes: Value) -> Result<Settings, ApiError> {
        let mut body = json!({
            "Runtime": "python3.11",
            "Handler": "app.handler",
            "Role": "arn:aws:iam::000000000000:role/any",
            "Code": {"ZipFile": "UEs="},
        });
        body.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        CreateRequest::parse(body.to_string().as_bytes())?.0.into_settings()
    }

    fn variables(variables: Value) -> Value {
        json!({"Environment": {"Variables": variables}})
    }

    #[test]
    fn omitted_settings_take_lambdas_defaults() {
        let settings = settings(json!({})).unwrap();
        assert_eq!((settings.timeout_s, settings.memory_mib), (3, 128));
    }

    #[test]
    fn settings_that_ask_for_nothing_new_are_accepted() {
        let spelt_out = json!({
            "Publish": false, "Layers": [], "VpcConfig": {"SubnetIds": []}, "PackageType": "Zip",
            "Architectures": ["x86_64"], "TracingConfig": {"Mode": "PassThrough"},
        });
        assert_eq!(settings(spelt_out).unwrap(), settings(json!({})).unwrap());
    }

    #[test]
    fn each_bad_setting_is_refused_by_name() {
        use Kind::{InvalidParameterValue as Invalid, Validation};
        let many: Map<_, _> = (0..=MAX_TAGS).map(|n| (n.to_string(), json!(""))).collect();
        for (changes, kind, cause) in [
            (json!({"Timeout": 0}), Validation, "greater than or equal to 1"),
            (json!({"Timeout": "3"}), Kind::InvalidRequestContent, "expected i64"),
            (json!({"MemorySize": 10_241}), Validation, "less than or equal to 10240"),
            (json!({"Role": "admin"}), Validation, "'role'"),
            (json!({"Role": null}), Validation, "not be null"),
            (json!({"Handler": "a b"}), Validation, "'handler'"),
            (json!({"Handler": null}), Invalid, "mandatory"),
            (json!({"Runtime": "cobol"}), Invalid, "cobol"),
            (json!({"Code": {"S3Bucket": "b"}}), Invalid, "not supported"),
            (json!({"Code": {"ZipFile": "!"}}), Invalid, "base64"),
            (json!({"Publish": true}), Invalid, "Publish is not supported"),
            (json!({"Architectures": ["arm64"]}), Invalid, "Architectures is not supported"),
            (json!({"Tags": many}), Invalid, "tag limit"),
            (json!({"Tags": {"quickmatch:isolation": "Fresh"}}), Invalid, "means nothing"),
            (json!({"Tags": {"quickmatch:snapshot": "fresh"}}), Invalid, "means nothing"),
            (json!({"Layers": vec![0; MAX_SETTINGS_BYTES]}), Kind::RequestEntityTooLarge, "Apart"),
            (variables(json!({"AWS_REGION": "x"})), Invalid, "request: AWS_REGION"),
            (variables(json!({"A=B": "x"})), Validation, "'A=B'"),
            (variables(json!({"AB": "\0"})), Invalid, "NUL"),
        ] {
            let error = settings(changes).unwrap_err();
            assert!(error.kind == kind && error.message.contains(cause), "{cause}: {error:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn variables_are_measured_as_compact_json(len in 4080..4095usize) {
            let accepted = settings(variables(json!({"AB": "x".repeat(len)}))).is_ok();
            prop_assert_eq!(accepted, len + r#"{"AB":""}"#.len() <= 4096);
        }

        #[test]
        fn a_memory_size_is_kept_exactly_or_refused(
            size in prop_oneof![any::<i64>(), 0..20_000i64, (1i64 << 32)..(1 << 32) + 20_000],
        ) {
            let kept = settings(json!({"MemorySize": size})).ok().map(|it| it.memory_mib.into());
            prop_assert_eq!(kept, (128..=10_240).contains(&size).then_some(size));
        }
    }
}
