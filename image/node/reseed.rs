//! A Node.js addon with one function, which reseeds OpenSSL. JavaScript has no way to ask for that.
//!
//! `build.rs` compiles it. Every symbol that it needs is in the `node` program.

#![no_std]

use core::ffi::{c_char, c_int, c_void};
use core::ptr::{null, null_mut};

type Handle = *mut c_void;

unsafe extern "C" {
    safe fn abort() -> !;
    fn RAND_seed(salt: *const u8, length: c_int);
    fn napi_create_function(
        env: Handle,
        name: *const c_char,
        name_length: usize,
        body: extern "C" fn(Handle, Handle) -> Handle,
        data: Handle,
        result: &mut Handle,
    ) -> c_int;
}

/// The primary generator asks the kernel for entropy, and each thread's follows on its next use.
extern "C" fn reseed(_env: Handle, _call: Handle) -> Handle {
    const SALT: &[u8] = b"clone";
    // SAFETY: the length is the salt's.
    unsafe { RAND_seed(SALT.as_ptr(), SALT.len() as c_int) };
    null_mut()
}

/// Returns the module's exports.
#[unsafe(no_mangle)]
unsafe extern "C" fn napi_register_module_v1(env: Handle, _exports: Handle) -> Handle {
    let mut function = null_mut();
    // SAFETY: Node.js passes a live `env`, and a function may have no name and no data.
    unsafe { napi_create_function(env, null(), 0, reseed, null_mut(), &mut function) };
    function
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    abort()
}
