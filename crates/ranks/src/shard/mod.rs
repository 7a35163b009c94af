//! A back end that computes one rank's share of each operation on an inner one.
//!
//! The residual is whole on every rank. A linear layer's result stays divided until something needs all of it, so
//! attention works on this rank's heads without being told.

mod cuts;
mod exchange;
mod experts;
mod outline;
mod sampler;
mod share;

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
pub use cuts::part;
pub use outline::Outline;
pub use share::Share;
use tokenmill_backend::{
    Activation, AdaptedRows, Attention, Backend, CacheLayout, Columns, Convolution, Experts, Input, Linear,
    LowRankSource, Map, MatrixInfo, MatrixSource, Norm, Output, Rotations, Sampler, Scan, ScanInput, Step, Storage,
};
use tokenmill_common::or_unwind;

use self::cuts::Cuts;
use self::exchange::{Exchange, grown, width};
use self::outline::{Numbered, Values};
use crate::{Audience, Group};

pub struct Shard<B: Backend> {
    inner: B,
    share: Arc<Share<B>>,
    exchange: Exchange,
    host: Vec<f32>,
    activated: Rows<B>,
    scratch: [B::Rows; 5],
    /// How many matrices and vectors have been numbered.
    matrices: usize,
    vectors: usize,
}

pub struct Rows<B: Backend> {
    inner: B::Rows,
    /// Each rank's columns. `None` if all have them all.
    cuts: Option<Cuts>,
    /// Divided rows, once they have been read.
    joined: OnceCell<Vec<f32>>,
}

impl<B: Backend> Default for Rows<B> {
    fn default() -> Self {
        Self { inner: Default::default(), cuts: None, joined: OnceCell::new() }
    }
}

impl<B: Backend> Rows<B> {
    fn replace(&mut self, cuts: Option<&Cuts>) -> &mut B::Rows {
        self.cuts = cuts.filter(|cuts| cuts.iter().any(|cut| *cut != cuts[0])).cloned();
        self.joined = OnceCell::new();
        &mut self.inner
    }

    fn undivided(&self) -> &B::Rows {
        assert!(self.cuts.is_none(), "every rank has these rows whole");
        &self.inner
    }

    fn whole_mut(&mut self) -> &mut B::Rows {
        assert!(self.cuts.is_none(), "the residual is whole");
        &mut self.inner
    }
}

impl<B: Backend> Shard<B> {
    /// Its caches are to be laid out for this rank's heads alone.
    pub fn new(inner: B, share: Arc<Share<B>>, group: Arc<dyn Group>) -> Self {
        let (host, activated, scratch, matrices, vectors) = Default::default();
        Self { inner, share, exchange: Exchange::new(group), host, activated, scratch, matrices, vectors }
    }

    /// For query heads that share one KV head: this rank's, and each rank's columns if a head has `size`.
    fn divide_heads(&self, heads: usize, size: usize) -> (Range<usize>, Cuts) {
        let ranks = self.exchange.group.size();
        let cuts: Cuts = (0..ranks).map(|rank| part(heads, ranks, rank)).collect();
        (cuts[self.exchange.group.rank()].clone(), cuts::scaled(&cuts, size))
    }
}

fn inner_columns<'a, B: Backend>(columns: &Columns<'a, Shard<B>>) -> Columns<'a, B> {
    Columns { rows: &columns.rows.inner, range: columns.range.clone() }
}

type Route<'a, B> = (&'a mut B, &'a mut Exchange, &'a mut Vec<f32>);

/// Whole rows from each rank's columns: from device to device if the back end can, and otherwise through the host.
fn join_columns<B: Backend>(
    (inner, exchange, host): Route<B>,
    own: &B::Rows,
    cuts: &[Range<usize>],
    audience: Audience,
    out: &mut B::Rows,
) {
    if let Some(collective) = inner.collective() {
        return collective.join_columns(own, cuts, out);
    }
    let joined = exchange.join(&inner.read(own), cuts, audience, host);
    if exchange.group.is_in(audience) {
        inner.write(joined, width(cuts), out);
    }
}

/// Divided rows as whole ones, in `scratch`.
fn whole<'a, B: Backend>(route: Route<B>, rows: &'a Rows<B>, scratch: &'a mut B::Rows) -> &'a B::Rows {
    let Some(cuts) = &rows.cuts else { return &rows.inner };
    join_columns(route, &rows.inner, cuts, Audience::All, scratch);
    scratch
}

/// Loading only numbers things. The values are in the [`Share`].
impl<B: Backend> Storage for Shard<B> {
    type Matrix = Numbered;
    type Vector = Values;

    fn load_matrix(&mut self, source: &dyn MatrixSource) -> Result<Numbered> {
        self.matrices += 1;
        Ok(Numbered { number: self.matrices - 1, info: source.info() })
    }

    fn load_vector(&mut self, values: &[f32]) -> Values {
        self.vectors += 1;
        Values { number: self.vectors - 1, values: values.to_vec() }
    }
}

impl<B: Backend> Backend for Shard<B> {
    type Rows = Rows<B>;
    type Cache = B::Cache;
    type Plan = B::Plan;
    type LowRank = B::LowRank;
    type Memory = ();

    fn matrix_bytes(&self, matrix: MatrixInfo) -> usize {
        self.inner.matrix_bytes(matrix)
    }

    fn load_low_rank(&self, source: LowRankSource) -> Result<B::LowRank> {
        self.inner.load_low_rank(source)
    }

    fn block_bytes(&self, layout: &CacheLayout) -> usize {
        self.inner.block_bytes(layout)
    }

    fn new_cache(&mut self, layout: &CacheLayout, blocks: usize) -> Result<B::Cache> {
        self.inner.new_cache(layout, blocks)
    }

    fn plan(&mut self, cache: &B::Cache, step: &Step) -> B::Plan {
        self.inner.plan(cache, step)
    }

    fn write(&mut self, values: &[f32], width: usize, out: &mut Rows<B>) {
        self.inner.write(values, width, out.replace(None));
    }

    fn write_rotations(&mut self, rotations: &Rotations, places: &[[u32; 3]], out: &mut Rows<B>) {
        self.inner.write_rotations(rotations, places, out.replace(None));
    }

    /// Only the first rank gets rows that are divided.
    fn read<'a>(&mut self, rows: &'a Rows<B>) -> Vec<&'a [f32]> {
        let mine = self.inner.read(&rows.inner);
        let Some(cuts) = &rows.cuts else { return mine };
        let joined = rows.joined.get_or_init(|| {
            let mut joined = Vec::new();
            self.exchange.join(&mine, cuts, Audience::First, &mut joined);
            joined
        });
        joined.chunks_exact(width(cuts)).collect()
    }

    fn finite(&mut self, rows: &Rows<B>) -> Vec<bool> {
        let mine = self.inner.finite(&rows.inner);
        if rows.cuts.is_some() { self.exchange.all(&mine) } else { mine }
    }

    fn gather(&mut self, rows: &Rows<B>, indices: &[usize], out: &mut Rows<B>) {
        self.inner.gather(&rows.inner, indices, out.replace(rows.cuts.as_ref()));
    }

    fn place(&mut self, values: &[f32], first: usize, adds: bool, rows: &mut Rows<B>) {
        self.inner.place(values, first, adds, rows.whole_mut());
    }

    fn embed(&mut self, table: &Numbered, tokens: &[u32], scale: f32, out: &mut Rows<B>) {
        let Self { inner, share, exchange, host, scratch: [found, ..], .. } = self;
        let part = share.part(table);
        let width = table.info.shape.1;
        let rank = exchange.group.rank();
        let mut places = vec![Vec::new(); part.cuts.len()];
        for (place, &token) in tokens.iter().enumerate() {
            places[part.cuts.partition_point(|cut| cut.end <= token as usize)].push(place);
        }
        let mine: Vec<_> = places[rank].iter().map(|&place| tokens[place] - part.cuts[rank].start as u32).collect();
        if mine.is_empty() {
            // The other ranks' reading waits for each gather that this one has only recorded.
            or_unwind(inner.flush());
        } else {
            inner.embed(&part.linear.matrix, &mine, scale, found);
            for row in inner.read(found) {
                exchange.mine.extend_from_slice(row);
            }
        }
        let by_rank = exchange.concatenate(places.iter().map(|places| places.len() * width), Audience::All);
        let rows = grown(host, by_rank.len());
        for (place, row) in places.iter().flatten().zip(by_rank.chunks_exact(width)) {
            rows[place * width..][..width].copy_from_slice(row);
        }
        inner.write(rows, width, out.replace(None));
    }

    fn linear(&mut self, input: Input<Self>, outputs: &mut [Output<Self>], adapted: &AdaptedRows) {
        let Self { inner, share, exchange, host, activated, scratch: [first, second, sum, ..], .. } = self;
        let input = match input {
            Input::Plain(rows) => Input::Plain(whole((inner, exchange, host), rows, first)),
            Input::Normed(rows, norm) => Input::Normed(whole((inner, exchange, host), rows, first), share.norm(norm)),
            Input::Gated { gate, up, activation } => {
                // The product is half as much to gather, and most of a layer's traffic.
                let out = activated.replace(gate.cuts.as_ref());
                if gate.cuts == up.cuts && inner.activate([&gate.inner, &up.inner], activation, out) {
                    Input::Plain(whole((inner, exchange, host), activated, first))
                } else {
                    let gate = whole((inner, exchange, host), gate, first);
                    Input::Gated { gate, up: whole((inner, exchange, host), up, second), activation }
                }
            }
        };
        if let [Output { layer, rows, add: true }] = outputs {
            // The inner back end adds to this rank's columns, so that it rounds as it would for whole rows.
            let part = share.part(&layer.matrix);
            let rows = rows.whole_mut();
            let columns = &part.cuts[exchange.group.rank()];
            if let Some(collective) = inner.collective() {
                collective.take_columns(rows, columns.clone(), sum);
            } else {
                for row in inner.read(rows) {
                    exchange.mine.extend_from_slice(&row[columns.clone()]);
                }
                inner.write(&exchange.mine, columns.len(), sum);
                exchange.mine.clear();
            }
            inner.linear(input, &mut [part.linear.add_to(sum)], adapted);
            return join_columns((inner, exchange, host), sum, &part.cuts, Audience::All, rows);
        }
        let parts = outputs.iter_mut().map(|Output { layer, rows, add }| {
            assert!(!*add, "a layer that adds comes alone");
            let part = share.part(&layer.matrix);
            part.linear.store_in(rows.replace(Some(&part.cuts)))
        });
        inner.linear(input, &mut parts.collect::<Vec<_>>(), adapted);
    }

    fn activate(&mut self, [gate, up]: [&Rows<B>; 2], activation: Activation, out: &mut Rows<B>) -> bool {
        let Self { inner, exchange, host, scratch: [first, second, ..], .. } = self;
        if gate.cuts == up.cuts {
            return inner.activate([&gate.inner, &up.inner], activation, out.replace(up.cuts.as_ref()));
        }
        let gate = whole((inner, exchange, host), gate, first);
        let up = whole((inner, exchange, host), up, second);
        inner.activate([gate, up], activation, out.replace(None))
    }

    fn add_normed(&mut self, rows: &Rows<B>, norm: &Norm<Self>, residual: &mut Rows<B>) {
        let Self { inner, share, exchange, host, scratch: [first, ..], .. } = self;
        let rows = whole((inner, exchange, host), rows, first);
        inner.add_normed(rows, share.norm(norm), residual.whole_mut());
    }

    fn experts(
        &mut self,
        layer: &Experts<Self>,
        norm: &Norm<Self>,
        residual: &mut Rows<B>,
        out: Option<&mut Rows<B>>,
        adapted: &AdaptedRows,
    ) {
        self.mix(layer, norm, residual.whole_mut(), out.map(|out| out.replace(None)), adapted);
    }

    fn attention(
        &mut self,
        layer: &Attention<Self>,
        plan: &B::Plan,
        query_key_value: [&Rows<B>; 3],
        rotations: &Rows<B>,
        cache: &mut B::Cache,
        out: &mut Rows<B>,
    ) {
        let Self { inner, share, exchange, scratch, .. } = self;
        let own = share.attention(layer);
        let mut inputs = query_key_value.map(|rows| &rows.inner);
        for (part, scratch) in scratch.iter_mut().enumerate().take(if layer.reader == 0 { 3 } else { 1 }) {
            // A norm has made these rows whole again.
            let range = own.cuts[part][exchange.group.rank()].clone();
            if query_key_value[part].cuts.is_none() && range.len() < width(&own.cuts[part]) {
                inner.concatenate(&[Columns { rows: inputs[part], range }], 1, scratch);
                inputs[part] = scratch;
            }
        }
        inner.attention(&own.attention, plan, inputs, &rotations.inner, cache, out.replace(Some(&own.cuts[0])));
    }

    fn add(&mut self, rows: &Rows<B>, sum: &mut Rows<B>) {
        let Self { inner, exchange, host, scratch: [first, ..], .. } = self;
        let rows = whole((inner, exchange, host), rows, first);
        inner.add(rows, sum.whole_mut());
    }

    fn map(&mut self, rows: &mut Rows<B>, map: Map) {
        rows.joined = OnceCell::new();
        self.inner.map(&mut rows.inner, map);
    }

    fn normalize(&mut self, rows: &Rows<B>, norm: &Norm<Self>, group: usize, out: &mut Rows<B>) {
        let Self { inner, share, exchange, host, scratch: [first, ..], .. } = self;
        let rows = whole((inner, exchange, host), rows, first);
        inner.normalize(rows, share.norm(norm), group, out.replace(None));
    }

    fn concatenate(&mut self, parts: &[Columns<Self>], heads: usize, out: &mut Rows<B>) {
        let is_whole = parts.iter().all(|part| part.rows.cuts.is_none());
        let parts = Vec::from_iter(parts.iter().map(inner_columns));
        if is_whole {
            return self.inner.concatenate(&parts, heads, out.replace(None));
        }
        let (own, cuts) = self.divide_heads(heads, parts.iter().map(|part| part.range.len()).sum());
        self.inner.concatenate(&parts, own.len(), out.replace(Some(&cuts)));
    }

    fn linear_by_head(&mut self, input: Columns<Self>, layers: &[&Linear<Self>], out: &mut Rows<B>) {
        let (own, cuts) = self.divide_heads(layers.len(), layers[0].matrix.info.shape.0);
        let layers = Vec::from_iter(layers[own].iter().map(|layer| &self.share.part(&layer.matrix).linear));
        self.inner.linear_by_head(inner_columns(&input), &layers, out.replace(Some(&cuts)));
    }

    fn routed_experts(
        &mut self,
        layer: &Experts<Self>,
        inputs: [Input<Self>; 2],
        out: &mut Rows<B>,
        adapted: &AdaptedRows,
    ) {
        self.mix_routed(layer, inputs, out.replace(None), adapted);
    }

    fn convolve(
        &mut self,
        layer: &Convolution<Self>,
        plan: &B::Plan,
        rows: &Rows<B>,
        cache: &mut B::Cache,
        out: &mut Rows<B>,
    ) {
        let Self { inner, share, exchange, host, scratch: [first, ..], .. } = self;
        let rows = whole((inner, exchange, host), rows, first);
        inner.convolve(share.convolution(layer), plan, rows, cache, out.replace(None));
    }

    fn scan(
        &mut self,
        layer: &Scan<Self>,
        plan: &B::Plan,
        input: ScanInput<Self>,
        cache: &mut B::Cache,
        out: &mut Rows<B>,
    ) {
        let input = ScanInput {
            query_key_value: input.query_key_value.map(Rows::undivided),
            time_steps: input.time_steps.undivided(),
            betas: input.betas.map(Rows::undivided),
        };
        self.inner.scan(self.share.scan(layer), plan, input, cache, out.replace(None));
    }

    fn flush(&mut self) -> Result<()> {
        self.inner.flush()
    }

    fn sampler(&mut self) -> Option<&mut dyn Sampler<Rows<B>>> {
        self.inner.sampler().is_some().then_some(self)
    }
}
