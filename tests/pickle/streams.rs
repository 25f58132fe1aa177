//! Readers and writers.

use std::io::{self, Read, Write};

use pickling_queue::pickle::{self, Decoder, ErrorKind};

/// Counts the calls that reach a stream.
struct Counted<T>(T, usize);

impl<T: Read> Read for Counted<T> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.1 += 1;
        self.0.read(out)
    }
}

impl<T: Write> Write for Counted<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1 += 1;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[test]
fn streams_are_buffered_for_the_user() {
    let numbers: Vec<u32> = (0..100_000).collect();
    let mut writer = Counted(Vec::new(), 0);
    pickle::to_writer(&mut writer, &numbers).unwrap();
    let mut reader = Counted(&writer.0[..], 0);
    assert_eq!(pickle::from_reader::<_, Vec<u32>>(&mut reader).unwrap(), numbers);
    assert!(writer.1 < 20 && reader.1 < 20, "{} writes and {} reads", writer.1, reader.1);
}

#[test]
fn a_stream_gives_each_pickle_without_waiting_for_the_next() {
    let (reader, mut writer) = io::pipe().unwrap();
    let mut stream = Decoder::new().stream::<_, u8>(reader);
    for number in 0..3 {
        pickle::to_writer(&mut writer, &number).unwrap();
        assert_eq!(stream.next().unwrap().unwrap(), number);
    }
    drop(writer);
    assert!(stream.next().is_none());
}

#[test]
fn a_stream_goes_on_after_a_wrong_type_and_ends_at_damage() {
    let results: Vec<_> =
        Decoder::new().stream::<_, u8>(&b"K\x01.N.K\x02.\xffK\x03."[..]).collect();
    let results: Vec<_> =
        results.into_iter().map(|each| each.map_err(|e| (e.kind(), e.offset()))).collect();
    assert_eq!(
        results,
        [Ok(1), Err((ErrorKind::Data, Some(3))), Ok(2), Err((ErrorKind::Damaged, Some(8)))]
    );
}

#[test]
fn a_failing_stream_keeps_its_own_error() {
    let error = pickle::to_writer(&mut [0u8; 2][..], "too long").unwrap_err();
    assert_eq!(
        (error.kind(), error.io_error().unwrap().kind()),
        (ErrorKind::Io, io::ErrorKind::WriteZero)
    );
}
