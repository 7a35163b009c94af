//! Where a file has a module's rows. Converters stack experts, join some modules and take others apart.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use tokenmill_backend::{Encoding, MatrixSource, RowBlock, ScanShape};

use super::blocks::Kind;
use super::names::last_part;
use super::order::{Order, restore_columns};
use super::{Gguf, Tensor};
use crate::Role;
use crate::weights::{RowMap, Source, require_sound, split_expert};

/// Some rows of a stored matrix, or of each matrix of a stack.
struct Placement {
    /// By its GGUF name.
    module: String,
    /// Of the stored matrix.
    height: usize,
    /// The stored row that `rows` count from.
    start: usize,
    rows: RowMap,
}

impl Placement {
    fn whole(module: String, height: usize) -> Self {
        Self { module, height, start: 0, rows: RowMap::range(0..height) }
    }
}

impl Gguf {
    /// `rows` of the module `name`, which has `shape` in Transformers.
    pub(super) fn source(&self, name: &str, shape: (usize, usize), role: Role, rows: RowMap) -> Result<Source> {
        if let Some(heads) = self.latent_heads(name, role) {
            return self.of_head(name, "attn_v_b", heads, (rows.count(), shape.1));
        }
        let Placement { module, height, start, rows } = self.place(name, shape.0, rows);
        let expert = split_expert(name).map(|split| split.1);
        let tensor = self.tensors.get(&format!("{module}.weight"))?;
        match expert {
            Some(expert) => tensor.require_shape(&[tensor.shape[0].max(expert + 1), height, shape.1])?,
            // Quantising a file drops a dimension of one.
            None if height == 1 && tensor.shape.len() == 1 => tensor.require_shape(&[shape.1])?,
            None => tensor.require_shape(&[height, shape.1])?,
        }
        let factor = self.global_scale(&tensor, &module, expert)?;
        let start = expert.unwrap_or(0) * height + start;
        let columns = self.layout.tiled_heads.filter(|_| name.ends_with("linear_attn.out_proj"));
        Ok(Arc::new(Blocks { tensor, start, rows, factor, order: self.order(name, role), columns }))
    }

    /// What multiplies all scales of an NVFP4 matrix. The file may have one for the module, or for each expert.
    fn global_scale(&self, tensor: &Tensor, module: &str, expert: Option<usize>) -> Result<f32> {
        let name = format!("{module}.scale");
        if tensor.element != Kind::Nvfp4 || !self.tensors.has(&name) {
            return Ok(1.0);
        }
        // It only quantises activations, so it counts as used.
        self.tensors.find(&format!("{module}.input_scale"));
        let count = expert.map_or(1, |_| tensor.shape[0]);
        Ok(require_sound(&name, self.floats(&name)?, count)?[expert.unwrap_or(0)])
    }

    /// One head's transposed keys of `kv_b_proj`, if the file has those ready.
    pub(super) fn transposed_keys(&self, name: &str, shape: (usize, usize), role: Role) -> Result<Option<Source>> {
        self.latent_heads(name, role).map(|heads| self.of_head(name, "attn_k_b", heads, shape)).transpose()
    }

    /// A head's index and the number of heads, if the file has taken `kv_b_proj` apart by head.
    fn latent_heads(&self, name: &str, role: Role) -> Option<[usize; 2]> {
        let Role::OfHead { index, heads } = role else { return None };
        (!self.has_in_layer(self.split_layer(name)?.0, "attn_kv_b")).then_some([index, heads.query_heads])
    }

    fn of_head(&self, name: &str, stack: &str, [index, count]: [usize; 2], shape: (usize, usize)) -> Result<Source> {
        let tensor = self.tensors.get(&format!("{}.weight", self.module_name(name).replace("attn_kv_b", stack)))?;
        tensor.require_shape(&[count, shape.0, shape.1])?;
        let rows = RowMap::range(0..shape.0);
        Ok(Arc::new(Blocks { tensor, start: index * shape.0, rows, factor: 1.0, order: Order::Same, columns: None }))
    }

    fn place(&self, name: &str, height: usize, rows: RowMap) -> Placement {
        let module = self.module_name(name);
        let Some((layer, _)) = self.split_layer(name) else { return Placement { module, height, start: 0, rows } };
        let has = |module: &str| self.has_in_layer(layer, module);
        let named = |module: &str| format!("blk.{layer}.{module}");
        let within = |module: &str, height, start| Placement { module: named(module), height, start, rows };
        let gate = module.replace("ffn_up", "ffn_gate");
        match (last_part(name), self.layout.delta_net) {
            ("gate_up_proj", _) if self.tensors.has(&format!("{gate}.weight")) => {
                Placement::whole(if rows.get(0) == 0 { gate } else { module }, rows.count())
            }
            (part @ ("gate_proj" | "up_proj"), _) if module.ends_with("_exps") && has("ffn_gate_up_exps") => {
                within("ffn_gate_up_exps", 2 * height, if part == "up_proj" { height } else { 0 })
            }
            (part @ ("in_proj_b" | "in_proj_a"), _) if has("ssm_beta_alpha") => {
                within("ssm_beta_alpha", 2 * height, if part == "in_proj_a" { height } else { 0 })
            }
            (part @ ("in_proj_qkv" | "in_proj_z"), Some(shape)) if has("attn_qkv_gate") => {
                let start = if part == "in_proj_z" { convolved_width(shape) } else { 0 };
                within("attn_qkv_gate", convolved_width(shape) + shape.value_width(), start)
            }
            // The file has all queries, then all keys, then all values, where Transformers goes by key head.
            ("in_proj_qkvz", Some(shape)) if !has("ssm_in") => match rows.get(0) {
                first if first > 2 * shape.key_size => Placement::whole(named("attn_gate"), rows.count()),
                first => Placement {
                    rows: RowMap::range(0..rows.count()),
                    ..within("attn_qkv", convolved_width(shape), first * shape.key_heads)
                },
            },
            _ => Placement { module, height, start: 0, rows },
        }
    }

    /// The order of the rows of the module `name`.
    pub(super) fn order(&self, name: &str, role: Role) -> Order {
        match role {
            Role::Query(heads) | Role::Key(heads) if self.layout.interleaves_pairs => {
                Order::Pairs { head_size: heads.head_size }
            }
            _ => self.value_head_order(name, 1),
        }
    }

    /// The same for one of DeltaNet's modules or tensors, of which each row has `width` items.
    pub(super) fn value_head_order(&self, name: &str, width: usize) -> Order {
        let Some(shape) = self.layout.tiled_heads else { return Order::Same };
        let (start, size) = match last_part(name) {
            "in_proj_qkv" | "conv1d" => (2 * shape.key_width(), shape.value_size),
            "in_proj_z" => (0, shape.value_size),
            "in_proj_b" | "in_proj_a" | "A_log" | "dt_bias" => (0, 1),
            _ => return Order::Same,
        };
        Order::ValueHeads { start: start * width, size: size * width, shape }
    }

    /// An expert's bias. The file stacks all experts', and has the gate's apart from the up projection's.
    pub(super) fn expert_bias(&self, module: &str, expert: usize, len: usize) -> Result<Vec<f32>> {
        let own = |stack: &str, len: usize| {
            let tensor = self.tensors.get(&format!("{stack}.bias"))?;
            let count = tensor.shape[0].max(expert + 1);
            tensor.require_shape(&[count, len])?;
            let mut bytes = Vec::new();
            tensor.read_rows(expert..expert + 1, count, &mut bytes)?;
            anyhow::Ok(tensor.float()?.decode_all(&bytes))
        };
        let stack = self.module_name(module);
        if last_part(module) != "gate_up_proj" {
            return own(&stack, len);
        }
        // Only gpt-oss has such a bias, and its gate takes the even rows.
        let gate = own(&stack.replace("ffn_up", "ffn_gate"), len / 2)?;
        Ok(gate.into_iter().zip(own(&stack, len / 2)?).flat_map(<[f32; 2]>::from).collect())
    }
}

/// The queries, keys and values.
pub(super) fn convolved_width(shape: ScanShape) -> usize {
    2 * shape.key_width() + shape.value_width()
}

struct Blocks {
    tensor: Tensor,
    /// As in [`Placement`], counting through a whole stack.
    start: usize,
    rows: RowMap,
    /// Of every scale.
    factor: f32,
    order: Order,
    /// As [`super::Layout::tiled_heads`], where those heads are the columns.
    columns: Option<ScanShape>,
}

impl MatrixSource for Blocks {
    fn shape(&self) -> (usize, usize) {
        (self.rows.count(), self.tensor.shape[self.tensor.shape.len() - 1])
    }

    fn encoding(&self) -> Encoding {
        self.tensor.element.encoding()
    }

    fn read(&self, rows: Range<usize>, block: &mut RowBlock) -> Result<()> {
        block.bytes.clear();
        block.scales.clear();
        block.offsets.clear();
        let count = self.tensor.shape.iter().rev().skip(1).product();
        let stored = Vec::from_iter(rows.map(|row| self.start + self.order.stored(self.rows.get(row))));
        let mut bytes = Vec::new();
        // Rows that lie close together are read at once, with the row between each pair.
        for run in stored.chunk_by(|&row, &next| (row + 1..=row + 2).contains(&next)) {
            let covered = run[0]..run[run.len() - 1] + 1;
            self.tensor.read_rows(covered.clone(), count, &mut bytes)?;
            let row_bytes = bytes.len() / covered.len();
            for row in run {
                self.tensor.element.decode(&bytes[(row - covered.start) * row_bytes..][..row_bytes], block);
            }
        }
        block.scales.iter_mut().for_each(|scale| *scale *= self.factor);
        self.columns.filter(|_| !stored.is_empty()).map_or(Ok(()), |shape| restore_columns(block, stored.len(), shape))
    }
}
