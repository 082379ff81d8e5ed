//! Calls between services, in the form of HTTP/1.1, so that a browser or a proxy can take part.
//!
//! A call has an `X-Id`, which its answer repeats. So many can share a connection, in any order.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::pin::Pin;
use std::rc::Rc;
use std::{env, io, net};

use httparse::{EMPTY_HEADER, Header, Status};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use crate::PORT;
use crate::wire::Wire;

/// The most calls that one connection may have under way.
const MAX_CALLS: usize = 4096;

/// The most bytes of answers that its caller may leave unread.
const MAX_BACKLOG: usize = 16 << 20;

/// A body, or why there is none.
pub type Answer = Result<String, String>;

/// What a service makes of a call. One that calls no other needs no task.
pub enum Reply {
    Now(Answer),
    Later(Pin<Box<dyn Future<Output = Answer>>>),
}

/// The services that this one calls.
pub struct Peers {
    /// With none, they are functions.
    addresses: Option<HashMap<String, String>>,
    width: u64,
    links: RefCell<BTreeMap<(u64, &'static str), Rc<Link>>>,
    last_id: Cell<u64>,
}

struct Link {
    wire: Wire,
    /// Absent once the connection has ended.
    waiting: RefCell<Option<BTreeMap<u64, oneshot::Sender<Answer>>>>,
}

pub async fn serve(
    listener: net::TcpListener,
    answer: impl Fn(&str) -> Reply + Clone + 'static,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let (listener, is_shared) =
        (TcpListener::from_std(listener)?, env::var_os("SHOP_LISTEN").is_none());
    loop {
        let (wire, answer) = (
            Rc::new(Wire::new(listener.accept().await?.0.into_std()?, is_shared)?),
            answer.clone(),
        );
        spawn_local(async move {
            let parse_one = |bytes: &[u8]| {
                let mut headers = [EMPTY_HEADER; 32];
                let mut request = httparse::Request::new(&mut headers);
                let has_room =
                    Rc::strong_count(&wire) <= MAX_CALLS && wire.backlog() <= MAX_BACKLOG;
                let Status::Complete(len) = request.parse(bytes).ok().filter(|_| has_room)? else {
                    return Some(0);
                };
                let id = number(request.headers, "x-id");
                match answer(request.path?) {
                    Reply::Now(answer) => respond(&wire, id, answer),
                    Reply::Later(answer) => {
                        let wire = wire.clone();
                        spawn_local(async move { respond(&wire, id, answer.await) });
                    }
                }
                Some(len)
            };
            wire.run(|bytes| parse_all(bytes, parse_one)).await
        });
    }
}

fn respond(wire: &Wire, id: u64, answer: Answer) {
    let (status, body) = answer.map_or_else(|why| ("400 Bad Request", why), |it| ("200 OK", it));
    let len = body.len();
    wire.queue(format_args!(
        "HTTP/1.1 {status}\r\nX-Id: {id}\r\nContent-Length: {len}\r\n\r\n{body}"
    ));
}

impl Peers {
    pub fn from_environment() -> Self {
        let list = |text: String| {
            text.split(',')
                .filter_map(|it| it.split_once('='))
                .map(|it| (it.0.into(), it.1.into()))
                .collect()
        };
        let width =
            env::var("SHOP_CONNECTIONS").ok().and_then(|it| it.parse().ok()).unwrap_or(1).max(1);
        Self {
            addresses: env::var("SHOP_PEERS").ok().map(list),
            width,
            links: RefCell::default(),
            last_id: 0.into(),
        }
    }

    pub async fn call(&self, service: &'static str, path: &str) -> Answer {
        let (id, (answer, answered)) =
            (self.last_id.replace(self.last_id.get() + 1), oneshot::channel());
        let link =
            self.link(service, id % self.width).map_err(|error| format!("{service}: {error}"))?;
        link.waiting.borrow_mut().as_mut().map(|waiting| waiting.insert(id, answer));
        link.wire.queue(format_args!("GET /{path} HTTP/1.1\r\nHost: shop\r\nX-Id: {id}\r\n\r\n"));
        answered.await.unwrap_or_else(|_| Err(format!("{service} has gone")))
    }

    /// To make one waits for the callee to start. No service calls its caller, so that is safe.
    fn link(&self, service: &'static str, lane: u64) -> io::Result<Rc<Link>> {
        let mut links = self.links.borrow_mut();
        if let Some(link) = links.get(&(lane, service)).filter(|it| it.waiting.borrow().is_some()) {
            return Ok(link.clone());
        }
        let socket = match &self.addresses {
            Some(addresses) => {
                net::TcpStream::connect(addresses.get(service).ok_or(io::ErrorKind::NotFound)?)?
            }
            None => {
                quickmatch_sdk::connect(&format!("shop-{service}"), PORT)?.socket().try_clone()?
            }
        };
        let link = Rc::new(Link {
            wire: Wire::new(socket, self.addresses.is_none())?,
            waiting: Some(BTreeMap::new()).into(),
        });
        links.insert((lane, service), link.clone());
        let own = link.clone();
        spawn_local(async move {
            _ = own.wire.run(|bytes| parse_all(bytes, |it| own.hear(it))).await;
            own.waiting.take();
        });
        Ok(link)
    }
}

impl Link {
    fn hear(&self, bytes: &[u8]) -> Option<usize> {
        let mut headers = [EMPTY_HEADER; 16];
        let mut response = httparse::Response::new(&mut headers);
        let Status::Complete(head) = response.parse(bytes).ok()? else { return Some(0) };
        let Some(body) = bytes[head..].get(..number(response.headers, "content-length") as usize)
        else {
            return Some(0);
        };
        let (text, id) = (str::from_utf8(body).ok()?.into(), number(response.headers, "x-id"));
        _ = self.waiting.borrow_mut().as_mut()?.remove(&id)?.send(if response.code? == 200 {
            Ok(text)
        } else {
            Err(text)
        });
        Some(head + body.len())
    }
}

/// `one` gives the length of the first message, zero if it has not all come, or `None` if it is bad.
fn parse_all(bytes: &[u8], one: impl Fn(&[u8]) -> Option<usize>) -> io::Result<usize> {
    let mut used = 0;
    while let len @ 1.. = one(&bytes[used..]).ok_or(io::ErrorKind::InvalidData)? {
        used += len;
    }
    Ok(used)
}

fn number(headers: &[Header], name: &str) -> u64 {
    let header = headers.iter().find(|it| it.name.eq_ignore_ascii_case(name));
    header.and_then(|it| str::from_utf8(it.value).ok()?.parse().ok()).unwrap_or(0)
}
