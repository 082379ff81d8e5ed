//! Where a function's serial port leads. Only a kernel's first and last words come this way.

use std::fs::File;
use std::io::{self, Write};

/// The most output in a VMM's life. It fits in a pipe, so one that nobody reads blocks nothing.
const MAX_OUTPUT: usize = 32 << 10;

/// Passes on whole lines of printable ASCII, as the output may be an operator's terminal.
pub struct Console {
    output: Option<File>,
    line: Vec<u8>,
    taken: usize,
}

impl Console {
    pub fn new(output: File) -> Self {
        Self { output: Some(output), line: Vec::new(), taken: 0 }
    }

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
