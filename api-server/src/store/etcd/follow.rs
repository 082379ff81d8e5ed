//! A watch that outlasts its connections, and etcd's forgetting of old revisions.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::sleep;

use super::client::{Client, MAX_REPLY, parse};
use super::{change, list, number, range, revision_of};
use crate::store::{Change, Revision};

/// The wait before each new connection.
const REST: Duration = Duration::from_millis(200);

pub struct Follower {
    prefix: String,
    /// What the watcher has been told, up to `revision`.
    known: HashMap<String, Revision>,
    revision: Revision,
    watcher: UnboundedSender<Vec<Change>>,
}

impl Follower {
    pub fn new(
        prefix: &str,
        present: &[Change],
        revision: Revision,
        watcher: UnboundedSender<Vec<Change>>,
    ) -> Self {
        let known = present.iter().map(|it| (it.key.clone(), it.revision)).collect();
        Self { prefix: prefix.into(), known, revision, watcher }
    }

    pub async fn run(mut self, client: Arc<Client>) {
        while !self.watcher.is_closed() {
            // The member that it listens to may be the one that has failed another request.
            let mut failures = client.failures.subscribe();
            tokio::select! {
                _ = self.listen(&client) => {}
                _ = failures.changed() => {}
            }
            sleep(REST).await;
        }
    }

    async fn listen(&mut self, client: &Client) -> io::Result<()> {
        let mut request = range(&self.prefix);
        request["start_revision"] = (self.revision.0 + 1).into();
        let (mut body, mut line) =
            (client.open("watch", json!({"create_request": request})).await?, Vec::new());
        while let Some(frame) = body.frame().await.filter(|_| line.len() < MAX_REPLY) {
            let bytes = frame.map_err(io::Error::other)?.into_data().unwrap_or_default();
            for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
                line.extend_from_slice(piece);
                if !piece.ends_with(b"\n") {
                    continue;
                }
                let result = parse(&std::mem::take(&mut line))?["result"].take();
                // That may be only a member that lags, which a read is not.
                if result["created"] == true
                    && revision_of(&result) < self.revision
                    && revision_of(&client.call("kv/range", json!({"key": "AA=="})).await?)
                        < self.revision
                {
                    client.disown();
                    return Ok(());
                }
                if number(&result["compact_revision"]) > 0 || result["canceled"] == true {
                    let (present, revision) = list(client, &self.prefix).await?;
                    self.start_again(present, revision);
                    return Ok(());
                }
                self.hear(&result)?;
            }
        }
        Ok(())
    }

    fn hear(&mut self, result: &Value) -> io::Result<()> {
        let events = result["events"].as_array().into_iter().flatten();
        let changes = events.map(|event| change(&event["kv"], event["type"] == "DELETE"));
        for swap in
            changes.collect::<io::Result<Vec<_>>>()?.chunk_by(|a, b| a.revision == b.revision)
        {
            self.tell(swap.into(), swap[0].revision);
        }
        Ok(())
    }

    /// Tells of the difference between what is known and what is `present`.
    fn start_again(&mut self, present: Vec<Change>, revision: Revision) {
        let mut gone = self.known.clone();
        let mut changes = Vec::from_iter(
            present.into_iter().filter(|it| gone.remove(&it.key) != Some(it.revision)),
        );
        changes.extend(gone.into_keys().map(|key| Change { key, value: None, revision }));
        self.tell(changes, revision);
    }

    fn tell(&mut self, changes: Vec<Change>, revision: Revision) {
        for Change { key, value, revision } in &changes {
            _ = match value {
                Some(_) => self.known.insert(key.clone(), *revision),
                None => self.known.remove(key),
            };
        }
        self.revision = revision;
        _ = self.watcher.send(changes);
    }
}
