//! As much of a keyboard controller as it takes to press Ctrl-Alt-Del, and to be told to reset.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::host::HostError;
use crate::kvm::Irq;

const READ_CONTROL: u8 = 0x20;
const WRITE_CONTROL: u8 = 0x60;
const READ_OUTPUT: u8 = 0xd0;
const WRITE_OUTPUT: u8 = 0xd1;

const INTERRUPTS_ON: u8 = 1;
const SELF_TEST_PASSED: u8 = 1 << 2;
const UNLOCKED: u8 = 1 << 4;
const ACKNOWLEDGE: u8 = 0xfa;

/// In scan code set 2.
const CTRL_ALT_DEL: [u8; 4] = [0x14, 0x11, 0xe0, 0x71];
const MAX_WAITING: usize = 16;

#[derive(Clone, Serialize, Deserialize)]
pub struct I8042State {
    control: u8,
    output: u8,
    /// The last command, which may await its operand.
    command: u8,
    waiting: VecDeque<u8>,
}

pub struct I8042 {
    pub state: I8042State,
    irq: Irq,
}

impl I8042 {
    /// The command that ends a VM.
    pub const RESET: u8 = 0xfe;

    pub fn new(irq: Irq) -> Self {
        let control = INTERRUPTS_ON | SELF_TEST_PASSED;
        Self { state: I8042State { control, output: 0, command: 0, waiting: VecDeque::new() }, irq }
    }

    pub fn status(&self) -> u8 {
        UNLOCKED | u8::from(!self.state.waiting.is_empty())
    }

    pub fn read(&mut self) -> Result<u8, HostError> {
        let byte = self.state.waiting.pop_front().unwrap_or(0);
        self.announce().and(Ok(byte))
    }

    pub fn command(&mut self, command: u8) {
        let state = &mut self.state;
        state.command = command;
        match command {
            READ_CONTROL => state.waiting = [state.control].into(),
            READ_OUTPUT => state.waiting = [state.output].into(),
            _ => {}
        }
    }

    /// Takes a command's operand, or else a byte for the keyboard, which agrees to anything.
    pub fn write(&mut self, byte: u8) -> Result<(), HostError> {
        match std::mem::take(&mut self.state.command) {
            WRITE_CONTROL => self.state.control = byte,
            WRITE_OUTPUT => self.state.output = byte,
            _ => {
                self.state.waiting = [ACKNOWLEDGE].into();
                self.announce()?;
            }
        }
        Ok(())
    }

    /// False if the guest has left no room for the keys.
    pub fn press_ctrl_alt_del(&mut self) -> Result<bool, HostError> {
        if self.state.waiting.len() + CTRL_ALT_DEL.len() > MAX_WAITING {
            return Ok(false);
        }
        self.state.waiting.extend(CTRL_ALT_DEL);
        self.announce().and(Ok(true))
    }

    fn announce(&self) -> Result<(), HostError> {
        let is_due = self.state.control & INTERRUPTS_ON != 0 && !self.state.waiting.is_empty();
        if is_due { self.irq.raise() } else { Ok(()) }
    }
}
