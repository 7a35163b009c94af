//! AdamW, as PyTorch has it.

use anyhow::{Result, bail, ensure};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamW {
    pub learning_rate: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
    pub weight_decay: f64,
    /// A cap on the norm of all gradients together. Zero is no cap.
    pub grad_clip_norm: f64,
}

impl Default for AdamW {
    fn default() -> Self {
        Self { learning_rate: 1e-4, beta1: 0.9, beta2: 0.95, eps: 1e-12, weight_decay: 0.0, grad_clip_norm: 0.0 }
    }
}

impl AdamW {
    fn check(&self) -> Result<()> {
        for (name, value) in [
            ("learning_rate", self.learning_rate),
            ("eps", self.eps),
            ("weight_decay", self.weight_decay),
            ("grad_clip_norm", self.grad_clip_norm),
        ] {
            ensure!(value.is_finite() && value >= 0.0, "{name} must be finite and not negative, but is {value}");
        }
        for (name, value) in [("beta1", self.beta1), ("beta2", self.beta2)] {
            ensure!((0.0..1.0).contains(&value), "{name} must be at least 0 and below 1, but is {value}");
        }
        Ok(())
    }
}

/// Each vector has a value for every weight of the adapter.
pub(crate) struct Optimizer {
    pub steps: u64,
    /// The sums since the last step.
    pub gradients: Vec<f32>,
    pub first_moments: Vec<f32>,
    pub second_moments: Vec<f32>,
}

impl Optimizer {
    pub fn new(len: usize) -> Self {
        Self { steps: 0, gradients: vec![0.0; len], first_moments: vec![0.0; len], second_moments: vec![0.0; len] }
    }

    /// Returns the gradients' norm before clipping.
    pub fn step(&mut self, adam: &AdamW, weights: &mut Vec<f32>) -> Result<f64> {
        adam.check()?;
        let norm = self.gradients.iter().map(|&gradient| f64::from(gradient).powi(2)).sum::<f64>().sqrt();
        if !norm.is_finite() {
            self.gradients.fill(0.0);
            bail!("the gradients are NaN or infinite; they were discarded, and the weights are unchanged");
        }
        let clip = if adam.grad_clip_norm > 0.0 { (adam.grad_clip_norm / (norm + 1e-6)).min(1.0) } else { 1.0 };
        let [first_gain, second_gain] =
            [adam.beta1, adam.beta2].map(|beta| 1.0 / (1.0 - beta.powf(self.steps as f64 + 1.0)));
        let kept = 1.0 - adam.learning_rate * adam.weight_decay;

        let mut next = [weights.clone(), self.first_moments.clone(), self.second_moments.clone()];
        let [next_weights, firsts, seconds] = &mut next;
        for (((weight, first), second), &gradient) in
            next_weights.iter_mut().zip(firsts).zip(seconds).zip(&self.gradients)
        {
            let gradient = clip * f64::from(gradient);
            let mean = adam.beta1 * f64::from(*first) + (1.0 - adam.beta1) * gradient;
            let square = adam.beta2 * f64::from(*second) + (1.0 - adam.beta2) * gradient * gradient;
            // The floor keeps a weight with no gradient still when `eps` is zero.
            let direction = mean * first_gain / ((square * second_gain).sqrt() + adam.eps).max(f64::MIN_POSITIVE);
            *weight = (kept * f64::from(*weight) - adam.learning_rate * direction) as f32;
            (*first, *second) = (mean as f32, square as f32);
        }
        self.gradients.fill(0.0);
        ensure!(
            next.iter().flatten().all(|value| value.is_finite()),
            "the step overflows, with a gradient norm of {norm:e} and a learning rate of {:e}; the gradients were \
             discarded, and the weights are unchanged",
            adam.learning_rate
        );
        [*weights, self.first_moments, self.second_moments] = next;
        self.steps += 1;
        Ok(norm)
    }
}
