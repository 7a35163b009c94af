//! The routes that save a model, as a checkpoint or as a sampler.

use anyhow::{Context, Result, bail, ensure};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokenmill_common::printable;
use tokenmill_service::error::ApiResult;
use tokenmill_service::random_hex;
use tokenmill_tinker::Tinker;
use tokenmill_tinker::checkpoints::{Address, FINGERPRINT, Kind, NOTES, Notes};
use tokenmill_tinker::outcome::Outcome;
use tokenmill_tinker::run::RunState;
use tokenmill_tinker::snapshots::Sampler;
use tokenmill_train::Trainer;

use super::training::{RunPosition, enqueue, enqueue_with, read_later};
use crate::api::Call;

#[derive(Deserialize, JsonSchema)]
pub struct Save {
    /// The checkpoint's name.
    path: Option<String>,
    /// Opens a sampler on the weights, which need no name then.
    sampling_session_seq_id: Option<u64>,
    /// Only `snapshot`.
    kind: Option<String>,
    overwrite: Option<bool>,
    ttl_seconds: Option<u32>,
    user_metadata: Option<Value>,
}

pub fn save(call: Call, kind: Kind) -> ApiResult<Value> {
    let position = call.read::<RunPosition>()?;
    let request = read_later::<Save>(&call);
    let run = position.model_id.clone();
    let encrypts = !call.body["age_encryption_recipients"].is_null();
    let request = request.and_then(|request| {
        ensure!(!encrypts, "`age_encryption_recipients` is not supported");
        if let Some(other) = request.kind.as_deref().filter(|&kind| kind != "snapshot") {
            bail!("samplers of the kind `{other}` are not supported; `snapshot` is");
        }
        Ok(request)
    });
    let request = match request {
        Ok(Save { sampling_session_seq_id: Some(number), path: None, .. }) if kind == Kind::Sampler => {
            return enqueue(call.tinker(), position, move |tinker, state| {
                open_sampler(tinker, &state.trainer, &run, number)
            });
        }
        other => other,
    };
    let named = request
        .and_then(|mut save| Ok((Address::new(&run, kind, &save.path.take().unwrap_or_else(random_hex))?, save)));
    match named {
        Err(error) => enqueue(call.tinker(), position, |_, _| Err(error)),
        Ok((address, request)) => enqueue_with(call.tinker(), position, || {
            let pending = call.tinker().saves.add(printable(&address.to_string()));
            move |tinker: &Tinker, state: &mut RunState| {
                let written = request.write(tinker, &state.trainer, &address);
                pending.end(written.as_ref().err());
                written.map(|()| Outcome::Plain(json!({"path": address.to_string()})))
            }
        }),
    }
}

fn open_sampler(tinker: &Tinker, trainer: &Trainer, run: &str, number: u64) -> Result<Outcome> {
    let session = tinker.sessions.owner_of(run).ok().context("the session has ended")?;
    let snapshot = tinker.snapshots.add(tinker.engine(), || {
        let _reserved = tokenmill_memory::reserve(trainer.weight_bytes(), "a sampler's weights")?;
        Ok(trainer.weights())
    })?;
    session.add_sampler(&session.sampler_id(number), Sampler { snapshot: Some(snapshot), checkpoint: None });
    Ok(Outcome::Plain(json!({"sampling_session_id": session.sampler_id(number)})))
}

impl Save {
    fn write(self, tinker: &Tinker, trainer: &Trainer, address: &Address) -> Result<()> {
        let checkpoints = &tinker.checkpoints;
        let base = &tinker.service.options.root;
        let folder = checkpoints.folder(address);
        let _guard = checkpoints.lock();
        ensure!(
            self.overwrite != Some(false) || !folder.exists(),
            "{address} exists; choose another name, or ask to overwrite it"
        );
        let has_notes = self.ttl_seconds.is_some() || self.user_metadata.is_some();
        let notes = Notes::new(self.ttl_seconds, self.user_metadata);
        let text = serde_json::to_vec(&notes)?;
        let fingerprint = tinker.engine().model().fingerprint()?;
        let mut attachments = vec![(FINGERPRINT, fingerprint.as_bytes())];
        if has_notes {
            attachments.push((NOTES, &text));
        }
        trainer.save_with(&folder, base, address.kind == Kind::Training, &attachments)?;
        checkpoints.schedule_expiry(&notes);
        Ok(())
    }
}
