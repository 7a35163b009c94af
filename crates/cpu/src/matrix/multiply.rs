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

/// Runs all jobs in one parallel region.
pub fn multiply(input: &Quantized, jobs: &[&Job], forecast: &mut Forecast, machine: &Machine) {
    for job in jobs {
        let layout = &job.layer.matrix.layout;
        assert!(layout.inputs == input.width && job.rows.end <= input.len, "the input does not fit the layer");
        assert!(matches!(layout.form, Form::Compact(_)) || layout.form == Form::Plain(input.format.precision));
        assert!([layout.width(), Width::Wide].contains(&input.format.width), "narrow activations meet narrow weights");
        assert!(input.format.has_sums || !job.needs_sums(input.format.method));
        assert!(!input.format.drops_values || job.reads_only_bytes(input.format.method));
    }
    let shapes = Vec::from_iter(jobs.iter().map(|job| (job.rows.clone(), job.layer.matrix.layout.panels())));
    let tasks = Tasks::new(&shapes, with_simd!(machine.isa, S => S::TASK_ROWS), machine.pool.nodes());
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
        let first_weights = |thread| {
            let own = [thread, thread + 1].map(|thread| machine.pool.first_task(tasks.len, thread));
            tasks.parts(own[0]..own[1]).next().map_or(0..0, |part| {
                let (job, _, panel) = tasks.get(part.start);
                jobs[job].layer.matrix.addresses(panel..panel + part.len())
            })
        };
        let region = jobs[0].layer.matrix.panel(0).addr();
        machine.pool.expect(forecast.begin(region, machine.pool.threads(), first_weights));
        machine.pool.run_even(tasks.len, &run_tasks);
    } else {
        machine.pool.run(tasks.len, &|task| run_tasks(task..task + 1));
    }
}
