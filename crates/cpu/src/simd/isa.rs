//! Choosing an instruction set at run time.

use std::fmt;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(pub(crate) Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni {
        pairs: bool,
    },
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl Isa {
    /// Plain Rust, which runs anywhere.
    pub const PORTABLE: Self = Self(Kind::Portable);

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
                kinds.push(Kind::Avx2);
            }
        }
        #[cfg(target_arch = "aarch64")]
        kinds.push(Kind::Neon);
        kinds.push(Kind::Portable);
        kinds.into_iter().map(Self).collect()
    }

    pub fn best() -> Self {
        Self::available()[0]
    }

    /// Whether large products go through [`crate::pairs`].
    pub(crate) fn pairs(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        return matches!(self.0, Kind::Avx512Vnni { pairs: true } | Kind::Avx2);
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
        f.pad(match self.0 {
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
            Kind::Avx2 => "avx2",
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
        match $isa.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Kind::Avx512Vnni { .. } => with_simd!(@in avx512::enable, avx512::Avx512, $S => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Kind::AvxVnni => with_simd!(@in avx2::enable_vnni, avx2::AvxVnni, $S => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Kind::Avx2 => with_simd!(@in avx2::enable, avx2::Avx2, $S => $body),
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
