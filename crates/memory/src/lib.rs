//! The one memory budget of the process.
//!
//! The kernel says what is in use. A [`Reservation`] covers what it cannot see yet: memory that is about to be
//! allocated, or that is mapped and not yet touched. So whoever allocates much reserves it first, and drops the
//! reservation once the memory has been written to.

mod growth;
mod limits;

use std::cell::RefCell;
use std::fmt::Display;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

pub use growth::Growth;
use tokenmill_common::{byte_size, lock};

use crate::limits::Limit;

/// A sixteenth of each limit, up to this much, is left for what nobody reserves: stacks, steps and short requests.
const MAX_HEADROOM: usize = 512 << 20;
/// A request's needs up to this size are left to the headroom, so that short ones are served however little is left.
const SMALL_BYTES: usize = 64 << 10;
/// Up to this size, a request is not refused because other programs took memory that an empty KV cache counts on.
const USUAL_BYTES: usize = 16 << 20;
/// How long a measurement serves further reservations, since it takes several reads of `/proc` and `/sys`.
const MEASUREMENT_LIFE: Duration = Duration::from_millis(50);

/// The sums of all reservations, by whether their memory is mapped already.
static UNMAPPED: AtomicUsize = AtomicUsize::new(0);
static MAPPED: AtomicUsize = AtomicUsize::new(0);
/// What was last found available, less what has been reserved since.
static LATEST: Mutex<Option<(Instant, Available)>> = Mutex::new(None);
static TRIM_HEAP: OnceLock<fn()> = OnceLock::new();

thread_local! {
    /// The reservation of the [`within`] that this thread is in.
    static CURRENT: RefCell<Option<Reservation>> = const { RefCell::new(None) };
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not enough memory for {purpose}: it needs {}, and {available}", byte_size(*needed))]
    OutOfMemory { purpose: String, needed: usize, available: Available },
    #[error("cannot read the free memory from /proc/meminfo")]
    Unknown,
}

/// What may still be reserved, and the limit that decides it.
#[derive(Clone, Copy, Debug)]
pub struct Available {
    pub bytes: usize,
    limit: Limit,
}

impl Available {
    fn under(limits: &[Limit], unmapped: usize, mapped: usize) -> Option<Self> {
        let each = limits.iter().map(|&limit| {
            let reserved = unmapped + if limit.counts_mappings { 0 } else { mapped };
            Self { bytes: limit.free.saturating_sub(reserved + MAX_HEADROOM.min(limit.total / 16)), limit }
        });
        each.min_by_key(|available| available.bytes)
    }

    /// The machine's own limit comes first in `limits`. Only there can other programs have taken reserved memory.
    fn for_usual_request(limits: &[Limit], unmapped: usize, mapped: usize) -> usize {
        let Some((machine, others)) = limits.split_first() else { return 0 };
        let found = [Self::under(&[*machine], unmapped, 0), Self::under(others, unmapped, mapped)];
        found.into_iter().flatten().map(|available| available.bytes).min().unwrap_or(0)
    }

    /// Such as "RLIMIT_DATA (4.00 GiB)".
    pub fn limit(&self) -> String {
        format!("{} ({})", self.limit.name, byte_size(self.limit.total))
    }
}

impl Display for Available {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} is available within {}", byte_size(self.bytes), self.limit())
    }
}

pub fn available() -> Result<Available, Error> {
    // Reservations come first, so that one which is being used up counts twice and is never missed.
    let unmapped = UNMAPPED.load(Relaxed);
    let mapped = MAPPED.load(Relaxed);
    let limits = limits::read_all(Path::new("/")).unwrap_or_default();
    Available::under(&limits, unmapped, mapped).ok_or(Error::Unknown)
}

/// Gives the function that makes the allocator return free memory to the system. It is tried before any refusal.
pub fn set_trim_heap(trim: fn()) {
    TRIM_HEAP.get_or_init(|| trim);
}

/// Takes `bytes` from the budget, or fails with a message that names `purpose` and the limit.
pub fn reserve(bytes: usize, purpose: impl Display) -> Result<Reservation, Error> {
    if bytes == 0 || CURRENT.with_borrow(Option::is_some) {
        return Ok(Reservation::new(&UNMAPPED, bytes));
    }
    let mut latest = lock(&LATEST);
    let (when, found) = match latest.filter(|(when, found)| when.elapsed() < MEASUREMENT_LIFE && bytes <= found.bytes) {
        Some(recent) => recent,
        None => (Instant::now(), measure_for(bytes)?),
    };
    let Some(left) = found.bytes.checked_sub(bytes) else {
        return Err(Error::OutOfMemory { purpose: purpose.to_string(), needed: bytes, available: found });
    };
    *latest = Some((when, Available { bytes: left, ..found }));
    Ok(Reservation::new(&UNMAPPED, bytes))
}

/// As [`reserve`], for what every request has some of.
pub fn reserve_unless_small(bytes: usize, purpose: impl Display) -> Result<Reservation, Error> {
    let refusal = match reserve(if bytes > SMALL_BYTES { bytes } else { 0 }, purpose) {
        Err(refusal) if bytes <= USUAL_BYTES => refusal,
        outcome => return outcome,
    };
    let limits = limits::read_all(Path::new("/")).unwrap_or_default();
    let found = Available::for_usual_request(&limits, UNMAPPED.load(Relaxed), MAPPED.load(Relaxed));
    if found >= bytes { Ok(Reservation::new(&UNMAPPED, bytes)) } else { Err(refusal) }
}

fn measure_for(bytes: usize) -> Result<Available, Error> {
    match (available()?, TRIM_HEAP.get()) {
        (found, Some(trim)) if found.bytes < bytes => {
            trim();
            available()
        }
        (found, _) => Ok(found),
    }
}

/// Whether `bytes` could be reserved now.
pub fn fits(bytes: usize) -> bool {
    reserve(bytes, "").is_ok()
}

/// Runs `work`, which allocates bit by bit, under one reservation for all of it.
///
/// Whatever this thread reserves meanwhile is granted, so the work cannot be refused halfway.
pub fn within<T>(reservation: Reservation, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Reservation>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CURRENT.set(self.0.take());
        }
    }
    let _outer = Restore(CURRENT.replace(Some(reservation)));
    work()
}

/// Says that work [`within`] a reservation has written to `bytes` of it, which would otherwise count twice.
pub fn note_used(bytes: usize) {
    CURRENT.with_borrow(|current| {
        if let Some(current) = current {
            current.resize(current.bytes().saturating_sub(bytes));
        }
    });
}

/// Memory that nobody else is given, until this is dropped.
#[must_use]
pub struct Reservation {
    sum: &'static AtomicUsize,
    bytes: AtomicUsize,
}

impl Reservation {
    fn new(sum: &'static AtomicUsize, bytes: usize) -> Self {
        sum.fetch_add(bytes, Relaxed);
        Self { sum, bytes: bytes.into() }
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// For memory that has now been mapped, which some limits see from then on.
    pub fn into_mapped(self) -> Self {
        Self::new(&MAPPED, self.bytes())
    }

    /// Growth is not checked against the budget.
    pub fn resize(&self, bytes: usize) {
        self.sum.fetch_add(bytes, Relaxed);
        let before = self.bytes.swap(bytes, Relaxed);
        self.sum.fetch_sub(before, Relaxed);
        if bytes > before {
            *lock(&LATEST) = None;
        }
    }
}

impl Default for Reservation {
    fn default() -> Self {
        Self::new(&UNMAPPED, 0)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.sum.fetch_sub(self.bytes(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn the_tightest_limit_decides_and_sees_each_byte_once() {
        let group = Limit { name: "a group", total: 1600 * MIB, free: 1000 * MIB, counts_mappings: false };
        let process = Limit { name: "a limit", total: 1600 * MIB, free: 800 * MIB, counts_mappings: true };
        let found = |unmapped, mapped| Available::under(&[group, process], unmapped * MIB, mapped * MIB).unwrap();
        assert_eq!(found(50, 100).to_string(), "650.0 MiB is available within a limit (1.56 GiB)");
        assert_eq!(found(50, 300).to_string(), "550.0 MiB is available within a group (1.56 GiB)");
        assert_eq!(found(5000, 0).bytes, 0);
        let machine = Limit { name: "the machine", ..group };
        assert_eq!(Available::for_usual_request(&[machine], 0, 5000 * MIB), 900 * MIB);
        assert_eq!(Available::for_usual_request(&[machine, group], 0, 5000 * MIB), 0);
    }

    #[test]
    fn reserved_memory_goes_to_nobody_else_until_it_is_used_or_dropped() {
        const ALL: usize = usize::MAX / 4;
        let fits_elsewhere = || std::thread::spawn(|| fits(MIB)).join().unwrap();
        let refusal = reserve(ALL, "a test").err().unwrap().to_string();
        assert!(refusal.starts_with("not enough memory for a test: it needs "), "{refusal}");
        let everything = || {
            let reservation = reserve(MIB, "").unwrap();
            reservation.resize(ALL);
            reservation
        };
        let mapped = everything().into_mapped();
        assert!(!fits(MIB));
        drop(mapped);
        within(everything(), || {
            assert!(fits(MIB) && !fits_elsewhere());
            note_used(ALL);
            assert!(fits_elsewhere());
        });
        assert!(fits(MIB) && !fits(ALL));
    }
}
