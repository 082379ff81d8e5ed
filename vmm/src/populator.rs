//! Prepopulation, on the vCPU's thread or on one that was started ahead for it.

use std::io;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use quickmatch_mmtemplate::{Prefault, Prepopulate};

use crate::host::{Attempt, HostError};
use crate::memory::Memory;

/// A working set, and the memory to fault it into.
pub struct Job {
    pub memory: Memory,
    pub prefault: Prefault,
    /// Whether images are writable, so that their pages can be copied.
    pub copy_images: bool,
}

impl Job {
    fn run(self) -> io::Result<Duration> {
        let start = Instant::now();
        let regions = self.memory.regions().iter().zip(&self.prefault.regions);
        for (index, (region, hot)) in regions.enumerate() {
            match self.prefault.policy {
                policy if index == 0 || self.copy_images => region.prepopulate(hot, policy)?,
                Prepopulate::Written => {}
                Prepopulate::Shared | Prepopulate::Private => {
                    let read = quickmatch_mmtemplate::WorkingSet {
                        read: hot.read.union(&hot.written),
                        ..Default::default()
                    };
                    region.prepopulate(&read, Prepopulate::Shared)?;
                }
            }
        }
        Ok(start.elapsed())
    }
}

/// A thread that does at most one job, and ends.
pub struct Populator {
    jobs: Sender<Job>,
    thread: JoinHandle<io::Result<Duration>>,
}

/// Prepopulation that may still be under way.
#[derive(Default)]
pub struct Population {
    thread: Option<JoinHandle<io::Result<Duration>>>,
    took: Duration,
}

impl Populator {
    pub fn spawn() -> Result<Self, HostError> {
        let (jobs, queue) = mpsc::channel();
        let work = move || queue.recv().map_or(Ok(Duration::ZERO), Job::run);
        let thread = thread::Builder::new().name("populate".into()).spawn(work);
        Ok(Self { jobs, thread: thread.to("start a thread")? })
    }

    pub fn start(self, job: Job) -> Result<Population, HostError> {
        let job = match job.prefault.concurrent {
            true => self.jobs.send(job).err().map(|refused| refused.0),
            false => Some(job),
        };
        Ok(match job {
            Some(job) => Population { thread: None, took: job.run().to("prepopulate")? },
            None => Population { thread: Some(self.thread), took: Duration::ZERO },
        })
    }
}

impl Population {
    /// Waits for the end, and says how long the work took.
    pub fn finish(&mut self) -> Result<Duration, HostError> {
        if let Some(thread) = self.thread.take() {
            let panicked = |_| Err(io::Error::other("the thread panicked"));
            self.took = thread.join().unwrap_or_else(panicked).to("prepopulate")?;
        }
        Ok(self.took)
    }
}
