# A guest that runs on any KVM. It prints its command line, and then obeys the serial port:
#
#   +  counts, in a page of its own, and prints the count as a letter from "a"
#   q  asks to exit
#   !  triple-faults

    .intel_syntax noprefix
    .set DATA, 0x3f8
    .set LINE_STATUS, 0x3fd
    .set COUNT, 0x800000

    .global _start
_start:
    mov esi, [rsi + 0x228]
    mov dx, DATA
1:  mov al, [rsi]
    inc rsi
    test al, al
    jz end_line
    out dx, al
    jmp 1b

end_line:
    mov al, '\n'
    out dx, al
listen:
    mov dx, LINE_STATUS
    in al, dx
    test al, 1
    jz listen
    mov dx, DATA
    in al, dx
    cmp al, 'q'
    je quit
    cmp al, '!'
    je crash
    cmp al, '+'
    jne listen
    mov al, [COUNT]
    inc byte ptr [COUNT]
    add al, 'a'
    out dx, al
    jmp end_line

quit:
    mov al, 0xfe
    out 0x64, al
    jmp quit

crash:
    lidt [rip + no_table]
    ud2

no_table:
    .fill 10
