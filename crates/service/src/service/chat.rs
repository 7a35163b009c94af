//! From a conversation, with its tools and reasoning, to a job.

use serde_json::Value;
use tokenmill_text::format::{CallIds, ReasoningFormat, Thinking, ToolFormat};
use tokenmill_text::grammar::ThinkingBudget;
use tokenmill_text::parse::Expected;

use super::{Calling, Encoded, Job, Outline, Sampling, Service, Structure, Task, Templating, ToolChoice};
use crate::error::{ApiResult, blame, require};

pub struct ChatRequest {
    pub templating: Templating,
    pub calling: Calling,
    pub sampling: Sampling,
    pub structure: Structure,
    pub logprobs: Option<usize>,
}

pub struct ChatJob {
    pub job: Job,
    pub prompt_text: String,
    pub call_ids: CallIds,
    pub parses_reasoning: bool,
}

impl ChatRequest {
    /// The prompt that [`Self::job`] would have.
    pub fn render(self, service: &Service) -> ApiResult<Outline> {
        self.hiding_unused_tools(service).templating.render(service)
    }

    fn hiding_unused_tools(mut self, service: &Service) -> Self {
        if service.options.chat.hide_tools_when_unused && self.calling.tool_choice == Some(ToolChoice::None) {
            self.templating.tools.clear();
        }
        self
    }

    pub fn job(self, service: &Service) -> ApiResult<ChatJob> {
        service.require(Task::Generate)?;
        let text = service.text("messages")?;
        let chat = text.chat().map_err(blame("messages"))?;
        let format = &chat.output;
        let offer = self.calling.offer(&self.templating.tools, format.tools.as_ref())?;
        let Self { mut templating, calling, sampling, structure, logprobs } = self.hiding_unused_tools(service);
        templating.must_show_tools |= offer.is_some();

        let enabled = templating.variables(service).get("enable_thinking").and_then(Value::as_bool);
        let continued =
            templating.messages.last().filter(|_| templating.continue_final_message).map(Templating::text_of);
        let add_special_tokens = templating.add_special_tokens;
        let outline = templating.render(service)?;
        let prompt_text = outline.text();
        let Encoded { ids: prompt, images } = sampling.encode_outline(service, outline, add_special_tokens)?;
        let thinking_in = |format: &ReasoningFormat| match &continued {
            Some(text) => format.within(text),
            None => format.after(&prompt_text, enabled),
        };
        let thinking = format.reasoning.as_ref().map_or(Thinking::Closed, thinking_in);

        let mut job = Job::new(service, vec![prompt], &sampling, service.options.sampling.params())?;
        job.images = images;
        job.params.logprobs = logprobs;
        job.starts_a_turn = continued.is_none();
        let answer = structure.requested(service)?;
        let may_write_freely = answer.is_none() && !offer.as_ref().is_some_and(|offer| offer.required);
        if let Some(answer) = &answer {
            job.hold_to(service, answer, thinking)?;
        }
        if let Some(offer) = &offer {
            job.constraint = offer.constraint(service, &job, answer.as_ref(), thinking)?;
            offer.add_checks(&mut job.checks, service.options.chat.strict_tools)?;
        }
        job.hide_reasoning = calling.include_reasoning == Some(false) && format.reasoning.is_some();
        if offer.is_some() || thinking != Thinking::Closed || format.frames_answers() {
            let tools = offer.as_ref().map(|offer| offer.tools()).unwrap_or_default().into();
            job.expected = Some(Expected { format: format.clone(), thinking, tools });
            job.text.markers.clone_from(&chat.markers);
        }
        if let Some(budget) = calling.thinking_token_budget.filter(|&budget| budget != -1) {
            const PARAM: &str = "thinking_token_budget";
            require(budget >= 0, PARAM, format!("{PARAM} must be non-negative or -1, got {budget}."))?;
            // With its parser off the model thinks all the same, unless a grammar has it answer at once.
            let template = text.template.as_ref().filter(|_| may_write_freely);
            let reasoning = format.reasoning.clone().or_else(|| ReasoningFormat::detect(template?.source()));
            // A model that is not thinking keeps to any budget.
            let reasoning =
                reasoning.map(|format| (thinking_in(&format), format)).filter(|state| state.0 != Thinking::Closed);
            if let Some((thinking, reasoning)) = reasoning {
                let call = format.tools.as_ref().filter(|_| offer.is_some()).and_then(ToolFormat::end_of_reasoning);
                let tokenizer = text.tokenizer.clone();
                let vocab_size = service.limits().vocab_size;
                let limit = ThinkingBudget::new(
                    tokenizer,
                    vocab_size,
                    (reasoning, thinking),
                    call,
                    budget as usize,
                    job.constraint,
                );
                job.constraint = Some(Box::new(limit.map_err(blame(PARAM))?));
            }
        }
        let call_ids = format.tools.as_ref().map(|format| format.ids).unwrap_or_default();
        Ok(ChatJob { job, prompt_text, call_ids, parses_reasoning: format.reasoning.is_some() })
    }
}
