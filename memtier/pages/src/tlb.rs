//! Has the CPUs forget a process's translations, so that its next accesses show in its page tables.
//!
//! DAMON clears accessed bits and flushes nothing, and a CPU sets that bit only when it loads a
//! translation. No call flushes another process's TLB, but on x86 the kernel flushes all of it when
//! it unmaps a page to move it. So one page at the top of the stack is moved there and back.

use std::io;

use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::migrate::{advise, pages, touch};
use crate::pagemap::{Pagemap, move_pages};
use crate::{Tier, page_size, read};

/// How many pages below the start of the stack may stand in, where a parent shares the first.
const PAGES_TRIED: u64 = 16;
/// Of `/proc/PID/stat`, counting from the one after the name.
const START_OF_STACK: usize = 25;

/// Says whether a page went to swap and came back, which the kernel counts as a refault.
pub fn flush_tlb(pid: u32, tier: Tier) -> io::Result<bool> {
    let (stat, page) = (read(format!("/proc/{pid}/stat"))?, page_size());
    let field =
        stat.rsplit_once(')').and_then(|(_, rest)| rest.split_whitespace().nth(START_OF_STACK));
    let top = field.and_then(|it| it.parse::<u64>().ok()).unwrap_or(0) / page * page + 2 * page;
    let (pagemap, stack) = (Pagemap::open(pid)?, top.saturating_sub(PAGES_TRIED * page)..top);
    let own =
        pages(&pagemap, &[stack], |it| it.is_swapped() || it.is_present() && it.is_exclusive())?;
    let Some(&(canary, _)) = own.last() else { return Ok(false) };
    touch(pid, &[canary]);
    let Tier::Node(slow) = tier else {
        let process = pidfd_open(
            Pid::from_raw(pid as i32).ok_or(io::ErrorKind::InvalidInput)?,
            PidfdFlags::empty(),
        )?;
        advise(&process, std::slice::from_ref(&(canary..canary + page)), libc::MADV_PAGEOUT);
        touch(pid, &[canary]);
        return Ok(true);
    };
    let Ok(home) = u32::try_from(move_pages(pid, &[canary], None)?[0]) else { return Ok(false) };
    let away = if home == slow { tier.way_home(pid, None).unwrap_or(slow) } else { slow };
    [away, home]
        .into_iter()
        .try_for_each(|node| move_pages(pid, &[canary], Some(node)).map(drop))?;
    Ok(false)
}
