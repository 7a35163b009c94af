//! From the states of an input's tokens to one vector, as they come.

use std::ops::Range;

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Pooling {
    /// The first token's state.
    Cls,
    Last,
    Mean,
    /// The sum, over the root of the number of tokens.
    MeanSqrtLen,
    Max,
    /// Every token's state, one after another.
    All,
}

#[derive(Clone)]
pub struct Reducer {
    pooling: Pooling,
    tokens: usize,
    wanted: Range<usize>,
    values: Vec<f32>,
}

impl Reducer {
    /// For an input of that many tokens, which is at least one.
    pub fn new(pooling: Pooling, tokens: usize) -> Self {
        let wanted = match pooling {
            Pooling::Cls => 0..1,
            Pooling::Last => tokens - 1..tokens,
            _ => 0..tokens,
        };
        Self { pooling, tokens, wanted, values: Vec::new() }
    }

    /// The positions whose states it still needs.
    pub fn wanted(&self) -> Range<usize> {
        self.wanted.clone()
    }

    /// Takes the state of the first position that it wants.
    pub fn add(&mut self, state: &[f32]) {
        self.wanted.start += 1;
        if self.values.is_empty() || self.pooling == Pooling::All {
            return self.values.extend_from_slice(state);
        }
        let pairs = self.values.iter_mut().zip(state);
        match self.pooling {
            Pooling::Max => pairs.filter(|(most, x)| **x > **most || x.is_nan()).for_each(|(most, x)| *most = *x),
            _ => pairs.for_each(|(sum, x)| *sum += x),
        }
    }

    pub fn finish(&mut self) -> Result<Vec<f32>, String> {
        let divisor = match self.pooling {
            Pooling::Mean => self.tokens as f32,
            Pooling::MeanSqrtLen => (self.tokens as f32).sqrt(),
            _ => 1.0,
        };
        let values: Vec<_> = std::mem::take(&mut self.values).into_iter().map(|value| value / divisor).collect();
        let is_finite = values.iter().all(|value| value.is_finite());
        if is_finite { Ok(values) } else { Err("the model produced NaN or infinite values".into()) }
    }
}
