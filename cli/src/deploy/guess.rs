//! The settings that a function's code implies.

use std::io::{Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use quickmatch_image::Runtime;
use zip::ZipArchive;

/// The handler that Lambda's console gives a new function.
const USUAL: &str = "lambda_function.lambda_handler";

/// How much source is searched for a handler, in bytes.
const MAX_SOURCE: u64 = 64 << 20;

/// The name of the folder or the zip, with a hyphen for each character that Lambda forbids.
pub fn name(path: &Path) -> Result<String> {
    let real = path.canonicalize().with_context(|| format!("cannot deploy {}", path.display()))?;
    let name = path.file_name().or(real.file_name()).context("give the function a --name")?;
    let name = name.to_string_lossy();
    let stem = name.strip_suffix(".zip").unwrap_or(&name);
    Ok(stem.replace(|it: char| !it.is_ascii_alphanumeric() && it != '_', "-"))
}

/// The runtime that the top of the code calls for, unless that is Python or is in doubt.
pub fn runtime(zip: &[u8]) -> Result<Option<Runtime>> {
    let archive = open(zip)?;
    let has = |name| archive.index_for_name(name).is_some();
    if has("bootstrap") {
        return Ok(Some(Runtime::ProvidedAl2023));
    }
    let is_node = ["index.js", "index.mjs", "index.cjs"].into_iter().any(has);
    Ok((is_node && python_handler(zip).is_err()).then_some(Runtime::Node(20)))
}

/// The one function called `lambda_handler` or `handler` in the top-level modules.
pub fn python_handler(zip: &[u8]) -> Result<String> {
    let (mut zip, mut found, mut budget) = (open(zip)?, Vec::new(), MAX_SOURCE);
    for index in 0..zip.len() {
        // The server says what is wrong with an entry that cannot be read.
        let Ok(file) = zip.by_index(index) else { continue };
        let name = String::from_utf8_lossy(file.name_raw()).into_owned();
        let Some(module) = name.strip_suffix(".py").filter(|it| !it.contains('/')) else {
            continue;
        };
        let mut source = Vec::new();
        _ = file.take(budget).read_to_end(&mut source);
        budget -= source.len() as u64;
        let source = String::from_utf8_lossy(&source);
        let lines = || source.trim_start_matches('\u{feff}').lines();
        let defined = |name: &&str| lines().any(|line| defines(line, name));
        let function = ["lambda_handler", "handler"].into_iter().find(defined);
        found.extend(function.map(|function| format!("{module}.{function}")));
    }
    match &found[..] {
        [only] => Ok(only.clone()),
        _ if found.iter().any(|handler| handler == USUAL) => Ok(USUAL.into()),
        [] => bail!(
            "the top of the code has no bootstrap, and no .py file that defines lambda_handler or \
             handler; give --handler MODULE.FUNCTION, and --runtime if it is not Python"
        ),
        _ => bail!("choose one of these with --handler: {}", found.join(", ")),
    }
}

fn defines(line: &str, name: &str) -> bool {
    let followed_by = |text: &str, next| {
        text.strip_prefix(name).is_some_and(|rest| rest.trim_start().starts_with(next))
    };
    line.strip_prefix("def ").is_some_and(|rest| followed_by(rest, '(')) || followed_by(line, '=')
}

fn open(zip: &[u8]) -> Result<ZipArchive<Cursor<&[u8]>>> {
    ZipArchive::new(Cursor::new(zip)).context("the code is neither a folder nor a zip")
}

#[cfg(test)]
mod tests {
    use super::super::package::tests::zip_of;
    use super::*;

    #[test]
    fn a_handler_is_guessed_only_when_there_is_no_doubt() {
        let (def, usual) = ("def handler(event, context):", "def lambda_handler(e, c):");
        for (files, expected) in [
            (&[("app.py", def), ("lib/other.py", def)][..], Some("app.handler")),
            (&[("web.py", "import x\r\nhandler = Mangum(app)")], Some("web.handler")),
            (&[("app.py", def), ("lambda_function.py", usual)], Some(USUAL)),
            (&[("one.py", def), ("two.py", def)], None),
            (&[("app.py", "class A:\n    def handler(self):\ndef handlers():")], None),
        ] {
            assert_eq!(python_handler(&zip_of(files)).ok().as_deref(), expected, "{files:?}");
        }
    }

    #[test]
    fn a_name_comes_from_the_folder_however_it_is_spelt() {
        let parent = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(parent.path().join("my app.v2/sub")).unwrap();
        for path in ["my app.v2", "my app.v2/", "my app.v2/sub/.."] {
            assert_eq!(name(&parent.path().join(path)).unwrap(), "my-app-v2");
        }
    }
}
