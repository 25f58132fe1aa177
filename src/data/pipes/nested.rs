//! Streams of streams.

use crate::data::Result;

/// The items of each stream in turn. A stream that could not be had gives its error as one item.
pub(in crate::data) fn flatten<T>(
    streams: impl Iterator<Item = Result<impl Iterator<Item = Result<T>>>>,
) -> impl Iterator<Item = Result<T>> {
    streams.flat_map(|stream| {
        let (items, error) =
            stream.map_or_else(|error| (None, Some(error)), |all| (Some(all), None));
        items.into_iter().flatten().chain(error.map(Err))
    })
}
