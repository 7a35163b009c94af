//! Quantised activations times packed matrices, as one parallel region.

use std::ops::Range;

use super::forecast::Forecast;
use super::input::Width;
use super::panel::Task;
use super::tasks::Tasks;
use super::{Form, Job, Quantized};
use crate::Machine;
use crate::simd::{Simd, with_simd};

/// Up to this many rows, tasks are so short that a thread claims several at once.
const SHORT_TASK_ROWS: usize = 48;

/// Where a region stands among a step's, which tells threads what to prefetch after it.
#[derive(Clone, Copy)]
pub enum Order<'a> {
    /// Every step runs it at this place.
    Fixed,
    /// A router chose it, and any jobs that come `next`.
    Routed { next: &'a [Job<'a>] },
}

/// Runs all jobs in one parallel region.
pub fn multiply(input: &Quantized, jobs: &[&Job], order: Order, forecast: &mut Forecast, machine: &Machine) {
    for job in jobs {
        let layout = &job.layer.matrix.layout;
        assert!(layout.inputs == input.width && job.rows.end <= input.len, "the input does not fit the layer");
        assert!(matches!(layout.form, Form::Compact(_)) || layout.form == Form::Plain(input.format.precision));
        assert!([layout.width(), Width::Wide].contains(&input.format.width), "narrow activations meet narrow weights");
        assert!(input.format.has_sums || !job.needs_sums(input.format.method));
        assert!(!input.format.drops_values || job.reads_only_bytes(input.format.method));
    }
    let tasks = cut(jobs, machine);
    let run_tasks = |claimed: Range<usize>| {
        for part in tasks.parts(claimed) {
            let (job, rows, panel) = tasks.get(part.start);
            let mut task = Task { input, job: jobs[job], rows: rows.clone(), panel };
            let panels = panel..panel + part.len();
            if with_simd!(machine.isa, S => task.is_fused::<S>()) {
                // The thread is likely to go on with the next task, which may be another expert's.
                let (job, _, panel) = tasks.get(part.end % tasks.len);
                let next_panel = jobs[job].layer.matrix.panel(panel);
                // SAFETY: the shapes were checked above, and no other task has these rows of these panels.
                with_simd!(machine.isa, S => unsafe { task.fused::<S>(panels, next_panel) });
                continue;
            }
            for panel in panels {
                task.panel = panel;
                // SAFETY: as above.
                unsafe { task.run(machine.isa) };
            }
        }
    };
    if jobs.iter().all(|job| job.rows.len() <= SHORT_TASK_ROWS) {
        match order {
            Order::Fixed => {
                forecast.begin(jobs[0].layer.matrix.panel(0).addr(), first_weights(jobs, &tasks, machine));
                machine.pool.expect(forecast.next());
            }
            Order::Routed { next: [] } => machine.pool.expect(forecast.next()),
            Order::Routed { next } => {
                let next = Vec::from_iter(next);
                machine.pool.expect(first_weights(&next, &cut(&next, machine), machine));
            }
        }
        machine.pool.run_even(tasks.len, &run_tasks);
    } else {
        machine.pool.run(tasks.len, &|task| run_tasks(task..task + 1));
    }
}

fn cut(jobs: &[&Job], machine: &Machine) -> Tasks {
    let shapes = Vec::from_iter(jobs.iter().map(|job| (job.rows.clone(), job.layer.matrix.layout.panels())));
    Tasks::new(&shapes, with_simd!(machine.isa, S => S::TASK_ROWS), machine.pool.nodes())
}

/// The addresses that each thread reads first.
fn first_weights(jobs: &[&Job], tasks: &Tasks, Machine { pool, .. }: &Machine) -> impl Iterator<Item = Range<usize>> {
    (0..pool.threads()).map(move |thread| {
        let own = pool.first_task(tasks.len, thread)..pool.first_task(tasks.len, thread + 1);
        tasks.parts(own).next().map_or(0..0, |part| {
            let (job, _, panel) = tasks.get(part.start);
            jobs[job].layer.matrix.addresses(panel..panel + part.len())
        })
    })
}
