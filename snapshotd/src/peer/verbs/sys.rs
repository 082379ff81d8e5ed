//! What is used of libibverbs, which is loaded when it is first needed.
//!
//! A test has the C compiler check every constant, size and offset here against the library's header.

#![allow(non_camel_case_types)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::sync::LazyLock;

const LIBRARY: &CStr = c"libibverbs.so.1";

macro_rules! constants {
    ($($name:ident = $value:expr,)*) => {
        $(pub const $name: u32 = $value;)*

        #[cfg(test)]
        const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name),)*];
    };
}

/// A field whose name starts with `_` stands for some that are not used. A struct marked `<=` is
/// only the start of the library's, and is never made here.
macro_rules! structs {
    ($($name:ident $size:tt { $($field:ident: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy, Default)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type,)* }
        )*

        /// Claims in C.
        #[cfg(test)]
        fn layouts() -> Vec<String> {
            let mut claims = Vec::new();
            $(
                let name = concat!("struct ", stringify!($name));
                claims.push(format!("{} {} sizeof({name})", size_of::<$name>(), stringify!($size)));
                let fields = [$(
                    (stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),
                )*];
                for (field, offset, size) in fields.iter().filter(|it| !it.0.starts_with('_')) {
                    claims.push(format!("{offset} == offsetof({name}, {field})"));
                    claims.push(format!("{size} {} sizeof((({name} *)0)->{field})", stringify!($size)));
                }
            )*
            claims
        }
    };
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The library's functions.
        pub struct Verbs { $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)* }

        impl Verbs {
            fn load(name: &CStr) -> Result<Self, String> {
                // SAFETY: the library is never unloaded, and these are its functions' types.
                unsafe {
                    let library = found(libc::dlopen(name.as_ptr(), libc::RTLD_NOW))?;
                    Ok(Self { $($name: {
                        type Function = unsafe extern "C" fn($($argument),*) $(-> $result)?;
                        let symbol = concat!(stringify!($name), "\0").as_ptr().cast();
                        let address = found(libc::dlsym(library, symbol))?;
                        std::mem::transmute::<*mut c_void, Function>(address)
                    },)* })
                }
            }
        }
    };
}

constants! {
    IBV_ACCESS_LOCAL_WRITE = 1,
    IBV_ACCESS_REMOTE_READ = 1 << 2,
    IBV_GID_TYPE_IB = 0,
    IBV_GID_TYPE_ROCE_V2 = 2,
    IBV_MTU_256 = 1,
    IBV_PORT_ACTIVE = 4,
    IBV_QPF_GRH_REQUIRED = 1,
    IBV_QPS_INIT = 1,
    IBV_QPS_RTR = 2,
    IBV_QPS_RTS = 3,
    IBV_QPT_RC = 2,
    IBV_QP_STATE = 1,
    IBV_QP_ACCESS_FLAGS = 1 << 3,
    IBV_QP_PKEY_INDEX = 1 << 4,
    IBV_QP_PORT = 1 << 5,
    IBV_QP_AV = 1 << 7,
    IBV_QP_PATH_MTU = 1 << 8,
    IBV_QP_TIMEOUT = 1 << 9,
    IBV_QP_RETRY_CNT = 1 << 10,
    IBV_QP_RNR_RETRY = 1 << 11,
    IBV_QP_RQ_PSN = 1 << 12,
    IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
    IBV_QP_MIN_RNR_TIMER = 1 << 15,
    IBV_QP_SQ_PSN = 1 << 16,
    IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
    IBV_QP_DEST_QPN = 1 << 20,
    IBV_WC_SUCCESS = 0,
    IBV_WC_REM_ACCESS_ERR = 10,
    IBV_WR_RDMA_READ = 4,
}

pub enum ibv_cq {}
pub enum ibv_device {}
pub enum ibv_pd {}

#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct ibv_gid {
    pub raw: [u8; 16],
}

type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
type PostSend = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

structs! {
    ibv_context <= { _device: usize, ops: ibv_context_ops, }
    ibv_context_ops <= {
        _before: [usize; 11], poll_cq: Option<PollCq>,
        _between: [usize; 13], post_send: Option<PostSend>,
    }
    ibv_mr <= { _pointers: [usize; 4], _handle: u32, lkey: u32, rkey: u32, }
    ibv_qp <= { _pointers: [usize; 6], _handle: u32, qp_num: u32, }
    ibv_gid_entry == { gid: ibv_gid, gid_index: u32, port_num: u32, gid_type: u32, _ifindex: u32, }
    ibv_port_attr == {
        state: u32, _max_mtu: u32, active_mtu: u32, _limits: [u16; 11], lid: u16, _link: [u8; 11],
        flags: u8, _rest: u32,
    }
    ibv_device_attr == {
        _names: [u64; 10], max_mr_size: u64, _kind: [u32; 6], max_qp_wr: c_int, _lists: [u32; 4],
        max_cqe: c_int, _objects: [u32; 2], max_qp_rd_atom: c_int, _totals: [u32; 2],
        max_qp_init_rd_atom: c_int, _rest: [u32; 18],
    }
    ibv_qp_cap == { max_send_wr: u32, _receives: u32, max_send_sge: u32, _rest: [u32; 2], }
    ibv_qp_init_attr == {
        _context: usize, send_cq: *mut ibv_cq, recv_cq: *mut ibv_cq, _srq: usize,
        cap: ibv_qp_cap, qp_type: u32, sq_sig_all: c_int,
    }
    ibv_global_route == { dgid: ibv_gid, _flow: u32, sgid_index: u8, hop_limit: u8, _class: u8, }
    ibv_ah_attr == { grh: ibv_global_route, dlid: u16, _lane: [u8; 3], is_global: u8, port_num: u8, }
    ibv_qp_attr == {
        qp_state: u32, _current: u32, path_mtu: u32, _migration: [u32; 2], rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, qp_access_flags: u32, _cap: ibv_qp_cap, ah_attr: ibv_ah_attr,
        _alternative: ibv_ah_attr, _partition: [u16; 3], max_rd_atomic: u8, max_dest_rd_atomic: u8,
        _rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, _rest: [u32; 2],
    }
    ibv_sge == { addr: u64, length: u32, lkey: u32, }
    ibv_send_wr == {
        _id: u64, next: *mut ibv_send_wr, sg_list: *mut ibv_sge, num_sge: c_int, opcode: u32,
        _flags: [u32; 2], remote_addr: u64, rkey: u32, _rest: [u64; 9],
    }
    ibv_wc == { _id: u64, status: u32, _rest: [u32; 9], }
}

functions! {
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut u8, usize, u32) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut c_void, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_wc_status_str(u32) -> *const c_char;
}

impl Verbs {
    /// The library, if it is installed.
    pub fn get() -> io::Result<&'static Self> {
        static LOADED: LazyLock<Result<Verbs, String>> = LazyLock::new(|| Verbs::load(LIBRARY));
        LOADED.as_ref().map_err(|why| io::Error::new(io::ErrorKind::Unsupported, why.as_str()))
    }

    /// A completion's status, in words.
    pub fn explain(&self, status: u32) -> String {
        // SAFETY: it gives a static string for any status.
        unsafe { CStr::from_ptr((self.ibv_wc_status_str)(status)) }.to_string_lossy().into()
    }
}

/// What the loader has just returned, or why it failed.
fn found(address: *mut c_void) -> Result<*mut c_void, String> {
    if !address.is_null() {
        return Ok(address);
    }
    // SAFETY: the loader's message is null, or lasts until this thread next calls it.
    let why = unsafe { libc::dlerror().as_ref().map_or(c"", |why| CStr::from_ptr(why)) };
    Err(format!("RDMA needs rdma-core 32 or later to be installed: {}", why.to_string_lossy()))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use super::*;

    #[test]
    fn the_header_agrees_with_every_constant_size_and_offset() {
        let mut source = String::from(
            "#include <stddef.h>\n#include <infiniband/verbs.h>\n\
             #define remote_addr wr.rdma.remote_addr\n",
        );
        let constants = CONSTANTS.iter().map(|(name, value)| format!("{value} == {name}"));
        for mut claim in constants.chain(layouts()) {
            if claim.contains("ibv_send_wr") {
                claim = claim.replace("rkey", "wr.rdma.rkey");
            }
            source += &format!("_Static_assert({claim}, \"{claim}\");\n");
        }
        let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        fs::write(&file, source).unwrap();
        let done = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().unwrap();
        assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    }

    #[test]
    fn a_missing_library_or_function_is_named() {
        assert!(Verbs::get().is_ok());
        let why = Verbs::load(c"libibverbs.so.0.absent").err().unwrap();
        assert!(why.starts_with("RDMA needs rdma-core") && why.contains(".absent"), "{why}");
        assert!(Verbs::load(c"libc.so.6").err().unwrap().contains("ibv_get_device_list"));
    }
}
