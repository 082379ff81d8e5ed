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
    /// How many members in a row have given it no watch. Other requests may be going to a sound one.
    misses: usize,
}

impl Follower {
    pub fn new(
        prefix: &str,
        present: &[Change],
        revision: Revision,
        watcher: UnboundedSender<Vec<Change>>,
    ) -> Self {
        let known = present.iter().map(|it| (it.key.clone(), it.revision)).collect();
        Self { prefix: prefix.into(), known, revision, watcher, misses: 0 }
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
        // Not the next: before 3.4.36 and 3.5.18, a watch that begins at the very revision of a
        // compaction silently lacks that revision's deletions.
        request["start_revision"] = self.revision.0.into();
        let watch = client.open("watch", json!({"create_request": request}), self.misses);
        self.misses += 1;
        let (mut body, mut line) = (watch.await?, Vec::new());
        while let Some(frame) = body.frame().await.filter(|_| line.len() < MAX_REPLY) {
            let bytes = frame.map_err(io::Error::other)?.into_data().unwrap_or_default();
            for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
                line.extend_from_slice(piece);
                if !piece.ends_with(b"\n") {
                    continue;
                }
                let result = parse(&std::mem::take(&mut line))?["result"].take();
                self.misses = 0;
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
        let mut changes = changes.collect::<io::Result<Vec<_>>>()?;
        changes.retain(|it| it.revision > self.revision);
        for swap in changes.chunk_by(|a, b| a.revision == b.revision) {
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

#[cfg(test)]
mod tests {
    use axum::Router;
    use axum::http::StatusCode;
    use tokio::sync::{mpsc, watch};

    use super::super::{EtcdSettings, encode};
    use super::*;
    use crate::listener::{accept, bind};

    /// The URL of a member that always gives this answer.
    async fn member(status: StatusCode, body: String, stop: &watch::Sender<bool>) -> String {
        let listener = bind(([127, 0, 0, 1], 0).into()).await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let router = Router::new().fallback((status, body));
        tokio::spawn(accept(listener, None, router, stop.subscribe()));
        url
    }

    #[tokio::test]
    async fn a_watch_leaves_a_member_that_has_no_leader_and_repeats_nothing() {
        let event = |at: &str| json!({"kv": {"key": encode("a/1"), "mod_revision": at}});
        let line = json!({"result": {"events": [event("7"), event("8")]}});
        let (stop, refusal) = (watch::Sender::new(false), r#"{"code":14}"#.into());
        let urls = vec![
            member(StatusCode::SERVICE_UNAVAILABLE, refusal, &stop).await,
            member(StatusCode::OK, format!("{line}\n"), &stop).await,
        ];
        let settings = EtcdSettings { urls, ..Default::default() };
        let client = Client::new(&settings, Duration::from_mins(1)).unwrap();
        let (sender, mut changes) = mpsc::unbounded_channel();
        let mut follower = Follower::new("a/", &[], Revision(7), sender);
        assert!(follower.listen(&client).await.is_err());
        follower.listen(&client).await.unwrap();
        let change = Change { key: "a/1".into(), value: Some(Vec::new()), revision: Revision(8) };
        assert_eq!((changes.try_recv().unwrap(), changes.len()), (vec![change], 0));
    }
}
