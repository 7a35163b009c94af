//! The routes. Each dialect reads its request into a job, and writes that job's output in its own shapes.

mod adapters;
mod call;
mod chat;
mod completions;
mod control;
mod generate;
mod logprobs;
mod messages;
mod openai;
mod openapi;
mod render;
mod reply;
mod responses;
mod routes;
mod status;
mod tokenize;

pub use call::REQUEST_ID;
pub use routes::{OPEN_PATHS, RouteName, Routes};
