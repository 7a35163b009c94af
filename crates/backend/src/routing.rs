//! Which experts a token uses.

/// How a router's logits choose and weigh experts.
#[derive(Clone, Debug, PartialEq)]
pub struct Routing {
    pub per_token: usize,
    /// Whether the chosen experts' weights are rescaled to sum to one.
    pub renormalize: bool,
    /// Whether a score is the sigmoid of its logit, and not the softmax.
    pub sigmoid: bool,
    /// Empty, or what each expert's sigmoid score gains for being chosen. Its weight does not gain it.
    pub bias: Vec<f32>,
    /// For sigmoid scores: into how many groups the experts fall, and from how many of those a token may choose.
    pub groups: [usize; 2],
    /// Empty, or what finally multiplies each expert's weight.
    pub scales: Vec<f32>,
}

/// A token's use of an expert.
#[derive(Clone, Copy)]
pub struct Choice {
    pub expert: usize,
    pub token: usize,
    pub weight: f32,
}

/// The first and the last part of [`crate::Backend::experts`], to the bit, for a caller that runs the experts itself.
pub trait Router<Rows> {
    /// As [`Routing::route`], for one row after another.
    fn choose(&mut self, logits: &Rows, routing: &Routing) -> Vec<Choice>;
    /// Adds the experts' weighted results to `sums`. They have a row for each of `choices`, in that order.
    fn mix(&mut self, choices: &[Choice], results: &Rows, sums: &mut Rows);
}

impl Routing {
    pub fn softmax(per_token: usize, renormalize: bool) -> Self {
        Self { per_token, renormalize, sigmoid: false, bias: Vec::new(), groups: [1, 1], scales: Vec::new() }
    }

    /// On the host: a token's experts, in the order of their ids. The lower id wins a tie.
    pub fn route(&self, token: usize, logits: &[f32]) -> Vec<Choice> {
        let weighted = if self.sigmoid { self.by_sigmoid(logits) } else { self.by_softmax(logits) };
        let scaled = |expert: usize, weight: f32| self.scales.get(expert).map_or(weight, |scale| weight * scale);
        weighted.into_iter().map(|(expert, weight)| Choice { expert, token, weight: scaled(expert, weight) }).collect()
    }

    fn by_softmax(&self, logits: &[f32]) -> Vec<(usize, f32)> {
        let chosen = best(logits, (0..logits.len()).collect(), self.per_token);
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let weight = |expert: usize| (logits[expert] - largest).exp();
        let total: f32 = match self.renormalize {
            true => chosen.iter().copied().map(weight).sum(),
            false => (0..logits.len()).map(weight).sum(),
        };
        chosen.into_iter().map(|expert| (expert, weight(expert) / total)).collect()
    }

    fn by_sigmoid(&self, logits: &[f32]) -> Vec<(usize, f32)> {
        let scores = Vec::from_iter(logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())));
        let mut biased = scores.clone();
        for (score, bias) in biased.iter_mut().zip(&self.bias) {
            *score += bias;
        }
        let chosen = best(&biased, self.candidates(&biased), self.per_token);
        let total = match self.renormalize {
            true => chosen.iter().map(|&expert| scores[expert]).sum::<f32>() + 1e-20,
            false => 1.0,
        };
        chosen.into_iter().map(|expert| (expert, scores[expert] / total)).collect()
    }

    /// The experts of the best groups. A group counts by the sum of its two best scores.
    fn candidates(&self, scores: &[f32]) -> Vec<usize> {
        let [groups, kept] = self.groups;
        if kept == groups {
            return (0..scores.len()).collect();
        }
        let size = scores.len() / groups;
        let rank = |group: &[f32]| best(group, (0..size).collect(), 2).iter().map(|&at| group[at]).sum::<f32>();
        let ranks = Vec::from_iter(scores.chunks(size).map(rank));
        let kept = best(&ranks, (0..groups).collect(), kept);
        kept.into_iter().flat_map(|group| group * size..(group + 1) * size).collect()
    }
}

/// The `count` of `candidates` with the highest scores, in ascending order.
fn best(scores: &[f32], mut candidates: Vec<usize>, count: usize) -> Vec<usize> {
    candidates.select_nth_unstable_by(count - 1, |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
    candidates.truncate(count);
    candidates.sort_unstable();
    candidates
}
