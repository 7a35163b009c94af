//! `tokenmill chat`.

use std::io::{BufRead, IsTerminal, Write, stderr, stdin, stdout};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytes;
use serde_json::{Value, json};
use tokenmill_library::values::Object;
use tokenmill_server::LocalApi;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{OfflineFlags, exit_on};

const HELP: &str = "/clear starts a new conversation. Ctrl-C stops a reply, and Ctrl-D or /exit leaves.";
/// Lines that follow each other faster than this were pasted, and are one message.
const PASTE_GAP: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
#[command(mut_arg("log_level", |flag| flag.default_value("warning")))]
pub struct ChatCommandFlags {
    /// Starts each conversation
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,
    /// Answer this one message, after any text that is piped in, and exit
    #[arg(long, value_name = "MESSAGE")]
    quick: Option<String>,
    /// 0 takes the likeliest token [default: the model's]
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// The longest reply [default: what the context leaves]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    #[command(flatten)]
    offline: OfflineFlags,
}

pub fn run(flags: ChatCommandFlags, given: &Object, warnings: &[String]) -> Result<()> {
    let runtime = flags.offline.begin(given, warnings)?;
    exit_on(&runtime, SignalKind::terminate(), || {})?;
    let interrupt_exits = exit_on(&runtime, SignalKind::interrupt(), || eprintln!())?;
    let service = flags.offline.load.load()?;
    tokenmill_library::log_writer::flush();
    let mut chat = Chat { api: LocalApi::new(&service)?, flags: &flags, turns: Vec::new() };
    let ended = runtime.block_on(async {
        match &flags.quick {
            Some(message) => chat.answer(&with_piped_input(message)?, std::future::pending()).await,
            None if stdin().is_terminal() => {
                interrupt_exits.abort();
                chat.run_interactive().await
            }
            None => chat.follow_script().await,
        }
    });
    service.flush();
    // The process is ending: there is no point in freeing memory piece by piece.
    std::mem::forget(service);
    ended
}

/// `cat notes.txt | tokenmill chat --quick "Summarise this."` asks about the notes.
fn with_piped_input(message: &str) -> Result<String> {
    let mut piped = String::new();
    if !stdin().is_terminal() {
        piped = std::io::read_to_string(DecodeReaderBytes::new(stdin())).context("cannot read the piped text")?;
    }
    let piped = piped.replace("\r\n", "\n");
    Ok(if piped.trim().is_empty() { message.into() } else { format!("{}\n\n{message}", piped.trim_end()) })
}

struct Chat<'a> {
    api: LocalApi,
    flags: &'a ChatCommandFlags,
    turns: Vec<Value>,
}

impl Chat<'_> {
    /// With a person, who can carry on after an error.
    async fn run_interactive(&mut self) -> Result<()> {
        let mut lines = read_lines();
        let mut interrupts = signal(SignalKind::interrupt())?;
        note(HELP);
        loop {
            eprint!("\n> ");
            let line = tokio::select! {
                line = lines.recv() => line,
                _ = interrupts.recv() => None,
            };
            let Some(mut message) = line else {
                eprintln!();
                return Ok(());
            };
            while let Ok(Some(line)) = tokio::time::timeout(PASTE_GAP, lines.recv()).await {
                message = message.and_then(|message| Ok(message + "\n" + &line?));
            }
            let interrupted = async { interrupts.recv().await.unwrap_or_default() };
            match async { self.take(&message?, interrupted).await }.await {
                Ok(true) => {}
                Ok(false) => return Ok(()),
                Err(error) => eprintln!("error: {error:#}\n{HELP}"),
            }
        }
    }

    async fn follow_script(&mut self) -> Result<()> {
        let mut lines = read_lines();
        while let Some(line) = lines.recv().await
            && self.take(&line?, std::future::pending()).await?
        {}
        Ok(())
    }

    /// A message or a command. False to leave.
    async fn take(&mut self, message: &str, interrupted: impl Future<Output = ()>) -> Result<bool> {
        match message.trim() {
            "" => {}
            "/exit" | "/quit" => return Ok(false),
            "/clear" => self.turns.clear(),
            "/help" => note(HELP),
            _ => self.answer(message, interrupted).await?,
        }
        Ok(true)
    }

    /// A turn that fails leaves the conversation as it was. One that is interrupted keeps what was said.
    async fn answer(&mut self, message: &str, interrupted: impl Future<Output = ()>) -> Result<()> {
        let system = self.flags.system_prompt.as_ref().map(|text| json!({"role": "system", "content": text}));
        let question = json!({"role": "user", "content": message});
        let request = json!({
            "messages": system.iter().chain(&self.turns).chain([&question]).collect::<Vec<_>>(),
            "temperature": self.flags.temperature,
            "max_tokens": self.flags.max_tokens,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        let began = Instant::now();
        let mut reply = Reply::default();
        let mut chunks = self.api.stream("/v1/chat/completions", &request).await?;
        let showing = async {
            while let Some(chunk) = chunks.next().await? {
                reply.show(&chunk)?;
            }
            anyhow::Ok(())
        };
        let shown = tokio::select! {
            shown = showing => shown,
            () = interrupted => Ok(()),
        };
        writeln!(stdout())?;
        shown?;
        if reply.is_cut_off {
            note("The reply reached --max-tokens or the end of the context.");
        }
        if let Some(tokens) = reply.tokens.filter(|_| stderr().is_terminal()) {
            note(&format!("{tokens} tokens, {:.0} a second", tokens as f64 / began.elapsed().as_secs_f64()));
        }
        self.turns.extend([question, json!({"role": "assistant", "content": reply.content})]);
        Ok(())
    }
}

#[derive(Default)]
struct Reply {
    content: String,
    tokens: Option<u64>,
    is_cut_off: bool,
}

impl Reply {
    /// Only the answer goes to standard output.
    fn show(&mut self, chunk: &Value) -> Result<()> {
        let choice = &chunk["choices"][0];
        if let Some(reasoning) = choice["delta"]["reasoning"].as_str() {
            write_faintly(reasoning);
        }
        let content = choice["delta"]["content"].as_str().unwrap_or_default();
        let mut out = stdout().lock();
        let shown = if out.is_terminal() { &printable(content) } else { content };
        out.write_all(shown.as_bytes()).and_then(|()| out.flush()).context("cannot write the reply")?;
        self.content += content;
        self.tokens = chunk["usage"]["completion_tokens"].as_u64();
        self.is_cut_off |= choice["finish_reason"] == "length";
        Ok(())
    }
}

/// A model's text must not drive the terminal.
fn printable(text: &str) -> String {
    let show = |c: char| if c.is_control() && !"\n\t".contains(c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(show).collect()
}

fn write_faintly(text: &str) {
    eprint!("{}", console::style(printable(text)).for_stderr().dim());
}

fn note(text: &str) {
    write_faintly(&format!("{text}\n"));
}

fn read_lines() -> UnboundedReceiver<Result<String>> {
    let (sender, receiver) = unbounded_channel();
    std::thread::spawn(move || {
        for line in stdin().lock().lines() {
            // Only a line that is not UTF-8 leaves more to read.
            let is_last = line.as_ref().is_err_and(|error| error.kind() != std::io::ErrorKind::InvalidData);
            let line = line.map(|line| line.trim_start_matches('\u{FEFF}').into()).context("cannot read the message");
            if sender.send(line).is_err() || is_last {
                break;
            }
        }
    });
    receiver
}
