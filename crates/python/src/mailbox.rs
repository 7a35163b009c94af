//! Tells Python that there is news through a socket, on which both `select` and asyncio can wait.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::task::Wake;

use tokenmill::StepRecord;
use tokenmill_common::lock;

pub struct Mailbox {
    reader: UnixStream,
    writer: UnixStream,
    steps: Mutex<Vec<StepRecord>>,
}

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok(Self { reader, writer, steps: Mutex::default() })
    }

    pub fn descriptor(&self) -> RawFd {
        self.reader.as_raw_fd()
    }

    pub fn ring(&self) {
        // It only fails when the socket is full, and so is ringing already.
        let _ = (&self.writer).write(&[0]);
    }

    /// Call it before looking for news, so that whatever comes later rings again.
    pub fn silence(&self) {
        while (&self.reader).read(&mut [0; 256]).is_ok_and(|count| count > 0) {}
    }

    pub fn post(&self, step: StepRecord) {
        lock(&self.steps).push(step);
        self.ring();
    }

    pub fn take_steps(&self) -> Vec<StepRecord> {
        std::mem::take(&mut lock(&self.steps))
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
