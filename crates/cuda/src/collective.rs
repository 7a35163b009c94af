//! Rows on their way between the cards of several ranks.

use std::ops::Range;

use tokenmill_backend::{AdaptedRows, Collective, DividedExperts, Norm};

use crate::memory::Address;
use crate::rows::Strided;
use crate::{Cuda, Rows};

impl Cuda {
    /// Returns where each rank's `bytes` will be, one after another.
    pub(crate) fn all_gather(&mut self, own: Address, bytes: usize, ranks: usize) -> Address {
        let all = self.queue.reserve(&mut self.exchange[1], ranks * bytes);
        if bytes > 0 {
            self.queue.batch.push_all_gather(self.communicator.clone().expect("ranks are connected"), own, all, bytes);
        }
        all
    }
}

impl Collective<Self> for Cuda {
    fn take_columns(&mut self, rows: &Rows, columns: Range<usize>, out: &mut Rows) {
        assert!(columns.end <= rows.width, "the columns exist");
        let from = Strided(rows.address(&mut self.queue).offset(4 * columns.start), rows.width);
        let to = Strided(out.reshape(&mut self.queue, rows.len, columns.len()), columns.len());
        self.copy_rows(from, to, rows.len, columns.len());
    }

    fn join_columns(&mut self, own: &Rows, cuts: &[Range<usize>], out: &mut Rows) {
        // All ranks must give the same number of bytes.
        let widest = cuts.iter().map(Range::len).max().unwrap_or(0);
        let bytes = 4 * own.len * widest;
        let mut given = own.address(&mut self.queue);
        if own.width < widest {
            let padded = self.queue.reserve(&mut self.exchange[0], bytes);
            self.copy_rows(Strided(given, own.width), Strided(padded, widest), own.len, own.width);
            given = padded;
        }
        let all = self.all_gather(given, bytes, cuts.len());
        let width = cuts.last().map_or(0, |cut| cut.end);
        let whole = out.reshape(&mut self.queue, own.len, width);
        for (rank, cut) in cuts.iter().enumerate() {
            let to = Strided(whole.offset(4 * cut.start), width);
            self.copy_rows(Strided(all.offset(rank * bytes), widest), to, own.len, cut.len());
        }
    }

    fn divided_experts(
        &mut self,
        experts: &DividedExperts<Self>,
        norm: &Norm<Self>,
        residual: &mut Rows,
        out: Option<&mut Rows>,
        adapted: &AdaptedRows,
    ) {
        let rank = self.communicator.as_ref().expect("ranks are connected").rank;
        self.experts_on_residual(experts, rank, norm, residual, out, adapted);
    }
}
