//! A test program that lacks `init_tests!`.

use pickling_queue::spawn;
use pickling_queue::worker::SpawnError;

#[test]
fn forgetting_init_or_calling_it_from_a_test_is_a_clear_error() {
    let error = spawn((), drop).unwrap_err();
    assert!(
        error.to_string().contains("pickling_queue::init()")
            && error.to_string().contains("init_tests!")
    );
    std::thread::spawn(pickling_queue::init).join().unwrap();
    assert!(matches!(spawn((), drop), Err(SpawnError::NotInitialized)));
}
