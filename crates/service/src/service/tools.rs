//! The tools that a request offers, and the grammar that holds calls to them.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokenmill_engine::Constraint;
use tokenmill_text::format::{Thinking, Tool, ToolFormat};
use tokenmill_text::grammar::{Calls, Grammar};
use tokenmill_text::schema;

use super::checks::Checks;
use super::structure::RequestedGrammar;
use super::{Job, Service};
use crate::error::{ApiError, ApiResult, blame, require};
use crate::lenient;

/// What the output may hold besides content.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Calling {
    /// `auto` if there are tools.
    pub tool_choice: Option<ToolChoice>,
    pub parallel_tool_calls: Option<bool>,
    pub include_reasoning: Option<bool>,
    /// -1 is no limit.
    pub thinking_token_budget: Option<i64>,
    /// Tools that may be called, though the template does not list them.
    #[serde(skip)]
    pub deferred_tools: Vec<Value>,
}

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(
    rename_all = "lowercase",
    expecting = "expected `none`, `auto`, `required`, a function with a name, or `allowed_tools`"
)]
pub enum ToolChoice {
    None,
    Auto,
    Required,
    #[serde(untagged)]
    One(ToolName),
    /// The prompt has all tools, so that it stays in the prefix cache.
    #[serde(untagged)]
    Some {
        allowed_tools: AllowedTools,
    },
    /// As the Responses API spells it.
    #[serde(untagged)]
    Listed(AllowedTools),
}

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum ToolName {
    Nested {
        function: FunctionName,
    },
    /// As the Responses API spells it.
    Flat(FunctionName),
}

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
pub struct FunctionName {
    name: String,
}

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
pub struct AllowedTools {
    #[serde(default)]
    mode: Mode,
    tools: Vec<ToolName>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Mode {
    #[default]
    Auto,
    Required,
}

#[derive(Deserialize)]
struct ToolSpec {
    function: FunctionSpec,
}

#[derive(Deserialize)]
struct FunctionSpec {
    name: String,
    parameters: Option<Value>,
    #[serde(default)]
    strict: bool,
}

/// The tools that the model may call in this turn.
pub(super) struct Offer {
    functions: Vec<FunctionSpec>,
    pub required: bool,
    parallel: bool,
    /// The prompt has further tools, which the model may not call.
    is_partial: bool,
    is_enforced_exactly: bool,
}

impl ToolName {
    fn name(&self) -> &str {
        let (Self::Nested { function } | Self::Flat(function)) = self;
        &function.name
    }
}

impl ToolChoice {
    pub fn named(name: String) -> Self {
        Self::One(ToolName::Flat(FunctionName { name }))
    }

    pub fn name(&self) -> Option<&str> {
        if let Self::One(tool) = self { Some(tool.name()) } else { None }
    }

    pub fn demands_a_call(&self) -> bool {
        match self {
            Self::None | Self::Auto => false,
            Self::Required | Self::One(_) => true,
            Self::Some { allowed_tools } | Self::Listed(allowed_tools) => allowed_tools.mode == Mode::Required,
        }
    }

    /// The tools that it is limited to.
    fn names(&self) -> Option<&[ToolName]> {
        match self {
            Self::Auto | Self::Required => None,
            Self::None => Some(&[]),
            Self::One(tool) => Some(std::slice::from_ref(tool)),
            Self::Some { allowed_tools } | Self::Listed(allowed_tools) => Some(&allowed_tools.tools),
        }
    }
}

impl Calling {
    pub(super) fn offer(&self, tools: &[Value], format: Option<&ToolFormat>) -> ApiResult<Option<Offer>> {
        let read = |(index, tool)| lenient::read(&format!("body.tools[{index}]"), tool).map(|t: ToolSpec| t.function);
        let mut functions =
            tools.iter().chain(&self.deferred_tools).enumerate().map(read).collect::<Result<Vec<_>, _>>()?;
        let choice = self.tool_choice.as_ref().unwrap_or(&ToolChoice::Auto);
        let required = choice.demands_a_call();
        require(!functions.is_empty() || !required, "tool_choice", "When using `tool_choice`, `tools` must be set.")?;
        let count = functions.len();
        if let Some(names) = choice.names() {
            let known = HashSet::<_>::from_iter(functions.iter().map(|function| function.name.as_str()));
            if let Some(name) = names.iter().map(ToolName::name).find(|name| !known.contains(name)) {
                return Err(ApiError::invalid(
                    "tool_choice",
                    format!("The function `{name}` is not among the `tools`."),
                ));
            }
            let allowed = HashSet::<_>::from_iter(names.iter().map(ToolName::name));
            functions.retain(|function| allowed.contains(function.name.as_str()));
        }
        if functions.is_empty() {
            return require(!required, "tool_choice", "`tool_choice` requires a call, and allows no tool.")
                .map(|()| None);
        }
        let Some(format) = format else {
            let message = "Tool calls need a parser, and none reads calls as the chat template writes them; \
                           name one with --tool-call-parser.";
            return Err(ApiError::invalid("tool_choice", message));
        };
        let parallel = self.parallel_tool_calls.unwrap_or(true) && choice.name().is_none();
        let is_partial = functions.len() < count;
        Ok(Some(Offer { functions, required, parallel, is_partial, is_enforced_exactly: format.is_enforced_exactly() }))
    }
}

impl FunctionSpec {
    fn tool(&self) -> Tool {
        let none = || json!({"type": "object", "properties": {}, "additionalProperties": false});
        Tool { name: self.name.clone(), parameters: self.parameters.clone().unwrap_or_else(none) }
    }
}

impl Offer {
    pub fn tools(&self) -> Vec<Tool> {
        self.functions.iter().map(FunctionSpec::tool).collect()
    }

    /// For the tools whose calls must match their schemas, where the grammar does not see to all of that.
    pub fn add_checks(&self, checks: &mut Checks, all_are_strict: bool) -> ApiResult<()> {
        for function in self.functions.iter().filter(|function| function.strict || all_are_strict) {
            let tool = function.tool();
            let is_relaxed = schema::unenforced(&tool.parameters).is_some();
            if is_relaxed && function.strict {
                let unusable = |error: anyhow::Error| {
                    blame("tools")(error.context(format!("the tool `{}` cannot be used", tool.name)))
                };
                schema::check(&tool.parameters, None).map_err(unusable)?;
            }
            if is_relaxed || !self.is_enforced_exactly {
                checks.add_tool(tool);
            }
        }
        Ok(())
    }

    /// `answer` is the grammar of an output without calls.
    pub fn constraint(
        &self,
        service: &Service,
        job: &Job,
        answer: Option<&RequestedGrammar>,
        thinking: Thinking,
    ) -> ApiResult<Option<Box<dyn Constraint>>> {
        let strict = service.options.chat.strict_tools || self.functions.iter().any(|function| function.strict);
        if !(strict || self.required || !self.parallel || self.is_partial || answer.is_some()) {
            return Ok(None);
        }
        // If `loose`, a tool that is not strict takes any arguments.
        let compile = |loose: bool| {
            let tool = |function: &FunctionSpec| match loose && !function.strict {
                true => Tool { name: function.name.clone(), parameters: json!({"type": "object"}) },
                false => function.tool(),
            };
            let tools = self.functions.iter().map(tool).collect();
            let calls =
                Grammar::Calls(Calls { tools, required: self.required || answer.is_some(), parallel: self.parallel });
            let grammar = match answer {
                Some((_, answer)) if !self.required => Grammar::Either(Box::new([calls, answer.clone()])),
                _ => calls,
            };
            service.try_to_constrain(job, &("tools", grammar), thinking)
        };
        // Only a strict tool's author asked for a schema to be enforced, so only such a schema may fail the request.
        compile(false)?.or_else(|_| compile(true)?).map(Some)
    }
}
