//! The code that runs on the device. Each kernel is one function, and a value that selects its variant.
//!
//! Kernels check no bounds: the host asserts shapes before it launches one. No sum is ever split in a way that depends
//! on the batch, and every multiply-add is spelled `fma`, so that two kernels which promise the same bits give them.

// The kernel language has no iterators, slices or `div_ceil`, and passes buffers one by one.
#![allow(
    clippy::collapsible_if,
    clippy::manual_div_ceil,
    clippy::manual_is_multiple_of,
    clippy::needless_range_loop,
    clippy::too_many_arguments
)]

pub mod attention;
pub mod draw;
pub mod experts;
pub mod low_rank;
pub mod product;
mod reduce;
pub mod rows;
pub mod tensor;
pub mod widen;

use std::fmt::Debug;
use std::hash::Hash;

use cubecl::prelude::*;

/// The threads of every kernel's cube.
pub const THREADS: usize = 256;

pub type Quad = Vector<u32, Const<4>>;
pub type Floats = Vector<f32, Const<4>>;
pub type Halves = Vector<half::f16, Const<4>>;

pub trait Kernel: Copy + Debug + Eq + Hash + Send + Sync + 'static {
    const NAME: &str;
    const BUFFERS: usize;
    const NUMBERS: usize;

    fn expand(self, builder: &mut KernelBuilder);
}

/// Makes `$variant` launch `$function`, whose arguments are its buffers, its numbers and then the variant.
macro_rules! kernel {
    ($variant:ty, $function:ident, reads [$($read:ident),*], writes [$($write:ident),*], numbers [$($number:ident),*]) => {
        impl $crate::kernels::Kernel for $variant {
            const NAME: &str = stringify!($function);
            const BUFFERS: usize = [$(stringify!($read),)* $(stringify!($write)),*].len();
            const NUMBERS: usize = [$(stringify!($number)),*].len();

            fn expand(self, builder: &mut KernelBuilder) {
                $(let $read = $crate::kernels::input(builder);)*
                $(let $write = $crate::kernels::output(builder);)*
                $(let $number = builder.scalar(cubecl::ir::UIntKind::U32.into()).into();)*
                $function::expand(&mut builder.scope, $($read,)* $($write,)* $($number,)* self);
            }
        }
    };
}
pub(crate) use kernel;

pub fn input<T: CubePrimitive>(builder: &mut KernelBuilder) -> NativeExpand<Array<T>> {
    builder.input_array(T::as_type(&builder.scope)).into()
}

pub fn output<T: CubePrimitive>(builder: &mut KernelBuilder) -> NativeExpand<Array<T>> {
    builder.output_array(T::as_type(&builder.scope)).into()
}

/// `sum + a[0] * b[0] + ... + a[3] * b[3]`, from the left.
#[cube]
fn add_products(sum: f32, a: Floats, b: Floats) -> f32 {
    fma(a[3], b[3], fma(a[2], b[2], fma(a[1], b[1], fma(a[0], b[0], sum))))
}

/// A number that orders as `value` does. Both zeros have the same, and NaNs lie beyond the infinities.
#[cube]
fn order_of(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    select(bits > 0x8000_0000u32, bits ^ 0xFFFF_FFFFu32, bits | 0x8000_0000u32)
}

#[cube]
fn value_of(order: u32) -> f32 {
    f32::reinterpret(select(order >= 0x8000_0000u32, order & 0x7FFF_FFFFu32, order ^ 0xFFFF_FFFFu32))
}
