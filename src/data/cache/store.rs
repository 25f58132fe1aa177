//! A cache's memory: one block of words, and *extents* for the records, which are made as needed.
//!
//! ```text
//! words:  | header | for each extent, its block's number plus one | the table's entries |
//! ```
//!
//! A [`Voucher`] holds all these blocks, and every process that has the cache has that descriptor. So
//! an extent outlives the worker that made it, and all goes with the last holder. An extent is vouched
//! for before it is named. A kill between the two leaves it unused until the cache goes.
//!
//! Raise the [layout's version](crate::shm::LAYOUT_VERSION) with any change to this or to the table.

use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use super::table::{Space, Table};
use crate::queue::{NameError, Published, fetch_named};
use crate::shm::{self, BlockId, Lease, MAX_NAME, MemoryError, Voucher, WaitFor, Word};
use crate::sys::crash;
use crate::sys::time::Deadline;

/// The places of the header's words.
const MAGIC: usize = 0;
const BUDGET: usize = 1;
const USED: usize = 2;
const KEPT: usize = 3;
const HITS: usize = 4;
const MISSES: usize = 5;
const IDENTITY: Range<usize> = 6..10;
const HEADER: usize = 10;

const IS_A_CACHE: u64 = u64::from_le_bytes(*b"pq-cache");
const MOST_EXTENTS: u64 = 4096;
const SMALLEST_EXTENT: u64 = 1 << 20;
/// There is an entry for at most each this many bytes of the budget, however long the dataset is.
const BYTES_FOR_AN_ENTRY: u64 = 32;
/// A sample goes uncached rather than wait longer for a stopped process that has the arena's lock.
const PATIENCE: Duration = Duration::from_millis(100);
/// Keeps the names of caches apart from those of queues.
const PREFIX: &str = "cache/";

/// Why a cache could not be had.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CacheError {
    /// A running program has given this name to another dataset.
    #[error(
        "the cache named {0:?} belongs to a dataset that differs from this one, in its code, its \
         attributes or its working directory; choose another name"
    )]
    OtherDataset(String),
    /// The name is empty, too long, or holds a NUL.
    #[error("{0:?} cannot name a cache; use 1 to {most} bytes, none of them NUL", most = MAX_NAME - PREFIX.len())]
    InvalidName(String),
    /// The dataset has no fingerprint, by which to tell it from others of the same name.
    #[error("a cache with a name needs its dataset's fingerprint: {0}")]
    NoFingerprint(String),
    /// The program that has the name could not be reached, or was refused.
    #[error(transparent)]
    Name(#[from] NameError),
    /// Shared memory could not be had.
    #[error(transparent)]
    Memory(#[from] MemoryError),
}

/// A cache at about one moment, over all the processes that share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// How many reads found their sample.
    pub hits: u64,
    /// How many had to load it.
    pub misses: u64,
    /// How many samples are kept.
    pub samples: u64,
    /// The bytes that they take.
    pub bytes: u64,
    /// The most bytes that they may take.
    pub max_bytes: u64,
}

/// One process's handle to a cache of samples, each of which is a few runs of bytes.
#[allow(missing_debug_implementations, reason = "only the binding sees it")]
pub struct Store {
    words: Lease,
    voucher: Voucher,
    /// Those that this process has used.
    extents: Box<[OnceLock<Lease>]>,
    /// Serves its name, if this handle has made it under one.
    _name: Option<Published>,
}

fn extents_for(budget: u64) -> usize {
    budget.div_ceil(SMALLEST_EXTENT).clamp(1, MOST_EXTENTS) as usize
}

fn words_of(lease: &Lease) -> &[AtomicU64] {
    // SAFETY: a block is aligned and lasts as long as its lease, and this one is used only as atomics.
    unsafe { std::slice::from_raw_parts(lease.as_ptr().cast(), lease.len() / size_of::<u64>()) }
}

impl Store {
    /// An empty cache for `len` samples. `max_bytes` is cut to the arena's limit, and by default is half
    /// of that.
    pub fn new(len: usize, max_bytes: Option<u64>) -> Result<Self, MemoryError> {
        let arena = shm::home()?;
        let budget = max_bytes.map_or(arena.limit() / 2, |bytes| bytes.min(arena.limit()));
        let entries = (len as u64).min(budget / BYTES_FOR_AN_ENTRY) as usize;
        let size = (HEADER + extents_for(budget) + entries) * size_of::<u64>();
        let mut block = arena.allocate(size, WaitFor::Lock(Deadline::Never))?;
        block.bytes_mut().fill(0);
        let words = block.share();
        words_of(&words)[MAGIC].store(IS_A_CACHE, Relaxed);
        words_of(&words)[BUDGET].store(budget, Relaxed);
        Ok(Self::on(Voucher::new(&words)?, words))
    }

    fn on(voucher: Voucher, words: Lease) -> Self {
        let count = extents_for(words_of(&words)[BUDGET].load(Relaxed));
        Self { words, voucher, extents: (0..count).map(|_| OnceLock::new()).collect(), _name: None }
    }

    /// The cache that a running program has under `name`, or else a new one, whose name lasts as long
    /// as this handle. The `identity` stands for the dataset. While that program is slow to answer,
    /// `goes_on` is asked often.
    pub fn named(
        name: &str,
        identity: [u8; 32],
        (len, max_bytes): (usize, Option<u64>),
        goes_on: &mut dyn FnMut() -> bool,
    ) -> Result<Self, CacheError> {
        let (address, identity) =
            (format!("{PREFIX}{name}"), bytemuck::cast::<_, [u64; 4]>(identity));
        if name.is_empty() || address.len() > MAX_NAME || name.contains('\0') {
            return Err(CacheError::InvalidName(name.into()));
        }
        loop {
            match fetch_named(&address, goes_on) {
                Err(NameError::NotFound(_)) => {}
                descriptors => {
                    let found = Self::import(descriptors?)?;
                    let theirs = words_of(&found.words)[IDENTITY].iter().map(|it| it.load(Relaxed));
                    let is_same = theirs.eq(identity);
                    return is_same.then_some(found).ok_or(CacheError::OtherDataset(name.into()));
                }
            }
            let new = Self::new(len, max_bytes)?;
            let places = words_of(&new.words)[IDENTITY].iter();
            places.zip(identity).for_each(|(place, word)| place.store(word, Relaxed));
            let served = Self::import(new.export()?)?;
            match Published::new(&address, move || served.export()) {
                Err(NameError::Taken(_)) => {} // Another rank was quicker.
                published => return Ok(Self { _name: Some(published?), ..new }),
            }
        }
    }

    /// Descriptors from which another process can make a handle: a voucher that names the block of
    /// words, and the one that holds all the blocks.
    pub fn export(&self) -> Result<Vec<OwnedFd>, MemoryError> {
        let all: BorrowedFd<'_> = self.voucher.descriptor().get()?;
        Voucher::new(&self.words)?.followed_by(vec![all])
    }

    /// The handle that [`export`](Self::export) stands for.
    pub fn import(descriptors: Vec<OwnedFd>) -> Result<Self, MemoryError> {
        let refusal = || MemoryError::Incompatible("the descriptors are not a cache's".into());
        let [first, all] = descriptors.try_into().map_err(|_| refusal())?;
        let words = Voucher::from_fd(first)?.redeem_only()?;
        let is_a_cache = words.is_writable()
            && words_of(&words).len() > HEADER
            && words_of(&words)[MAGIC].load(Relaxed) == IS_A_CACHE;
        if is_a_cache { Ok(Self::on(Voucher::from_fd(all)?, words)) } else { Err(refusal()) }
    }

    /// Keeps a sample, unless it has no room or is kept already.
    pub fn insert(&self, index: usize, parts: &[&[u8]]) {
        if self.table().insert(index, parts) {
            words_of(&self.words)[KEPT].fetch_add(1, Relaxed);
        }
    }

    /// What `make` gives for each part of a sample, if that is kept. It gets the part's length, and a
    /// function that copies the part. This counts as a hit or a miss.
    pub fn get<T, E: From<MemoryError>>(
        &self,
        index: usize,
        mut make: impl FnMut(usize, &dyn Fn(&mut [u8]) -> Result<(), MemoryError>) -> Result<T, E>,
    ) -> Result<Option<Vec<T>>, E> {
        let parts = self.table().find(index)?;
        words_of(&self.words)[if parts.is_some() { HITS } else { MISSES }].fetch_add(1, Relaxed);
        let copy = |part: Range<u64>| {
            let len = (part.end - part.start) as usize;
            make(len, &|out| self.read(part.start, &mut out[..len]))
        };
        parts.map(|parts| parts.into_iter().map(copy).collect()).transpose()
    }

    /// Its figures. Other processes may change them at any moment.
    pub fn stats(&self) -> CacheStats {
        let [hits, misses, samples, bytes, max_bytes] =
            [HITS, MISSES, KEPT, USED, BUDGET].map(|at| words_of(&self.words)[at].load(Relaxed));
        CacheStats { hits, misses, samples, bytes, max_bytes }
    }

    fn table(&self) -> Table<'_, AtomicU64, Self> {
        let words = words_of(&self.words);
        let (entries, budget) =
            (&words[HEADER + self.extents.len()..], words[BUDGET].load(Relaxed));
        Table { entries, used: &words[USED], budget, space: self }
    }

    fn extent_len(&self) -> u64 {
        words_of(&self.words)[BUDGET].load(Relaxed).div_ceil(self.extents.len() as u64)
    }

    /// An extent, which is made if no process has done so yet.
    fn extent(&self, number: usize) -> Result<&Lease, MemoryError> {
        if let Some(known) = self.extents[number].get() {
            return Ok(known);
        }
        let word = &words_of(&self.words)[HEADER + number];
        if word.load(Acquire) == 0 {
            self.make_extent(word)?;
        }
        let lease = self.voucher.redeem((word.load(Acquire) - 1) as BlockId)?;
        Ok(self.extents[number].get_or_init(|| lease))
    }

    fn make_extent(&self, word: &AtomicU64) -> Result<(), MemoryError> {
        let (arena, len) = (self.words.arena(), self.extent_len());
        // The last quarter of the arena is left to batches and messages, whatever the budgets are.
        if arena.bytes_charged().saturating_add(len) > arena.limit() / 4 * 3 {
            return Err(MemoryError::Incompatible("the arena has no room to spare".into()));
        }
        let new = arena.allocate(len as usize, WaitFor::Lock(Deadline::after(PATIENCE)))?.share();
        self.voucher.add(&new)?;
        crash::point("cache: extent vouched for");
        if !word.replace(0, u64::from(new.block()) + 1) {
            self.voucher.remove(&new)?;
        }
        Ok(())
    }

    /// For each extent that `len` bytes from `at` lie in: its number, where in it they start, and which
    /// of the bytes those are.
    fn pieces(&self, at: u64, len: usize) -> impl Iterator<Item = (usize, usize, Range<usize>)> {
        let (size, mut done) = (self.extent_len(), 0);
        std::iter::from_fn(move || {
            let place = (done < len).then_some(at + done as u64)?;
            let (start, offset) = (done, place % size);
            done = len.min(done + (size - offset) as usize);
            Some(((place / size) as usize, offset as usize, start..done))
        })
    }
}

impl Space for Store {
    fn provide(&self, bytes: Range<u64>) -> bool {
        let mut pieces = self.pieces(bytes.start, (bytes.end - bytes.start) as usize);
        pieces.all(|(number, ..)| self.extent(number).is_ok())
    }

    fn write(&self, at: u64, bytes: &[u8]) {
        for (number, offset, part) in self.pieces(at, bytes.len()) {
            let (extent, part) = (self.extents[number].get().expect("provided"), &bytes[part]);
            assert!(offset + part.len() <= extent.len());
            extent.populate();
            let target = extent.as_ptr().wrapping_add(offset);
            // SAFETY: that lies within the extent, and the table has given these bytes to us alone.
            unsafe { target.copy_from_nonoverlapping(part.as_ptr(), part.len()) };
        }
    }

    fn read(&self, at: u64, out: &mut [u8]) -> Result<(), MemoryError> {
        for (number, offset, part) in self.pieces(at, out.len()) {
            let (extent, part) = (self.extent(number)?, &mut out[part]);
            assert!(offset + part.len() <= extent.len());
            let source = extent.as_ptr().wrapping_add(offset);
            // SAFETY: that lies within the extent, and nobody writes to a finished record.
            unsafe { source.copy_to_nonoverlapping(part.as_mut_ptr(), part.len()) };
        }
        Ok(())
    }
}
