//! The C routines that the compiler calls, and expects a C library to have.

core::arch::global_asm!(
    r#"
    .text
    .global memcpy, memmove, memset, memcmp, bcmp, strlen
memmove:
    mov rax, rdi
    sub rax, rsi
    cmp rax, rdx
    jb 2f
memcpy:
    mov rax, rdi
    mov rcx, rdx
    rep movsb
    ret
    // The target starts inside the source, so copy from the end.
5:  mov rax, [rsi + rdx]
    mov [rdi + rdx], rax
2:  sub rdx, 8
    jae 5b
    add rdx, 8
    jz 4f
3:  mov al, [rsi + rdx - 1]
    mov [rdi + rdx - 1], al
    dec rdx
    jnz 3b
4:  mov rax, rdi
    ret

memset:
    mov eax, esi
    mov rsi, rdi
    mov rcx, rdx
    rep stosb
    mov rax, rsi
    ret

memcmp:
bcmp:
    xor eax, eax
    xor ecx, ecx
2:  cmp rcx, rdx
    je 3f
    movzx eax, byte ptr [rdi + rcx]
    movzx r8d, byte ptr [rsi + rcx]
    inc rcx
    sub eax, r8d
    jz 2b
3:  ret

strlen:
    mov rax, -1
2:  inc rax
    cmp byte ptr [rdi + rax], 0
    jne 2b
    ret

    // The prebuilt `alloc` names these. Nothing unwinds, so nothing calls them.
    .global rust_eh_personality, _Unwind_Resume
rust_eh_personality:
_Unwind_Resume:
    ud2
    "#
);
