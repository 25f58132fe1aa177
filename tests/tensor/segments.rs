//! Segments that Python's `SharedMemory` opens by name.

#![allow(unsafe_code)]

use std::path::Path;

use pickling_queue::{Connection, PicklingQueue, SharedTensor};

use crate::common::{MIB, alone, assert_mentions, fork, python, python_command, shrink_dev_shm};

#[test]
fn python_writes_to_a_segment_that_rust_made() {
    alone(|| {
        let name = format!("pq-test-{}", std::process::id());
        let mut tensor = Some(SharedTensor::create_named::<u8>(&name, &[2, 2]).unwrap());
        assert_mentions(
            SharedTensor::create_named::<u8>(&name, &[1]).unwrap_err(),
            &[&name, "exists"],
        );
        fork(|| drop(tensor.take())).join();

        let mut tensor = tensor.unwrap();
        // SAFETY: Python has not started.
        unsafe { tensor.as_mut_slice::<u8>() }.unwrap()[0] = 20;
        let script = "
from multiprocessing import resource_tracker, shared_memory
memory = shared_memory.SharedMemory(data.decode())
resource_tracker.unregister(memory._name, 'shared_memory')
memory.buf[3] = memory.buf[0] + 1";
        python(script, name.as_bytes());
        // SAFETY: Python has ended.
        assert_eq!(unsafe { tensor.as_slice::<u8>() }.unwrap(), [20, 0, 0, 21]);
        assert_mentions(
            PicklingQueue::<SharedTensor>::new().unwrap().put(&tensor).unwrap_err(),
            &["send the name"],
        );
        drop(tensor);
        assert!(!Path::new("/dev/shm").join(name).exists());
    });
}

#[test]
fn rust_writes_to_a_segment_that_python_made() {
    let script = "
from multiprocessing import connection, shared_memory
memory = shared_memory.SharedMemory(create=True, size=8)
memory.buf[0] = 5
connection.Connection(1).send(memory.name)
sys.stdin.read()
seen = memory.buf[4]
memory.unlink()
assert seen == 6";
    let mut child = python_command(script).spawn().unwrap();
    let mut pipe = Connection::new(child.stdout.take().unwrap(), child.stdin.take().unwrap());
    let name: String = pipe.recv().unwrap();
    assert_mentions(
        SharedTensor::open_named::<u32>(&name, &[3]).unwrap_err(),
        &["needs 12 bytes", "has 8"],
    );
    let mut tensor = SharedTensor::open_named::<u32>(&name, &[2]).unwrap();
    // SAFETY: Python waits for the pipe to close.
    let elements = unsafe { tensor.as_mut_slice::<u32>() }.unwrap();
    elements[1] = elements[0] + 1;
    drop((tensor, pipe));
    assert!(child.wait().unwrap().success());
    assert_mentions(
        SharedTensor::open_named::<u32>(&name, &[2]).unwrap_err(),
        &[&name, "No such file"],
    );
}

#[test]
#[ignore = "it needs root"]
fn a_full_dev_shm_is_an_error_and_not_a_signal_as_root() {
    alone(|| {
        shrink_dev_shm("1m");
        assert_mentions(
            SharedTensor::create_named::<u8>("big", &[2 * MIB]).unwrap_err(),
            &["No space"],
        );
        assert_eq!(Path::new("/dev/shm").read_dir().unwrap().count(), 0);
    });
}
