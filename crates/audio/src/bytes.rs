//! Reading a file that may stop short.

use crate::AudioError;

pub fn require(file: &[u8], end: usize) -> Result<(), AudioError> {
    match end <= file.len() {
        true => Ok(()),
        false => Err(AudioError::CutOff(format!("the file has {} bytes and needs at least {end}", file.len()))),
    }
}

pub fn bytes_at<const N: usize>(file: &[u8], at: usize) -> Result<[u8; N], AudioError> {
    require(file, at + N).map(|()| std::array::from_fn(|i| file[at + i]))
}
