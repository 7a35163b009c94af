//! Drives the scheduler with a model whose "keys and values" are digests of the tokens so far, and which checks every
//! cache slot that a real model would read. So is each block of its recurrent state, if it has one.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use fastrand::Rng;
use tokenmill_scheduler::{
    BlockKey, CacheChange, CacheEntry, Config, ImageSpan, NO_BLOCK, Part, Schedule, Scheduler, SequenceId,
};

pub struct World {
    pub scheduler: Scheduler,
    /// What each slot of each block holds.
    pub cache: HashMap<(u32, usize), u64>,
    /// Each live sequence's salt and final length.
    pub live: BTreeMap<SequenceId, (Option<u8>, usize)>,
    /// Each sequence's images, and the position up to which the scheduler was told that they are encoded.
    images: HashMap<SequenceId, (Vec<ImageSpan>, usize)>,
    pub arrivals: u64,
    /// The batch that sequences join, if they do not each come alone.
    pub batch: Option<u64>,
    pub computed_tokens: usize,
    /// The source of drafts, if there are any.
    pub guesses: Option<Rng>,
    pub accepted_tokens: usize,
    /// Whether the next step is computed and then dropped.
    pub drops_step: bool,
    /// The tokens of the last sequence that ended.
    pub ended: Vec<u32>,
    pub disk: Option<Disk>,
}

/// It loses entries, and gives them back slowly.
pub struct Disk {
    pub rng: Rng,
    /// The slots of each entry's blocks.
    pub entries: HashMap<CacheEntry, Vec<u64>>,
    /// What each paused sequence still waits for, last first.
    pub imports: BTreeMap<SequenceId, Vec<CacheEntry>>,
    pub imported: usize,
    /// The keys and groups in the prefix cache, by the journal.
    pub indexed: HashSet<(BlockKey, usize)>,
}

impl World {
    fn import(&mut self, admitted: &[(SequenceId, usize)]) {
        let Self { disk: Some(disk), scheduler, cache, .. } = self else { return };
        let size = scheduler.config().block_size;
        for &(id, _) in admitted {
            scheduler.pause(id);
            let missing = scheduler.missing_entries(id);
            let mut wanted =
                scheduler.plan_import(id, |entry| missing.contains(&entry) && disk.entries.contains_key(&entry));
            wanted.reverse();
            disk.imports.insert(id, wanted);
        }
        disk.imports.retain(|&id, wanted| {
            if !scheduler.is_paused(id) {
                return false;
            }
            while let Some(entry) = wanted.pop() {
                let write = |blocks: &[u32]| {
                    let slots = blocks.iter().flat_map(|&block| (0..size).map(move |slot| (block, slot)));
                    let is_whole = disk.rng.u8(..40) > 0;
                    cache.extend(slots.zip(disk.entries[&entry].iter().map(|&value| value * u64::from(is_whole))));
                    is_whole
                };
                if !scheduler.import(id, entry, write) {
                    break;
                }
                disk.imported += 1;
                if disk.rng.u8(..4) == 0 {
                    return true;
                }
            }
            scheduler.resume(id);
            false
        });
    }

    fn export(&mut self) {
        let Self { disk: Some(disk), scheduler, cache, .. } = self else { return };
        let size = scheduler.config().block_size;
        for change in scheduler.take_changes() {
            match change {
                CacheChange::Cleared => disk.indexed.clear(),
                CacheChange::Evicted(key, group) => assert!(disk.indexed.remove(&(key, group))),
                CacheChange::Stored { entry, .. } => {
                    if let Part::Keys(group) = entry.part {
                        assert!(disk.indexed.insert((entry.key, group)));
                    }
                    if let Some(blocks) = scheduler.blocks_of(entry).filter(|_| disk.rng.u8(..20) > 0) {
                        let slots = blocks.iter().flat_map(|&block| (0..size).map(move |slot| (block, slot)));
                        disk.entries.insert(entry, slots.map(|slot| cache[&slot]).collect());
                    }
                }
            }
        }
        let is_cached =
            |&(key, group)| scheduler.blocks_of(CacheEntry { key, index: 0, part: Part::Keys(group) }).is_some();
        assert!(disk.indexed.iter().all(is_cached));
    }
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl World {
    pub fn new(config: Config) -> Self {
        Self {
            scheduler: Scheduler::new(config),
            cache: HashMap::new(),
            live: BTreeMap::new(),
            images: HashMap::new(),
            arrivals: 0,
            batch: None,
            computed_tokens: 0,
            guesses: None,
            accepted_tokens: 0,
            drops_step: false,
            ended: Vec::new(),
            disk: None,
        }
    }

    pub fn add(&mut self, prompt: Vec<u32>, final_len: usize, salt: Option<u8>, priority: i64) -> SequenceId {
        self.add_with_images((prompt, Vec::new()), final_len, salt, priority)
    }

    pub fn add_with_images(
        &mut self,
        (prompt, images): (Vec<u32>, Vec<ImageSpan>),
        final_len: usize,
        salt: Option<u8>,
        priority: i64,
    ) -> SequenceId {
        self.arrivals += 1;
        let id = SequenceId { priority, batch: self.batch.unwrap_or(self.arrivals), request: self.arrivals, sample: 0 };
        self.scheduler.add_with_images(id, prompt, images.clone(), salt.map(|salt| BlockKey::scope(&[&[salt]])));
        self.images.insert(id, (images, 0));
        self.live.insert(id, (salt, final_len));
        id
    }

    pub fn remove(&mut self, id: SequenceId) {
        self.ended = self.scheduler.sequence(id).tokens().to_vec();
        self.scheduler.remove(id);
        self.live.remove(&id);
    }

    /// Encodes each running sequence's next image.
    fn encode(&mut self) {
        for id in self.live.keys() {
            let (images, encoded) = self.images.get_mut(id).unwrap();
            if self.scheduler.is_running(*id) {
                *encoded = images.iter().map(|image| image.positions.end).find(|end| end > encoded).unwrap_or(*encoded);
                self.scheduler.set_encoded(*id, *encoded);
            }
        }
    }

    /// What a position's keys depend on besides its tokens.
    fn images_up_to(&self, id: SequenceId, position: usize) -> u64 {
        let seen = self.images[&id].0.iter().filter(|image| image.positions.start <= position);
        digest(Vec::from_iter(seen.map(|image| (image.positions.start, image.digest))))
    }

    pub fn step(&mut self, budget: f64) -> Schedule {
        self.encode();
        self.export();
        let schedule = self.scheduler.begin_schedule(budget);
        self.import(&schedule.admitted);
        let schedule = self.scheduler.finish_schedule(budget, schedule);
        let config = self.scheduler.config().clone();
        let tokens = schedule.scheduled.iter().map(|seq| seq.1.len()).sum::<usize>();
        assert!(tokens <= config.max_step_tokens + config.whole_image_tokens);
        for (id, _) in &schedule.admitted {
            self.images.get_mut(id).unwrap().1 = 0;
        }
        for (id, chunk) in &schedule.scheduled {
            let (images, encoded) = &self.images[id];
            let overlaps = |image: &&Range<usize>| image.start < chunk.end && chunk.start < image.end;
            for image in images.iter().map(|image| &image.positions).filter(overlaps) {
                assert!(image.end <= *encoded, "{image:?} is read in {chunk:?} before it is encoded");
                assert!(config.whole_image_tokens == 0 || chunk.start <= image.start && image.end <= chunk.end);
            }
        }
        assert!(self.scheduler.running() <= config.max_sequences);
        assert!(self.disk.is_some() || schedule.admitted.iter().all(|(id, _)| !schedule.preempted.contains(id)));

        for sequence in self.live.keys().map(|&id| self.scheduler.sequence(id)) {
            let needed = sequence.tokens().len().div_ceil(config.block_size);
            assert!(sequence.tables()[0].len() <= needed, "lookahead blocks have outlived their step");
        }

        let drafts: Vec<_> = schedule.scheduled.iter().map(|(id, positions)| self.draft(*id, positions.end)).collect();
        let owners = self.owners();
        for ((id, positions), draft) in schedule.scheduled.iter().zip(&drafts) {
            let (sequence, (salt, _)) = (self.scheduler.sequence(*id), self.live[id]);
            let (tokens, positions) =
                ([sequence.tokens(), draft].concat(), positions.start..positions.end + draft.len());
            for (group, (table, window)) in sequence.tables().iter().zip(&config.windows).enumerate() {
                let slot = |position: usize| (table[position / config.block_size], position % config.block_size);
                let images = Vec::from_iter((0..positions.end).map(|position| self.images_up_to(*id, position)));
                let content = |position: usize| digest((salt, group, &tokens[..=position], images[position]));
                for position in positions.clone() {
                    assert_eq!(owners[&slot(position).0], 1, "a shared block is written");
                    self.cache.insert(slot(position), content(position));
                }
                for position in window.map_or(0, |window| (positions.start + 1).saturating_sub(window))..positions.end {
                    assert_eq!(self.cache.get(&slot(position)), Some(&content(position)), "a wrong key is read");
                }
            }
        }
        for ((id, positions), draft) in schedule.scheduled.iter().zip(&drafts) {
            let tokens = [self.scheduler.sequence(*id).tokens(), draft].concat();
            self.scan(*id, &tokens, positions.start..positions.end + draft.len(), &owners);
        }
        if std::mem::take(&mut self.drops_step) {
            return schedule;
        }
        for ((id, positions), draft) in schedule.scheduled.iter().zip(&drafts) {
            self.computed_tokens += positions.len();
            self.record(*id, positions.end, draft);
        }
        schedule
    }

    /// Writes a chunk's states over their blocks, and checks the one that it reads.
    fn scan(&mut self, id: SequenceId, tokens: &[u32], positions: Range<usize>, owners: &HashMap<u32, usize>) {
        let Config { block_size, state_blocks, .. } = *self.scheduler.config();
        let salt = self.live[&id].0;
        let images = Vec::from_iter((0..positions.end).map(|position| self.images_up_to(id, position)));
        let content = |count: usize, part: usize| digest(("state", salt, part, &tokens[..count], images[count - 1]));
        let states = self.scheduler.states(id, positions.clone());
        assert_eq!(states.outputs.last().map(|output| output.0), (state_blocks > 0).then_some(positions.end));
        assert!(states.outputs.is_sorted_by(|a, b| a.0 < b.0));
        for (count, blocks) in &states.outputs {
            assert_eq!(blocks.len(), state_blocks);
            for (part, &block) in blocks.iter().enumerate() {
                assert_eq!(owners[&block], 1, "a shared block is written");
                self.cache.extend((0..block_size).map(|slot| ((block, slot), content(*count, part))));
            }
        }
        assert_eq!(states.initial.len(), if positions.start == 0 { 0 } else { state_blocks });
        for (part, &block) in states.initial.iter().enumerate() {
            for slot in 0..block_size {
                assert_eq!(self.cache[&(block, slot)], content(positions.start, part), "a wrong state is read");
            }
        }
    }

    /// How many sequences hold each block.
    fn owners(&self) -> HashMap<u32, usize> {
        let mut owners = HashMap::<u32, usize>::new();
        let tables = self.live.keys().flat_map(|&id| self.scheduler.sequence(id).tables().iter().flatten());
        tables.filter(|&&block| block != NO_BLOCK).for_each(|&block| *owners.entry(block).or_default() += 1);
        for &id in self.live.keys() {
            let states = self.scheduler.states(id, 0..usize::MAX);
            for block in states.outputs.into_iter().flat_map(|output| output.1).chain(states.initial) {
                *owners.entry(block).or_default() += 1;
            }
        }
        let has_pins = self.live.keys().any(|&id| self.scheduler.is_paused(id));
        assert!(has_pins || owners.len() == self.scheduler.used_blocks(), "a block has leaked");
        assert!(owners.keys().all(|&block| (block as usize) < self.scheduler.config().blocks));
        owners
    }

    /// Random guesses, half of them right, for a sequence that is computed up to its `end`.
    fn draft(&mut self, id: SequenceId, end: usize) -> Vec<u32> {
        let Some(rng) = self.guesses.as_mut().filter(|_| end == self.scheduler.sequence(id).tokens().len()) else {
            return Vec::new();
        };
        (0..self.scheduler.reserve_lookahead(id, rng.usize(..12))).map(|_| rng.u32(..2)).collect()
    }

    /// Draws the token after `end` if there is none yet, and another for each right guess.
    fn record(&mut self, id: SequenceId, end: usize, draft: &[u32]) {
        if end < self.scheduler.sequence(id).tokens().len() {
            return self.scheduler.advance(id, end, &[]);
        }
        for computed in end.. {
            let next = (digest(self.scheduler.sequence(id).tokens()) % 2) as u32;
            self.scheduler.advance(id, computed, &[next]);
            if computed + 1 == self.live[&id].1 {
                return self.remove(id);
            }
            if draft.get(computed - end) != Some(&next) {
                return;
            }
            self.accepted_tokens += 1;
        }
    }

    /// Runs a sequence alone. Returns how many tokens came from the cache, and all but its last token.
    pub fn run(&mut self, prompt: Vec<u32>, generated: usize) -> (usize, Vec<u32>) {
        self.add(prompt.clone(), prompt.len() + generated, Some(0), 0);
        let cached = self.step(99.0).admitted[0].1;
        self.drain(99.0);
        (cached, self.ended[..self.ended.len() - 1].to_vec())
    }

    pub fn drain(&mut self, budget: f64) {
        for _ in 0..100_000 {
            if self.live.is_empty() {
                return assert_eq!(self.scheduler.used_blocks(), 0);
            }
            self.step(budget);
        }
        panic!("{} sequences never finish", self.live.len());
    }
}
