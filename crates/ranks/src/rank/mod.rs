//! A rank's life: it carries out the engine's commands, in step with the other ranks.

mod affinity;
mod state;

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

pub use affinity::RankAffinity;
use anyhow::Result;
use bytemuck::cast_slice;
use tokenmill_backend::Backend;
use tokenmill_model::{Device, DeviceMemory};

use self::state::RankState;
use crate::Group;
use crate::protocol::{Command, Outcome, RowKind, decode, encode, receive, send};

/// What a rank computes on. It is displayed as a name for people.
pub trait Hardware: std::fmt::Display {
    type Backend: Backend;

    /// One that will load about `bytes`. They can all use each other's weights.
    fn backend(&self, bytes: usize) -> Result<Self::Backend>;
    /// This rank's part of its device's memory, or else of the host's.
    fn memory(&self) -> Result<DeviceMemory>;
    /// `None` for a CPU.
    fn device(&self) -> Option<&dyn Device> {
        None
    }
}

/// Returns when the engine hangs up. The first rank has the connection to it, and the others `None`.
///
/// An error in `hardware` is reported to the engine. After any other error or a panic the process must end, since the
/// other ranks wait for it.
pub fn serve<H: Hardware>(group: Arc<dyn Group>, engine: Option<UnixStream>, hardware: Result<H>) -> Result<()> {
    assert_eq!(engine.is_some(), group.rank() == 0, "the first rank talks to the engine");
    let mut state = hardware.map(|hardware| RankState::new(group.clone(), hardware));
    // If the engine has gone, the next read says so.
    let answer = |pieces: &[&[u8]]| {
        if let Some(engine) = &engine {
            let _ = send(engine, pieces);
        }
    };
    let mut message = Vec::new();
    loop {
        if engine.as_ref().is_some_and(|engine| receive(engine, &mut message).is_err()) {
            message = Vec::new();
        }
        group.broadcast_message(&mut message);
        if message.is_empty() {
            return Ok(());
        }
        // An adapter makes a long message, whose memory is not worth keeping.
        match (decode(&std::mem::take(&mut message)), &mut state) {
            (Command::Query(query), state) => {
                let outcome = match state {
                    Ok(state) => state.answer(query).map_err(|error| format!("{error:#}")),
                    Err(error) => Outcome::Err(format!("{error:#}")),
                };
                answer(&[&encode(&group.exchange(&encode(&outcome)))]);
            }
            (Command::Submit { decoder, chunks, records_experts }, Ok(state)) => {
                let mut step = state.step(&chunks);
                step.records_experts = records_experts;
                state.decoder(decoder).submit(&step)?;
            }
            (Command::Wait { decoder }, Ok(state)) => {
                let finite = state.decoder(decoder).wait()?;
                state.check()?;
                answer(&[&encode(&finite)]);
            }
            (Command::RoutedExperts { decoder }, Ok(state)) => {
                answer(&[&encode(&state.decoder(decoder).routed_experts()?)]);
            }
            (Command::Sample { decoder, rows, batch }, Ok(state)) => {
                let decoder = state.decoder(decoder);
                decoder.start_sampling(&rows, &batch)?;
                let sampled = decoder.finish_sampling()?;
                state.check()?;
                answer(&[&encode(&sampled)]);
            }
            (Command::Read { decoder, kind, rows }, Ok(state)) => {
                let decoder = state.decoder(decoder);
                let rows = match kind {
                    RowKind::Logits => decoder.logits(&rows)?,
                    RowKind::Hidden => decoder.hidden(&rows)?,
                    RowKind::SampledLogits => decoder.sampled_logits(&rows)?,
                };
                answer(&Vec::from_iter(rows.into_iter().map(cast_slice)));
            }
            (Command::ReleaseAdapters { decoder }, Ok(state)) => state.decoder(decoder).release_adapters(),
            (Command::Drop(id), Ok(state)) => state.remove(id),
            (Command::Trim, Ok(state)) => state.trim(),
            (_, Err(_)) => unreachable!("an engine starts with a query, and stops if it fails"),
        }
    }
}

/// Returns when the other end has closed `socket`, and reads nothing from it.
#[allow(unsafe_code)]
pub fn await_hang_up(socket: &UnixStream) {
    let mut watched = libc::pollfd { fd: socket.as_raw_fd(), events: libc::POLLRDHUP, revents: 0 };
    // SAFETY: it points to one entry, whose descriptor is open. Only a signal makes it fail.
    while unsafe { libc::poll(&mut watched, 1, -1) } < 0 {}
}
