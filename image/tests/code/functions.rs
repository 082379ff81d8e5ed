//! A function's zip together with its layers and its handler.

use quickmatch_image::{Entrypoint, FunctionImage, check_layer, write_function_image};

use super::*;

const PROVIDED: (&str, &str) = ("provided.al2023", "unused");
const PYTHON: (&str, &str) = ("python3.12", "app.handler");
const NODE: (&str, &str) = ("nodejs20.x", "index.handler");

fn files(names: &[&str]) -> Vec<u8> {
    zip(&Vec::from_iter(names.iter().map(|name| (*name, FILE, name.as_bytes()))))
}

fn write(
    (runtime, handler): (&str, &str),
    zips: &[Vec<u8>],
    out: impl Write,
) -> Result<FunctionImage, CodeError> {
    let layers = Vec::from_iter(zips[1..].iter().map(Vec::as_slice));
    let entrypoint = Entrypoint { runtime: runtime.parse().unwrap(), handler };
    write_function_image(&zips[0], &layers, entrypoint, out)
}

fn root(function: (&str, &str), zips: &[Vec<u8>]) -> TempDir {
    extract_with(|image| _ = write(function, zips, File::create(image).unwrap()).unwrap())
}

fn message(function: (&str, &str), zips: &[Vec<u8>]) -> String {
    write(function, zips, io::sink()).unwrap_err().to_string()
}

#[test]
fn with_no_layers_the_zip_is_the_root() {
    let (code, mut plain, mut image) = (files(&["app.py"]), Vec::new(), Vec::new());
    write_code_image(&code, &mut plain).unwrap();
    write(PYTHON, &[code], &mut image).unwrap();
    assert!(image == plain);
}

#[test]
fn a_later_layer_wins_whatever_was_there() {
    let first = zip(&[
        ("both/same", FILE, b"first"),
        ("both/kept", FILE, b"kept"),
        ("was-folder/inner", FILE, b""),
        ("was-link", SYMLINK, b"both"),
    ]);
    let second = files(&["both/same", "was-folder", "was-link/inner"]);
    let out = root(PYTHON, &[files(&["app.py"]), first, second]);
    let read = |path| fs::read_to_string(out.path().join(path)).unwrap();
    assert_eq!(read("task/app.py"), "app.py");
    assert_eq!([read("opt/both/same"), read("opt/both/kept")], ["both/same", "kept"]);
    assert_eq!(
        [read("opt/was-folder"), read("opt/was-link/inner")],
        ["was-folder", "was-link/inner"]
    );
    assert!(!out.path().join("opt/both/inner").exists());
}

#[test]
fn the_size_limit_is_for_all_together() {
    let half =
        patched(files(&["app.py"]), SIZE, &(MAX_UNZIPPED_BYTES as u32 / 2 + 1).to_le_bytes());
    assert_eq!(
        message(PYTHON, &[half.clone(), half]),
        "Function code combined with layers exceeds the maximum allowed size of 262144000 bytes. \
         The actual size is 262144002 bytes."
    );
}

#[test]
fn a_bad_layer_is_refused_alone_and_by_its_number() {
    let good = || files(&["python/a.py", "extensions/.DS_Store"]);
    check_layer(&good()).unwrap();
    for (layer, cause) in [
        (
            files(&["extensions/agent"]),
            "extensions are not supported, and the layer has \"extensions/agent\"",
        ),
        (patched(files(&["a"]), CRC, &[0; 4]), "is damaged"),
        (files(&["../task/app.py"]), "escapes"),
    ] {
        let alone = check_layer(&layer).unwrap_err().to_string();
        assert!(alone.contains(cause), "{alone}");
        assert_eq!(message(PYTHON, &[good(), good(), layer]), format!("Layer 2: {alone}"));
    }
}

#[test]
fn nodes_packages_are_gathered_in_lambdas_order() {
    let [own, any] = ["nodejs/node20/node_modules", "nodejs/node_modules"];
    let wanted = [(own, "a"), (any, "b"), (own, "@s/c"), (any, "@s/d")];
    let hidden = [(any, "a"), (any, "@s/c"), ("nodejs/node18/node_modules", "b")];
    let paths =
        Vec::from_iter(wanted.iter().chain(&hidden).map(|(at, name)| format!("{at}/{name}/f")));
    let layer = files(&Vec::from_iter(paths.iter().map(String::as_str)));
    let out = root(NODE, &[files(&["index.js"]), layer]);
    for ((_, name), path) in wanted.iter().zip(&paths) {
        let found = out.path().join(format!("opt/.node_modules/{name}/f"));
        assert_eq!(&fs::read_to_string(found).unwrap(), path);
    }
}

#[test]
fn a_handler_that_is_only_inside_the_top_folder_is_refused() {
    for (function, file) in [
        (PYTHON, "app.py"),
        (("python3.12", "src.app.handler"), "src/app/__init__.py"),
        (("nodejs20.x", "dist.v2/index.nested.handler"), "dist.v2/index.mjs"),
        (("java17", "example.Hello::greet"), "example/Hello.class"),
        (PROVIDED, "bootstrap"),
    ] {
        let code = files(&[&format!("app/{file}"), "__MACOSX/app/._x", ".DS_Store"]);
        for zips in [&[code.clone()][..], &[code, files(&["bin/tool"])]] {
            let message = message(function, zips);
            assert!(
                message.contains(&format!("folder \"app\", so \"{file}\" is not")),
                "{message}"
            );
        }
    }
}

#[test]
fn a_handler_that_can_be_found_or_is_simply_missing_is_let_through() {
    for (function, zips) in [
        (("python3.12", "src/app.handler"), vec![files(&["src/app.py", "src/src/app.py"])]),
        (("python3.12", "src.app.handler"), vec![files(&["src/app.py"])]),
        (PYTHON, vec![files(&["app/__init__.py", "app/app.py"])]),
        (PYTHON, vec![files(&["src/other.py"])]),
        (PYTHON, vec![files(&["src/app.py", "README"])]),
        (PYTHON, vec![files(&["src/app.py"]), files(&["python/app.py"])]),
        (NODE, vec![files(&["index/index.js"])]),
        (("nodejs20.x", ""), vec![files(&["src/index.js"])]),
        (PROVIDED, vec![files(&["function.sh"])]),
    ] {
        assert_eq!(write(function, &zips, io::sink()).unwrap(), FunctionImage::default());
    }
}

#[test]
fn the_functions_bootstrap_comes_before_a_layers_and_can_always_be_run() {
    for (code, place) in [("bootstrap", "task/bootstrap"), ("top/bootstrap", "opt/bootstrap")] {
        let zips = [files(&[code]), files(&["bootstrap"])];
        let image = write(PROVIDED, &zips, io::sink()).unwrap();
        assert_eq!(image.bootstrap_in_layer, place.starts_with("opt"));
        let out = root(PROVIDED, &zips);
        assert_eq!(fs::metadata(out.path().join(place)).unwrap().mode(), 0o100_755);
    }
}

#[test]
fn a_bootstrap_whose_first_line_would_fail_is_refused() {
    let long = ["#!/bin/sh\r\n", &"echo\r\n".repeat(999)].concat();
    let linked = zip(&[("bootstrap", SYMLINK, b"bin/run"), ("bin/run", FILE, long.as_bytes())]);
    let script = |text: &str| zip(&[("bootstrap", 0, text.as_bytes())]);
    assert!(message(PROVIDED, &[linked]).contains("CRLF"));
    assert!(message(PROVIDED, &[files(&["a"]), script("#!/bin/sh\r\n")]).contains("CRLF"));
    assert!(message(PROVIDED, &[script("\u{feff}#!/bin/sh\n")]).contains("byte-order mark"));
    for harmless in ["#!/bin/sh\necho\r\n", "\x7fELF\r\n", ""] {
        write(PROVIDED, &[script(harmless)], io::sink()).unwrap();
    }
    write(PYTHON, &[script("#!/bin/sh\r\n")], io::sink()).unwrap();
}
