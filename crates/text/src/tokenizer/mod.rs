//! Text to ids through the `tokenizers` library, and ids to bytes through a table.

mod added;
mod frame;
mod gguf;
mod pieces;
mod pre_tokenizers;
mod tiktoken;
mod uncached;
mod wordpiece;

use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result, anyhow, bail, ensure};
pub use frame::Frame;
use serde_json::{Map, Value};
use tokenizers::{DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl};
use tokenmill_common::files::read_text;
use tokenmill_common::lock;

use self::added::AddedTokens;
use self::pre_tokenizers::spelled_byte;
use self::uncached::Uncached;

type BpeTokenizer =
    TokenizerImpl<Uncached, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

/// Models that have the same tokenizer share one vocabulary.
#[derive(Clone)]
pub struct Tokenizer(Arc<Vocabulary>);

struct Vocabulary {
    inner: tokenizers::Tokenizer,
    /// Every token's bytes end to end, and where each token ends.
    bytes: Vec<u8>,
    ends: Vec<u32>,
    special: Vec<bool>,
    /// Whether encoding puts a space before the text, which decoding a whole text then drops.
    prefix_space: bool,
    longest_token: usize,
}

/// How a vocabulary spells bytes.
#[derive(Default)]
struct Spelling {
    /// GPT-2's way: a printable character for each byte.
    byte_level: bool,
    /// SentencePiece's way: `▁` for a space, and `<0x0A>` for a byte that has no piece.
    replacements: Vec<(String, String)>,
    byte_fallback: bool,
    /// WordPiece's way: a token starts a word unless it starts with this.
    continuation: Option<String>,
    prefix_space: bool,
}

impl Spelling {
    fn read(&mut self, decoder: &Value) -> Result<()> {
        let text = |value: &Value| {
            value.as_str().map(str::to_owned).context("the decoder replaces a pattern that is not plain text")
        };
        match decoder["type"].as_str().unwrap_or("none") {
            "Sequence" => {
                decoder["decoders"].as_array().into_iter().flatten().try_for_each(|inner| self.read(inner))?
            }
            "ByteLevel" => self.byte_level = true,
            "ByteFallback" => self.byte_fallback = true,
            "Replace" => self.replacements.push((text(&decoder["pattern"]["String"])?, text(&decoder["content"])?)),
            "Metaspace" => {
                self.replacements.push((text(&decoder["replacement"])?, " ".into()));
                self.prefix_space = decoder["prepend_scheme"] != "never";
            }
            "Strip" => self.prefix_space = decoder["start"] != 0,
            "WordPiece" => (self.continuation, self.prefix_space) = (Some(text(&decoder["prefix"])?), true),
            "Fuse" => {}
            other => bail!(
                "the tokenizer's decoder `{other}` is not supported; byte-level, SentencePiece and WordPiece ones are"
            ),
        }
        Ok(())
    }

    fn append(&self, token: &str, out: &mut Vec<u8>) {
        let hex = token
            .strip_prefix("<0x")
            .and_then(|rest| rest.strip_suffix('>'))
            .filter(|hex| self.byte_fallback && hex.len() == 2);
        if let Some(byte) = hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            out.push(byte);
        } else if let Some(mark) = self.continuation.as_deref().filter(|_| !token.is_empty()) {
            out.extend(token.strip_prefix(mark).map_or_else(|| format!(" {token}"), str::to_owned).bytes());
        } else if self.byte_level && token.chars().all(|c| spelled_byte(c).is_some()) {
            out.extend(token.chars().filter_map(spelled_byte));
        } else {
            out.extend(
                self.replacements.iter().fold(token.to_owned(), |token, (from, to)| token.replace(from, to)).bytes(),
            );
        }
    }
}

/// One more than the highest id. With gaps in the ids that is more than the count, and takes a copy of all tokens to find.
fn id_count(model: &impl tokenizers::Model) -> usize {
    match (0..model.get_vocab_size() as u32).all(|id| model.id_to_token(id).is_some()) {
        true => model.get_vocab_size(),
        false => model.get_vocab().into_values().map(|id| id as usize + 1).max().unwrap_or(0),
    }
}

impl Vocabulary {
    fn parse(json: &str, added: &AddedTokens) -> Result<Self> {
        // The general reader copies the whole vocabulary three times before it knows that this is BPE.
        let bpe = serde_json::from_str::<BpeTokenizer>(json).map(tokenizers::Tokenizer::from);
        let mut inner = bpe.or_else(|_| json.parse()).map_err(|error| anyhow!("{error}"))?;
        // A tokenizer saved after training may still carry that run's settings.
        inner.with_padding(None).with_truncation(None).map_err(|error| anyhow!("{error}"))?;
        added.add_to(&mut inner)?;
        let mut spelling = Spelling::default();
        spelling.read(&serde_json::to_value(inner.get_decoder())?)?;

        let added = inner.get_added_tokens_decoder();
        let len = added.keys().map(|&id| id as usize + 1).fold(id_count(inner.get_model()), usize::max);
        ensure!(len <= 1 << 24, "it has the token id {len}, which is too large");
        let mut bytes = Vec::new();
        let mut ends = Vec::new();
        let mut special = Vec::new();
        let mut longest_token = 1;
        for id in 0..len as u32 {
            let start = bytes.len();
            spelling.append(&inner.id_to_token(id).unwrap_or_default(), &mut bytes);
            longest_token = longest_token.max(bytes.len() - start);
            ends.push(u32::try_from(bytes.len())?);
            special.push(added.get(&id).is_some_and(|token| token.special));
        }
        Ok(Self { inner, bytes, ends, special, prefix_space: spelling.prefix_space, longest_token })
    }
}

impl Tokenizer {
    pub fn from_folder(folder: &Path) -> Result<Self> {
        type Convert = fn(&Path) -> Result<Value>;
        let path = folder.join("tokenizer.json");
        let added = AddedTokens::read(folder)?;
        let others: [(_, Convert); 2] =
            [(wordpiece::VOCABULARY, wordpiece::tokenizer_json), (tiktoken::VOCABULARY, tiktoken::tokenizer_json)];
        if let Some((name, convert)) = others.iter().find(|other| !path.exists() && folder.join(other.0).exists()) {
            let tokenizer = convert(folder).and_then(|json| Self::from_json(&json.to_string(), &added));
            return tokenizer.with_context(|| format!("cannot use {}", folder.join(name).display()));
        }
        ensure!(
            path.exists(),
            "{} has no tokenizer.json; save one with Transformers, or name another with --tokenizer",
            folder.display()
        );
        Self::from_json(&read_text(&path)?, &added).with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn from_gguf(metadata: &Map<String, Value>) -> Result<Self> {
        let json = gguf::tokenizer_json(metadata)
            .context("cannot use the GGUF file's tokenizer; name the original with --tokenizer")?;
        Self::from_json(&json.to_string(), &AddedTokens::default())
    }

    fn from_json(json: &str, added: &AddedTokens) -> Result<Self> {
        static LIVE: Mutex<Vec<(blake3::Hash, Weak<Vocabulary>)>> = Mutex::new(Vec::new());
        let hash = blake3::Hasher::new().update(json.as_bytes()).update(&serde_json::to_vec(added)?).finalize();
        let live = || lock(&LIVE);
        if let Some(known) = live().iter().filter(|known| known.0 == hash).find_map(|known| known.1.upgrade()) {
            return Ok(Self(known));
        }
        let vocabulary = Arc::new(Vocabulary::parse(json, added)?);
        let mut live = live();
        live.retain(|known| known.1.strong_count() > 0);
        live.push((hash, Arc::downgrade(&vocabulary)));
        Ok(Self(vocabulary))
    }

    /// `add_special_tokens` adds what the model expects around a text, such as a start token.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        if text.len() <= pieces::WHOLE_BYTES {
            return self.encode_whole(text, add_special_tokens);
        }
        let ids = self.encode_in_pieces(text, pieces::PIECE_BYTES)?;
        Ok(if add_special_tokens { self.frame(false, true)?.fill(&[&ids]).tokens } else { ids })
    }

    fn encode_whole(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self
            .0
            .inner
            .encode_fast(text, add_special_tokens)
            .map_err(|error| anyhow!("cannot tokenize the text: {error}"))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// A whole text, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<_> = ids.iter().flat_map(|&id| self.bytes_of(id)).copied().collect();
        String::from_utf8_lossy(bytes.strip_prefix(b" ").filter(|_| self.0.prefix_space).unwrap_or(&bytes)).into_owned()
    }

    /// Empty for an id that the model has and the tokenizer lacks.
    pub fn bytes_of(&self, id: u32) -> &[u8] {
        let Some(&end) = self.0.ends.get(id as usize) else { return &[] };
        &self.0.bytes[id.checked_sub(1).map_or(0, |before| self.0.ends[before as usize]) as usize..end as usize]
    }

    /// One more than its highest id.
    pub fn size(&self) -> usize {
        self.0.ends.len()
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.0.special.get(id as usize).is_some_and(|&special| special)
    }

    /// A token as the vocabulary spells it.
    pub fn spelling_of(&self, id: u32) -> Option<String> {
        self.0.inner.id_to_token(id)
    }

    pub fn id_of(&self, spelling: &str) -> Option<u32> {
        self.0.inner.token_to_id(spelling)
    }

    /// No text of this many bytes has fewer tokens, unless normalisation shrinks it.
    pub fn fewest_tokens(&self, bytes: usize) -> usize {
        bytes / self.0.longest_token
    }
}
