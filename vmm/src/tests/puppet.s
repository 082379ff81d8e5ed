// A guest that obeys commands of three 64-bit words: first its script's, then the channel's.
// In the interpreter r8 and r9 are a command's operands, and r15 is the place in the script.

.pushsection .rodata
.balign 32
.globl PUPPET
PUPPET:
    mov esp, {STACK}
    lgdt [{GDTR}]
    mov eax, {TABLES}
    mov cr3, rax
    mov rax, cr4
    or eax, 0x200                   // SSE
    mov cr4, rax
    mov eax, 1
    cpuid
    bt ecx, 26                      // A host that hides XSAVE has AVX on in ring 3 all the same.
    jnc 1f
    mov rax, cr4
    bts eax, 18
    mov cr4, rax
    mov eax, 7
    xor ecx, ecx
    xor edx, edx
    xsetbv
1:  mov eax, 0x18
    ltr ax
    mov r15d, {SCRIPT}
    cmp byte ptr [{PRIVILEGED}], 0
    jne .Lnext
    push 0x2b
    push {STACK}
    push 2
    push 0x33
    lea rax, [rip + .Lnext]
    push rax
    iretq

.Lnext:
    mov rbx, [r15]
    test rbx, rbx
    jz .Lfrom_channel
    mov r8, [r15 + 8]
    mov r9, [r15 + 16]
    add r15, 24
    jmp .Lobey
.Lfrom_channel:
    call .Lget_word
    mov rbx, rdi
    call .Lget_word
    mov r8, rdi
    call .Lget_word
    mov r9, rdi
.Lobey:
    lea rax, [rip + .Lcommands]
    shl ebx, 5
    lea rax, [rax + rbx - 32]
    call rax
    jmp .Lnext

// One command every 32 bytes, in the order of `Command`.
.balign 32
.Lcommands:                         // Load
    mov rdi, [r8]
    jmp .Lput_word
.balign 32                          // Load32
    mov edi, [r8]
    jmp .Lput_word
.balign 32                          // Store
    mov [r8], r9
    ret
.balign 32                          // Store32
    mov [r8], r9d
    ret
.balign 32                          // Out8
    mov edx, r8d
    mov eax, r9d
    out dx, al
    ret
.balign 32                          // Out32
    mov edx, r8d
    mov eax, r9d
    out dx, eax
    ret
.balign 32                          // Print
1:  mov edx, 0x3f8
    mov al, [r8]
    out dx, al
    inc r8
    dec r9
    jnz 1b
    ret
.balign 32                          // Echo
1:  call .Lget_byte
    call .Lput_byte
    dec r8
    jnz 1b
    ret
.balign 32                          // Await
1:  cmp [r8], r9w
    jne 1b
    ret
.balign 32                          // Count
1:  inc qword ptr [r8]
    jmp 1b
.balign 32                          // Scribble
1:  mov [r8 + 8], r8
    add r8, 4096
    dec r9
    jnz 1b
    ret
.balign 32                          // SwapRegister
    mov rdi, r14
    mov r14, r8
    jmp .Lput_word
.balign 32                          // SwapVector
    vextractf128 xmm0, ymm3, 1
    vmovq rdi, xmm0
    vmovq xmm0, r8
    vinsertf128 ymm3, ymm3, xmm0, 1
    jmp .Lput_word
.balign 32                          // SwapMsr
    mov ecx, r8d
    rdmsr
    mov edi, eax
    mov eax, r9d
    wrmsr
    jmp .Lput_word
.balign 32                          // Crash
    ud2

.Lget_word:                         // into rdi
    mov esi, 8
1:  call .Lget_byte
    mov dil, cl
    ror rdi, 8
    dec esi
    jnz 1b
    ret

.Lput_word:                         // from rdi
    mov esi, 8
1:  mov ecx, edi
    call .Lput_byte
    shr rdi, 8
    dec esi
    jnz 1b
    ret

.Lpark:
    mov eax, -1
    mov edx, {DOORBELL}
    out dx, eax
.Lget_byte:                         // into cl
    movzx ecx, word ptr [{IN_CONSUMED}]
    mov eax, [{IN_CONSUMED}]
    cmp eax, [{IN_PRODUCED}]
    je .Lpark
    mov cl, [rcx + {IN_DATA}]
    inc dword ptr [{IN_CONSUMED}]
    ret

.Lflush:
    xor eax, eax
    mov edx, {DOORBELL}
    out dx, eax
.Lput_byte:                         // from cl
    mov eax, [{OUT_PRODUCED}]
    movzx edx, ax
    sub eax, [{OUT_CONSUMED}]
    cmp eax, 0x10000
    je .Lflush
    mov [rdx + {OUT_DATA}], cl
    inc dword ptr [{OUT_PRODUCED}]
    ret

.org PUPPET + 2048
.popsection
