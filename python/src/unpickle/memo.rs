//! The objects that a pickle refers to again.
//!
//! A pickler memoizes nearly every object, and few are ever fetched. Only those are kept, so that the
//! tuple of a call's arguments is freed as soon as the call is made.

const UNFETCHED: u32 = u32::MAX;

pub(super) struct Memo<T> {
    /// For each number up to the last that is fetched, its place among the entries.
    places: Vec<u32>,
    entries: Vec<Option<T>>,
    /// The number that `MEMOIZE` gives next.
    next: u32,
}

impl<T> Default for Memo<T> {
    fn default() -> Self {
        Self { places: Vec::new(), entries: Vec::new(), next: 0 }
    }
}

impl<T> Memo<T> {
    /// For a program that fetches the entries of these numbers, none of which is set at `limit` or
    /// above.
    pub(super) fn of(fetched: Vec<u32>, limit: usize) -> Self {
        let (mut memo, numbers) = (Self::default(), fetched.into_iter().map(|it| it as usize));
        numbers.filter(|&number| number < limit).for_each(|number| memo.expect(number));
        memo
    }

    #[inline]
    fn expect(&mut self, number: usize) {
        if number >= self.places.len() {
            self.places.resize(number + 1, UNFETCHED);
        }
        if self.places[number] == UNFETCHED {
            self.places[number] = self.entries.len() as u32;
            self.entries.push(None);
        }
    }

    /// Where to keep the entry of this number, or of the next. Nothing if it is never fetched.
    #[inline]
    pub(super) fn place_for(&mut self, number: Option<u32>) -> Option<u32> {
        let number = number.unwrap_or(self.next);
        self.next = self.next.max(number.saturating_add(1));
        self.place_of(number)
    }

    #[inline]
    fn place_of(&self, number: u32) -> Option<u32> {
        self.places.get(number as usize).copied().filter(|&place| place != UNFETCHED)
    }

    #[inline]
    pub(super) fn set(&mut self, place: u32, entry: T) {
        self.entries[place as usize] = Some(entry);
    }

    #[inline]
    pub(super) fn get(&self, number: u32) -> Option<&T> {
        self.entries[self.place_of(number)? as usize].as_ref()
    }
}
