//! A library that has OpenSSL take every random byte from the kernel.
//!
//! OpenSSL's own generators would be copied into each clone, where a thread could draw from them
//! before anything had reseeded them. `build.rs` compiles this, and Python and Node.js load it.

#![no_std]

use core::ffi::{c_char, c_int, c_uint, c_void};
use core::ptr::null_mut;

#[link(name = "c")]
unsafe extern "C" {
    safe fn abort() -> !;
    fn getrandom(bytes: *mut u8, length: usize, flags: c_uint) -> isize;
    fn dlsym(library: *mut c_void, name: *const c_char) -> Option<extern "C" fn(&Method) -> c_int>;
}

/// OpenSSL's `RAND_METHOD`. Each function returns 1 for success.
#[repr(C)]
struct Method {
    seed: extern "C" fn(*const u8, c_int) -> c_int,
    bytes: unsafe extern "C" fn(*mut u8, c_int) -> c_int,
    cleanup: Option<extern "C" fn()>,
    add: extern "C" fn(*const u8, c_int, f64) -> c_int,
    pseudorand: unsafe extern "C" fn(*mut u8, c_int) -> c_int,
    status: extern "C" fn() -> c_int,
}

/// The argument for `RAND_set_rand_method`.
#[unsafe(no_mangle)]
static KERNEL_RAND: Method = Method { seed, bytes, cleanup: None, add, pseudorand: bytes, status };

unsafe extern "C" fn bytes(out: *mut u8, length: c_int) -> c_int {
    let Ok(length) = usize::try_from(length) else { return 0 };
    let mut filled = 0;
    while filled < length {
        // SAFETY: OpenSSL lends `length` bytes at `out`, and this is the rest of them.
        match unsafe { getrandom(out.add(filled), length - filled, 0) } {
            count @ 1.. => filled += count as usize,
            _ => return 0,
        }
    }
    1
}

extern "C" fn seed(_: *const u8, _: c_int) -> c_int {
    1
}

extern "C" fn add(_: *const u8, _: c_int, _: f64) -> c_int {
    1
}

extern "C" fn status() -> c_int {
    1
}

/// Node.js calls this when it loads the library as an addon.
#[unsafe(no_mangle)]
extern "C" fn napi_register_module_v1(_env: *mut c_void, exports: *mut c_void) -> *mut c_void {
    // SAFETY: null is `RTLD_DEFAULT`, and OpenSSL declares the function with this type.
    match unsafe { dlsym(null_mut(), c"RAND_set_rand_method".as_ptr()) } {
        Some(set_method) if set_method(&KERNEL_RAND) == 1 => exports,
        // To go on would give clones the same keys.
        _ => abort(),
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}
