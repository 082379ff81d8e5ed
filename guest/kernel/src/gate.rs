//! The gate: the one way from the program into the kernel, and back.
//!
//! To the kernel a thread is a function call. [`run`] leaves through the gate, and returns when
//! the thread comes back through it, by a system call or by a trap that the stub reflected.
//!
//! With [keys](crate::keys), the gate trusts no register and no memory of the program's. Every WRPKRU
//! here is checked once it has run, so a jump straight to one gains nothing: opening the keys leads
//! on into a system call, and shutting them is repeated until they are shut.

use core::arch::{asm, global_asm};
use core::mem::offset_of;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use quickmatch_libos::machine::{Context, Registers, Trap, USER_END};
use zerocopy::FromZeros;

use crate::{keys, stub};

const TRAP_FLAG: usize = 1 << 8;
const PAGE_FAULT: usize = 14;
const FIRST_INTERRUPT: usize = 32;

/// Set by the stub when an interrupt arrives while the kernel runs.
pub static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Written by the stub: a trap's vector, error code, RIP, RFLAGS, RSP and fault address.
pub static TRAP: [AtomicUsize; 6] = [const { AtomicUsize::new(0) }; 6];

/// Set by the stub when a trap finds the keys shut, and so is the program's wherever it happened.
pub static WAS_SHUT: AtomicBool = AtomicBool::new(false);

/// The kernel's stack pointer, as [`run`] left it.
pub static KERNEL_RSP: AtomicUsize = AtomicUsize::new(0);

/// The running thread's context, and room for the registers that entry needs before it has that.
static CONTEXT: AtomicUsize = AtomicUsize::new(0);
static SCRATCH: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];

global_asm!(
    r#"
    .section .gate, "ax"

    // Applies `op` to each register but rax, rsp, rip and rflags, and its place in a context.
    .macro each_register op
    .set slot, {REGISTERS}
    .irp name, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx
    .ifnc \name, rax
    \op mov, \name
    .endif
    .set slot, slot + 8
    .endr
    .set slot, {XMM}
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    \op movaps, xmm\n
    .set slot, slot + 16
    .endr
    .endm
    .macro store_register move, name
    \move [rax + slot], \name
    .endm
    .macro load_register move, name
    \move \name, [rax + slot]
    .endm

    // WRPKRU needs three registers, and no memory of the kernel's can hold them meanwhile. Nothing
    // runs between their store and their load, since no interrupt takes the CPU from the window.
    .macro set_keys value
8:  mov eax, \value
    mov ecx, 0
    mov edx, 0
    wrpkru
    lea ecx, [rax - \value]     // The flags are the program's.
    jrcxz 9f
    jmp 8b
9:  mov rax, [rip + porch]
    mov rcx, [rip + porch + 8]
    mov rdx, [rip + porch + 16]
    .endm
    .macro open_keys
    mov [rip + porch], rax
    mov [rip + porch + 8], rcx
    mov [rip + porch + 16], rdx
    set_keys 0
    .endm

    .global gate_leave
gate_leave:
    .irp name, rbx, rbp, r12, r13, r14, r15
    push \name
    .endr
    mov [rip + {kernel_rsp}], rsp
    mov [rip + {context}], rdi
    mov rax, rdi
    cmp byte ptr [rip + {keys_are_used}], 0
    jne keyed_leave
    test sil, sil
    each_register load_register
    jz 2f
    push r11
    popfq
    mov rsp, [rax + {RSP}]
    mov rax, [rax + {RAX}]
    jmp rcx
2:  push 0
    mov [rsp], ss
    push qword ptr [rax + {RSP}]
    push qword ptr [rax + {RFLAGS}]
    push 0
    mov [rsp], cs
    push qword ptr [rax + {RIP}]
    mov rax, [rax + {RAX}]
    iretq

    // The frame for IRET is in the porch too, since the keys are shut by the time that it is used.
keyed_leave:
    lea rsp, [rip + porch_top]
    push 0
    mov [rsp], ss
    push qword ptr [rax + {RSP}]
    push qword ptr [rax + {RFLAGS}]
    push 0
    mov [rsp], cs
    push qword ptr [rax + {RIP}]
    test sil, sil
    each_register load_register
    mov rax, [rax + {RAX}]
    mov [rip + porch], rax
    mov [rip + porch + 8], rcx
    mov [rip + porch + 16], rdx
    set_keys {SHUT}
    jz 2f
    push r11
    popfq
    mov rsp, [rsp + 24]
    jmp rcx
2:  iretq

    .global keyed_jump
keyed_jump:
    open_keys
    // The program's stack is not ours to push on, so the flags go through the kernel's.
    .global gate_jump
gate_jump:
    mov [rip + {scratch}], rax
    mov rax, [rip + {context}]
    mov [rax + {RSP}], rsp
    mov rsp, [rip + {kernel_rsp}]
    pushfq
    pop r11
    jmp 6f

    .global keyed_syscall
keyed_syscall:
    open_keys
    .global gate_syscall
gate_syscall:
    mov [rip + {scratch}], rax
    // Hardware enters here in ring 0, and a host that emulates ring 0 enters in ring 3.
    mov eax, cs
    test al, 3
    jnz 3f
    mov [rip + {scratch} + 8], rcx
    mov [rip + {scratch} + 16], r11
    lea rcx, [rip + 2f]
    mov r11d, {KERNEL_FLAGS}
    sysretq
2:  mov rcx, [rip + {scratch} + 8]
    mov r11, [rip + {scratch} + 16]
3:  mov rax, [rip + {context}]
    mov [rax + {RSP}], rsp
    mov rsp, [rip + {kernel_rsp}]
6:  mov [rax + {RIP}], rcx
    mov [rax + {RFLAGS}], r11
    cld
    push 1
    jmp 4f

    .global gate_trap
gate_trap:
    mov [rip + {scratch}], rax
    shr byte ptr [rip + {was_shut}], 1
    jc 2f
    mov rax, {USER_END}
    cmp rax, [rip + {trap} + 16]
    ja 2f
    // A jump by the program can land in the kernel's half too, but only by faulting on the fetch.
    test byte ptr [rip + {trap} + 8], 1 << 4
    jz 5f
2:  mov rax, [rip + {context}]
    push 0
4:  each_register store_register
    mov rcx, [rip + {scratch}]
    mov [rax + {RAX}], rcx
    pop rax
    .irp name, r15, r14, r13, r12, rbp, rbx
    pop \name
    .endr
    ret
5:  lea rsp, [rip + kernel_stack_top]
    call {crash}

    // Run as the program, it faults on reading `rdi` only if keys are enforced. A host may enforce
    // them on a page's first touch alone, so the kernel has touched it already.
    .global gate_probe
gate_probe:
    mov al, [rdi]
    ud2

    .section .porch, "aw"
porch:
    .skip 128
porch_top:
    .text
    "#,
    REGISTERS = const offset_of!(Context, registers),
    XMM = const offset_of!(Context, xmm),
    RAX = const offset_of!(Context, registers.rax),
    RSP = const offset_of!(Context, registers.rsp),
    RIP = const offset_of!(Context, registers.rip),
    RFLAGS = const offset_of!(Context, registers.rflags),
    KERNEL_FLAGS = const stub::KERNEL_FLAGS,
    USER_END = const USER_END,
    SHUT = const keys::SHUT,
    keys_are_used = sym keys::ARE_USED,
    was_shut = sym WAS_SHUT,
    kernel_rsp = sym KERNEL_RSP,
    context = sym CONTEXT,
    scratch = sym SCRATCH,
    trap = sym TRAP,
    crash = sym crash,
);

unsafe extern "C" {
    /// Returns whether the thread came back by a system call.
    fn gate_leave(context: *mut Context, by_jump: bool) -> bool;
    static gate_jump: u8;
    static keyed_jump: u8;
    static gate_probe: u8;
}

/// Where a program may jump, with its return address in RCX, in place of `syscall`.
pub fn direct_entry() -> usize {
    if stub::has_keys() { &raw const keyed_jump } else { &raw const gate_jump }.addr()
}

/// Whether a program faults on a byte of the kernel's.
pub fn stops_a_read_of(byte: *const u8) -> bool {
    let mut context = Context::new_zeroed();
    let (rip, rflags) = ((&raw const gate_probe).addr(), stub::KERNEL_FLAGS as usize);
    context.registers = Registers { rip, rflags, rdi: byte.addr(), ..context.registers };
    take_interrupt();
    matches!(run(&mut context), Trap::Exception { vector, .. } if usize::from(vector) == PAGE_FAULT)
}

pub fn take_interrupt() -> bool {
    INTERRUPTED.swap(false, Relaxed)
}

/// Runs a thread until it traps.
pub fn run(context: &mut Context) -> Trap {
    if take_interrupt() {
        return Trap::Interrupt;
    }
    // After a system call RCX and R11 are the kernel's to use, so a jump serves in place of IRET.
    let Registers { rcx, rip, r11, rflags, .. } = context.registers;
    let by_jump = rcx == rip && r11 == rflags && rflags & TRAP_FLAG == 0;
    // SAFETY: the kernel has no thread-local storage. The gate keeps the registers that a callee
    // must, and touches no kernel memory but `context`. The library OS keeps RIP and both bases
    // canonical.
    let is_syscall = unsafe {
        asm!("wrfsbase {}", "wrgsbase {}", in(reg) context.fs_base, in(reg) context.gs_base);
        let is_syscall = gate_leave(context, by_jump);
        asm!("rdfsbase {}", "rdgsbase {}", out(reg) context.fs_base, out(reg) context.gs_base);
        is_syscall
    };
    if is_syscall {
        return Trap::Syscall;
    }
    let [vector, error, rip, rflags, rsp, address] = TRAP.each_ref().map(|word| word.load(Relaxed));
    context.registers = Registers { rip, rflags, rsp, ..context.registers };
    match vector {
        FIRST_INTERRUPT.. => Trap::Interrupt,
        PAGE_FAULT => Trap::Exception { vector: vector as u8, error, address },
        _ => Trap::Exception { vector: vector as u8, error, address: 0 },
    }
}

extern "C" fn crash() -> ! {
    static CRASHED: AtomicBool = AtomicBool::new(false);
    // Reporting the first exception may be what caused this one.
    if CRASHED.swap(true, Relaxed) {
        crate::ports::power_off();
    }
    let [vector, error, rip, _, _, address] = TRAP.each_ref().map(|word| word.load(Relaxed));
    panic!("exception {vector} (error {error:#x}, address {address:#x}) at {rip:#x}")
}
