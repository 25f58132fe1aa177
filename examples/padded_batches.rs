//! Training batches of padded sequences. Bucketing by length leaves little to pad.
//!
//! ```sh
//! cargo run --release --example padded_batches
//! ```

use pickling_queue::data::{self, Bucketed, DataLoader, Dataset, Padded, Rng};
use serde::{Deserialize, Serialize};

const PAD: u32 = 0;

pickling_queue::collate! {
    struct Sentence {
        tokens: Padded,
        label: usize,
    }
    struct Sentences;
}

/// Made-up sentences of these lengths.
#[derive(Serialize, Deserialize)]
struct Corpus(Vec<usize>);

impl Dataset for Corpus {
    type Sample = Sentence;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn get(&self, index: usize, rng: &mut Rng) -> data::Result<Sentence> {
        let tokens = Vec::from_iter((0..self.0[index]).map(|_| 1 + rng.below(30_000) as u32));
        Ok(Sentence { tokens: Padded::new(&tokens, PAD)?, label: index % 2 })
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    pickling_queue::init();

    let mut rng = Rng::new(0);
    let lengths = Vec::from_iter((0..10_000).map(|_| 1 + rng.below(200)));
    let shuffled = || DataLoader::builder().batch_size(32).shuffle(true);
    let bucketed = shuffled().sampler(Bucketed::new(lengths.clone()));

    for (name, builder) in [("shuffled", shuffled()), ("bucketed", bucketed)] {
        let (mut sentences, mut tokens, mut places) = (0, 0, 0);
        for batch in builder.build(Corpus(lengths.clone()))?.epoch(0) {
            let batch: Sentences = batch?;
            // A model would take `batch.tokens.values`, with this mask, and `batch.label`.
            let mask = batch.tokens.mask()?;
            sentences += batch.label.len();
            tokens += mask.as_slice::<bool>()?.iter().filter(|&&is_token| is_token).count();
            places += mask.len();
        }
        println!(
            "{name}: {sentences} sentences, {tokens} tokens, {}% padding",
            100 - 100 * tokens / places
        );
    }
    Ok(())
}
