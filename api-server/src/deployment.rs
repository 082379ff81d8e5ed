//! One revision of a function, as this node holds it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use quickmatch_snapshotd::{self as snapshotd, Domain, Listed, Name};
use tokio::sync::{Notify, OnceCell, watch};
use tokio::task::block_in_place;
use uuid::Uuid;

use crate::activity::Activity;
use crate::backend::Template;
use crate::code::Code;
use crate::error::Kind;
use crate::function::Function;
use crate::instances::Instances;
use crate::preparer::{Preparer, Unprepared};
use crate::templates::{self, SavedFunction};

/// One try at making a template. All who ask while it runs share its result.
type Attempt = OnceCell<Result<Arc<dyn Template>, Unprepared>>;

/// Lambda's state of a function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// It is new, and its first template is being made.
    Pending,
    /// It has replaced another revision, and its first template is being made.
    Updating,
    /// It can be invoked, even if only to report that its initialisation fails.
    Active,
    /// The host could not make its template, for this reason. An invocation tries again.
    Failed(String),
}

impl State {
    pub fn is_changing(&self) -> bool {
        matches!(self, Self::Pending | Self::Updating)
    }
}

/// A function, and its template once it has one.
pub struct Deployment {
    /// What its instances are known by. A change of tags keeps the revision's id, and not this.
    pub id: Uuid,
    pub function: Function,
    pub activity: Arc<Activity>,
    /// Tells a waiting request that an instance has become idle.
    pub settled: Notify,
    state: Mutex<State>,
    attempt: Mutex<Arc<Attempt>>,
    /// As it was uploaded, until the first attempt.
    code: Mutex<Option<Code>>,
    kept: Mutex<Kept>,
    /// The revision before it, which takes its calls until it has a template.
    elder: Mutex<Option<Arc<Elder>>>,
    retired: watch::Sender<bool>,
    dismissed: AtomicBool,
}

/// A revision that is out of the catalog. Its instances end when this is dropped.
struct Elder {
    deployment: Arc<Deployment>,
    instances: Arc<Instances>,
}

impl Drop for Elder {
    fn drop(&mut self) {
        self.deployment.dismissed.store(true, Ordering::SeqCst);
        self.deployment.elder.lock().take();
        self.instances.clear(&self.deployment);
    }
}

/// Its template's durable form. That has the function's name while the catalog lists the revision.
struct Kept {
    template: Option<Arc<snapshotd::Template>>,
    is_listed: bool,
}

impl Deployment {
    pub fn new(function: Function, activity: Arc<Activity>, state: State) -> Self {
        Self {
            id: Uuid::new_v4(),
            function,
            activity,
            settled: Notify::new(),
            state: Mutex::new(state),
            attempt: Mutex::default(),
            code: Mutex::default(),
            kept: Mutex::new(Kept { template: None, is_listed: false }),
            elder: Mutex::default(),
            retired: watch::Sender::new(false),
            dismissed: AtomicBool::new(false),
        }
    }

    /// A function from the catalog's store. Its template is loaded or made when it is first invoked.
    pub fn stored(
        function: Function,
        activity: Arc<Activity>,
        templates: &snapshotd::Store,
    ) -> Self {
        let is_its_own = |template: &Arc<snapshotd::Template>| {
            SavedFunction::of(&template.manifest())
                .is_some_and(|it| it.function().is_ok_and(|it| it == function))
        };
        let named = place(&function).and_then(|(domain, name)| templates.get(&domain, &name));
        let template = named.ok().filter(is_its_own);
        Self::new(function, activity, State::Active).with_template(template)
    }

    /// Spares its first attempt the unpacking.
    pub fn with_code(self, code: Code) -> Self {
        Self { code: Mutex::new(Some(code)), ..self }
    }

    /// Has its first attempt try a template that exists.
    pub fn with_template(self, template: Option<Arc<snapshotd::Template>>) -> Self {
        Self { kept: Mutex::new(Kept { template, is_listed: false }), ..self }
    }

    /// Call it before the revision leaves the catalog. If its `heir` has yet to be made ready, it goes on
    /// serving, or else the revision that it had itself been waiting behind does.
    pub fn hand_over(self: &Arc<Self>, heir: Option<&Arc<Self>>, instances: &Arc<Instances>) {
        let inherited = self.elder.lock().clone();
        let own = Arc::new(Elder { deployment: self.clone(), instances: instances.clone() });
        if let Some(heir) = heir {
            let state = heir.state.lock();
            if *state == State::Updating {
                *heir.elder.lock() = Some(inherited.unwrap_or_else(|| own.clone()));
            }
        }
    }

    /// Whether calls still go to the revision before it.
    pub fn has_elder(&self) -> bool {
        self.elder.lock().is_some()
    }

    /// The revision that is to take a call for this one.
    pub fn serving(self: &Arc<Self>) -> Arc<Self> {
        let elder = self.elder.lock().as_ref().map(|elder| elder.deployment.clone());
        // Its code has gone, so it could not make another template.
        let is_ready = |elder: &Arc<Self>| elder.prepared().is_some_and(|it| !it.is_lost());
        elder.filter(is_ready).unwrap_or_else(|| self.clone())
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

    /// Its template's durable form, if this node has that.
    pub fn kept(&self) -> Option<Arc<snapshotd::Template>> {
        block_in_place(|| self.kept.lock().template.clone()).filter(|it| !it.is_lost())
    }

    /// Whether this node has a template, or is making its first. It does not block.
    pub fn has_template(&self) -> bool {
        self.prepared().is_some()
            || self.state().is_changing()
            || self.kept.try_lock().is_none_or(|kept| kept.template.is_some())
    }

    /// [`Self::kept`], or else one that another node has made. It is sought `from` that node first.
    pub async fn borrow(
        &self,
        preparer: &Preparer,
        from: Option<&str>,
    ) -> Option<Arc<snapshotd::Template>> {
        let courier = preparer.courier.as_ref()?;
        if let Some(own) = self.kept() {
            return Some(own);
        }
        let template = courier.borrow(self.activity.id, &self.function, from).await?;
        block_in_place(|| {
            let mut kept = self.kept.lock();
            kept.template.get_or_insert(template);
            self.name(&kept, &preparer.templates);
            kept.template.clone()
        })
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
    pub fn unlist(&self, templates: &snapshotd::Store) {
        self.retired.send_replace(true);
        let mut kept = self.kept.lock();
        kept.is_listed = false;
        self.unname(&kept, templates);
    }

    /// Whether it is out of the catalog, and so may have lost its code.
    pub fn is_retired(&self) -> bool {
        *self.retired.borrow()
    }

    /// Whether only requests that are already under way can still reach it.
    pub fn is_dismissed(&self) -> bool {
        self.dismissed.load(Ordering::SeqCst)
    }

    async fn prepare(&self, preparer: &Preparer) -> Result<Arc<dyn Template>, Unprepared> {
        let (code, earlier) =
            (self.code.lock().take(), block_in_place(|| self.kept.lock().template.clone()));
        let recall_or_build = async {
            let known = match &earlier {
                None if !self.state().is_changing() => self.borrow(preparer, None).await,
                earlier => earlier.clone(),
            };
            match preparer.recall(&self.function, known.as_ref()).await {
                Some(template) => Ok(template),
                None => self.build(preparer, code).await,
            }
        };
        let mut retired = self.retired.subscribe();
        let prepared = tokio::select! {
            biased;
            _ = retired.wait_for(|&it| it) => {
                Err(Kind::ResourceConflict.because("The function was replaced meanwhile").into())
            }
            prepared = recall_or_build => prepared,
        };
        let mut state = self.state.lock();
        // Under the lock, so that whoever sees the update end is served by it.
        let _elder = self.elder.lock().take_if(|_| !matches!(prepared, Err(Unprepared::Host(_))));
        *state = match &prepared {
            Ok(_) | Err(Unprepared::Init(_)) => State::Active,
            Err(Unprepared::Host(error)) => State::Failed(error.message.clone()),
        };
        drop(state);
        // What was lost with a tier may come back with it.
        earlier.iter().filter(|_| prepared.is_err()).for_each(|template| template.set_lost(false));
        prepared
    }

    async fn build(
        &self,
        preparer: &Preparer,
        code: Option<Code>,
    ) -> Result<Arc<dyn Template>, Unprepared> {
        let turns = preparer.turns(&self.function)?;
        let (_turn, code) = match turns.try_acquire() {
            Ok(turn) => (Some(turn), code),
            Err(_) => {
                // Unpacked code counts against no quota, so none waits.
                drop(code);
                (turns.acquire().await.ok(), None)
            }
        };
        let code = match code {
            Some(code) => code,
            None => preparer.restore_code(&self.function).await?,
        };
        let template = preparer.prepare(&self.function, &code, &self.activity.journal).await?;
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
    Ok((templates::domain(&function.domain)?, templates::name_for(function)?))
}
