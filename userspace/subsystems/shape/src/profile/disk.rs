//! Measures a disk with direct, random requests. It writes only to one that it has read to be blank.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use crate::mechanism::{Disk, Point};
use anyhow::{Context, Result, bail, ensure};
use rand::{Rng, RngCore, SeedableRng, rngs::SmallRng};
use trimtab_policy::Bytes;

use super::{Args, Gauge, Trial};

const SIZES: [usize; 5] = [4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20];
const LARGEST: usize = SIZES[SIZES.len() - 1];
/// Writes keep to this much at the start, which is blanked again afterwards.
const SCRATCH: u64 = 1 << 30;
/// With large requests fewer are kept in flight, so that a slow disk can finish them.
const BYTES_IN_FLIGHT: usize = 4 << 20;
const ALIGNMENT: usize = 4096;

/// Direct I/O needs aligned memory.
fn aligned(space: &mut Vec<u8>, size: usize) -> &mut [u8] {
    space.resize(size + ALIGNMENT, 0);
    let offset = space.as_ptr().align_offset(ALIGNMENT);
    &mut space[offset..offset + size]
}

fn pieces(length: u64) -> impl Iterator<Item = (u64, usize)> {
    (0..length).step_by(LARGEST).map(move |at| (at, (length - at).min(LARGEST as u64) as usize))
}

fn require_blank(file: &File, length: u64, gauge: &Gauge) -> Result<()> {
    let (mut space, zeros) = (Vec::new(), vec![0; LARGEST]);
    let buffer = aligned(&mut space, LARGEST);
    gauge.progress.set_length(length.div_ceil(LARGEST as u64));
    for (at, size) in pieces(length) {
        gauge.check()?;
        file.read_exact_at(&mut buffer[..size], at)?;
        ensure!(
            buffer[..size] == zeros[..size],
            "it holds data, {:.0} from its start, so nothing is written; leave out --write",
            Bytes(at)
        );
        gauge.progress.inc(1);
    }
    Ok(())
}

fn blank(file: &File, length: u64) -> io::Result<()> {
    let mut space = Vec::new();
    let zeros = aligned(&mut space, LARGEST);
    pieces(length).try_for_each(|(at, size)| file.write_all_at(&zeros[..size], at))?;
    file.sync_all()
}

fn exercise(
    file: &File,
    length: u64,
    point: Point,
    seed: u32,
    trial: &Trial<'_>,
) -> io::Result<()> {
    let (mut random, mut spaces) =
        (SmallRng::seed_from_u64(point.size << 32 | u64::from(seed)), [Vec::new(), Vec::new()]);
    let [inbox, noise] = spaces.each_mut().map(|space| aligned(space, point.size as usize));
    // Some disks compress zeros.
    if point.reads < 100 {
        random.fill_bytes(noise);
    }
    while trial.goes_on() {
        if random.random_ratio(point.reads.into(), 100) {
            file.read_exact_at(inbox, random.random_range(0..length / point.size) * point.size)?;
        } else {
            file.write_all_at(
                noise,
                random.random_range(0..length.min(SCRATCH) / point.size) * point.size,
            )?;
        }
        trial.done.fetch_add(1, Relaxed);
    }
    Ok(())
}

pub fn measure(device: &Path, args: &Args, gauge: &Gauge) -> Result<Vec<Point>> {
    ensure!(args.peer.is_none(), "--peer is for an interface");
    let disk = Disk::of(device)?;
    ensure!(
        !args.write || disk.by_partition || !disk.has_partitions(),
        "it has partitions, so nothing is written; leave out --write, or name a blank partition"
    );
    // An exclusive open fails while a device is mounted, or is swap or part of a volume.
    let flags = libc::O_DIRECT | if args.write { libc::O_EXCL } else { 0 };
    let mut file =
        match File::options().read(true).write(args.write).custom_flags(flags).open(device) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                bail!("it is in use, so nothing is written; leave out --write")
            }
            opened => opened?,
        };
    let length = file.seek(SeekFrom::End(0))?;
    ensure!(length >= LARGEST as u64, "it is smaller than {}", Bytes(LARGEST as u64));
    if args.write {
        require_blank(&file, length, gauge)?;
    }

    let mixes: &[u8] = if args.write { &[100, 50, 0] } else { &[100] };
    gauge.progress.reset();
    gauge.progress.set_length((mixes.len() * SIZES.len()) as u64);
    let points =
        mixes.iter().flat_map(|reads| SIZES.map(|size| (size, *reads))).map(|(size, reads)| {
            let point = Point { size: size as u64, reads, per_second: 0.0 };
            let threads = args.depth.min((BYTES_IN_FLIGHT / size) as u32);
            let per_second =
                gauge.rate(threads, |seed, trial| exercise(&file, length, point, seed, trial))?;
            Ok(Point { per_second, ..point })
        });
    let points = points.collect();
    if args.write {
        blank(&file, length.min(SCRATCH)).context("it could not be blanked again")?;
    }
    points
}
