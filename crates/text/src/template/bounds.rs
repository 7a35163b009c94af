//! How much one rendering may do and write.

use minijinja::{Environment, ErrorKind};
use serde_json::Value;
use tokenmill_common::Capped;

/// A unit of fuel is an instruction, or 64 bytes that are made. Some templates search the whole conversation for each
/// of its messages, so it grows quickly with the input.
const LEAST_FUEL: u64 = 4_000_000;
const FUEL_PER_BYTE: u64 = 1024;
const MOST_FUEL: u64 = 50_000_000;
pub const MAX_OUTPUT_BYTES: usize = 128 << 20;

pub fn too_long() -> String {
    format!("it may write at most {} MiB", MAX_OUTPUT_BYTES >> 20)
}

/// The error is the cause alone.
pub fn render(environment: &Environment, name: &str, variables: &Value) -> Result<String, String> {
    let fuel = (LEAST_FUEL + FUEL_PER_BYTE * weight(variables)).min(MOST_FUEL);
    let mut environment = environment.clone();
    let mut output = Vec::new();
    environment.set_fuel(Some(fuel));
    let template = environment.get_template(name).expect("it was added");
    match template
        .render_captured_to(minijinja::value::Serde(variables), Capped { bytes: &mut output, most: MAX_OUTPUT_BYTES })
    {
        Ok(_) => Ok(String::from_utf8(output).expect("a template writes text")),
        Err(error) if error.kind() == ErrorKind::WriteFailure => Err(too_long()),
        Err(error) if error.kind() == ErrorKind::OutOfFuel => {
            Err(format!("it may take at most {fuel} steps for this input ({LEAST_FUEL} to {MOST_FUEL} by its size)"))
        }
        Err(error) => Err(error.to_string()),
    }
}

/// About its bytes as JSON.
fn weight(value: &Value) -> u64 {
    4 + match value {
        Value::String(text) => text.len() as u64,
        Value::Array(items) => items.iter().map(weight).sum(),
        Value::Object(fields) => fields.iter().map(|(key, value)| key.len() as u64 + weight(value)).sum(),
        _ => 0,
    }
}
