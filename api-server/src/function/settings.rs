//! What a function's owner chooses, and Lambda's checks on it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use quickmatch_image::{Runtime, is_reserved_variable};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Package;
use super::check::{Pattern, matching, no_longer, short_list, whole, within};
use super::noted::Noted;
use crate::code::Blob;
use crate::error::ApiError;

pub const TIMEOUT_S: RangeInclusive<u32> = 1..=900;
pub const MEMORY_MIB: RangeInclusive<u32> = 128..=10_240;
pub const MAX_LAYERS: usize = 5;
const MAX_VARIABLES_BYTES: usize = 4096;

static ROLE: Pattern =
    Pattern::new(|| whole(r"arn:(aws[a-zA-Z-]*)?:iam::\d{12}:role/?[a-zA-Z_0-9+=,.@\-_/]+"));
static HANDLER: Pattern = Pattern::new(|| whole(r"[^\s\x00]+"));
static VARIABLE: Pattern = Pattern::new(|| whole("[a-zA-Z]([a-zA-Z0-9_])+"));

/// The settings of one version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// A zip has both of these, and a container neither.
    pub runtime: Option<Runtime>,
    pub handler: Option<String>,
    pub image_config: ImageConfig,
    pub role: String,
    pub description: String,
    pub timeout_s: u32,
    pub memory_mib: u32,
    pub variables: BTreeMap<String, String>,
    pub layers: Vec<Layer>,
    /// Whether the owner has said that the function copes with being cloned.
    pub snap_start: bool,
    pub noted: Noted,
}

/// A version of a layer, as a function keeps it even once the layer is deleted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    pub arn: String,
    pub blob: Blob,
}

/// Lambda's `ImageConfig`: what is to replace a container's own choices.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct ImageConfig {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub entry_point: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub working_directory: String,
}

impl Default for Settings {
    fn default() -> Self {
        let (image_config, role, description, variables, layers, noted) = Default::default();
        Self {
            runtime: None,
            handler: None,
            image_config,
            role,
            description,
            timeout_s: 3,
            memory_mib: 128,
            variables,
            layers,
            snap_start: false,
            noted,
        }
    }
}

impl Settings {
    /// Refuses any that Lambda would, for a zip or else for a container.
    pub fn check(&self, is_zip: bool) -> Result<(), ApiError> {
        within(self.timeout_s.into(), "timeout", TIMEOUT_S)?;
        within(self.memory_mib.into(), "memorySize", MEMORY_MIB)?;
        no_longer(&self.role, "role", 2048)?;
        matching(&self.role, "role", &ROLE)?;
        no_longer(&self.description, "description", 256)?;
        check_variables(&self.variables)?;
        self.noted.check()?;
        if self.layers.len() > MAX_LAYERS {
            return Err(too_many_layers());
        }
        match (is_zip, self.runtime, &self.handler) {
            (true, ..) if self.image_config != ImageConfig::default() => {
                Err(ApiError::invalid("Please don't provide ImageConfig when PackageType is Zip."))
            }
            (true, Some(_), Some(handler)) => {
                no_longer(handler, "handler", 128).and(matching(handler, "handler", &HANDLER))
            }
            (true, ..) => Err(ApiError::invalid(
                "Runtime and Handler are mandatory parameters for functions created with \
                 deployment packages.",
            )),
            (false, None, None) if self.layers.is_empty() => self.image_config.check(),
            (false, ..) => Err(ApiError::invalid(
                "Please don't provide Handler or Runtime or Layer when the intended function \
                 PackageType is Image.",
            )),
        }
    }
}

impl Package {
    pub fn is_zip(&self) -> bool {
        self.image.is_none()
    }
}

pub fn too_many_layers() -> ApiError {
    ApiError::invalid(format!("Cannot reference more than {MAX_LAYERS} layers."))
}

impl ImageConfig {
    fn check(&self) -> Result<(), ApiError> {
        short_list(&self.entry_point, "imageConfig.entryPoint", 1500, 16_384)?;
        short_list(&self.command, "imageConfig.command", 1500, 16_384)?;
        no_longer(&self.working_directory, "imageConfig.workingDirectory", 1000)?;
        no_longer(&json!(self).to_string(), "imageConfig", 16_384)?;
        let mut texts =
            self.entry_point.iter().chain(&self.command).chain([&self.working_directory]);
        match texts.any(|text| text.contains('\0')) {
            true => Err(ApiError::invalid("ImageConfig has a NUL character")),
            false => Ok(()),
        }
    }
}

fn check_variables(variables: &BTreeMap<String, String>) -> Result<(), ApiError> {
    let refuse = |why: String| {
        Err(ApiError::invalid(format!(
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
