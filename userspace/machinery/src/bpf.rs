//! What every subsystem does with its BPF object: opening, calling, pinning.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::{fs, io, path::Path};

use libbpf_rs::query::{ProgInfoIter, ProgInfoQueryOptions, ProgramInfo};
use libbpf_rs::{MapCore, MapHandle, MapMut, MapType, RingBuffer, RingBufferBuilder, libbpf_sys};
use trimtab_policy::sched::wire::abi::{TT_HELD_SLOTS, tt_held};
use zerocopy::{FromBytes, IntoBytes};

pub use crate::skeleton::{Loaded, storage};
use crate::{PIN_DIR, lock};

fn create(
    kind: MapType,
    name: &str,
    [key, value, entries]: [u32; 3],
    map_flags: u32,
) -> libbpf_rs::Result<MapHandle> {
    let sz = size_of::<libbpf_sys::bpf_map_create_opts>() as _;
    let options = libbpf_sys::bpf_map_create_opts { sz, map_flags, ..Default::default() };
    MapHandle::create(kind, Some(name), key, value, entries, &options)
}

/// Makes an array that belongs to no object.
pub fn array<T>(name: &str, entries: u32, flags: u32) -> libbpf_rs::Result<MapHandle> {
    create(MapType::Array, name, [4, size_of::<T>() as u32, entries], flags)
}

/// Makes a ring buffer that belongs to no object.
pub fn ring(name: &str, bytes: u32) -> libbpf_rs::Result<MapHandle> {
    create(MapType::RingBuf, name, [0, 0, bytes], 0)
}

/// The map of `bpf/include/held.h`, which two objects share and either may outlive the other.
pub fn held_tasks() -> libbpf_rs::Result<BorrowedFd<'static>> {
    static MAP: OnceLock<MapHandle> = OnceLock::new();
    if MAP.get().is_none() {
        let _ = MAP.set(array::<tt_held>("held_tasks", TT_HELD_SLOTS, 0)?);
    }
    Ok(MAP.wait().as_fd())
}

/// Runs a program of the `syscall` kind, which returns a number or a negative errno.
pub fn call(program: impl AsFd, mut args: impl IntoBytes + FromBytes) -> io::Result<u32> {
    let args = args.as_mut_bytes();
    let mut options = libbpf_sys::bpf_test_run_opts {
        sz: size_of::<libbpf_sys::bpf_test_run_opts>() as _,
        ctx_in: args.as_mut_ptr().cast(),
        ctx_size_in: args.len() as u32,
        ..Default::default()
    };
    let program = program.as_fd().as_raw_fd();
    // SAFETY: the options are valid, and the kernel reads and writes only within `args`.
    let status = unsafe { libbpf_sys::bpf_prog_test_run_opts(program, &raw mut options) };
    match if status < 0 { status } else { options.retval as i32 } {
        errno @ ..0 => Err(io::Error::from_raw_os_error(-errno)),
        value => Ok(value as u32),
    }
}

/// A ring buffer whose records are all of one type.
pub struct Records<T> {
    ring: RingBuffer<'static>,
    read: Arc<Mutex<Vec<T>>>,
}

impl<T: FromBytes + Send + 'static> Records<T> {
    /// Opens the ring.
    pub fn new(map: &dyn MapCore) -> libbpf_rs::Result<Self> {
        let read = Arc::<Mutex<Vec<T>>>::default();
        let (inbox, mut ring) = (Arc::clone(&read), RingBufferBuilder::new());
        ring.add(map, move |bytes: &[u8]| {
            lock(&inbox).extend(T::read_from_bytes(bytes).ok());
            0
        })?;
        Ok(Self { ring: ring.build()?, read })
    }

    /// Those since the last call.
    pub fn take(&self) -> Vec<T> {
        self.ring.consume_raw();
        std::mem::take(&mut lock(&self.read))
    }

    /// The same, for a ring that busy CPUs could fill as fast as it is read.
    pub fn take_at_most(&self, count: usize) -> Vec<T> {
        self.ring.consume_raw_n(count);
        std::mem::take(&mut lock(&self.read))
    }
}

/// A loaded program, and what it cost the verifier.
#[derive(Debug, Clone, serde::Serialize)]
#[non_exhaustive]
pub struct ProgramCost {
    /// As bpftool shows it.
    pub name: String,
    /// Its length.
    pub instructions: usize,
    /// How many instructions the verifier went through, of the million that it allows.
    pub verified: u32,
}

/// The programs for which this process has a descriptor.
pub fn held_programs() -> Vec<ProgramCost> {
    let id_in = |entry: fs::DirEntry| -> Option<u32> {
        let text = fs::read_to_string(entry.path()).ok()?;
        text.lines().find_map(|line| line.strip_prefix("prog_id:")?.trim().parse().ok())
    };
    let descriptors = fs::read_dir("/proc/self/fdinfo").into_iter().flatten().flatten();
    let held: Vec<u32> = descriptors.filter_map(id_in).collect();
    let options = ProgInfoQueryOptions::default().include_xlated_prog_insns(true);
    let cost = |info: ProgramInfo| ProgramCost {
        name: info.name.to_string_lossy().into_owned(),
        instructions: info.xlated_prog_insns.len() / size_of::<libbpf_sys::bpf_insn>(),
        verified: info.verified_insns,
    };
    ProgInfoIter::with_query_opts(options)
        .filter(|info| held.contains(&info.id))
        .map(cost)
        .collect()
}

/// Text up to the first NUL, from a C array.
pub fn c_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

/// One subsystem's pinned maps, whose names begin with its own. Dropping it removes them.
pub struct Pins(&'static str);

impl Pins {
    /// Replaces any that a dead daemon left. A failure costs only bpftool's convenience.
    pub fn new<'a, 'b: 'a>(
        subsystem: &'static str,
        maps: impl IntoIterator<Item = &'a mut MapMut<'b>>,
    ) -> Self {
        remove_pins(subsystem);
        let pinned = fs::create_dir_all(PIN_DIR).map_err(Into::into).and_then(|()| {
            maps.into_iter().try_for_each(|map| map.pin(Path::new(PIN_DIR).join(map.name())))
        });
        if let Err(error) = pinned {
            tracing::warn!(
                "cannot pin maps under {PIN_DIR}, so bpftool must find them by name: {error}"
            );
        }
        Self(subsystem)
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        remove_pins(self.0);
    }
}

/// Removes the pins whose names begin so, and their folder if that leaves it empty.
pub fn remove_pins(prefix: &str) {
    let pins = fs::read_dir(PIN_DIR).into_iter().flatten().flatten();
    for pin in pins.filter(|pin| pin.file_name().to_string_lossy().starts_with(prefix)) {
        let _ = fs::remove_file(pin.path());
    }
    let _ = fs::remove_dir(PIN_DIR);
}
