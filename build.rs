//! Gives an unsupported system one clear error, in place of hundreds from the code.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let target = ["OS", "ENV", "POINTER_WIDTH", "ENDIAN"]
        .map(|key| std::env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default());
    if target != ["linux", "gnu", "64", "little"] {
        println!("cargo::error=pickling-queue supports only 64-bit little-endian Linux with glibc");
    }
}
