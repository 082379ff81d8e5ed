//! The store's own thread: it records working sets, meets the memory budget, and collects garbage.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use quickmatch_mmtemplate::{WorkingSet, trim_heap};

use crate::memory::Memory;
use crate::{Disk, Manifest, Progress, Template, Tier};

/// How soon a template is evicted once its last VM has ended, if memory is over the budget.
const TRIM_EVERY: Duration = Duration::from_secs(1);

/// How often garbage is collected, if any template has been let go.
const COLLECT_EVERY: Duration = Duration::from_secs(600);

enum Order {
    Record(Arc<Template>),
    Stop,
}

pub(super) struct Upkeep {
    teacher: Teacher,
    thread: Option<JoinHandle<()>>,
}

/// Gives templates their working sets.
#[derive(Clone)]
pub(crate) struct Teacher(Sender<Order>);

impl Upkeep {
    pub fn start(disk: Arc<Disk>, memory: Arc<Memory>) -> io::Result<Self> {
        let (orders, inbox) = channel();
        let thread = thread::Builder::new().name("upkeep".into());
        let thread = thread.spawn(move || run(&disk, &memory, &inbox))?;
        Ok(Self { teacher: Teacher(orders), thread: Some(thread) })
    }

    pub fn teacher(&self) -> &Teacher {
        &self.teacher
    }
}

impl Drop for Upkeep {
    fn drop(&mut self) {
        _ = self.teacher.0.send(Order::Stop);
        self.thread.take().map(JoinHandle::join);
    }
}

impl Teacher {
    /// Keeps a VM's `sets` if they are more than is known, and not too many. There is one for each
    /// region, and they come from a stranger.
    pub fn teach(&self, template: &Arc<Template>, sets: Vec<WorkingSet>) -> io::Result<()> {
        self.set(template, sets, |old, new| (old + 1..=Manifest::MAX_HOT_PAGES).contains(&new))
    }

    /// The same for a function's, which replace what is known, and are cut short if need be.
    pub fn revise(&self, template: &Arc<Template>, mut sets: Vec<WorkingSet>) -> io::Result<()> {
        // Each run takes room in the manifest.
        let (mut runs, mut room) = (Manifest::MAX_HOT_PAGES, Manifest::MAX_FUNCTION_HOT_PAGES);
        for pages in sets.iter_mut().flat_map(|set| [&mut set.written, &mut set.read]) {
            *pages = pages.runs().iter().take(runs).cloned().flatten().take(room).collect();
            (runs, room) = (runs - pages.runs().len(), room - pages.len());
        }
        self.set(template, sets, |_, _| true)
    }

    /// `is_better` is given the number of pages that are known, and the number in `sets`.
    fn set(
        &self,
        template: &Arc<Template>,
        sets: Vec<WorkingSet>,
        is_better: impl Fn(usize, usize) -> bool,
    ) -> io::Result<()> {
        let mut slot = template.manifest.write();
        let mut manifest = Manifest::clone(&slot);
        let fits = |(set, (_, entry)): (&WorkingSet, (_, &crate::Entry))| {
            !set.pages().overlaps(entry.blob.pages()..u32::MAX)
        };
        if sets.len() != manifest.regions().count()
            || !sets.iter().zip(manifest.regions()).all(fits)
        {
            return Err(io::Error::other("the pages reported are not the template's"));
        }
        // Regions sort before the other parts.
        manifest.parts.values_mut().zip(sets).for_each(|(entry, set)| entry.hot = set);
        if is_better(slot.hot_pages(), manifest.hot_pages()) {
            template.peek().iter().try_for_each(|resident| resident.set_working_set(&manifest))?;
            *slot = manifest.into();
            _ = self.0.send(Order::Record(template.clone()));
        }
        Ok(())
    }
}

fn run(disk: &Disk, memory: &Memory, inbox: &Receiver<Order>) {
    // A crash may have left garbage, so the first collection is always due.
    let (mut collected_at, mut released) = (Instant::now(), None);
    loop {
        match inbox.recv_timeout(TRIM_EVERY) {
            Ok(Order::Record(template)) => {
                _ = disk
                    .update(&template)
                    .inspect_err(|it| tracing::warn!("Could not store a working set: {it}"));
                _ = memory
                    .rearrange(&template)
                    .inspect_err(|it| tracing::warn!("Could not pool a function's hot code: {it}"));
                trim_heap();
            }
            Ok(Order::Stop) | Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {}
        }
        memory.trim();
        if collected_at.elapsed() >= COLLECT_EVERY && released != Some(disk.released()) {
            released = Some(disk.released());
            for domain in disk.domains() {
                if let Err(error) = disk.collect(&domain, &Progress::default()) {
                    tracing::warn!("Could not collect garbage: {error}");
                }
            }
            collected_at = Instant::now();
        }
    }
}
