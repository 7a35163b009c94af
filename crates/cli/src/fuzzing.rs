//! What `fuzz/` needs of the private parsers.

use std::path::Path;

use percent_encoding::percent_decode_str;
use tokenmill_service::MediaOptions;
use tokenmill_text::JsonStats;

use crate::batch::fields::{read_fields, salvage_id};
pub use crate::batch::{Batch, BatchOptions, results_for};
pub use crate::commands::parse_only;

/// The input is a body, or a line of a batch. An id that is salvaged from a whole object is that object's.
pub fn json(input: &[u8]) -> bool {
    let counted = JsonStats::default().add_body(input).is_ok();
    salvage_id(input);
    let Ok(fields) = read_fields(input) else { return false };
    let id = fields.get("custom_id");
    let line = serde_json::to_vec(&fields).expect("values can be written");
    if let Some(id) = id.filter(|id| id.is_string()) {
        assert_eq!(&salvage_id(&line), id);
    }
    counted
}

/// What a `data:` or `file:` URL gives. Any other is not tried, nor is a path that may leave the parent of `folder`.
pub fn media(folder: &Path, url: &str, limit: usize) -> Option<Vec<u8>> {
    let (scheme, rest) = url.split_once(':')?;
    let path = percent_decode_str(rest.strip_prefix("//").unwrap_or(rest)).decode_utf8_lossy();
    let stays_near = folder.join(&*path).starts_with(folder) && path.matches("..").count() <= 1;
    let is_tried = scheme.eq_ignore_ascii_case("data") || (scheme.eq_ignore_ascii_case("file") && stays_near);
    let options = MediaOptions { folder: Some(folder.into()), ..Default::default() };
    is_tried.then(|| options.read(url, limit, None).ok())?
}
