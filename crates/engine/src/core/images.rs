//! Images within a step: after the forward pass, a slice of one is encoded for a later step.

use std::collections::HashMap;
use std::ops::Range;

use tokenmill_backend::{ChunkImages, ImageRows, rotary_lag};
use tokenmill_scheduler::SequenceId;

use super::EngineCore;
use crate::Finish;
use crate::guard::{guarded, model_error};
use crate::images::{ImageEncodings, WantedImage};
use crate::loader::ModelRunner;

fn encodings(runner: &mut Option<ModelRunner>) -> Option<&mut ImageEncodings> {
    runner.as_mut()?.images.as_mut()
}

impl EngineCore {
    /// What the images of a sequence mean for some of its positions.
    pub(super) fn chunk_images(&self, id: SequenceId, positions: Range<usize>) -> ChunkImages {
        let request = &self.requests[&id.request];
        let (before, rest) = request.images.split_at(request.images_before(positions.start));
        let within = rest.iter().take_while(|(image, _)| image.positions.start < positions.end).map(|(image, key)| {
            let encodings = self.runner.as_ref().and_then(|runner| runner.images.as_ref());
            let embeddings = &encodings.expect("a model that was given images has a tower").held[key];
            let [start, end] = [positions.start, positions.end].map(|position| {
                (position.clamp(image.positions.start, image.positions.end) - image.positions.start)
                    * self.loader.target.spec.hidden_size
            });
            let values = embeddings.iter().map(|layer| layer[start..end].to_vec()).collect();
            ImageRows { positions: image.positions.clone(), columns: image.columns, values }
        });
        let lag = before.iter().map(|(image, _)| rotary_lag(image.positions.len(), image.columns)).sum();
        ChunkImages { images: within.collect(), mask: self.image_mask, lag }
    }

    pub(super) fn encode_images(&mut self) {
        let missing = self.hold_images();
        let Some(encodings) = encodings(&mut self.runner) else { return };
        let image_of = |&(id, index): &(u64, usize)| &self.requests[&id].images[index];
        let wanted = Vec::from_iter(missing.iter().map(|&(id, index)| {
            let request = &self.requests[&id];
            let tokens_left = request.images[index..].iter().map(|(image, _)| image.positions.len()).sum();
            WantedImage { key: request.images[index].1, priority: request.id(0).priority, tokens_left }
        }));
        let Some(chosen) = encodings.choose(&wanted) else {
            if self.with_images.iter().all(|id| self.requests[id].prompt_done) {
                encodings.release_buffers();
            }
            return;
        };
        let (id, (image, key)) = (missing[chosen].0, image_of(&missing[chosen]));
        if !encodings.is_encoding(key) {
            // Loading the tower takes a turn of its own.
            self.turn = None;
        }
        let failure = |error: anyhow::Error| match error.is::<tokenmill_memory::Error>() {
            true => Finish::OutOfMemory(format!("{error:#}")),
            false => Finish::Error(model_error(error)),
        };
        match guarded(|| encodings.advance(*key, image)).map_err(Finish::Error).and_then(|slice| slice.map_err(failure))
        {
            Ok(false) => {}
            Ok(true) => {
                self.requests.get_mut(&id).expect("the request is active").encoded_images += 1;
                self.hold_images();
            }
            Err(finish) => self.end_request(id, &finish),
        }
    }

    /// Holds the embeddings that the next step may read, and tells the scheduler how far they reach.
    ///
    /// Returns the image that each running sequence lacks first, as a request and an index.
    fn hold_images(&mut self) -> Vec<(u64, usize)> {
        let mut held = HashMap::new();
        let mut missing = Vec::new();
        let Some(encodings) = encodings(&mut self.runner) else { return missing };
        for (&id, request) in self.with_images.iter().map(|id| (id, &self.requests[id])) {
            for sequence in (0..request.samples.len()).map(|sample| request.id(sample)) {
                if !self.scheduler.is_running(sequence) || self.scheduler.is_paused(sequence) {
                    continue;
                }
                let computed = self.scheduler.sequence(sequence).uncomputed().start;
                let reach = computed.saturating_add(self.scheduler.config().max_step_tokens);
                let ahead = request.images.iter().enumerate().skip(request.images_before(computed));
                let mut encoded = 0;
                for (index, (image, key)) in ahead.take_while(|(_, (image, _))| image.positions.start < reach) {
                    let Some(embeddings) = encodings.find(key) else {
                        missing.push((id, index));
                        break;
                    };
                    held.insert(*key, embeddings);
                    encoded = image.positions.end;
                }
                self.scheduler.set_encoded(sequence, encoded);
            }
        }
        encodings.held = held;
        missing
    }

    pub(super) fn forget_images(&mut self) {
        if let Some(encodings) = encodings(&mut self.runner) {
            encodings.clear_cache();
        }
    }
}
