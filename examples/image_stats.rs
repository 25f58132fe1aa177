//! Each channel's mean and standard deviation over a folder of images, as one needs for training.
//!
//! `cargo run --release --example image_stats [FOLDER]`
//!
//! The parent sends paths, a pool's workers decode the images into shared tensors, and the parent reads
//! those where they lie. Without a folder it draws a few images of its own.

use std::error::Error;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use image::{DynamicImage, ImageFormat, ImageReader, Rgb, RgbImage};
use indicatif::{ProgressBar, ProgressStyle};
use pickling_queue::{DType, Pool, Tensor};
use walkdir::WalkDir;

type Outcome<T> = Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    pickling_queue::init();
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("image_stats: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Outcome<()> {
    let drawn;
    let folder = match &std::env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [] => {
            drawn = draw_samples()?;
            drawn.path().to_owned()
        }
        [folder] if folder != "-h" && folder != "--help" => PathBuf::from(folder),
        _ => return Err("usage: image_stats [FOLDER]".into()),
    };
    let paths = find_images(&folder)?;
    let moments = measure(&paths)?;
    if moments.pixels == 0 {
        return Err(format!("no readable images in {}", folder.display()).into());
    }

    let skipped = paths.len() - moments.images;
    println!("{} images, {} pixels, {skipped} skipped", moments.images, moments.pixels);
    let [mean, std] = moments.mean_and_std();
    println!("mean: {:.4} {:.4} {:.4}", mean[0], mean[1], mean[2]);
    println!("std: {:.4} {:.4} {:.4}", std[0], std[1], std[2]);
    Ok(())
}

fn measure(paths: &[PathBuf]) -> Outcome<Moments> {
    let pool = Pool::builder().retries(1).build(|path: OsString| {
        let image = decode(path.as_ref()).map_err(|error| error.to_string());
        (path, image)
    })?;

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} images, {eta} left")?;
    let progress = ProgressBar::new(paths.len() as u64).with_style(style);
    let mut moments = Moments::default();
    for outcome in pool.map_unordered(paths.iter().map(OsString::from)) {
        // An image that kills its workers is skipped like any other that cannot be read.
        match outcome.unwrap_or_else(|error| (error.job().clone(), Err(error.cause().to_string())))
        {
            (_, Ok(image)) => moments.add(&image)?,
            (path, Err(why)) => {
                progress.suspend(|| eprintln!("skipping {}: {why}", path.display()))
            }
        }
        progress.inc(1);
        // A bar is drawn only on a terminal, so a log gets a line for each tenth.
        let done = progress.position() as usize;
        if progress.is_hidden() && done * 10 / paths.len() > (done - 1) * 10 / paths.len() {
            eprintln!("{done}/{} images", paths.len());
        }
    }
    progress.finish_and_clear();
    Ok(moments)
}

/// Height x width x RGB, in 8 bits unless the file has more. Transparency is ignored.
fn decode(path: &Path) -> Outcome<Tensor> {
    // The contents say what a file is. Downloaded images often have the wrong extension.
    let reader = ImageReader::open(path)?.with_guessed_format()?;
    if reader.format() == Some(ImageFormat::Jpeg) && is_cut_short(&std::fs::read(path)?) {
        return Err("the JPEG is cut short".into());
    }
    let image: DynamicImage = reader.decode()?;
    let (color, shape) = (image.color(), [image.height() as usize, image.width() as usize, 3]);
    if color.bytes_per_pixel() == color.channel_count() {
        Ok(Tensor::from_slice(&image.into_rgb8(), &shape)?)
    } else {
        Ok(Tensor::from_slice(&image.into_rgb16(), &shape)?)
    }
}

/// Whether a JPEG lacks its end marker. The decoder would fill in the rest with grey, unasked.
fn is_cut_short(jpeg: &[u8]) -> bool {
    // Skips the segments before the first scan, since one may hold a whole thumbnail.
    let mut rest = jpeg.get(2..).unwrap_or_default();
    while let &[0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] = rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).any(|marker| marker == [0xff, 0xd9])
}

/// Every file below `folder` that is an image by its extension or its first bytes, but not hidden.
fn find_images(folder: &Path) -> Outcome<Vec<PathBuf>> {
    let walk = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
    let is_image = |path: &Path| {
        let guess = || ImageReader::open(path).and_then(ImageReader::with_guessed_format);
        ImageFormat::from_path(path).is_ok()
            || guess().is_ok_and(|reader| reader.format().is_some())
    };
    let mut paths = Vec::new();
    for entry in
        walk.filter_entry(|e| e.depth() == 0 || !e.file_name().as_encoded_bytes().starts_with(b"."))
    {
        match entry {
            Ok(entry) if entry.file_type().is_file() && is_image(entry.path()) => {
                paths.push(entry.into_path())
            }
            Ok(_) => {}
            Err(error) if error.depth() == 0 => return Err(error.into()),
            Err(error) => eprintln!("skipping: {error}"),
        }
    }
    Ok(paths)
}

/// Exact sums of 16-bit levels, so that the result does not depend on the order of the images.
#[derive(Default)]
struct Moments {
    images: usize,
    pixels: u64,
    sums: [u128; 3],
    squares: [u128; 3],
}

impl Moments {
    fn add(&mut self, image: &Tensor) -> Outcome<()> {
        match image.dtype() {
            DType::U8 => self.add_levels(image.as_slice::<u8>()?, 257),
            _ => self.add_levels(image.as_slice::<u16>()?, 1),
        }
        self.images += 1;
        Ok(())
    }

    fn add_levels<T: Copy + Into<u64>>(&mut self, levels: &[T], scale: u128) {
        for part in levels.as_chunks::<3>().0.chunks(1 << 20) {
            let (mut sums, mut squares) = ([0u64; 3], [0u64; 3]);
            for pixel in part {
                for (channel, level) in pixel.map(Into::into).into_iter().enumerate() {
                    sums[channel] += level;
                    squares[channel] += level * level;
                }
            }
            for channel in 0..3 {
                self.sums[channel] += u128::from(sums[channel]) * scale;
                self.squares[channel] += u128::from(squares[channel]) * scale * scale;
            }
            self.pixels += part.len() as u64;
        }
    }

    fn mean_and_std(&self) -> [[f64; 3]; 2] {
        let (pixels, full) = (self.pixels as f64, f64::from(u16::MAX));
        let mean = self.sums.map(|sum| sum as f64 / pixels / full);
        let square = self.squares.map(|sum| sum as f64 / pixels / (full * full));
        [mean, [0, 1, 2].map(|c| (square[c] - mean[c] * mean[c]).max(0.0).sqrt())]
    }
}

fn draw_samples() -> Outcome<tempfile::TempDir> {
    let folder = tempfile::tempdir()?;
    for number in 0..12 {
        let ramps = |x: u32, y: u32| Rgb([x as u8, (y / 2) as u8, (number * 10) as u8]);
        RgbImage::from_fn(256, 256, ramps).save(folder.path().join(format!("{number}.png")))?;
    }
    Ok(folder)
}
