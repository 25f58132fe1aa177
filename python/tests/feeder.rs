//! `feeder NAME` loads this rank's batches of 11 samples, and puts them on the queue `NAME`: a
//! training epoch and an evaluation of a dataset, and the same of a stream. `None` ends each.

use pickling_queue::data::{self, DataLoader, Dataset, Plan, Rng, Source};
use pickling_queue::{PicklingQueue, Tensor};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Eleven;

impl Dataset for Eleven {
    type Sample = (usize, [f32; 4096]);

    fn len(&self) -> usize {
        11
    }

    fn get(&self, index: usize, _: &mut Rng) -> data::Result<Self::Sample> {
        Ok((index, [index as f32; 4096]))
    }
}

impl Source for Eleven {
    type Sample = (usize, [f32; 4096]);

    fn stream(&self, plan: Plan) -> impl Iterator<Item = data::Result<Self::Sample>> {
        let mut rng = plan.rng();
        (0..11).map(move |index| self.get(index, &mut rng))
    }
}

fn main() -> data::Result<()> {
    pickling_queue::init();
    let name = std::env::args().nth(1).ok_or("usage: feeder NAME")?;
    let queue = PicklingQueue::<Option<(Tensor, Tensor)>>::open(&name)?;
    for (is_stream, is_evaluation) in [(false, false), (false, true), (true, false), (true, true)] {
        let builder = DataLoader::builder().workers(2).batch_size(5).evaluation(is_evaluation);
        let builder = builder.shuffle(true);
        let mut loader =
            if is_stream { builder.build_streaming(Eleven) } else { builder.build(Eleven) }?;
        for batch in loader.epoch(0) {
            queue.put(Some(batch?))?;
        }
        queue.put(None)?;
    }
    Ok(())
}
