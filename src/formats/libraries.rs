//! Which array libraries a pickle names. That decides what must be done to load it.

use crate::pickle::ops::{OldOp, Op, module_and_name};

/// The modules of joblib's wrappers.
pub(super) const JOBLIB_MODULES: [&str; 2] =
    ["joblib.numpy_pickle", "sklearn.externals.joblib.numpy_pickle"];

/// A set of libraries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Libraries(u8);

impl Libraries {
    const NONE: Self = Self(0);
    pub(super) const NUMPY: Self = Self(1);
    pub(super) const JOBLIB: Self = Self(2);
    /// torch's tensors and storages. Its top module has only dtypes, sizes and the like.
    pub(super) const TORCH: Self = Self(4);

    #[inline]
    fn of_module(module: &[u8]) -> Self {
        let is_in = |package: &str| {
            matches!(module.strip_prefix(package.as_bytes()), Some([] | [b'.', ..]))
        };
        match module.first() {
            Some(b'n') if is_in("numpy") => Self::NUMPY,
            Some(b't') if module.starts_with(b"torch.") => Self::TORCH,
            Some(b'p') if is_in("pickling_queue._numpy") => Self::NUMPY,
            Some(b'p') if is_in("pickling_queue._torch") => Self::TORCH,
            Some(b'j' | b's')
                if JOBLIB_MODULES.iter().any(|it| module.starts_with(it.as_bytes())) =>
            {
                Self::JOBLIB
            }
            _ => Self::NONE,
        }
    }
}

/// Follows a pickle's operations, to find the libraries whose classes and functions it names.
///
/// `STACK_GLOBAL` takes its module from the stack, where a pickler has just put it as text or
/// fetched it from the memo. A value that got there in any other way is taken to be any text of the
/// pickle. So a library is never missed, and one too many only costs time.
#[derive(Default)]
pub(super) struct Names {
    named: Libraries,
    /// The libraries that any text so far would name, if it were a module.
    texts: Libraries,
    /// The same for the value below the top of the stack, for the top, and for each entry of the
    /// memo.
    below: Libraries,
    top: Libraries,
    memo: Vec<Libraries>,
    /// Whether the pickle numbers its memo itself, so that `memo` does not follow it.
    has_own_numbers: bool,
}

impl Names {
    pub(super) fn include(&self, library: Libraries) -> bool {
        self.named.0 & library.0 != 0
    }

    #[inline(always)]
    pub(super) fn follow(&mut self, op: Op<'_>) {
        match op {
            Op::Str(text) | Op::Old(OldOp::BinString | OldOp::Unicode, text) => {
                self.push(Libraries::of_module(text));
                self.texts.0 |= self.top.0;
            }
            Op::Get(number) => {
                let known = self.memo.get(number as usize).filter(|_| !self.has_own_numbers);
                self.push(known.copied().unwrap_or(self.texts));
            }
            Op::Put(None) => self.memo.push(self.top),
            Op::Put(Some(_)) | Op::Old(OldOp::Put, _) => self.has_own_numbers = true,
            Op::Frame => {}
            _ => {
                match op {
                    Op::Global => self.named.0 |= self.below.0,
                    Op::Old(OldOp::Global | OldOp::Inst, lines) => {
                        self.named.0 |= Libraries::of_module(module_and_name(lines)[0]).0;
                    }
                    _ => {}
                }
                (self.below, self.top) = (self.texts, self.texts);
            }
        }
    }

    #[inline(always)]
    fn push(&mut self, libraries: Libraries) {
        (self.below, self.top) = (self.top, libraries);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pickle::ops::Lexer;

    fn named_in(pickle: &[u8]) -> Libraries {
        let (mut names, mut lexer) = (Names::default(), Lexer::new(pickle, 0));
        while lexer.position() < pickle.len() {
            names.follow(lexer.read().unwrap());
        }
        names.named
    }

    #[test]
    fn a_module_counts_however_it_reaches_the_stack() {
        for pickle in [
            &b"cnumpy\ndtype\n"[..],
            b"(inumpy.core\ndtype\n",
            b"\x8c\x05numpy\x94\x8c\x05dtype\x94\x93",
            b"\x8c\x05numpy\x94]\x94h\x00\x8c\x05dtype\x93",
            b"\x8c\x05numpy\x940\x8c\x01aq\x07h\x00\x940h\x02\x8c\x05dtype\x93",
            b"\x8c\x05numpy\x8c\x01a0\x8c\x05dtype\x93",
            b"\x8c\x05numpy\x8c\x01a0\x940h\x00\x8c\x05dtype\x93",
        ] {
            assert_eq!(named_in(pickle), Libraries::NUMPY, "{}", pickle.escape_ascii());
        }
    }

    #[test]
    fn text_that_is_no_module_names_nothing() {
        for pickle in [
            &b"\x8c\x05numpy\x94\x8c\x08torch.nn\x94"[..],
            b"\x8c\x05numpy\x94\x8c\x03app\x94\x8c\x01A\x94\x93\x94h\x01h\x00\x93",
            b"cnumpyro\nSample\n",
        ] {
            assert_eq!(named_in(pickle), Libraries::NONE, "{}", pickle.escape_ascii());
        }
    }
}
