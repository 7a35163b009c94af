//! Graphs against plain launches, and the stand-in against a graph that is stale.

use tokenmill_backend::{Backend, CacheFormat, CacheLayout, ChunkStates, Convolution, StateLayout, Step, Storage};

use super::{device, share_card};
use crate::graphs::Graph;
use crate::{Cuda, Options, Rows};

/// Reverses the rows three times, in one batch.
fn reverse(backend: &mut Cuda, values: &[f32], [first, second]: &mut [Rows; 2]) -> Vec<f32> {
    let order = Vec::from_iter((0..values.len()).rev());
    backend.write(values, 1, first);
    backend.gather(first, &order, second);
    backend.gather(second, &order, first);
    backend.gather(first, &order, second);
    backend.read(second).concat()
}

#[test]
fn a_graph_is_replayed_only_while_its_arguments_hold() {
    let _card = share_card();
    let mut backend = device(Options::default()).backend();
    let mut rows = <[Rows; 2]>::default();
    // The longer rows move both buffers, so the first graph must not serve the short ones again.
    for (len, replays) in [(3, 2), (5000, 4), (3, 6)] {
        for round in 0..5 {
            let values = Vec::from_iter((0..len).map(|at| (at + round) as f32));
            assert!(reverse(&mut backend, &values, &mut rows).iter().eq(values.iter().rev()));
        }
        assert!(backend.queue.graphs.replays >= replays);
    }
}

#[test]
fn one_graph_serves_states_in_any_blocks() {
    let _card = share_card();
    let mut backend = device(Options::default()).backend();
    let state = StateLayout { blocks: 1, block_values: StateLayout::UNIT };
    let layout = CacheLayout { block_size: 16, format: CacheFormat::Native, groups: Vec::new(), state };
    let mut cache = backend.new_cache(&layout, 9).unwrap();
    // It gives each token's predecessor.
    let taps = [1.0, 0.0].map(|weight| backend.load_vector(&[weight])).into();
    let layer = Convolution { offset: 0, taps, bias: None, silu: false };
    let [mut input, mut out] = <[Rows; 2]>::default();
    for position in 0..8 {
        let mut step = Step::default();
        step.push(&[0], position as usize, &[]);
        let outputs = vec![(position as usize + 1, vec![position + 1])];
        step.set_states(ChunkStates { initial: vec![position], outputs });
        let plan = backend.plan(&cache, &step);
        backend.write(&[position as f32 + 1.0], 1, &mut input);
        backend.convolve(&layer, &plan, &input, &mut cache, &mut out);
        backend.add(&input, &mut out);
        assert_eq!(backend.read(&out), [[2.0 * position as f32 + 1.0]]);
    }
    assert!(backend.queue.graphs.replays >= 4);
}

#[test]
#[ignore = "it breaks the device on purpose, so `scripts/test cuda` gives it a process of its own, on the stand-in"]
fn the_stand_in_catches_a_stale_graph_argument() {
    let mut backend = device(Options::default()).backend();
    let context = backend.queue.context;
    let mut rows = Rows::default();
    backend.write(&[1.0], 1, &mut rows);
    let graph = Graph::capture(context, &backend.queue.batch).unwrap();
    backend.flush().unwrap();
    graph.launch().and_then(|()| context.synchronize()).unwrap();

    backend.write(&[1.0; 2], 1, &mut rows);
    backend.flush().unwrap();
    let error = graph.launch().and_then(|()| context.synchronize()).unwrap_err().to_string();
    assert!(error.contains("needs a restart: kernel `copy_rows` failed: it accesses memory out of bounds"), "{error}");
}
