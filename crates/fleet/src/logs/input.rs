//! From a file's bytes to UTF-8.

use std::io::{self, Cursor, ErrorKind, Read};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

const CHUNK: usize = 128 << 10;
const OTHER_ARCHIVES: [(&[u8], &str); 4] =
    [(b"\x28\xb5\x2f\xfd", "zstdcat"), (b"\xfd7zX", "xzcat"), (b"BZh9", "bzcat"), (b"PK\x03\x04", "unzip -p")];

/// Reads on a thread of its own, so that a silent pipe cannot hold up Ctrl-C. An error is the last item.
pub fn chunks(log: impl Read + Send + 'static) -> Receiver<io::Result<Vec<u8>>> {
    let (sender, receiver) = sync_channel(4);
    std::thread::spawn(move || {
        if let Err(error) = send_all(log, &sender) {
            sender.send(Err(error)).ok();
        }
    });
    receiver
}

fn send_all(log: impl Read + 'static, sender: &SyncSender<io::Result<Vec<u8>>>) -> io::Result<()> {
    let mut text = decoded(log)?;
    let mut buffer = vec![0; CHUNK];
    loop {
        match text.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) if sender.send(Ok(buffer[..length].to_vec())).is_err() => return Ok(()),
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
    }
}

fn decoded(mut log: impl Read + 'static) -> io::Result<impl Read> {
    let mut magic = Vec::new();
    log.by_ref().take(4).read_to_end(&mut magic)?;
    if let Some((_, tool)) = OTHER_ARCHIVES.iter().find(|archive| archive.0 == magic) {
        return Err(io::Error::other(format!("it is compressed, and not with gzip: pipe it through `{tool}`")));
    }
    let is_gzip = magic.starts_with(b"\x1f\x8b");
    let whole = Cursor::new(magic).chain(log);
    let mut plain: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) };
    let mut opening = Vec::new();
    plain.by_ref().take(64).read_to_end(&mut opening)?;
    let plain = Cursor::new([missing_mark(&opening), &opening].concat()).chain(plain);
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build_with_buffer(plain, vec![0; CHUNK])
}

/// The byte-order mark that UTF-16 lacks, known by the zeros in every second byte.
fn missing_mark(opening: &[u8]) -> &'static [u8] {
    let has_zeros = |from| opening.iter().skip(from).step_by(2).filter(|&&byte| byte == 0).count() * 4 > opening.len();
    match (opening, has_zeros(0), has_zeros(1)) {
        ([0xff, 0xfe, ..] | [0xfe, 0xff, ..], ..) => b"",
        (_, false, true) => b"\xff\xfe",
        (_, true, false) => b"\xfe\xff",
        _ => b"",
    }
}
