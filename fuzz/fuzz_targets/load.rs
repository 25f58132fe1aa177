//! Any file gives a value or an error, as whichever format it is taken for.

#![no_main]

use pickling_queue::formats::{Format, Loader, Saver};
use pickling_queue::pickle::Value;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let loader = Loader::new().max_size(1 << 20);
    let told = [Format::Flo, Format::Mat, Format::Categories].map(|format| loader.format(format));
    let mut stream = input;
    while let Ok(Some(_)) = loader.load_next::<Value>(&mut stream) {}
    for loader in told.into_iter().chain([loader]) {
        let Ok(value) = loader.load_bytes::<Value>(input) else { continue };
        use Format::*;
        for format in [Pickle, Torch, TorchTar, Npy, Npz, Safetensors] {
            let _ = Saver::new().format(format).save_to(std::io::sink(), &value);
        }
    }
});
