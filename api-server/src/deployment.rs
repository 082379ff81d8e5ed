//! One revision of a function, as this node holds it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use quickmatch_snapshotd::{self as snapshotd, Domain, Listed, Name};
use tokio::sync::{Notify, OnceCell};
use tokio::task::block_in_place;

use crate::backend::Template;
use crate::code::Code;
use crate::function::{Function, Target};
use crate::preparer::{Preparer, Unprepared};
use crate::templates::{self, SavedFunction};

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
    /// As it was uploaded, until the first attempt.
    code: Mutex<Option<Code>>,
    kept: Mutex<Kept>,
    retired: AtomicBool,
}

/// Its template's durable form. That has the function's name while the catalog lists the revision.
struct Kept {
    template: Option<Arc<snapshotd::Template>>,
    is_listed: bool,
}

impl Deployment {
    /// A function that has just come, perhaps with a template from elsewhere.
    pub fn new(function: Function, code: Code, template: Option<Arc<snapshotd::Template>>) -> Self {
        let (state, code) = (Mutex::new(State::Pending), Mutex::new(Some(code)));
        Self { state, code, ..Self::with(function, template) }
    }

    /// A function from the catalog's store. Its template is loaded or made when it is first invoked.
    pub fn stored(function: Function, templates: &snapshotd::Store) -> Self {
        let is_its_own = |template: &Arc<snapshotd::Template>| {
            SavedFunction::of(&template.manifest())
                .is_some_and(|it| it.function().is_ok_and(|it| it == function))
        };
        let named = place(&function).and_then(|(domain, name)| templates.get(&domain, &name));
        let template = named.ok().filter(is_its_own);
        Self::with(function, template)
    }

    fn with(function: Function, template: Option<Arc<snapshotd::Template>>) -> Self {
        Self {
            function,
            settled: Notify::new(),
            state: Mutex::new(State::Active),
            attempt: Mutex::default(),
            code: Mutex::default(),
            kept: Mutex::new(Kept { template, is_listed: false }),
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

    /// The template, made now if there is none or it is lost. A failure is not remembered.
    pub async fn template(&self, preparer: &Preparer) -> Result<Arc<dyn Template>, Unprepared> {
        let attempt = {
            let mut attempt = self.attempt.lock();
            match attempt.get() {
                Some(Ok(template)) if !template.is_lost() => return Ok(template.clone()),
                Some(_) => *attempt = Arc::default(),
                None => {}
            }
            attempt.clone()
        };
        // Boxed, so that the future of every invocation need not have room for it.
        Box::pin(attempt.get_or_init(|| self.prepare(preparer))).await.clone()
    }

    /// Has the next start make the template again from the code. It blocks.
    pub fn lose_template(&self) {
        self.kept.lock().template.iter().for_each(|template| template.set_lost(true));
    }

    /// The same, and lets go of the old one, so that its pages can be collected. It blocks.
    pub fn forget_template(&self) {
        self.kept.lock().template.take().inspect(|template| template.set_lost(true));
        *self.attempt.lock() = Arc::default();
    }

    /// Notes that the catalog lists the revision. It blocks.
    pub fn list(&self, templates: &snapshotd::Store) {
        let mut kept = self.kept.lock();
        kept.is_listed = true;
        self.name(&kept, templates);
    }

    /// Notes that the revision has been replaced or deleted. It blocks.
    pub fn retire(&self, templates: &snapshotd::Store) {
        self.retired.store(true, Ordering::SeqCst);
        let mut kept = self.kept.lock();
        kept.is_listed = false;
        self.unname(&kept, templates);
    }

    /// Whether only requests that are already under way can still reach it.
    pub fn is_retired(&self) -> bool {
        self.retired.load(Ordering::SeqCst)
    }

    async fn prepare(&self, preparer: &Preparer) -> Result<Arc<dyn Template>, Unprepared> {
        let (code, earlier) =
            (self.code.lock().take(), block_in_place(|| self.kept.lock().template.clone()));
        let prepared = match preparer.recall(&self.function, earlier.as_ref()).await {
            Some(template) => Ok(template),
            None => self.build(preparer, code).await,
        };
        *self.state.lock() = match &prepared {
            Ok(_) | Err(Unprepared::Init(_)) => State::Active,
            Err(Unprepared::Host(error)) => State::Failed(error.message.clone()),
        };
        // What was lost with a tier may come back with it.
        earlier.iter().filter(|_| prepared.is_err()).for_each(|template| template.set_lost(false));
        prepared
    }

    async fn build(
        &self,
        preparer: &Preparer,
        code: Option<Code>,
    ) -> Result<Arc<dyn Template>, Unprepared> {
        let Function { domain, name, .. } = &self.function;
        let code = match code {
            Some(code) => code,
            None => preparer.restore_code(&self.function).await.map_err(|error| {
                if self.is_retired() {
                    Target { domain, name, qualifier: None }.not_found()
                } else {
                    error
                }
            })?,
        };
        let template = preparer.prepare(&self.function, &code).await?;
        block_in_place(|| {
            let mut kept = self.kept.lock();
            if template.kept().is_none() && kept.is_listed {
                self.unname(&kept, &preparer.templates);
            }
            kept.template = template.kept().cloned();
            self.name(&kept, &preparer.templates);
        });
        Ok(template)
    }

    /// A failure costs only an initialisation after the next restart.
    fn name(&self, kept: &Kept, templates: &snapshotd::Store) {
        let Some(template) = kept.template.as_ref().filter(|_| kept.is_listed) else { return };
        let named =
            place(&self.function).and_then(|(domain, name)| match templates.get(&domain, &name) {
                Ok(named) if Arc::ptr_eq(&named, template) => Ok(()),
                _ => templates.disk().name(&name, template),
            });
        _ = named.inspect_err(|error| {
            tracing::warn!("{}: could not name its template: {error}", self.function.name)
        });
    }

    /// It leaves alone a template that a peer has pushed meanwhile.
    fn unname(&self, kept: &Kept, templates: &snapshotd::Store) {
        let is_its_own = |listed: &Listed| match (listed, &kept.template) {
            (Ok(named), own) => own.as_ref().is_some_and(|own| Arc::ptr_eq(named, own)),
            (Err(_), _) => true,
        };
        let removed = place(&self.function)
            .and_then(|(domain, name)| templates.disk().remove_if(&domain, &name, is_its_own));
        _ = removed.inspect_err(|error| {
            tracing::warn!("{}: could not delete its template: {error}", self.function.name)
        });
    }
}

fn place(function: &Function) -> io::Result<(Domain, Name)> {
    Ok((templates::domain(&function.domain)?, templates::name_for(&function.name)?))
}
