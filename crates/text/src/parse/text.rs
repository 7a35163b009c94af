//! An output from its start: reasoning, and then content with calls in it.

use super::reader::Reader;
use super::{Expected, Part, calls};
use crate::format::{ReasoningFormat, Thinking, ToolFormat};

pub(super) async fn output(reader: &mut Reader, expected: &Expected) {
    let tools = expected.format.tools.as_ref().filter(|_| !expected.tools.is_empty());
    if let Some(format) = expected.format.reasoning.as_ref().filter(|_| expected.thinking != Thinking::Closed) {
        reader.skip_space().await;
        let is_opened = reader.take(&format.start).await;
        if !is_opened {
            reader.at = 0;
        }
        if is_opened || expected.thinking == Thinking::Open {
            reasoning(reader, format, tools).await;
        }
    }
    content(reader, expected, tools).await;
}

async fn reasoning(reader: &mut Reader, format: &ReasoningFormat, tools: Option<&ToolFormat>) {
    reader.set_reasoning(true);
    while !reader.take(&format.end).await {
        if let Some(call) = tools.and_then(ToolFormat::end_of_reasoning)
            && reader.sees(call).await
        {
            break;
        }
        let Some(letter) = reader.next().await else { return };
        reader.emit(Part::Reasoning(letter.into()));
        reader.forget();
    }
    reader.set_reasoning(false);
}

async fn content(reader: &mut Reader, expected: &Expected, tools: Option<&ToolFormat>) {
    let format = &*expected.format;
    let mut is_first = true;
    let mut follows_call = false;
    'text: loop {
        reader.forget();
        // Whitespace beside a call belongs to its syntax, unless it parts two texts.
        let start = reader.at;
        if let Some(tools) = tools {
            reader.skip_space().await;
            if calls::run(reader, tools, &expected.tools, is_first).await {
                follows_call = true;
                continue;
            }
        }
        if !follows_call || !is_first && reader.peek().await.is_some() {
            reader.emit(Part::Content(reader.since(start).into()));
        }
        if is_first && !format.answer_start().is_empty() && reader.take(format.answer_start()).await {
            is_first = false;
            continue;
        }
        for mark in format.ignored().filter(|mark| !mark.is_empty()) {
            if reader.take(mark).await {
                continue 'text;
            }
        }
        if let Some(format) = format.reasoning.as_ref().filter(|format| format.repeats)
            && reader.take(&format.start).await
        {
            reasoning(reader, format, tools).await;
            continue;
        }
        let Some(letter) = reader.next().await else { return };
        reader.emit(Part::Content(letter.into()));
        (is_first, follows_call) = (false, false);
    }
}
