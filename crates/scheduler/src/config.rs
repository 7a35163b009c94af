use std::ops::Range;

#[derive(Clone, Debug)]
pub struct Config {
    pub block_size: usize,
    pub blocks: usize,
    /// For each cache group, how many positions a token sees, its own included. `None` is all of them.
    pub windows: Vec<Option<usize>>,
    /// The blocks of one recurrent state. Zero if the model has none.
    pub state_blocks: usize,
    /// A recurrent model's prefix cache gets a snapshot of the state after every so many blocks of a sequence.
    pub snapshot_interval: usize,
    pub max_sequences: usize,
    pub max_step_tokens: usize,
    /// The most tokens of an image, if they see each other and so must share a step. Otherwise zero.
    pub whole_image_tokens: usize,
    /// The work of attending to one key in one group. One unit of work is a token's pass through the weights.
    pub key_work: f64,
}

impl Config {
    /// The most blocks that a sequence of `len` tokens holds at once.
    pub fn blocks_for(&self, len: usize) -> usize {
        self.unshared_blocks(len, 0)
    }

    /// The part of [`Self::blocks_for`] that holds the state that a step reads, and the one that it writes.
    pub fn working_state_blocks(&self) -> usize {
        2 * self.state_blocks
    }

    pub(crate) fn is_recurrent(&self) -> bool {
        self.state_blocks > 0
    }

    /// As [`Self::blocks_for`], without the first `shared` blocks of each group.
    pub(crate) fn unshared_blocks(&self, len: usize, shared: usize) -> usize {
        let unshared = len.div_ceil(self.block_size) - shared;
        let keys: usize = self.windows.iter().map(|&window| self.peak_blocks(window, 0..len).min(unshared)).sum();
        keys + self.working_state_blocks()
    }

    /// The longest sequence that fits, up to `limit`.
    pub fn longest_sequence(&self, limit: usize) -> usize {
        let mut fits = 0;
        let mut too_long = limit + 1;
        while too_long - fits > 1 {
            let middle = fits.midpoint(too_long);
            if self.blocks_for(middle) <= self.blocks {
                fits = middle;
            } else {
                too_long = middle;
            }
        }
        fits
    }

    /// The work of computing some positions.
    pub fn work(&self, positions: Range<usize>) -> f64 {
        let depth = positions.start.midpoint(positions.end);
        let keys: usize = self.windows.iter().map(|window| window.map_or(depth, |window| window.min(depth))).sum();
        positions.len() as f64 * (1.0 + keys as f64 * self.key_work)
    }

    /// About how many tokens from `position` on take `work`.
    pub(crate) fn tokens_within(&self, position: usize, work: f64) -> usize {
        let at = |position: usize| (work / self.work(position..position + 1)).min(self.max_step_tokens as f64) as usize;
        at(position + at(position) / 2)
    }

    /// The first block that the token at `position` sees.
    pub(crate) fn first_visible_block(&self, window: Option<usize>, position: usize) -> usize {
        window.map_or(0, |window| (position + 1).saturating_sub(window) / self.block_size)
    }

    /// The most blocks that one group holds at once while `positions` are computed.
    pub(crate) fn peak_blocks(&self, window: Option<usize>, positions: Range<usize>) -> usize {
        let all = positions.end.div_ceil(self.block_size) - self.first_visible_block(window, positions.start);
        let step = positions.len().min(self.max_step_tokens.max(self.whole_image_tokens));
        window.map_or(all, |window| all.min((window + step).div_ceil(self.block_size) + 1))
    }
}
