//! The settings with which a function is deployed.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::{Options, guess};

/// What a function keeps when it is deployed again, unless a flag says otherwise.
const KEPT: [&str; 13] = [
    "DeadLetterConfig",
    "Description",
    "Environment",
    "EphemeralStorage",
    "Handler",
    "KMSKeyArn",
    "MemorySize",
    "RevisionId",
    "Role",
    "Runtime",
    "SnapStart",
    "Timeout",
    "TracingConfig",
];

/// The flags, over what GetFunction said of the `existing` function, over guesses from the code.
/// An image has no `zip`.
pub fn request(options: Options, existing: &Value, zip: Option<&[u8]>) -> Result<Value> {
    let mut request =
        Value::from_iter(KEPT.map(|key| (key, existing["Configuration"][key].clone())));
    let old = &existing["Configuration"];
    // These two are echoed with what the server has filled in.
    let usual = json!({"LogFormat": "Text", "LogGroup": format!("/aws/lambda/{}", crate::table::cell(&old["FunctionName"]))});
    request["LoggingConfig"] = json!(Some(&old["LoggingConfig"]).filter(|it| **it != usual));
    request["VpcConfig"] = old["VpcConfig"].clone();
    request["VpcConfig"].as_object_mut().map(|vpc| vpc.remove("VpcId"));
    request["Role"] = options.role.map_or_else(|| request["Role"].take(), Value::from);
    request["Tags"] = existing["Tags"].clone();
    amend(&mut request["Tags"], options.tag);
    amend(&mut request["Environment"]["Variables"], options.env);
    for (key, given) in [("MemorySize", options.memory), ("Timeout", options.timeout)] {
        if let Some(given) = given {
            request[key] = given.into();
        }
    }

    let Some(zip) = zip else {
        (request["Runtime"], request["Handler"]) = Default::default();
        request["PackageType"] = "Image".into();
        request["ImageConfig"] = old["ImageConfigResponse"]["ImageConfig"].clone();
        return Ok(request);
    };
    request["Layers"] =
        old["Layers"].as_array().into_iter().flatten().map(|it| it["Arn"].clone()).collect();
    let language = |runtime: &Value| {
        let mut words = runtime.as_str()?.split(|it: char| !it.is_ascii_alphabetic());
        words.next().map(str::to_owned)
    };
    let was = language(&request["Runtime"]);
    if let Some(runtime) = options.runtime {
        request["Runtime"] = json!(runtime);
    } else if was.is_none() {
        request["Runtime"] = json!(guess::runtime(zip)?);
    }
    // With no runtime named, the server picks its Python.
    let language = language(&request["Runtime"]).unwrap_or("python".into());
    request["Handler"] = match (options.handler, language.as_str()) {
        (Some(handler), _) => handler.into(),
        _ if was.as_ref() == Some(&language) => request["Handler"].take(),
        (None, "python") => guess::python_handler(zip)?.into(),
        (None, "nodejs") => "index.handler".into(),
        (None, "java") => bail!("give a --handler, such as example.Handler::handleRequest"),
        (None, _) => "bootstrap".into(),
    };
    Ok(request)
}

fn amend(map: &mut Value, changes: Vec<(String, Value)>) {
    let mut members = map.as_object().cloned().unwrap_or_default();
    for (key, value) in changes {
        if value == "" {
            members.remove(&key)
        } else {
            members.insert(key, value)
        };
    }
    *map = members.into();
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::super::package::tests::zip_of;
    use super::*;

    fn request(flags: &[&str], existing: &Value, files: &[(&str, &str)]) -> Value {
        let words = ["quickmatch", "deploy"].iter().chain(flags);
        let crate::Command::Deploy(options) = crate::Options::parse_from(words).command else {
            panic!("not a deploy")
        };
        super::request(options, existing, Some(&zip_of(files))).unwrap()
    }

    fn existing() -> Value {
        json!({
            "Configuration": {
                "Runtime": "python3.11", "Handler": "old.run", "MemorySize": 512, "Timeout": 9,
                "Environment": {"Variables": {"KEEP": "1", "DROP": "2"}},
            },
            "Tags": {"quickmatch:isolation": "fresh"},
        })
    }

    #[test]
    fn deploying_again_changes_only_what_is_given() {
        let flags = ["--timeout", "5", "--env", "DROP=", "--env", "NEW=a=b"];
        let request = request(&flags, &existing(), &[("app.py", "def handler(")]);
        assert_eq!(request["Handler"], "old.run");
        assert_eq!([&request["MemorySize"], &request["Timeout"]], [512, 5]);
        assert_eq!(request["Environment"]["Variables"], json!({"KEEP": "1", "NEW": "a=b"}));
        assert_eq!(request["Tags"], existing()["Tags"]);
    }

    #[test]
    fn a_handler_does_not_outlive_its_language() {
        let request = request(&["--runtime", "provided.al2"], &existing(), &[("bootstrap", "")]);
        assert_eq!(request["Handler"], "bootstrap");
    }

    #[test]
    fn an_index_means_node_and_its_usual_handler_unless_there_is_a_python_one() {
        let node = request(&[], &Value::Null, &[("index.mjs", "")]);
        assert_eq!([&node["Runtime"], &node["Handler"]], ["nodejs20.x", "index.handler"]);
        let both = request(&[], &Value::Null, &[("index.js", ""), ("app.py", "def handler(")]);
        assert_eq!(both["Handler"], "app.handler");
    }

    #[test]
    fn a_bootstrap_means_a_custom_runtime() {
        assert_eq!(request(&[], &Value::Null, &[("bootstrap", "")])["Runtime"], "provided.al2023");
    }
}
