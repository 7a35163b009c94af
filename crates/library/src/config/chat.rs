//! Templates, tool calls, reasoning and structured output.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use clap::builder::PossibleValuesParser;
use tokenmill_common::files::{expand_home, read_text};
use tokenmill_service::ChatOptions;
use tokenmill_text::format::{ReasoningFormat, ResponseTemplate, ToolFormat, reasoning_formats, tool_formats};
use tokenmill_text::{ContentFormat, Parser, given_template};

use crate::values::{self, Object};

#[derive(clap::Args)]
#[command(next_help_heading = "Chat")]
pub struct ChatConfig {
    /// A Jinja file, or the template itself
    #[arg(long, value_name = "TEMPLATE")]
    pub chat_template: Option<String>,
    /// What templates get as content: auto, string or openai
    #[arg(long, default_value = "auto", value_name = "FORMAT", hide_possible_values = true)]
    pub chat_template_content_format: Content,
    /// Template variables; a request's own win
    #[arg(long, value_parser = values::object, value_name = "JSON")]
    pub default_chat_template_kwargs: Option<Object>,
    /// Reasoning efforts to change for the template, as in {"xhigh": "high"}
    #[arg(long, value_parser = values::object, value_name = "JSON")]
    pub reasoning_effort_map: Option<Object>,
    /// Let requests bring a template
    #[arg(long)]
    pub trust_request_chat_template: bool,
    #[arg(long, hide = true)]
    pub response_role: Option<String>,
    /// A parser's name in vLLM, such as hermes, or none [default: from the template]
    #[arg(long, value_name = "NAME", hide_possible_values = true)]
    #[arg(value_parser = parser_names(tool_formats().iter().flat_map(|format| &format.names)))]
    pub tool_call_parser: Option<String>,
    /// A parser's name in vLLM, such as qwen3, or none [default: from the template]
    #[arg(long, value_name = "NAME", hide_possible_values = true)]
    #[arg(value_parser = parser_names(reasoning_formats().iter().flat_map(|format| &format.names)))]
    pub reasoning_parser: Option<String>,
    /// `parameter` holds every call to its tool's schema
    #[arg(long, default_value = "auto", value_name = "LEVEL", hide_possible_values = true)]
    pub tool_strict_level: Strictness,
    #[arg(long, hide = true)]
    pub exclude_tools_when_tool_choice_none: bool,
    /// {"disable_any_whitespace": true} gives JSON on one line
    #[arg(long, value_parser = values::object, value_name = "JSON")]
    pub structured_outputs_config: Option<Object>,
    #[arg(long, hide = true)]
    pub guided_decoding_disable_any_whitespace: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Content {
    Auto,
    String,
    Openai,
}

fn parser_names(built_in: impl Iterator<Item = &'static String>) -> PossibleValuesParser {
    built_in.map(String::as_str).chain([ResponseTemplate::NAME, "none"]).into()
}

/// The model's own parser is not known yet, and so is like none that was named.
fn parser<Format>(name: Option<&str>, named: fn(&str) -> Option<Format>) -> Result<Parser<Format>> {
    Ok(match name {
        None | Some(ResponseTemplate::NAME) => Parser::FromTemplate,
        Some("none") => Parser::Off,
        Some(name) => Parser::Named(named(name).with_context(|| format!("there is no parser `{name}`"))?),
    })
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Strictness {
    Auto,
    Function,
    Parameter,
}

impl ChatConfig {
    /// It reads nothing, since the file may be a pipe.
    pub(super) fn template_file(&self) -> Result<Option<PathBuf>> {
        let Some(given) = &self.chat_template else { return Ok(None) };
        let path = expand_home(given);
        ensure!(
            path.exists() || given.contains("{{") || given.contains("{%"),
            "--chat-template {given} does not exist; without the flag, the model's own is used"
        );
        Ok(path.exists().then_some(path))
    }

    pub fn options(&self) -> Result<ChatOptions> {
        let given = self.template_file()?.as_deref().map(read_text).transpose()?.or(self.chat_template.clone());
        Ok(ChatOptions {
            template: given.map(given_template).transpose().context("cannot use --chat-template")?,
            content_format: match self.chat_template_content_format {
                Content::Auto => ContentFormat::Auto,
                Content::String => ContentFormat::String,
                Content::Openai => ContentFormat::Parts,
            },
            template_variables: self.default_chat_template_kwargs.clone().unwrap_or_default(),
            effort_map: self.reasoning_effort_map.clone().unwrap_or_default(),
            trust_request_template: self.trust_request_chat_template,
            response_role: self.response_role.clone(),
            tool_parser: parser(self.tool_call_parser.as_deref(), ToolFormat::named)?,
            reasoning_parser: parser(self.reasoning_parser.as_deref(), ReasoningFormat::named)?,
            own_tool_parser: self.tool_call_parser.as_deref() == Some(ResponseTemplate::NAME),
            own_reasoning_parser: self.reasoning_parser.as_deref() == Some(ResponseTemplate::NAME),
            strict_tools: self.tool_strict_level != Strictness::Auto,
            hide_tools_when_unused: self.exclude_tools_when_tool_choice_none,
        })
    }

    pub fn fixed_json_whitespace(&self) -> Result<bool> {
        let mut fixed = self.guided_decoding_disable_any_whitespace;
        for (key, value) in self.structured_outputs_config.iter().flatten() {
            match key.as_str() {
                // Every back end enforces the same grammar.
                "backend" | "disable_fallback" => {}
                "disable_any_whitespace" => {
                    ensure!(value.is_boolean(), "`{key}` in --structured-outputs-config must be true or false");
                    fixed = value == true;
                }
                _ if value.is_null() || value == false || value == "" => {}
                _ => bail!("`{key}` in --structured-outputs-config is not supported"),
            }
        }
        Ok(fixed)
    }
}
