//! Replacing the model runner under live requests, for a sleep, a wake or new weights.

use tokenmill_model::Model;

use super::EngineCore;
use crate::loader::ModelRunner;
use crate::pause::StepLoop;
use crate::speculation::Speculator;

pub(super) fn model(runner: &mut Option<ModelRunner>) -> &mut dyn Model {
    &mut *runner.as_mut().expect("a step has its runner").model
}

pub(super) fn speculator(runner: &mut Option<ModelRunner>) -> Option<&mut Speculator> {
    runner.as_mut()?.speculator.as_mut()
}

impl EngineCore {
    /// The KV cache goes with the old runner, so every request computes its tokens again.
    pub fn replace_runner(&mut self, runner: Option<ModelRunner>) {
        self.flush_exports();
        self.imports.clear();
        self.scheduler.restart();
        if let Some(runner) = &runner {
            self.scheduler.set_blocks(runner.blocks);
        }
        self.runner = runner;
        self.score_cache.clear();
        self.expert_cache.clear();
        for (&id, request) in &mut self.requests {
            request.prompt_scores.clear();
            for sample in &mut request.samples {
                sample.experts.clear();
            }
            if request.needs_prompt_logprobs() {
                self.scoring.insert(id);
            }
        }
    }

    /// Also gives up the time slice on the cores, since loading weights waits for one of its own.
    pub fn drop_runner(&mut self) {
        self.turn = None;
        self.replace_runner(None);
    }

    pub(super) fn has_intact_weights(&self) -> bool {
        self.runner.as_ref().is_some_and(|runner| runner.weights.iter().all(|weights| weights.is_intact()))
    }

    /// Loads the weights again if their file was damaged. If that fails, so does every request.
    pub(super) fn ensure_runner(&mut self) -> bool {
        if self.has_intact_weights() {
            return true;
        }
        self.drop_runner();
        match self.loader.build() {
            Ok(runner) => self.replace_runner(Some(runner)),
            Err(error) => self.fail_started(format!("cannot load the weights: {error:#}")),
        }
        self.runner.is_some()
    }
}
