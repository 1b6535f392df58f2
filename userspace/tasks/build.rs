//! Compiles `bpf/tasks/` for the kernel, and `bpf/bench/` for this CPU.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let root = trimtab_bpf_build::sources();
    let bench = format!("{root}/bench");
    println!("cargo:rerun-if-changed={bench}");
    println!("cargo:rerun-if-changed={root}/sched");
    let mut machine = cc::Build::new();
    machine.file(format!("{bench}/machine.c")).include(&bench).opt_level(2);
    machine.extra_warnings(false).flag(format!("@{bench}/flags")).try_compile("trimtab-machine")?;
    trimtab_bpf_build::compile("tasks")
}
