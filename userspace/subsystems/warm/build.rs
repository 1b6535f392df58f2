//! Compiles `bpf/warm/`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    trimtab_bpf_build::compile("warm")
}
