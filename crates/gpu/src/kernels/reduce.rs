//! One value from all threads of a cube, in a fixed order. Every thread must call, and every thread gets the result.

use cubecl::prelude::*;

use super::THREADS;

const SIDE: usize = 16;
/// The shared words that a reduction needs.
pub const ROOM: usize = THREADS + SIDE;

#[cube]
pub fn sum(value: f32, room: &mut SharedMemory<u32>) -> f32 {
    f32::reinterpret(reduce(u32::reinterpret(value), room, true))
}

#[cube]
pub fn largest(value: u32, room: &mut SharedMemory<u32>) -> u32 {
    reduce(value, room, false)
}

#[cube]
fn reduce(value: u32, room: &mut SharedMemory<u32>, #[comptime] adds: bool) -> u32 {
    let thread = UNIT_POS as usize;
    room[thread] = value;
    sync_cube();
    if thread < SIDE {
        room[THREADS + thread] = fold(room, thread, SIDE, adds);
    }
    sync_cube();
    fold(room, THREADS, 1usize, adds)
}

#[cube]
fn fold(room: &SharedMemory<u32>, first: usize, step: usize, #[comptime] adds: bool) -> u32 {
    let mut result = room[first];
    for i in 1..SIDE {
        let next = room[first + i * step];
        if adds {
            result = u32::reinterpret(f32::reinterpret(result) + f32::reinterpret(next));
        } else {
            result = result.max(next);
        }
    }
    result
}
