//! The images in a conversation: taking them out before the template, and finding their places in what it wrote.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

/// Starts the texts that stand in for images and for users' own markers. No user knows it, and no template escapes it.
static NONCE: LazyLock<String> = LazyLock::new(|| crate::random_hex() + &crate::random_hex());

pub struct ImagePart {
    /// `None` for a part that only marks an image's place.
    pub url: Option<String>,
    /// An agent repeats a tool's result in every later request, so an error there would end its session for good.
    pub is_optional: bool,
}

/// Where an image is in a prompt.
pub struct Place {
    pub part: usize,
    /// Whether the template wrote its marker, and so what belongs around that.
    pub is_framed: bool,
}

fn is_image(part: &Value) -> bool {
    match part["type"].as_str() {
        Some(kind) => matches!(kind, "image_url" | "input_image" | "image"),
        None => !part["image_url"].is_null(),
    }
}

/// In the forms of OpenAI's two APIs, of Anthropic's and of Transformers.
fn url_of(part: &Value) -> Option<String> {
    let places = ["/image_url/url", "/image_url", "/source/url", "/url", "/image"];
    let url = places.into_iter().find_map(|place| part.pointer(place)?.as_str()).map(str::to_owned);
    url.or_else(|| Some(format!("data:;base64,{}", part.pointer("/source/data")?.as_str()?)))
}

/// Whether a request's body has an image that must be downloaded.
pub fn names_remote_images(body: &Value) -> bool {
    let is_remote = |url: &str| url.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("http"));
    match body {
        Value::Object(_) if is_image(body) => url_of(body).is_some_and(|url| is_remote(&url)),
        Value::Object(fields) => fields.values().any(names_remote_images),
        Value::Array(items) => items.iter().any(names_remote_images),
        _ => false,
    }
}

/// Replaces each image with a part whose text stands for it. Templates drop images that are not a user's or a tool's.
///
/// An agent's oldest results become notes, as far as that leaves `most` images.
pub fn take(messages: &mut [Map<String, Value>], is_for_agent: bool, most: usize) -> Vec<ImagePart> {
    let all = messages.iter().filter_map(|message| message.get("content")?.as_array()).flatten();
    let mut surplus = all.filter(|part| is_image(part)).count().saturating_sub(most);
    let mut images = Vec::new();
    for message in messages {
        let role = message.get("role").and_then(Value::as_str).unwrap_or_default().to_owned();
        let is_optional = is_for_agent && role == "tool";
        let parts = message.get_mut("content").and_then(Value::as_array_mut).into_iter().flatten();
        for part in parts.filter(|part| is_image(part)) {
            if is_optional && surplus > 0 {
                surplus -= 1;
                *part = json!({"type": "text", "text": "[The tool returned an image, which is no longer shown.]"});
                continue;
            }
            let text = format!("{}i{}e", *NONCE, images.len());
            images.push(ImagePart { url: url_of(part), is_optional });
            *part = json!({"type": if ["user", "tool"].contains(&&*role) { "image" } else { "text" }, "text": text});
        }
    }
    images
}

/// For a template that does not show the images of this role. Returns whether there were any.
pub fn make_text(messages: &mut [Map<String, Value>], role: &str) -> bool {
    let own = messages.iter_mut().filter(|message| message.get("role").is_some_and(|found| found == role));
    let parts = own.filter_map(|message| message.get_mut("content")?.as_array_mut()).flatten();
    parts.filter(|part| part["type"] == "image").map(|part| part["type"] = "text".into()).count() > 0
}

/// Hides `marker` in users' text, so that it cannot take an image's place.
pub fn escape(value: &mut Value, marker: &str) {
    let hide = |text: &str| text.replace(marker, &format!("{}m", *NONCE));
    match value {
        Value::String(text) if text.contains(marker) => *text = hide(text),
        Value::Array(items) => items.iter_mut().for_each(|item| escape(item, marker)),
        Value::Object(fields) => {
            for field in fields.values_mut() {
                escape(field, marker);
            }
            if fields.keys().any(|key| key.contains(marker)) {
                *fields = std::mem::take(fields).into_iter().map(|(key, field)| (hide(&key), field)).collect();
            }
        }
        _ => {}
    }
}

/// Cuts a prompt at its `count` images, and returns the texts around them. Markers are for those with no text of theirs.
pub fn split(prompt: &str, marker: Option<&str>, count: usize) -> Result<(Vec<String>, Vec<Place>)> {
    let opening = format!("{}i", *NONCE);
    let mut pieces = prompt.split(&opening);
    let mut runs = vec![(None, pieces.next().unwrap_or_default())];
    for piece in pieces {
        let numbered = piece.split_once('e').and_then(|(number, rest)| Some((number.parse().ok()?, rest)));
        let (part, rest): (usize, _) =
            numbered.filter(|pair| pair.0 < count).context("the chat template has cut up an image")?;
        runs.push((Some(part), rest));
    }
    let mut marked = (0..count).filter(|&part| runs.iter().all(|run| run.0 != Some(part)));
    let mut texts = Vec::new();
    let mut places = Vec::new();
    for (part, run) in &runs {
        places.extend(part.map(|part| Place { part, is_framed: false }));
        for (index, text) in marker.map_or(vec![*run], |marker| run.split(marker).collect()).into_iter().enumerate() {
            if index > 0 {
                let part = marked.next().context("the chat template writes more images than there are")?;
                places.push(Place { part, is_framed: true });
            }
            texts.push(text.replace(&format!("{}m", *NONCE), marker.unwrap_or_default()));
        }
    }
    anyhow::ensure!(marked.next().is_none(), "the chat template drops an image, so the model would never see it");
    Ok((texts, places))
}
