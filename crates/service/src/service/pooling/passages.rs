//! From a request's inputs to passages that fit the model.

use std::borrow::Cow;

use serde_json::{Map, json};
use tokenmill_model::{Passage, Pooling, Wording};
use tokenmill_text::Frame;

use super::{PoolingParams, ScoreParams};
use crate::error::{ApiError, ApiResult, blame, require};
use crate::service::prompt::Prompt;
use crate::service::{Service, Templating, TruncationSide};

/// An input, and where it stands in the request.
#[derive(serde::Deserialize)]
pub struct Input {
    pub name: String,
    pub prompt: Prompt,
}

/// A message for a template: its role, its input, that input's ids, and the most tokens that were asked for, or 0.
type Turn<'a> = (&'a str, &'a Input, &'a Part<'a>, usize);

/// An input's ids, or as many as can matter.
pub struct Part<'a> {
    name: &'a str,
    ids: Vec<u32>,
    is_whole: bool,
}

pub struct Fitter<'a> {
    service: &'a Service,
    params: &'a PoolingParams,
    wording: &'a Wording,
    /// The saved prompt that leads each text, or nothing.
    prompt: &'a str,
    /// The most tokens in a passage, and whether one that has more is cut or refused.
    limit: usize,
    truncates: bool,
    from_end: bool,
}

impl Input {
    /// The request's field, without the index.
    fn param(name: &str) -> &str {
        name.split('[').next().unwrap_or(name)
    }
}

impl<'a> Fitter<'a> {
    pub fn new(service: &'a Service, params: &'a PoolingParams) -> ApiResult<Self> {
        let context = service.limits().max_model_len;
        // The server's default may be for several models.
        let usual = service.options.truncate_prompt_tokens.map(|keep| keep.min(context as i64));
        let asked = params.truncate_prompt_tokens.or(usual);
        let limit = match asked {
            None | Some(-1) => context,
            Some(keep) => service.tokens_to_keep(keep)?,
        };
        let from_end = matches!(params.truncation_side, Some(TruncationSide::Left));
        let wording = &service.pooler()?.wording;
        let prompt = match &params.prompt_name {
            None => &wording.default_prompt,
            Some(name) => wording.prompts.get(name).ok_or_else(|| {
                let names = Vec::from_iter(wording.prompts.keys());
                ApiError::invalid("prompt_name", format!("This model's prompts are {names:?}."))
            })?,
        };
        Ok(Self { service, params, wording, prompt, limit, truncates: asked.is_some(), from_end })
    }

    /// One input by itself, of which `most` tokens are kept if that is not 0.
    pub fn single(&self, input: &Input, most: usize) -> ApiResult<Passage> {
        if self.wording.template_variables.is_some() && matches!(input.prompt, Prompt::Text(_)) {
            return self.templated(&[("user", input, &self.part(input, most)?, most)], &ScoreParams::default());
        }
        let part = self.prompted_part(input, most)?;
        let usual = match input.prompt {
            Prompt::Tokens(_) => return self.fit(None, &[&part]),
            Prompt::Text(_) => self.wording.add_special_tokens.unwrap_or(true),
            Prompt::Chat(_) | Prompt::Images(_) => false,
        };
        let frame = self.frame(false, usual)?;
        if part.ids.is_empty() && frame.overhead() == 0 {
            // Splitters give empty chunks, which must not fail the others. A model needs some token to pool.
            let space = Input { name: input.name.clone(), prompt: Prompt::Text(" ".into()) };
            return self.fit(Some(&frame), &[&self.part(&space, most)?]);
        }
        self.fit(Some(&frame), &[&part])
    }

    /// The most of an input's own tokens that a passage can have.
    pub fn length_of(&self, input: &Input, most: usize) -> ApiResult<usize> {
        Ok(self.part(input, most)?.ids.len().min(self.limit))
    }

    /// Each pair of a query and a document as one passage.
    pub fn pairs(&self, sides: [&[Input]; 2], pairs: &[[usize; 2]], score: &ScoreParams) -> ApiResult<Vec<Passage>> {
        let has_template = score.has_template(self.service);
        let query = |input| match has_template {
            true => self.part(input, score.max_tokens_per_query),
            false => self.prompted_part(input, score.max_tokens_per_query),
        };
        let queries = sides[0].iter().map(query).collect::<ApiResult<Vec<_>>>()?;
        let frame = self.frame(true, self.wording.add_special_tokens.unwrap_or(true))?;
        let passage = |&[query, document]: &[usize; 2]| {
            let part = self.part(&sides[1][document], score.max_tokens_per_doc)?;
            if !has_template {
                return self.fit(Some(&frame), &[&queries[query], &part]);
            }
            let query = ("query", &sides[0][query], &queries[query], score.max_tokens_per_query);
            self.templated(&[query, ("document", &sides[1][document], &part, score.max_tokens_per_doc)], score)
        };
        pairs.iter().map(passage).collect()
    }

    /// One or two texts as a template words them. Truncation cuts the texts, and never the template's own words.
    fn templated(&self, turns: &[Turn], score: &ScoreParams) -> ApiResult<Passage> {
        let parts = Vec::from_iter(turns.iter().map(|&(_, _, part, _)| part));
        let param = Input::param(parts[0].name);
        let tokenizer = &self.service.text(param)?.tokenizer;
        let message =
            |role: &str, text: &str| Map::from_iter([("role".into(), json!(role)), ("content".into(), json!(text))]);
        let system = score.instruction.as_deref().or(Some(self.prompt).filter(|prompt| !prompt.is_empty()));
        let mut variables = self.wording.template_variables.clone().unwrap_or_default();
        let add_generation_prompt = variables.shift_remove("add_generation_prompt").is_some_and(|adds| adds == true);
        variables.extend(score.instruction.iter().map(|text| ("instruction".into(), json!(text))));
        // A model's own template writes its special tokens.
        let special = self.params.add_special_tokens.unwrap_or(self.wording.template_variables.is_none());
        let mut lens = [0, 1].map(|at| parts.get(at).map_or(0, |part| part.ids.len()));
        loop {
            let mut messages = Vec::from_iter(system.map(|text| message("system", text)));
            for (&(role, input, part, most), len) in turns.iter().zip(lens) {
                messages.push(match &input.prompt {
                    Prompt::Text(text) if part.is_whole && len == part.ids.len() && len != most => message(role, text),
                    _ => message(role, &tokenizer.decode(self.keep(&part.ids, len))),
                });
            }
            let chat = Templating {
                messages,
                add_generation_prompt: Some(add_generation_prompt),
                chat_template: score.chat_template.clone(),
                chat_template_kwargs: variables.clone(),
                is_verbatim: true,
                ..Templating::default()
            };
            let tokens = tokenizer.encode(&chat.render(self.service)?.text_only()?, special).map_err(blame(param))?;
            let Some(excess @ 1..) = tokens.len().checked_sub(self.limit) else {
                return Ok(Passage { tokens, types: Vec::new() });
            };
            self.allow_cut(&parts, tokens.len())?;
            lens = share(lens, self.text_budget(excess, parts.len(), lens[0] + lens[1])?);
        }
    }

    fn frame(&self, is_pair: bool, usual: bool) -> ApiResult<Frame> {
        let special = self.params.add_special_tokens.unwrap_or(usual);
        self.service.text("input")?.tokenizer.frame(is_pair, special).map_err(blame("add_special_tokens"))
    }

    /// A client that was written for a server without prompts has put one before the text itself.
    fn prompted_part<'b>(&self, input: &'b Input, most: usize) -> ApiResult<Part<'b>> {
        let Prompt::Text(text) = &input.prompt else { return self.part(input, most) };
        if self.prompt.is_empty() {
            return self.part(input, most);
        }
        let skips_prompt = self.wording.excludes_prompt && self.service.pooler()?.pooling != Pooling::Last;
        let message = "This model leaves its prompt out of the pooling, which is not supported. Name no prompt, and turn \
                       its default off with `use_prompts` in --pooler-config.";
        require(!skips_prompt, "prompt_name", message)?;
        let has_one = self.wording.prompts.values().any(|prompt| !prompt.is_empty() && text.starts_with(prompt));
        if self.params.prompt_name.is_none() && has_one {
            return self.part(input, most);
        }
        let prompted = Input { name: input.name.clone(), prompt: Prompt::Text(format!("{}{text}", self.prompt)) };
        let Part { ids, is_whole, .. } = self.part(&prompted, most)?;
        Ok(Part { name: &input.name, ids, is_whole })
    }

    fn part<'b>(&self, Input { name, prompt }: &'b Input, most: usize) -> ApiResult<Part<'b>> {
        let service = self.service;
        let param = Input::param(name);
        let encode = |text: &str| {
            let text = if self.wording.lowercases { Cow::Owned(text.to_lowercase()) } else { text.into() };
            service.text(param)?.tokenizer.encode_part(&text, self.limit, self.from_end).map_err(blame(param))
        };
        let (ids, is_whole) = match prompt {
            Prompt::Text(text) => encode(text)?,
            Prompt::Chat(chat) => {
                let add_generation_prompt = chat.add_generation_prompt.or(Some(false));
                encode(&Templating { add_generation_prompt, ..(**chat).clone() }.render(service)?.text_only()?)?
            }
            Prompt::Images(_) => {
                return Err(ApiError::invalid(param, format!("{name} has images, which cannot be pooled.")));
            }
            Prompt::Tokens(ids) => {
                require(!ids.is_empty(), param, format!("{name} is empty."))?;
                (ids.clone(), true)
            }
        };
        let is_known = is_whole || ids.len() > self.limit;
        let message = format!("{name} has too many bytes. Please shorten it, or set truncate_prompt_tokens to -1.");
        require(is_known || self.truncates || most > 0, param, message)?;
        let is_cut = (1..ids.len()).contains(&most);
        Ok(Part { name, ids: if is_cut { self.keep(&ids, most).to_vec() } else { ids }, is_whole: is_whole || is_cut })
    }

    fn fit(&self, frame: Option<&Frame>, parts: &[&Part]) -> ApiResult<Passage> {
        let mut lens = [0, 1].map(|at| parts.get(at).map_or(0, |part| part.ids.len()));
        let overhead = frame.map_or(0, Frame::overhead);
        let name = parts[parts.len() - 1].name;
        if overhead + lens[0] + lens[1] > self.limit {
            self.allow_cut(parts, overhead + lens[0] + lens[1])?;
            lens = share(lens, self.text_budget(overhead, parts.len(), self.limit)?);
        }
        let texts: Vec<_> = parts.iter().zip(lens).map(|(part, len)| self.keep(&part.ids, len)).collect();
        let passage =
            frame.map_or_else(|| Passage { tokens: texts.concat(), types: Vec::new() }, |frame| frame.fill(&texts));
        require(!passage.tokens.is_empty(), Input::param(name), format!("{name} has no tokens."))?;
        let known = self.service.limits().check_ids(None, passage.tokens.iter().copied());
        known.map_err(|refusal| ApiError::invalid(Input::param(name), format!("{name}: {refusal}.")))?;
        Ok(passage)
    }

    /// What is left of `total` tokens once `taken` are gone, which must be one for each text.
    fn text_budget(&self, taken: usize, texts: usize, total: usize) -> ApiResult<usize> {
        total.checked_sub(taken).filter(|&budget| budget >= texts).ok_or_else(|| {
            let message = format!("{} tokens leave no room for text beside those that the model adds.", self.limit);
            ApiError::invalid("truncate_prompt_tokens", message)
        })
    }

    fn allow_cut(&self, parts: &[&Part], tokens: usize) -> ApiResult<()> {
        let names = Vec::from_iter(parts.iter().map(|part| part.name));
        let least = if parts.iter().all(|part| part.is_whole) { "" } else { "at least " };
        let message = format!(
            "This model's maximum context length is {} tokens. However, {} contains {least}{tokens} input tokens. \
             Please reduce the length of the input, or set truncate_prompt_tokens to -1, which the server's \
             --truncate-prompt-tokens does for all requests.",
            self.limit,
            names.join(" with ")
        );
        require(self.truncates, Input::param(names[names.len() - 1]), message)
    }

    fn keep<'b>(&self, ids: &'b [u32], len: usize) -> &'b [u32] {
        if self.from_end { &ids[ids.len() - len..] } else { &ids[..len] }
    }
}

/// Shortens the longer of two texts first, as Transformers does.
fn share(lens: [usize; 2], budget: usize) -> [usize; 2] {
    let short = lens[0].min(lens[1]).min(budget / 2);
    if lens[0] > lens[1] { [budget - short, short] } else { [short, budget - short] }
}
