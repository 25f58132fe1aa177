//! Shards in every form that Python's users save them in.

use std::path::Path;

use pickling_queue::data::PickledShards;

use crate::common::{assert_mentions, python};
use crate::*;

type Sample = (Tensor, i64);

/// A folder in which `script` has run. It has `x`, whose row `n` is all `n`, and the labels `y`.
fn folder(script: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let start = "import gzip, os, numpy as np\nos.chdir(data.decode())\n\
        y = np.arange(12); x = np.repeat(y, 30_000).reshape(12, -1).astype('u1')\n";
    python(&format!("{start}{script}"), folder.path().to_str().unwrap().as_bytes());
    folder
}

fn labels(shards: PickledShards<Sample>) -> Vec<i64> {
    let mut loader = builder(3).build_streaming(shards).unwrap();
    let mut labels = Vec::new();
    for (rows, numbers) in loader.epoch(0).map(Result::unwrap) {
        let (firsts, numbers) = (rows.select(1, 0).unwrap(), numbers.to_vec::<i64>().unwrap());
        assert_eq!(
            firsts.cast(pickling_queue::DType::I64).unwrap().to_vec::<i64>().unwrap(),
            numbers
        );
        labels.extend(numbers);
    }
    labels.sort_unstable();
    labels
}

fn shards(folder: &Path) -> PickledShards<Sample> {
    PickledShards::in_folder(folder).unwrap()
}

#[test]
fn a_folder_of_mixed_formats_gives_all_its_samples() {
    let folder = folder(
        r#"
import joblib, torch
pairs = list(zip(x, y))
tensors = list(zip(torch.from_numpy(x), torch.from_numpy(y)))
pickle.dump(pairs[:2], open("a.pkl", "wb"), 2)
with gzip.open("b.PKL.gz", "wb") as file: pickle.dump(pairs[2:3], file); pickle.dump(pairs[3:4], file, 5)
torch.save(tensors[4:6], "c.pt")
torch.save(tensors[6:8], "d.pth", _use_new_zipfile_serialization=False)
pickle.dump(tensors[8:10], open("e.pickle", "wb"))
joblib.dump(pairs[10:], "f.joblib.xz")
open("README.md", "w").close()
"#,
    );
    assert_eq!(labels(shards(folder.path())), Vec::from_iter(0..12));
    assert_eq!(labels(shards(folder.path()).take(7)), Vec::from_iter(0..7));

    for name in ["mean.npy", "shard_7"] {
        std::fs::write(folder.path().join(name), b"").unwrap();
        let error = PickledShards::<Sample>::in_folder(&folder).unwrap_err();
        assert_mentions(error, &[name, "would not be read"]);
        let chosen = PickledShards::in_folder_where(&folder, |path| path.ends_with("a.pkl"));
        assert_eq!(labels(chosen.unwrap()), [0, 1]);
        std::fs::remove_file(folder.path().join(name)).unwrap();
    }

    std::fs::write(folder.path().join("g.pkl.gz"), b"\x1f\x8b\x08broken").unwrap();
    let error = shards(folder.path()).stream(Plan::new()).find_map(Result::err).unwrap();
    assert_mentions(error, &["g.pkl.gz"]);
}

#[test]
fn each_pickle_may_be_one_sample() {
    let folder = folder(
        r#"
for n in range(4): pickle.dump((x[n], n), open(f"{n}.pkl", "wb"))
with gzip.open("rest.pkl.gz", "wb") as file:
    for n in range(4, 12): pickle.dump((x[n], y[n]), file)
"#,
    );
    assert_eq!(labels(shards(folder.path()).one_item_per_pickle().take(99)), Vec::from_iter(0..12));
}

#[test]
fn a_dict_of_columns_gives_its_rows() {
    let folder = folder(
        r#"
pickle.dump({b"data": x[:6], b"labels": y[:6].tolist(), b"names": np.array(list("abcdef")), b"short": [1]}, open("a.pkl", "wb"), 2)
np.savez("more", data=x[6:], labels=y[6:]); os.rename("more.npz", "b.p")
"#,
    );
    assert_eq!(labels(shards(folder.path()).columns(&["data", "labels"])), Vec::from_iter(0..12));
    let first = || PickledShards::<String>::from_files([folder.path().join("a.pkl")]);
    let names = first().columns(&["names"]).stream(Plan::new()).collect::<Result<String, _>>();
    assert_eq!(names.unwrap(), "abcdef");
    for (shards, words) in [
        (first(), "dict of columns"),
        (first().columns(&["absent"]), "no column \"absent\""),
        (first().columns(&["names", "short"]), "\"short\" has 1 rows"),
    ] {
        assert_mentions(shards.stream(Plan::new()).next().unwrap().unwrap_err(), &["a.pkl", words]);
    }
}
