//! Greets its caller, and shows which instance answered.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lambda_runtime::{BoxFuture, Error, LambdaEvent, Runtime, SnapStartResource, service_fn};
use serde_json::{Value, json};

#[derive(Default)]
struct Instance {
    id: AtomicU64,
    calls: AtomicU64,
}

impl SnapStartResource for Instance {
    /// Every instance is a clone of one template, so what must be unique is drawn here.
    fn after_restore(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async {
            let mut id = [0; 8];
            File::open("/dev/urandom")?.read_exact(&mut id)?;
            self.id.store(u64::from_ne_bytes(id), Relaxed);
            Ok(())
        })
    }
}

impl Instance {
    async fn greet(&self, event: LambdaEvent<Value>) -> Result<Value, Error> {
        let name = match event.payload.get("name") {
            Some(name) => name.as_str().ok_or("name must be a string")?,
            None => "world",
        };
        Ok(json!({
            "message": format!("Hello, {name}!"),
            "instance": format!("{:016x}", self.id.load(Relaxed)),
            "calls": self.calls.fetch_add(1, Relaxed) + 1,
        }))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let instance = Arc::new(Instance::default());
    Runtime::new(service_fn(|event| instance.greet(event)))
        .register_snapstart_resource(instance.clone())
        .run()
        .await
}
