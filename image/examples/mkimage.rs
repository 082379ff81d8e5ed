//! Builds an image from a shell, for work on the guest.
//!
//! ```text
//! mkimage code ZIP IMAGE
//! mkimage runtime NAME FOLDER [HANDLER]    prints the image's path, argv and env as JSON
//! ```

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use quickmatch_image::{FunctionSpec, Launch, RuntimeStore, build_code_image};

fn main() -> ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    let done = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["code", zip, image] => code(zip, image),
        ["runtime", name, folder] => runtime(name, folder, "app.handler"),
        ["runtime", name, folder, handler] => runtime(name, folder, handler),
        _ => Err("usage: mkimage code ZIP IMAGE | mkimage runtime NAME FOLDER [HANDLER]".into()),
    };
    done.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn code(zip: &str, image: &str) -> Result<(), Box<dyn Error>> {
    Ok(build_code_image(&fs::read(zip)?, Path::new(image))?)
}

fn runtime(name: &str, folder: &str, handler: &str) -> Result<(), Box<dyn Error>> {
    let image = RuntimeStore::new(folder).image(name.parse()?)?;
    let Launch { argv, env } = image.launch(&FunctionSpec {
        name: "example",
        version: "$LATEST",
        handler,
        region: "us-east-1",
        memory_mib: 128,
        variables: &BTreeMap::new(),
    });
    println!("{:#}", serde_json::json!({ "image": image.path(), "argv": argv, "env": env }));
    Ok(())
}
