//! The real backings: a file that both sides map, and a PCI BAR.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::time::Duration;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::thread::futex;

use super::bus::{Bus, Doorbell, Line, RawLine, to_words};
use super::layout::{AGENT_HELLO, HOST_HELLO, MAGIC, REGION_BYTES};
use super::spec::{Device, Register};

struct Mapping {
    base: NonNull<u8>,
    length: usize,
}

// SAFETY: the mapping belongs to no thread, and all access to it is through atomics or by the bus.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(file: &File, offset: usize, length: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing of ours.
        let base = unsafe {
            mmap(std::ptr::null_mut(), length, access, MapFlags::SHARED, file, offset as u64)
        }?;
        Ok(Self { base: NonNull::new(base.cast()).ok_or(io::ErrorKind::InvalidData)?, length })
    }

    #[inline]
    fn line(&self, line: usize) -> &[AtomicU64; 8] {
        &self.lines()[line]
    }

    #[inline]
    fn lines(&self) -> &[[AtomicU64; 8]] {
        // SAFETY: they are in bounds and aligned, live as long as `self`, and any bits are a value.
        unsafe { std::slice::from_raw_parts(self.base.cast().as_ptr(), self.length / 64) }
    }

    fn word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset / 4 < self.length / 4 && offset.is_multiple_of(4));
        // SAFETY: as for a line. Atomics of two sizes must not race on one place, so within the
        // region this is only ever handed to the kernel; a register has a mapping of its own.
        unsafe { self.base.add(offset).cast().as_ref() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and every borrow of it has ended.
        let _ = unsafe { munmap(self.base.as_ptr().cast(), self.length) };
    }
}

/// Ordinary fences order only what CPUs of one machine see of ordinary memory.
mod device {
    /// Earlier stores, write-combined ones too, leave before later ones.
    pub fn after_writes() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a fence changes no state.
        unsafe {
            std::arch::asm!("sfence", options(nostack, preserves_flags))
        };
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!("dmb oshst", options(nostack, preserves_flags))
        };
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        super::fence(super::Ordering::SeqCst);
    }

    /// Earlier loads finish before later loads and stores. On x86 it also empties the buffers that
    /// streaming loads fill, which would otherwise serve a line again.
    pub fn after_reads() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a fence changes no state.
        unsafe {
            std::arch::asm!("mfence", options(nostack, preserves_flags))
        };
        #[cfg(target_arch = "aarch64")]
        // SAFETY: as above.
        unsafe {
            std::arch::asm!("dmb oshld", options(nostack, preserves_flags))
        };
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        super::fence(super::Ordering::SeqCst);
    }

    /// From write-combined memory, streaming loads fetch a line in one bus read, and not in eight.
    #[cfg(target_arch = "x86_64")]
    pub fn read_at_once(line: &[super::AtomicU64; 8]) -> Option<super::Line> {
        use std::arch::x86_64::{__m128i, _mm_stream_load_si128};

        // SAFETY: the CPU has the instruction, the line is aligned to 64 bytes, and any bits are a
        // value of either type.
        is_x86_feature_detected!("sse4.1").then(|| unsafe {
            let quarters = [0, 1, 2, 3]
                .map(|index| _mm_stream_load_si128(line.as_ptr().cast::<__m128i>().add(index)));
            std::mem::transmute::<[__m128i; 4], super::Line>(quarters)
        })
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn read_at_once(_: &[super::AtomicU64; 8]) -> Option<super::Line> {
        None
    }
}

enum Kind {
    File {
        /// The numbers that our bells are given. The words in the region are only ever stored.
        rings: AtomicU32,
    },
    Pci {
        combining: bool,
        register: Option<(Mapping, Register)>,
        /// Counts the device's interrupts, which stand for every bell.
        interrupts: Option<Arc<AtomicU32>>,
    },
}

/// A region in this process's address space.
pub struct Mapped {
    mapping: Mapping,
    kind: Kind,
}

fn refusal(cause: String) -> io::Error {
    io::Error::other(cause)
}

/// A UIO device gives four bytes for each interrupt, and takes a 1 to allow the next.
fn count_interrupts(mut device: File) -> io::Result<Arc<AtomicU32>> {
    let count = Arc::new(AtomicU32::new(0));
    let theirs = Arc::downgrade(&count);
    std::thread::Builder::new().name("trimtab-irq".into()).spawn(move || {
        loop {
            // Some drivers need no such word, and refuse it.
            let _ = device.write(&1u32.to_ne_bytes());
            let Some(count) = device.read_exact(&mut [0; 4]).ok().and(theirs.upgrade()) else {
                return;
            };
            count.fetch_add(1, Ordering::SeqCst);
            let _ = futex::wake(&count, futex::Flags::empty(), i32::MAX as u32);
        }
    })?;
    Ok(count)
}

impl Mapped {
    /// A file that is missing or empty becomes a region. One that holds anything else is refused.
    pub fn file(path: &Path) -> io::Result<Self> {
        let flags = rustix::fs::OFlags::NOFOLLOW.bits().cast_signed();
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .custom_flags(flags)
            .open(path)?;
        let foreign = || refusal("it holds something else; name a new file".to_owned());
        match file.metadata()? {
            metadata if !metadata.is_file() => return Err(foreign()),
            metadata if metadata.len() < REGION_BYTES as u64 && metadata.len() > 0 => {
                return Err(foreign());
            }
            // With its blocks allocated, a full disk cannot turn a later store into SIGBUS.
            _ => rustix::fs::fallocate(
                &file,
                rustix::fs::FallocateFlags::empty(),
                0,
                REGION_BYTES as u64,
            )?,
        }
        // It lasts as long as the mapping, and only tells a host which of its processes is the agent.
        let _ = file.try_lock_shared();
        let region = Self {
            mapping: Mapping::new(&file, 0, REGION_BYTES)?,
            kind: Kind::File { rings: AtomicU32::new(0) },
        };
        let is_greeted =
            || [HOST_HELLO, AGENT_HELLO].iter().any(|line| region.read(*line)[0] == MAGIC);
        // The other side may be starting at this moment, so the greeting is looked for last.
        if (2..REGION_BYTES / 64).all(|line| region.read(line) == [0; 8]) || is_greeted() {
            Ok(region)
        } else {
            Err(foreign())
        }
    }

    pub(super) fn pci(devices: &Path, device: &Device) -> io::Result<Self> {
        let folder = devices.join(&device.address);
        if !folder.exists() {
            return Err(refusal("there is no such device; `lspci -D` lists them".to_owned()));
        }
        // Writing over the registers of a disk or a network card that is in use would wreck it.
        let driver = fs::read_link(folder.join("driver"))
            .ok()
            .and_then(|link| Some(link.file_name()?.to_string_lossy().into_owned()));
        if let Some(driver) = driver.filter(|name| !name.contains("uio") && name != "pci-stub") {
            return Err(refusal(format!(
                "the driver {driver} has the device; unbind it, if it is the right one"
            )));
        }
        let size = |bar: &u32| {
            fs::metadata(folder.join(format!("resource{bar}")))
                .map_or(0, |file| file.len() as usize)
        };
        let bar = (device.bar.or((0..6).max_by_key(size)).filter(|bar| size(bar) >= REGION_BYTES))
            .ok_or_else(|| refusal("it needs a BAR of at least 1 MiB".to_owned()))?;
        if fs::read_to_string(folder.join("enable"))?.trim() == "0" {
            fs::write(folder.join("enable"), "1")?;
        }
        let map = |name: String, offset, length| {
            Mapping::new(
                &File::options().read(true).write(true).open(folder.join(name))?,
                offset,
                length,
            )
            .map_err(|error| match error.kind() {
                io::ErrorKind::PermissionDenied => refusal(
                    "the kernel forbids mapping a BAR, as it does under Secure Boot's lockdown"
                        .to_owned(),
                ),
                _ => error,
            })
        };
        let combining = folder.join(format!("resource{bar}_wc")).exists();
        let register = device.doorbell.map(|register| match register.offset as usize + 4 {
            end if end > size(&register.bar) || (register.bar == bar && end <= REGION_BYTES) => {
                Err(refusal(
                    "the doorbell must be inside its BAR, and outside the region".to_owned(),
                ))
            }
            // Only its page, since an uncached mapping over the region would cost that its combining.
            end => {
                let page = register.offset as usize & !(rustix::param::page_size() - 1);
                let within = Register { offset: register.offset - page as u32, ..register };
                Ok((map(format!("resource{}", register.bar), page, end - page)?, within))
            }
        });
        let interrupts = device
            .irq
            .as_ref()
            .map(|path| count_interrupts(File::options().read(true).write(true).open(path)?));
        Ok(Self {
            mapping: map(
                format!("resource{bar}{}", if combining { "_wc" } else { "" }),
                0,
                REGION_BYTES,
            )?,
            kind: Kind::Pci {
                combining,
                register: register.transpose()?,
                interrupts: interrupts.transpose()?,
            },
        })
    }

    /// What a futex waits on.
    fn bell(&self, bell: usize) -> Option<&AtomicU32> {
        match &self.kind {
            Kind::File { .. } => Some(self.mapping.word(bell.saturating_mul(64))),
            Kind::Pci { interrupts, .. } => interrupts.as_deref(),
        }
    }
}

impl Bus for Mapped {
    #[inline]
    fn read(&self, line: usize) -> Line {
        let words = self.mapping.line(line);
        let by_word = || words.each_ref().map(|word| word.load(Ordering::Relaxed));
        let Kind::Pci { combining, .. } = self.kind else {
            return (by_word(), fence(Ordering::Acquire)).0;
        };
        let line = combining.then(|| device::read_at_once(words)).flatten().unwrap_or_else(by_word);
        device::after_reads();
        line
    }

    #[inline]
    fn write(&self, line: usize, words: &Line) {
        fence(Ordering::Release);
        self.mapping
            .line(line)
            .iter()
            .zip(words)
            .for_each(|(word, value)| word.store(*value, Ordering::Relaxed));
    }

    /// With one fence for the whole run.
    fn read_run(&self, first: usize, lines: &mut [RawLine]) {
        let run = self.mapping.lines()[first..][..lines.len()].iter().zip(lines);
        if let Kind::Pci { combining, .. } = self.kind {
            for (words, bytes) in run {
                let line = combining.then(|| device::read_at_once(words)).flatten();
                let line =
                    line.unwrap_or_else(|| words.each_ref().map(|it| it.load(Ordering::Relaxed)));
                bytes.copy_from_slice(line.map(u64::to_le_bytes).as_flattened());
            }
            return device::after_reads();
        }
        for (words, bytes) in run {
            for (word, bytes) in words.iter().zip(bytes.as_chunks_mut().0) {
                *bytes = word.load(Ordering::Relaxed).to_le_bytes();
            }
        }
        fence(Ordering::Acquire);
    }

    fn write_run(&self, first: usize, lines: &[RawLine]) {
        fence(Ordering::Release);
        for (words, bytes) in self.mapping.lines()[first..][..lines.len()].iter().zip(lines) {
            words
                .iter()
                .zip(to_words(bytes))
                .for_each(|(word, it)| word.store(it, Ordering::Relaxed));
        }
    }

    #[inline]
    fn flush(&self) {
        if let Kind::Pci { .. } = self.kind {
            device::after_writes();
        }
    }

    fn doorbell(&self) -> Doorbell {
        match self.kind {
            Kind::File { .. } => Doorbell::Futex,
            Kind::Pci { interrupts: Some(_), .. } => Doorbell::Interrupt,
            Kind::Pci { .. } => Doorbell::None,
        }
    }

    fn ring(&self, bell: usize) {
        match &self.kind {
            Kind::File { rings } => {
                let number = rings.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
                // In both halves, so that the futex sees it in either byte order.
                let both = u64::from(number) << 32 | u64::from(number);
                self.mapping.line(bell)[0].store(both, Ordering::Release);
                let _ = futex::wake(
                    self.mapping.word(bell * 64),
                    futex::Flags::empty(),
                    i32::MAX as u32,
                );
            }
            Kind::Pci { register: Some((mapping, register)), .. } => {
                mapping.word(register.offset as usize).store(register.value, Ordering::Release)
            }
            Kind::Pci { .. } => {}
        }
    }

    fn rung(&self, bell: usize) -> u32 {
        match &self.kind {
            Kind::File { .. } => self.mapping.line(bell)[0].load(Ordering::Acquire) as u32,
            Kind::Pci { interrupts, .. } => {
                interrupts.as_ref().map_or(0, |count| count.load(Ordering::Acquire))
            }
        }
    }

    fn wait(&self, bell: usize, seen: u32, limit: Duration) {
        match self.bell(bell) {
            // Whatever ends the wait, the caller looks again.
            Some(word) => {
                _ = futex::wait(
                    word,
                    futex::Flags::empty(),
                    seen,
                    futex::Timespec::try_from(limit).ok().as_ref(),
                )
            }
            None => std::thread::sleep(limit),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_file_with_other_contents_is_left_as_it_is() {
        let folder = tempfile::tempdir().unwrap();
        for size in [10, 2 * REGION_BYTES] {
            let path = folder.path().join(size.to_string());
            fs::write(&path, vec![7; size]).unwrap();
            assert!(
                Mapped::file(&path)
                    .is_err_and(|error| error.to_string().contains("something else"))
            );
            assert_eq!(fs::read(&path).unwrap(), vec![7; size]);
        }
    }

    #[test]
    fn a_device_is_enabled_mapped_write_combined_and_rung() {
        let devices = tempfile::tempdir().unwrap();
        let folder = devices.path().join("0000:00:05.0");
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("enable"), "0\n").unwrap();
        for (name, size) in
            [("resource0", 256), ("resource2", REGION_BYTES), ("resource2_wc", REGION_BYTES)]
        {
            fs::write(folder.join(name), vec![0; size]).unwrap();
        }
        let doorbell = Some(Register { bar: 0, offset: 12, value: 9 });
        let device = Device { address: "0000:00:05.0".into(), doorbell, ..Device::default() };
        let bus = Mapped::pci(devices.path(), &device).unwrap();
        bus.write(1, &[1, 2, 3, 4, 5, 6, 7, 8]);
        bus.flush();
        bus.ring(3);
        assert_eq!(bus.read(1), [1, 2, 3, 4, 5, 6, 7, 8]);
        let byte = |name: &str, at: usize| fs::read(folder.join(name)).unwrap()[at];
        assert_eq!(
            [byte("enable", 0), byte("resource2_wc", 64), byte("resource0", 12)],
            [b'1', 1, 9]
        );

        std::os::unix::fs::symlink("../drivers/nvme", folder.join("driver")).unwrap();
        assert!(
            Mapped::pci(devices.path(), &device)
                .is_err_and(|error| error.to_string().contains("driver nvme"))
        );
    }

    #[test]
    fn an_interrupt_wakes_a_waiter_and_is_allowed_again() {
        let (ours, mut device) = UnixStream::pair().unwrap();
        let count = count_interrupts(OwnedFd::from(ours).into()).unwrap();
        device.read_exact(&mut [0; 4]).unwrap();
        device.write_all(&[0; 4]).unwrap();
        let _ = futex::wait(&count, futex::Flags::empty(), 0, None);
        device.read_exact(&mut [0; 4]).unwrap();
        assert_eq!(count.load(Ordering::SeqCst), 1);
    }
}
