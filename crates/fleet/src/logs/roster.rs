//! The engines that have been seen, and the calendar that their logs share.

use std::collections::HashMap;

use super::header::Origin;
use super::{Content, Reading};
use crate::clock::Time;

#[derive(Default)]
pub struct Roster {
    log: u32,
    engines: HashMap<Vec<u8>, u32>,
    hosts: HashMap<Vec<u8>, u32>,
    /// For each engine: its host, and the time of its latest figures.
    members: Vec<(u32, Option<Time>)>,
    key: Vec<u8>,
    first: Option<Time>,
    previous: Option<Time>,
}

impl Roster {
    pub fn next_log(&mut self) {
        self.log += 1;
        self.previous = self.first;
    }

    pub fn reading(&mut self, time: Time, origin: &Origin, content: Content) -> Reading {
        let time = self.previous.map_or(time, |previous| time.near(previous));
        (self.first, self.previous) = (self.first.or(Some(time)), Some(time));
        let engine = self.engine(origin);
        let latest = &mut self.members[engine as usize].1;
        let time = match content {
            Content::Figures(_) => *latest.insert(time),
            // The clock may have ticked between the two lines.
            Content::HitRate(_) => latest.filter(|latest| time.0 - latest.0 == 1).unwrap_or(time),
        };
        Reading { time, engine, content }
    }

    /// An address names a host in any log. Without one, each log is another host: every container has a pid 1.
    fn engine(&mut self, origin: &Origin) -> u32 {
        let (log, host) = if origin.ip.is_empty() { (self.log, origin.label) } else { (0, origin.ip) };
        self.key.clear();
        self.key.extend(log.to_le_bytes());
        self.key.extend_from_slice(host);
        let host_length = self.key.len();
        for part in origin.pids.into_iter().chain([origin.engine]) {
            self.key.push(b'\n');
            self.key.extend_from_slice(part);
        }
        if let Some(&known) = self.engines.get(&self.key) {
            return known;
        }
        let (engine, new_host) = (self.members.len() as u32, self.hosts.len() as u32);
        self.members.push((*self.hosts.entry(self.key[..host_length].to_vec()).or_insert(new_host), None));
        self.engines.insert(self.key.clone(), engine);
        engine
    }

    /// Of each engine.
    pub fn hosts(&self) -> impl Iterator<Item = u32> {
        self.members.iter().map(|member| member.0)
    }
}
