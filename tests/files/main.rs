//! Files and fingerprints, against real torch and joblib.

#[path = "../common/mod.rs"]
mod common;

mod corpus;
mod damage;
mod fingerprints;
mod round_trips;

use pickling_queue::formats::{Compression, Format, Saver};
use serde::Serialize;

const WRITTEN: [Format; 4] = [Format::Pickle, Format::Joblib, Format::Torch, Format::TorchTar];
const COMPRESSORS: [Compression; 8] = {
    use Compression::*;
    [None, Zlib, Gzip, Bz2, Xz, Lzma, Lz4, Zstd]
};

fn saved(value: &impl Serialize, format: Format, compression: Compression) -> Vec<u8> {
    let mut bytes = Vec::new();
    Saver::new().format(format).compression(compression).save_to(&mut bytes, value).unwrap();
    bytes
}
