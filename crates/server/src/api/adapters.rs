//! Loading and unloading adapters, in the spellings of vLLM, SkyRL and prime-rl.

use std::sync::atomic::Ordering::Relaxed;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokenmill_common::lock;
use tokenmill_service::AdapterSource;
use tokenmill_service::error::{ApiResult, require};

use super::call::Call;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LoadAdapter {
    /// What requests give as their `model`.
    lora_name: String,
    /// A PEFT folder on the server.
    lora_path: String,
    /// Replaces an adapter of the same name. Requests that have begun keep the old one.
    load_inplace: bool,
}

#[derive(Deserialize, JsonSchema)]
pub struct UnloadAdapter {
    lora_name: String,
}

fn add(call: &Call, always_replace: bool) -> ApiResult<String> {
    let LoadAdapter { lora_name, lora_path, load_inplace } = call.read()?;
    let source = AdapterSource { name: lora_name.clone(), path: lora_path.into(), base_model_name: None };
    let is_contested = call.models.all().len() > 1 && call.service.adapters.find(&lora_name).is_none();
    let _naming = is_contested.then(|| lock(&call.models.naming_adapter));
    let owner = call.models.owner_of(&lora_name).filter(|&owner| owner != call.service.options.engine_index);
    require(owner.is_none(), "lora_name", format!("'{lora_name}' names another model, or one of its adapters."))?;
    call.service.load_adapter(source, load_inplace || always_replace)?;
    call.service.is_altered.store(true, Relaxed);
    Ok(format!("Success: LoRA adapter '{lora_name}' added successfully."))
}

pub fn load(call: Call) -> ApiResult<String> {
    add(&call, false)
}

pub fn load_for_skyrl(call: Call) -> ApiResult<String> {
    add(&call, true)
}

pub fn load_for_prime_rl(call: Call) -> ApiResult<Value> {
    add(&call, true).map(|_| json!({"status": "ok"}))
}

pub fn unload(call: Call) -> ApiResult<String> {
    let UnloadAdapter { lora_name } = call.read()?;
    call.service.adapters.remove(&lora_name)?;
    call.service.is_altered.store(true, Relaxed);
    Ok(format!("Success: LoRA adapter '{lora_name}' removed successfully."))
}
