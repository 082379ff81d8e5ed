//! Who sent a request: a bearer token, or a SigV4 signature.

use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use jiff::Timestamp;

use super::sigv4::{self, Signature};
use crate::error::{ApiError, Kind};
use crate::tenants::{Holder, Tenants};

/// What is left to check once the headers have passed: for a token, nothing.
#[must_use]
pub struct Proof<'a>(Option<Signature<'a>>);

/// Checks all that can be checked without the body.
pub fn begin<'a>(
    tenants: &Tenants,
    request: &'a Parts,
    now: Timestamp,
) -> Result<(Holder, Proof<'a>), ApiError> {
    let header = request
        .headers
        .get(AUTHORIZATION)
        .ok_or_else(|| Kind::MissingAuthenticationToken.because("Missing Authentication Token"))?;
    let unknown = || {
        Kind::UnrecognizedClient.because("The security token included in the request is invalid.")
    };
    match header.to_str().unwrap_or_default().split_once(' ') {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("Bearer") => {
            Ok((tenants.with_token(token.trim(), now).ok_or_else(unknown)?, Proof(None)))
        }
        Some((sigv4::ALGORITHM, fields)) => {
            let claim = sigv4::Claim::parse(fields)?;
            let holder = tenants.with_key_id(claim.access_key_id, now).ok_or_else(unknown)?;
            let signature = claim.begin(holder.key().secret_access_key.clone(), request, now)?;
            Ok((holder, Proof(Some(signature))))
        }
        _ => Err(Kind::IncompleteSignature
            .because(format!("Authorization must be Bearer or {}", sigv4::ALGORITHM))),
    }
}

impl Proof<'_> {
    /// Whether the sender is known already. All that may be left is to compare the body with the
    /// hash that `request` declares.
    pub fn is_settled(&self, request: &Parts) -> bool {
        self.0.is_none() || sigv4::declared_hash(&request.headers).is_some()
    }

    /// Checks that `body` is the one that the sender vouched for.
    pub fn finish(self, body: &[u8]) -> Result<(), ApiError> {
        self.0.map_or(Ok(()), |signature| signature.finish(body))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, LazyLock};

    use axum::http::Request;
    use jiff::SignedDuration;
    use proptest::prelude::*;

    use super::*;
    use crate::account::{Account, Key};
    use crate::store::Embedded;

    /// Requests as botocore signed them at [`signed_at`], for [`TENANTS`]. The last declares the
    /// hash of its body, as the JavaScript SDK does.
    const SIGNED: [&str; 3] = [
        "GET /2015-03-31/functions/?MaxItems=2&Marker=a%20b%2F~&Marker-2=\n\
         host: 127.0.0.1:9000\n\
         x-amz-date: 20260102T030405Z\n\
         authorization: AWS4-HMAC-SHA256 Credential=KEY/20260102/eu-west-1/lambda/aws4_request, \
         SignedHeaders=host;x-amz-date, \
         Signature=869f753ea20d8b8914da8d757148c88bf5838b1d4f4a78411c625a4aa6d4a849\n\n",
        "POST /2015-03-31/functions/arn%3Aaws%3Alambda%3Aus-east-1%3A000000000000%3Afunction%3Af\
         /invocations?Qualifier=%24LATEST\n\
         host: 127.0.0.1:9000\n\
         x-amz-log-type: Tail\n\
         x-note: two   words\n\
         x-amz-date: 20260102T030405Z\n\
         authorization: AWS4-HMAC-SHA256 Credential=KEY/20260102/us-east-1/lambda/aws4_request, \
         SignedHeaders=host;x-amz-date;x-amz-log-type;x-note, \
         Signature=b7d25d989656c7eb64972fce2cc0220a089d041a897f29a9452d3140ffb08fbc\n\n{\"a\":1}",
        "POST /\n\
         host: 127.0.0.1:9000\n\
         x-amz-content-sha256: 44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a\n\
         x-amz-date: 20260102T030405Z\n\
         authorization: AWS4-HMAC-SHA256 Credential=KEY/20260102/us-east-1/lambda/aws4_request, \
         SignedHeaders=host;x-amz-content-sha256;x-amz-date, \
         Signature=30bb2f4e54880835ee86f879a7aa1e9f7f138fad1ab004e55b2eac8173d76148\n\n{}",
    ];

    static TENANTS: LazyLock<Arc<Tenants>> = LazyLock::new(|| {
        let [access_key_id, secret_access_key, token] = ["KEY", "secret", "token"].map(Into::into);
        let keys = vec![Key { access_key_id, secret_access_key, token, expires_at: None }];
        let (dir, runtime) =
            (tempfile::tempdir().unwrap(), tokio::runtime::Runtime::new().unwrap());
        runtime.block_on(async {
            let store = Arc::new(Embedded::open(&dir.path().join("store")).unwrap());
            let tenants =
                Tenants::open(store, Default::default(), dir.path().join("key")).await.unwrap();
            tenants
                .add(Account { keys, ..Account::generate(None, "a".into()).unwrap() })
                .await
                .unwrap();
            tenants
        })
    });

    fn signed_at() -> Timestamp {
        "2026-01-02T03:04:05Z".parse().unwrap()
    }

    fn parse(text: &str) -> Option<(Parts, &str)> {
        let (head, body) = text.split_once("\n\n")?;
        let mut lines = head.lines();
        let (method, uri) = lines.next()?.split_once(' ')?;
        let mut request = Request::builder().method(method).uri(uri);
        for line in lines {
            let (name, value) = line.split_once(": ")?;
            request = request.header(name, value);
        }
        Some((request.body(()).ok()?.into_parts().0, body))
    }

    fn check(text: &str, now: Timestamp) -> Result<(), Kind> {
        let (parts, body) = parse(text).ok_or(Kind::Validation)?;
        let checked =
            begin(&TENANTS, &parts, now).and_then(|(_, proof)| proof.finish(body.as_bytes()));
        checked.map_err(|error| error.kind)
    }

    #[test]
    fn botocores_signatures_hold_for_fifteen_minutes_either_way() {
        for (seconds, holds) in [(-901, false), (-900, true), (0, true), (900, true), (901, false)]
        {
            for text in SIGNED {
                let checked = check(text, signed_at() + SignedDuration::from_secs(seconds));
                assert_eq!(checked, if holds { Ok(()) } else { Err(Kind::InvalidSignature) });
            }
        }
    }

    #[test]
    fn what_the_headers_give_away_is_refused_before_the_body_is_read() {
        for (text, kind) in [
            (SIGNED[1].replace("KEY", "OTHER"), Kind::UnrecognizedClient),
            (SIGNED[1].replace("/lambda/", "/s3/"), Kind::InvalidSignature),
            (SIGNED[1].replace("/lambda/", "/sts/"), Kind::InvalidSignature),
            (SIGNED[1].replace("=host;", "="), Kind::IncompleteSignature),
            (SIGNED[2].replace("30bb", "30bc"), Kind::InvalidSignature),
        ] {
            let (parts, _) = parse(&text).unwrap();
            assert_eq!(begin(&TENANTS, &parts, signed_at()).err().unwrap().kind, kind);
        }
    }

    #[test]
    fn an_amazon_header_that_was_not_signed_is_refused() {
        let text = SIGNED[1].replace("x-note: ", "x-amz-client-context: e30=\nx-note: ");
        assert_eq!(check(&text, signed_at()), Err(Kind::IncompleteSignature));
    }

    #[test]
    fn only_the_whole_token_is_accepted() {
        for (header, expected) in [
            ("authorization: Bearer token", Ok(())),
            ("authorization: bearer token", Ok(())),
            ("authorization: Bearer toke", Err(Kind::UnrecognizedClient)),
            ("authorization: Bearer ", Err(Kind::UnrecognizedClient)),
            ("authorization: Basic token", Err(Kind::IncompleteSignature)),
            ("x-token: token", Err(Kind::MissingAuthenticationToken)),
        ] {
            assert_eq!(check(&format!("GET /\n{header}\n\n"), signed_at()), expected, "{header}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn changing_any_character_of_a_signed_request_spoils_it(
            text in prop::sample::select(&SIGNED),
            at: prop::sample::Index,
            with in "[0-9a-z/;=%é]",
        ) {
            let at = at.index(text.len());
            let changed = [&text[..at], &with, &text[at + 1..]].concat();
            // Hexadecimal has two cases.
            prop_assume!(!changed.eq_ignore_ascii_case(text));
            prop_assert!(check(&changed, signed_at()).is_err(), "{changed}");
        }
    }
}
