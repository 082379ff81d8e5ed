//! What a real store seldom does. tests/test_tier_s3.py has one that behaves.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use rusty_s3::{Credentials, UrlStyle};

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
            let region = if status == 301 { "eu-west-1" } else { "us-east-1" };
            BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
            let head = format!("HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {len}");
            let _ = write!(stream, "{head}\r\nx-amz-bucket-region: {region}\r\n\r\n{body}");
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
fn a_conflict_is_tried_again_and_never_taken_for_an_object() {
    let conflict = refusal(409, "ConditionalRequestConflict");
    let then = |last| scripted(vec![conflict.clone(), conflict.clone(), last]).create("k", b"");
    assert!(then((200, String::new())).unwrap());
    assert!(!then(refusal(412, "PreconditionFailed")).unwrap());
    assert_fails(then(conflict.clone()), ResourceBusy, "ConditionalRequestConflict");
}

#[test]
fn of_bad_requests_only_one_that_timed_out_is_tried_again() {
    let http = scripted(vec![refusal(400, "RequestTimeout"), refusal(400, "ExpiredToken")]);
    assert_fails(http.put("k", b""), PermissionDenied, "ExpiredToken");
}

#[test]
fn an_error_under_a_good_status_is_an_error_unless_it_is_an_object() {
    let late = refusal(200, "InternalError");
    let http = scripted([vec![late.clone(); 5], vec![page("p/f/one", "")]].concat());
    assert_fails(http.put("k", b""), Other, "InternalError");
    assert_eq!(http.get("k", 0..999).unwrap().unwrap(), late.1.as_bytes());
    assert_eq!(http.list("f/").unwrap().objects.len(), 1);
}

#[test]
fn a_bucket_at_aws_is_a_host_only_if_its_name_can_be() {
    let by_host =
        |bucket: &str| matches!(http::at_aws(bucket, "us-east-1").1, UrlStyle::VirtualHost);
    assert!(by_host("a-1"));
    assert!(!["a.b", "Old", "a_b", "ab", "ab-", &"a".repeat(64)].into_iter().any(by_host));
    for (region, url) in [
        ("us-gov-west-1", "https://s3.us-gov-west-1.amazonaws.com"),
        ("cn-north-1", "https://s3.cn-north-1.amazonaws.com.cn"),
        ("eusc-de-east-1", "https://s3.eusc-de-east-1.amazonaws.eu"),
    ] {
        assert_eq!(http::at_aws("abc", region).0, url);
    }
}

#[test]
fn only_a_missing_key_counts_as_nothing() {
    let answers =
        [(404, "NoSuchKey"), (404, "NoSuchBucket"), (403, "Denied"), (301, ""), (200, "")];
    let http = scripted(answers.map(|(status, code)| refusal(status, code)).into());
    assert_eq!(http.get("k", 0..1).unwrap(), None);
    assert_fails(http.get("k", 0..1), Other, "NoSuchBucket");
    assert_fails(http.get("k", 0..1), PermissionDenied, "403");
    assert_fails(http.get("k", 0..1), Other, "Sorry. Its URL needs region=eu-west-1");
    assert_fails(http.get("k", 1..2), Unsupported, "does not read ranges");
}

#[test]
fn a_listing_is_followed_to_its_end_if_it_has_one() {
    let names = |http: Http| http.list("f/").map(|it| it.objects.into_iter().map(|it| it.name));
    let both = names(scripted(vec![page("p/f/one", "more"), page("p/f/two", "")]));
    assert!(both.unwrap().eq(["one", "two"]));
    let short = [vec![page("p/f/one", "more"); 300], vec![page("p/f/two", "")]].concat();
    assert_eq!(names(scripted(short)).unwrap().count(), 301);
    assert_fails(names(scripted(vec![page("p/f/one", "more"); 2560])), Other, "or 2560 pages");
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
    assert_fails(with("b", &"a/".repeat(257), "http://127.0.0.1"), InvalidInput, "under 512");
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
