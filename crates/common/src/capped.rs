//! Output that stops at a size.

use std::io;

/// Appends to `bytes`, and fails with [`io::ErrorKind::FileTooLarge`] rather than let them pass `most`.
pub struct Capped<'a> {
    pub bytes: &'a mut Vec<u8>,
    pub most: usize,
}

impl io::Write for Capped<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.bytes.len() + bytes.len() > self.most {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn it_fills_up_and_takes_no_more() {
    use io::Write;

    let mut bytes = b"a".to_vec();
    let mut capped = Capped { bytes: &mut bytes, most: 3 };
    assert_eq!([&b"bcd"[..], b"bc", b"d"].map(|piece| capped.write(piece).ok()), [None, Some(2), None]);
    assert_eq!(bytes, b"abc");
}
