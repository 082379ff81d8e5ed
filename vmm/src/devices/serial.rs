//! COM1, for a kernel's first and last words.

use std::fs::File;
use std::io::{self, Write};

use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};

use crate::host::HostError;
use crate::kvm::Irq;
use crate::state::StateError;

/// The most output in a VMM's life. It fits in a pipe, so one that nobody reads blocks nothing.
const MAX_OUTPUT: usize = 32 << 10;

/// The UART's registers.
#[derive(Clone, Serialize, Deserialize)]
pub struct UartState(#[serde(with = "Registers")] SerialState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

/// A 16550A with no input.
pub struct Uart(vm_superio::Serial<Irq, NoEvents, Console>);

impl Uart {
    pub fn new(irq: Irq, output: File) -> Self {
        let console = Console { output: Some(output), line: Vec::new(), taken: 0 };
        Self(vm_superio::Serial::new(irq, console))
    }

    pub fn read(&mut self, register: u8) -> u8 {
        self.0.read(register)
    }

    pub fn write(&mut self, register: u8, value: u8) -> Result<(), HostError> {
        match self.0.write(register, value) {
            Err(vm_superio::serial::Error::Trigger(error)) => Err(error),
            // A full FIFO drops bytes, as on real hardware.
            _ => Ok(()),
        }
    }

    pub fn save(&self) -> UartState {
        UartState(self.0.state())
    }

    pub fn restore(&mut self, state: &UartState) -> Result<(), StateError> {
        let (irq, console) = (self.0.interrupt_evt().clone(), std::mem::take(self.0.writer_mut()));
        self.0 = vm_superio::Serial::from_state(&state.0, irq, NoEvents, console)
            .or(Err(StateError::Impossible("the serial port")))?;
        Ok(())
    }
}

impl vm_superio::Trigger for Irq {
    type E = HostError;

    fn trigger(&self) -> Result<(), HostError> {
        self.raise()
    }
}

/// Passes on whole lines of printable ASCII, as the output may be an operator's terminal.
#[derive(Default)]
struct Console {
    output: Option<File>,
    line: Vec<u8>,
    taken: usize,
}

impl Console {
    fn emit(&mut self) {
        if self.output.as_mut().is_some_and(|output| output.write_all(&self.line).is_err()) {
            self.output = None;
        }
        self.line.clear();
    }
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for &byte in bytes.iter().filter(|&&byte| byte != b'\r').take(MAX_OUTPUT - self.taken) {
            self.line.push(if matches!(byte, b' '..=b'~' | b'\n' | b'\t') { byte } else { b'?' });
            self.taken += 1;
            if byte == b'\n' {
                self.emit();
            }
        }
        Ok(bytes.len())
    }

    /// The UART flushes after every byte, which would cost a system call each.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.emit();
    }
}
