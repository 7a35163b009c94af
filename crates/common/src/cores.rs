//! Which cores a thread may use, and where they are.

#![allow(unsafe_code)]

use std::num::NonZeroUsize;

pub fn allowed() -> Vec<usize> {
    // SAFETY: an empty set is all zeros, and the size is its own.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        (0..libc::CPU_SETSIZE as usize).filter(|&core| libc::CPU_ISSET(core, &set)).collect()
    }
}

/// Keeps this thread, and those that it starts, to some of the [`allowed`] cores. If that fails, nothing is bound.
pub fn bind(cores: &[usize]) {
    // SAFETY: an empty set is all zeros, and the cores came from such a set.
    unsafe {
        let mut set = std::mem::zeroed();
        for &core in cores {
            libc::CPU_SET(core, &mut set);
        }
        libc::sched_setaffinity(0, size_of_val(&set), &set);
    }
}

pub fn numa_node(core: usize) -> Option<usize> {
    let mut entries = std::fs::read_dir(format!("/sys/devices/system/cpu/cpu{core}")).ok()?.flatten();
    entries.find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

/// The first logical core of the same physical one.
fn first_sibling(core: usize) -> Option<usize> {
    let siblings = std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list"));
    siblings.ok()?.split([',', '-', '\n']).next()?.parse().ok()
}

/// The [`allowed`] cores of one of several sharers, and how many threads those can run.
pub fn share(place: usize, sharers: usize) -> (Vec<usize>, NonZeroUsize) {
    let cores = divide(allowed(), |core| (numa_node(core), first_sibling(core)), place, sharers);
    // A container's quota may be less than its cores.
    let quota = std::thread::available_parallelism().map_or(1, usize::from) / sharers;
    let threads = NonZeroUsize::new(quota.min(cores.len())).unwrap_or(NonZeroUsize::MIN);
    (cores, threads)
}

/// One sharer's cores, which are neighbours. With too few to go round, each keeps them all.
fn divide<K: Ord>(mut cores: Vec<usize>, topology: impl Fn(usize) -> K, place: usize, sharers: usize) -> Vec<usize> {
    cores.sort_by_cached_key(|&core| topology(core));
    if cores.len() < sharers {
        cores
    } else {
        cores[cores.len() * place / sharers..cores.len() * (place + 1) / sharers].to_vec()
    }
}

#[test]
fn sharers_get_whole_nodes_and_whole_cores() {
    // Two nodes whose cores alternate, with each core's second thread in the upper half.
    let divided = |sharers| {
        Vec::from_iter((0..sharers).map(|place| divide((0..8).collect(), |core| (core % 2, core % 4), place, sharers)))
    };
    assert_eq!(divided(2), [[0, 4, 2, 6], [1, 5, 3, 7]]);
    assert_eq!(divided(4), [[0, 4], [2, 6], [1, 5], [3, 7]]);
    assert!(divided(9).iter().all(|cores| cores.len() == 8));
}
