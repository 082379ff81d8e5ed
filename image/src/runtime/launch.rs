//! The command line and environment that start a function.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use quickmatch_abi::frame::RUNTIME_API;

use super::imported::Imported;
use super::manifest::CLIENT;
use super::python::WRAPPER_PYC;
use super::{Runtime, RuntimeImage, java, node, trust};
use crate::{Container, FunctionImage, LAYERS_ROOT, TASK_ROOT};

const RUNTIME_DIR: &str = "/var/runtime";
/// The `PATH` of a guest.
const SEARCH_PATH: &str = "/var/lang/bin:/usr/local/bin:/usr/bin/:/bin:/opt/bin";
/// Docker's, for an image that sets none.
const CONTAINER_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const LIBRARY_PATH: &str = "/var/lang/lib:/lib64:/usr/lib64:/var/runtime:/var/runtime/lib:/var/task:/var/task/lib:/opt/lib";

/// No user site directory, and no attempts to write `.pyc` files to a read-only image.
const PYTHON_FLAGS: &str = "-sB";

/// The variable in which the Python wrapper receives the function's environment.
const PACKED: &str = "_QUICKMATCH_ENVIRONMENT";
/// Room for Lambda's 4 KB of variables and for its own.
const PACKED_SIZE: usize = 6 << 10;

/// How the names start that the loader, libc, Python or awslambdaric read before the wrapper runs.
const READ_AT_START: &[&str] = &[
    "AWS_EXECUTION_ENV",
    "AWS_LAMBDA_LOG_FORMAT",
    "AWS_LAMBDA_LOG_LEVEL",
    "AWS_LAMBDA_RUNTIME_API",
    "GCONV_PATH",
    "GLIBC_",
    "LANG",
    "LC_",
    "LD_",
    "LOCPATH",
    "MALLOC_",
    "MIMALLOC_",
    "PYTHON",
    "TZ",
];

const RESERVED: &[&str] = &[
    "AWS_ACCESS_KEY",
    "AWS_ACCESS_KEY_ID",
    "AWS_DEFAULT_REGION",
    "AWS_EXECUTION_ENV",
    "AWS_LAMBDA_FUNCTION_MEMORY_SIZE",
    "AWS_LAMBDA_FUNCTION_NAME",
    "AWS_LAMBDA_FUNCTION_VERSION",
    "AWS_LAMBDA_INITIALIZATION_TYPE",
    "AWS_LAMBDA_LOG_GROUP_NAME",
    "AWS_LAMBDA_LOG_STREAM_NAME",
    "AWS_LAMBDA_MAX_CONCURRENCY",
    "AWS_LAMBDA_RUNTIME_API",
    "AWS_REGION",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "LAMBDA_RUNTIME_DIR",
    "LAMBDA_TASK_ROOT",
    "_HANDLER",
    "_X_AMZN_TRACE_ID",
];

/// Whether Lambda keeps this environment variable for itself, so that a function may not set it.
pub fn is_reserved_variable(name: &str) -> bool {
    RESERVED.contains(&name)
}

/// What a runtime must know of a function to start it.
#[derive(Clone, Copy, Debug)]
pub struct FunctionSpec<'a> {
    /// Its name, not its ARN.
    pub name: &'a str,
    /// `$LATEST`, or a number.
    pub version: &'a str,
    /// `module.function`, or for Java `package.Class::method`.
    pub handler: &'a str,
    /// The region that it is told it runs in.
    pub region: &'a str,
    /// Its memory size.
    pub memory_mib: u32,
    /// The user's environment variables. Lambda's own are added to them.
    ///
    /// Python stores a hash in every string, so two templates share their heaps' pages only if
    /// these give both the same `PYTHONHASHSEED`.
    pub variables: &'a BTreeMap<String, String>,
}

/// The program for a guest to run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    /// The program's path, or its name on `PATH`, and then its arguments.
    pub argv: Vec<String>,
    /// `NAME=value` pairs.
    pub env: Vec<String>,
}

type Environment = BTreeMap<String, String>;

/// What differs between running in a guest and running on the host.
struct Place<'a> {
    task_root: &'a str,
    runtime_dir: &'a str,
    runtime_api: &'a str,
    library_path: &'a str,
}

const GUEST: Place = Place {
    task_root: TASK_ROOT,
    runtime_dir: RUNTIME_DIR,
    runtime_api: RUNTIME_API,
    library_path: LIBRARY_PATH,
};

impl RuntimeImage {
    /// The `NAME=value` pairs for a guest's program that is not a function.
    pub fn environment(&self) -> Vec<String> {
        pairs(&self.basics(&GUEST))
    }

    /// How a guest starts `function` in [`TASK_ROOT`], with this image at `/`.
    pub fn launch(&self, function: &FunctionSpec) -> Launch {
        self.launch_with(function, &FunctionImage::default())
    }

    /// The same, for the `code` that [`crate::write_function_image`] wrote.
    pub fn launch_with(&self, function: &FunctionSpec, code: &FunctionImage) -> Launch {
        let entrypoint = self.imported.as_ref().and_then(Imported::entrypoint);
        let argv = match (entrypoint, self.exec_wrapper(function)) {
            // The image's own scripts obey an exec wrapper.
            (Some(entrypoint), _) => [entrypoint, &[function.handler.to_owned()]].concat(),
            (None, wrapper) => {
                wrapper.cloned().into_iter().chain(self.command(function, code)).collect()
            }
        };
        Launch { argv, env: pairs(&self.variables(function, &GUEST)) }
    }

    fn command(&self, function: &FunctionSpec, code: &FunctionImage) -> Vec<String> {
        match self.runtime {
            Runtime::Python(_) => vec![
                format!("/var/lang/bin/{}", self.runtime),
                PYTHON_FLAGS.to_owned(),
                format!("{RUNTIME_DIR}/{WRAPPER_PYC}"),
            ],
            Runtime::Node(_) => vec![
                "/var/lang/bin/node".into(),
                format!("--require={RUNTIME_DIR}/{}", node::PRELOAD),
                format!("{RUNTIME_DIR}/{}", node::WRAPPER),
            ],
            Runtime::Java(_) => java::argv(function.memory_mib),
            Runtime::ProvidedAl2 | Runtime::ProvidedAl2023 => {
                let folder = if code.bootstrap_in_layer { LAYERS_ROOT } else { TASK_ROOT };
                vec![format!("{folder}/bootstrap")]
            }
        }
    }

    /// The function's program that is given the runtime's command line to run.
    fn exec_wrapper<'a>(&self, function: &FunctionSpec<'a>) -> Option<&'a String> {
        let wrapper = function.variables.get("AWS_LAMBDA_EXEC_WRAPPER");
        wrapper.filter(|path| !path.is_empty() && !self.runtime.is_provided())
    }

    /// A Python, Node.js or provided runtime as a host process, with no isolation: a baseline
    /// for benchmarks. The absolute path `task_root` holds the function's unpacked code, and
    /// `runtime_api` is the `host:port` of a Runtime API.
    pub fn native(&self, function: &FunctionSpec, task_root: &Path, runtime_api: &str) -> Command {
        let client = self.folder.join(CLIENT);
        let place = Place {
            task_root: &task_root.to_string_lossy(),
            runtime_dir: &client.to_string_lossy(),
            runtime_api,
            library_path: "",
        };
        let bootstrap = task_root.join("bootstrap");
        let mut command = Command::new(self.interpreter.as_ref().unwrap_or(&bootstrap));
        match self.runtime {
            Runtime::Python(_) => command.arg(PYTHON_FLAGS).arg(client.join(WRAPPER_PYC)),
            Runtime::Node(_) => command
                .arg("--require")
                .args([node::PRELOAD, node::WRAPPER].map(|it| client.join(it))),
            _ => &mut command,
        };
        command.current_dir(task_root).env_clear().envs(self.variables(function, &place));
        command
    }

    fn variables(&self, function: &FunctionSpec, place: &Place) -> Environment {
        let mut env = self.basics(place);
        add_function(&mut env, function, place);
        if !self.runtime.is_provided() {
            env.insert("AWS_EXECUTION_ENV".into(), format!("AWS_Lambda_{}", self.runtime));
        }
        // Only our wrapper unpacks it, and an exec wrapper would come first.
        let is_direct = self.imported.is_none() && self.exec_wrapper(function).is_none();
        if is_direct && matches!(self.runtime, Runtime::Python(_)) { packed(env) } else { env }
    }

    fn basics(&self, place: &Place) -> Environment {
        let mut env = owned([
            ("LANG", "en_US.UTF-8"),
            ("LD_LIBRARY_PATH", place.library_path),
            ("PATH", SEARCH_PATH),
            ("TZ", ":UTC"),
        ]);
        match (self.runtime, &self.imported) {
            // Amazon's scripts add the layers' folders only if PYTHONPATH or NODE_PATH is unset.
            (_, Some(imported)) => env.extend(imported.container.variables()),
            (Runtime::Python(_), _) => env.extend(owned([("PYTHONPATH", place.runtime_dir)])),
            (Runtime::Node(major), _) => env.extend(owned([
                // Node.js trusts only the authorities that it was built with, unless it is told.
                ("NODE_EXTRA_CA_CERTS", trust::BUNDLE),
                ("NODE_PATH", &node::search_path(major)),
            ])),
            _ => {}
        }
        env
    }
}

impl Container {
    /// How a guest starts `function` in [`Self::working_directory`], with this image at `/`.
    ///
    /// The command line is empty if the entry point and the command both are.
    pub fn launch(&self, function: &FunctionSpec) -> Launch {
        let mut env = owned([("PATH", CONTAINER_PATH), ("TZ", ":UTC")]);
        env.extend(self.variables());
        add_function(&mut env, function, &GUEST);
        env.insert("AWS_EXECUTION_ENV".into(), "AWS_Lambda_Image".into());
        Launch { argv: [&self.entrypoint[..], &self.command].concat(), env: pairs(&env) }
    }

    fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let pairs = self.env.iter().filter_map(|pair| pair.split_once('='));
        pairs.map(|(name, value)| (name.to_owned(), value.to_owned()))
    }
}

/// Adds the function's variables and Lambda's, in the place of any with their names.
fn add_function(env: &mut Environment, function: &FunctionSpec, place: &Place) {
    let variables = function.variables.clone();
    env.extend(variables.into_iter().filter(|(name, _)| !is_reserved_variable(name)));
    env.extend(owned([
        ("AWS_DEFAULT_REGION", function.region),
        ("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", &function.memory_mib.to_string()),
        ("AWS_LAMBDA_FUNCTION_NAME", function.name),
        ("AWS_LAMBDA_FUNCTION_VERSION", function.version),
        ("AWS_LAMBDA_INITIALIZATION_TYPE", "snap-start"),
        ("AWS_LAMBDA_LOG_GROUP_NAME", &format!("/aws/lambda/{}", function.name)),
        ("AWS_LAMBDA_LOG_STREAM_NAME", &format!("[{}]template", function.version)),
        ("AWS_LAMBDA_RUNTIME_API", place.runtime_api),
        ("AWS_REGION", function.region),
        ("LAMBDA_RUNTIME_DIR", place.runtime_dir),
        ("LAMBDA_TASK_ROOT", place.task_root),
    ]));
    // A container's function has no handler, and its image may set this itself.
    if !function.handler.is_empty() {
        env.insert("_HANDLER".into(), function.handler.into());
    }
}

/// The environment in which Python starts, which the wrapper replaces with `env`.
///
/// It has the same shape for most functions, so their heaps are laid out alike until the handler
/// is imported, and their templates share those pages.
fn packed(mut env: Environment) -> Environment {
    let mut json = serde_json::Value::from_iter(env.clone()).to_string();
    json += &" ".repeat(PACKED_SIZE.saturating_sub(json.len()));
    env.retain(|name, _| READ_AT_START.iter().any(|prefix| name.starts_with(prefix)));
    // A symbol bound lazily would be bound again, page by page, in every clone.
    env.entry("LD_BIND_NOW".into()).or_insert("1".into());
    env.insert(PACKED.into(), json);
    env
}

fn pairs(env: &Environment) -> Vec<String> {
    env.iter().map(|(name, value)| format!("{name}={value}")).collect()
}

fn owned<const N: usize>(pairs: [(&str, &str); N]) -> Environment {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}
