//! Prompts with images. A template marks their places, and each then becomes its crops' tokens and some text.

mod parts;
mod pictures;

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value};
use tokenmill_engine::Image;
use tokenmill_model::Processor;
use tokenmill_text::{Conversation, Tokenizer};

pub use self::parts::names_remote_images;
use self::parts::{ImagePart, Place};
pub use self::pictures::PixelCache;
use self::pictures::{Picture, Reader};
use super::{Sampling, Service, TruncationSide};
use crate::error::{ApiError, ApiResult, blame, require};
use crate::limits::IMAGE_TOKENS;

const PARAM: &str = "messages";

#[derive(Clone, Debug)]
pub struct ImageOptions {
    pub most_per_prompt: usize,
    /// Settings of the image processor. A request's own win.
    pub processor_kwargs: Map<String, Value>,
    pub trust_request_kwargs: bool,
    /// For one download.
    pub fetch_timeout: Duration,
    /// For callers in this process, whose images arrive decoded, and so are far larger than their files.
    pub takes_any_data_url: bool,
}

impl Default for ImageOptions {
    fn default() -> Self {
        Self {
            most_per_prompt: 999,
            processor_kwargs: Map::new(),
            trust_request_kwargs: false,
            fetch_timeout: Duration::from_secs(10),
            takes_any_data_url: false,
        }
    }
}

/// A text or token ids, with the model's marker where each image belongs.
#[derive(Clone, Deserialize)]
pub struct ImagePrompt {
    pub prompt: Piece,
    /// Their URLs, which may hold their data.
    pub images: Vec<String>,
    #[serde(default)]
    pub mm_processor_kwargs: Map<String, Value>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Piece {
    Text(String),
    Tokens(Vec<u32>),
}

/// A prompt whose images have their places, and have not been read.
pub struct Outline {
    /// One before each place, and one after the last.
    pieces: Vec<Piece>,
    places: Vec<Place>,
    parts: Vec<ImagePart>,
    /// Or the reason why the model takes no images.
    processor: Result<Processor, String>,
}

pub struct Encoded {
    pub ids: Vec<u32>,
    pub images: Vec<Image>,
}

impl Service {
    /// With the server's settings, and then a request's.
    pub(super) fn image_processor(&self, own: &Map<String, Value>) -> ApiResult<Result<Processor, String>> {
        const OWN: &str = "mm_processor_kwargs";
        let options = &self.options.images;
        let is_trusted = own.is_empty() || options.trust_request_kwargs;
        require(is_trusted, OWN, "A request's own mm_processor_kwargs need --trust-request-mm-kwargs.")?;
        let tower = match &self.lifecycle().info().tower {
            Ok(tower) => tower,
            Err(cause) => return Ok(Err(cause.clone())),
        };
        let processor = tower.processor.with_kwargs(&options.processor_kwargs).and_then(|usual| usual.with_kwargs(own));
        processor.map(Ok).map_err(blame(OWN))
    }

    fn admit_images(&self, parts: &[ImagePart], processor: &Result<Processor, String>) -> ApiResult<()> {
        let most = self.options.images.most_per_prompt;
        match processor {
            Err(cause) if parts.iter().any(|part| !part.is_optional) => Err(no_images(cause)),
            Ok(_) if parts.len() > most => {
                let message = format!(
                    "At most {most} image(s) may be provided in one prompt. Set --limit-mm-per-prompt to increase this limit."
                );
                Err(ApiError::invalid("image", message))
            }
            _ => Ok(()),
        }
    }
}

fn no_images(cause: &str) -> ApiError {
    ApiError::invalid(PARAM, format!("This model takes no images: {cause}."))
}

fn refusal(error: anyhow::Error) -> ApiError {
    match error.downcast::<tokenmill_memory::Error>() {
        Ok(shortage) => shortage.into(),
        Err(error) => blame(PARAM)(error),
    }
}

impl Outline {
    /// `render` applies the template.
    pub(super) fn of_conversation(
        service: &Service,
        mut conversation: Conversation,
        (kwargs, is_for_agent): (&Map<String, Value>, bool),
        render: impl Fn(Conversation) -> ApiResult<String>,
    ) -> ApiResult<Self> {
        let processor = service.image_processor(kwargs)?;
        let most = if processor.is_ok() { service.options.images.most_per_prompt } else { usize::MAX };
        let parts = parts::take(&mut conversation.messages, is_for_agent, most);
        if parts.is_empty() {
            return Ok(Self { pieces: vec![Piece::Text(render(conversation)?)], places: Vec::new(), parts, processor });
        }
        service.admit_images(&parts, &processor)?;
        let marker = processor.as_ref().ok().map(|processor| processor.marker);
        if let Some(marker) = marker {
            let Conversation { messages, tools, documents, variables, .. } = &mut conversation;
            let fields = messages.iter_mut().chain([variables]).flat_map(Map::values_mut);
            for value in fields.chain(tools.iter_mut().chain(documents).flatten()) {
                parts::escape(value, marker);
            }
        }
        let split = |conversation| parts::split(&render(conversation)?, marker, parts.len()).map_err(blame(PARAM));
        let as_given = conversation.clone();
        // A template that does not know a tool's images may also print their parts as data, without a marker.
        let with_tool_images = parts::make_text(&mut conversation.messages, "tool")
            .then(|| split(as_given).ok().filter(|(_, places)| places.iter().all(|place| place.is_framed)));
        let (texts, places) =
            with_tool_images.flatten().map_or_else(|| split(conversation.clone()), Ok).or_else(|_| {
                parts::make_text(&mut conversation.messages, "user");
                split(conversation)
            })?;
        Ok(Self { pieces: texts.into_iter().map(Piece::Text).collect(), places, parts, processor })
    }

    pub fn of_prompt(
        service: &Service,
        ImagePrompt { prompt, images, mm_processor_kwargs }: ImagePrompt,
    ) -> ApiResult<Self> {
        let processor = service.image_processor(&mm_processor_kwargs)?;
        let parts = Vec::from_iter(images.into_iter().map(|url| ImagePart { url: Some(url), is_optional: false }));
        service.admit_images(&parts, &processor)?;
        let marker = processor.as_ref().map_err(|cause| no_images(cause))?.marker;
        let marker_id = service.text("prompt")?.tokenizer.id_of(marker);
        let pieces: Vec<_> = match prompt {
            Piece::Text(text) => text.split(marker).map(|text| Piece::Text(text.into())).collect(),
            Piece::Tokens(ids) => ids.split(|&id| Some(id) == marker_id).map(|ids| Piece::Tokens(ids.into())).collect(),
        };
        let found = pieces.len() - 1;
        let count = parts.len();
        require(
            found == count,
            "prompt",
            format!("The prompt must have {marker} once for each of its {count} image(s), and has it {found} time(s)."),
        )?;
        Ok(Self { pieces, places: (0..count).map(|part| Place { part, is_framed: true }).collect(), parts, processor })
    }

    /// With the model's marker for each image.
    pub fn text(&self) -> String {
        let mut text = String::new();
        for (index, piece) in self.pieces.iter().enumerate() {
            if let Piece::Text(piece) = piece {
                text += piece;
            }
            if let (Some(place), Ok(processor)) = (self.places.get(index), &self.processor) {
                let [before, after] = if place.is_framed { [""; 2] } else { processor.frame };
                text.extend([before, processor.marker, after]);
            }
        }
        text
    }

    /// For a route that takes no images.
    pub fn text_only(&self) -> ApiResult<String> {
        require(self.parts.is_empty(), PARAM, "Images are taken only where the model generates text.")?;
        Ok(self.text())
    }

    /// Downloads the images and reads their headers, which decide the number of their tokens.
    pub fn encode(self, service: &Service, add_special_tokens: bool) -> ApiResult<Encoded> {
        let tokenizer = &service.text("prompt")?.tokenizer;
        if let [Piece::Text(text)] = &self.pieces[..] {
            return Ok(Encoded {
                ids: tokenizer.encode(text, add_special_tokens).map_err(blame("prompt"))?,
                images: Vec::new(),
            });
        }
        let limits = service.limits();
        let has_text = matches!(self.pieces[0], Piece::Text(_));
        let mut builder =
            Builder { tokenizer, text: String::new(), encoded: Encoded { ids: Vec::new(), images: Vec::new() } };
        let mut reader = Reader::new(&service.options, &service.pixels);
        let mut pieces = self.pieces.into_iter();
        for (Place { part: index, is_framed }, before) in self.places.into_iter().zip(pieces.by_ref()) {
            builder.add(before)?;
            let part = &self.parts[index];
            let Ok(processor) = &self.processor else {
                builder.text += "[The tool returned an image, which is not shown: this model reads only text.]";
                continue;
            };
            let picture = reader.read(part.url.as_deref(), index + 1, processor).and_then(|picture| {
                // A prompt that is too long already is refused for that.
                let needs_check = part.is_optional && builder.encoded.ids.len() < limits.max_model_len;
                if needs_check { service.pixels.check(&picture.crops[0]).map(|()| picture) } else { Ok(picture) }
            });
            match picture {
                Ok(picture) => builder.add_picture(picture, processor, is_framed, limits.vocab_size)?,
                Err(error) if part.is_optional && !error.is::<tokenmill_memory::Error>() => {
                    builder.text +=
                        &format!("[The tool returned an image, which is not shown: {}.]", error.root_cause());
                }
                Err(error) => return Err(refusal(error)),
            }
        }
        pieces.try_for_each(|last| builder.add(last))?;
        builder.finish(add_special_tokens && has_text)
    }
}

struct Builder<'a> {
    tokenizer: &'a Tokenizer,
    /// What follows the ids. It is tokenised only when it ends, since its parts may share tokens.
    text: String,
    encoded: Encoded,
}

impl Builder<'_> {
    fn end_text(&mut self) -> ApiResult<()> {
        let ids = self.tokenizer.encode(&std::mem::take(&mut self.text), false).map_err(blame("prompt"))?;
        self.encoded.ids.extend(ids);
        Ok(())
    }

    fn add(&mut self, piece: Piece) -> ApiResult<()> {
        match piece {
            Piece::Text(text) => self.text += &text,
            Piece::Tokens(ids) => self.end_text().map(|()| self.encoded.ids.extend(ids))?,
        }
        Ok(())
    }

    fn add_picture(
        &mut self,
        picture: Picture,
        processor: &Processor,
        is_framed: bool,
        vocab_size: usize,
    ) -> ApiResult<()> {
        // Its embedding is never read, and some GGUF files lack it.
        let placeholder =
            self.tokenizer.id_of(processor.placeholder).filter(|&id| (id as usize) < vocab_size).unwrap_or(0);
        let [before, after] = if is_framed { [""; 2] } else { processor.frame };
        self.text += before;
        let mut texts = picture.texts.iter();
        for (crop, text) in picture.crops.into_iter().zip(texts.by_ref()) {
            self.text += text;
            self.end_text()?;
            let Encoded { ids, images } = &mut self.encoded;
            let positions = ids.len()..ids.len() + crop.positions.len();
            IMAGE_TOKENS.check(PARAM, positions.end)?;
            ids.resize(positions.end, placeholder);
            images.push(Image { positions, ..crop });
        }
        self.text.extend(texts.map(String::as_str).chain([after]));
        Ok(())
    }

    fn finish(mut self, add_special_tokens: bool) -> ApiResult<Encoded> {
        self.end_text()?;
        let frame = self.tokenizer.frame(false, add_special_tokens).map_err(blame("add_special_tokens"))?;
        let Encoded { ids, mut images } = self.encoded;
        for Image { positions, .. } in &mut images {
            *positions = positions.start + frame.leading()..positions.end + frame.leading();
        }
        Ok(Encoded { ids: frame.fill(&[&ids]).tokens, images })
    }
}

impl Sampling {
    /// As [`Self::encode`]. It also fails if an image that the model would see is damaged.
    pub fn encode_outline(&self, service: &Service, outline: Outline, add_special_tokens: bool) -> ApiResult<Encoded> {
        self.refuse_long_text(
            service,
            outline.pieces.iter().map(|piece| if let Piece::Text(text) = piece { text.len() } else { 0 }).sum(),
        )?;
        let Encoded { ids, images: all } = outline.encode(service, add_special_tokens)?;
        let whole = ids.len();
        let ids = self.truncate(service, ids)?;
        let kept = match self.truncation_side {
            TruncationSide::Left => whole - ids.len()..whole,
            TruncationSide::Right => 0..ids.len(),
        };
        let mut images = Vec::new();
        for image in
            all.into_iter().filter(|image| image.positions.start < kept.end && kept.start < image.positions.end)
        {
            let is_whole = kept.start <= image.positions.start && image.positions.end <= kept.end;
            require(is_whole, "truncate_prompt_tokens", "Truncating the prompt would cut an image in two.")?;
            if ids.len() <= service.limits().max_model_len {
                service.pixels.check(&image).map_err(refusal)?;
            }
            images.push(Image {
                positions: image.positions.start - kept.start..image.positions.end - kept.start,
                ..image
            });
        }
        Ok(Encoded { ids, images })
    }
}
