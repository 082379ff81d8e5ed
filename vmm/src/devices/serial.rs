//! COM1.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};

use crate::host::HostError;
use crate::kvm::Irq;
use crate::state::StateError;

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

/// A 16550A.
pub struct Uart(vm_superio::Serial<Irq, NoEvents, Box<dyn Write + Send>>);

impl Uart {
    pub fn new(irq: Irq, output: impl Write + Send + 'static) -> Self {
        Self(vm_superio::Serial::new(irq, Box::new(output)))
    }

    /// How many bytes of input it can take.
    pub fn room(&self) -> usize {
        self.0.fifo_capacity()
    }

    pub fn feed(&mut self, input: &[u8]) -> Result<(), HostError> {
        unless_lost(self.0.enqueue_raw_bytes(input))
    }

    pub fn read(&mut self, register: u8) -> u8 {
        self.0.read(register)
    }

    pub fn write(&mut self, register: u8, value: u8) -> Result<(), HostError> {
        unless_lost(self.0.write(register, value))
    }

    pub fn save(&self) -> UartState {
        UartState(self.0.state())
    }

    pub fn restore(&mut self, state: &UartState) -> Result<(), StateError> {
        let irq = self.0.interrupt_evt().clone();
        let console = std::mem::replace(self.0.writer_mut(), Box::new(io::sink()));
        self.0 = vm_superio::Serial::from_state(&state.0, irq, NoEvents, console)
            .or(Err(StateError::Impossible("the serial port")))?;
        Ok(())
    }
}

/// A full FIFO drops bytes, as on real hardware.
fn unless_lost<T>(
    result: Result<T, vm_superio::serial::Error<HostError>>,
) -> Result<(), HostError> {
    match result {
        Err(vm_superio::serial::Error::Trigger(error)) => Err(error),
        _ => Ok(()),
    }
}

impl vm_superio::Trigger for Irq {
    type E = HostError;

    fn trigger(&self) -> Result<(), HostError> {
        self.raise()
    }
}
