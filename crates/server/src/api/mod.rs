//! The routes. Each dialect reads its request into a job, and writes that job's output in its own shapes.

mod adapters;
mod agents;
pub mod audio;
mod call;
mod chat;
mod chat_batch;
mod completions;
mod control;
mod error;
mod events;
mod generate;
mod logprobs;
mod long;
mod messages;
mod openai;
mod openapi;
mod pooling;
mod render;
mod reply;
mod responses;
mod route;
mod routes;
mod sleep;
mod status;
mod target;
#[cfg(test)]
mod tests;
mod tinker;
mod tokenize;

pub use call::{Call, MAX_BODY_BYTES, REQUEST_ID, receive};
pub use error::error_response;
pub use route::Route;
pub use routes::{OPEN_PATHS, RouteName, Routes};
pub use target::Addressed;
