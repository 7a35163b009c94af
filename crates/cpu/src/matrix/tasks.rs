//! Cutting products into tasks: one for each panel and block of rows.

use std::ops::Range;

use crate::numa::{self, Node};
use crate::product::even_parts;

/// The largest [`Simd::TASK_ROWS`](crate::simd::Simd::TASK_ROWS).
pub const MAX_TASK_ROWS: usize = 384;

/// They are ordered by NUMA node, as the pool's threads are, so a thread starts on the panels that lie near it.
pub struct Tasks {
    runs: Vec<Run>,
    pub len: usize,
}

/// Tasks for neighbouring panels.
struct Run {
    first_task: usize,
    first_panel: usize,
    job: usize,
    rows: Range<usize>,
}

impl Tasks {
    /// `jobs` are each one's rows and number of panels.
    pub fn new(jobs: &[(Range<usize>, usize)], task_rows: usize, nodes: &[Node]) -> Self {
        assert!(task_rows <= MAX_TASK_ROWS);
        let (mut runs, mut len) = (Vec::new(), 0);
        for node in 0..nodes.len() {
            for (job, (rows, panels)) in jobs.iter().enumerate() {
                let panels = numa::shares(nodes, *panels).nth(node).expect("each node has a share");
                for part in even_parts(rows.len(), task_rows) {
                    let rows = rows.start + part.start..rows.start + part.end;
                    runs.push(Run { first_task: len, first_panel: panels.start, job, rows });
                    len += panels.len();
                }
            }
        }
        Self { runs, len }
    }

    /// A task's job, rows and panel.
    pub fn get(&self, task: usize) -> (usize, &Range<usize>, usize) {
        let run = &self.runs[self.run_of(task)];
        (run.job, &run.rows, run.first_panel + task - run.first_task)
    }

    /// Cuts `tasks` into parts that each have one job and rows, and neighbouring panels.
    pub fn parts(&self, mut tasks: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let first = tasks.next()?;
            let run_end = self.runs.get(self.run_of(first) + 1).map_or(self.len, |next| next.first_task);
            tasks.start = run_end.min(tasks.end);
            Some(first..tasks.start)
        })
    }

    fn run_of(&self, task: usize) -> usize {
        self.runs.partition_point(|run| run.first_task <= task) - 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matrix::PANEL;
    use crate::simd::Simd;
    use crate::simd::portable::Portable;

    fn nodes(count: usize, threads: usize) -> Vec<Node> {
        numa::divide((0..threads).map(|core| (core % count, core)), threads)
    }

    #[test]
    fn every_row_of_every_panel_has_one_task() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let jobs = Vec::from_iter((0..rng.usize(1..5)).map(|_| (3..rng.usize(3..500), rng.usize(1..9))));
            let tasks = Tasks::new(&jobs, rng.usize(50..=MAX_TASK_ROWS), &nodes(rng.usize(1..5), 7));
            let cells = |(job, rows, panel): (_, &Range<usize>, _)| rows.clone().map(move |row| (job, panel, row));
            let mut found = Vec::from_iter((0..tasks.len).flat_map(|task| cells(tasks.get(task))));
            found.sort_unstable();
            let all =
                jobs.iter().enumerate().flat_map(|(job, (rows, panels))| (0..*panels).map(move |at| (job, rows, at)));
            assert!(found.into_iter().eq(all.flat_map(cells)));

            let claimed = rng.usize(..tasks.len)..tasks.len;
            assert!(tasks.parts(claimed.clone()).flatten().eq(claimed.clone()));
            for part in tasks.parts(claimed) {
                let (job, rows, first_panel) = tasks.get(part.start);
                assert!(part.zip(first_panel..).all(|(task, panel)| tasks.get(task) == (job, rows, panel)));
            }
        }
    }

    #[test]
    fn real_shapes_keep_64_cores_busy() {
        // Each region of a layer: its inputs, the outputs of its jobs, and how many tokens share out a job's rows.
        let dense = |hidden: usize, kv: usize, mlp: usize| {
            [
                (hidden, vec![hidden, kv, kv], 1),
                (hidden, vec![hidden], 1),
                (hidden, vec![mlp; 2], 1),
                (mlp, vec![hidden], 1),
            ]
        };
        let experts = |used: usize, share| {
            [
                (2048, vec![4096, 512, 512], 1),
                (4096, vec![2048], 1),
                (2048, vec![768; 2 * used], share),
                (768, vec![2048; used], share),
            ]
        };
        for (name, tokens, regions) in [
            ("Llama 3.1 8B", 1, dense(4096, 1024, 14_336)),
            ("Llama 3.1 8B", 512, dense(4096, 1024, 14_336)),
            ("Qwen2.5-32B", 1, dense(5120, 1024, 27_648)),
            ("Qwen2.5-32B", 512, dense(5120, 1024, 27_648)),
            ("Qwen3-30B-A3B", 1, experts(8, 1)),
            ("Qwen3-30B-A3B", 512, experts(128, 16)),
        ] {
            for task_rows in [Portable::TASK_ROWS, MAX_TASK_ROWS] {
                let (mut work, mut span) = (0, 0);
                for (inputs, outputs, share) in &regions {
                    let jobs = Vec::from_iter(outputs.iter().map(|outputs| (0..tokens / share, outputs / PANEL)));
                    let tasks = Tasks::new(&jobs, task_rows, &nodes(2, 64));
                    let task_work = inputs * tasks.get(0).1.len();
                    work += tasks.len * task_work;
                    span += tasks.len.next_multiple_of(64) * task_work;
                }
                println!("{name}, {tokens} rows in tasks of {task_rows}: {}%", 100 * work / span);
                assert!(100 * work / span >= 88);
            }
        }
    }
}
