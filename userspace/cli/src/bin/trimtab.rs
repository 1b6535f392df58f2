//! The daemon and the commands that talk to it.

fn main() -> std::process::ExitCode {
    trimtab::main(trimtab_schedulers::CATALOGUE)
}
