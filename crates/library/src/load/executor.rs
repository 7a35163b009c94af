//! Starting whatever runs a model, by the kind of model that it is.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tokenmill_engine::{Checkpoint, CheckpointOptions, EncoderRunner, Engine, EngineOptions, Limits, TowerSource};
use tokenmill_model::{Architecture, EncoderCheckpoint, Pooler, Purpose, WhisperCheckpoint};
use tokenmill_service::{Executor, ServiceOptions};
use tokenmill_speech::Speech;
use tokenmill_text::ModelText;
use tracing::info;

use crate::config::Config;
use crate::values::Object;

pub struct LoadedModel {
    pub executor: Executor,
    pub text: Option<ModelText>,
    pub quantization: Option<&'static str>,
}

/// A model that is on disk, and how to run it.
struct Launch<'a> {
    config: &'a Config,
    path: &'a Path,
    reading: CheckpointOptions,
    engine: EngineOptions,
    asleep: bool,
}

impl Config {
    /// Downloads what is missing, and adds to `options` what the model's files decide.
    pub(super) fn start_executor(
        &self,
        mut engine: EngineOptions,
        asleep: bool,
        options: &mut ServiceOptions,
    ) -> Result<LoadedModel> {
        let (path, reading) = self.model.locate()?;
        let architecture = Architecture::of(&path);
        let purpose = self.pooling.purpose(&path, &reading.overrides)?;
        engine.speculation = self.speculation.resolve(&self.model)?;
        let generates = architecture == Architecture::Decoder && purpose.is_none();
        ensure!(generates || engine.speculation.is_none(), "--speculative-config needs a decoder that generates text");
        if architecture == Architecture::Decoder {
            let device = engine.replicas.first().map_or(&engine.device, |replica| &replica.device);
            if let (None, Some(device)) = (self.engine.max_num_batched_tokens, device) {
                engine.max_num_batched_tokens = engine.max_num_batched_tokens.max(device.efficient_step_tokens());
            }
            info!("Chunked prefill is enabled with max_num_batched_tokens={}.", engine.max_num_batched_tokens);
        } else {
            ensure!(
                self.engine.ranks() == 1,
                "--tensor-parallel-size splits only decoders; use replicas of this model"
            );
            ensure!(
                engine.replicas.is_empty(),
                "--data-parallel-size copies only decoders; run several servers of this model"
            );
            options.cache_events = None;
            options.prefix_caching = false;
        }
        info!("Starting to load model {}...", self.model.name()?);
        let launch = Launch { config: self, path: &path, reading, engine, asleep };
        match (architecture, purpose) {
            (Architecture::Decoder, None) => launch.generator(options),
            (Architecture::Decoder, Some(purpose)) => launch.pooling_decoder(purpose),
            (Architecture::Whisper, None) => launch.whisper(options),
            (Architecture::Whisper, Some(_)) => bail!(
                "Whisper only transcribes: it needs a WhisperForConditionalGeneration checkpoint, and no --runner or --convert"
            ),
            (Architecture::Encoder, _) => {
                launch.encoder(purpose.context("an encoder cannot generate text; leave out --runner and --task")?)
            }
        }
    }
}

impl Launch<'_> {
    /// It embeds too if its files say so, and does only that if it was saved with no output layer, as embedders often are.
    fn generator(&self, options: &mut ServiceOptions) -> Result<LoadedModel> {
        let checkpoint = Checkpoint::open(self.path, &self.reading)?;
        let embeds = Purpose::embeds_too(self.path);
        if embeds && !checkpoint.has_output_layer() {
            return self.pooling_decoder(Purpose::Embed);
        }
        self.config.model.check_quantization(checkpoint.quantization)?;
        let (engine, text) =
            self.beside_text(checkpoint.gguf_metadata.as_ref(), || self.start(&checkpoint, &self.engine))?;
        if options.tinker.is_some() {
            // Its checkpoints keep this, and the files may change while the server runs.
            engine.model().fingerprint()?;
        }
        options.draft_tokens = self.engine.speculation.as_ref().map_or(0, |speculation| speculation.max_tokens);
        options.sampling = self.config.model.sampling_defaults(&checkpoint.generation_config, &engine.info().limits)?;
        let executor = match embeds.then(|| checkpoint.pooler(Purpose::Embed, &Default::default(), &|_| None)) {
            Some(Ok(pooler)) => Executor::EmbeddingGenerator(engine, announce(pooler)),
            Some(Err(error)) => {
                tracing::warn!("The model makes no embeddings: {error:#}");
                Executor::Decoder(engine)
            }
            None => Executor::Decoder(engine),
        };
        Ok(LoadedModel { executor, text, quantization: checkpoint.quantization })
    }

    fn pooling_decoder(&self, purpose: Purpose) -> Result<LoadedModel> {
        let checkpoint = Checkpoint::open_for_pooling(self.path, &self.reading)?;
        self.config.model.check_quantization(checkpoint.quantization)?;
        let text = self.text(checkpoint.gguf_metadata.as_ref())?;
        let id_of = |token: &str| text.as_ref()?.tokenizer.id_of(token);
        let pooler = announce(checkpoint.pooler(purpose, &self.config.pooling.settings()?, &id_of)?);
        let options = EngineOptions { tower: TowerSource::Off("it only pools"), ..self.engine.clone() };
        Ok(LoadedModel {
            executor: Executor::PoolingDecoder(self.start(&checkpoint, &options)?, pooler),
            text,
            quantization: checkpoint.quantization,
        })
    }

    fn encoder(&self, purpose: Purpose) -> Result<LoadedModel> {
        let checkpoint = EncoderCheckpoint::open(self.path, &self.reading)?;
        self.config.model.check_quantization(checkpoint.quantization)?;
        let pooler = announce(checkpoint.pooler(purpose, &self.config.pooling.settings()?)?);
        self.keep_to_cpu("an encoder")?;
        let worker = EncoderRunner::worker(&checkpoint, &self.engine, pooler.max_tokens)?;
        let (worker, text) = self.beside_text(None, || if self.asleep { Ok(worker) } else { worker.loaded() })?;
        Ok(LoadedModel { executor: Executor::Encoder(worker, pooler), text, quantization: checkpoint.quantization })
    }

    fn whisper(&self, options: &mut ServiceOptions) -> Result<LoadedModel> {
        let checkpoint = WhisperCheckpoint::open(self.path, &self.reading)?;
        self.config.model.check_quantization(None)?;
        self.keep_to_cpu("Whisper")?;
        let text = self
            .text(None)?
            .context("Whisper needs its tokenizer; leave out --skip-tokenizer-init and --tokens-only")?;
        options.sampling = self.config.model.sampling_defaults(&checkpoint.generation_config, &Limits::WIDEST)?;
        let speech = Speech::start_asleep(checkpoint, text.tokenizer.clone(), &self.engine)?;
        Ok(LoadedModel {
            executor: Executor::Speech(if self.asleep { speech } else { speech.loaded()? }),
            text: Some(text),
            quantization: None,
        })
    }

    fn keep_to_cpu(&self, kind: &str) -> Result<()> {
        self.config.device.require_cpu(kind)?;
        if self.engine.device.is_some() {
            info!("Using the CPU, since {kind} cannot run on a GPU.");
        }
        Ok(())
    }

    fn start(&self, checkpoint: &Checkpoint, options: &EngineOptions) -> Result<Engine> {
        if self.asleep { Engine::start_asleep(checkpoint, options) } else { Engine::start(checkpoint, options) }
    }

    fn text(&self, gguf_metadata: Option<&Object>) -> Result<Option<ModelText>> {
        if self.config.api.tokens_only { Ok(None) } else { self.config.model.text(self.path, gguf_metadata) }
    }

    /// Reads the tokenizer while `load` loads the weights.
    fn beside_text<T>(
        &self,
        gguf_metadata: Option<&Object>,
        load: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Option<ModelText>)> {
        std::thread::scope(|scope| {
            let text = scope.spawn(|| self.text(gguf_metadata));
            Ok((load()?, text.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?))
        })
    }
}

fn announce(pooler: Pooler) -> Pooler {
    let Pooler { purpose, pooling, use_activation, .. } = &pooler;
    info!(
        "Pooler: purpose={purpose:?}, pooling={pooling:?}, width={}, use_activation={use_activation}",
        pooler.width()
    );
    pooler
}
