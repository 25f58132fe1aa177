//! Taking the long runs of bytes out of a value, so that their memory can change hands.

use std::collections::HashMap;
use std::sync::Arc;

use super::Value;
use super::graph::{Container, Index, Node, NodeRef, Object};
use crate::pickle::{Buffer, Memory};

/// Stands for the run of this number.
struct Detached(usize);

impl Memory for Detached {
    fn bytes(&self) -> &[u8] {
        &[]
    }
}

impl Buffer {
    /// Which of the runs that [`Value::detach`] has returned this stands for, if any.
    pub(crate) fn detached(&self) -> Option<usize> {
        self.is_empty().then(|| self.downcast::<Detached>())?.map(|run| run.0)
    }
}

impl NodeRef<'_> {
    pub(crate) fn is_detached(self) -> bool {
        matches!(self.node(), Node::Buffer(buffer) if buffer.detached().is_some())
    }
}

impl Value {
    /// Takes each run of at least `threshold` bytes out of a value that was read or rewritten.
    ///
    /// A run becomes a call of `bytes` or `bytearray` with a [stand-in](Buffer::detached). A
    /// function that `views_its_buffer`, by its module and name, is given the stand-in for `bytes`
    /// itself.
    pub(crate) fn detach(
        self,
        threshold: usize,
        views_its_buffer: fn(&str, &str) -> bool,
    ) -> (Self, Vec<Buffer>) {
        let mut nodes = match Arc::try_unwrap(self.graph) {
            Ok(mut graph) => std::mem::take(&mut graph.0),
            Err(shared) => shared.0.clone(),
        };
        let (mut runs, mut numbers, mut stand_ins) = (Vec::new(), HashMap::new(), HashMap::new());
        let mut viewers_args = Vec::new();
        for index in 0..nodes.len() {
            let (run, class) = match &mut nodes[index] {
                Node::Bytes(it) if it.len() >= threshold => {
                    (std::mem::take(it).into_vec().into(), "bytes")
                }
                Node::Buffer(it) if it.len() >= threshold => (it.clone(), "bytes"),
                Node::ByteArray(it) if it.len() >= threshold => (it.clone(), "bytearray"),
                Node::Object(object) => {
                    let Object { class, args, .. } = **object;
                    if let Node::Global(name, dot) = &nodes[class as usize]
                        && views_its_buffer(&name[..*dot as usize], &name[*dot as usize + 1..])
                    {
                        viewers_args.push(args);
                    }
                    continue;
                }
                _ => continue,
            };
            let number = *numbers.entry(run.as_ptr().addr()).or_insert_with(|| {
                runs.push(run);
                runs.len() - 1
            });
            let first = nodes.len() as Index;
            nodes.extend([
                Node::Buffer(Buffer::new(Arc::new(Detached(number)))),
                Node::Container(Container::Tuple, [first].into()),
                Node::global("builtins", class),
            ]);
            let call = Object { class: first + 2, args: first + 1, ..Object::default() };
            nodes[index] = Node::Object(call.into());
            stand_ins.extend((class == "bytes").then_some((index as Index, first)));
        }
        // Any number of calls may share one long tuple.
        viewers_args.sort_unstable();
        viewers_args.dedup();
        for args in viewers_args {
            if let Node::Container(_, args) = &mut nodes[args as usize] {
                args.iter_mut().for_each(|arg| *arg = stand_ins.get(arg).copied().unwrap_or(*arg));
            }
        }
        (Self::of_nodes(nodes, self.index), runs)
    }
}
