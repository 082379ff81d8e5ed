//! All of ring 0: it boots, reflects traps to the gate, loads page tables, and halts.
//!
//! It keeps to plain integer instructions, since some hosts emulate it and know no others.
//! Ring 3 calls it by executing `hlt`, which faults: `syscall` is the program's, and on those
//! hosts does not leave ring 3.
//!
//! [Keys](crate::keys) bind ring 0 too, so it opens them on entry. What they were tells it whether
//! the kernel was running: it serves nobody else, and resumes nobody else with them open.

use core::arch::global_asm;
use core::ops::Range;

use quickmatch_abi::PAGE_SIZE;
use quickmatch_abi::shm::device::PORT_DOORBELL;

use crate::layout::{TABLES, WINDOW};
use crate::{apic, gate, keys, ports, window};

/// Selectors. They are Linux's, in the order that `sysret` demands.
const KERNEL_CODE: u64 = 0x10;
const USER_DATA: u64 = 0x2b;
const USER_CODE: u64 = 0x33;
const TASK: u64 = 0x40;

/// Interrupts on, and the bit that is always set.
pub const KERNEL_FLAGS: u64 = 0x202;

const EXCEPTIONS: usize = 32;
const VECTORS: usize = 48;
const BREAKPOINT: usize = 3;

const STACK_SIZE: usize = 256 * 1024;

/// The ports that the I/O bitmap covers. Those above are closed.
const PORTS: usize = PORT_DOORBELL as usize + 8;

/// What ring 3 may ask for.
#[repr(u64)]
enum Service {
    LoadTables,
    Halt,
    Flush,
    WriteByte,
    WriteWord,
}

#[repr(C, packed)]
struct TaskState {
    _reserved: u32,
    ring0_stack: u64,
    _other_stacks: [u64; 3],
    interrupt_stack: u64,
    _rest: [u8; 58],
    bitmap_offset: u16,
    /// A set bit closes a port. The CPU reads one byte past the last.
    bitmap: [u8; PORTS / 8 + 1],
}

#[repr(C, align(16))]
struct Tables {
    interrupts: [[u64; 2]; VECTORS],
    task: TaskState,
    /// The stack of ring 0, which never holds more than one frame and a few registers.
    stack: [u64; 32],
}

// SAFETY: all of it is integers.
#[unsafe(link_section = ".ring0")]
static mut CPU_TABLES: Tables = unsafe { core::mem::zeroed() };

global_asm!(
    r#"
    .section .stub, "ax"

    // Sets PKRU, and leaves what it was in `keys_were`. Only `rax` and the flags are lost.
    .macro swap_keys value
    cmp byte ptr [rip + cpu_has_keys], 0
    je 9f
    push rcx
    push rdx
    xor ecx, ecx
    rdpkru
    push rax
    mov eax, \value
    wrpkru
    pop qword ptr [rip + keys_were]
    pop rdx
    pop rcx
9:
    .endm

    .global entry
entry:
    // The VMM maps low memory where it lies. Map 4 MiB there and in the window, and move up.
    mov eax, {TABLES}
    mov qword ptr [rax], {TABLES} + 0x1000 + {LINK}
    mov qword ptr [rax + 8 * ({WINDOW} >> 39)], {TABLES} + 0x1000 + {LINK}
    mov qword ptr [rax + 0x1000], {TABLES} + 0x2000 + {LINK}
    mov qword ptr [rax + 0x2000], {PAGE}
    mov qword ptr [rax + 0x2008], 0x200000 + {PAGE}
    mov cr3, rax
    movabs rax, offset in_window
    jmp rax
in_window:
    lea rsp, [rip + kernel_stack_top]

    // The task descriptor wants its base in pieces. The window's low half is zero.
    lea rax, [rip + {cpu_tables} + {TASK_STATE}]
    or dword ptr [rip + segments + {TASK} + 2], eax
    lgdt [rip + segments_pointer]
    lidt [rip + interrupts_pointer]
    mov eax, {TASK}
    ltr ax

    mov rax, cr0
    and eax, ~0x6000000c        // caches on; no FPU emulation, no lazy switch
    or eax, 0x10022             // WP, NE, MP
    mov cr0, rax
    mov r8, cr4
    or r8d, 0x10600             // FSGSBASE, OSXMMEXCPT, OSFXSR
    mov cr4, r8
    mov eax, 1
    cpuid
    test ecx, 1 << 26           // A host that hides XSAVE from ring 0 has it on in ring 3.
    jz 3f
    or r8d, 1 << 18
    mov cr4, r8
    mov eax, 0xd
    xor ecx, ecx
    cpuid
    and eax, {COMPONENTS}
    xor ecx, ecx
    xor edx, edx
    xsetbv
3:  lea r9, [rip + gate_syscall]
    mov eax, 7
    xor ecx, ecx
    cpuid
    test ecx, 1 << 3            // PKU
    jz 4f
    mov rax, cr4
    or eax, 1 << 22
    mov cr4, rax
    xor eax, eax
    xor ecx, ecx
    xor edx, edx
    wrpkru
    mov byte ptr [rip + cpu_has_keys], 1
    lea r9, [rip + keyed_syscall]
4:  mov ecx, 0xc0000080         // EFER: no-execute pages and `syscall`
    rdmsr
    or eax, 0x801
    wrmsr
    inc ecx                     // STAR
    xor eax, eax
    mov edx, (({USER_DATA} - 8) << 16) + {KERNEL_CODE}
    wrmsr
    inc ecx                     // LSTAR
    mov eax, r9d
    mov edx, {WINDOW} >> 32
    wrmsr
    add ecx, 2                  // SFMASK: AC, NT, DF and TF. Interrupts have their own stack.
    mov eax, 0x44500
    xor edx, edx
    wrmsr

    mov rdi, rsi
    lea rsi, [rsp - 8]
    lea rax, [rip + {start}]

    // Goes to `rax` in ring 3, with the stack pointer `rsi`.
to_ring3:
    push {USER_DATA}
    push rsi
    push {KERNEL_FLAGS}
    push {USER_CODE}
    push rax
    iretq

    .balign 16
    .global exception_entries
exception_entries:
    .set vector, 0
    .rept {EXCEPTIONS}
    .balign 16
    .if ((0x60227d00 >> vector) & 1) == 0
    push 0                      // in place of an error code
    .endif
    .byte 0x6a, vector          // push
    jmp exception
    .set vector, vector + 1
    .endr

    // An interrupt never disturbs the kernel. It is noted, for the next return to the program.
    .global interrupt_entry
interrupt_entry:
    push rax
    swap_keys 0
    movabs rax, {END_OF_INTERRUPT}
    mov dword ptr [rax], 0
    mov rax, [rsp + 8]
    shr rax, 39
    cmp eax, {WINDOW} >> 39
    jne 2f
    mov byte ptr [rip + {interrupted}], 1
    swap_keys [rip+keys_were]
    pop rax
    iretq
2:  pop rax
    push 0
    push {EXCEPTIONS}
    push rax
    jmp reflect

    // The stack holds: rax, vector, error, rip, cs, rflags, rsp, ss.
exception:
    push rax
    swap_keys 0
    // A program that jumps into the kernel's code is still the program.
    test byte ptr [rip + keys_were], {SHUT}
    jz 2f
    mov byte ptr [rip + {was_shut}], 1
    mov rax, cr2
    jmp reflect
2:  lea rax, [rip + service_request]
    cmp rax, [rsp + 24]
    je service
    lea rax, [rip + copy_instruction]
    cmp rax, [rsp + 24]
    mov rax, cr2
    jne reflect
    // The kernel's copy of a program's memory faulted: make it return the address.
    add qword ptr [rsp + 24], 2
    add rsp, 24
    iretq

reflect:
    mov [rip + {trap} + 40], rax
    pop rax
    pop qword ptr [rip + {trap}]
    pop qword ptr [rip + {trap} + 8]
    pop qword ptr [rip + {trap} + 16]
    add rsp, 8
    pop qword ptr [rip + {trap} + 24]
    pop qword ptr [rip + {trap} + 32]
    push qword ptr [rip + {kernel_rsp}]
    push {KERNEL_FLAGS}
    push {USER_CODE}
    push qword ptr [rip + gate_trap_address]
    iretq

    // The service is in `rdi`, and its arguments in `r8` and `rdx`.
service:
    cmp edi, {HALT}
    je halt
    ja 3f
    mov cr3, r8
served:
    lea rax, [rip + service_request + 1]
    jmp to_ring3
3:  cmp edi, {WRITE_BYTE}
    mov eax, r8d
    je 5f
    ja 6f
4:  invlpg [r8]
    add r8, {PAGE_SIZE}
    cmp r8, rdx
    jb 4b
    jmp served
5:  out dx, al
    jmp served
6:  out dx, eax
    jmp served
halt:
    cmp byte ptr [rip + {interrupted}], 0
    jne served
    sti
    hlt                         // The interrupt overwrites our frame, which we no longer need.
    cli
    jmp served

    .section .gate, "ax"
    .global call_stub
call_stub:
    mov r8, rsi
    mov rsi, rsp
service_request:
    hlt
    ret

    .global copy_or_fault
copy_or_fault:
    mov rcx, rdx
    mov rax, -1
copy_instruction:
    rep movsb
    ret

    .section .ring0, "aw"
    .balign 16
keys_were:
    .quad 0
    .global cpu_has_keys
cpu_has_keys:
    .quad 0
segments:
    .quad 0, 0
    .quad 0x00af9b000000ffff, 0x00cf93000000ffff, 0     // ring 0: code, data
    .quad 0x00cff3000000ffff, 0x00affb000000ffff, 0     // ring 3: data, code
    .quad 0x0000890000000000 + {TASK_LIMIT}, {WINDOW} >> 32
segments_pointer:
    .word segments_pointer - segments - 1
    .quad segments
interrupts_pointer:
    .word 16 * {VECTORS} - 1
    .quad {cpu_tables}
    .balign 8
gate_trap_address:
    .quad gate_trap

    .section .bss.stack, "aw", @nobits
    .balign 8192                // sorts first, so that the data follows its busy end
    .global kernel_stack_bottom
kernel_stack_bottom:
    .skip {STACK_SIZE}
kernel_stack_top:
    .text
    "#,
    WINDOW = const WINDOW,
    TABLES = const TABLES,
    LINK = const window::BOOT_LINK,
    PAGE = const window::BOOT_PAGE,
    KERNEL_CODE = const KERNEL_CODE,
    USER_CODE = const USER_CODE,
    USER_DATA = const USER_DATA,
    KERNEL_FLAGS = const KERNEL_FLAGS,
    TASK = const TASK,
    TASK_STATE = const core::mem::offset_of!(Tables, task),
    TASK_LIMIT = const size_of::<TaskState>() - 1,
    EXCEPTIONS = const EXCEPTIONS,
    VECTORS = const VECTORS,
    STACK_SIZE = const STACK_SIZE,
    COMPONENTS = const quickmatch_libos::machine::XSAVE_COMPONENTS,
    END_OF_INTERRUPT = const WINDOW + apic::END_OF_INTERRUPT,
    PAGE_SIZE = const PAGE_SIZE,
    SHUT = const keys::SHUT,
    HALT = const Service::Halt as u64,
    WRITE_BYTE = const Service::WriteByte as u64,
    was_shut = sym gate::WAS_SHUT,
    cpu_tables = sym CPU_TABLES,
    interrupted = sym gate::INTERRUPTED,
    trap = sym gate::TRAP,
    kernel_rsp = sym gate::KERNEL_RSP,
    start = sym crate::start,
);

unsafe extern "C" {
    static exception_entries: [[u8; 16]; EXCEPTIONS];
    static interrupt_entry: u8;
    static cpu_has_keys: bool;
    fn call_stub(service: Service, first: u64, second: u64);
    fn copy_or_fault(to: *mut u8, from: *const u8, len: usize) -> usize;
}

/// Fills in the tables that the stub has pointed the CPU at. Nothing may trap before this.
pub fn install() {
    // SAFETY: this runs once, and the CPU reads the tables only on a trap or a port access.
    let tables = unsafe { (&raw mut CPU_TABLES).as_mut_unchecked() };
    for (vector, entry) in tables.interrupts.iter_mut().enumerate() {
        let handler = match vector {
            ..EXCEPTIONS => (&raw const exception_entries).addr() + 16 * vector,
            _ => (&raw const interrupt_entry).addr(),
        } as u64;
        // A present interrupt gate on the first interrupt stack. Only `int3` is open to ring 3.
        let kind = if vector == BREAKPOINT { 0xee01 } else { 0x8e01 };
        let low = handler & 0xffff | KERNEL_CODE << 16 | kind << 32 | (handler >> 16) << 48;
        *entry = [low, handler >> 32];
    }
    let top = tables.stack.as_ptr_range().end.addr() as u64;
    let task = &mut tables.task;
    (task.ring0_stack, task.interrupt_stack) = (top, top);
    task.bitmap_offset = core::mem::offset_of!(TaskState, bitmap) as u16;
    task.bitmap.fill(0xff);
    for port in ports::OPEN.into_iter().flatten().map(usize::from) {
        task.bitmap[port / 8] &= !(1 << (port % 8));
    }
}

/// Whether the CPU has protection keys. Like [`close_ports`], it is only for use before the seal.
pub fn has_keys() -> bool {
    // SAFETY: the stub wrote it before it left ring 0.
    unsafe { cpu_has_keys }
}

/// Leaves ring 3 with no port but through [`write_port`].
pub fn close_ports() {
    // SAFETY: as in `install`.
    unsafe { (&raw mut CPU_TABLES).as_mut_unchecked() }.task.bitmap.fill(0xff);
}

/// Writes a byte, or else all of `value`.
///
/// # Safety
/// The device may do what the write tells it to.
pub unsafe fn write_port(port: u16, value: u32, is_byte: bool) {
    let service = if is_byte { Service::WriteByte } else { Service::WriteWord };
    // SAFETY: the caller's promise.
    unsafe { call_stub(service, value.into(), port.into()) }
}

/// Drops the translations of some pages.
pub fn flush(addresses: Range<usize>) {
    // SAFETY: the CPU finds them again in the page tables.
    unsafe { call_stub(Service::Flush, addresses.start as u64, addresses.end as u64) }
}

/// Loads a top-level page table.
///
/// # Safety
/// It must map the kernel's window.
pub unsafe fn load_tables(root: u64) {
    // SAFETY: the caller's promise keeps the kernel mapped.
    unsafe { call_stub(Service::LoadTables, root, 0) }
}

/// Sleeps until an interrupt, unless one has come since the last call.
pub fn halt() {
    // SAFETY: halting changes no state.
    unsafe { call_stub(Service::Halt, 0, 0) };
    gate::take_interrupt();
}

/// Copies bytes, or returns the address at which a page fault stopped the copy.
///
/// # Safety
/// Each range must be valid for its use, or be addresses that a program may have.
pub unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> Result<(), usize> {
    // SAFETY: the caller's promise, and the stub catches a fault on a program's address.
    match unsafe { copy_or_fault(to, from, len) } {
        usize::MAX => Ok(()),
        address => Err(address),
    }
}
