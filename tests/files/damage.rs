//! Damaged files, and saves that fail.

use pickling_queue::formats::{Compression, ErrorKind, Format, Loader};
use pickling_queue::pickle::Value;
use pickling_queue::{Tensor, load, save};

use crate::common::{alone, assert_mentions, filled, shrink_dev_shm};
use crate::{COMPRESSORS, WRITTEN, saved};

#[test]
fn a_file_that_is_cut_short_is_an_error_that_names_it() {
    let (folder, value) = (tempfile::tempdir().unwrap(), ("name", filled(3, 20_000)));
    let path = folder.path().join("cut.bin");
    for format in WRITTEN {
        for compression in COMPRESSORS {
            let bytes = saved(&value, format, compression);
            // A tar ends in padding.
            let is_padded = (format, compression) == (Format::TorchTar, Compression::None);
            let end = bytes.len() - if is_padded { 1536 } else { 0 };
            for len in (0..end).step_by(1 + end / 40).chain([end - 1]) {
                std::fs::write(&path, &bytes[..len]).unwrap();
                let error = load::<Value>(&path).err();
                let error =
                    error.unwrap_or_else(|| panic!("{format:?} {compression:?} {len} of {end}"));
                assert_eq!(error.kind(), ErrorKind::Damaged, "{error}");
                assert_mentions(error, &["cut.bin"]);
            }
        }
    }
}

#[test]
fn a_flipped_bit_in_a_tensor_fails_its_checksum() {
    let mut bytes = saved(&filled(3, 20_000), Format::Torch, Compression::None);
    bytes[10_000] ^= 1;
    assert_mentions(
        Loader::new().load_bytes::<Tensor>(&bytes).unwrap_err(),
        &["data/0", "checksum"],
    );
}

#[test]
fn a_file_may_expand_only_to_the_limit() {
    for format in WRITTEN {
        for compression in &COMPRESSORS[1..] {
            let bytes = saved(&filled(0, 1 << 20), format, *compression);
            let error = Loader::new().max_size(1 << 19).load_bytes::<Tensor>(&bytes).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Limit, "{format:?} {compression:?}: {error}");
            assert_mentions(error, &["524288", "max_size"]);
            Loader::new().max_size(1 << 21).load_bytes::<Tensor>(&bytes).unwrap();
        }
    }
}

#[test]
fn a_size_that_is_only_claimed_takes_no_memory() {
    let flow = [*b"PIEH", 99_999_i32.to_le_bytes(), 99_999_i32.to_le_bytes()].concat();
    assert_mentions(Loader::new().load_bytes::<Tensor>(&flow).unwrap_err(), &["cut short"]);
}

#[test]
#[ignore = "it needs root"]
fn a_full_disk_leaves_the_old_file_and_nothing_else_as_root() {
    alone(|| {
        shrink_dev_shm("1m");
        for path in ["/dev/shm/a.pt", "/dev/shm/a.joblib", "/dev/shm/a.tar"] {
            save(path, &filled(1, 100)).unwrap();
            let error = save(path, &filled(2, 2 << 20)).unwrap_err();
            assert_eq!(error.io_error().unwrap().kind(), std::io::ErrorKind::StorageFull);
            assert_eq!(load::<Tensor>(path).unwrap(), filled(1, 100));
        }
        assert_eq!(std::fs::read_dir("/dev/shm").unwrap().count(), 3);
    });
}

#[test]
fn the_limit_counts_values_as_well_as_bytes() {
    let nothings = vec![(); 100_000];
    for format in WRITTEN {
        let bytes = saved(&nothings, format, Compression::Gzip);
        let error = Loader::new().max_size(1 << 20).load_bytes::<Value>(&bytes).unwrap_err();
        assert_mentions(error, &["objects", "1048576", "max_size"]);
        assert_eq!(Loader::new().load_bytes::<Vec<()>>(&bytes).unwrap(), nothings);
    }
}
