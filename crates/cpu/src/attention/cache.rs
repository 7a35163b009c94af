//! The paged cache, and how a token's keys and values are written to it.
//!
//! A block holds, for each of its layers and KV heads, pages of 16 tokens. A page is already the right operand of both
//! products: keys with lanes across tokens, then values in slices of 32 dimensions with lanes across those, then a
//! scale for each key and each value.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use tokenmill_backend::{Attention, CacheFormat, CacheGroup, CacheLayout, HeadShape};

use super::{Head, Plan};
use crate::memory::{Line, Region};
use crate::product::{Product, finest_step};
use crate::recurrent::States;
use crate::rows::PADDING;
use crate::simd::{LANES, Simd, VECTOR_BYTES, prefetch, prefetch_to_write};
use crate::{Cpu, Pool, Precision, fp8};

/// Tokens in a page.
pub const PAGE: usize = CacheLayout::BLOCK_UNIT;
/// The largest element of a quantised key or query. A paired product adds one of each.
pub const MAX_KEY: f32 = 16_383.0;
/// The largest quantised value. With [`super::softmax::WEIGHT_NORM`] it keeps a tile's sums within an `i32`.
pub const MAX_VALUE: f32 = 5790.0;

#[derive(Clone, Copy, Default)]
pub struct PageShape {
    /// The head size, padded.
    pub dimensions: usize,
    /// Bytes of a key's or value's element. FP8 pages also halve their scales, which are powers of two.
    pub element: usize,
}

impl PageShape {
    pub fn new(head_size: usize, format: CacheFormat, precision: Precision) -> Self {
        let element = if format == CacheFormat::Fp8 && precision == Precision::Int16 { 1 } else { precision.bytes() };
        Self { dimensions: head_size.next_multiple_of(PADDING), element }
    }

    #[inline(always)]
    pub fn is_fp8(self) -> bool {
        self.element == 1
    }

    /// The shape that the products read.
    #[inline(always)]
    pub fn widened(self) -> Self {
        Self { element: self.element.max(2), ..self }
    }

    #[inline(always)]
    pub fn values_at(self) -> usize {
        PAGE * self.dimensions * self.element
    }

    #[inline(always)]
    pub fn scales_at(self) -> usize {
        2 * self.values_at()
    }

    #[inline(always)]
    pub fn bytes(self) -> usize {
        self.scales_at() + 2 * PAGE * if self.is_fp8() { 2 } else { 4 }
    }

    /// Asks for the lines that hold a token's value, and with `is_new` for those that all of the page's tokens share.
    #[inline(always)]
    pub fn prefetch(self, page: *const u8, token: usize, is_new: bool) {
        if is_new {
            prefetch_to_write(page, self.values_at());
            prefetch_to_write(page.wrapping_add(self.scales_at()), self.bytes() - self.scales_at());
        }
        let token_bytes = PADDING * self.element;
        for slice in 0..self.dimensions / PADDING {
            prefetch_to_write(
                page.wrapping_add(self.values_at() + (slice * PAGE + token / 2 * 2) * token_bytes),
                2 * token_bytes,
            );
        }
    }

    /// Stores one token of one head. `fp8_scales` asks for rounding to FP8, which an FP8 page needs.
    ///
    /// # Safety
    /// `page` must be a page of this shape, whose `token` nobody else reads or writes meanwhile.
    #[inline(always)]
    pub unsafe fn write<S: Simd, P: Product>(
        self,
        page: *mut u8,
        token: usize,
        key_and_value: [&mut [Line]; 2],
        fp8_scales: Option<[f32; 2]>,
        scratch: &mut [Head; 2],
    ) {
        let [key, value] = key_and_value;
        let [keys, values] = scratch;
        let (key_step, key_bytes) = self.encode::<S, P>(key, MAX_KEY, fp8_scales.map(|s| s[0]), keys);
        let (value_step, value_bytes) = self.encode::<S, P>(value, MAX_VALUE, fp8_scales.map(|s| s[1]), values);
        // A key's scale is masked where the token is not visible, and a value's is not. So NaN goes in the key's alone.
        let steps = if value_step.is_nan() { [f32::NAN, 0.0] } else { [key_step, value_step] };

        let per_lane = 4 / P::BYTES;
        let key_at = |dimension: usize| (dimension / per_lane * PAGE + token) * per_lane + dimension % per_lane;
        let value_at = |dimension: usize| {
            let lane =
                (dimension / PADDING * PAGE + token - token % per_lane) / per_lane * PADDING + dimension % PADDING;
            PAGE * self.dimensions + lane * per_lane + token % per_lane
        };
        // SAFETY: both functions stay below the page's element count, and touch this token's elements alone.
        unsafe {
            if P::INTEGER && self.is_fp8() {
                // Each stored vector holds two widened ones: the first in its high bytes.
                let byte = |element: usize| element / 64 * 64 + element % 32 * 2 + 1 - element / 32 % 2;
                for dimension in 0..self.dimensions {
                    page.add(byte(key_at(dimension))).write(key_bytes[dimension]);
                    page.add(byte(value_at(dimension))).write(value_bytes[dimension]);
                }
                let scales = page.add(self.scales_at()).cast::<u16>();
                scales.add(token).write((steps[0].to_bits() >> 16) as u16);
                scales.add(PAGE + token).write((steps[1].to_bits() >> 16) as u16);
                return;
            }
            for (lane, &bits) in cast_slice::<u8, u32>(key_bytes).iter().enumerate() {
                page.add(key_at(lane * per_lane) * P::BYTES).cast::<u32>().write(bits);
            }
            for (slice, elements) in value_bytes.chunks_exact(PADDING * P::BYTES).enumerate() {
                let to = page.add(value_at(slice * PADDING) * P::BYTES);
                for (lane, element) in elements.chunks_exact(P::BYTES).enumerate() {
                    to.add(lane * 4).copy_from_nonoverlapping(element.as_ptr(), P::BYTES);
                }
            }
            let scales = page.add(self.scales_at()).cast::<f32>();
            scales.add(token).write(steps[0]);
            scales.add(PAGE + token).write(steps[1]);
        }
    }

    /// A head's stored elements, in `out`, and the value of one unit. With an FP8 scale, that scale is left out.
    #[inline(always)]
    fn encode<'a, S: Simd, P: Product>(
        self,
        head: &mut [Line],
        max_element: f32,
        fp8_scale: Option<f32>,
        out: &'a mut Head,
    ) -> (f32, &'a [u8]) {
        let out: &mut [u8] = &mut cast_slice_mut(out)[..self.dimensions * self.element];
        assert_eq!(head.len() * LANES, self.dimensions);
        let is_fp8 = P::INTEGER && self.is_fp8();
        let mut step = finest_step::<S>(head, max_element);
        if step.is_nan() {
            out.fill(0);
            return (step, out);
        }
        if let Some(scale) = fp8_scale {
            cast_slice_mut::<_, f32>(head).iter_mut().for_each(|value| *value = fp8::round(*value / scale));
            step = finest_step::<S>(head, if is_fp8 { max_element.min(fp8::MAX_WIDENED) } else { max_element });
        }
        if !is_fp8 {
            // SAFETY: `out` has room for the head.
            unsafe { P::store::<S>(head, step, out.as_mut_ptr()) };
            return (if P::INTEGER { step } else { 1.0 }, out);
        }
        let step = fp8::power_of_two_step(step);
        out.iter_mut().zip(cast_slice::<_, f32>(head)).for_each(|(out, value)| *out = fp8::encode(value / step));
        (step, out)
    }

    /// Turns an FP8 page into an int16 one.
    ///
    /// # Safety
    /// `from` must be a page of this shape, and `to` must have room for a widened one.
    #[inline(always)]
    pub unsafe fn widen<S: Simd>(self, from: *const u8, to: *mut u8, next: *const u8) {
        // SAFETY: the caller's.
        unsafe {
            for at in (0..self.scales_at()).step_by(VECTOR_BYTES) {
                prefetch(next.wrapping_add(at));
                let both = S::load(from.add(at));
                fp8::widen(both).store(to.add(2 * at));
                fp8::widen(both.shl16(8)).store(to.add(2 * at + VECTOR_BYTES));
            }
            for at in [self.scales_at(), self.scales_at() + 2 * PAGE] {
                S::load_bf16(from.add(at)).store(to.add(2 * at));
            }
        }
    }
}

pub struct Cache {
    memory: Region,
    /// Unlike its address, no later cache has the same.
    pub(super) id: u64,
    pub(super) layout: CacheLayout,
    /// For each group.
    pub(super) pages: Vec<PageShape>,
    block_bytes: usize,
    blocks: usize,
}

impl Cache {
    pub(crate) fn block_bytes(layout: &CacheLayout, precision: Precision) -> usize {
        let pages = layout.largest(|&CacheGroup { layers, heads, .. }| {
            let page = PageShape::new(heads.head_size, layout.format, precision);
            layers * heads.kv_heads * (layout.block_size / PAGE) * page.bytes()
        });
        pages.max(layout.state.block_values * size_of::<f32>())
    }

    pub(crate) fn new(layout: &CacheLayout, blocks: usize, precision: Precision) -> Result<Self> {
        assert!(layout.block_size > 0 && layout.block_size.is_multiple_of(PAGE));
        assert!(layout.state.block_values.is_multiple_of(LANES));
        let mut pages = Vec::new();
        for CacheGroup { heads, .. } in &layout.groups {
            assert!(heads.head_size <= HeadShape::MAX_SIZE && heads.query_heads.is_multiple_of(heads.kv_heads));
            pages.push(PageShape::new(heads.head_size, layout.format, precision));
        }
        let block_bytes = Self::block_bytes(layout, precision);
        let bytes = blocks.checked_mul(block_bytes).context("the KV cache is too large to address")?;
        static CACHES: AtomicU64 = AtomicU64::new(0);
        let id = CACHES.fetch_add(1, Ordering::Relaxed);
        let memory = Region::reserve(bytes, "the KV cache")?;
        Ok(Self { memory, id, layout: layout.clone(), pages, block_bytes, blocks })
    }

    /// Backs the blocks that `plan` writes. The scheduler takes new blocks in order, so those before them are in use.
    pub(crate) fn commit(&self, plan: &Plan, pool: &Pool) {
        let last = plan.groups.iter().flat_map(|group| &group.writes).map(|write| write.0).max();
        let last = last.max(plan.states.last_written);
        self.memory.commit(last.map_or(0, |offset| (offset + 1).next_multiple_of(self.block_bytes)), pool);
    }

    pub(crate) fn export(&self, blocks: &[u32]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(blocks.len() * self.block_bytes);
        for &block in blocks {
            let start = self.memory.base().wrapping_add(self.block_offset(block));
            // SAFETY: the block is in the region, and every writer borrows the cache mutably.
            bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(start, self.block_bytes) });
        }
        bytes
    }

    pub(crate) fn import(&mut self, blocks: &[u32], bytes: &[u8], pool: &Pool) {
        assert_eq!(bytes.len(), blocks.len() * self.block_bytes, "the bytes fill the blocks");
        for (&block, bytes) in blocks.iter().zip(bytes.chunks_exact(self.block_bytes)) {
            let offset = self.block_offset(block);
            self.memory.commit(offset + bytes.len(), pool);
            // SAFETY: the block is in the region, which is borrowed mutably.
            unsafe { self.memory.base().add(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
    }

    /// Where the page with `position` lies for a group's first layer and head.
    pub(super) fn page_offset(&self, group: usize, table: &[u32], position: usize) -> usize {
        let block_size = self.layout.block_size;
        self.block_offset(table[position / block_size]) + position % block_size / PAGE * self.pages[group].bytes()
    }

    pub(super) fn block_offset(&self, block: u32) -> usize {
        assert!((block as usize) < self.blocks, "block {block} is outside the cache");
        block as usize * self.block_bytes
    }

    /// Where the block starts that `offset` lies in.
    pub(super) fn block_start(&self, offset: usize) -> usize {
        offset - offset % self.block_bytes
    }

    pub(crate) fn states<'a>(&'a mut self, plan: &'a Plan) -> States<'a> {
        assert!(plan.cache == self.id, "the plan is for another cache");
        // SAFETY: the plan is this cache's, which stays borrowed.
        unsafe { States::new(&plan.states, self.memory.base(), self.layout.state) }
    }

    /// What [`Self::page_offset`] counts from, for a layer's head.
    #[inline(always)]
    pub(super) fn head_base(&self, layer: &Attention<Cpu>, head: usize) -> *mut u8 {
        let CacheGroup { layers, heads, .. } = self.layout.groups[layer.group];
        assert!(layer.slot < layers && head < heads.kv_heads);
        let head_bytes = self.layout.block_size / PAGE * self.pages[layer.group].bytes();
        self.memory.base().wrapping_add((layer.slot * heads.kv_heads + head) * head_bytes)
    }
}
