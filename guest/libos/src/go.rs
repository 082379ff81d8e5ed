//! Reseeding the generators in Go's runtime, which has no call for that.
//!
//! Since Go 1.22, `math/rand` draws from a ChaCha8 generator in each thread's record, and a global
//! one seeds those of new threads. Each holds a key and the output of that key, which no other data
//! does by chance. So they are found by checking that, and not by trusting a version's layout.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::mem::offset_of;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::entropy::Entropy;
use crate::kernel::Kernel;
use crate::machine::{Context, USER_END};
use crate::memory::{AddressSpace, MIB, PAGE_SIZE};

/// Where a goroutine names its thread's record, which starts with that thread's own goroutine.
const RECORD_IN_GOROUTINE: usize = 48;
/// More than the size of a thread's record.
const RECORD_LEN: usize = 4096;
/// How far above the first thread's record the other globals may reach.
const GLOBALS_LEN: usize = 256 * MIB;

/// Go's `chacha8rand.State`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct State {
    /// Each word of four blocks in turn.
    output: [[u32; 4]; 16],
    key: [u8; 32],
    used: u32,
    available: u32,
    block: u32,
}

impl State {
    fn is_genuine(&self) -> bool {
        let is_plausible = matches!((self.block, self.available), (0 | 4 | 8, 32) | (12, 28));
        is_plausible && self.used <= self.available && {
            let mut cipher = ChaCha8Rng::from_seed(self.key);
            // Go's output is the standard one only in the words that began as the key.
            cipher.set_word_pos(u128::from(self.block) * 16 + 4);
            self.output[4..12].iter().all(|words| words[0] == cipher.next_u32())
        }
    }
}

/// The global generator, with what tells it from one that the program declared.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Global {
    wiped_seed: [u8; 32],
    state: State,
    padding: u32,
    is_seeded: u32,
}

/// The generators of all Go programs, as they lie while every thread is stopped.
#[derive(Default)]
pub struct Generators(Vec<(Rc<AddressSpace>, usize)>);

impl Generators {
    pub fn find(kernel: &Kernel) -> Self {
        let mut found = Vec::new();
        for process in kernel.processes.matching(|_| true) {
            let Some(space) = process.try_space() else { continue };
            for thread in kernel.scheduler.threads_of(&process) {
                let Some(record) = record(&space, &thread.context.borrow()) else { continue };
                let own = search(&space, record, RECORD_LEN, State::is_genuine);
                let global = (thread.tid == process.pid).then(|| global(&space, record)).flatten();
                found.extend(own.into_iter().chain(global).map(|at| (space.clone(), at)));
            }
        }
        Self(found)
    }

    pub fn reseed(self, entropy: &Entropy) {
        let mut fresh = [0; offset_of!(State, used)];
        for (space, address) in self.0 {
            entropy.fill(&mut fresh);
            // It fails only if memory ran out, which ends the guest before a thread runs.
            _ = space.write_bytes(address, &fresh);
        }
    }
}

/// Reads only what is mapped already, so that looking leaves a template as it was.
fn peek<T: FromBytes + IntoBytes>(space: &AddressSpace, address: usize) -> Option<T> {
    let last = address.checked_add(size_of::<T>() - 1).filter(|&last| last < USER_END)?;
    (space.is_resident(address) && space.is_resident(last)).then(|| space.read(address).ok())?
}

/// The record of a thread of Go's. Its goroutine is in R14 in Go code, and always in a
/// thread-local variable, which is the first unless C code has some too.
fn record(space: &AddressSpace, context: &Context) -> Option<usize> {
    let record_of = |goroutine: usize| peek(space, goroutine.checked_add(RECORD_IN_GOROUTINE)?);
    let goroutines = [Some(context.registers.r14), peek(space, context.fs_base.wrapping_sub(8))];
    let mut records = goroutines.into_iter().flatten().filter_map(record_of);
    records.find(|&record| peek(space, record).and_then(record_of) == Some(record))
}

fn global(space: &AddressSpace, first_record: usize) -> Option<usize> {
    let is_global =
        |it: &Global| (it.wiped_seed, it.is_seeded) == ([0; 32], 1) && it.state.is_genuine();
    Some(search(space, first_record, GLOBALS_LEN, is_global)? + offset_of!(Global, state))
}

/// The first aligned `T` that `matches`, of those that start in the `len` bytes from `start`.
fn search<T: FromBytes + IntoBytes>(
    space: &AddressSpace,
    start: usize,
    len: usize,
    matches: impl Fn(&T) -> bool,
) -> Option<usize> {
    let pages = (start / PAGE_SIZE..(start + len).min(USER_END).div_ceil(PAGE_SIZE))
        .map(|page| page * PAGE_SIZE)
        .filter(|&page| space.is_resident(page));
    let places = pages.flat_map(|page| (page..page + PAGE_SIZE).step_by(8));
    let mut places = places.filter(|at| (start..start + len).contains(at));
    places.find(|&at| peek(space, at).is_some_and(|it| matches(&it)))
}
