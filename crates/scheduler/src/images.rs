//! Images in a sequence. They are part of its blocks' keys, and each must be encoded before its tokens are computed.

use std::ops::Range;

use crate::{Scheduler, SequenceId};

#[derive(Clone, Debug)]
pub struct ImageSpan {
    pub positions: Range<usize>,
    /// Differs whenever its embeddings would.
    pub digest: [u8; 32],
}

#[derive(Default)]
pub(crate) struct Images {
    /// In order.
    pub spans: Vec<ImageSpan>,
    /// The embeddings of the images that end by this position are at hand.
    pub encoded: usize,
}

impl Images {
    fn ending_after(&self, position: usize) -> &[ImageSpan] {
        &self.spans[self.spans.partition_point(|span| span.positions.end <= position)..]
    }

    /// What a block's key has besides its tokens.
    pub fn identity(&self, block: Range<usize>) -> Vec<u8> {
        let within = self.ending_after(block.start).iter().take_while(|span| span.positions.start < block.end);
        within.flat_map(|span| span.digest.into_iter().chain((span.positions.start as u64).to_le_bytes())).collect()
    }

    /// The start of `positions`, up to the first image that is not encoded.
    pub fn ready(&self, positions: Range<usize>) -> Range<usize> {
        let blocking = self.ending_after(positions.start.max(self.encoded)).first();
        positions.start..blocking.map_or(positions.end, |span| span.positions.start.max(positions.start))
    }

    /// The image that has tokens both before `position` and from there on.
    pub fn cut_at(&self, position: usize) -> Option<Range<usize>> {
        self.ending_after(position).first().map(|span| span.positions.clone()).filter(|image| image.start < position)
    }
}

impl Scheduler {
    /// Lets a running sequence compute the images that end by `position`. It forgets that when it loses its blocks.
    pub fn set_encoded(&mut self, id: SequenceId, position: usize) {
        self.running.get_mut(id).expect("only a running sequence's images are encoded").images.encoded = position;
    }
}
