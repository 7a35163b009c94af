//! One rank's weights, on its own back end.

use std::collections::BTreeMap;

use anyhow::Result;
use tokenmill_backend::{Attention, Backend, Convolution, Linear, Norm, Scan, ScanRule};
use tokenmill_model::{Checkpoint, Part as ModelPart};

use super::Shard;
use super::cuts::{Cuts, Heads, scaled};
use super::outline::{Numbered, Outline, Values};

pub struct Share<B: Backend> {
    /// By the matrix's number. `None` for other ranks' experts.
    parts: Vec<Option<Part<B>>>,
    /// By the vector's number.
    norms: BTreeMap<usize, Norm<B>>,
    /// By cache group, slot and reader.
    attention: BTreeMap<[usize; 3], AttentionPart<B>>,
    /// By the number of their first vector. Every rank runs all of a recurrent layer.
    convolutions: BTreeMap<usize, Convolution<B>>,
    scans: BTreeMap<usize, Scan<B>>,
}

/// Some of an attention layer's heads.
pub struct AttentionPart<B: Backend> {
    pub attention: Attention<B>,
    /// Each rank's columns of the queries, the keys and the values.
    pub cuts: [Cuts; 3],
}

/// Some of a layer's outputs.
pub struct Part<B: Backend> {
    pub linear: Linear<B>,
    pub cuts: Cuts,
}

impl<B: Backend> Share<B> {
    pub fn empty() -> Self {
        Self {
            parts: Vec::new(),
            norms: BTreeMap::new(),
            attention: BTreeMap::new(),
            convolutions: BTreeMap::new(),
            scans: BTreeMap::new(),
        }
    }

    pub fn load(outline: &Outline<B>, checkpoint: &Checkpoint, backend: &mut B) -> Result<Self> {
        let mut share = Self::empty();
        for (matrix, placement) in outline.pack(checkpoint, backend)?.into_iter().zip(&outline.placements) {
            share.parts.push(matrix.map(|matrix| {
                let bias = placement.bias.as_ref().map(|bias| backend.load_vector(bias));
                let linear = Linear { id: placement.linear_id.unwrap_or(usize::MAX), matrix, bias };
                Part { linear, cuts: placement.cuts.clone() }
            }));
        }

        let load = &mut |vector: &Values| backend.load_vector(&vector.values);
        for part in outline.layers.parts() {
            match part {
                ModelPart::Linear(_) => {}
                ModelPart::Norm(norm) => {
                    share.norms.insert(norm.weight.number, load_norm(norm, load));
                }
                ModelPart::Attention(whole, heads) => {
                    let Heads { queries, keys } = Heads::divide(heads, outline.ranks)?;
                    let attention = Attention {
                        reader: whole.reader,
                        score_cap: whole.score_cap,
                        query_norm: whole.query_norm.as_ref().map(|norm| load_norm(norm, load)),
                        key_norm: whole.key_norm.as_ref().map(|norm| load_norm(norm, load)),
                        sinks: whole.sinks.get(queries[outline.rank].clone()).unwrap_or_default().to_vec(),
                        fp8_scales: whole.fp8_scales[keys[outline.rank].clone()].to_vec(),
                        ..Attention::plain(whole.group, whole.slot, whole.scale)
                    };
                    let cuts = [&queries, &keys, &keys].map(|cuts| scaled(cuts, heads.head_size));
                    share.attention.insert([whole.group, whole.slot, whole.reader], AttentionPart { attention, cuts });
                }
                ModelPart::Convolution(Convolution { offset, taps, bias, silu }) => {
                    let bias = bias.as_ref().map(&mut *load);
                    let own =
                        Convolution { offset: *offset, taps: taps.iter().map(&mut *load).collect(), bias, silu: *silu };
                    share.convolutions.insert(taps[0].number, own);
                }
                ModelPart::Scan(Scan { offset, shape, rates, time_bias, rule }) => {
                    let rule = match rule {
                        ScanRule::Delta => ScanRule::Delta,
                        ScanRule::Mamba { skip, time_limits } => {
                            ScanRule::Mamba { skip: load(skip), time_limits: *time_limits }
                        }
                    };
                    let own =
                        Scan { offset: *offset, shape: *shape, rates: load(rates), time_bias: load(time_bias), rule };
                    share.scans.insert(rates.number, own);
                }
            }
        }
        Ok(share)
    }

    pub fn part(&self, matrix: &Numbered) -> &Part<B> {
        self.parts[matrix.number].as_ref().expect("the matrix is this rank's")
    }

    pub fn norm(&self, norm: &Norm<Shard<B>>) -> &Norm<B> {
        &self.norms[&norm.weight.number]
    }

    pub fn attention(&self, layer: &Attention<Shard<B>>) -> &AttentionPart<B> {
        &self.attention[&[layer.group, layer.slot, layer.reader]]
    }

    pub fn convolution(&self, layer: &Convolution<Shard<B>>) -> &Convolution<B> {
        &self.convolutions[&layer.taps[0].number]
    }

    pub fn scan(&self, layer: &Scan<Shard<B>>) -> &Scan<B> {
        &self.scans[&layer.rates.number]
    }
}

fn load_norm<B: Backend>(norm: &Norm<Shard<B>>, load: &mut impl FnMut(&Values) -> B::Vector) -> Norm<B> {
    Norm { weight: load(&norm.weight), eps: norm.eps }
}
