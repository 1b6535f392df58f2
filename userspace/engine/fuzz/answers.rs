//! In `userspace/engine`, run: cargo fuzz run --sanitizer none answers

#![no_main]

#[path = "../tests/hostile/mod.rs"]
mod hostile;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    hostile::read_answers(bytes);
});
