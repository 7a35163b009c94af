use super::*;

const TICK: Duration = Duration::from_millis(100);

fn seat(phase: Phase, bytes: usize, last_used: Instant) -> Seat {
    Seat { phase, bytes, ..Seat::new(false, None, last_used) }
}

#[test]
fn the_idle_model_used_longest_ago_makes_room_and_a_busy_one_only_later() {
    let start = Instant::now();
    let now = start + 9 * TICK;
    let awake = |ticks: u32| seat(Phase::Awake, 1, start + ticks * TICK);
    let wanted = |bytes| Seat { wanted_since: Some(now), ..seat(Phase::Parked, bytes, start) };
    let others = [Seat { pinned: true, ..awake(0) }, Seat { active: 1, ..awake(1) }, awake(3), awake(2)];
    let moves = |bytes, now| {
        let mut seats = [&others[..], &[wanted(bytes)]].concat();
        (plan(&mut seats, 4, now).moves, seats[1].draining)
    };
    assert_eq!(moves(1, now), (vec![(3, Move::ParkFor(4))], false));
    assert_eq!(moves(3, now), (vec![], false));
    assert_eq!(moves(3, now + DRAIN_AFTER), (vec![(3, Move::ParkFor(4)), (2, Move::ParkFor(4))], true));
    assert_eq!(moves(4, now), (vec![(4, Move::Refuse(1))], false));
}

#[test]
fn a_model_in_a_long_answer_is_not_the_only_one_to_drain() {
    let start = Instant::now();
    let busy = |ticks: u32| Seat { active: 1, ..seat(Phase::Awake, 1, start + ticks * TICK) };
    let mut seats = [busy(0), busy(1), Seat { wanted_since: Some(start), ..seat(Phase::Parked, 1, start) }];
    let first = plan(&mut seats, 2, start + DRAIN_AFTER);
    assert_eq!([seats[0].draining, seats[1].draining], [true, false]);
    plan(&mut seats, 2, first.again_at.unwrap());
    assert_eq!([seats[0].draining, seats[1].draining], [true, true]);
    seats[1].active = 0;
    assert_eq!(plan(&mut seats, 2, start + 3 * DRAIN_AFTER).moves, [(1, Move::ParkFor(2))]);
    assert!(!seats[0].draining);
}

#[test]
fn a_model_parks_when_its_idle_time_is_up_unless_it_is_pinned() {
    let start = Instant::now();
    let idle = Seat { standby_after: Some(TICK), ..seat(Phase::Awake, 1, start) };
    let never = Seat { standby_after: Some(Duration::MAX), ..idle.clone() };
    let mut seats = [idle.clone(), Seat { pinned: true, ..idle.clone() }, Seat { active: 1, ..idle }, never];
    let early = plan(&mut seats, 9, start);
    assert_eq!((early.moves, early.again_at), (vec![], Some(start + TICK)));
    let due = plan(&mut seats, 9, start + TICK);
    assert_eq!((due.moves, due.again_at), (vec![(0, Move::ParkIdle)], None));
}

/// Moves and requests take random times, and some models never have a moment without a request.
#[test]
fn under_any_traffic_the_budget_holds_and_nobody_starves() {
    const BUDGET: usize = 10;
    for seed in 0..100 {
        let (mut rng, mut now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let mut seats: Vec<_> = (0..8).map(|_| seat(Phase::Unopened, rng.usize(1..=8), now)).collect();
        seats[7] = Seat { pinned: true, bytes: 2, ..seats[7].clone() };
        seats[6].standby_after = Some(3 * TICK);
        let rates: Vec<_> = seats.iter().map(|_| rng.choice([0.01, 0.2, 1.0]).unwrap()).collect();
        for _ in 0..600 {
            now += TICK;
            for (seat, rate) in seats.iter_mut().zip(&rates) {
                let (asked, was) = (rng.f64() < *rate, seat.phase);
                seat.wanted_since = seat.wanted_since.or(asked.then_some(now));
                match seat.phase {
                    _ if rng.bool() => {}
                    Phase::Opening => (seat.phase, seat.fresh) = (Phase::Parked, true),
                    Phase::Waking => (seat.phase, seat.fresh) = (Phase::Awake, false),
                    Phase::Parking => seat.phase = Phase::Parked,
                    _ => seat.active = 0,
                }
                let admits = seat.phase == Phase::Awake && (was == Phase::Waking || !seat.draining);
                if admits && seat.wanted_since.take().is_some() {
                    (seat.active, seat.last_used) = (seat.active + 1, now);
                }
            }
            for (index, next) in plan(&mut seats, BUDGET, now).moves {
                let parks = matches!(next, Move::ParkIdle | Move::ParkFor(_));
                assert!(!parks || (!seats[index].pinned && seats[index].active == 0), "seed {seed}");
                assert!(!matches!(next, Move::Refuse(_)), "seed {seed}");
            }
            let held: usize = seats.iter().filter(|seat| seat.holds_memory()).map(|seat| seat.bytes).sum();
            assert!(held <= BUDGET, "seed {seed}");
            let longest = seats.iter().filter_map(|seat| Some(now - seat.wanted_since?)).max();
            assert!(longest < Some(150 * TICK), "seed {seed}: {seats:#?}");
        }
    }
}
