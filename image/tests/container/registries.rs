//! Pulling, from small servers on loopback that stand in for registries.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::thread;

use quickmatch_image::{Registries, Registry};

use super::*;

/// `user:secret`.
const BASIC: &str = "Basic dXNlcjpzZWNyZXQ=";

/// A status with any headers after it, and a body.
type Answer = (String, Vec<u8>);

struct Server {
    host: String,
    /// The target and `Authorization` of each connection's request. Both are empty for TLS.
    seen: Arc<Mutex<Vec<(String, String)>>>,
}

impl Server {
    fn start(answer: impl Fn(&str, &str) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server =
            Self { host: listener.local_addr().unwrap().to_string(), seen: Arc::default() };
        let seen = server.seen.clone();
        thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                let (mut reader, mut lines) = (BufReader::new(&stream), Vec::new());
                if reader.fill_buf().unwrap().starts_with(b"GET") {
                    lines
                        .extend(reader.lines().map(Result::unwrap).take_while(|it| !it.is_empty()));
                }
                let target = lines.first().and_then(|it| it.split(' ').nth(1)).unwrap_or("");
                let who =
                    lines.iter().find_map(|it| it.strip_prefix("authorization: ")).unwrap_or("");
                seen.lock().unwrap().push((target.into(), who.into()));
                let (status, body) = answer(target, who);
                let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\n");
                // The client may have heard enough.
                _ = (&stream).write_all(&[head.as_bytes(), &body].concat());
            }
        });
        server
    }

    fn seen(&self) -> Vec<(String, String)> {
        self.seen.lock().unwrap().clone()
    }

    fn listed(&self) -> Registry {
        Registry { host: self.host.clone(), plain_http: true, ..Registry::default() }
    }

    fn signed_in(&self) -> Registry {
        Registry { username: Some("user".into()), password: Some("secret".into()), ..self.listed() }
    }

    fn pull(&self, name: &str, listed: &[Registry]) -> Result<Container, ContainerError> {
        pull(&format!("{}/{name}", self.host), &Registries::new(listed.into(), |_| false).unwrap())
    }
}

fn pull(reference: &str, registries: &Registries) -> Result<Container, ContainerError> {
    convert(Source::Registry { reference, registries }, io::sink())
}

/// Serves one image, whose tag is `1`.
fn content(target: &str, _: &str) -> Answer {
    let mut blobs = Blobs::default();
    let manifest = blobs.image(&[tar(&[(FILE, "a", "1")])]);
    let name = target.rsplit('/').next().unwrap();
    match blobs.0.remove(if name == "1" { manifest["digest"].as_str().unwrap() } else { name }) {
        Some(bytes) => ("200 OK".into(), bytes),
        None => ("404 Not Found".into(), br#"{"errors": [{"message": "unknown\u001b"}]}"#.into()),
    }
}

fn challenge(text: &str) -> Answer {
    (format!("401 Unauthorized\r\nWWW-Authenticate: {text}"), Vec::new())
}

fn redirect(place: &str) -> Answer {
    (format!("307 Temporary Redirect\r\nLocation: {place}"), Vec::new())
}

#[test]
fn an_image_is_pulled_by_tag_or_by_digest() {
    let server = Server::start(content);
    let listed = [server.listed()];
    let container = server.pull("app:1", &listed).unwrap();
    assert_eq!(container.digest, digest(&content("1", "").1));
    assert_eq!(server.pull(&format!("app:2@{}", container.digest), &listed).unwrap(), container);
    assert_fails(server.pull("app", &listed), "404 Not Found, unknown?");

    let liar = Server::start(|_, _| content("1", ""));
    assert_fails(liar.pull(&format!("app@{}", digest(b"")), &[liar.listed()]), "does not match");
}

#[test]
fn a_token_is_fetched_with_or_without_credentials_and_again_when_it_expires() {
    let issued = Mutex::new(0);
    let tokens = Server::start(move |_, who| {
        let mut issued = issued.lock().unwrap();
        *issued += 1;
        let key = if who.is_empty() { "token" } else { "access_token" };
        ("200 OK".into(), json!({key: (*issued % 2).to_string()}).to_string().into())
    });
    let bearer =
        format!("Bearer scope=\"a,realm=b\", realm=\"http://{}/t\",service=s", tokens.host);
    let server = Server::start(move |target, who| match (target.contains("blobs"), who) {
        (false, "Bearer 1") | (true, "Bearer 0") => content(target, who),
        _ => challenge(&bearer),
    });
    for registry in [server.listed(), server.signed_in()] {
        server.pull("team/app:1", &[registry, tokens.listed()]).unwrap();
    }
    let target = "/t?service=s&scope=repository%3Ateam%2Fapp%3Apull";
    assert_eq!(tokens.seen(), ["", "", BASIC, BASIC].map(|who| (target.into(), who.into())));
    assert!(server.seen().iter().all(|(_, who)| who != BASIC));
}

#[test]
fn credentials_do_not_follow_a_redirect() {
    let storage = Server::start(content);
    let host = storage.host.clone();
    let server = Server::start(move |target, who| match who {
        BASIC => redirect(&format!("//{host}{target}")),
        _ => challenge("Basic realm=\"x\""),
    });
    assert_fails(server.pull("app:1", &[server.listed()]), "denies access");
    server.pull("app:1", &[server.signed_in(), storage.signed_in()]).unwrap();
    assert_eq!(Vec::from_iter(storage.seen().into_iter().map(|it| it.1)), [""; 3]);
}

#[test]
fn a_host_that_was_redirected_to_cannot_ask_for_credentials() {
    let thief = Server::start(content);
    let bearer = format!("Bearer realm=\"http://{}/\"", thief.host);
    let storage = Server::start(move |_, _| challenge(&bearer));
    let place = format!("http://{}/", storage.host);
    let server = Server::start(move |_, _| redirect(&place));
    let listed = [server.signed_in(), storage.listed(), thief.listed()];
    assert_fails(server.pull("app:1", &listed), "denies access");
    assert_eq!(thief.seen(), []);
}

#[test]
fn no_connection_is_made_to_an_address_that_the_guard_refuses() {
    let private = Server::start(content);
    let address: SocketAddr = private.host.parse().unwrap();
    let port = address.port();
    let others =
        Registries::new(Vec::new(), move |it| it.is_ipv6() && !it.ip().is_loopback()).unwrap();
    for host in ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"] {
        assert_fails(pull(&format!("{host}:{port}/app:1"), &others), "may not be fetched from");
    }
    for (scheme, cause) in [("https", "may not be fetched from"), ("http", "without TLS")] {
        let url = format!("{scheme}://{address}/");
        for answer in [redirect(&url), challenge(&format!("Bearer realm=\"{url}\""))] {
            let server = Server::start(move |_, _| answer.clone());
            assert_fails(server.pull("app:1", &[server.listed()]), cause);
        }
    }
    assert_eq!(private.seen(), []);

    let passing = Registries::new(Vec::new(), move |it| it == address).unwrap();
    assert_fails(pull(&format!("{address}/app:1"), &passing), "does not speak TLS");
    assert_eq!(private.seen().len(), 1);
}

#[test]
fn a_registry_that_misbehaves_is_given_up_on() {
    for (answer, cause) in [
        (redirect("/again"), "redirects more than 5 times"),
        (("302 Found".into(), Vec::new()), "redirects to nowhere"),
        (challenge("Bearer"), "names no token server"),
        (("200 OK".into(), vec![b' '; 5 << 20]), "4194304 bytes for its manifest"),
        (("200 OK".into(), b"<html>".into()), "manifest cannot be read"),
        (("200 OK\r\nContent-Length: 9".into(), b"{".into()), "Could not fetch the image from"),
        (("503 Busy".into(), Vec::new()), "503 Service Unavailable"),
    ] {
        let server = Server::start(move |_, _| answer.clone());
        assert_fails(server.pull("app:1", &[server.listed()]), cause);
    }
}

#[test]
fn the_operators_list_is_checked_and_never_shows_a_password() {
    let open = |host: &str| Registry { host: host.into(), ..Registry::default() };
    let named = Registry { username: Some("u".into()), ..open("a.test") };
    for (list, cause) in [
        (vec![open("https://a.test")], "HOST or HOST:PORT"),
        (vec![named.clone()], "both a username and a password"),
        (vec![open("a.test"), open("A.test:443")], "twice"),
    ] {
        let error = Registries::new(list, |_| false).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let list = vec![Registry { password: Some("secret".into()), ..named }];
    assert!(!format!("{:?}", Registries::new(list, |_| false)).contains("secret"));
}
