//! Choosing an instruction set at run time.

use std::fmt;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa {
    pub(crate) kind: Kind,
    pub(crate) tiles: Option<TileKind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TileKind {
    /// Only beside AVX-512.
    #[cfg(target_arch = "x86_64")]
    Amx,
    /// Only beside the portable vectors.
    Twin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni {
        pairs: bool,
    },
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "x86_64")]
    Avx2 {
        factors: bool,
    },
    #[cfg(target_arch = "aarch64")]
    NeonDot,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl Isa {
    /// Plain Rust, which runs anywhere.
    pub const PORTABLE: Self = Self { kind: Kind::Portable, tiles: None };

    /// Every instruction set that runs here, fastest first.
    pub fn available() -> Vec<Self> {
        let mut kinds = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            if has!("avx2") && has!("fma") && has!("f16c") {
                if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") && has!("avx512vnni") {
                    kinds.extend([is_zen5(), !is_zen5()].map(|pairs| Kind::Avx512Vnni { pairs }));
                }
                if has!("avxvnni") {
                    kinds.push(Kind::AvxVnni);
                }
                kinds.extend([true, false].map(|factors| Kind::Avx2 { factors }));
            }
        }
        #[cfg(target_arch = "aarch64")]
        kinds.extend(
            std::arch::is_aarch64_feature_detected!("dotprod").then_some(Kind::NeonDot).into_iter().chain([Kind::Neon]),
        );
        kinds.push(Kind::Portable);
        let mut all = Vec::from_iter(kinds.into_iter().map(|kind| Self { kind, tiles: None }));
        #[cfg(target_arch = "x86_64")]
        if matches!(all[0].kind, Kind::Avx512Vnni { .. }) && super::amx::is_usable() {
            all.insert(0, Self { tiles: Some(TileKind::Amx), ..all[0] });
        }
        all.push(Self { tiles: Some(TileKind::Twin), ..Self::PORTABLE });
        all
    }

    pub fn best() -> Self {
        Self::available()[0]
    }

    /// Whether large products go through [`crate::pairs`].
    pub(crate) fn pairs(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return matches!(self.kind, Kind::Avx512Vnni { pairs: true } | Kind::Avx2 { .. });
        #[cfg(not(target_arch = "x86_64"))]
        false
    }

    /// Whether it multiplies narrow weights without rounding them to bytes. No other has bits of its own.
    pub fn is_factored(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return self.kind == Kind::Avx2 { factors: true };
        #[cfg(not(target_arch = "x86_64"))]
        false
    }
}

/// Or a later AMD core. Intel's have no 512-bit pipe that only adds.
#[cfg(target_arch = "x86_64")]
fn is_zen5() -> bool {
    let (vendor, version) = (std::arch::x86_64::__cpuid(0), std::arch::x86_64::__cpuid(1).eax);
    vendor.ebx == u32::from_le_bytes(*b"Auth") && (version >> 8 & 0xF) + (version >> 20 & 0xFF) >= 0x1A
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self.kind {
            _ if self.tiles == Some(TileKind::Twin) => "amx-twin",
            _ if self.tiles.is_some() => "amx",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Vnni { pairs } => {
                if pairs {
                    "avx512-paired"
                } else {
                    "avx512-vnni"
                }
            }
            #[cfg(target_arch = "x86_64")]
            Kind::AvxVnni => "avx-vnni",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 { factors: true } => "avx2-factored",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 { factors: false } => "avx2",
            #[cfg(target_arch = "aarch64")]
            Kind::NeonDot => "neon-dot",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => "neon",
            Kind::Portable => "portable",
        })
    }
}

impl std::str::FromStr for Isa {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let available = Self::available();
        available.iter().copied().find(|isa| isa.to_string() == name).ok_or_else(|| {
            let names: Vec<_> = available.iter().map(Self::to_string).collect();
            format!("this processor runs {}, and not `{name}`", names.join(", "))
        })
    }
}

/// Evaluates `$body`, compiled for `$isa`, with `$S` as that instruction set's vector type.
macro_rules! with_simd {
    ($isa:expr, $S:ident => $body:expr) => {
        match $isa.kind {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Kind::Avx512Vnni { .. } => with_simd!(@in avx512::enable, avx512::Avx512, $S => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Kind::AvxVnni => with_simd!(@in avx2::enable_vnni, avx2::AvxVnni, $S => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Kind::Avx2 { .. } => with_simd!(@in avx2::enable, avx2::Avx2, $S => $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Kind::NeonDot => with_simd!(@in neon::enable_dot, neon::NeonDot, $S => $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Kind::Neon => with_simd!(@in neon::enable, neon::Neon, $S => $body),
            $crate::simd::Kind::Portable => with_simd!(@in portable::enable, portable::Portable, $S => $body),
        }
    };
    (@in $module:ident::$enable:ident, $vector:path, $S:ident => $body:expr) => {{
        use $crate::simd::$module;
        type $S = $vector;
        let kernel = $crate::simd::portable::once(#[inline(always)] || $body);
        #[allow(unused_unsafe)]
        // SAFETY: an `Isa` only exists for an instruction set that the processor has.
        unsafe { $module::$enable(kernel) }
    }};
}
pub(crate) use with_simd;

/// As [`with_simd`] for an instruction set with tiles, with `$T` as their type.
macro_rules! with_tiles {
    ($isa:expr, $S:ident, $T:ident => $body:expr) => {
        match $isa.tiles.expect("the instruction set has tiles") {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::TileKind::Amx => {
                type $T = $crate::simd::amx::Amx;
                with_simd!(@in avx512::enable, avx512::Avx512, $S => $body)
            }
            $crate::simd::TileKind::Twin => {
                type $T = $crate::simd::tiles::Twin;
                with_simd!(@in portable::enable, portable::Portable, $S => $body)
            }
        }
    };
}
pub(crate) use with_tiles;
