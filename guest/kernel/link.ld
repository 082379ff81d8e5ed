/* The kernel is loaded at 1 MiB, and runs at that offset in its window (see layout.rs). */
WINDOW = 0x7f0000000000;

ENTRY(physical_entry)
physical_entry = entry - WINDOW;

SECTIONS {
    . = WINDOW + 1M;
    /* The gate and the stub have a page to themselves, as have the constants and the data, so
       that each can be given its own protection. */
    .gate : AT(ADDR(.gate) - WINDOW) { KEEP(*(.gate)) }
    .text ALIGN(4K) : AT(ADDR(.text) - WINDOW) { *(.text .text.*) }
    .rodata ALIGN(4K) : AT(ADDR(.rodata) - WINDOW) { *(.rodata .rodata.* .data.rel.ro*) }
    .got : AT(ADDR(.got) - WINDOW) { *(.got .got.*) }
    .data ALIGN(4K) : AT(ADDR(.data) - WINDOW) { *(.data .data.*) }
    .bss : AT(ADDR(.bss) - WINDOW) { *(SORT_BY_ALIGNMENT(.bss*)) }
    ASSERT(. <= WINDOW + 2M, "the kernel runs into its page tables")

    /DISCARD/ : { *(.eh_frame*) *(.gcc_except_table*) *(.comment) *(.note*) }
}
