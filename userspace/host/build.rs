//! Compiles the BPF programs, and generates the Rust side of their ABI header.

use std::{env, error::Error, path::PathBuf};

const ABI: &str = "../../bpf/include/abi.h";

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

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed={ABI}");
    bindgen::Builder::default()
        .header(ABI)
        .allowlist_item("tt_.*|TT_.*")
        .prepend_enum_name(false)
        .parse_callbacks(Box::new(PlainBytes))
        .generate()?
        .write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("abi.rs"))?;

    for name in ["sched", "limits", "memtier", "wake", "shape"] {
        scx_cargo::BpfBuilder::new()?
            .add_cflag("-Wall")
            .add_cflag("-Werror")
            .enable_skel(&format!("../../bpf/{name}/{name}.bpf.c"), name)
            .build()?;
    }
    Ok(())
}
