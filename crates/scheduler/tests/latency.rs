//! How many steps a prompt waits for others.

use std::collections::BTreeMap;

use fastrand::Rng;
use tokenmill_scheduler::{Config, Scheduler, SequenceId};

/// Sequences that end with their prompts.
struct Traffic {
    scheduler: Scheduler,
    budget: f64,
    arrivals: u64,
    steps: usize,
    /// The step that each prompt ended in.
    ended: BTreeMap<SequenceId, usize>,
}

impl Traffic {
    fn new(budget: f64, max_step_tokens: usize) -> Self {
        let config = Config {
            block_size: 16,
            blocks: 10_000,
            windows: vec![None],
            state_blocks: 0,
            snapshot_interval: 1,
            max_sequences: 32,
            max_step_tokens,
            whole_image_tokens: 0,
            key_work: 0.0,
        };
        Self { scheduler: Scheduler::new(config), budget, arrivals: 0, steps: 0, ended: BTreeMap::new() }
    }

    fn add(&mut self, len: usize, priority: i64) -> SequenceId {
        self.arrivals += 1;
        let id = SequenceId { priority, batch: self.arrivals, request: self.arrivals, sample: 0 };
        self.scheduler.add(id, vec![1; len], None);
        id
    }

    fn step(&mut self) {
        self.steps += 1;
        for (id, positions) in self.scheduler.schedule(self.budget).scheduled {
            self.scheduler.advance(id, positions.end, &[]);
            if positions.end == self.scheduler.sequence(id).tokens().len() {
                self.scheduler.remove(id);
                self.ended.insert(id, self.steps);
            }
        }
    }

    /// The steps from now until `id` has ended, with `meanwhile` before each.
    fn steps_until(&mut self, id: SequenceId, mut meanwhile: impl FnMut(&mut Self)) -> usize {
        let began = self.steps;
        while !self.ended.contains_key(&id) {
            assert!(self.steps < began + 5000, "{id:?} starves");
            meanwhile(self);
            self.step();
        }
        self.ended[&id] - began
    }
}

#[test]
fn a_long_prompt_gets_half_of_each_step_however_many_short_ones_come() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let budget = rng.usize(32..400);
        let step_tokens = rng.usize(32..400);
        let mut traffic = Traffic::new(budget as f64, step_tokens);
        let short = rng.usize(2..200);
        let keep_busy = |traffic: &mut Traffic| {
            while traffic.scheduler.running() + traffic.scheduler.waiting() < 16 {
                traffic.add(short, 0);
            }
        };
        for _ in 0..10 {
            keep_busy(&mut traffic);
            traffic.step();
        }
        let long = traffic.add(1000, 0);
        let most = (16 * short + 1000).div_ceil(budget.min(step_tokens - 15) / 2);
        assert!(traffic.steps_until(long, keep_busy) <= most, "seed {seed}");
    }
}

#[test]
fn a_much_shorter_prompt_runs_at_half_speed_beside_a_long_one_and_the_shortest_first() {
    let mut traffic = Traffic::new(32.0, 512);
    let long = traffic.add(3200, 0);
    traffic.step();
    let medium = traffic.add(480, 0);
    traffic.step();
    let short = traffic.add(96, 0);
    assert_eq!(traffic.steps_until(short, |_| ()), 6);
    assert_eq!(traffic.steps_until(medium, |_| ()), 29);
    traffic.steps_until(long, |_| ());
    assert_eq!(traffic.steps, (3200 + 480 + 96) / 32, "no step had work to spare");
}

#[test]
fn a_prompt_that_cannot_overtake_does_not_stop_the_next() {
    // One does not fit the cache, and the other is less urgent.
    for (long, stuck, priority) in [(150_000, 20_000, 0), (3200, 100, 1)] {
        let mut traffic = Traffic::new(32.0, 512);
        traffic.add(long, 0);
        traffic.add(stuck, priority);
        traffic.step();
        let short = traffic.add(480, 0);
        assert_eq!(traffic.steps_until(short, |_| ()), 30);
    }
}

#[test]
fn a_prompt_runs_at_half_speed_beside_a_request_with_many_like_it() {
    for len in [320, 640] {
        let mut traffic = Traffic::new(32.0, 512);
        for request in 100..108 {
            traffic.scheduler.add(SequenceId { priority: 0, batch: 100, request, sample: 0 }, vec![1; 512], None);
        }
        traffic.step();
        let single = traffic.add(len, 0);
        assert!(traffic.steps_until(single, |_| ()).abs_diff(len / 16) <= 1);
    }
}

#[test]
fn a_preempted_sequence_does_not_return_to_be_preempted_at_once() {
    let mut traffic = Traffic::new(1000.0, 1000);
    traffic.scheduler.set_blocks(40);
    let [first, small, last] = [256, 16, 320].map(|len| traffic.add(len, 0));
    let decode = |scheduler: &mut Scheduler| {
        let schedule = scheduler.schedule(1000.0);
        for (id, positions) in schedule.scheduled {
            scheduler.advance(id, positions.end, &[1]);
        }
        schedule.preempted
    };
    let scheduler = &mut traffic.scheduler;
    assert_eq!((0..20).flat_map(|_| decode(scheduler)).collect::<Vec<_>>(), [last]);
    scheduler.remove(small);
    assert_eq!(40 - scheduler.used_blocks(), scheduler.config().blocks_for(scheduler.sequence(last).tokens().len()));
    assert!((0..50).all(|_| decode(scheduler).is_empty()));
    scheduler.remove(first);
    decode(scheduler);
    assert!(scheduler.is_running(last));
}

#[test]
fn prompts_of_like_length_run_in_order() {
    let mut traffic = Traffic::new(100.0, 512);
    let ids = [1000, 600, 1000, 700].map(|len| traffic.add(len, 0));
    assert_eq!(ids.map(|id| traffic.steps_until(id, |_| ())), [10, 6, 10, 7]);
}

#[test]
fn an_urgent_prompt_takes_whole_steps_from_one_that_has_begun() {
    let mut traffic = Traffic::new(32.0, 512);
    traffic.add(640, 0);
    traffic.add(100, 0);
    traffic.step();
    let urgent = traffic.add(3200, -1);
    assert_eq!(traffic.steps_until(urgent, |_| ()), 100);
}

#[test]
fn the_base_model_does_not_wait_for_an_adapters_slot() {
    let mut traffic = Traffic::new(32.0, 512);
    traffic.scheduler.cap_adapters(1);
    for (count, len, adapter) in [(1, 3200, 1), (500, 8, 2)] {
        for _ in 0..count {
            let id = traffic.add(len, 0);
            traffic.scheduler.set_adapter(id, Some(adapter));
        }
    }
    let base = traffic.add(8, 0);
    assert_eq!(traffic.steps_until(base, |_| ()), 1);
}
