//! Finds the host's JDK, and adds it to an image with Lambda's client and our wrapper.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use super::root::Root;
use super::{RuntimeError, at, run};

/// The versions whose private fields the wrapper knows.
pub const VERSIONS: [u8; 1] = [17];

const SOURCES: [(&str, &str); 2] = [
    ("Bootstrap.java", include_str!("../../java/Bootstrap.java")),
    ("TrustStore.java", include_str!("../../java/TrustStore.java")),
];

const POM: &str = "<project><modelVersion>4.0.0</modelVersion><groupId>quickmatch</groupId>\
    <artifactId>runtime</artifactId><version>1</version><dependencies><dependency>\
    <groupId>com.amazonaws</groupId><artifactId>aws-lambda-java-runtime-interface-client</artifactId>\
    <version>2.6.0</version></dependency></dependencies></project>";
const COPY: &str = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies";

/// The parts of a JDK that run programs.
const PARTS: [&str; 4] = ["bin/java", "conf", "lib", "release"];

/// Changes whenever what we add to the host's JDK does.
pub fn recipe() -> String {
    format!("{SOURCES:?}{POM}{PARTS:?}")
}

/// The command that starts a function.
pub fn argv(memory_mib: u32) -> Vec<String> {
    let opened = ["java.lang", "java.util", "java.util.concurrent", "sun.security.provider"];
    let mut argv = vec!["/var/lang/bin/java".into(), format!("-Xmx{}m", memory_mib / 5 * 4)];
    argv.extend(opened.map(|package| format!("--add-opens=java.base/{package}=ALL-UNNAMED")));
    argv.extend(
        ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"].map(Into::into),
    );
    argv.extend(["-cp", "/var/runtime:/var/runtime/lib/*", "quickmatch.Bootstrap"].map(Into::into));
    argv
}

/// The `java` of this version on `PATH`, or else among the distribution's.
pub fn find(version: u8) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let homes = fs::read_dir("/usr/lib/jvm").into_iter().flatten().flatten();
    let folders = env::split_paths(&path).chain(homes.map(|home| home.path().join("bin")));
    folders.filter(|folder| folder.is_absolute()).find_map(|folder| probe(version, &folder))
}

/// The `java` that `folder` has or leads to, if it belongs to a JDK of this version.
pub fn probe(version: u8, folder: &Path) -> Option<PathBuf> {
    let java = folder.join("java").canonicalize().ok()?;
    let release = fs::read_to_string(java.ancestors().nth(2)?.join("release")).ok()?;
    let stated = release.lines().find_map(|line| line.strip_prefix("JAVA_VERSION=\""))?;
    let matches = stated.split(['.', '"']).next()?.parse() == Ok(version);
    (matches && java.with_file_name("javac").is_file()).then_some(java)
}

/// Adds the JDK of `java` to `root`, trusting the PEM `certificates`. The empty folder `runtime`
/// becomes `/var/runtime`.
pub fn install(
    root: &mut Root,
    java: &Path,
    certificates: &str,
    runtime: &Path,
) -> Result<(), RuntimeError> {
    for (name, text) in SOURCES.into_iter().chain([("pom.xml", POM), ("ca.pem", certificates)]) {
        fs::write(runtime.join(name), text).map_err(at(name))?;
    }
    let step = |task, program: &Path, arguments: &[&str]| {
        run(task, Command::new(program).args(arguments).current_dir(runtime))
    };
    step(
        "fetch Lambda's client with Maven",
        "mvn".as_ref(),
        &["-B", "-q", COPY, "-DoutputDirectory=lib"],
    )?;
    let javac = java.with_file_name("javac");
    step(
        "compile the Java wrapper",
        &javac,
        &["-cp", "lib/*", "-d", ".", SOURCES[0].0, SOURCES[1].0],
    )?;
    step(
        "make Java's trust store",
        java,
        &["-cp", ".", "quickmatch.TrustStore", "ca.pem", "cacerts"],
    )?;

    let home = java.ancestors().nth(2).unwrap_or(java);
    for part in PARTS {
        root.add(&format!("var/lang/{part}"), &home.join(part))?;
    }
    root.add_dependencies(&home.join("lib/server/libjvm.so"))?;
    root.add("var/runtime/lib", &runtime.join("lib"))?;
    root.add("var/runtime/quickmatch", &runtime.join("quickmatch"))?;
    root.add("etc/pki/java/cacerts", &runtime.join("cacerts"))?;
    root.add_symlink("var/lang/lib/security/cacerts", "/etc/pki/java/cacerts");
    Ok(())
}
