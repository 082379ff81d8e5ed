//! One revision of a function, as this node holds it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tempfile::TempPath;
use tokio::sync::{Notify, OnceCell};

use crate::backend::Template;
use crate::function::Function;
use crate::preparer::{Preparer, Unprepared};

/// One try at making a template. All who ask while it runs share its result.
type Attempt = OnceCell<Result<Arc<dyn Template>, Unprepared>>;

/// Lambda's state of a function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// It is new, and its first template is being made.
    Pending,
    /// It can be invoked, even if only to report that its initialisation fails.
    Active,
    /// The host could not make its template, for this reason. An invocation tries again.
    Failed(String),
}

/// A function, and its template once it has one.
pub struct Deployment {
    pub function: Function,
    /// Tells a waiting request that an instance has become idle.
    pub settled: Notify,
    state: Mutex<State>,
    attempt: Mutex<Arc<Attempt>>,
    code_image: OnceCell<TempPath>,
    retired: AtomicBool,
}

impl Deployment {
    /// A function that has just been uploaded.
    pub fn new(function: Function, code_image: TempPath) -> Self {
        let (state, code_image) = (Mutex::new(State::Pending), OnceCell::from(code_image));
        Self { state, code_image, ..Self::stored(function) }
    }

    /// A function from the store. Its template is made when it is first invoked.
    pub fn stored(function: Function) -> Self {
        Self {
            function,
            settled: Notify::new(),
            state: Mutex::new(State::Active),
            attempt: Mutex::default(),
            code_image: OnceCell::new(),
            retired: AtomicBool::new(false),
        }
    }

    pub fn state(&self) -> State {
        self.state.lock().clone()
    }

    /// The template, if it has been made.
    pub fn prepared(&self) -> Option<Arc<dyn Template>> {
        self.attempt.lock().get()?.as_ref().ok().cloned()
    }

    /// The template, made now if there is none. A failure is not remembered.
    pub async fn template(&self, preparer: &Preparer) -> Result<Arc<dyn Template>, Unprepared> {
        let attempt = {
            let mut attempt = self.attempt.lock();
            match attempt.get() {
                Some(Ok(template)) => return Ok(template.clone()),
                Some(Err(_)) => *attempt = Arc::default(),
                None => {}
            }
            attempt.clone()
        };
        // Boxed, so that the future of every invocation need not have room for it.
        Box::pin(attempt.get_or_init(|| self.prepare(preparer))).await.clone()
    }

    /// Notes that the revision has been replaced or deleted.
    pub fn retire(&self) {
        self.retired.store(true, Ordering::SeqCst);
    }

    /// Whether only requests that are already under way can still reach it.
    pub fn is_retired(&self) -> bool {
        self.retired.load(Ordering::SeqCst)
    }

    async fn prepare(&self, preparer: &Preparer) -> Result<Arc<dyn Template>, Unprepared> {
        let restore = || preparer.restore_image(&self.function);
        let prepared = match self.code_image.get_or_try_init(restore).await {
            Ok(code_image) => preparer.prepare(&self.function, code_image).await,
            Err(error) => Err(error.into()),
        };
        *self.state.lock() = match &prepared {
            Ok(_) | Err(Unprepared::Init(_)) => State::Active,
            Err(Unprepared::Host(error)) => State::Failed(error.message.clone()),
        };
        prepared
    }
}
