//! The URLs that the server gives out: of functions, and of code.

use std::io;

use base64::prelude::*;
use hmac::{Hmac, Mac};
use jiff::Timestamp;
use sha2::Sha256;

use crate::account::random;
use crate::code::Blob;

/// How long a link to code is good for. It is Lambda's.
const LIFE_S: i64 = 600;

pub struct Links {
    /// The server's own URL.
    endpoint: String,
    /// The domain under which each function URL has a host name of its own.
    domain: Option<String>,
    /// It signs links to code.
    secret: [u8; 32],
}

impl Links {
    pub fn new(endpoint: String, domain: Option<String>) -> io::Result<Self> {
        Ok(Self { endpoint, domain: domain.map(|it| it.to_ascii_lowercase()), secret: random()? })
    }

    /// With a `secret` that outlasts it.
    pub fn signed_by(self, secret: [u8; 32]) -> Self {
        Self { secret, ..self }
    }

    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    /// The function URL that has this id.
    pub fn function(&self, id: &str) -> String {
        let (scheme, authority) = self.endpoint.split_once("://").unwrap_or_default();
        let port = &authority[without_port(authority).len()..];
        match &self.domain {
            Some(domain) => format!("{scheme}://{id}.{domain}{port}/"),
            None => format!("{}/url/{id}/", self.endpoint),
        }
    }

    /// If a request is to a function URL, that one's id and the rest of the path.
    pub fn visit<'a>(&self, host: &str, path: &'a str) -> Option<(String, &'a str)> {
        let Some(domain) = &self.domain else {
            let rest = path.strip_prefix("/url/")?;
            let (id, path) = rest.find('/').map_or((rest, "/"), |at| rest.split_at(at));
            return Some((id.into(), path));
        };
        let (id, parent) = without_port(host).split_once('.')?;
        let is_id = id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        (is_id && parent.eq_ignore_ascii_case(domain)).then(|| (id.to_ascii_lowercase(), path))
    }

    /// A link with which anyone can download a domain's `blob`, for a while.
    pub fn code(&self, domain: &str, blob: &Blob, now: Timestamp) -> String {
        let claim = serde_json::json!([domain, blob, now.as_second() + LIFE_S]).to_string();
        let ticket =
            [&self.mac(claim.as_bytes()).finalize().into_bytes(), claim.as_bytes()].concat();
        format!("{}/code/{}", self.endpoint, BASE64_URL_SAFE_NO_PAD.encode(ticket))
    }

    /// What the last part of such a link is good for.
    pub fn redeem(&self, ticket: &str, now: Timestamp) -> Option<(String, Blob)> {
        let ticket = BASE64_URL_SAFE_NO_PAD.decode(ticket).ok()?;
        let (signature, claim) = ticket.split_at_checked(32)?;
        self.mac(claim).verify_slice(signature).ok()?;
        let (domain, blob, end): (_, _, i64) = serde_json::from_slice(claim).ok()?;
        (now.as_second() < end).then_some((domain, blob))
    }

    fn mac(&self, claim: &[u8]) -> Hmac<Sha256> {
        Hmac::<Sha256>::new_from_slice(&self.secret)
            .expect("HMAC takes any key")
            .chain_update(claim)
    }
}

fn without_port(authority: &str) -> &str {
    let host = authority.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    host.map_or(authority, |(host, _)| host)
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use proptest::prelude::*;

    use super::*;

    const BLOB: Blob = Blob { sha256: [7; 32], size: 9 };

    fn ticket(links: &Links) -> String {
        links.code("a", &BLOB, Timestamp::UNIX_EPOCH).rsplit('/').next().unwrap().into()
    }

    #[test]
    fn a_link_to_code_lasts_ten_minutes() {
        let links = Links::new("http://host".into(), None).unwrap();
        let at = |seconds| Timestamp::UNIX_EPOCH + SignedDuration::from_secs(seconds);
        assert_eq!(links.redeem(&ticket(&links), at(599)), Some(("a".into(), BLOB)));
        assert_eq!(links.redeem(&ticket(&links), at(600)), None);
    }

    #[test]
    fn with_a_domain_a_function_shares_no_origin() {
        let (links, id) =
            (Links::new("https://[::1]:9".into(), Some("Fn.test".into())).unwrap(), "a".repeat(32));
        assert_eq!(links.function(&id), format!("https://{id}.fn.test:9/"));
        assert_eq!(links.visit(&format!("{id}.FN.test:9"), "/x"), Some((id.clone(), "/x")));
        assert_eq!(links.visit("api.fn.test", &format!("/url/{id}/")), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_changed_ticket_is_good_for_nothing(at: prop::sample::Index, with in "[a-zA-Z0-9_-]") {
            let links = Links::new("http://host".into(), None).unwrap();
            let (good, mut changed) = (ticket(&links), ticket(&links));
            let at = at.index(good.len());
            changed.replace_range(at..=at, &with);
            prop_assert_eq!(links.redeem(&changed, Timestamp::UNIX_EPOCH).is_some(), changed == good);
        }
    }
}
