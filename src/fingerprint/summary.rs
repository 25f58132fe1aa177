//! The digest that equal values share. It is a stored format.
//!
//! A value's *summary* is its tag and contents, in which each part stands as its own summary. One of
//! over 64 bytes is replaced by `#` and its BLAKE3 hash, so a part that is shared is hashed once.
//! The entries of a dict and the items of a set stand in the order of their summaries' bytes.
//! `docs/fingerprints.md` lists the tags.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use crate::pickle::graph::{Container, Identity, Index, Making, Node, NodeRef};
use crate::pickle::limits::Limits;
use crate::pickle::{Error, ErrorKind, Value, int};

const LONGEST_SUMMARY: usize = 64;

/// How many parts may be gone through again. What leads back to a value around it has a summary
/// that depends on the way there, and so cannot be kept.
const MAX_REVISITS: usize = 1 << 24;

/// Sorts no dict if `keeps_order`.
pub(super) fn digest(value: &Value, keeps_order: bool, limits: &Limits) -> Result<[u8; 32], Error> {
    let mut summariser = Summariser::new(keeps_order, limits);
    summariser.summarise(value.view(), Order::Free)?;
    Ok(blake3::derive_key("pickling-queue fingerprint 1", &summariser.out))
}

/// What a dict's place says about it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Order {
    Free,
    /// A torch module runs its layers, and lists its parameters, in this order.
    Kept,
}

/// What summarising a value found.
#[derive(Clone, Copy)]
pub(super) struct Reach {
    /// The least depth to which something in it leads back.
    back_to: usize,
    pub parts: usize,
}

impl Reach {
    fn of(parts: usize) -> Self {
        Self { back_to: usize::MAX, parts }
    }

    fn add(&mut self, other: Self) {
        (self.back_to, self.parts) =
            (self.back_to.min(other.back_to), self.parts.saturating_add(other.parts));
    }
}

pub(super) struct Summariser<'a> {
    pub limits: &'a Limits,
    pub keeps_order: bool,
    pub out: Vec<u8>,
    /// The values around the one at hand, outermost first.
    pub path: Vec<Identity>,
    hashes: HashMap<(Identity, Order), ([u8; 32], usize)>,
    cyclic: HashSet<Identity>,
    revisits: usize,
}

impl<'a> Summariser<'a> {
    pub(super) fn new(keeps_order: bool, limits: &'a Limits) -> Self {
        let (out, path, hashes, cyclic) = Default::default();
        Self { limits, keeps_order, out, path, hashes, cyclic, revisits: 0 }
    }

    fn head(&mut self, tag: u8, len: usize) {
        match u8::try_from(len) {
            Ok(len @ ..=254) => self.out.extend([tag, len]),
            _ => self.out.extend([tag, u8::MAX].into_iter().chain((len as u64).to_le_bytes())),
        }
    }

    /// Appends the summary of `view`.
    pub(super) fn summarise(&mut self, view: NodeRef<'_>, order: Order) -> Result<Reach, Error> {
        let (tag, bytes): (u8, &[u8]) = match view.node() {
            Node::None | Node::NestedNone(_) => (b'N', &[]),
            Node::Bool(value) => (b'?', &[u8::from(*value)]),
            Node::Int(value) => (b'i', &value.to_le_bytes()),
            Node::Float(value) => (b'f', &one_nan(*value).to_le_bytes()),
            Node::Big(bytes) => (b'i', bytes),
            Node::Str(_) | Node::LegacyStr(_) | Node::Surrogates(_) => {
                (b's', view.raw().unwrap_or_default())
            }
            Node::ByteArray(bytes) => (b'a', bytes),
            Node::Global(name, _) => (b'g', name.as_bytes()),
            Node::Container(..) | Node::Object(_) | Node::Persistent(_) => {
                return self.compound(view, order);
            }
            _ => (b'b', view.raw().unwrap_or_default()),
        };
        let (bytes, start) = (if tag == b'i' { int::trim(bytes) } else { bytes }, self.out.len());
        self.head(tag, bytes.len());
        if 2 + bytes.len() <= LONGEST_SUMMARY {
            self.out.extend_from_slice(bytes);
            return Ok(Reach::of(1));
        }
        // By the bytes' own address, since several nodes may hold one buffer.
        let key = ((bytes.as_ptr().addr(), bytes.len()), Order::Free);
        let hash = || {
            (blake3::Hasher::new().update(&self.out[start..]).update(bytes).finalize().into(), 0)
        };
        let (hash, _) = *self.hashes.entry(key).or_insert_with(hash);
        self.stand_in(start, &hash);
        Ok(Reach::of(1 + bytes.len() / 256))
    }

    fn stand_in(&mut self, start: usize, hash: &[u8; 32]) {
        self.out.truncate(start);
        self.out.push(b'#');
        self.out.extend_from_slice(hash);
    }

    #[inline(never)]
    fn compound(&mut self, view: NodeRef<'_>, order: Order) -> Result<Reach, Error> {
        let (identity, depth, start) = (view.identity(), self.path.len(), self.out.len());
        if let Some(back_to) = self.path.iter().rposition(|&outer| outer == identity) {
            self.head(b'^', depth - back_to);
            return Ok(Reach { back_to, parts: 1 });
        }
        if let Some(&(hash, parts)) = self.hashes.get(&(identity, order)) {
            self.stand_in(start, &hash);
            return Ok(Reach::of(parts));
        }
        self.path.push(identity);
        let mut reach = Reach::of(1);
        self.limits.deeper(depth, || {
            for (tag, group, sorted_by) in groups(view, self.keeps_order || order == Order::Kept) {
                self.head(tag, group.len());
                reach.add(self.group(view, group, sorted_by)?.0);
            }
            Ok::<_, Error>(())
        })?;
        self.path.pop();

        // Something inside a cycle may be met from outside it too, and reads differently then.
        let is_settled = reach.back_to > depth;
        if reach.back_to <= depth && !self.cyclic.insert(identity) {
            self.revisits += 1 + view.items().len() + view.entries().len();
            if self.revisits > MAX_REVISITS {
                return Err(Error::new(ErrorKind::Limit, "its cycles are too tangled to compare"));
            }
        }
        if self.out.len() - start > LONGEST_SUMMARY {
            let hash = blake3::hash(&self.out[start..]).into();
            self.stand_in(start, &hash);
            if is_settled {
                self.hashes.insert((identity, order), (hash, reach.parts));
            }
        }
        Ok(reach)
    }

    /// Appends the summaries of `group`, sorted in runs of `run` if there is one. Returns the order.
    pub(super) fn group(
        &mut self,
        view: NodeRef<'_>,
        group: &[Index],
        run: Option<usize>,
    ) -> Result<(Reach, Vec<Span>), Error> {
        let (start, mut reach, mut spans) = (self.out.len(), Reach::of(0), Vec::new());
        let is_module = is_module_state(view);
        for (place, &part) in group.iter().enumerate() {
            let from = self.out.len();
            reach.add(self.summarise(view.child(part), order_of(view, group, place, is_module))?);
            match (run, spans.last_mut()) {
                (None, _) => {}
                (Some(run), Some(Span { bytes, .. })) if place % run != 0 => {
                    bytes.end = self.out.len()
                }
                _ => spans.push(Span { prefix: 0, bytes: from..self.out.len(), place }),
            }
        }
        if spans.len() > 1 {
            for span in &mut spans {
                let (bytes, mut prefix) = (&self.out[span.bytes.clone()], [0; 16]);
                prefix[..bytes.len().min(16)].copy_from_slice(&bytes[..bytes.len().min(16)]);
                span.prefix = u128::from_be_bytes(prefix);
            }
            let whole = |span: &Span| &self.out[span.bytes.clone()];
            spans.sort_unstable_by(|a, b| {
                a.prefix.cmp(&b.prefix).then_with(|| whole(a).cmp(whole(b)))
            });
            let unsorted = self.out.split_off(start);
            for Span { bytes, .. } in &spans {
                self.out.extend_from_slice(&unsorted[bytes.start - start..bytes.end - start]);
            }
        }
        Ok((reach, spans))
    }
}

/// The summary of an entry or an item.
pub(super) struct Span {
    /// The first bytes, which decide nearly every comparison without a trip to the rest.
    prefix: u128,
    bytes: Range<usize>,
    pub place: usize,
}

pub(super) fn one_nan(value: f64) -> f64 {
    if value.is_nan() { f64::from_bits(0x7ff8 << 48) } else { value }
}

/// A tag, its parts, and how many of those make a run if the runs are sorted.
type Group<'a> = (u8, &'a [Index], Option<usize>);

pub(super) fn groups<'a>(
    view: NodeRef<'a>,
    keeps_order: bool,
) -> smallvec::SmallVec<[Group<'a>; 1]> {
    let pairs = |is_free: bool| (is_free && !keeps_order).then_some(2);
    let one = |group: Group<'a>| smallvec::smallvec![group];
    match view.node() {
        Node::Container(Container::List, items) => one((b'[', items, None)),
        Node::Container(Container::Tuple, items) => one((b'(', items, None)),
        Node::Container(Container::Set, items) => one((b'S', items, Some(1))),
        Node::Container(Container::FrozenSet, items) => one((b'F', items, Some(1))),
        Node::Container(Container::Dict, entries) => one((b'{', entries, pairs(true))),
        Node::Persistent(id) => one((b'P', std::slice::from_ref(id), None)),
        Node::Object(object) => {
            // Any other kind of dict may make something of its order.
            let is_free = view.child(object.class).global() == Some("collections.defaultdict");
            smallvec::smallvec![
                (
                    match object.making {
                        Making::Call => b'C',
                        Making::New => b'O',
                        Making::SetState => b'T',
                    },
                    std::slice::from_ref(&object.class),
                    None
                ),
                (b'(', std::slice::from_ref(&object.args), None),
                (b'*', object.kwargs.as_slice(), None),
                (b'[', &object.items[..], None),
                (b'{', &object.entries[..], pairs(is_free)),
                (b'=', object.state.as_slice(), None),
            ]
        }
        _ => smallvec::SmallVec::new(),
    }
}

const MODULE_TABLES: [&[u8]; 3] = [b"_parameters", b"_buffers", b"_modules"];

pub(super) fn is_module_state(view: NodeRef<'_>) -> bool {
    let has = |name: &&[u8]| view.pairs(view.entries()).any(|(key, _)| key.raw() == Some(name));
    matches!(view.node(), Node::Container(..))
        && view.entries().len() < 4096
        && MODULE_TABLES.iter().all(has)
}

pub(super) fn order_of(view: NodeRef<'_>, group: &[Index], place: usize, is_module: bool) -> Order {
    let is_table =
        || view.child(group[place - 1]).raw().is_some_and(|key| MODULE_TABLES.contains(&key));
    if is_module && place % 2 == 1 && is_table() { Order::Kept } else { Order::Free }
}
