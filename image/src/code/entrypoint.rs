//! Finds the file that starts a function, and the mistakes of packaging that would hide it.

use super::node_modules::GATHERED;
use super::{CodeError, FunctionImage, OPT, Package, TASK, is_litter};
use crate::Runtime;

const BOOTSTRAP: &str = "bootstrap";

/// Linux's limit on a `#!` line.
const MAX_SCRIPT_LINE: usize = 256;

/// What says which of a function's files is run first.
#[derive(Clone, Copy, Debug)]
pub struct Entrypoint<'a> {
    /// The function's runtime.
    pub runtime: Runtime,
    /// Its handler, as in [`crate::FunctionSpec`].
    pub handler: &'a str,
}

impl Entrypoint<'_> {
    /// A file that is simply missing is let through, since Lambda reports that at invoke.
    pub(super) fn prepare(self, package: &mut Package) -> Result<FunctionImage, CodeError> {
        let task = if package.is_layered() { TASK } else { "." };
        let files = self.files();
        let find = |folder: &str| {
            files.iter().find(|file| package.tree.contains(format!("{folder}/{file}")))
        };
        let in_task = find(task).is_some();
        let in_layer =
            package.is_layered() && self.layer_folders().iter().any(|it| find(it).is_some());

        if !in_task && !in_layer {
            let top = package.tree.names(task).filter(|name| !is_litter(name)).take(2);
            if let [folder] = &Vec::from_iter(top.map(String::from_utf8_lossy))[..]
                && let Some(file) = find(&format!("{task}/{folder}"))
            {
                return Err(CodeError::TopFolder {
                    folder: folder.to_string(),
                    file: file.clone(),
                });
            }
        } else if self.runtime.is_provided() {
            prepare_bootstrap(package, if in_task { task } else { OPT })?;
            return Ok(FunctionImage { bootstrap_in_layer: !in_task });
        }
        Ok(FunctionImage::default())
    }

    /// The paths from which the runtime could load the handler.
    fn files(self) -> Vec<String> {
        let handler = self.handler;
        let (stem, endings): (String, &[&str]) = match self.runtime {
            Runtime::Python(_) => {
                let module = handler.rsplit_once('.').map_or(handler, |(module, _)| module);
                (module.replace('.', "/"), &[".py", ".pyc", "/__init__.py"])
            }
            Runtime::Node(_) => {
                let name = handler.rfind('/').unwrap_or(0);
                let end = handler[name..].find('.').map_or(handler.len(), |dot| name + dot);
                (handler[..end].into(), &[".js", ".mjs", ".cjs", ""])
            }
            Runtime::Java(_) => {
                let class = handler.split_once("::").map_or(handler, |(class, _)| class);
                (class.replace('.', "/"), &[".class"])
            }
            Runtime::ProvidedAl2 | Runtime::ProvidedAl2023 => (BOOTSTRAP.into(), &[""]),
        };
        endings.iter().map(|ending| format!("{stem}{ending}")).collect()
    }

    /// Where the runtime looks for them among the layers.
    fn layer_folders(self) -> Vec<String> {
        match self.runtime {
            Runtime::Python(_) => vec![
                format!("{OPT}/python"),
                format!("{OPT}/python/lib/{}/site-packages", self.runtime),
            ],
            Runtime::Node(_) => vec![format!("{OPT}/{GATHERED}")],
            Runtime::Java(_) => Vec::new(),
            Runtime::ProvidedAl2 | Runtime::ProvidedAl2023 => vec![OPT.into()],
        }
    }
}

fn prepare_bootstrap(package: &mut Package, folder: &str) -> Result<(), CodeError> {
    // A link that leads out of the zips is the guest's to follow.
    let path = package.tree.resolve(format!("{folder}/{BOOTSTRAP}")).unwrap_or_default();
    let Some(entry) = package.tree.file(&path) else { return Ok(()) };
    let (mut head, archive) = ([0; MAX_SCRIPT_LINE], &mut package.archives[entry.zip]);
    // This fails once `head` is full. Damage is reported when the image is written.
    _ = entry.inflate(archive, &mut [0; MAX_SCRIPT_LINE], &mut &mut head[..]);
    let line = head.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
    if line.starts_with(b"\xef\xbb\xbf#!") {
        return Err(CodeError::BootstrapByteOrderMark);
    }
    if line.starts_with(b"#!") && line.ends_with(b"\r\n") {
        return Err(CodeError::BootstrapCrlf);
    }
    // Tools on Windows record 0666 for every file, and this one is only there to be run.
    package.tree.make_executable(&path);
    Ok(())
}
