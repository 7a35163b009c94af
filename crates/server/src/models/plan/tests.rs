use super::*;

const TICK: Duration = Duration::from_millis(100);

fn status(phase: Phase, bytes: usize, last_used: Instant) -> ModelStatus {
    ModelStatus { phase, bytes, ..ModelStatus::new(false, None, last_used) }
}

#[test]
fn the_idle_model_used_longest_ago_is_evicted_and_a_busy_one_only_later() {
    let start = Instant::now();
    let now = start + 9 * TICK;
    let awake = |ticks: u32| status(Phase::Awake, 1, start + ticks * TICK);
    let wanted = |bytes| ModelStatus { wanted_since: Some(now), ..status(Phase::Parked, bytes, start) };
    let others = [ModelStatus { pinned: true, ..awake(0) }, ModelStatus { active: 1, ..awake(1) }, awake(3), awake(2)];
    let actions = |bytes, now| {
        let mut statuses = [&others[..], &[wanted(bytes)]].concat();
        (plan(&mut statuses, 4, now).actions, statuses[1].draining)
    };
    assert_eq!(actions(1, now), (vec![(3, Action::ParkFor(4))], false));
    assert_eq!(actions(3, now), (vec![], false));
    assert_eq!(actions(3, now + DRAIN_AFTER), (vec![(3, Action::ParkFor(4)), (2, Action::ParkFor(4))], true));
    assert_eq!(actions(4, now), (vec![(4, Action::Refuse(1))], false));
}

#[test]
fn a_model_in_a_long_answer_is_not_the_only_one_to_drain() {
    let start = Instant::now();
    let busy = |ticks: u32| ModelStatus { active: 1, ..status(Phase::Awake, 1, start + ticks * TICK) };
    let mut statuses = [busy(0), busy(1), ModelStatus { wanted_since: Some(start), ..status(Phase::Parked, 1, start) }];
    let first = plan(&mut statuses, 2, start + DRAIN_AFTER);
    assert_eq!([statuses[0].draining, statuses[1].draining], [true, false]);
    plan(&mut statuses, 2, first.again_at.unwrap());
    assert_eq!([statuses[0].draining, statuses[1].draining], [true, true]);
    statuses[1].active = 0;
    assert_eq!(plan(&mut statuses, 2, start + 3 * DRAIN_AFTER).actions, [(1, Action::ParkFor(2))]);
    assert!(!statuses[0].draining);
}

#[test]
fn a_model_whose_memory_would_not_help_is_left_alone() {
    let start = Instant::now();
    for (small_active, large_active) in [(0, 0), (0, 1), (1, 1)] {
        let mut statuses = [
            ModelStatus { active: small_active, ..status(Phase::Awake, 2, start) },
            ModelStatus { active: large_active, ..status(Phase::Awake, 6, start + TICK) },
            ModelStatus { wanted_since: Some(start), ..status(Phase::Parked, 6, start) },
        ];
        let actions = plan(&mut statuses, 10, start + 9 * DRAIN_AFTER).actions;
        assert_eq!(actions, if large_active == 0 { vec![(1, Action::ParkFor(2))] } else { vec![] });
        assert_eq!([statuses[0].draining, statuses[1].draining], [false, large_active > 0]);

        statuses[1].phase = Phase::Waking;
        assert_eq!(plan(&mut statuses, 10, start + 9 * DRAIN_AFTER).actions, []);
        assert!(!statuses[0].draining);
    }
}

#[test]
fn a_model_parks_when_its_idle_time_is_up_unless_it_is_pinned() {
    let start = Instant::now();
    let idle = ModelStatus { standby_after: Some(TICK), ..status(Phase::Awake, 1, start) };
    let never = ModelStatus { standby_after: Some(Duration::MAX), ..idle.clone() };
    let mut statuses =
        [idle.clone(), ModelStatus { pinned: true, ..idle.clone() }, ModelStatus { active: 1, ..idle }, never];
    let early = plan(&mut statuses, 9, start);
    assert_eq!((early.actions, early.again_at), (vec![], Some(start + TICK)));
    let due = plan(&mut statuses, 9, start + TICK);
    assert_eq!((due.actions, due.again_at), (vec![(0, Action::ParkIdle)], None));
}

/// Actions and requests take random times, and some models never have a moment without a request.
#[test]
fn under_any_traffic_the_budget_holds_and_nobody_starves() {
    const BUDGET: usize = 10;
    for seed in 0..100 {
        let (mut rng, mut now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let mut statuses: Vec<_> = (0..8).map(|_| status(Phase::Unopened, rng.usize(1..=8), now)).collect();
        statuses[7] = ModelStatus { pinned: true, bytes: 2, ..statuses[7].clone() };
        statuses[6].standby_after = Some(3 * TICK);
        let rates: Vec<_> = statuses.iter().map(|_| rng.choice([0.01, 0.2, 1.0]).unwrap()).collect();
        for _ in 0..600 {
            now += TICK;
            for (status, rate) in statuses.iter_mut().zip(&rates) {
                let (asked, was) = (rng.f64() < *rate, status.phase);
                status.wanted_since = status.wanted_since.or(asked.then_some(now));
                match status.phase {
                    _ if rng.bool() => {}
                    Phase::Opening => (status.phase, status.fresh) = (Phase::Parked, true),
                    Phase::Waking => (status.phase, status.fresh) = (Phase::Awake, false),
                    Phase::Parking => status.phase = Phase::Parked,
                    _ => status.active = 0,
                }
                let admits = status.phase == Phase::Awake && (was == Phase::Waking || !status.draining);
                if admits && status.wanted_since.take().is_some() {
                    (status.active, status.last_used) = (status.active + 1, now);
                }
            }
            for (index, next) in plan(&mut statuses, BUDGET, now).actions {
                let parks = matches!(next, Action::ParkIdle | Action::ParkFor(_));
                assert!(!parks || (!statuses[index].pinned && statuses[index].active == 0), "seed {seed}");
                assert!(!matches!(next, Action::Refuse(_)), "seed {seed}");
            }
            let held: usize = statuses.iter().filter(|status| status.holds_memory()).map(|status| status.bytes).sum();
            assert!(held <= BUDGET, "seed {seed}");
            let longest = statuses.iter().filter_map(|status| Some(now - status.wanted_since?)).max();
            assert!(longest < Some(150 * TICK), "seed {seed}: {statuses:#?}");
        }
    }
}
