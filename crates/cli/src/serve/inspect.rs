//! `tokenmill inspect`.

use anyhow::{Context, Result, ensure};
use tokenmill_bench::{columns, print};
use tokenmill_common::{byte_size, printable};
use tokenmill_engine::{Estimate, MemoryShare, PeakRates};
use tokenmill_library::config::Config;
use tokenmill_library::{Inspection, Size};
use tokenmill_server::Models;

use super::ServeLine;

/// Each with its bits for a weight in memory.
const SMALLER_FORMS: [(&str, f64); 4] =
    [("--quantization int8", 8.15), ("GGUF Q6_K", 7.0), ("GGUF Q4_K_M", 5.4), ("AWQ or GPTQ, 4 bits", 4.6)];

/// It fails unless each model by itself runs here as it is.
pub fn run(line: ServeLine) -> Result<()> {
    line.server.load.log.init_on_stderr();
    line.check()?;
    let services = line.models.iter().enumerate().map(|(index, flags)| flags.load.service_options(index));
    Models::check(services.collect::<Result<Vec<_>>>()?.iter())?;
    let memory_share = line.server.memory_share(line.models.len())?;
    let mut failures = Vec::new();
    for (index, flags) in line.models.iter().enumerate() {
        print(if index == 0 { "" } else { "\n" })?;
        if let Err(error) = describe(&flags.load, memory_share) {
            failures.push(format!("{error:#}"));
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\nerror: "));
    Ok(())
}

fn describe(config: &Config, memory_share: Option<MemoryShare>) -> Result<()> {
    let name = config.model.name()?;
    let machine = config.engine.options()?.machine()?;
    let (path, reading) = config.model.locate_description()?;
    let inspection =
        config.inspect(&path, &reading, &machine, memory_share).with_context(|| format!("{name} does not run"))?;
    let Inspection { task, quantization, size, device } = &inspection;

    let cpu = format!("the CPU ({}, {} threads)", machine.isa, machine.pool.threads());
    let verdict = if inspection.fits() { "runs" } else { "is supported, but does not fit" };
    let mut text = format!("{} {verdict} on {}.\n\n", printable(name), device.as_ref().unwrap_or(&cpu));
    let checked =
        if reading.dummy_weights { "its config alone" } else { "its config, and each tensor's name and shape" };
    let mut facts = vec![("Checked", checked.to_owned())];
    if !config.adapters.lora_modules.is_empty() || config.speculation.is_on() || config.engine.ranks() > 1 {
        facts.push(("Not checked", "adapters, speculation and ranks".into()));
    }
    let weights =
        |bytes| format!("{}{}", byte_size(bytes), quantization.map_or(String::new(), |name| format!(" ({name})")));
    match size {
        Size::Fixed { weight_bytes, free_bytes } => {
            facts.extend([
                ("Task", (*task).into()),
                ("Weights", weights(*weight_bytes)),
                ("Free memory", byte_size(*free_bytes)),
            ]);
        }
        Size::Decoder(estimate) => {
            let Estimate { context, context_bytes, token_bytes, .. } = **estimate;
            let cache = format!(
                "{} a token, and {} for a context of {context}",
                byte_size(token_bytes),
                byte_size(context_bytes)
            );
            facts.extend([
                ("Task", format!("{task}{}", if estimate.takes_images { ", and reads images" } else { "" })),
                ("Parameters", parameters(estimate)),
                ("Weights", weights(estimate.weight_bytes)),
                ("KV cache", cache),
                ("Free memory", byte_size(estimate.free_bytes)),
            ]);
        }
    }
    text += &columns(facts.into_iter().map(|(name, value)| [name.to_owned(), value]));
    if let Size::Decoder(estimate) = size {
        // Measuring takes memory of its own, and says nothing of a GPU.
        let peak = device.is_none().then(|| PeakRates::measure(&machine).ok()).flatten();
        text += &format!("\n{}", forms(estimate, peak.as_ref()));
        if let Some(peak) = peak {
            text += &format!(
                "\nSpeeds are estimates for one user and a short context, from {:.0} GB/s and {:.0} G multiply-adds/s measured now.\n",
                peak.bytes / 1e9,
                peak.multiplies / 1e9
            );
        }
    }
    print(&text)?;
    ensure!(inspection.fits(), "{name} does not fit as it is");
    Ok(())
}

fn parameters(estimate: &Estimate) -> String {
    let count = |count: f64| {
        if count < 1e9 { format!("{:.0} million", count / 1e6) } else { format!("{:.1} billion", count / 1e9) }
    };
    let all = estimate.parameters as f64;
    let active = estimate.active_parameters;
    if active < 0.7 * all { format!("{}, of which a token uses {}", count(all), count(active)) } else { count(all) }
}

fn forms(estimate: &Estimate, peak: Option<&PeakRates>) -> String {
    let smaller = SMALLER_FORMS.into_iter().filter(|(_, bits)| bits + 0.5 < estimate.bits());
    let smaller = smaller.map(|(name, bits)| (name, bits, estimate.weight_bytes_at(bits)));
    let rows =
        [("As it is", estimate.bits(), estimate.weight_bytes)].into_iter().chain(smaller).map(|(name, bits, bytes)| {
            let (context, speeds) = match estimate.context_beside(bytes) {
                0 => ("does not fit".into(), None),
                tokens => (tokens.to_string(), peak.map(|peak| estimate.speeds(bits, peak))),
            };
            let rounded = |speed: f64| format!("{speed:.*}", usize::from(speed < 10.0));
            let [prefill, decode] = speeds.map_or(["-".into(), "-".into()], |speeds| speeds.map(rounded));
            [name.into(), byte_size(bytes), context, prefill, decode]
        });
    columns(
        [["FORM", "WEIGHTS", "LONGEST CONTEXT", "PROMPT TOKENS/S", "OUTPUT TOKENS/S"].map(String::from)]
            .into_iter()
            .chain(rows),
    )
}
