//! Times as vLLM's logs have them: `MM-DD HH:MM:SS`, with no year and no zone.

use std::time::Duration;

use anyhow::{Result, ensure};

const DAY: i64 = 86_400;
/// With no year to go by, each has a 29 February. Windows never span midnight, so the spare day is never in one.
const MONTH_STARTS: [i64; 13] = [0, 31, 60, 91, 121, 152, 182, 213, 244, 274, 305, 335, 366];
const YEAR: i64 = 366 * DAY;

/// Seconds from the start of some year.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(pub i64);

impl Time {
    pub const WIDTH: usize = "MM-DD HH:MM:SS".len();

    /// Also takes ISO 8601's `T` in place of the space.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let &[_, _, b'-', _, _, b' ' | b'T', _, _, b':', _, _, b':', _, _] = text else { return None };
        let digit = |at: usize| text[at].is_ascii_digit().then(|| i64::from(text[at] - b'0'));
        let pair = |at: usize| Some(digit(at)? * 10 + digit(at + 1)?);
        Self::new([pair(0)?, pair(3)?, pair(6)?, pair(9)?, pair(12)?])
    }

    pub fn new([month, day, hour, minute, second]: [i64; 5]) -> Option<Self> {
        let days = *MONTH_STARTS.get(usize::try_from(month - 1).ok()?)?..*MONTH_STARTS.get(month as usize)?;
        let day = days.start + day - 1;
        (days.contains(&day) && hour < 24 && minute < 60 && second < 60)
            .then_some(Self(day * DAY + hour * 3600 + minute * 60 + second))
    }

    /// In the year that makes it follow `previous` best. Logs mostly go forward, but a line may come late and
    /// files may be joined in any order.
    pub fn near(self, previous: Self) -> Self {
        const FURTHEST_BACK: i64 = 120 * DAY;
        Self(previous.0 + (self.0 - previous.0 + FURTHEST_BACK).rem_euclid(YEAR) - FURTHEST_BACK)
    }

    pub fn text(self) -> [u8; Self::WIDTH] {
        let (day, second) = (self.0.rem_euclid(YEAR) / DAY, self.0.rem_euclid(DAY));
        let month = MONTH_STARTS.partition_point(|&start| start <= day);
        let parts = [month as i64, day - MONTH_STARTS[month - 1] + 1, second / 3600, second / 60 % 60, second % 60];
        let mut text = *b"00-00 00:00:00";
        for (digits, part) in text.chunks_mut(3).zip(parts) {
            (digits[0], digits[1]) = (b'0' + (part / 10) as u8, b'0' + (part % 10) as u8);
        }
        text
    }
}

/// The time that a row covers.
#[derive(Clone, Copy, Debug)]
pub struct Window(i64);

impl Window {
    pub fn new(length: Duration) -> Result<Self> {
        ensure!(
            length.subsec_nanos() == 0 && (1..=DAY as u64).contains(&length.as_secs()),
            "a window is a whole number of seconds, from 1s to 24h"
        );
        Ok(Self(length.as_secs() as i64))
    }

    pub fn length(self) -> Duration {
        Duration::from_secs(self.0 as u64)
    }

    /// Windows are counted from midnight.
    pub(crate) fn start(self, time: Time) -> Time {
        Time(time.0 - time.0.rem_euclid(DAY) % self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_date_of_a_leap_year_comes_back_in_any_year_and_no_other_is_read() {
        let mut read = 0;
        for (month, day) in (0..20).flat_map(|month| (0..40).map(move |day| (month, day))) {
            let text = format!("{month:02}-{day:02} 23:07:59");
            let time = Time::parse(text.as_bytes());
            assert_eq!(time.is_some(), jiff::civil::Date::new(2024, month, day).is_ok(), "{text}");
            for years in time.iter().flat_map(|_| -1..2) {
                assert_eq!(Time(time.unwrap().0 + years * YEAR).text(), text.as_bytes());
                read += 1;
            }
        }
        assert_eq!(read, 3 * 366);
        assert_eq!(
            ["01-01 24:00:00", "01-01 00:60:00", "01-01 00:0x:00"].map(|t| Time::parse(t.as_bytes())),
            [None; 3]
        );
    }
}
