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

/// The folder `bpf/`, from that of the crate which is being built.
pub fn sources() -> &'static str {
    if std::path::Path::new("../../bpf").is_dir() { "../../bpf" } else { "../../../bpf" }
}

/// For a crate's build script. From `bpf/NAME/` it leaves `abi.rs` and
/// `NAME_skel.rs` in `OUT_DIR`.
pub fn compile(name: &str) -> Result<(), Box<dyn Error>> {
    let root = sources();
    let folder = format!("{root}/{name}");
    println!("cargo:rerun-if-changed={folder}");
    println!("cargo:rerun-if-changed={root}/include");
    bindgen::Builder::default()
        .header(format!("{folder}/abi.h"))
        .allowlist_item("tt_.*|TT_.*")
        .prepend_enum_name(false)
        .layout_tests(false)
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
