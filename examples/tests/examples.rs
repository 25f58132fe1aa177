//! The examples, run as a user runs them.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use image::{GrayImage, ImageBuffer, ImageFormat, Luma, Rgb, RgbImage, Rgba, RgbaImage};
use nix::sys::signal::{Signal, killpg};

#[track_caller]
fn assert_mentions(text: impl AsRef<str>, words: &[&str]) {
    let text = text.as_ref();
    assert!(words.iter().all(|word| text.contains(word)), "{text:?} lacks one of {words:?}");
}

/// Builds the example if need be, and then becomes it. With all features, as `scripts/test` builds.
fn command(example: &str) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap());
    cargo.args(["run", "--quiet", "--locked", "--all-features", "--example", example, "--"]);
    cargo
}

/// Whether it succeeded, and what it wrote to each stream.
fn run(example: &str, args: &[&OsStr]) -> (bool, String, String) {
    let output = command(example).args(args).output().unwrap();
    let [out, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into());
    (output.status.success(), out, errors)
}

#[track_caller]
fn assert_figures(output: &str, expected: [[f64; 3]; 2], tolerance: f64) {
    let lines: Vec<&str> = output.lines().collect();
    for ((line, label), expected) in
        lines[lines.len() - 2..].iter().zip(["mean: ", "std: "]).zip(expected)
    {
        let figures: Vec<f64> =
            line.strip_prefix(label).unwrap().split(' ').map(|n| n.parse().unwrap()).collect();
        assert!(
            figures.len() == 3
                && figures.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance),
            "{output}"
        );
    }
}

#[test]
#[ignore = "it needs the public files"]
fn image_stats_matches_pillow_on_a_corpus_of_photos() {
    let photos = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/photos");
    let (succeeded, output, errors) = run("image_stats", &[photos.as_ref()]);
    assert!(succeeded, "{errors}");
    assert_mentions(&output, &["6 images", "0 skipped"]);
    assert_figures(&output, [[0.2759, 0.2370, 0.2237], [0.2842, 0.2372, 0.2329]], 0.002);
}

#[test]
fn image_stats_draws_its_own_set() {
    // Even steps: 256 of 1/255, 128 of 1/255 and 12 of 10/255.
    let spread = |steps: f64, size: f64| ((steps * steps - 1.0) / 12.0).sqrt() * size / 255.0;
    let expected = [
        [0.5, 63.5 / 255.0, 55.0 / 255.0],
        [spread(256.0, 1.0), spread(128.0, 1.0), spread(12.0, 10.0)],
    ];
    assert_figures(&run("image_stats", &[]).1, expected, 0.0001);
}

#[test]
fn image_stats_walks_an_untidy_folder_and_names_what_it_cannot_read() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &[u8]| folder.path().join(OsStr::from_bytes(name));
    std::fs::create_dir_all(at(b"a/b"))
        .and_then(|()| std::fs::create_dir(at(b".thumbnails")))
        .unwrap();
    RgbImage::from_pixel(100, 200, Rgb([255, 0, 0]))
        .save_with_format(at(b"a/really a png.JPG"), ImageFormat::Png)
        .unwrap();
    RgbaImage::from_pixel(100, 100, Rgba([0, 255, 0, 9]))
        .save_with_format(at(b"a/b/caf\xe9"), ImageFormat::Png)
        .unwrap();
    ImageBuffer::from_pixel(100, 100, Luma([0u16])).save(at(b"deep.png")).unwrap();
    GrayImage::from_pixel(50, 50, Luma([255])).save(at(b".thumbnails/t.png")).unwrap();
    std::fs::write(at(b"a/broken.png"), b"\x89PNG\r\n")
        .and_then(|()| std::fs::write(at(b"notes.txt"), "hello"))
        .unwrap();

    let (succeeded, output, errors) = run("image_stats", &[folder.path().as_ref()]);
    assert!(succeeded && !errors.contains("notes.txt"));
    assert_mentions(errors, &["skipping", "a/broken.png", "4/4 images"]);
    assert_mentions(&output, &["3 images, 40000 pixels, 1 skipped"]);
    assert_figures(&output, [[0.5, 0.25, 0.0], [0.5, 0.1875f64.sqrt(), 0.0]], 0.0001);

    for (path, words) in [
        (at(b"a/b/nowhere"), "No such file"),
        (Path::new("/dev/null").into(), "no readable images"),
    ] {
        let (succeeded, _, errors) = run("image_stats", &[path.as_ref()]);
        assert!(!succeeded && errors.contains(words), "{errors}");
    }
}

#[test]
fn a_short_kill_storm_breaks_no_promise() {
    let (succeeded, output, errors) = run("kill_storm", &["150".as_ref(), "1".as_ref()]);
    assert!(
        succeeded
            && ["Pipe: 150", "Ring: 150", "Broadcast: 75", "overwrites: 75", "Pipeline: 75"]
                .iter()
                .all(|storm| output.contains(storm)),
        "{output}{errors}"
    );
}

#[test]
fn image_stats_skips_a_jpeg_that_is_cut_short_but_not_one_with_a_trailer() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    RgbImage::from_fn(256, 256, |x, y| Rgb([x as u8, y as u8, 0])).save(at("a.jpg")).unwrap();
    let plain = std::fs::read(at("a.jpg")).unwrap();
    // A comment that holds an end marker, as a thumbnail does.
    let whole = [&plain[..2], b"\xff\xfe\x00\x04\xff\xd9", &plain[2..]].concat();
    std::fs::write(at("a.jpg"), [&whole[..], b"trailer \xff\xda"].concat()).unwrap();
    std::fs::write(at("cut.jpg"), &whole[..whole.len() / 2]).unwrap();

    let (_, output, errors) = run("image_stats", &[folder.path().as_ref()]);
    assert_mentions(errors, &["cut.jpg: the JPEG is cut short"]);
    assert_mentions(output, &["1 images, 65536 pixels, 1 skipped"]);
}

#[cfg(feature = "files")]
#[test]
fn inspect_prints_a_tree_and_names_what_it_cannot_read() {
    let folder = tempfile::tempdir().unwrap();
    let (path, missing) = (folder.path().join("a.pt"), folder.path().join("missing.pt"));
    let bias = pickling_queue::Tensor::from_slice(&[0u8; 3], &[3]).unwrap();
    let layer = std::collections::BTreeMap::from([("bias", bias)]);
    pickling_queue::save(&path, &(layer, 7)).unwrap();
    let (succeeded, output, _) = run("inspect", &[path.as_ref()]);
    assert!(succeeded);
    assert_eq!(output, "tuple\n  0: dict\n    \"bias\": uint8 [3]\n  1: 7\n");
    let (succeeded, _, errors) = run("inspect", &[missing.as_ref()]);
    assert!(!succeeded && errors.contains("missing.pt"));
}

#[test]
fn bucketing_keeps_every_token_and_leaves_little_padding() {
    let (succeeded, output, errors) = run("padded_batches", &[]);
    let numbers =
        |line: &str| Vec::from_iter(line.split([' ', '%']).filter_map(|it| it.parse::<u32>().ok()));
    let [shuffled, bucketed] = &Vec::from_iter(output.lines().map(numbers))[..] else {
        panic!("{errors}")
    };
    assert!(succeeded && shuffled[..2] == bucketed[..2] && shuffled[0] == 10_000, "{output}");
    assert!(shuffled[2] > 40 && bucketed[2] < 5, "{output}");
}

#[test]
fn the_service_answers_every_request_and_ends_well_on_ctrl_c() {
    let mut service = command("service").stdout(Stdio::piped()).process_group(0).spawn().unwrap();
    let greeting = BufReader::new(service.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let client = std::net::TcpStream::connect(greeting.rsplit(' ').next().unwrap()).unwrap();
    (&client).write_all(b"91\n13\nx\n97\n").unwrap();
    let answers = Vec::from_iter(BufReader::new(&client).lines().take(4).map(Result::unwrap));
    killpg(nix::unistd::Pid::from_raw(service.id() as i32), Signal::SIGINT).unwrap();
    assert!(service.wait().unwrap().success());
    assert_eq!([&answers[0], &answers[3]], ["7", "97"]);
    assert_mentions(&answers[1], &["SIGABRT", "try 2 of 2"]);
    assert_mentions(&answers[2], &["\"x\" is not a number: invalid digit"]);
}
