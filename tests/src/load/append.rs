//! A job that spends nearly all of its time in the kernel, with a file's lock.

use std::io::Write;

/// Prints "ready", and goes on until it is killed.
pub fn run(path: &str) -> ! {
    let mut file = std::fs::File::options().append(true).create(true).open(path).expect("a file");
    let block = vec![b'x'; 256 << 10];
    println!("ready");
    loop {
        (0..4).for_each(|_| file.write_all(&block).expect("room"));
        file.set_len(0).expect("a file");
    }
}
