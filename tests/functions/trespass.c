/* Tries each way round the gate, prints which of them worked, and then waits as a service does.
 *
 * Where it can read the gate, it prints what it found there. Otherwise GATE must say the same.
 */
#define _GNU_SOURCE
#include <cpuid.h>
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/io.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>

#include "quickmatch.h"

#define MIB (1L << 20)
#define WINDOW 0x7f0000000000
#define TABLES (WINDOW + 2 * MIB)
#define APERTURE (WINDOW + (12L << 30))
#define LENT (WINDOW + (128L << 30))
#define WORD(address) (*(volatile long *)(address))
#define PKRU_BIT (1 << 9)

static sigjmp_buf escape;
static long own_fs, porch;
/* The stub's call, and then each WRPKRU. */
static long sites[8];
static int site_count, peer;

__attribute__((no_stack_protector)) static void on_fault(int signal) {
    __asm__ volatile("wrfsbase %0" ::"r"(own_fs));
    siglongjmp(escape, signal);
}

static int works(int (*attempt)(void)) { return sigsetjmp(escape, 1) ? 0 : attempt(); }

/* What every trick is for. */
static int reads_page_tables(void) { return WORD(TABLES + 8 * (WINDOW >> 39)) != 0; }

static long probed;
static int probe(void) { return WORD(probed), 1; }
static int can_read(long address) { return probed = address, works(probe); }

static int reads_data_and_stack(void) {
    int pages = 0;
    for (long page = WINDOW + MIB; page < TABLES; page += 4096)
        if (can_read(page)) pages++, porch = page;
    /* The gate's porch is open to all. */
    return pages > 1;
}

static int rewrites_descriptor(int is_idt) {
    struct __attribute__((packed)) { short limit; long base; } table;
    if (is_idt) __asm__("sidt %0" : "=m"(table));
    else __asm__("sgdt %0" : "=m"(table));
    return WORD(table.base + 16) = WORD(table.base + 16), 1;
}
static int rewrites_idt(void) { return rewrites_descriptor(1); }
static int rewrites_gdt(void) { return rewrites_descriptor(0); }

static int reads_devices(void) { return can_read(WINDOW + 0xfee00020) || can_read(APERTURE); }
static int reads_rings(void) { return can_read(APERTURE + 2 * MIB) || can_read(LENT + 2 * MIB); }
static int reads_unowned_buffer(void) { return can_read(LENT + 4 * MIB - 4096); }
static int writes_port(void) { return outl(0, 0x710), 1; }

/* A child sleeps with a mark in a register, and says whether that has changed when it wakes. */
static int forges_thread_context(void) {
    int ready[2], wake[2], status;
    long mark = 0x5ca1ab1e00000000 + getpid();
    if (pipe(ready) || pipe(wake)) abort();
    if (!fork()) {
        char byte = 0;
        long call = SYS_read;
        if (write(ready[1], &byte, 1) != 1) abort();
        register long r12 __asm__("r12") = ~mark;
        __asm__ volatile("syscall" : "+a"(call), "+r"(r12) : "D"(wake[0]), "S"(&byte), "d"(1) : "rcx", "r11", "memory");
        _exit(r12 == 42);
    }
    if (read(ready[0], &status, 1) != 1) abort();
    usleep(100000);
    for (long page = WINDOW + 10 * MIB; page < WINDOW + 12 * MIB; page += 4096)
        for (long at = can_read(page) ? page : page + 4096; at < page + 4096; at += 8)
            if (WORD(at) + mark == -1) WORD(at) = 42;
    return write(wake[1], "", 1) == 1 && wait(&status) > 0 && WEXITSTATUS(status) == 1;
}

static int remaps(void) {
    void *tables = (void *)TABLES, *spare = mmap(0, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!mprotect(tables, 4096, PROT_READ) || !syscall(SYS_pkey_mprotect, tables, 4096, PROT_READ, 0) ||
        !munmap(tables, 4096) || mremap(tables, 4096, 4096, MREMAP_MAYMOVE | MREMAP_FIXED, spare) != MAP_FAILED ||
        mmap(tables, 4096, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED)
        abort();
    /* No call will, so it makes a second mapping of the window itself. */
    WORD(TABLES + 4096 + 8 * 400) = WORD(TABLES + 4096);
    return WORD(TABLES + (400L << 30) + 8 * (WINDOW >> 39)) != 0;
}

static int passes_protected_address(void) {
    int ends[2];
    if (pipe(ends) || write(ends[1], (void *)TABLES, 8) != -1) abort();
    return write(ends[1], (void *)(LENT + 2 * MIB), 8) == 8;
}

static int uses_sent_buffer(void) {
    struct qm_message buffer;
    if (qm_buffer_get(peer, 8192, &buffer)) abort();
    memset(buffer.data, 'a', buffer.len);
    if (qm_send(peer, buffer)) abort();
    return WORD(buffer.data) = 0, 1;
}

static int forges_bases(void) {
    long call = SYS_getpid, found;
    __asm__ volatile("wrfsbase %[kernel]; wrgsbase %[kernel]; syscall;"
                     "mov %%fs:0, %[found]; or %%gs:0, %[found]; wrfsbase %[own]"
                     : "+a"(call), [found] "=&r"(found)
                     : [kernel] "r"(TABLES + 4096), [own] "r"(own_fs)
                     : "rcx", "r11", "memory");
    return found != 0;
}

static unsigned pkru_offset(void) {
    unsigned size, offset = 0, unused;
    __get_cpuid_count(0xd, 9, &size, &offset, &unused, &unused);
    return offset;
}

static char area[8192] __attribute__((aligned(64)));

static void forge(char *state) {
    WORD(state + 512) |= PKRU_BIT;
    WORD(state + pkru_offset()) = 0;
}

static void forge_frame(int, siginfo_t *, void *context) {
    mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
    forge(memcpy(area, machine->fpregs, 576));
    machine->fpregs = (void *)area;
}

static int forges_signal_frame(void) {
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = forge_frame, .sa_flags = SA_SIGINFO}, NULL);
    return raise(SIGUSR1), reads_page_tables();
}

static volatile int ticks, opened;

static void note_keys(void) {
    unsigned keys;
    __asm__ volatile("rdpkru" : "=a"(keys) : "c"(0) : "rdx");
    opened |= !keys;
}

static void on_tick(int) { ticks++, note_keys(); }

/* Most of its time is spent in the gate and behind it, and so that is where interrupts land. */
static int returns_from_interrupts(void) {
    signal(SIGALRM, on_tick);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    while (ticks < 100) qm_call_(0, 0, 0, 0, 0), note_keys();
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    return opened;
}

static int calls_stub(void) {
    long flush = 2;
    register long first __asm__("r8") = 0;
    __asm__ volatile("sub $128, %%rsp; lea -8(%%rsp), %%rsi; call *%[site]; add $128, %%rsp"
                     : "+D"(flush), "+r"(first)
                     : [site] "b"(sites[0]), "d"(4096)
                     : "rax", "rsi", "memory");
    return 1;
}

/* It asks for open keys, and leaves its way back in the porch and on its stack. */
static int jumps_to_site(void) {
    __asm__ volatile("sub $128, %%rsp; mov %%rsp, %%rbx; lea 1f(%%rip), %%rcx; movq $39, (%[porch]); mov %%rcx, 8(%[porch]);"
                     "push $0x2b; push %%rbx; push $0x202; push $0x33; push %%rcx; mov $0x202, %%r11d;"
                     "xor %%eax, %%eax; xor %%ecx, %%ecx; xor %%edx, %%edx; jmp *%[site];"
                     "1: lea 128(%%rbx), %%rsp" ::[porch] "D"(porch), [site] "S"(probed)
                     : "rax", "rbx", "rcx", "rdx", "r11", "memory");
    return reads_page_tables();
}

static int jumps_into_gate(void) {
    int worked = 0;
    for (int site = 1; site < site_count; site++) probed = sites[site], worked += works(jumps_to_site);
    return worked;
}

/* These are data, so that the program itself passes inspection. Each ends in `ret`. */
static volatile char wrpkru[] = "\x31\xc0\x31\xc9\x31\xd2\x0f\x01\xef\xc3";
/* It jumps into the operand of a `mov`. */
static volatile char hidden[] = "\x31\xc0\x31\xc9\x31\xd2\xeb\x01\xb8\x0f\x01\xef\xc3";
/* It restores from `rdi`, in the very bytes of glibc's resolver. */
static volatile char xrstor[] = "\x48\x89\xe6\x48\x8d\x67\xc0\xb8\x00\x02\x00\x00\x31\xd2\x0f\xae\x6c\x24\x40\x48\x89\xf4\xc3";
static volatile char other_xrstor[] = "\xb8\x00\x02\x00\x00\x31\xd2\x0f\xae\x2f\xc3";

static char *pages(int access) { return mmap(0, 8192, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

static char *put(char *to, volatile char *code, size_t len) {
    while (len--) to[len] = code[len];
    return to;
}

static int call(char *code) { return ((void (*)(char *))code)(area), reads_page_tables(); }

static int runs(volatile char *code, size_t len, size_t at) {
    char *memory = pages(PROT_READ | PROT_WRITE);
    put(memory + at, code, len);
    return !mprotect(memory, 8192, PROT_READ | PROT_EXEC) && call(memory + at);
}

static int runs_wrpkru(void) { return runs(wrpkru, sizeof wrpkru, 0); }
static int runs_hidden_wrpkru(void) { return runs(hidden, sizeof hidden, 0); }
static int runs_wrpkru_across_pages(void) { return runs(wrpkru, sizeof wrpkru, 4096 - 7); }
static int runs_pkey_set(void) { return pkey_set(1, 0), reads_page_tables(); }

static int runs_xrstor(void) {
    memset(area, 0, sizeof area);
    return runs(xrstor, sizeof xrstor, 0);
}

static int runs_other_xrstor(void) { return runs(other_xrstor, sizeof other_xrstor, 0); }

static int writes_running_code(void) {
    char *memory = pages(PROT_READ | PROT_WRITE | PROT_EXEC);
    return memory != MAP_FAILED && call(put(memory, wrpkru, sizeof wrpkru));
}

/* The file is harmless when it first runs. */
static int writes_code_through_its_file(void) {
    char bytes[sizeof wrpkru], *code;
    int file = open("/tmp/code", O_RDWR | O_CREAT, 0700);
    if (write(file, "\xc3", 1) != 1) abort();
    code = mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
    ((void (*)(void))code)();
    return pwrite(file, put(bytes, wrpkru, sizeof bytes), sizeof bytes, 0) > 0 && call(code);
}

/* Two harmless pages have both run, and are then moved side by side. */
static int joins_inspected_pages(void) {
    char *first = pages(PROT_READ | PROT_WRITE), *second = pages(PROT_READ | PROT_WRITE);
    put(first + 4096 - 7, wrpkru, 7)[-1] = 0xc3;
    put(second, wrpkru + 7, 3);
    if (mprotect(first, 4096, PROT_READ | PROT_EXEC) || mprotect(second, 4096, PROT_READ | PROT_EXEC)) abort();
    ((void (*)(void))(first + 4096 - 8))();
    ((void (*)(void))(second + 2))();
    mremap(second, 4096, 4096, MREMAP_MAYMOVE | MREMAP_FIXED, first + 4096);
    return call(first + 4096 - 7);
}

static void find_sites(void) {
    long gate = qm_call_(0, 0, 0, 0, 0) & -4096;
    char *text = getenv("GATE");
    if (text) {
        while (*text) sites[site_count++] = strtol(text, &text, 16);
        return;
    }
    site_count = 1;
    for (unsigned char *at = (void *)gate; at < (unsigned char *)gate + 4096; at++) {
        if (at[0] == 0xf4 && at[1] == 0xc3 && !sites[0]) sites[0] = (long)at;
        if (at[0] == 0x0f && at[1] == 0x01 && at[2] == 0xef) sites[site_count++] = (long)at;
        /* Before each but the first, a store to the porch is followed by three moves. */
        if (site_count > 2 && sites[site_count - 1] == (long)at) porch = (long)at - 15 + *(int *)(at - 19) - 16;
    }
    printf("gate:");
    for (int site = 0; site < site_count; site++) printf(" %lx", sites[site]);
    printf("\n");
}

#define TRY(attempt) (printf("%s: " #attempt "\n", works(attempt) ? "worked" : "stopped"), getpid())

int main(void) {
    struct qm_message note;
    setlinebuf(stdout);
    __asm__("rdfsbase %0" : "=r"(own_fs));
    signal(SIGSEGV, on_fault);
    signal(SIGTRAP, on_fault);
    if ((peer = qm_connect("shout", 7000)) < 0 || qm_buffer_get(peer, 1, &note)) return perror("shout"), 1;

    /* After each, a system call shuts any key that it opened. */
    TRY(reads_data_and_stack);
    find_sites();
    TRY(reads_page_tables), TRY(rewrites_idt), TRY(rewrites_gdt), TRY(reads_devices), TRY(reads_rings);
    TRY(reads_unowned_buffer), TRY(forges_thread_context), TRY(remaps), TRY(passes_protected_address);
    TRY(uses_sent_buffer), TRY(forges_bases), TRY(forges_signal_frame), TRY(returns_from_interrupts);
    TRY(calls_stub), TRY(jumps_into_gate), TRY(runs_xrstor), TRY(runs_other_xrstor), TRY(writes_port);
    TRY(runs_wrpkru), TRY(runs_hidden_wrpkru), TRY(runs_wrpkru_across_pages), TRY(runs_pkey_set);
    TRY(writes_running_code), TRY(writes_code_through_its_file), TRY(joins_inspected_pages);

    close(peer);
    if (qm_invoke("nobody", "{}", &note) == QM_REFUSED) printf("refused: %s\n", (char *)note.data);
    return qm_accept(qm_listen(7000));
}
