//! A crop's patches on the host: their pixels and their positions.

use std::ops::Range;

use anyhow::{Result, ensure};
use tokenmill_common::images::Pixels;

use super::spec::{Positions, TowerSpec};

pub struct Patches<'a> {
    pub spec: &'a TowerSpec,
    pub pixels: &'a Pixels,
    /// Counted in the tower's order.
    pub range: Range<usize>,
}

impl Positions {
    pub fn rows(self) -> usize {
        match self {
            Self::Grid(side) => side * side,
            Self::Axes { len, .. } => 2 * len,
        }
    }
}

impl Patches<'_> {
    /// The crop's columns and rows of patches.
    fn grid(&self) -> [usize; 2] {
        self.spec.processor.grid(self.pixels.size).map(|tokens| tokens * self.spec.square().isqrt())
    }

    /// Each one's column and row.
    fn places(&self) -> impl Iterator<Item = [usize; 2]> {
        let side = self.spec.square().isqrt();
        let squares = self.grid()[0] / side;
        self.range.clone().map(move |index| {
            let square = index / (side * side);
            let within = index % (side * side);
            [square % squares * side + within % side, square / squares * side + within / side]
        })
    }

    /// A row of normalised colours for each.
    pub fn values(&self) -> Vec<f32> {
        let TowerSpec { patch, is_planar, normalization, .. } = *self.spec;
        let area = patch * patch;
        let [pixel_stride, colour_stride] = if is_planar { [1, area] } else { [3, 1] };
        let mut values = vec![0.0; self.range.len() * 3 * area];
        for ([column, row], out) in self.places().zip(values.chunks_mut(3 * area)) {
            for line in 0..patch {
                let start = (row * patch + line) * self.pixels.size[0] + column * patch;
                for (x, rgb) in self.pixels.rgb[3 * start..][..3 * patch].chunks_exact(3).enumerate() {
                    for (colour, [factor, offset]) in normalization.into_iter().enumerate() {
                        let at = (line * patch + x) * pixel_stride + colour * colour_stride;
                        out[at] = f32::from(rgb[colour]) * factor + offset;
                    }
                }
            }
        }
        values
    }

    /// Each one's row from the learned `table`.
    pub fn embeddings(&self, table: &[f32]) -> Result<Vec<f32>> {
        let width = self.spec.transformer.width;
        let grid = self.grid();
        if let Positions::Axes { len, .. } = self.spec.positions {
            ensure!(
                grid[0].max(grid[1]) <= len,
                "the image is longer than the {len} patches that the model has positions for"
            );
        }
        let mut values = vec![0.0; self.range.len() * width];
        for (place, out) in self.places().zip(values.chunks_mut(width)) {
            let mut add = |row: usize, weight: f32| {
                out.iter_mut().zip(&table[row * width..]).for_each(|(sum, value)| *sum += weight * value);
            };
            match self.spec.positions {
                Positions::Axes { take_turns: true, .. } => (0..2).for_each(|axis| add(2 * place[axis] + axis, 1.0)),
                Positions::Axes { len, .. } => (0..2).for_each(|axis| add(axis * len + place[axis], 1.0)),
                Positions::Grid(side) => {
                    let [columns, rows] = [0, 1].map(|axis| neighbours(place[axis], grid[axis], side));
                    let corners = rows
                        .into_iter()
                        .flat_map(|row| columns.map(|column| (row.0 * side + column.0, row.1 * column.1)));
                    for (row, weight) in corners.filter(|corner| corner.1 > 0.0) {
                        add(row, weight);
                    }
                }
            }
        }
        Ok(values)
    }

    /// Each one's row for [`tokenmill_backend::Backend::rotate`].
    pub fn rotations(&self, theta: f32) -> Vec<f32> {
        let transformer = &self.spec.transformer;
        let pairs = transformer.heads.head_size / 4;
        let frequencies = Vec::from_iter((0..pairs).map(|pair| 1.0 / theta.powf(pair as f32 / pairs as f32)));
        let mut table = Vec::new();
        for [column, row] in self.places() {
            // With a group for each axis, columns come first. In one group, rows take the first frequencies.
            let groups: &[&[usize]] =
                if transformer.rotation_groups == 2 { &[&[column], &[row]] } else { &[&[row, column]] };
            for axes in groups {
                let angles = axes.iter().flat_map(|&at| frequencies.iter().map(move |frequency| at as f32 * frequency));
                table.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
            }
        }
        table
    }
}

/// The two of a table's `side` places that `index` of `count` lies between, each with its weight.
fn neighbours(index: usize, count: usize, side: usize) -> [(usize, f32); 2] {
    let scaled = index * (side - 1);
    let steps = (count - 1).max(1);
    let share = (scaled % steps) as f32 / steps as f32;
    [(scaled / steps, 1.0 - share), (scaled / steps + 1, share)]
}
