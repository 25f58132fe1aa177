//! Single elements of any dtype, as numbers.

use super::DType;

/// An element, with nothing lost.
#[derive(Clone, Copy, Debug)]
pub(super) enum Number {
    /// A bool counts as one too.
    Whole(i128),
    Real(f64),
    Complex(f64, f64),
}

/// A binary float that Rust has no type for: a sign, an exponent and a fraction.
#[derive(Clone, Copy)]
struct SmallFloat {
    exponent_bits: u32,
    fraction_bits: u32,
    /// If not, the highest exponent holds numbers too, but for one NaN.
    has_infinity: bool,
}

const F16: SmallFloat = SmallFloat { exponent_bits: 5, fraction_bits: 10, has_infinity: true };
const BF16: SmallFloat = SmallFloat { exponent_bits: 8, fraction_bits: 7, has_infinity: true };
const E4M3: SmallFloat = SmallFloat { exponent_bits: 4, fraction_bits: 3, has_infinity: false };
const E5M2: SmallFloat = SmallFloat { exponent_bits: 5, fraction_bits: 2, has_infinity: true };

/// Two to this power, which a double must be able to hold as a normal number.
#[inline]
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl SmallFloat {
    #[inline]
    fn sign(self) -> u16 {
        1 << (self.exponent_bits + self.fraction_bits)
    }

    /// The least magnitude that is not a finite number.
    #[inline]
    fn end(self) -> u16 {
        self.sign() - if self.has_infinity { 1 << self.fraction_bits } else { 1 }
    }

    /// The exponent of the least normal number.
    #[inline]
    fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    #[inline]
    fn decode(self, bits: u16) -> f64 {
        let magnitude = bits & (self.sign() - 1);
        let value = if magnitude < self.end() {
            // Each step above the least exponent doubles the unit. The rest counts units.
            let steps = (magnitude >> self.fraction_bits).saturating_sub(1);
            let unit = self.least_exponent() + i32::from(steps) - self.fraction_bits as i32;
            f64::from(magnitude - (steps << self.fraction_bits)) * power_of_two(unit)
        } else if self.has_infinity && magnitude == self.end() {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if bits & self.sign() == 0 { value } else { -value }
    }

    /// The nearest, with ties to even. Nothing if that is out of range.
    #[inline]
    fn encode(self, value: f64) -> Option<u16> {
        let magnitude = if value.is_nan() {
            self.sign() - 1
        } else if value.is_infinite() {
            self.has_infinity.then(|| self.end())?
        } else {
            let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(self.least_exponent());
            let units = (value.abs() * power_of_two(self.fraction_bits as i32 - exponent))
                .round_ties_even();
            let steps = (exponent - self.least_exponent()) as u32;
            let magnitude = (steps << self.fraction_bits) + units as u32;
            u16::try_from(magnitude).ok().filter(|&it| it < self.end())?
        };
        Some(magnitude | if value.is_sign_negative() { self.sign() } else { 0 })
    }
}

impl Number {
    /// The element that is all of these little-endian `bytes`.
    #[inline(always)]
    pub(super) fn read(dtype: DType, bytes: &[u8]) -> Self {
        macro_rules! as_a {
            ($type:ty) => {
                bytemuck::pod_read_unaligned::<$type>(bytes)
            };
        }
        match dtype {
            DType::Bool => Self::Whole((as_a!(u8) != 0).into()),
            DType::U8 => Self::Whole(as_a!(u8).into()),
            DType::U16 => Self::Whole(as_a!(u16).into()),
            DType::U32 => Self::Whole(as_a!(u32).into()),
            DType::U64 => Self::Whole(as_a!(u64).into()),
            DType::I8 => Self::Whole(as_a!(i8).into()),
            DType::I16 => Self::Whole(as_a!(i16).into()),
            DType::I32 => Self::Whole(as_a!(i32).into()),
            DType::I64 => Self::Whole(as_a!(i64).into()),
            DType::F8E4M3 => Self::Real(E4M3.decode(as_a!(u8).into())),
            DType::F8E5M2 => Self::Real(E5M2.decode(as_a!(u8).into())),
            DType::F16 => Self::Real(F16.decode(as_a!(u16))),
            DType::BF16 => Self::Real(BF16.decode(as_a!(u16))),
            DType::F32 => Self::Real(as_a!(f32).into()),
            DType::F64 => Self::Real(as_a!(f64)),
            DType::Complex64 => Self::Complex(as_a!([f32; 2])[0].into(), as_a!([f32; 2])[1].into()),
            DType::Complex128 => Self::Complex(as_a!([f64; 2])[0], as_a!([f64; 2])[1]),
        }
    }

    /// Fills `out` with it as an element of `dtype`. Nothing if it is out of that one's range.
    #[inline(always)]
    pub(super) fn write(self, dtype: DType, out: &mut [u8]) -> Option<()> {
        macro_rules! put {
            ($value:expr) => {
                out.copy_from_slice(bytemuck::bytes_of(&$value))
            };
        }
        match dtype {
            DType::Bool => put!(u8::from(self.parts() != [0.0; 2])),
            DType::U8 => put!(self.whole::<u8>()?),
            DType::U16 => put!(self.whole::<u16>()?),
            DType::U32 => put!(self.whole::<u32>()?),
            DType::U64 => put!(self.whole::<u64>()?),
            DType::I8 => put!(self.whole::<i8>()?),
            DType::I16 => put!(self.whole::<i16>()?),
            DType::I32 => put!(self.whole::<i32>()?),
            DType::I64 => put!(self.whole::<i64>()?),
            DType::F8E4M3 => put!(E4M3.encode(self.real()?)? as u8),
            DType::F8E5M2 => put!(E5M2.encode(self.real()?)? as u8),
            DType::F16 => put!(F16.encode(self.real()?)?),
            DType::BF16 => put!(BF16.encode(self.real()?)?),
            DType::F32 => put!(single(self.real()?)?),
            DType::F64 => put!(self.real()?),
            DType::Complex64 => put!([single(self.parts()[0])?, single(self.parts()[1])?]),
            DType::Complex128 => put!(self.parts()),
        }
        Some(())
    }

    #[inline(always)]
    fn parts(self) -> [f64; 2] {
        match self {
            // The processor converts from 64 bits, and a library from 128.
            Self::Whole(whole) => {
                [i64::try_from(whole).map_or(whole as u64 as f64, |it| it as f64), 0.0]
            }
            Self::Real(real) => [real, 0.0],
            Self::Complex(real, imaginary) => [real, imaginary],
        }
    }

    #[inline(always)]
    fn real(self) -> Option<f64> {
        let [real, imaginary] = self.parts();
        (imaginary == 0.0).then_some(real)
    }

    #[inline(always)]
    fn whole<T: TryFrom<i128>>(self) -> Option<T> {
        match self {
            Self::Whole(whole) => whole.try_into().ok(),
            _ => (self.real().filter(|real| !real.is_nan())? as i128).try_into().ok(),
        }
    }
}

#[inline(always)]
fn single(double: f64) -> Option<f32> {
    Some(double as f32).filter(|single| single.is_finite() || !double.is_finite())
}

impl std::fmt::Display for Number {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Whole(whole) => write!(f, "{whole}"),
            Self::Real(real) => write!(f, "{real:?}"),
            Self::Complex(real, imaginary) => write!(f, "{real:?}{imaginary:+?}i"),
        }
    }
}
