//! The one value that stands for all that are equal, from which a canonical pickle is written.

use super::summary::{Order, Summariser, groups, is_module_state, one_nan, order_of};
use crate::pickle::graph::{Index, Node, NodeRef};
use crate::pickle::limits::Limits;
use crate::pickle::{Error, ErrorKind, Value};

/// How many parts a canonical form may have, with 256 bytes counting as one. A value that is
/// shared stands there in full each time.
const MAX_PARTS: usize = 1 << 26;

/// A value that shares nothing except to close a cycle, with its dicts and sets sorted.
pub(super) fn sorted(value: &Value, keeps_order: bool, limits: &Limits) -> Result<Value, Error> {
    let summariser = Summariser::new(keeps_order, limits);
    let mut sorter = Sorter { summariser, nodes: Vec::new(), indices: Vec::new() };
    // Measured first, so that an endless one is refused before it takes any memory.
    if sorter.summariser.summarise(value.view(), Order::Free)?.parts > MAX_PARTS {
        let message =
            "shared references expand to too large a canonical pickle; take a fingerprint";
        return Err(Error::new(ErrorKind::Limit, message));
    }
    let index = sorter.copy(value.view(), Order::Free)?;
    Ok(Value::of_nodes(sorter.nodes, index))
}

struct Sorter<'a> {
    summariser: Summariser<'a>,
    nodes: Vec<Node>,
    /// The copy of each value on the summariser's path.
    indices: Vec<Index>,
}

impl Sorter<'_> {
    fn copy(&mut self, view: NodeRef<'_>, order: Order) -> Result<Index, Error> {
        let (path, index) = (&mut self.summariser.path, self.nodes.len() as Index);
        let groups = groups(view, self.summariser.keeps_order || order == Order::Kept);
        if groups.is_empty() {
            self.nodes.push(match view.node() {
                Node::NestedNone(_) => Node::None,
                Node::Float(value) => Node::Float(one_nan(*value)),
                Node::Buffer(buffer) => Node::Bytes(buffer[..].into()),
                leaf => leaf.clone().modern(),
            });
            return Ok(index);
        }
        if let Some(depth) = path.iter().rposition(|&outer| outer == view.identity()) {
            return Ok(self.indices[depth]);
        }
        path.push(view.identity());
        self.indices.push(index);
        self.nodes.push(Node::None);

        let (is_module, mut edges) = (is_module_state(view), Vec::new());
        for (_, group, run) in groups {
            let places: Vec<usize> = match run {
                None => (0..group.len()).collect(),
                Some(run) => {
                    self.summariser.out.clear();
                    let (_, spans) = self.summariser.group(view, group, Some(run))?;
                    spans.into_iter().flat_map(|span| span.place..span.place + run).collect()
                }
            };
            for place in places {
                let (part, order) =
                    (view.child(group[place]), order_of(view, group, place, is_module));
                let limits = self.summariser.limits;
                edges.push(limits.deeper(self.indices.len() - 1, || self.copy(part, order))?);
            }
        }
        // The groups are in the order in which a node lists its edges.
        let mut edges = edges.into_iter();
        let mut node = view.node().map(|edge| Ok::<_, Error>(edges.next().unwrap_or(edge)))?;
        if let Node::Object(object) = &mut node {
            object.note = None;
        }
        self.nodes[index as usize] = node;
        self.summariser.path.pop();
        self.indices.pop();
        Ok(index)
    }
}
