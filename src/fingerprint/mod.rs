//! Canonical pickles, and their digests. This needs the feature `fingerprint`.

mod sorted;
mod summary;

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::formats::arrays::Form;
use crate::formats::output::Pieces;
use crate::formats::torch::{Normaliser, Subclass};
use crate::formats::{Env, Error, Result, plain};
use crate::pickle::{Encoder, ReducerSet, Value};

/// A digest that equal values share, in any process and in every release.
///
/// It does not depend on the order of maps and sets, on what is shared, or on a tensor's layout. It
/// does depend on types and dtypes. Plain data and arrays have the same one in Python. This needs
/// the feature `fingerprint`.
///
/// ```
/// use pickling_queue::fingerprint;
/// use std::collections::{BTreeMap, HashMap};
///
/// let pairs = [("size", 224), ("seed", 7)];
/// assert_eq!(fingerprint(&HashMap::from(pairs))?, fingerprint(&BTreeMap::from(pairs))?);
/// assert_ne!(fingerprint(&1)?, fingerprint(&1.0)?);
/// # Ok::<(), pickling_queue::formats::Error>(())
/// ```
pub fn fingerprint<T: Serialize + ?Sized>(value: &T) -> Result<Fingerprint, Error> {
    Canonical::new().fingerprint(value)
}

/// See [`fingerprint`]. It prints as 64 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Fingerprint([u8; 32]);

impl Fingerprint {
    /// The digest's bytes.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&blake3::Hash::from(self.0).to_hex())
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fingerprint({self})")
    }
}

/// Options for [`fingerprint`], and the pickle that equal values share.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Canonical {
    encoder: Encoder,
    keeps_order: bool,
}

impl Canonical {
    /// The options that [`fingerprint`] uses.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the reducer table.
    pub fn reducers<R: ReducerSet>(self) -> Self {
        Self { encoder: self.encoder.reducers::<R>(), ..self }
    }

    /// Sets whether the order of every map counts. That of an `OrderedDict`, or of a torch module's
    /// layers, always does, and that of a set never.
    pub fn keep_order(self, keeps_order: bool) -> Self {
        Self { keeps_order, ..self }
    }

    /// Like [`fingerprint`].
    pub fn fingerprint<T: Serialize + ?Sized>(self, value: &T) -> Result<Fingerprint, Error> {
        let env = &Env::default();
        self.digest(&self.encoder.telling_sets().to_value_within(value, &env.limits)?, env)
    }

    /// A pickle that has the same bytes for equal values, and that `pickle.loads` reads. What is
    /// shared is written in full each time, unless it closes a cycle.
    pub fn to_vec<T: Serialize + ?Sized>(self, value: &T) -> Result<Vec<u8>, Error> {
        let env = &Env::default();
        self.pickle(&self.encoder.telling_sets().to_value_within(value, &env.limits)?, env)
    }

    pub(crate) fn digest(self, value: &Value, env: &Env) -> Result<Fingerprint> {
        Ok(Fingerprint(summary::digest(&compact(value, env)?, self.keeps_order, &env.limits)?))
    }

    pub(crate) fn pickle(self, value: &Value, env: &Env) -> Result<Vec<u8>> {
        let sorted = sorted::sorted(&compact(value, env)?, self.keeps_order, &env.limits)?;
        Ok(Pieces::new(&plain::lower(&sorted, env)?, 5, env)?.to_vec())
    }
}

/// Gives each array and tensor one layout, and nothing but its own elements.
fn compact(value: &Value, env: &Env) -> Result<Value> {
    let (normal, mut normaliser) = (Normaliser::saving(env).run(value)?, Normaliser::saving(env));
    normal.rewrite(&env.limits, &mut |object| {
        Ok(match normaliser.forms.form(object)? {
            Some(Form::Array(view)) => Some(view.compact(env)?.to_array()),
            Some(Form::Tensor(view, requires_grad)) => {
                Some(view.compact(env)?.to_tensor(requires_grad))
            }
            _ => match Subclass::of(object, &mut normaliser)? {
                Some(subclass) => Some(subclass.on(&subclass.view.compact(env)?)),
                None => None,
            },
        })
    })
}
