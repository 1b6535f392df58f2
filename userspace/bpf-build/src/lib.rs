//! Compiles a subsystem's BPF program, and generates the Rust side of its ABI header.

use std::{env, error::Error, path::PathBuf};

/// Deriving `IntoBytes` fails on a structure with implicit padding, which keeps the ABI explicit.
#[derive(Debug)]
struct PlainBytes;

impl bindgen::callbacks::ParseCallbacks for PlainBytes {
    fn add_derives(&self, _: &bindgen::callbacks::DeriveInfo<'_>) -> Vec<String> {
        ["FromBytes", "IntoBytes", "Immutable", "KnownLayout"]
            .map(|name| format!("zerocopy::{name}"))
            .into()
    }
}

/// For the build script of `userspace/subsystems/NAME`. From `bpf/NAME/` it leaves `abi.rs` and
/// `NAME_skel.rs` in `OUT_DIR`.
pub fn compile(name: &str) -> Result<(), Box<dyn Error>> {
    let folder = format!("../../../bpf/{name}");
    println!("cargo:rerun-if-changed={folder}");
    println!("cargo:rerun-if-changed=../../../bpf/include");
    bindgen::Builder::default()
        .header(format!("{folder}/abi.h"))
        .allowlist_item("tt_.*|TT_.*")
        .prepend_enum_name(false)
        .parse_callbacks(Box::new(PlainBytes))
        .generate()?
        .write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("abi.rs"))?;
    scx_cargo::BpfBuilder::new()?
        .add_cflag("-Wall")
        .add_cflag("-Werror")
        .enable_skel(&format!("{folder}/{name}.bpf.c"), name)
        .build()?;
    Ok(())
}
