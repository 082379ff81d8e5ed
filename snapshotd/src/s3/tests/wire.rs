//! What a real store seldom does. tests/test_tier_s3.py has one that behaves.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use rusty_s3::Credentials;

use super::*;

fn client(settings: S3Settings) -> io::Result<Http> {
    Http::new(settings, Credentials::new("id", "secret"))
}

fn at(listener: &TcpListener) -> Http {
    let endpoint = Some(format!("http://{}", listener.local_addr().unwrap()));
    client(S3Settings { bucket: "b".into(), prefix: "/p/".into(), endpoint, region: None }).unwrap()
}

/// A server that gives these answers, one to a connection.
fn scripted(answers: Vec<(u16, String)>) -> Http {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let http = at(&listener);
    std::thread::spawn(move || {
        for ((status, body), stream) in answers.into_iter().zip(listener.incoming()) {
            let (mut stream, len) = (stream.unwrap(), body.len());
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            let head = format!("HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {len}");
            let _ = write!(stream, "{head}\r\n\r\n{body}");
        }
    });
    http
}

fn refusal(status: u16, code: &str) -> (u16, String) {
    (status, format!("<Error><Code>{code}</Code><Message>Sorry\n</Message></Error>"))
}

fn page(key: &str, token: &str) -> (u16, String) {
    let xml = format!(
        "<ListBucketResult xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\"><IsTruncated>{}\
         </IsTruncated><NextContinuationToken>{token}</NextContinuationToken><Contents><Key>{key}\
         </Key><LastModified>2026-01-01T00:00:00.000Z</LastModified><Size>1</Size></Contents>\
         </ListBucketResult>",
        !token.is_empty()
    );
    (200, xml)
}

#[test]
fn a_busy_store_is_asked_three_times() {
    let busy = refusal(503, "SlowDown");
    let http =
        scripted([vec![busy.clone(); 2], vec![(206, "abcdef".into())], vec![busy; 3]].concat());
    assert_eq!(http.get("k", 5..8).unwrap().unwrap(), b"abc");
    assert_fails(http.get("k", 5..8), Other, "503 Service Unavailable: SlowDown: Sorry");
}

#[test]
fn only_a_missing_key_counts_as_nothing() {
    let answers =
        [(404, "NoSuchKey"), (404, "NoSuchBucket"), (403, "Denied"), (301, ""), (200, "")];
    let http = scripted(answers.map(|(status, code)| refusal(status, code)).into());
    assert_eq!(http.get("k", 0..1).unwrap(), None);
    assert_fails(http.get("k", 0..1), Other, "NoSuchBucket");
    assert_fails(http.get("k", 0..1), PermissionDenied, "403");
    assert_fails(http.get("k", 0..1), Other, "301");
    assert_fails(http.get("k", 1..2), Unsupported, "does not read ranges");
}

#[test]
fn a_listing_is_followed_to_its_end_if_it_has_one() {
    let names = |http: Http| http.list("f/").map(|it| it.objects.into_iter().map(|it| it.name));
    let both = names(scripted(vec![page("p/f/one", "more"), page("p/f/two", "")]));
    assert!(both.unwrap().eq(["one", "two"]));
    assert_fails(names(scripted(vec![page("p/f/one", "more"); 256])), Other, "over 256,000 keys");
    assert_fails(names(scripted(vec![page("elsewhere", "")])), InvalidData, "not S3's");
    assert_fails(names(scripted(vec![(200, "<html>".into())])), InvalidData, "not S3's");
}

#[test]
fn a_store_that_is_silent_or_gone_is_named_and_the_signature_is_not() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (mut http, address) = (at(&listener), listener.local_addr().unwrap());
    http.silence = Duration::from_millis(50);
    let silent = http.get("k", 0..1).unwrap_err().to_string();
    assert_eq!(silent, format!("the bucket at http://{address}/b/ does not answer in time"));
    drop(listener);
    assert_fails(http.put("k", b"x"), ConnectionRefused, "/b/ cannot be reached");
}

#[test]
fn bad_settings_are_refused_by_name() {
    let with = |bucket: &str, prefix: &str, endpoint: &str| {
        let (bucket, prefix, endpoint) = (bucket.into(), prefix.into(), Some(endpoint.into()));
        client(S3Settings { bucket, prefix, endpoint, region: None })
    };
    assert_fails(with("", "", "http://127.0.0.1"), InvalidInput, "a bucket has");
    assert_fails(with("b", "a/../c", "http://127.0.0.1"), InvalidInput, "step of a prefix");
    assert_fails(with("b", "", "127.0.0.1:9"), InvalidInput, "an http or https URL");
    assert_fails(with("b", "", "ftp://127.0.0.1"), InvalidInput, "an http or https URL");
}

#[test]
fn credentials_are_never_mixed_from_two_families() {
    let from = |set: &[&str]| {
        let value = |name: &str| set.iter().any(|it| name.starts_with(it)).then(|| name.into());
        http::credentials(value).map(|it| (it.key().to_owned(), it.token().is_some()))
    };
    let ours = from(&["AWS", "QUICKMATCH_S3_ACCESS", "QUICKMATCH_S3_SECRET"]);
    assert_eq!(ours.unwrap(), ("QUICKMATCH_S3_ACCESS_KEY_ID".into(), false));
    assert_eq!(from(&["AWS"]).unwrap(), ("AWS_ACCESS_KEY_ID".into(), true));
    assert_fails(from(&["AWS", "QUICKMATCH_S3_ACCESS"]), InvalidInput, "set both");
    assert_fails(from(&[]), InvalidInput, "needs QUICKMATCH_S3_ACCESS_KEY_ID");
}
