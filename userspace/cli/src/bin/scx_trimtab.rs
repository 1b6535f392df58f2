//! The scheduler alone, behaving as scx schedulers do.

fn main() -> std::process::ExitCode {
    trimtab::scx_main(trimtab::Catalogue::BUILT_IN)
}
