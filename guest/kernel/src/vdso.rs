//! The vDSO: a one-page shared object that reads the clocks without a system call.
//!
//! Runtime clients read the clock about a hundred times in each invocation. The page ends with
//! the [`TimeBase`] that its code reads, and the library OS maps it into every program.

use core::arch::global_asm;
use core::mem::offset_of;

use quickmatch_libos::machine::{Frame, TimeBase};

use crate::layout::physical;

global_asm!(
    r#"
    .section .data.vdso, "aw"
    .balign 4096
    .global vdso, vdso_time_base
vdso:
    .ascii "\177ELF\2\1\1\0\0\0\0\0\0\0\0\0"
    .word 3, 62                 // a shared object, for x86-64
    .long 1
    .quad 0, vdso_segments - vdso, 0
    .long 0
    .word 64, 56, 2, 64, 0, 0
vdso_segments:
    .long 1, 5                  // PT_LOAD
    .quad 0, 0, 0, 4096, 4096, 4096
    .long 2, 4                  // PT_DYNAMIC
    .quad vdso_dynamic - vdso, vdso_dynamic - vdso, 0, 16 * 9, 16 * 9, 8
vdso_dynamic:
    .quad 4, vdso_hash - vdso
    .quad 5, vdso_strings - vdso
    .quad 6, vdso_symbols - vdso
    .quad 10, vdso_strings_end - vdso_strings
    .quad 11, 24
    .quad 14, vdso_name - vdso_strings
    .quad 0x6ffffff0, vdso_symbol_versions - vdso
    .quad 0x6ffffffc, vdso_version - vdso
    .quad 0, 0
vdso_symbols:
    .quad 0, 0, 0
    .irp name, clock_gettime, gettimeofday, time
    .long vdso_\name\()_name - vdso_strings
    .word 0x12, 1               // a global function
    .quad vdso_\name - vdso, 0
    .endr
vdso_hash:
    .long 1, 4, 1, 0, 2, 3, 0   // one bucket, which chains all three
vdso_version:                   // Go's runtime does not start without one
    .word 1, 0, 2, 1
    .long 0x3ae75f6, 20, 0, vdso_version_name - vdso_strings, 0
vdso_symbol_versions:
    .word 0, 2, 2, 2
vdso_strings:
    .byte 0
vdso_version_name:
    .asciz "LINUX_2.6"
vdso_name:
    .asciz "linux-vdso.so.1"
    .irp name, clock_gettime, gettimeofday, time
vdso_\name\()_name:
    .asciz "__vdso_\name"
    .endr
vdso_strings_end:

    // Gives the clock whose base is at offset `rcx` as seconds in `rax` and nanoseconds in `rdx`.
    .balign 16
vdso_read:
    lea r8, [rip + vdso_time_base]
2:  mov r9, [r8 + {TIMESTAMP}]
    lfence
    rdtsc
    shl rdx, 32
    or rax, rdx
    xor edx, edx
    sub rax, r9
    cmovb rax, rdx
    mul qword ptr [r8 + {PERIOD}]
    shrd rax, rdx, 32
    add rax, [r8 + rcx]
    cmp r9, [r8 + {TIMESTAMP}]  // The thread may have been preempted, and the guest restored.
    jne 2b
    xor edx, edx
    mov ecx, 1000000000
    div rcx
    ret

vdso_clock_gettime:
    cmp edi, 32
    jae 3f
    mov ecx, {UNIX}
    mov eax, 0x821              // REALTIME, REALTIME_COARSE, TAI
    bt eax, edi
    jc 2f
    mov ecx, {MONOTONIC}
    mov eax, 0xd2               // MONOTONIC, MONOTONIC_RAW, MONOTONIC_COARSE, BOOTTIME
    bt eax, edi
    jnc 3f
2:  call vdso_read
    mov [rsi], rax
    mov [rsi + 8], rdx
    xor eax, eax
    ret
3:  mov eax, 228
    syscall
    ret

vdso_gettimeofday:
    test rdi, rdi
    jz 2f
    mov ecx, {UNIX}
    call vdso_read
    mov [rdi], rax
    imul rdx, rdx, 274877907    // divides by 1000
    shr rdx, 38
    mov [rdi + 8], rdx
2:  xor eax, eax
    test rsi, rsi
    jz 3f
    mov [rsi], rax
3:  ret

vdso_time:
    mov ecx, {UNIX}
    call vdso_read
    test rdi, rdi
    jz 2f
    mov [rdi], rax
2:  ret

    .org vdso + 4096 - 64
vdso_time_base:
    .skip 64
    .text
    "#,
    TIMESTAMP = const offset_of!(TimeBase, timestamp),
    PERIOD = const offset_of!(TimeBase, period),
    MONOTONIC = const offset_of!(TimeBase, monotonic),
    UNIX = const offset_of!(TimeBase, unix),
);

unsafe extern "C" {
    static vdso: u8;
    static mut vdso_time_base: TimeBase;
}

pub fn frame() -> Frame {
    Frame::at(physical(&raw const vdso))
}

pub fn publish(base: TimeBase) {
    // SAFETY: the room is aligned and large enough, and no thread runs while the kernel does.
    unsafe { (&raw mut vdso_time_base).write_volatile(base) }
}
