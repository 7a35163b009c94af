//! `tokenmill chat` and `tokenmill complete`.

mod api;
mod input;
mod reply;

use std::io::{IsTerminal, stdin};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Arg;
use clap::builder::Resettable;
use serde_json::{Value, json};
use tokenmill_library::Options;
use tokenmill_library::values::Object;
use tokenmill_server::LocalApi;
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};

use self::api::Api;
use self::input::{Editor, script_lines, with_piped_input};
use self::reply::{Reply, note};
use crate::offline::{OfflineFlags, exit_on};

const HELP: &str = "/clear starts a new conversation. Ctrl-C stops a reply, and Ctrl-D or /exit leaves.";
const USUAL_URL: &str = "http://localhost:8000/v1";

#[derive(clap::Args)]
#[command(mut_arg("log_level", |flag| flag.default_value("warning")), mut_args(allow_no_model))]
pub struct TerminalFlags {
    /// Talk to this server, and load no model [default without MODEL: http://localhost:8000/v1]
    #[arg(long, conflicts_with_all = ["model_tag", "model"])]
    url: Option<String>,
    /// Which of its models [default: the first]
    #[arg(long, value_name = "NAME")]
    model_name: Option<String>,
    /// Its key
    #[arg(long, env = "OPENAI_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// Starts each conversation
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,
    /// Answer this one message, after any text that is piped in, and exit
    #[arg(long, value_name = "MESSAGE")]
    quick: Option<String>,
    /// 0 takes the likeliest token [default: the model's]
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// The longest reply [default: what the context leaves, or 16 for `complete`]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Give each reply's speed, even without a terminal
    #[arg(long)]
    stats: bool,
    /// Keep what you type in this file, for the arrow keys of later runs
    #[arg(long, value_name = "FILE")]
    history_file: Option<PathBuf>,
    #[command(flatten)]
    offline: OfflineFlags,
}

fn allow_no_model(flag: Arg) -> Arg {
    flag.required_unless_present(Resettable::<clap::Id>::Reset)
}

pub fn chat(flags: TerminalFlags, given: &Object, warnings: &[String]) -> Result<()> {
    run(flags, Some(Vec::new()), given, warnings)
}

pub fn complete(flags: TerminalFlags, given: &Object, warnings: &[String]) -> Result<()> {
    ensure!(flags.system_prompt.is_none(), "--system-prompt is for `chat`");
    run(flags, None, given, warnings)
}

fn run(mut flags: TerminalFlags, turns: Option<Vec<Value>>, given: &Object, warnings: &[String]) -> Result<()> {
    let is_client = flags.offline.load.model.name().is_err();
    if is_client {
        // vLLM's client has -q for --quick, and there is no model here to quantise.
        let is_message = flags.quick.is_none() && flags.offline.load.model.quantizer().is_none();
        flags.quick = flags.quick.or(flags.offline.load.model.quantization.take_if(|_| is_message));
        let loads = |name: &&String| {
            Options::has_flag(name) && !name.starts_with("log_") && (*name != "quantization" || !is_message)
        };
        if let Some(name) = given.keys().find(loads) {
            bail!("--{} is for a model that this command loads, and none is named", name.replace('_', "-"));
        }
    }
    let runtime = flags.offline.begin(given, warnings)?;
    exit_on(&runtime, SignalKind::terminate(), || {})?;
    let interrupt_exits = exit_on(&runtime, SignalKind::interrupt(), || eprintln!())?;
    let service = (!is_client).then(|| flags.offline.load.load()).transpose()?;
    tokenmill_library::log_writer::flush();
    let url = flags.url.as_deref().unwrap_or(USUAL_URL);
    let key = flags.api_key.as_deref().unwrap_or_default();
    let api = match &service {
        Some(service) => Api::Local(LocalApi::new(service)?),
        None => Api::Remote(runtime.block_on(tokenmill_bench::Remote::open(url, key))?.into()),
    };
    let mut session = Session { api, flags: &flags, turns };
    let mut talk = || match &flags.quick {
        Some(message) => runtime.block_on(session.answer(&with_piped_input(message)?, std::future::pending())),
        None if stdin().is_terminal() => {
            interrupt_exits.abort();
            session.run_interactive(&runtime)
        }
        None => session.follow_script(&runtime),
    };
    let ended = talk();
    if let Some(service) = &service {
        service.flush();
    }
    // The process is ending: there is no point in freeing memory piece by piece.
    std::mem::forget(service);
    ended
}

struct Session<'a> {
    api: Api,
    flags: &'a TerminalFlags,
    /// `None` continues each text by itself.
    turns: Option<Vec<Value>>,
}

impl Session<'_> {
    /// With a person, who can carry on after an error.
    fn run_interactive(&mut self, runtime: &Runtime) -> Result<()> {
        let mut editor = Editor::open(self.flags.history_file.as_deref())?;
        note(HELP);
        while let Some(message) = editor.read()? {
            let taken = runtime.block_on(async {
                let mut interrupts = signal(SignalKind::interrupt())?;
                self.take(&message, async { interrupts.recv().await.unwrap_or_default() }).await
            });
            match taken {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => eprintln!("error: {}\n{HELP}", tokenmill_common::printable(&format!("{error:#}"))),
            }
        }
        Ok(())
    }

    fn follow_script(&mut self, runtime: &Runtime) -> Result<()> {
        for line in script_lines() {
            if !runtime.block_on(self.take(&line?, std::future::pending()))? {
                break;
            }
        }
        Ok(())
    }

    /// A message or a command. False to leave.
    async fn take(&mut self, message: &str, interrupted: impl Future<Output = ()>) -> Result<bool> {
        match message.trim() {
            "" => {}
            "/exit" | "/quit" => return Ok(false),
            "/clear" => self.turns.iter_mut().for_each(Vec::clear),
            "/help" => note(HELP),
            _ => self.answer(message, interrupted).await?,
        }
        Ok(true)
    }

    /// A turn that fails leaves the conversation as it was. One that is interrupted keeps what was said.
    async fn answer(&mut self, message: &str, interrupted: impl Future<Output = ()>) -> Result<()> {
        let system = self.flags.system_prompt.as_ref().map(|text| json!({"role": "system", "content": text}));
        let question = json!({"role": "user", "content": message});
        let (route, field, input) = match &self.turns {
            Some(turns) => {
                ("/v1/chat/completions", "messages", system.iter().chain(turns).chain([&question]).cloned().collect())
            }
            None => ("/v1/completions", "prompt", Value::from(message)),
        };
        let request = json!({
            field: input,
            "model": self.flags.model_name,
            "temperature": self.flags.temperature,
            "max_tokens": self.flags.max_tokens,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        let mut reply = Reply::begin();
        let shown = tokio::select! {
            shown = self.api.stream(route, request, |chunk| reply.show(chunk)) => shown,
            () = interrupted => Ok(()),
        };
        let content = reply.end(shown, self.flags.stats)?;
        if let Some(turns) = &mut self.turns {
            turns.extend([question, json!({"role": "assistant", "content": content})]);
        }
        Ok(())
    }
}
