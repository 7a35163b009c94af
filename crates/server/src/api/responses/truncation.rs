//! `truncation: "auto"`: a conversation that is too long loses its oldest turns.

use tokenmill_service::error::ApiResult;
use tokenmill_service::{ChatRequest, Service, Templating};

/// Keeps the system messages and the last turn. If those are still too long, the prompt's first tokens go.
pub fn fit(request: &mut ChatRequest, service: &Service) -> ApiResult<()> {
    if request.sampling.truncate_prompt_tokens.is_some() {
        return Ok(());
    }
    request.sampling.truncate_prompt_tokens = Some(-1);
    let budget = request.sampling.prompt_budget(service);
    let whole = &request.templating;
    let tokenizer = &service.text("input")?.tokenizer;
    let from = |start: usize| {
        let kept = whole
            .messages
            .iter()
            .enumerate()
            .filter(|(at, message)| *at >= start || message["role"] == "system" || message["role"] == "developer");
        Templating { messages: kept.map(|(_, message)| message.clone()).collect(), ..whole.clone() }
    };
    let fits = |start: usize| -> ApiResult<bool> {
        let prompt = from(start).render(service)?;
        let may_fit = tokenizer.fewest_tokens(prompt.text().len()) <= budget;
        Ok(may_fit && prompt.encode(service, false)?.ids.len() <= budget)
    };
    // A turn starts with the user, so no tool's result is parted from its call.
    let starts: Vec<_> = (0..whole.messages.len()).filter(|&at| whole.messages[at]["role"] == "user").collect();
    let Some((_, earlier)) = starts.split_last() else { return Ok(()) };
    if !fits(0)? {
        // An error comes again when the request is rendered.
        let first = earlier.partition_point(|&start| !fits(start).unwrap_or(false));
        request.templating = from(starts[first]);
    }
    Ok(())
}
