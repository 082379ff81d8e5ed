//! The bodies of the requests that give a function code or settings.

use std::collections::BTreeMap;

use base64::prelude::*;
use quickmatch_image::Runtime;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::check::{no_longer, one_of, required, within};
use super::settings::{MAX_LAYERS, MEMORY_MIB, TIMEOUT_S, too_many_layers};
use super::{ImageConfig, Layer, Settings, Tags};
use crate::error::{ApiError, Kind, excerpt};

/// What a request may hold beside its zip. It bounds the memory that parsing takes.
const MAX_SETTINGS_BYTES: usize = 256 * 1024;

/// The body of CreateFunction. Of a request, no more is known than that it has the right shape.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Creation {
    pub function_name: Option<String>,
    pub code: Option<Code>,
    pub package_type: Option<String>,
    pub publish: Option<bool>,
    pub tags: Option<Tags>,
    #[serde(flatten)]
    pub changes: Changes,
}

/// The body of UpdateFunctionCode.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct CodeUpdate {
    pub publish: Option<bool>,
    pub dry_run: Option<bool>,
    pub revision_id: Option<String>,
    pub architectures: Option<Vec<String>>,
    #[serde(flatten)]
    pub code: Code,
}

/// The body of UpdateFunctionConfiguration. What is absent stays as it is.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Changes {
    /// The revision that the caller means to replace.
    pub revision_id: Option<String>,
    pub runtime: Option<String>,
    pub role: Option<String>,
    handler: Option<String>,
    description: Option<String>,
    timeout: Option<i64>,
    memory_size: Option<i64>,
    environment: Option<Environment>,
    layers: Option<Vec<String>>,
    image_config: Option<ImageConfig>,
    snap_start: Option<SnapStart>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Environment {
    variables: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SnapStart {
    apply_on: Option<String>,
}

/// Where code is to come from.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Code {
    zip_file: Option<String>,
    image_uri: Option<String>,
}

/// The same, checked.
pub enum Source {
    Zip(Vec<u8>),
    Image(String),
}

/// A first look at a request, which passes over everything but a zip.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Outline {
    zip_file: Option<String>,
    #[serde(alias = "Content")]
    code: Option<Code>,
}

/// Reads a request that may hold a zip, and ignores members that it does not know, as Lambda does.
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    let body = if body.is_empty() { b"{}" } else { body };
    let unreadable = |error: serde_json::Error| {
        let error = error.to_string();
        Kind::InvalidRequestContent
            .because(format!("Could not parse request body into json: {}", excerpt(&error)))
    };
    if body.len() > MAX_SETTINGS_BYTES {
        let Outline { zip_file, code } = serde_json::from_slice(body).map_err(unreadable)?;
        let encoded = zip_file.or(code.and_then(|code| code.zip_file)).unwrap_or_default();
        // Some encoders escape every slash.
        let slashes = encoded.bytes().filter(|&byte| byte == b'/').count();
        if body.len() > encoded.len() + slashes + MAX_SETTINGS_BYTES {
            return Err(Kind::RequestEntityTooLarge.because(format!(
                "Apart from its ZipFile, a request must be under {MAX_SETTINGS_BYTES} bytes"
            )));
        }
    }
    serde_json::from_slice(body).map_err(unreadable)
}

impl Creation {
    /// Takes its code, which must be of the type that it states.
    pub fn source(&mut self) -> Result<Source, ApiError> {
        let source = required(self.code.take(), "code")?.source()?;
        let stated = self.package_type.as_deref().unwrap_or("Zip");
        match (one_of(stated, "packageType", &["Zip", "Image"])?, &source) {
            ("Zip", Source::Zip(_)) | ("Image", Source::Image(_)) => Ok(source),
            _ => Err(ApiError::invalid("PackageType Zip takes a ZipFile, and Image an ImageUri")),
        }
    }
}

impl Code {
    pub fn source(self) -> Result<Source, ApiError> {
        match (self.zip_file, self.image_uri) {
            (Some(encoded), None) => BASE64_STANDARD
                .decode(encoded)
                .map(Source::Zip)
                .map_err(|error| ApiError::invalid(format!("ZipFile is not base64: {error}"))),
            (None, Some(uri)) => no_longer(&uri, "imageUri", 1024).map(|()| Source::Image(uri)),
            (Some(_), Some(_)) => Err(ApiError::invalid("Give a ZipFile or an ImageUri, not both")),
            (None, None) => {
                Err(ApiError::unsupported("Code from S3, or anywhere but ZipFile and ImageUri,"))
            }
        }
    }
}

impl Source {
    pub fn is_zip(&self) -> bool {
        matches!(self, Self::Zip(_))
    }
}

impl Changes {
    /// Lays them over `settings`, and checks the result. `find_layer` takes an ARN.
    pub fn apply(
        self,
        mut settings: Settings,
        is_zip: bool,
        find_layer: impl Fn(&str) -> Result<Layer, ApiError>,
    ) -> Result<Settings, ApiError> {
        for (name, value) in self.others {
            settings.noted.set(name, value)?;
        }
        if let Some(name) = self.runtime {
            settings.runtime = Some(excerpt(&name).parse::<Runtime>().map_err(ApiError::invalid)?);
        }
        if let Some(seconds) = self.timeout {
            settings.timeout_s = within(seconds, "timeout", TIMEOUT_S)?;
        }
        if let Some(mib) = self.memory_size {
            settings.memory_mib = within(mib, "memorySize", MEMORY_MIB)?;
        }
        if let Some(apply_on) = self.snap_start.and_then(|it| it.apply_on) {
            let choices = ["PublishedVersions", "None"];
            settings.snap_start = one_of(&apply_on, "snapStart.applyOn", &choices)? != "None";
        }
        if let Some(arns) = self.layers {
            settings.layers = layers(&arns, &settings.layers, find_layer)?;
        }
        if let Some(environment) = self.environment {
            settings.variables = environment.variables.unwrap_or_default();
        }
        let role = self.role.or(Some(settings.role).filter(|role| !role.is_empty()));
        let settings = Settings {
            role: required(role, "role")?,
            handler: self.handler.or(settings.handler),
            description: self.description.unwrap_or(settings.description),
            image_config: self.image_config.unwrap_or(settings.image_config),
            ..settings
        };
        settings.check(is_zip).and(Ok(settings))
    }
}

/// A function may keep a layer that it `has`, even if that has since been deleted.
fn layers(
    arns: &[String],
    has: &[Layer],
    find: impl Fn(&str) -> Result<Layer, ApiError>,
) -> Result<Vec<Layer>, ApiError> {
    if arns.len() > MAX_LAYERS {
        return Err(too_many_layers());
    }
    let kept = |arn: &str| has.iter().find(|layer| layer.arn == arn).cloned();
    let found = arns.iter().map(|arn| kept(arn).map_or_else(|| find(arn), Ok));
    let found = found.collect::<Result<Vec<_>, _>>()?;
    let mut names = Vec::from_iter(found.iter().filter_map(|it| Some(it.arn.rsplit_once(':')?.0)));
    names.sort_unstable();
    match names.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(ApiError::invalid(format!(
            "Two different versions of the same layer are not allowed to be referenced in the \
             same function: {}",
            pair[0]
        ))),
        None => Ok(found),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::super::Traits;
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
        let mut request: Creation = parse(body.to_string().as_bytes())?;
        let is_zip = request.source()?.is_zip();
        Traits::check(&request.tags.unwrap_or_default())?;
        request.changes.apply(Settings::default(), is_zip, |_| Err(ApiError::invalid("no layer")))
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
        let many: Map<_, _> = (0..=50).map(|n| (n.to_string(), json!(""))).collect();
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
            (json!({"Code": {"ImageUri": "a/b"}}), Invalid, "PackageType"),
            (json!({"Code": {"ImageUri": "a/b"}, "PackageType": "Image"}), Invalid, "Handler or"),
            (json!({"Architectures": ["arm64"]}), Invalid, "Architectures is not supported"),
            (
                json!({"CodeSigningConfigArn": "a"}),
                Invalid,
                "CodeSigningConfigArn is not supported",
            ),
            (json!({"EphemeralStorage": {"Size": 1}}), Validation, "greater than or equal to 512"),
            (json!({"EphemeralStorage": {"Size": 600, "a": [[]]}}), Validation, "the type"),
            (json!({"TracingConfig": {"Mode": "Active", "a": [[]]}}), Validation, "the type"),
            (json!({"VpcConfig": [1]}), Validation, "'VpcConfig'"),
            (json!({"LoggingConfig": "x"}), Validation, "'LoggingConfig'"),
            (json!({"Tags": many}), Invalid, "tag limit"),
            (json!({"Tags": {"quickmatch:isolation": "Fresh"}}), Invalid, "means nothing"),
            (json!({"Tags": {"quickmatch:snapshot": "fresh"}}), Invalid, "means nothing"),
            (json!({"Layers": vec!["a"; 6]}), Invalid, "more than 5 layers"),
            (json!({"Layers": vec![0; MAX_SETTINGS_BYTES]}), Kind::RequestEntityTooLarge, "Apart"),
            (variables(json!({"AWS_REGION": "x"})), Invalid, "request: AWS_REGION"),
            (variables(json!({"A=B": "x"})), Validation, "'A=B'"),
            (variables(json!({"AB": "\0"})), Invalid, "NUL"),
        ] {
            let error = settings(changes).unwrap_err();
            assert!(error.kind == kind && error.message.contains(cause), "{cause}: {error:?}");
        }
    }

    fn any_json() -> impl Strategy<Value = Value> {
        let text = "JSON|Active|a";
        let leaf = prop_oneof![
            any::<bool>().prop_map(Value::from),
            text.prop_map(Value::from),
            Just(json!(600))
        ];
        leaf.prop_recursive(2, 6, 2, |inner| {
            let members = prop::collection::btree_map("Size|Mode|LogFormat|a", inner.clone(), 0..3);
            let items = prop::collection::vec(inner, 0..3);
            prop_oneof![members.prop_map(Value::from_iter), items.prop_map(Value::from)]
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whatever_is_noted_is_echoed_with_one_warning(
            name in "DeadLetterConfig|EphemeralStorage|KMSKeyArn|LoggingConfig|TracingConfig|VpcConfig",
            value in any_json(),
        ) {
            let noted = settings(json!({&name: value})).map(|it| it.noted);
            if let Some(noted) = noted.ok().filter(|it| *it != Default::default()) {
                let mut reply = json!({});
                noted.echo("f", &mut reply);
                let members = value.as_object().into_iter().flatten();
                prop_assert!(reply[&name] == value || members.clone().all(|(key, it)| reply[&name][key] == *it));
                prop_assert_eq!(noted.warnings().filter(|it| it.starts_with(&name)).count(), 1);
            }
        }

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
