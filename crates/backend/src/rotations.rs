//! Rotary position embeddings.

use crate::Step;

/// The cosines and sines of any position.
#[derive(Debug)]
pub struct Rotations {
    pub frequencies: Vec<f32>,
    pub amplitude: f32,
    /// Pairs take a token's time, row and column in turn, until so many have its row and so many its column.
    pub sections: Option<[usize; 2]>,
}

impl Rotations {
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// The time, row and column of each of a step's tokens.
    pub fn places(&self, step: &Step) -> Vec<[u32; 3]> {
        let tokens = step.chunks().iter().flat_map(|chunk| chunk.positions().map(move |at| (chunk, at)));
        let places = tokens.map(|(chunk, at)| if self.sections.is_some() { chunk.grid_position(at) } else { [at; 3] });
        places.map(|place| place.map(|at| at as u32)).collect()
    }

    /// For each time, row and column: the cosines, and then the sines.
    pub fn table(&self, places: &[[u32; 3]]) -> Vec<f32> {
        let [rows, columns] = self.sections.unwrap_or_default();
        let mut table = Vec::with_capacity(places.len() * self.width());
        for &[time, row, column] in places {
            let position = |pair: usize| match pair % 3 {
                1 if pair / 3 < rows => row,
                2 if pair / 3 < columns => column,
                _ => time,
            };
            let angles = self.frequencies.iter().enumerate().map(|(pair, frequency)| position(pair) as f32 * frequency);
            table.extend(angles.clone().map(|angle| angle.cos() * self.amplitude));
            table.extend(angles.map(|angle| angle.sin() * self.amplitude));
        }
        table
    }
}
