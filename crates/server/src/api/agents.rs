//! What the two APIs of coding agents have in common.

use std::collections::BTreeSet;
use std::sync::Mutex;

use serde_json::{Value, json};
use tokenmill_common::lock;

/// A client chooses the names, so only so many are remembered.
const MAX_LOGGED_TYPES: usize = 64;

/// Logs, once for each type, that a tool which the API's vendor would run is left out.
pub fn leave_out_hosted_tool(kind: &str) {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let kind = format!("{kind:.64}");
    let mut logged = lock(&LOGGED);
    if logged.len() < MAX_LOGGED_TYPES && logged.insert(kind.clone()) {
        tracing::warn!("Tools of the type {kind:?} are left out of requests, since this server cannot run them.");
    }
}

pub fn text_part(text: impl Into<String>) -> Value {
    json!({"type": "text", "text": text.into()})
}

/// Stands for a file in a tool's result. An error there would end the agent's session for good, since each
/// later request repeats it.
pub fn unreadable(what: &str) -> Value {
    text_part(format!("[The tool returned {what}, which is not shown: this server reads no such files.]"))
}
