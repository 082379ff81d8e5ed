//! The shop's customers. Each has a connection, and asks for a page as soon as it has checked the last.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::figures::{micros, percentile};
use crate::http::parse_response;

const CUSTOMERS: u64 = 64;

/// Longer than starting every service should take.
const PATIENCE: Duration = Duration::from_secs(600);

/// A page, its weight in Online Boutique's own load, what follows its user, and what it must say.
const CHAINS: [(&str, usize, &str, &str); 6] = [
    ("home", 1, "", "Tinderbox</a> 14.50 USD"),
    ("currency", 2, "EUR", "Tinderbox</a> 13.34 EUR"),
    ("product", 10, "2", "<p>38.99 USD"),
    ("add", 2, "6", "Enamel mug at 8.50 USD"),
    ("cart", 3, "", "With shipping"),
    ("checkout", 1, "4242424242424242", "your receipt is 4242"),
];

struct Customer {
    user: u64,
    stream: TcpStream,
    received: Vec<u8>,
}

/// Gives the pages a second, and their p95 in microseconds. The clock starts once every customer has
/// had a page, and the first has had them all.
pub fn apply(front: SocketAddr, length: Duration, seed: u64) -> Result<[f64; 2]> {
    let run = async {
        let mut customers = Vec::new();
        for user in 0..CUSTOMERS {
            let mut customer =
                Customer { user, stream: TcpStream::connect(front).await?, received: Vec::new() };
            customer.stream.set_nodelay(true)?;
            for chain in if user == 0 { 0..CHAINS.len() } else { 4..5 } {
                customer.visit(chain).await?;
            }
            customers.push(customer);
        }
        let began = Instant::now();
        let tasks =
            JoinSet::from_iter(customers.into_iter().map(|it| it.shop(began + length, seed)));
        let latencies = tasks.join_all().await.into_iter().collect::<Result<Vec<_>>>()?.concat();
        Ok([latencies.len() as f64 / began.elapsed().as_secs_f64(), percentile(latencies, 95)])
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { timeout(PATIENCE, run).await.context("the shop has stalled")? })
}

impl Customer {
    async fn shop(mut self, until: Instant, seed: u64) -> Result<Vec<f64>> {
        let lots = Vec::from_iter((0..CHAINS.len()).flat_map(|chain| vec![chain; CHAINS[chain].1]));
        let (mut draw, mut latencies) =
            (fastrand::Rng::with_seed(seed * CUSTOMERS + self.user), Vec::new());
        while latencies.is_empty() || Instant::now() < until {
            let sent = Instant::now();
            self.visit(lots[draw.usize(..lots.len())]).await?;
            latencies.push(micros(sent.elapsed()));
        }
        Ok(latencies)
    }

    async fn visit(&mut self, chain: usize) -> Result<()> {
        let ((page, _, argument, expected), user) = (CHAINS[chain], self.user);
        self.stream
            .write_all(
                format!("GET /{page}/u{user:02}/{argument} HTTP/1.1\r\nHost: shop\r\n\r\n")
                    .as_bytes(),
            )
            .await?;
        self.received.clear();
        loop {
            self.received.reserve(4096);
            ensure!(self.stream.read_buf(&mut self.received).await? > 0, "the shop hung up");
            if let Some((response, _)) = parse_response(&self.received)? {
                let body = String::from_utf8_lossy(&response.body);
                let is_right = response.line == 200
                    && body.contains(expected)
                    && body.contains(&format!("u{user:02}"));
                ensure!(is_right, "the page {page} is wrong: {body}");
                return Ok(());
            }
        }
    }
}
