//! The processor's flag that says that a float has overflowed on this thread.

use std::ffi::c_int;

/// C's `FE_OVERFLOW`.
const OVERFLOW: c_int = if cfg!(target_arch = "x86_64") { 8 } else { 4 };

// SAFETY: these are their signatures in C. They touch only the flags, on which no Rust code relies.
unsafe extern "C" {
    safe fn feclearexcept(flags: c_int) -> c_int;
    safe fn fetestexcept(flags: c_int) -> c_int;
}

pub(crate) fn forget_overflow() {
    feclearexcept(OVERFLOW);
}

/// Whether a float overflowed between [`forget_overflow`] and the working out of `result`.
pub(crate) fn has_overflowed_for<T>(result: &T) -> bool {
    std::hint::black_box(result);
    fetestexcept(OVERFLOW) != 0
}
