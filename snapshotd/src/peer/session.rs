//! Answering the calls on one connection, as far as its grant allows.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use quickmatch_mmtemplate::{Hash, Page, ZERO_PAGE, hash_pages};

use super::grant::Grant;
use super::link::{Link, Patience};
use super::message::{Call, NAMES, Reply, Work, unpack};
use super::stage::{Stage, Window};
use crate::{BATCH, Domain, Manifest, Pages, Progress, Tier};

/// How often a client hears that its call goes on.
const PULSE: Duration = Duration::from_millis(400);

/// How long a client may take over a message, or before the next.
const IDLE: Duration = Duration::from_mins(1);
/// The same with a queue pair, whose READs the server does not see.
const IDLE_PAIRED: Duration = Duration::from_hours(1);

/// A connection that has proved a key.
pub struct Session<'a> {
    link: &'a Link,
    grant: &'a Grant,
    tier: &'a dyn Tier,
    stage: &'a Stage,
    /// Of the call under way. A pulse is sent under this lock, so none follows the last reply.
    progress: Mutex<Option<Arc<Progress>>>,
}

impl<'a> Session<'a> {
    /// Answers calls until the connection fails or ends.
    pub fn run(
        link: &'a Link,
        grant: &'a Grant,
        tier: &'a dyn Tier,
        stage: &'a Stage,
    ) -> io::Result<()> {
        let session = &Self { link, grant, tier, stage, progress: Mutex::default() };
        thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            thread::Builder::new().name("peer-pulse".into()).spawn_scoped(scope, move || {
                while ended.recv_timeout(PULSE) == Err(RecvTimeoutError::Timeout)
                    && session.pulse().is_ok()
                {}
            })?;
            let mut window = None;
            loop {
                session.answer_next(&mut window)?;
            }
        })
    }

    fn pulse(&self) -> io::Result<()> {
        match &*self.progress.lock() {
            Some(progress) => self.send(&Reply::Working(Work::of(progress)), &[]),
            None => Ok(()),
        }
    }

    fn send(&self, reply: &Reply, body: &[u8]) -> io::Result<()> {
        self.link.send(reply, body, Patience::new(IDLE, IDLE))
    }

    fn answer_next(&self, window: &mut Option<Window>) -> io::Result<()> {
        let idle = if window.is_some() { IDLE_PAIRED } else { IDLE };
        let ((domain, call), body) = self.link.receive(Patience::new(idle, idle))?;
        let progress = Arc::<Progress>::default();
        *self.progress.lock() = Some(progress.clone());
        let answer = self
            .permit(&domain, &call)
            .and_then(|()| self.answer(&domain, call, &body, window, &progress));
        *self.progress.lock() = None;
        let (reply, body) = answer.unwrap_or_else(|error| (Reply::failed(&error), Vec::new()));
        self.send(&reply, &body)
    }

    /// Every call passes through here.
    fn permit(&self, domain: &Domain, call: &Call) -> io::Result<()> {
        let denied = |why: String| Err(io::Error::new(ErrorKind::PermissionDenied, why));
        let excess = |most| Err(io::Error::other(format!("a call names at most {most} pages")));
        if !self.grant.covers(domain) {
            return denied(format!("this key is not entitled to the domain {domain}"));
        }
        match call {
            Call::Receive(..) | Call::Remove(_) | Call::Collect if !self.grant.may_write => {
                denied("this key may only read".into())
            }
            Call::Holds(hashes) | Call::Read(hashes) if hashes.len() > BATCH => excess(BATCH),
            Call::Stage { hot, .. } if hot.len() > Manifest::MAX_FUNCTION_HOT_PAGES => {
                excess(Manifest::MAX_FUNCTION_HOT_PAGES)
            }
            _ => Ok(()),
        }
    }

    fn answer(
        &self,
        domain: &Domain,
        call: Call,
        body: &[u8],
        window: &mut Option<Window>,
        progress: &Progress,
    ) -> io::Result<(Reply, Vec<u8>)> {
        let reply = match call {
            Call::Holds(hashes) => Reply::Found(self.tier.holds(domain, &hashes)?),
            Call::Read(hashes) => {
                let mut pages = vec![ZERO_PAGE; hashes.len()];
                let found = self.tier.read(domain, &hashes, &mut pages)?;
                let mut is_found = found.iter();
                pages.retain(|_| is_found.next() == Some(&true));
                return Ok((Reply::Found(found), pages.into_flattened()));
            }
            Call::Names { after } => {
                let names = self.tier.names(domain)?.into_iter();
                let rest = names.filter(|name| Some(name) > after.as_ref());
                Reply::Names(rest.take(NAMES).collect())
            }
            Call::Manifest(name) => match self.tier.manifest(domain, &name)? {
                Some(manifest) => return Ok((Reply::Exists(true), manifest.encode()?)),
                None => Reply::Exists(false),
            },
            Call::Receive(name, clash) => {
                let mut manifest = Manifest::decode(body)?;
                // Every domain trusts the public pool to be the operator's.
                for entry in manifest.parts.values_mut() {
                    entry.public &= self.grant.covers_all();
                }
                progress.expect(manifest.bytes());
                let source = Client { session: self, turn: Mutex::new(()) };
                self.tier.receive(domain, &name, clash, &manifest, &source, progress)?;
                self.pulse()?;
                Reply::Exists(true)
            }
            Call::Remove(name) => Reply::Exists(self.tier.remove(domain, &name)?),
            Call::Collect => {
                let done = self.tier.collect(domain, progress)?;
                self.pulse()?;
                Reply::Collected { freed_bytes: done.freed_bytes, kept_bytes: done.kept_bytes }
            }
            Call::Pair(theirs) => {
                let opened = self.stage.open(self.link.socket(), domain, &theirs)?;
                Reply::Paired(window.insert(opened).endpoint())
            }
            Call::Stage { blob, hot } => {
                let window = window.as_ref().filter(|window| window.domain() == domain);
                let window = window.ok_or_else(|| io::Error::other("there is no queue pair"))?;
                let (remote, tags) = self.stage.show(window, self.tier, blob, &hot)?;
                return Ok((Reply::Staged(remote), tags.into_flattened()));
            }
        };
        Ok((reply, Vec::new()))
    }
}

/// The pages of a client that is pushing a template.
struct Client<'a> {
    session: &'a Session<'a>,
    /// A tier may ask from several threads.
    turn: Mutex<()>,
}

impl Pages for Client<'_> {
    fn read(&self, hashes: &[Hash], pages: &mut [Page]) -> io::Result<()> {
        let turn = self.turn.lock();
        self.session.send(&Reply::Wants(hashes.into()), &[])?;
        let ((), body) = self.session.link.receive(Patience::new(IDLE, IDLE))?;
        drop(turn);
        pages.copy_from_slice(unpack(&body, pages.len())?);
        if hash_pages(pages) != hashes {
            let why = "a page that was pushed does not match its hash";
            return Err(io::Error::new(ErrorKind::InvalidData, why));
        }
        Ok(())
    }
}
