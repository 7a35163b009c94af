//! A model's tokenizer, templates and grammars, ready for requests.

use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result};
use serde_json::{Map, Value};
use tokenmill_common::lock;
use tokenmill_engine::EngineInfo;
use tokenmill_text::format::{OutputFormat, ResponseTemplate, ToolFormat, tool_formats};
use tokenmill_text::grammar::GrammarCompiler;
use tokenmill_text::{ChatTemplate, Hints, ModelText, Parser, Profile, Tokenizer};

use super::ChatOptions;

pub struct Text {
    pub tokenizer: Arc<Tokenizer>,
    pub special_tokens: Map<String, Value>,
    pub template: Option<ChatTemplate>,
    pub tool_template: Option<ChatTemplate>,
    pub(super) hints: Hints,
    /// Empty only while no child process could be started to probe the templates.
    chat: OnceLock<ChatFormat>,
    /// Built on first use, which keeps it out of the start-up time.
    compiler: Mutex<Option<Arc<GrammarCompiler>>>,
}

/// What probing the templates has found.
pub struct ChatFormat {
    pub(super) profile: Profile,
    pub(super) tool_profile: Profile,
    pub output: Arc<OutputFormat>,
    /// Special tokens that the parser must see.
    pub markers: Vec<u32>,
}

/// The parser that is named `hf` is the model's own.
fn resolve<Format>(
    parser: Parser<Format>,
    wants_own: bool,
    own: Option<Format>,
    field: &str,
) -> Result<Parser<Format>> {
    let missing = || format!("the parser `{}` needs a `response_template` with {field}", ResponseTemplate::NAME);
    Ok(if wants_own { Parser::Named(own.with_context(missing)?) } else { parser })
}

impl Text {
    pub fn new(model: ModelText, options: &ChatOptions) -> Result<Self> {
        let ModelText { tokenizer, template, tool_template, special_tokens, response_template } = model;
        let tool_template = tool_template.filter(|_| options.template.is_none());
        let template = options.template.clone().or(template);
        let own_format = match response_template.map(|template| template.format()).transpose() {
            Ok(format) => format.unwrap_or_default(),
            Err(error) if options.own_tool_parser || options.own_reasoning_parser => {
                return Err(error.context("cannot use the model's `response_template`"));
            }
            Err(error) => {
                tracing::info!("The built-in parsers stand in for the model's response_template: {error:#}.");
                OutputFormat::default()
            }
        };
        let OutputFormat { tools, reasoning } = own_format.clone();
        let openings = tool_formats().iter().flat_map(ToolFormat::openings);
        let is_token = |opening: &&str| opening.starts_with(['<', '[']) && tokenizer.id_of(opening).is_some();
        let hints = Hints {
            variables: special_tokens.clone().into_iter().chain(options.template_variables.clone()).collect(),
            tool_parser: resolve(options.tool_parser.clone(), options.own_tool_parser, tools, "tool calls")?,
            reasoning_parser: resolve(
                options.reasoning_parser.clone(),
                options.own_reasoning_parser,
                reasoning,
                "reasoning",
            )?,
            own_format,
            call_tokens: openings.filter(is_token).map(Into::into).collect(),
        };
        let compile = |source: String| ChatTemplate::new(&source, options.content_format);
        Ok(Self {
            tokenizer: Arc::new(tokenizer),
            special_tokens,
            template: template.map(compile).transpose()?,
            tool_template: tool_template.map(compile).transpose()?,
            hints,
            chat: OnceLock::new(),
            compiler: Mutex::default(),
        })
    }

    pub fn chat(&self) -> Result<&ChatFormat> {
        if let Some(chat) = self.chat.get() {
            return Ok(chat);
        }
        let probe = |template: &ChatTemplate| template.probe(&self.hints);
        let profile = self.template.as_ref().map(probe).transpose()?.unwrap_or_else(|| Profile::unprobed(&self.hints));
        let tool_profile = self.tool_template.as_ref().map(probe).transpose()?.unwrap_or_else(|| profile.clone());
        let reasoning = profile.format.reasoning.clone().or_else(|| tool_profile.format.reasoning.clone());
        let output = OutputFormat { tools: tool_profile.format.tools.clone(), reasoning };
        let marks = output.marks().join("\n");
        let is_marker = |&id: &u32| {
            let text = || str::from_utf8(self.tokenizer.bytes_of(id)).ok().filter(|text| !text.trim().is_empty());
            self.tokenizer.is_special(id) && text().is_some_and(|text| marks.contains(text))
        };
        let markers = (0..self.tokenizer.size() as u32).filter(is_marker).collect();
        Ok(self.chat.get_or_init(|| ChatFormat { profile, tool_profile, output: output.into(), markers }))
    }

    /// Probes the templates, and says what came of it.
    pub(super) fn log_parsers(&self) {
        let chat = match self.chat() {
            Ok(chat) => chat,
            Err(error) => return tracing::warn!("The chat template will be probed at the first chat: {error:#}"),
        };
        let Profile { is_confirmed, better_parser, .. } = &chat.tool_profile;
        let tools = chat.output.tools.as_ref().map(|format| &format.names[0]);
        let evidence = match (tools, is_confirmed) {
            (None, _) => "",
            (_, true) => " (it reads back the template's own calls)",
            (_, false) => " (not confirmed by a call from the template)",
        };
        let reasoning = chat.output.reasoning.as_ref().map(|format| &format.names[0]);
        let [tools, reasoning] = [tools, reasoning].map(|name| name.map_or("none", String::as_str));
        tracing::info!("Tool call parser: {tools}{evidence}. Reasoning parser: {reasoning}.");
        if let Some(better) = better_parser {
            tracing::warn!(
                "The chat template writes calls that `{better}` reads and `{tools}` does not; leave --tool-call-parser out."
            );
        }
    }

    pub fn compiler(&self, info: &EngineInfo) -> Result<Arc<GrammarCompiler>> {
        let markers = &self.chat()?.markers;
        let mut built = lock(&self.compiler);
        if let Some(compiler) = &*built {
            return Ok(compiler.clone());
        }
        let is_text = |id| !self.tokenizer.is_special(id) || markers.contains(&id);
        let text_of = |id| is_text(id).then(|| self.tokenizer.bytes_of(id));
        Ok(built.insert(GrammarCompiler::new(info.limits.vocab_size, &info.eos_token_ids, text_of)?.into()).clone())
    }

    /// Drops what can be built again.
    pub fn shrink(&self) {
        *lock(&self.compiler) = None;
    }
}
