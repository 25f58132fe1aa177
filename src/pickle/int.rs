//! Integers of any size, in the little-endian two's complement that pickles use.

/// The shortest spelling of the same number.
pub(crate) fn trim(mut bytes: &[u8]) -> &[u8] {
    while let [.., next, last] = *bytes
        && last == sign_fill(next)
    {
        bytes = &bytes[..bytes.len() - 1];
    }
    bytes
}

/// The number in exactly `N` bytes, if it fits.
fn extend<const N: usize>(bytes: &[u8]) -> Option<[u8; N]> {
    let bytes = trim(bytes);
    let mut wide = [bytes.last().copied().map_or(0, sign_fill); N];
    wide.get_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(wide)
}

fn sign_fill(top: u8) -> u8 {
    if top < 0x80 { 0 } else { 0xff }
}

pub(super) fn to_i64(bytes: &[u8]) -> Option<i64> {
    extend(bytes).map(i64::from_le_bytes)
}

pub(super) fn to_i128(bytes: &[u8]) -> Option<i128> {
    extend(bytes).map(i128::from_le_bytes)
}

pub(super) fn to_u128(bytes: &[u8]) -> Option<u128> {
    let [low @ .., 0] = extend::<17>(bytes)? else { return None };
    Some(u128::from_le_bytes(low))
}

pub(super) fn from_u128(value: u128) -> [u8; 17] {
    let mut bytes = [0; 17];
    bytes[..16].copy_from_slice(&value.to_le_bytes());
    bytes
}
