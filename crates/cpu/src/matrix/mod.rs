//! Weight matrices, packed for the product kernels.
//!
//! A matrix is a run of panels of 32 outputs, and a panel a run of groups of up to 256 inputs. A group is a run of
//! 32-bit words, each stored for all 32 outputs side by side: the group's scale, any multipliers and offsets, and then
//! the values. The bytes hold no pointers.

mod bf16;
mod compact;
mod factored;
mod forecast;
mod input;
mod job;
mod layers;
mod low_rank;
mod multiply;
mod narrow;
mod pack;
mod panel;
mod tasks;
mod transpose;

use std::ops::Range;

pub use input::RowSource;
pub use job::Job;
pub use layers::Operands;
pub use low_rank::LowRank;
pub use multiply::Order;
use tokenmill_backend::MatrixInfo;
pub use transpose::Transposer;

use self::compact::{Code, Compact};
use self::input::{Quantized, Width};
use crate::memory::{Allocation, Line};
use crate::product::GROUP;
use crate::rows::PADDING;
use crate::simd::{LANES, Simd};
use crate::{Isa, Precision};

/// Outputs in a panel.
const PANEL: usize = 2 * LANES;
/// One word of all of a panel's outputs.
const WORD_BYTES: usize = 4 * PANEL;
/// A buffer for one group's values in int16.
type Widened = [Line; GROUP * PANEL / 2 / LANES];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Plain(Precision),
    /// Codes that widen to the plain int16 form.
    Compact(Compact),
}

/// Where everything lies in a packed matrix.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    outputs: usize,
    inputs: usize,
    form: Form,
}

impl Layout {
    pub fn new(matrix: MatrixInfo, precision: Precision, isa: Isa) -> Self {
        let (outputs, inputs) = matrix.shape;
        let compact = Compact::new(matrix, isa).filter(|_| precision == Precision::Int16);
        Self { outputs, inputs, form: compact.map_or(Form::Plain(precision), Form::Compact) }
    }

    pub fn bytes(&self) -> usize {
        self.panels() * self.panel_bytes()
    }

    /// The narrowest activations that it takes.
    fn width(&self) -> Width {
        match self.form {
            Form::Compact(compact) if compact.is_factored => Width::Factored,
            Form::Compact(compact) if compact.is_narrow => Width::Narrow,
            _ => Width::Wide,
        }
    }

    fn panels(&self) -> usize {
        self.outputs.div_ceil(PANEL)
    }

    #[inline(always)]
    fn groups(&self) -> usize {
        self.inputs.div_ceil(GROUP)
    }

    /// A group's inputs, with padding.
    #[inline(always)]
    fn group_inputs(&self, group: usize) -> usize {
        (self.inputs.next_multiple_of(PADDING) - group * GROUP).min(GROUP)
    }

    #[inline(always)]
    fn group_bytes(&self, inputs: usize) -> usize {
        let words = match self.form {
            Form::Plain(precision) => inputs * precision.bytes() / 4,
            Form::Compact(compact) => compact.factor_words(inputs) + compact.code_words(inputs),
        };
        (1 + words) * WORD_BYTES
    }

    #[inline(always)]
    fn panel_bytes(&self) -> usize {
        let last = self.groups() - 1;
        last * self.group_bytes(GROUP) + self.group_bytes(self.group_inputs(last))
    }
}

pub struct Matrix {
    layout: Layout,
    data: Allocation,
}

impl Matrix {
    pub fn outputs(&self) -> usize {
        self.layout.outputs
    }

    pub fn inputs(&self) -> usize {
        self.layout.inputs
    }

    pub fn bytes(&self) -> usize {
        self.layout.bytes()
    }

    #[inline(always)]
    fn panel(&self, panel: usize) -> *const u8 {
        assert!(panel < self.layout.panels());
        self.data.base().wrapping_add(panel * self.layout.panel_bytes())
    }

    fn addresses(&self, panels: Range<usize>) -> Range<usize> {
        let start = self.panel(panels.start).addr();
        start..start + panels.len() * self.layout.panel_bytes()
    }

    /// Unpacks one output's weights, times `factor`, with padding.
    #[inline(always)]
    pub(crate) fn read_row<S: Simd>(&self, output: usize, factor: f32, out: &mut [f32]) {
        assert!(output < self.outputs(), "row {output} is outside the matrix");
        assert_eq!(out.len(), self.inputs().next_multiple_of(PADDING));
        let (layout, column) = (&self.layout, output % PANEL);
        let mut widened = std::mem::MaybeUninit::<Widened>::uninit();
        let mut group = self.panel(output / PANEL);
        for out in out.chunks_mut(GROUP) {
            // SAFETY: `group` is a whole group of `out.len()` inputs, and `widened` has room for any group.
            unsafe {
                let scale = group.cast::<f32>().add(column).read();
                let values = match layout.form {
                    Form::Plain(_) => group.add(WORD_BYTES),
                    Form::Compact(compact) => compact.widen::<S>(group, out.len(), widened.as_mut_ptr().cast()),
                };
                for (input, out) in out.iter_mut().enumerate() {
                    let value = match layout.form {
                        Form::Plain(Precision::F32) => values.cast::<f32>().add(input * PANEL + column).read(),
                        _ => values.cast::<i16>().add((input / 2 * PANEL + column) * 2 + input % 2).read().into(),
                    };
                    *out = value * scale * factor;
                }
                group = group.add(layout.group_bytes(out.len()));
            }
        }
        out[self.inputs()..].fill(0.0);
    }
}
