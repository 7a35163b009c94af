//! Where a template runs. Fuel bounds its time and memory, but not its stack: it can nest a value without end.

use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use regex::Regex;
use serde::{Deserialize, Serialize};

use super::{Compiled, ContentFormat, Conversation, Hints, Profile};
use crate::children::{self, Task, TaskResult};
use crate::limiter::{Busy, ConcurrencyLimiter};
use crate::stack::with_stack;

/// The longest template that is compiled outside a child process, if there are children.
const MAX_LOCAL_BYTES: usize = 32 << 10;
const STACK_BYTES: usize = 4 << 20;
const STACK_BYTES_PER_SOURCE_BYTE: usize = 2048;

/// All that carries a value from one turn of a loop to the next, or recurses. Without these, a value is nested no
/// deeper than the template is long.
static CARRIES_STATE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\b(namespace|recursive)\b|\{%[-+]?\s*(macro|call|block|include|extends|import|from)\b")
        .expect("the pattern is valid")
});

/// Models' templates have children of their own, so that no client's slow grammar holds up or refuses a chat.
static MODELS: ConcurrencyLimiter = ConcurrencyLimiter::new(usize::MAX);

/// Which of the two is to blame.
#[derive(Debug)]
pub enum TemplateFault {
    Template(anyhow::Error),
    Conversation(anyhow::Error),
}

pub struct ChatTemplate {
    source: String,
    format: ContentFormat,
    /// `None` if a child process renders it.
    local: Option<Compiled>,
}

impl ChatTemplate {
    /// A model's or an operator's template.
    pub fn new(source: &str, format: ContentFormat) -> Result<Self> {
        let is_short = source.len() <= MAX_LOCAL_BYTES;
        let compile = || with_stack(stack_bytes(source), || Compiled::new(source, format));
        // Compiling finds a mistake at start-up, wherever the template then runs.
        let compiled = (is_short || !children::is_on()).then(compile).transpose()?;
        let local = compiled.filter(|_| !children::is_on() || !CARRIES_STATE.is_match(source));
        Ok(Self { source: source.into(), format, local })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Learns how to use it. A template that goes past its limits is left to fail each request with the cause.
    pub fn probe(&self, hints: &Hints) -> Result<Profile> {
        if let Some(compiled) = &self.local {
            return with_stack(stack_bytes(&self.source), || Ok(compiled.probe(hints)));
        }
        let probed = in_child(&self.source, self.format, Work(None, Setup::Probe(hints.clone().into())), &MODELS);
        // A server that only waits should hold no second process.
        children::end_idle();
        match probed {
            Ok(profile) => Ok(serde_json::from_str(&profile)?),
            Err(TemplateFault::Template(error)) if error.is::<Busy>() => Err(error),
            Err(_) => Ok(Profile::unprobed(hints)),
        }
    }

    pub fn render(&self, conversation: Conversation, profile: &Profile) -> Result<String> {
        match &self.local {
            Some(compiled) => with_stack(stack_bytes(&self.source), || compiled.render(conversation, profile)),
            None => in_child(
                &self.source,
                self.format,
                Work(Some(conversation), Setup::Known(profile.clone().into())),
                &MODELS,
            )
            .map_err(|(TemplateFault::Template(error) | TemplateFault::Conversation(error))| error),
        }
    }

    /// Probes and renders a template that a client sent.
    pub fn render_untrusted(
        source: &str,
        format: ContentFormat,
        conversation: Conversation,
        hints: &Hints,
    ) -> Result<String, TemplateFault> {
        if children::is_on() {
            return in_child(
                source,
                format,
                Work(Some(conversation), Setup::Probe(hints.clone().into())),
                &children::CLIENTS,
            );
        }
        let template = Self::new(source, format).map_err(TemplateFault::Template)?;
        let profile = template.probe(hints).map_err(TemplateFault::Template)?;
        template.render(conversation, &profile).map_err(TemplateFault::Conversation)
    }
}

/// Without a conversation, the result is the profile.
struct Work(Option<Conversation>, Setup);

#[derive(Serialize, Deserialize)]
enum Setup {
    Probe(Box<Hints>),
    Known(Box<Profile>),
}

/// A child's side of [`in_child`].
pub(crate) fn perform(source: &str, work: &str) -> Result<String, TemplateFault> {
    let (settings, conversation) = work.split_once('\n').unwrap_or_default();
    let read = || anyhow::Ok((serde_json::from_str(settings)?, serde_json::from_str(conversation)?));
    let ((format, setup), conversation) = read().map_err(TemplateFault::Conversation)?;
    let template = Compiled::new(source, format).map_err(TemplateFault::Template)?;
    let profile = match setup {
        Setup::Probe(hints) => template.probe(&hints),
        Setup::Known(profile) => *profile,
    };
    match conversation {
        Some(conversation) => template.render(conversation, &profile),
        None => serde_json::to_string(&profile).map_err(Into::into),
    }
    .map_err(TemplateFault::Conversation)
}

fn stack_bytes(source: &str) -> usize {
    STACK_BYTES + source.len() * STACK_BYTES_PER_SOURCE_BYTE
}

fn in_child(
    source: &str,
    format: ContentFormat,
    Work(conversation, setup): Work,
    limiter: &ConcurrencyLimiter,
) -> Result<String, TemplateFault> {
    // The conversation has a line of its own, since each level of nesting here is one less for the request's values.
    let lines = [serde_json::to_string(&(format, setup)), serde_json::to_string(&conversation)];
    let work = lines.map(|line| line.expect("its keys are strings")).join("\n");
    let task = Task::Template { source: source.into(), work };
    match children::run(&task, limiter).map_err(|busy| TemplateFault::Template(busy.into()))? {
        TaskResult::Passed(text) => Ok(text),
        TaskResult::Invalid(cause) => Err(TemplateFault::Template(anyhow!(cause))),
        TaskResult::Failed(cause) => Err(TemplateFault::Conversation(anyhow!(cause))),
        TaskResult::Exceeded(limit) => Err(TemplateFault::Template(anyhow!("the chat template failed: {limit}"))),
    }
}

#[test]
fn the_deepest_templates_that_run_in_this_process_fit_their_stack() {
    let fill = |start: &str, link: &str, end: &str| {
        format!("{start}{}{end}", link.repeat((MAX_LOCAL_BYTES - start.len() - end.len()) / link.len()))
    };
    let nest = format!("{{% set a = {}a{} %}}", "[".repeat(40), "]".repeat(40));
    let sources = [
        fill("{{ a", ".a", " }}"),
        fill("{{ a", "+a", " }}"),
        fill("{{ a", "|e", " }}"),
        fill("{{ a", "()", " }}"),
        fill("{{ ", "-", "1 }}"),
        fill("{% if a %}", "{%elif a%}", "{% endif %}"),
        fill("{% set a = 1 %}", &nest, "{{ a }}{{ a | tojson }}{{ a == [a] }}"),
        // A loop's variables must not outlive its turn.
        "{% for i in range(99999) %}{% set a = [[[[a]]]] %}{% endfor %}".into(),
    ];
    let rendered = sources.map(|source| {
        assert!(!CARRIES_STATE.is_match(&source));
        let messages = serde_json::from_value(serde_json::json!([{"role": "user"}])).unwrap();
        ChatTemplate::new(&source, ContentFormat::Auto)?
            .render(Conversation { messages, ..Default::default() }, &Profile::default())
    });
    assert_eq!(rendered.last().unwrap().as_deref().unwrap(), "");
}
