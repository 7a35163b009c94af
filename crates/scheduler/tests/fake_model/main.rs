//! The scheduler's promises, checked on a fake model.

mod world;

use std::collections::{BTreeMap, HashSet};

use fastrand::Rng;
use tokenmill_scheduler::{BlockKey, Config, ImageSpan, Schedule, Scheduler, SequenceId};

use self::world::{Disk, World};

const LONGEST_IMAGE: usize = 17;

fn plain_config() -> Config {
    Config {
        block_size: 4,
        blocks: 1000,
        windows: vec![None],
        state_blocks: 0,
        snapshot_interval: 1,
        max_sequences: 16,
        max_step_tokens: 512,
        whole_image_tokens: 0,
        key_work: 0.0,
    }
}

fn recurrent_config() -> Config {
    Config { block_size: 16, state_blocks: 5, snapshot_interval: 20, ..plain_config() }
}

fn random_config(rng: &mut Rng, is_recurrent: bool) -> Config {
    let windows = (0..rng.usize(1..4)).map(|_| rng.bool().then(|| rng.usize(1..20))).collect();
    let mut config = Config {
        block_size: rng.usize(1..9),
        blocks: 0,
        windows,
        max_sequences: rng.usize(1..9),
        max_step_tokens: rng.usize(1..40),
        key_work: rng.f64() / 20.0,
        ..plain_config()
    };
    if is_recurrent {
        config.state_blocks = rng.usize(1..12);
        config.snapshot_interval = rng.usize(1..9);
    } else if rng.bool() {
        config.whole_image_tokens = LONGEST_IMAGE;
    }
    config.blocks = config.blocks_for(60) + [0, 3, 20, 300][rng.usize(..4)];
    assert_eq!(config.longest_sequence(60), 60);
    config
}

/// Mostly one of a few stems, so that prefixes are shared.
fn add_random(world: &mut World, rng: &mut Rng, priority: i64) -> SequenceId {
    let (stem, len) = (rng.u32(..3), rng.usize(1..40));
    let prompt = (0..len).map(|_| if rng.u8(..30) == 0 { 9 } else { stem }).collect();
    let places = [2..5, 9..9 + LONGEST_IMAGE, 30..31].into_iter().filter(|positions| stem == 0 && positions.end <= len);
    let images = places.map(|positions| ImageSpan { positions, digest: [u8::from(rng.u8(..5) == 0); 32] }).collect();
    world.add_with_images(
        (prompt, images),
        len + rng.usize(1..22),
        [None, Some(0), Some(0), Some(1)][rng.usize(..4)],
        priority,
    )
}

#[test]
fn random_traffic_reads_the_right_keys_and_leaks_nothing() {
    random_traffic(false);
}

#[test]
fn random_traffic_reads_the_right_states_and_leaks_nothing() {
    random_traffic(true);
}

fn random_traffic(is_recurrent: bool) {
    let (mut preemptions, mut reused, mut accepted, mut imported) = (0, 0, 0, 0);
    for seed in 0..if is_recurrent { 200 } else { 400 } {
        let mut rng = Rng::with_seed(seed);
        let mut world = World::new(random_config(&mut rng, is_recurrent));
        world.guesses = (seed % 2 == 1).then(|| rng.fork());
        if seed % 7 < 3 {
            let (entries, imports, indexed) = Default::default();
            world.disk = Some(Disk { rng: Rng::with_seed(seed), entries, imports, imported: 0, indexed });
            world.scheduler.keep_journal();
        }
        if seed % 5 == 0 {
            world.scheduler.cap_idle_cache(rng.usize(..30));
        }
        for _ in 0..150 {
            match rng.u8(..40) {
                0..6 => {
                    let priority = rng.i64(0..2);
                    world.batch = (seed % 3 == 0 && rng.u8(..4) > 0).then(|| u64::MAX - priority as u64);
                    let id = add_random(&mut world, &mut rng, priority);
                    world.scheduler.limit_reuse(id, [usize::MAX, rng.usize(..20)][rng.usize(..2)]);
                }
                6..8 => rng.choice(world.live.keys().copied()).into_iter().for_each(|id| world.remove(id)),
                8 => world.scheduler.reset_prefix_cache(),
                9..12 => world.drops_step = is_recurrent,
                _ => {}
            }
            let schedule = world.step(rng.f64() * 50.0);
            preemptions += schedule.preempted.len();
            reused += schedule.admitted.iter().map(|admitted| admitted.1).sum::<usize>();
        }
        world.drain(20.0);
        accepted += world.accepted_tokens;
        imported += world.disk.map_or(0, |disk| disk.imported);
    }
    assert!(imported > 1000, "{imported} imported entries");
    assert!(accepted > 1000, "{accepted} accepted tokens");
    assert!(preemptions > 100 && reused > 1000, "{preemptions} preemptions and {reused} cached tokens");
}

#[test]
fn nothing_starves_while_newcomers_keep_the_queue_full() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let mut world = World::new(random_config(&mut rng, seed >= 100));
        let mut early: HashSet<_> = (0..6).map(|_| add_random(&mut world, &mut rng, 0)).collect();
        early.insert(world.add((0..59).collect(), 60, Some(0), 0));
        for _ in 0..1000 {
            while world.scheduler.waiting() < 4 {
                world.add(vec![rng.u32(..), 1], 2 + rng.usize(1..9), Some(0), 0);
            }
            world.step(12.0);
            early.retain(|id| world.live.contains_key(id));
            if early.is_empty() {
                break;
            }
        }
        assert!(early.is_empty(), "seed {seed}");
    }
}

#[test]
fn a_common_prefix_is_computed_once_and_outlives_its_leader() {
    for cancel_leader in [false, true] {
        let mut world = World::new(plain_config());
        let ids: Vec<_> = (0..8).map(|own| world.add((0..100).chain([own]).collect(), 102, Some(0), 0)).collect();
        world.step(40.0);
        if cancel_leader {
            world.remove(ids[0]);
        }
        world.drain(40.0);
        assert_eq!(world.computed_tokens, if cancel_leader { 107 } else { 108 });
    }
}

#[test]
fn a_capped_cache_stops_growing_and_keeps_a_prefix_that_is_in_demand() {
    let mut world = World::new(plain_config());
    world.scheduler.cap_idle_cache(40);
    // A reset keeps the cap.
    world.scheduler.reset_prefix_cache();
    for own in 100..200 {
        world.add((0..20).chain([own; 9]).collect(), 30, Some(0), 0);
        world.drain(99.0);
    }
    assert_eq!(world.computed_tokens, 20 + 100 * 9);
    let touched: HashSet<_> = world.cache.keys().map(|slot| slot.0).collect();
    assert!(touched.len() <= 10 + 8, "{} blocks", touched.len());
}

#[test]
fn streams_and_short_prompts_go_on_during_a_long_prompt() {
    let mut world = World::new(Config { key_work: 0.002, ..plain_config() });
    let stream = world.add(vec![1], 500, None, 0);
    let long = world.add(vec![2; 1000], 1001, None, 0);
    let len_of =
        |schedule: &Schedule, id| schedule.scheduled.iter().find(|seq| seq.0 == id).map_or(0, |seq| seq.1.len());
    let mut chunks = Vec::new();
    while world.live.contains_key(&long) {
        let short = world.add(vec![3; 10], 11, None, 0);
        let schedule = world.step(60.0);
        assert_eq!((len_of(&schedule, stream), len_of(&schedule, short)), (1, 10));
        chunks.push(len_of(&schedule, long));
    }
    // A token at depth 1,000 is three times the work.
    assert_eq!((chunks[0], chunks[chunks.len() - 2]), (47, 16));
}

#[test]
fn a_window_holds_few_blocks_however_long_the_sequence() {
    let config = Config { windows: vec![Some(8)], max_step_tokens: 8, blocks: 5, ..plain_config() };
    assert_eq!(config.longest_sequence(1000), 1000);
    let mut world = World::new(config);
    world.add((0..300).collect(), 400, Some(0), 0);
    world.drain(100.0);
    assert_eq!(world.computed_tokens, 399);
}

#[test]
fn the_windows_that_a_long_prompt_leaves_behind_do_not_flush_a_chat() {
    let windows = vec![None, Some(8), Some(8), Some(8), Some(8)];
    let mut world = World::new(Config { windows, blocks: 400, max_step_tokens: 16, ..plain_config() });
    let (_, chat) = world.run((0..100).collect(), 20);
    world.run((1000..1500).collect(), 1);
    assert_eq!(world.run([&chat[..], &[7; 9]].concat(), 1).0, 116);
    assert_eq!(world.run((0..94).chain([7; 9]).collect(), 1).0, 92);
    // The first that parts elsewhere starts at the window that was kept at an interval, and leaves one for the next.
    let mut cached = Vec::new();
    for own in [8, 9] {
        cached.push(world.run((0..76).chain([own; 40]).collect(), 1).0);
        world.run((1000 * own..1000 * own + 200).collect(), 1);
    }
    assert_eq!(cached, [64, 76]);
}

#[test]
fn small_requests_pass_one_that_waits_for_memory_and_do_not_starve_it() {
    let mut world = World::new(Config { blocks: 100, ..plain_config() });
    let first = world.add(vec![1; 100], 160, None, 0);
    world.step(999.0);
    let large = world.add(vec![2; 390], 391, None, 0);
    let talkative = world.add(vec![4; 4], 300, None, 0);
    while world.live.contains_key(&first) {
        let small = world.add(vec![3; 4], 12, None, 0);
        assert!(world.step(999.0).scheduled.contains(&(small, 0..4)));
    }
    let schedule = world.step(999.0);
    assert!(schedule.admitted == [(large, 0)] && schedule.preempted.contains(&talkative));
    world.drain(999.0);
}

#[test]
fn requests_that_pass_leave_the_blocked_one_its_cached_prefix() {
    let mut world = World::new(Config { blocks: 100, ..plain_config() });
    world.run(vec![2; 240], 1);
    let first = world.add(vec![1; 100], 120, None, 0);
    world.step(999.0);
    let large = world.add(vec![2; 390], 391, Some(0), 0);
    for own in 10..30 {
        world.add(vec![own; 20], 40, None, 0);
    }
    while world.live.contains_key(&first) {
        world.step(999.0);
    }
    let (admitted, cached) = world.step(999.0).admitted[0];
    assert!(admitted == large && cached >= 200, "{cached}");
}

#[test]
fn an_urgent_prompt_does_not_wait_for_a_less_urgent_one_with_its_prefix() {
    let mut world = World::new(plain_config());
    world.add((0..100).collect(), 101, Some(0), 10);
    world.step(20.0);
    world.add(vec![7; 500], 501, Some(0), 0);
    world.step(20.0);
    let urgent = world.add((0..101).collect(), 102, Some(0), -10);
    assert_eq!(world.step(20.0).admitted, [(urgent, 20)]);
}

#[test]
fn lookahead_takes_only_free_blocks_and_gives_them_back() {
    let mut world = World::new(Config { blocks: 5, ..plain_config() });
    let [first, second] = [world.add(vec![1; 3], 8, None, 0), world.add(vec![2; 4], 8, None, 0)];
    world.scheduler.schedule(99.0);
    assert_eq!([first, second].map(|id| world.scheduler.reserve_lookahead(id, 99)), [13, 0]);
    world.scheduler.advance(first, 3, &[0]);
    world.scheduler.advance(second, 4, &[0]);

    let schedule = world.scheduler.schedule(99.0);
    assert_eq!((schedule.scheduled, schedule.preempted), (vec![(first, 3..4), (second, 4..5)], vec![]));
    assert_eq!(world.scheduler.used_blocks(), 3);
}

#[test]
fn a_computed_sequence_rests_until_it_is_lengthened() {
    let (mut scheduler, id) =
        (Scheduler::new(plain_config()), SequenceId { priority: 0, batch: 0, request: 0, sample: 0 });
    scheduler.add(id, vec![1; 2], None);
    scheduler.append(id, &[2]);
    assert_eq!(scheduler.schedule(99.0).scheduled, [(id, 0..3)]);
    scheduler.advance(id, 3, &[]);
    assert_eq!(scheduler.schedule(99.0).scheduled, []);
    scheduler.append(id, &[3, 4]);
    assert_eq!(scheduler.schedule(99.0).scheduled, [(id, 3..5)]);
}

#[test]
fn the_lowest_rank_is_preempted() {
    let mut world = World::new(Config { blocks: 6, ..plain_config() });
    let humble = world.add(vec![1; 8], 20, None, 5);
    world.add(vec![2; 8], 20, None, 0);
    let victims = std::iter::repeat_with(|| world.step(99.0).preempted).take(20).find(|victims| !victims.is_empty());
    assert_eq!(victims, Some(vec![humble]));
}

#[test]
fn a_large_batch_yields_at_once_and_then_takes_back_all_that_is_free() {
    // The first is short of sequences, and the second of blocks.
    for blocks in [1000, 120] {
        let mut world = World::new(Config { blocks, ..plain_config() });
        world.batch = Some(0);
        (0..200).for_each(|own| _ = world.add(vec![own; 37], 80, Some(0), 0));
        world.batch = None;
        for _ in 0..3 {
            world.step(999.0);
        }
        let before = world.scheduler.running();
        assert_eq!(before, if blocks == 1000 { 16 } else { 12 });

        let late = world.add(vec![999; 5], 6, None, 0);
        let schedule = world.step(999.0);
        assert!(schedule.scheduled.contains(&(late, 0..5)) && schedule.preempted.len() == 1);
        assert!(blocks == 120 || world.step(999.0).admitted == [(schedule.preempted[0], 36)]);
        world.drain(999.0);
    }
}

#[test]
fn a_batch_within_its_quota_of_sequences_yields_when_it_fills_the_cache() {
    let mut world = World::new(Config { blocks: 64, max_sequences: 64, ..plain_config() });
    world.batch = Some(0);
    for own in 0..16 {
        world.add(vec![own; 3], 100, Some(0), 0);
    }
    world.batch = None;
    while world.scheduler.waiting() == 0 {
        world.step(999.0);
    }

    // Each newcomer starts at once, is never preempted, and displaces no more than it needs.
    for own in 100..110 {
        let late = world.add(vec![own; 5], 15, None, 0);
        let mut preemptions = 0;
        for _ in 0..10 {
            let schedule = world.step(999.0);
            assert!(schedule.scheduled.iter().any(|seq| seq.0 == late));
            preemptions += schedule.preempted.len();
        }
        assert!(!world.live.contains_key(&late));
        assert!(preemptions <= 8, "{preemptions} preemptions");
    }
    world.drain(999.0);
    assert!(world.computed_tokens < 2 * 16 * 100, "{} tokens were computed", world.computed_tokens);
}

#[test]
fn a_shared_prompt_counts_once_against_the_quota_of_blocks() {
    let mut world = World::new(Config { blocks: 80, ..plain_config() });
    world.batch = Some(0);
    for own in 0..4 {
        world.add((0..40).chain([own]).collect(), 48, Some(0), 0);
    }
    world.batch = None;
    world.step(999.0);
    world.step(999.0);
    assert_eq!(world.scheduler.running(), 4);
    world.add(vec![99; 300], 301, None, 0);
    assert_eq!(world.step(999.0).preempted, []);
    world.drain(999.0);
}

#[test]
fn batches_take_turns_with_each_other_and_with_a_stream_of_others() {
    let mut world = World::new(Config { max_sequences: 4, ..plain_config() });
    for batch in 1000..1006 {
        world.batch = Some(batch);
        (0..20).for_each(|own| _ = world.add(vec![own], 4, None, 0));
    }
    world.batch = None;
    world.arrivals = 2000;
    let mut started = BTreeMap::<u64, usize>::new();
    for _ in 0..60 {
        while world.live.keys().filter(|id| id.batch > 2000).count() < 2 {
            world.add(vec![1], 4, None, 0);
        }
        world.step(99.0).admitted.iter().for_each(|(id, _)| *started.entry(id.batch.min(2000)).or_default() += 1);
    }
    assert_eq!(Vec::from_iter(started.into_values()), [10, 10, 10, 10, 10, 10, 20]);
}

#[test]
fn a_recurrent_chat_recomputes_only_what_is_new() {
    let mut rng = Rng::with_seed(1);
    for case in 0..40 {
        let mut world = World::new(recurrent_config());
        world.guesses = (case % 2 == 1).then(|| rng.fork());
        let prompt: Vec<_> = (0..rng.u32(20..120)).collect();
        let len = prompt.len();
        let (_, chat) = world.run(prompt.clone(), rng.usize(1..60));

        // The whole answer is sent back.
        let (cached, _) = world.run([&chat[..], &[7; 30]].concat(), 1);
        assert!(cached + 16 > chat.len(), "{cached} of {}", chat.len());
        // A stop string is cut from it.
        let (cached, _) = world.run([&chat[..chat.len() - rng.usize(..=8)], &[8; 30]].concat(), 1);
        assert!(cached + 16 + 8 > chat.len(), "{cached} of {}", chat.len());
        // The template drops the reasoning, with the prompt's last tokens.
        let kept = len - rng.usize(..=8);
        let (cached, _) = world.run([&prompt[..kept], &[9; 30]].concat(), 1);
        assert!(cached + 16 + 8 > len, "{cached} of {len}");
        assert_eq!(world.run(prompt, 1).0, (len - 1) / 16 * 16);
    }
}

#[test]
fn a_shared_prefix_hits_at_the_interval_and_then_at_its_end() {
    let mut world = World::new(recurrent_config());
    let cached = [1, 2, 3, 4].map(|own| world.run((0..500).chain([own; 60]).collect(), 5).0);
    assert_eq!(cached, [0, 320, 496, 496]);
}

#[test]
fn sequences_that_arrive_together_get_a_snapshot_where_they_part() {
    let mut world = World::new(recurrent_config());
    for own in 0..8 {
        world.add((0..100).chain([own; 60]).collect(), 161, Some(0), 0);
    }
    world.drain(40.0);
    assert_eq!(world.computed_tokens, 96 + 8 * 64);
}

#[test]
fn a_scored_prompt_hits_just_before_its_last_cached_score() {
    let mut world = World::new(recurrent_config());
    for (limit, cached) in [(0, 0), (111, 96)] {
        let id = world.add((0..125).collect(), 126, Some(0), 0);
        world.scheduler.limit_reuse(id, limit);
        assert_eq!(world.step(999.0).admitted, [(id, cached)]);
    }
}

#[test]
fn a_long_answer_leaves_few_snapshots_and_a_capped_cache_keeps_the_shared_one() {
    let touched = |world: &World| world.cache.keys().map(|slot| slot.0).collect::<HashSet<_>>().len();
    let mut world = World::new(recurrent_config());
    world.run(vec![1; 28], 200);
    // Keys, the two working states, and the snapshots of the prompt and of the last two blocks.
    assert!(touched(&world) <= 15 + 5 * 5, "{} blocks", touched(&world));

    let mut world = World::new(recurrent_config());
    world.scheduler.cap_idle_cache(160);
    for own in 0..50 {
        let (cached, _) = world.run((0..100).chain([own; 40]).collect(), 20);
        assert_eq!(cached, if own < 2 { 0 } else { 96 });
    }
    assert!(touched(&world) <= 10 + 10 + 10 * 5, "{} blocks", touched(&world));
}

#[test]
fn snapshots_and_drafts_take_only_the_states_that_are_free() {
    let config = recurrent_config();
    assert_eq!(config.blocks_for(100), 7 + 2 * 5);
    assert_eq!(Config { blocks: 10, ..config.clone() }.longest_sequence(100), 0);
    for (spare, drafted) in [(0, 0), (4, 0), (5, 1), (14, 2)] {
        let mut world = World::new(Config { blocks: 17 + spare, ..config.clone() });
        let id = world.add((0..100).collect(), 110, Some(0), 0);
        while world.scheduler.sequence(id).tokens().len() == 100 {
            assert_eq!(world.step(20.0).preempted, []);
        }
        assert_eq!(world.scheduler.schedule(20.0).scheduled, [(id, 100..101)]);
        assert_eq!(world.scheduler.reserve_lookahead(id, 5), drafted);
        world.drain(20.0);
        assert_eq!(world.computed_tokens, 109);
    }
}

#[test]
fn a_step_that_starts_early_has_the_states_that_it_is_later_given() {
    let mut scheduler = Scheduler::new(recurrent_config());
    let id = SequenceId { priority: 0, batch: 0, request: 0, sample: 0 };
    scheduler.add(id, vec![1; 5], Some(BlockKey::scope(&[])));
    scheduler.schedule(99.0);
    for len in 5..60 {
        assert_eq!(scheduler.reserve_lookahead(id, 1), 1);
        let early = scheduler.states(id, len..len + 1);
        scheduler.advance(id, len, &[1]);
        assert_eq!(scheduler.schedule(99.0).scheduled, [(id, len..len + 1)]);
        assert_eq!(scheduler.states(id, len..len + 1), early);
    }
}
