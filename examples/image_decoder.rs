//! Decodes images for a training loop in Python. `python/examples/rust_decoders.py` starts it.
//!
//! Both programs open two queues by name. A job is a dict there and a struct here, and the pixels
//! that are written here are the very ones that torch reads.

use std::error::Error;

use image::ImageReader;
use image::imageops::FilterType;
use pickling_queue::{PicklingQueue, Tensor, TensorMut};
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
struct Job {
    path: String,
    side: u32,
}

#[derive(Serialize)]
struct Decoded {
    path: String,
    /// Python sees `{"Ok": tensor}` or `{"Err": "why"}`.
    image: Result<Tensor, String>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let name = std::env::args().nth(1).ok_or("run python/examples/rust_decoders.py instead")?;
    // With only the halves that it needs, this process notices if Python is killed.
    let (_, jobs) = PicklingQueue::<Job>::open(&format!("{name}-jobs"))?.split();
    let (images, _) = PicklingQueue::<Decoded>::open(&format!("{name}-images"))?.split();
    for job in jobs {
        let job = job?;
        let image = decode(&job).map_err(|error| error.to_string());
        images.send(Decoded { path: job.path, image })?;
    }
    Ok(())
}

/// RGB x side x side, from 0 to 1.
fn decode(&Job { ref path, side }: &Job) -> Result<Tensor, Box<dyn Error>> {
    let image = ImageReader::open(path)?.with_guessed_format()?.decode()?;
    let image = image.resize_to_fill(side, side, FilterType::Triangle).into_rgb8();

    let mut tensor = TensorMut::empty::<f32>(&[3, side as usize, side as usize])?;
    let planes = tensor.as_mut_slice::<f32>()?.chunks_mut(image.pixels().len());
    for (channel, plane) in planes.enumerate() {
        for (value, pixel) in plane.iter_mut().zip(image.pixels()) {
            *value = f32::from(pixel[channel]) / 255.0;
        }
    }
    Ok(tensor.freeze())
}
