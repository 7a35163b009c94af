/// Names a block's contents: its tokens, every token before them, and the scope that they were computed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockKey([u8; 32]);

impl BlockKey {
    /// The root of a chain. Sequences share blocks only if all of their `parts` are equal.
    pub fn scope(parts: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        Self(hasher.finalize().into())
    }

    pub fn bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// The key of the block that follows this one. `images` tells apart what its tokens stand in for.
    pub fn followed_by(&self, tokens: &[u32], images: &[u8]) -> Self {
        let bytes: Vec<u8> =
            tokens.iter().flat_map(|token| token.to_le_bytes()).chain(images.iter().copied()).collect();
        Self(blake3::keyed_hash(&self.0, &bytes).into())
    }
}
