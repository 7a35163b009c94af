//! Server-sent events, from bytes that arrive cut anywhere.

#[derive(Default)]
pub struct Events {
    line: Vec<u8>,
    data: Vec<u8>,
}

impl Events {
    /// Hands the data of each event that `bytes` completes to `take`.
    pub fn feed<E>(&mut self, bytes: &[u8], mut take: impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend_from_slice(piece);
            if !piece.ends_with(b"\n") {
                break;
            }
            if let Some(data) = self.line.strip_prefix(b"data:") {
                self.data.extend_from_slice(data);
            } else if self.line.trim_ascii().is_empty() {
                Some(self.data.trim_ascii()).filter(|data| !data.is_empty()).map_or(Ok(()), &mut take)?;
                self.data.clear();
            }
            self.line.clear();
        }
        Ok(())
    }

    /// How many bytes wait for their event's end.
    pub fn pending(&self) -> usize {
        self.line.len() + self.data.len()
    }
}

#[test]
fn events_are_the_same_wherever_the_bytes_are_cut() {
    let stream =
        ": ping\n\ndata: é\n\nevent: x\r\ndata:[1,\r\ndata:2]\r\n\r\n\ndata:\n\ndata: [DONE]\n\ndata: half".as_bytes();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let (mut events, mut found, mut rest) = (Events::default(), Vec::new(), stream);
        while !rest.is_empty() {
            let piece = rest.split_off(..random.usize(..=rest.len().min(12))).unwrap();
            events.feed(piece, |data| String::from_utf8(data.to_vec()).map(|data| found.push(data))).unwrap();
        }
        assert_eq!(found, ["é", "[1,\r\n2]", "[DONE]"]);
    }
}
