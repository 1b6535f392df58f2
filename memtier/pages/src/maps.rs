//! A process's mappings, and which of them can be tiered.

use std::io;

use crate::{Addresses, Immovable, kib_field, read};

const SHARED_MEMORY: [&str; 5] = ["/dev/zero", "/dev/shm/", "/SYSV", "/memfd:", "[anon_shmem:"];

#[derive(Debug, Clone, PartialEq)]
pub struct Mapping {
    pub addresses: Addresses,
    /// By a file or shared memory, whose pages leave no trace in the page tables when they go.
    pub backed: bool,
    /// By a file that is not known to be shared memory.
    pub file: bool,
}

/// Takes `maps` or `smaps`; only the second tells of locks and hugetlb.
fn parse(text: &str, immovable: &mut Immovable) -> Vec<Mapping> {
    let (mut mappings, mut current) = (Vec::new(), None);
    for line in text.lines() {
        let mut words = line.split_ascii_whitespace();
        match words.next().unwrap_or_default() {
            // This is the process's share of them, so the sum over processes is right.
            "Locked:" => immovable.locked += kib_field(line, "Locked").unwrap_or(0),
            "Private_Hugetlb:" => immovable.hugetlb += kib_field(line, "Hugetlb").unwrap_or(0),
            "Shared_Hugetlb:" => {
                immovable.shared_hugetlb += kib_field(line, "Hugetlb").unwrap_or(0)
            }
            "VmFlags:" => {
                let flags: Vec<&str> = words.collect();
                current
                    .take_if(|_| ["lo", "ht", "io", "pf"].iter().any(|flag| flags.contains(flag)));
            }
            first => {
                let hex = |word| u64::from_str_radix(word, 16).ok();
                let Some((Some(start), Some(end))) =
                    first.split_once('-').map(|(a, b)| (hex(a), hex(b)))
                else {
                    continue;
                };
                let (access, inode, name) =
                    (words.next(), words.nth(2), words.next().unwrap_or_default());
                let device = name.starts_with("/dev/")
                    && !name.starts_with("/dev/shm/")
                    && name != "/dev/zero";
                let special = name.starts_with("[v")
                    || name.starts_with("anon_inode:")
                    || access == Some("---p");
                mappings.append(&mut Vec::from_iter(current.take()));
                let backed = inode != Some("0");
                let in_memory = SHARED_MEMORY.iter().any(|start| name.starts_with(start));
                let mapping = Mapping { addresses: start..end, backed, file: backed && !in_memory };
                current = (!device && !special).then_some(mapping);
            }
        }
    }
    mappings.extend(current);
    mappings
}

/// In order of address.
pub fn movable(pid: u32, immovable: &mut Immovable) -> io::Result<Vec<Mapping>> {
    let status = read(format!("/proc/{pid}/status"))?;
    let [locked, hugetlb] =
        ["VmLck", "HugetlbPages"].map(|key| kib_field(&status, key).unwrap_or(0));
    // `smaps` walks every page table, so it is read only when it has something to add.
    let file = if locked + hugetlb > 0 { "smaps" } else { "maps" };
    Ok(parse(&read(format!("/proc/{pid}/{file}"))?, immovable))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locks_devices_and_the_kernels_own_pages_are_left_out() {
        let text = "1000-2000 r-xp 0 fe:00 77 /usr/bin/a b\nRss: 4 kB\nVmFlags: rd ex\n\
                    2000-4000 rw-p 0 00:00 0\nLocked: 8 kB\nVmFlags: rd wr lo\n\
                    4000-5000 rw-p 0 00:00 0 [heap]\n5000-6000 ---p 0 00:00 0\n\
                    6000-7000 rw-s 0 00:01 9 /dev/zero (deleted)\n7000-8000 rw-s 0 00:06 5 /dev/nvidia0\n\
                    8000-9000 rw-p 0 00:10 6 /anon_hugepage\nVmFlags: ht\n9000-a000 r-xp 0 00:00 0 [vdso]\n";
        let mut immovable = Immovable::default();
        let found: Vec<_> = parse(text, &mut immovable)
            .iter()
            .map(|one| (one.addresses.start, one.backed))
            .collect();
        assert_eq!(found, [(0x1000, true), (0x4000, false), (0x6000, true)]);
        assert_eq!(immovable.locked, 8192);
    }
}
