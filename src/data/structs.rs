//! Samples that are the user's own structs.

/// Defines a struct that is a sample, and the struct that is its batch.
///
/// The batch has the same fields, each with its own [`Batch`](crate::data::Collate::Batch). It derives
/// serde's traits, so the crate that uses this needs `serde` with the feature `derive`.
///
/// ```
/// use pickling_queue::data::{Collate, Padded};
///
/// pickling_queue::collate! {
///     pub struct Review {
///         pub tokens: Padded,
///         pub stars: u8,
///     }
///     #[derive(Debug)]
///     pub struct Reviews;
/// }
///
/// let review = |tokens: &[u32], stars| Padded::new(tokens, 0).map(|tokens| Review { tokens, stars });
/// let batch: Reviews = Review::collate(vec![review(&[7], 5)?, review(&[8, 9], 1)?])?;
/// assert_eq!(batch.tokens.values.as_slice::<u32>()?, [7, 0, 8, 9]);
/// assert_eq!(batch.stars.as_slice::<u8>()?, [5, 1]);
/// # Ok::<(), pickling_queue::data::Error>(())
/// ```
#[macro_export]
macro_rules! collate {
    (
        $(#[$about:meta])* $visibility:vis struct $sample:ident {
            $($(#[$field_about:meta])* $field_visibility:vis $field:ident: $type:ty),+ $(,)?
        }
        $(#[$batch_about:meta])* $batch_visibility:vis struct $batch:ident;
    ) => {
        $(#[$about])* $visibility struct $sample {
            $($(#[$field_about])* $field_visibility $field: $type),+
        }

        #[derive(::serde::Serialize, ::serde::Deserialize)]
        $(#[$batch_about])* $batch_visibility struct $batch {
            $(
                #[doc = concat!("Each sample's `", stringify!($field), "`.")]
                $field_visibility $field: <$type as $crate::data::Collate>::Batch
            ),+
        }

        impl $crate::data::Collate for $sample {
            type Batch = $batch;

            fn mismatch(&self, other: &Self) -> ::std::option::Option<::std::string::String> {
                $(if let Some(why) = $crate::data::Collate::mismatch(&self.$field, &other.$field) {
                    return Some(::std::format!("in {}, {why}", stringify!($field)));
                })+
                None
            }

            fn collate(samples: ::std::vec::Vec<Self>) -> $crate::data::Result<$batch> {
                $(let mut $field = ::std::vec::Vec::with_capacity(samples.len());)+
                for sample in samples {
                    $($field.push(sample.$field);)+
                }
                Ok($batch { $($field: <$type as $crate::data::Collate>::collate($field)?),+ })
            }
        }

        $crate::__ragged!(impl<> for $sample);
    };
}
