"""Where rustc's own message would mislead a user of the crate, it gives ours."""

import subprocess

import pytest
from common import ROOT, cargo_build

PRELUDE = """
    use pickling_queue::{PicklingQueue, Tensor, TensorMut, data::Collate};
    struct Sample;
    fn batches_of<T: Collate>() {}
    fn tensor() -> TensorMut { TensorMut::zeros::<f32>(&[3]).unwrap() }
"""


@pytest.fixture(scope="module")
def check():
    library = cargo_build("image_decoder")["pickling_queue"]
    rustc = ["rustc", "-", "--edition=2024", "--emit=metadata=-", "-Awarnings"]
    rustc += [f"--extern=pickling_queue={library}", f"-Ldependency={library.parent}"]

    def check(body):
        source = f"{PRELUDE} fn main() {{ {body}; }}".encode()
        return subprocess.run(rustc, input=source, capture_output=True, cwd=ROOT).stderr.decode()

    return check


@pytest.mark.parametrize(
    ("mistake", "mended", "advice"),
    [
        ("batches_of::<Sample>()", "batches_of::<u8>()", "inside `pickling_queue::collate!`"),
        ("batches_of::<Vec<Sample>>()", "batches_of::<Vec<u8>>()", "`data::Listed`"),
        (
            "PicklingQueue::<Tensor>::new().unwrap().put(tensor())",
            "PicklingQueue::<Tensor>::new().unwrap().put(tensor().freeze())",
            "call `.freeze()`",
        ),
        (
            "pickling_queue::pickle::to_vec(&(1, tensor()))",
            "pickling_queue::pickle::to_vec(&(1, tensor().freeze()))",
            "call `.freeze()`",
        ),
    ],
)
def test_a_common_mistake_gets_advice(check, mistake, mended, advice):
    assert advice in check(mistake)
    assert check(mended) == ""
