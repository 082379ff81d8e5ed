//! Links the kernel as a freestanding program, though it is compiled for the Linux target.

fn main() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/link.ld");
    println!("cargo::rerun-if-changed={script}");
    for argument in
        ["-nostdlib", "-static", "-no-pie", "-Wl,--no-relax,--build-id=none", "-T", script]
    {
        println!("cargo::rustc-link-arg-examples={argument}");
    }
}
