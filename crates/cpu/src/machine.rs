//! The cores and the instruction set that kernels run on.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use crate::memory::Line;
use crate::pool::SharedMut;
use crate::{Isa, Pool, Rows, Turns};

/// About how many values an element-wise task should cover to be worth handing to another thread.
const TASK_VALUES: usize = 8192;

/// Clones share one pool.
#[derive(Clone)]
pub struct Machine {
    pub isa: Isa,
    pub pool: Arc<Pool>,
    /// Taken by whoever keeps the pool busy for long.
    pub turns: Turns,
}

impl std::fmt::Debug for Machine {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{} threads of {}", self.pool.threads(), self.isa)
    }
}

impl Machine {
    pub fn new(isa: Isa, threads: NonZeroUsize) -> std::io::Result<Self> {
        Ok(Self { isa, pool: Arc::new(Pool::new(threads)?), turns: Turns::default() })
    }

    /// Shares out `0..len`, where each index stands for `width` values of light work.
    pub(crate) fn for_rows(&self, len: usize, width: usize, job: &(dyn Fn(Range<usize>) + Sync)) {
        let per_task = TASK_VALUES.div_ceil(width.max(1));
        self.pool.run(len.div_ceil(per_task), &|task| job(task * per_task..len.min((task + 1) * per_task)));
    }

    /// Calls `job`, which makes about `passes` passes over it, on each row.
    pub(crate) fn update_rows(&self, rows: &mut Rows, passes: usize, job: &(dyn Fn(usize, &mut [Line]) + Sync)) {
        let (len, width, stride) = (rows.len(), rows.width(), rows.stride());
        let lines = SharedMut::new(rows.lines_mut().as_mut_ptr());
        self.for_rows(len, passes * width, &|range| {
            for row in range {
                // SAFETY: each row is in bounds and goes to one task.
                job(row, unsafe { std::slice::from_raw_parts_mut(lines.get().add(row * stride), stride) });
            }
        });
    }
}
