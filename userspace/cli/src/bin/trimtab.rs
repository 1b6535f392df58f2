//! The daemon and the commands that talk to it.

fn main() -> std::process::ExitCode {
    trimtab::main(trimtab::Catalogue::BUILT_IN)
}
