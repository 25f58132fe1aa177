//! Equality that ends on cycles, and does not expand what is shared.

use std::collections::HashSet;

use super::{Index, Node, NodeRef, Value};

/// Values are equal if they have the same kinds, contents and order. So `1`, `1.0` and `True` all
/// differ, as do dicts with their keys in another order. Floats compare by their bits, so a NaN
/// equals itself. What is shared does not matter.
impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        self.view() == other.view()
    }
}

impl Eq for Value {}

impl PartialEq for NodeRef<'_> {
    fn eq(&self, other: &Self) -> bool {
        let (mut pending, mut seen) = (Vec::new(), HashSet::new());
        let mut next = Some((*self, *other));
        while let Some((a, b)) = next {
            let small = a.raw().map_or(!a.holds_others(), |bytes| bytes.len() <= 64);
            if (small || seen.insert((a.identity(), b.identity()))) && !alike(a, b, &mut pending) {
                return false;
            }
            next = pending.pop();
        }
        true
    }
}

impl NodeRef<'_> {
    pub(super) fn holds_others(self) -> bool {
        matches!(self.node(), Node::Container(..) | Node::Object(_) | Node::Persistent(_))
    }
}

/// Compares two nodes, and leaves their children in `pending`.
fn alike<'a>(
    a: NodeRef<'a>,
    b: NodeRef<'a>,
    pending: &mut Vec<(NodeRef<'a>, NodeRef<'a>)>,
) -> bool {
    let mut pair = |ours: &[Index], theirs: &[Index]| {
        pending.extend(ours.iter().zip(theirs).map(|(&x, &y)| (a.child(x), b.child(y))));
        ours.len() == theirs.len()
    };
    a.kind() == b.kind()
        && match (a.node(), b.node()) {
            (Node::Bool(x), Node::Bool(y)) => x == y,
            (Node::Int(x), Node::Int(y)) => x == y,
            (Node::Float(x), Node::Float(y)) => x.to_bits() == y.to_bits(),
            (Node::Container(_, x), Node::Container(_, y)) => pair(x, y),
            (Node::Persistent(x), Node::Persistent(y)) => pair(&[*x], &[*y]),
            (Node::Object(x), Node::Object(y)) => {
                x.making == y.making
                    && pair(&[x.class, x.args], &[y.class, y.args])
                    && pair(x.kwargs.as_slice(), y.kwargs.as_slice())
                    && pair(&x.items, &y.items)
                    && pair(&x.entries, &y.entries)
                    && pair(x.state.as_slice(), y.state.as_slice())
            }
            _ => a.raw() == b.raw(),
        }
}
