//! What ranks need of a collective library.

/// Who gets the result of a gather.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    All,
    First,
}

/// Every rank makes the same calls in the same order. None fails: the loss of a rank ends the others.
pub trait Group: Send + Sync {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    /// Gives all ranks the first one's bytes.
    fn broadcast(&self, bytes: &mut [u8]);
    /// Joins all ranks' bytes, whose lengths are `lens`. `joined` is empty outside the audience.
    fn gather(&self, mine: &[u8], lens: &[usize], audience: Audience, joined: &mut [u8]);
}

impl dyn Group + '_ {
    pub(crate) fn is_in(&self, audience: Audience) -> bool {
        audience == Audience::All || self.rank() == 0
    }

    /// On how many ranks something holds.
    pub fn count(&self, holds: bool) -> usize {
        self.exchange(&[holds.into()]).iter().filter(|vote| vote[0] == 1).count()
    }

    /// As [`Group::broadcast`], where only the first rank knows the length.
    pub(crate) fn broadcast_message(&self, message: &mut Vec<u8>) {
        let mut len = message.len().to_le_bytes();
        self.broadcast(&mut len);
        message.resize(usize::from_le_bytes(len), 0);
        self.broadcast(message);
    }

    /// Each rank's message, whatever their lengths.
    pub(crate) fn exchange(&self, mine: &[u8]) -> Vec<Vec<u8>> {
        let mut lens = vec![0; self.size()];
        let each = vec![size_of::<usize>(); self.size()];
        self.gather(&mine.len().to_ne_bytes(), &each, Audience::All, bytemuck::cast_slice_mut(&mut lens));
        let mut joined = vec![0; lens.iter().sum()];
        self.gather(mine, &lens, Audience::All, &mut joined);
        let mut rest = &joined[..];
        lens.iter().map(|&len| rest.split_off(..len).expect("the lengths add up").to_vec()).collect()
    }
}
