//! A backend whose instances do as each event says, when the test says.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use quickmatch_api_server::backend::*;
use serde_json::json;
use tokio::sync::Semaphore;

/// What the test can see and pull.
pub struct Strings {
    /// Initialisations and events that hold wait here.
    pub gate: Semaphore,
    pub specs: Mutex<Vec<Spec>>,
    pub alive: AtomicUsize,
    pub handled: AtomicUsize,
    /// Instances with a pid up to this are dead, though they do not look it.
    pub killed: AtomicU32,
    last_pid: AtomicU32,
}

#[derive(Clone)]
pub struct Puppet(pub Arc<Strings>);

struct PuppetInstance {
    strings: Arc<Strings>,
    pid: u32,
    /// Requests since it was started or rewound.
    served: u32,
    lagging: bool,
}

impl Puppet {
    pub fn new() -> Self {
        let (specs, alive, handled, killed, last_pid) = Default::default();
        Self(Arc::new(Strings { gate: Semaphore::new(0), specs, alive, handled, killed, last_pid }))
    }
}

impl Strings {
    async fn hold(&self) {
        self.gate.acquire().await.unwrap().forget();
    }
}

#[async_trait]
impl Backend for Puppet {
    async fn prepare(&self, spec: &Spec, log: &mut Log) -> Result<Arc<dyn Template>, PrepareError> {
        assert!(spec.code_image.is_file() && spec.runtime_image.is_file());
        self.0.specs.lock().push(spec.clone());
        log.push(b"importing\n");
        match spec.env.iter().find_map(|pair| pair.strip_prefix("_HANDLER=")).unwrap() {
            "hold" => self.0.hold().await,
            "raise" => return Err(PrepareError::Init(r#"{"errorType":"ImportError"}"#.into())),
            "unlucky" => return Err(io::Error::other("no room").into()),
            _ => {}
        }
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl Template for Puppet {
    async fn start(self: Arc<Self>) -> io::Result<Box<dyn Instance>> {
        self.0.alive.fetch_add(1, SeqCst);
        let pid = self.0.last_pid.fetch_add(1, SeqCst) + 1;
        Ok(Box::new(PuppetInstance { strings: self.0.clone(), pid, served: 0, lagging: false }))
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        vec![("starts", self.0.last_pid.load(SeqCst).into())]
    }
}

#[async_trait]
impl Instance for PuppetInstance {
    async fn invoke(&mut self, invocation: &Invocation<'_>, log: &mut Log) -> Result<Reply, Ended> {
        assert!(!self.lagging, "invoked before it was ready");
        if self.pid <= self.strings.killed.load(SeqCst) {
            return Err(Ended::Undelivered(io::ErrorKind::BrokenPipe.into()));
        }
        self.strings.handled.fetch_add(1, SeqCst);
        self.served += 1;
        log.push(b"handling");
        match invocation.payload {
            br#""hold""# => self.strings.hold().await,
            br#""lag""# => self.lagging = true,
            br#""die""# => return Err(Ended::Lost(io::ErrorKind::UnexpectedEof.into())),
            _ => {}
        }
        let body = json!({
            "served": self.served,
            "last": invocation.last,
            "arn": invocation.function_arn,
            "context": invocation.client_context,
        });
        Ok(Reply { outcome: Outcome::Result, body: body.to_string().into(), peak_mib: 7 })
    }

    async fn ready(&mut self, _: &mut Log) -> Result<(), Ended> {
        if self.lagging {
            self.strings.hold().await;
            self.lagging = false;
        }
        Ok(())
    }

    fn rewind(&mut self) -> io::Result<()> {
        self.served = 0;
        Ok(())
    }

    fn freeze(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn is_alive(&mut self) -> bool {
        true
    }

    fn pid(&self) -> u32 {
        self.pid
    }
}

impl Drop for PuppetInstance {
    fn drop(&mut self) {
        self.strings.alive.fetch_sub(1, SeqCst);
    }
}
