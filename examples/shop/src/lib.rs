//! A shop of ten services, after the shape of Google's Online Boutique.
//!
//! ```text
//! frontend ─┬─▶ checkout ───────▶ cart, catalog, currency, shipping, payment, email
//!           ├─▶ recommendation ─▶ catalog
//!           └─▶ ads, cart, catalog, currency, shipping
//! ```
//!
//! As functions they pass the SDK's buffers, wherever each runs. They also run as host processes,
//! for comparison:
//!
//! | Variable | Holds |
//! |---|---|
//! | `SHOP_LISTEN` | The service's own address |
//! | `SHOP_PEERS` | `NAME=ADDRESS` for each that it calls, between commas |
//! | `SHOP_CONNECTIONS` | How many connections it has to each. By default, one |

mod backends;
mod pages;
mod rpc;
mod wire;

use std::rc::Rc;
use std::{env, io};

use crate::rpc::{Answer, Peers, Reply};

/// Where each listens as a function.
pub const PORT: u16 = 8080;

/// The first three are those that call others. As a function, each has `shop-` before its name.
pub const SERVICES: [&str; 10] = [
    "frontend",
    "checkout",
    "recommendation",
    "ads",
    "cart",
    "catalog",
    "currency",
    "email",
    "payment",
    "shipping",
];

/// What one service has.
struct Shop {
    peers: Peers,
    carts: backends::Carts,
}

/// Runs one of [`SERVICES`] for ever.
pub fn run(service: &str) -> io::Result<()> {
    let unknown =
        || io::Error::other(format!("a service is one of {SERVICES:?}, unlike {service:?}"));
    let service = SERVICES.into_iter().find(|&it| it == service).ok_or_else(unknown)?;
    let listener = match env::var("SHOP_LISTEN") {
        Ok(address) => std::net::TcpListener::bind(address),
        Err(_) => quickmatch_sdk::listen(PORT),
    }?;
    let shop = Rc::new(Shop { peers: Peers::from_environment(), carts: Default::default() });
    let answer = move |path: &str| shop.answer(service, path);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, rpc::serve(listener, answer))
}

impl Shop {
    fn answer(self: &Rc<Self>, service: &str, path: &str) -> Reply {
        // Each may end up in a page, or in another service's path.
        let is_plain = |it: &str| it.len() <= 32 && it.bytes().all(|it| it.is_ascii_alphanumeric());
        if !path.split('/').all(is_plain) {
            return Reply::Now(Err("a path has only short words of letters and digits".into()));
        }
        match service {
            "frontend" => self.later(path, Self::page),
            "checkout" => self.later(path, Self::order),
            "recommendation" => self.later(path, Self::recommend),
            "cart" => Reply::Now(self.carts.answer(&words(path))),
            _ => Reply::Now(backends::answer(service, &words(path))),
        }
    }

    /// For a service that calls others.
    fn later(
        self: &Rc<Self>,
        path: &str,
        service: impl AsyncFnOnce(&Self, &[&str]) -> Answer + 'static,
    ) -> Reply {
        let (shop, path) = (self.clone(), path.to_owned());
        Reply::Later(Box::pin(async move { service(&shop, &words(&path)).await }))
    }
}

fn words(path: &str) -> Vec<&str> {
    path.split('/').filter(|it| !it.is_empty()).collect()
}
