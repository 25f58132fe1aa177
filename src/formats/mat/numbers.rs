//! Numbers as they are stored, which is often in a narrower type than their class.

use crate::formats::env::Env;
use crate::formats::error::{Error, Result};
use crate::pickle::Buffer;
use crate::tensor::{ElementType, Storage};

#[derive(Clone, Copy)]
pub(super) struct Numbers<'a> {
    pub element: &'static ElementType,
    pub bytes: &'a [u8],
    pub is_big: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Number {
    Whole(i128),
    Float(f64),
}

impl Number {
    pub(super) fn whole(self) -> i128 {
        match self {
            Self::Whole(number) => number,
            Self::Float(number) => number as i128,
        }
    }

    pub(super) fn float(self) -> f64 {
        match self {
            Self::Whole(number) => number as f64,
            Self::Float(number) => number,
        }
    }

    /// Too large a number becomes one that no index can be.
    pub(super) fn index(self) -> i64 {
        self.whole().try_into().unwrap_or(-1)
    }
}

impl Numbers<'_> {
    pub(super) fn len(self) -> usize {
        self.bytes.len() / self.element.size
    }

    /// At most `count` of them.
    pub(super) fn first(self, count: usize) -> Self {
        Self { bytes: &self.bytes[..self.len().min(count) * self.element.size], ..self }
    }

    pub(super) fn iter(self) -> impl Iterator<Item = Number> {
        let (size, kind) = (self.element.size, self.element.name.as_bytes()[0]);
        self.bytes.chunks_exact(size).map(move |bytes| {
            let push = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
            let bits = if self.is_big {
                bytes.iter().fold(0, push)
            } else {
                bytes.iter().rev().fold(0, push)
            };
            let spare = 64 - 8 * size;
            match (kind, size) {
                (b'f', 4) => Number::Float(f32::from_bits(bits as u32).into()),
                (b'f', _) => Number::Float(f64::from_bits(bits)),
                (b'i', _) => Number::Whole(((bits << spare) as i64 >> spare).into()),
                _ => Number::Whole(bits.into()),
            }
        })
    }
}

/// Little-endian numbers of the type `to`: the real ones, or both kinds in turn.
pub(super) fn convert(
    to: &ElementType,
    real: Numbers<'_>,
    imaginary: Option<Numbers<'_>>,
    env: &Env,
) -> Result<Buffer> {
    let parts = 1 + imaginary.iter().len();
    Storage::filled(real.len() * parts * to.size, env.placement, |out| {
        if parts == 1 && real.element == to {
            out.copy_from_slice(&real.bytes[..out.len()]);
            if real.is_big {
                to.swap(out);
            }
            return Ok(());
        }
        for (part, numbers) in [real].into_iter().chain(imaginary).enumerate() {
            for (slot, number) in
                out.chunks_exact_mut(to.size).skip(part).step_by(parts).zip(numbers.iter())
            {
                let bits = match to.name {
                    "float64" => number.float().to_bits(),
                    "float32" => (number.float() as f32).to_bits().into(),
                    "bool" => (number.float() != 0.0).into(),
                    _ => number.whole() as u64,
                };
                slot.copy_from_slice(&bits.to_le_bytes()[..to.size]);
            }
        }
        Ok::<_, Error>(())
    })
}
