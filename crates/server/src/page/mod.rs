//! The live page: one document, which learns everything through the public routes.

use axum::http::header;
use axum::response::{Html, IntoResponse};
use tokenmill_service::random_hex;

pub const PATH: &str = "/";

const DOCUMENT: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
/// They share one scope, and each uses only those before it.
const SCRIPTS: &str = concat!(
    include_str!("common.js"),
    include_str!("metrics.js"),
    include_str!("charts.js"),
    include_str!("models.js"),
    include_str!("markdown.js"),
    include_str!("reply.js"),
    include_str!("attachments.js"),
    include_str!("chat.js"),
    include_str!("main.js"),
);

pub async fn show() -> impl IntoResponse {
    let nonce = random_hex() + &random_hex();
    // Trusted Types make the browser refuse to parse any string as markup.
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'self'; require-trusted-types-for 'script'"
    );
    let page = DOCUMENT
        .replace("<style></style>", &format!("<style nonce=\"{nonce}\">{STYLE}</style>"))
        .replace("<script></script>", &format!("<script type=\"module\" nonce=\"{nonce}\">{SCRIPTS}</script>"));
    ([(header::CONTENT_SECURITY_POLICY, policy), (header::CACHE_CONTROL, "no-store".into())], Html(page))
}
