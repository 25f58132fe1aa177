//! From a value to opcodes, with what is shared written once.

use super::{Index, Node, NodeRef, Object, Value};
use crate::pickle::Error;
use crate::pickle::opcode::*;
use crate::pickle::read::tape::{Container, Making};
use crate::pickle::write::{Hole, Pickler};

/// Shorter text and bytes are written again wherever they occur.
pub(super) const MEMOIZED_FROM: usize = 8;

pub(in crate::pickle) fn write(pickler: &mut Pickler<'_>, value: &Value) -> Result<(), Error> {
    any(pickler, value.view())
}

fn any(pickler: &mut Pickler<'_>, view: NodeRef<'_>) -> Result<(), Error> {
    if !matches!(view.node(), Node::Container(..) | Node::Object(_) | Node::Persistent(_)) {
        return leaf(pickler, view);
    }
    if pickler.refer_to(view.identity()) {
        return Ok(());
    }
    pickler.inside_value(|pickler| compound(pickler, view))
}

fn compound(pickler: &mut Pickler<'_>, view: NodeRef<'_>) -> Result<(), Error> {
    match view.node() {
        Node::Container(kind, items) => container(pickler, view, *kind, items)?,
        Node::Object(parts) => match pickler.stand_in_for(|| view.to_value()) {
            None => object(pickler, view, parts)?,
            Some(stand_in) => {
                write(pickler, &stand_in)?;
                pickler.leave_hole(Hole::AfterStandIn(view.to_value()));
                pickler.memoize(view.identity());
            }
        },
        Node::Persistent(id) => {
            any(pickler, view.child(*id))?;
            pickler.op(BINPERSID);
            settle(pickler, view);
        }
        _ => {}
    }
    Ok(())
}

#[inline(never)]
fn leaf(pickler: &mut Pickler<'_>, view: NodeRef<'_>) -> Result<(), Error> {
    let shared = match view.node() {
        Node::ByteArray(_) => true,
        Node::Buffer(_) => false, // The pickler has its own way of sharing these.
        _ => view.raw().is_some_and(|bytes| bytes.len() >= MEMOIZED_FROM),
    };
    if shared && pickler.refer_to(view.identity()) {
        return Ok(());
    }
    match view.node() {
        Node::Bool(value) => pickler.bool(*value),
        Node::Int(value) => pickler.int(*value)?,
        Node::Big(bytes) => pickler.long(bytes)?,
        Node::Float(value) => pickler.float(*value),
        Node::Str(text) => pickler.text(text.as_bytes())?,
        Node::Surrogates(bytes) => pickler.text(bytes)?,
        Node::LegacyStr(text) => pickler.legacy_text(text.as_bytes())?,
        Node::LegacyBytes(bytes) => pickler.legacy_text(bytes)?,
        Node::Bytes(bytes) => pickler.bytes(bytes)?,
        Node::Buffer(buffer) => pickler.buffer(buffer)?,
        Node::ByteArray(bytes) => pickler.bytearray(bytes)?,
        Node::Global(name, dot) => {
            pickler.global(&name[..*dot as usize], &name[*dot as usize + 1..])?
        }
        Node::NestedNone(somes) => {
            pickler.op(NONE);
            (0..*somes).flat_map(|_| [DUP, POP]).for_each(|op| pickler.op(op));
        }
        _ => pickler.op(NONE),
    }
    if shared {
        pickler.memoize(view.identity());
    }
    Ok(())
}

fn container(
    pickler: &mut Pickler<'_>,
    view: NodeRef<'_>,
    kind: Container,
    items: &[Index],
) -> Result<(), Error> {
    let (empty, fill) = match kind {
        Container::List => (EMPTY_LIST, APPENDS),
        Container::Dict => (EMPTY_DICT, SETITEMS),
        Container::Set if pickler.protocol() >= 4 => (EMPTY_SET, ADDITEMS),
        _ => return made_from_items(pickler, view, kind, items),
    };
    pickler.op(empty);
    pickler.memoize(view.identity());
    add(pickler, view, items, fill)
}

/// Writes a container that can be referred to only once its items are written.
fn made_from_items(
    pickler: &mut Pickler<'_>,
    view: NodeRef<'_>,
    kind: Container,
    items: &[Index],
) -> Result<(), Error> {
    if kind == Container::Tuple {
        let close = pickler.open_tuple(items.len());
        each(pickler, view, items)?;
        pickler.op(close);
    } else if pickler.protocol() >= 4 {
        pickler.op(MARK);
        each(pickler, view, items)?;
        pickler.op(FROZENSET);
    } else {
        let name = if kind == Container::Set { "set" } else { "frozenset" };
        pickler.call("builtins", name, |pickler| {
            pickler.op(EMPTY_LIST);
            add(pickler, view, items, APPENDS)
        })?;
    }
    settle(pickler, view);
    Ok(())
}

fn object(pickler: &mut Pickler<'_>, view: NodeRef<'_>, object: &Object) -> Result<(), Error> {
    let parts = [object.class, object.args, object.kwargs.unwrap_or_default()];
    match (object.making, object.kwargs) {
        (Making::Call | Making::SetState, _) => {
            each(pickler, view, &parts[..2]).map(|()| pickler.op(REDUCE))?
        }
        (_, None) => {
            match &object.note {
                // torch's files have protocol 2, and its safe loader refuses a note's opcodes.
                Some(note) if pickler.protocol() > 2 => {
                    class_with_note(pickler, view.child(object.class), note)?
                }
                _ => each(pickler, view, &parts[..1])?,
            }
            each(pickler, view, &parts[1..2]).map(|()| pickler.op(NEWOBJ))?
        }
        _ if pickler.protocol() >= 4 => {
            each(pickler, view, &parts).map(|()| pickler.op(NEWOBJ_EX))?
        }
        _ => {
            pickler.global("copyreg", "__newobj_ex__")?;
            each(pickler, view, &parts)?;
            pickler.op(TUPLE3);
            pickler.op(REDUCE);
        }
    }
    if settle(pickler, view) {
        add(pickler, view, &object.items, APPENDS)?;
        add(pickler, view, &object.entries, SETITEMS)?;
        if let Some(state) = object.state {
            set_state(pickler, view, view.child(state))?;
        }
    }
    Ok(())
}

/// Writes a class, and the first time also a note of its fields.
fn class_with_note(
    pickler: &mut Pickler<'_>,
    class: NodeRef<'_>,
    note: &Value,
) -> Result<(), Error> {
    let noted = (class.identity().0, usize::MAX - 1);
    if pickler.refer_to(noted) {
        return Ok(());
    }
    any(pickler, class)?;
    if pickler.knows(noted).is_some() {
        return Ok(()); // One of its own attributes is an instance of it.
    }
    pickler.memoize(noted);
    pickler.refer_to(noted);
    write(pickler, note)?;
    [TUPLE2, POP].into_iter().for_each(|op| pickler.op(op));
    Ok(())
}

fn set_state(
    pickler: &mut Pickler<'_>,
    owner: NodeRef<'_>,
    state: NodeRef<'_>,
) -> Result<(), Error> {
    let Some(setter) = state.object().filter(|it| it.making == Making::SetState) else {
        return any(pickler, state).map(|()| pickler.op(BUILD));
    };
    let args = state.child(setter.args);
    any(pickler, state.child(setter.class))?;
    pickler.refer_to(owner.identity());
    each(pickler, args, args.items())?;
    [TUPLE2, REDUCE, POP].into_iter().for_each(|op| pickler.op(op));
    Ok(())
}

/// Remembers a value that was just made from its parts. If one of those led back to it, it has
/// been written in full on the way: then that one takes its place, and the answer is false.
fn settle(pickler: &mut Pickler<'_>, view: NodeRef<'_>) -> bool {
    let first = pickler.knows(view.identity()).is_none();
    if first {
        pickler.memoize(view.identity());
    } else {
        pickler.op(POP);
        pickler.refer_to(view.identity());
    }
    first
}

fn add(
    pickler: &mut Pickler<'_>,
    view: NodeRef<'_>,
    items: &[Index],
    fill: u8,
) -> Result<(), Error> {
    if !items.is_empty() {
        pickler.op(MARK);
        each(pickler, view, items)?;
        pickler.op(fill);
    }
    Ok(())
}

fn each(pickler: &mut Pickler<'_>, view: NodeRef<'_>, items: &[Index]) -> Result<(), Error> {
    for &item in items {
        pickler.limits.take_steps(1)?;
        any(pickler, view.child(item))?;
    }
    Ok(())
}
