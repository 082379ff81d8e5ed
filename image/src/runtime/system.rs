//! What every runtime shares: the host's C library, shell and utilities, and a made-up `/etc`.
//!
//! Host files enter only by name or as a dependency of one that did.

use std::fs;
use std::path::Path;
use std::process::Command;

use quickmatch_abi::flow::RESOLVER;

use super::root::{LOADER, MOUNT_POINTS, Root, trace};
use super::{RuntimeError, at};

/// What wheels and prebuilt programs take for granted. Those that the host lacks are left out.
const LIBRARIES: &[&str] = &[
    "libanl.so.1",
    "libc.so.6",
    "libcrypt.so.1",
    "libdl.so.2",
    "libgcc_s.so.1",
    "libm.so.6",
    "libmvec.so.1",
    "libnss_dns.so.2",
    "libnss_files.so.2",
    "libpthread.so.0",
    "libresolv.so.2",
    "librt.so.1",
    "libssl.so.3",
    "libstdc++.so.6",
    "libutil.so.1",
    "libz.so.1",
];

/// What scripts take for granted. Those that the host lacks are left out.
const PROGRAMS: &str = "[ arch awk b2sum base32 base64 basename bash cat chgrp chmod chown cksum \
    cmp comm cp csplit curl cut date dd df diff dirname du echo egrep env expand expr factor false \
    fgrep find fmt fold getconf getent grep groups gunzip gzip head hostname id install join kill \
    link ln ls md5sum mkdir mkfifo mktemp mv nice nl nohup nproc numfmt od paste printenv printf \
    pwd readlink realpath rm rmdir sed seq sh sha1sum sha224sum sha256sum sha384sum sha512sum \
    shuf sleep sort split stat stty sum sync tac tail tar tee test timeout touch tr true truncate \
    tsort tty uname unexpand uniq unlink wc which whoami xargs yes zcat";

const DIRECTORIES: &[&str] = &["opt", "var/runtime", "var/task"];

/// Where the C library and Python look for time zones, on the host and in the guest.
const ZONES: &str = "usr/share/zoneinfo";

/// Programs live in `/usr/bin` and libraries in `/usr/lib`. These are other distributions' places.
const SYMLINKS: &[(&str, &str)] = &[
    ("bin", "usr/bin"),
    ("lib", "usr/lib"),
    ("lib64", "usr/lib"),
    ("usr/lib64", "lib"),
    ("usr/lib/x86_64-linux-gnu", "."),
    ("usr/lib/locale/en_US.utf8", "C.utf8"),
];

const TEXTS: &[(&str, &str)] = &[
    ("etc/group", "root:x:0:\nsbx_user1051:x:990:\n"),
    (
        "etc/nsswitch.conf",
        "passwd: files\ngroup: files\nhosts: files dns\nprotocols: files\nservices: files\n",
    ),
    (
        "etc/passwd",
        "root:x:0:0:root:/root:/sbin/nologin\n\
         sbx_user1051:x:993:990::/home/sbx_user1051:/sbin/nologin\n",
    ),
    ("etc/protocols", "ip 0 IP\nicmp 1 ICMP\ntcp 6 TCP\nudp 17 UDP\nipv6 41 IPv6\n"),
    (
        "etc/services",
        "echo 7/tcp\necho 7/udp\ndaytime 13/tcp\ndaytime 13/udp\nftp 21/tcp\nssh 22/tcp\n\
         telnet 23/tcp\nsmtp 25/tcp mail\ndomain 53/tcp\ndomain 53/udp\nhttp 80/tcp www\n\
         pop3 110/tcp\nntp 123/udp\nimap 143/tcp imap2\nldap 389/tcp\nhttps 443/tcp\n\
         https 443/udp\nsubmissions 465/tcp smtps\nsyslog 514/udp\nsubmission 587/tcp\n\
         ldaps 636/tcp\nimaps 993/tcp\npop3s 995/tcp\nmysql 3306/tcp\n\
         postgresql 5432/tcp postgres\namqp 5672/tcp\nredis 6379/tcp\n",
    ),
];

/// The files that tell a guest's programs how to look names up, by path.
pub fn name_service() -> [(&'static str, String); 2] {
    let resolver = format!("nameserver {}\n", RESOLVER.ip());
    [("etc/hosts", "127.0.0.1 localhost\n".into()), ("etc/resolv.conf", resolver)]
}

/// Changes whenever the tables above do.
pub fn recipe() -> String {
    format!(
        "{LIBRARIES:?}{PROGRAMS}{DIRECTORIES:?}{SYMLINKS:?}{TEXTS:?}{ZONES}{:?}",
        name_service()
    )
}

/// Call it last: a library that an interpreter brought along takes the place of the system's.
pub fn install(root: &mut Root) -> Result<(), RuntimeError> {
    DIRECTORIES.iter().chain(&MOUNT_POINTS).for_each(|path| root.add_directory(path));
    SYMLINKS.iter().for_each(|(path, target)| root.add_symlink(path, target));
    TEXTS.iter().for_each(|(path, text)| root.add_text(path, *text));
    name_service().into_iter().for_each(|(path, text)| root.add_text(path, text));

    add_libraries(root)?;
    for name in PROGRAMS.split(' ') {
        let places = ["/usr/bin", "/bin"].map(|folder| Path::new(folder).join(name));
        if let Some(program) = places.iter().find(|place| place.is_file()) {
            root.add_file(&format!("usr/bin/{name}"), program);
            root.add_dependencies(program)?;
        }
    }
    // As on Amazon Linux, where scripts that ask for `sh` get away with using bash's syntax.
    if Path::new("/bin/bash").is_file() {
        root.add_symlink("usr/bin/sh", "bash");
    }

    let locales = ["/usr/lib/locale/C.utf8", "/usr/lib/locale/C.UTF-8"].map(Path::new);
    if let Some(locale) = locales.into_iter().find(|locale| locale.is_dir()) {
        root.add("usr/lib/locale/C.utf8", locale)?;
    }
    add_time_zones(root)
}

fn add_libraries(root: &mut Root) -> Result<(), RuntimeError> {
    root.add_library("ld-linux-x86-64.so.2", Path::new(LOADER));
    // The loader knows where this host keeps each: ask it, as if a shell needed them all.
    let wanted = LIBRARIES.join(" ");
    for (name, path) in trace(Command::new(LOADER).args(["--preload", &wanted, "/bin/sh"]))? {
        root.add_library(&name, &path);
    }
    Ok(())
}

/// Only zones have capitalised names. The rest are tables, variants and a link into `/etc`.
fn add_time_zones(root: &mut Root) -> Result<(), RuntimeError> {
    let folder = Path::new("/").join(ZONES);
    for entry in fs::read_dir(&folder).into_iter().flatten() {
        let entry = entry.map_err(at(&folder))?;
        let name = entry.file_name().display().to_string();
        if name.starts_with(char::is_uppercase) {
            root.add(&format!("{ZONES}/{name}"), &entry.path())?;
        }
    }
    Ok(())
}
