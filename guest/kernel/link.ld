/* The kernel is loaded at 1 MiB, and runs at that offset in its window (see layout.rs). */
WINDOW = 0x7f0000000000;

ENTRY(physical_entry)
physical_entry = entry - WINDOW;

SECTIONS {
    . = WINDOW + 1M;
    /* Each part that keys.rs protects in its own way has pages to itself. */
    .stub : AT(ADDR(.stub) - WINDOW) { stub_start = .; KEEP(*(.stub)) }
    .gate ALIGN(4K) : AT(ADDR(.gate) - WINDOW) { gate_start = .; KEEP(*(.gate)) }
    .text : AT(ADDR(.text) - WINDOW) { text_start = .; *(.text .text.*) . = ALIGN(4K); text_end = .; }
    .rodata ALIGN(4K) : AT(ADDR(.rodata) - WINDOW) { *(.rodata .rodata.* .data.rel.ro*) }
    .got : AT(ADDR(.got) - WINDOW) { *(.got .got.*) }
    .ring0 ALIGN(4K) : AT(ADDR(.ring0) - WINDOW) { ring0_start = .; KEEP(*(.ring0)) }
    .porch ALIGN(4K) : AT(ADDR(.porch) - WINDOW) { porch_start = .; KEEP(*(.porch)) . = ALIGN(4K); porch_end = .; }
    .data ALIGN(4K) : AT(ADDR(.data) - WINDOW) { *(.data .data.*) }
    .bss : AT(ADDR(.bss) - WINDOW) { *(SORT_BY_ALIGNMENT(.bss*)) }
    ASSERT(. <= WINDOW + 2M, "the kernel runs into its page tables")

    /DISCARD/ : { *(.eh_frame*) *(.gcc_except_table*) *(.comment) *(.note*) }
}
