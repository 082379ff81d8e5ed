//! Running signal handlers: Linux's signal frame, and the signals that exceptions become.

use alloc::boxed::Box;

use linux_raw_sys::general::*;
use quickmatch_abi::frame::ExitCause;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::Thread;
use super::signal::{Action, AlternateStack, Disposition, Info, Signal, SignalSet};
use crate::machine::{Context, Machine, Registers, USER_END, XSAVE_COMPONENTS, XSAVE_SIZE};
use crate::memory::{Access, Violation};
use crate::{Errno, Result};

const RED_ZONE: usize = 128;

/// The flags that a program may set: the arithmetic ones, TF and DF.
const USER_FLAGS: usize = 0xdd5;
const TRAP_AND_DIRECTION: usize = 0x500;
/// Interrupts on, and the bit that is always set.
const FIXED_FLAGS: usize = 0x202;

/// Offsets in an XSAVE area.
const CONTROL_WORD: usize = 0;
const MXCSR: usize = 24;
const XMM: core::ops::Range<usize> = 160..416;
const SOFTWARE: usize = 464;
const HEADER: core::ops::Range<usize> = 512..576;

/// What tells a handler that the area goes on past the first 512 bytes, and marks its end.
const XSTATE_MAGIC: [u32; 2] = [0x4650_5853, 0x4650_5845];

/// A `ucontext_t`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct UserContext {
    flags: u64,
    _link: usize,
    stack: AlternateStack,
    registers: Registers,
    _segments_error_and_trap: [u64; 3],
    old_mask: SignalSet,
    fault_address: usize,
    extended: usize,
    _reserved: [u64; 8],
    mask: SignalSet,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SignalFrame {
    return_address: usize,
    context: UserContext,
    info: Info,
}

const _: () = assert!(size_of::<SignalFrame>() == 440);

/// Room for a signal's frame, however it must be aligned. Unless it is told, glibc works this out
/// from the CPU's XSAVE area, which may be smaller than [`XSAVE_SIZE`].
pub const MIN_SIGNAL_STACK: usize = XSAVE_SIZE + 4 + 64 + size_of::<SignalFrame>() + 16 + 8;

impl Context {
    /// A thread about to run its first instruction.
    pub(super) fn at_entry(rip: usize, rsp: usize) -> Box<Self> {
        let mut context = Box::new(Self::new_zeroed());
        context.registers = Registers { rip, rsp, rflags: FIXED_FLAGS, ..context.registers };
        context.reset_extended();
        context
    }

    fn reset_extended(&mut self) {
        self.xmm.fill(0);
        self.extended.fill(0);
        self.put(CONTROL_WORD, &0x037f_u16);
        self.put(MXCSR, &0x1f80_u32);
    }

    fn put(&mut self, offset: usize, value: &(impl IntoBytes + Immutable)) {
        self.extended[offset..][..size_of_val(value)].copy_from_slice(value.as_bytes());
    }

    /// Clears what would make XRSTOR fault in an area that a program has had its hands on.
    fn sanitise_extended(&mut self, possible: u8) {
        self.put(MXCSR + 2, &0_u16);
        self.extended[HEADER.start] &= possible;
        self.extended[HEADER][1..].fill(0);
    }
}

impl Thread {
    /// Acts on every signal that is due. The thread must have the CPU.
    pub fn deliver_signals(&self, machine: &dyn Machine) {
        while let Some(info) = self.take_signal(self.mask.get()) {
            let fatal = match self.process.actions.disposition(info.signal) {
                Disposition::Ignore | Disposition::Stop => continue,
                Disposition::Terminate => info.signal,
                Disposition::Handle(action) => match self.enter_handler(machine, action, info) {
                    Ok(()) => continue,
                    Err(_) => Signal::SEGMENTATION,
                },
            };
            return self.process.end(ExitCause::Signal(fatal.number()));
        }
        if let Some(mask) = self.saved_mask.take() {
            self.set_mask(mask);
            self.deliver_signals(machine);
        }
    }

    fn enter_handler(&self, machine: &dyn Machine, action: Action, info: Info) -> Result<()> {
        let context = &mut **self.context.borrow_mut();
        let (registers, stack) = (context.registers, self.alternate_stack.get());
        let is_nested = stack.holds(registers.rsp);
        let changes_stack = action.has(SA_ONSTACK) && stack.size > 0 && !is_nested;
        let top = if changes_stack {
            stack.base.wrapping_add(stack.size)
        } else {
            registers.rsp.wrapping_sub(RED_ZONE)
        };
        let extended = top.wrapping_sub(XSAVE_SIZE + 4) & !63;
        // As after a call: the return address leaves the stack 8 short of aligned.
        let frame = (extended.wrapping_sub(size_of::<SignalFrame>()) & !15).wrapping_sub(8);
        if action.handler >= USER_END || (changes_stack || is_nested) && !stack.holds(frame) {
            return Err(Errno::EFAULT);
        }

        machine.save_extended(context);
        context.extended[XMM].copy_from_slice(&context.xmm);
        let size = XSAVE_SIZE as u32;
        context.put(SOFTWARE, &[XSTATE_MAGIC[0], size + 4, XSAVE_COMPONENTS as u32, 0, size]);
        let space = self.process.space();
        space.write(extended, &context.extended)?;
        space.write(extended + XSAVE_SIZE, &XSTATE_MAGIC[1])?;
        let mask = self.saved_mask.take().unwrap_or(self.mask.get());
        let user = UserContext {
            flags: 1, // UC_FP_XSTATE
            stack: stack.seen_from(registers.rsp),
            registers,
            old_mask: mask,
            fault_address: info.detail,
            extended,
            mask,
            ..UserContext::new_zeroed()
        };
        space
            .write(frame, &SignalFrame { return_address: action.restorer, context: user, info })?;

        context.registers = Registers {
            rip: action.handler,
            rsp: frame,
            rdi: info.signal.number().into(),
            rsi: frame + core::mem::offset_of!(SignalFrame, info),
            rdx: frame + core::mem::offset_of!(SignalFrame, context),
            rax: 0,
            rflags: registers.rflags & !TRAP_AND_DIRECTION,
            ..registers
        };
        context.reset_extended();
        machine.load_extended(context);
        let own = if action.has(SA_NODEFER) { action.mask } else { SignalSet::of(info.signal) };
        self.set_mask(self.mask.get().with(action.mask).with(own));
        if action.has(SA_RESETHAND) {
            self.process.actions.of(info.signal).take();
        }
        Ok(())
    }

    /// Goes back to what a handler interrupted. On an error the thread's state is undefined.
    pub fn leave_handler(&self, machine: &dyn Machine) -> Result<()> {
        let context = &mut **self.context.borrow_mut();
        let space = self.process.space();
        let user: UserContext = space.read(context.registers.rsp)?;
        if user.registers.rip >= USER_END {
            return Err(Errno::EFAULT);
        }
        let rflags = user.registers.rflags & USER_FLAGS | FIXED_FLAGS;
        context.registers = Registers { rflags, ..user.registers };
        self.set_mask(user.mask);
        match user.extended {
            0 => context.reset_extended(),
            address => space.read_bytes(address, &mut context.extended)?,
        }
        context.xmm.copy_from_slice(&context.extended[XMM]);
        context.sanitise_extended(machine.extended_components());
        machine.load_extended(context);
        Ok(())
    }

    /// Resolves an exception, or turns it into a signal.
    pub fn take_exception(&self, vector: u8, error: usize, address: usize) {
        const WRITE: usize = 1 << 1;
        const FETCH: usize = 1 << 4;
        let rip = self.context.borrow().registers.rip;
        let (signal, code, address) = match vector {
            0 => (Signal::ARITHMETIC, FPE_INTDIV, rip),
            1 => (Signal::TRAP, TRAP_TRACE, rip),
            3 => (Signal::TRAP, SI_KERNEL, 0),
            6 => (Signal::ILLEGAL, ILL_ILLOPN, rip),
            12 => (Signal::BUS, SI_KERNEL, 0),
            14 => {
                let access = match error {
                    _ if error & FETCH != 0 => Access::Execute,
                    _ if error & WRITE != 0 => Access::Write,
                    _ => Access::Read,
                };
                match self.process.space().fault(address, access) {
                    Ok(()) | Err(Violation::OutOfMemory) => return,
                    Err(Violation::Unmapped) => (Signal::SEGMENTATION, SEGV_MAPERR, address),
                    Err(Violation::Forbidden) => (Signal::SEGMENTATION, SEGV_ACCERR, address),
                    Err(Violation::PastEndOfFile) => (Signal::BUS, BUS_ADRERR, address),
                }
            }
            16 | 19 => (Signal::ARITHMETIC, FPE_FLTINV, rip),
            17 => (Signal::BUS, BUS_ADRALN, 0),
            _ => (Signal::SEGMENTATION, SI_KERNEL, 0),
        };
        self.force(Info::new(signal, code as i32, address));
    }
}
