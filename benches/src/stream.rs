//! The `stream` benchmark: buffers from a function on one node to a function on another, against
//! iperf3 on the same link.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use quickmatch_sdk::{Connection, Message};

use crate::bench::Bench;
use crate::figures::{Bound, Figures};
use crate::iperf;
use crate::options::Options;
use crate::site::{Order, Sites};

const PORT: u16 = 7000;
const BUFFER: usize = 64 << 10;
const METRIC: &str = "mb_per_s";
const COPIED: &str = "user_copied_bytes";
const WORKLOAD: &str = "stream";

pub fn run(options: &Options) -> Result<Figures> {
    let (mut sites, own) = (Sites::start(&Bench::new(options)?)?, std::env::current_exe()?);
    let (server, near): (SocketAddr, _) = (sites.far.ask(&Order::Iperf)?, &sites.near);
    near.deploy("sink", &own, Some((PORT, &["peer", "--", "stream", "sink"])))?;
    near.deploy("source", &own, None)?;
    near.pin("sink", "far")?;
    near.pin("source", "near")?;

    let (bytes, mut rates) = (options.scale(64u64 << 20, 1 << 30), [Vec::new(), Vec::new()]);
    for _ in 0..options.rounds(1, 7) {
        let printed =
            near.run("source", &["peer", "--", "stream", "source", &bytes.to_string()])?;
        rates[0].push(printed.trim().parse()?);
        rates[1].push(iperf::rate(server, bytes)?);
    }
    let mut figures = Figures::default();
    for (system, rates) in ["quickmatch", "iperf3"].into_iter().zip(rates) {
        figures.add_median(WORKLOAD, system, METRIC, &rates);
    }
    let mut copied = 0.0;
    for node in ["near", "far"] {
        let metrics = String::from_utf8(near.client.call_node(node, "GET /v1/metrics")?)?;
        let sample =
            metrics.lines().find(|it| it.starts_with("quickmatch_gateway_user_copied_bytes_total"));
        copied += sample
            .and_then(|it| it.rsplit(' ').next())
            .context("a node has no gateway")?
            .parse::<f64>()?;
    }
    figures.add(WORKLOAD, "quickmatch", COPIED, copied);
    Ok(figures)
}

pub fn table(figures: &Figures) -> String {
    let ratio = figures.over_best(WORKLOAD, "quickmatch", &["iperf3"], METRIC);
    figures.table(&[METRIC, COPIED])
        + &Bound::AtLeast(0.8).judge("quickmatch / iperf3", ratio)
        + &Bound::AtMost(0.0)
            .judge("bytes copied in user space", figures.get(WORKLOAD, "quickmatch", COPIED))
}

/// Each end. The source writes every word, and the sink adds them all up.
pub fn main(role: &[&str]) -> Result<()> {
    match *role {
        ["sink"] => quickmatch_sdk::listen(PORT)?.incoming().try_for_each(|socket| {
            let (connection, mut sum) = (Connection::from(socket?), 0u64);
            while let Some(Message::Buffer(buffer)) = connection.receive()? {
                let words = buffer.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it));
                sum = fold(sum, words.fold(0, u64::wrapping_add));
            }
            Ok(connection.socket().write_all(&sum.to_le_bytes())?)
        }),
        ["source", bytes] => {
            let (connection, bytes) =
                (quickmatch_sdk::connect("sink", PORT)?, bytes.parse::<usize>()?);
            let (began, mut sum, mut word) = (Instant::now(), 0, 0u64);
            for _ in 0..bytes / BUFFER {
                let (mut buffer, mut own) = (connection.buffer(BUFFER)?, 0u64);
                for place in buffer.as_chunks_mut().0 {
                    word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
                    (*place, own) = (word.to_le_bytes(), own.wrapping_add(word));
                }
                sum = fold(sum, own);
                connection.send(buffer).map_err(io::Error::from)?;
            }
            let mut theirs = [0; 8];
            connection.socket().shutdown(Shutdown::Write)?;
            connection.socket().read_exact(&mut theirs)?;
            ensure!(theirs == sum.to_le_bytes(), "the stream arrived wrong");
            Ok(writeln!(io::stdout(), "{}", bytes as f64 / 1e6 / began.elapsed().as_secs_f64())?)
        }
        _ => bail!("this is for the stream benchmark to run"),
    }
}

/// The order of buffers counts.
fn fold(sum: u64, buffer: u64) -> u64 {
    sum.wrapping_mul(0x100_0000_01b3) ^ buffer
}
