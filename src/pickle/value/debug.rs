//! Printing a value much as Python would.

use std::fmt::{self, Debug, Formatter};

use num_bigint::BigInt;

use super::expansion::Expansion;
use super::{Index, Kind, Node, NodeRef, Value};

impl Debug for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Shown { view: self.view(), outer: None, depth: 0, limits: &Expansion::default() }.fmt(f)
    }
}

#[derive(Clone, Copy)]
struct Shown<'a> {
    view: NodeRef<'a>,
    outer: Option<&'a Shown<'a>>,
    depth: usize,
    limits: &'a Expansion,
}

impl<'a> Shown<'a> {
    fn inner(&'a self, view: NodeRef<'a>) -> Self {
        Self { view, outer: Some(self), depth: self.depth + 1, limits: self.limits }
    }

    fn is_cycle(&self) -> bool {
        let mut around = std::iter::successors(self.outer, |shown| shown.outer);
        around.any(|outer| outer.view.identity() == self.view.identity())
    }

    fn each(&'a self, items: &'a [Index]) -> impl Iterator<Item = Self> {
        self.view.children(items).map(|item| self.inner(item))
    }

    fn dict(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let entries = self.view.pairs(self.view.entries());
        f.debug_map().entries(entries.map(|(k, v)| (self.inner(k), self.inner(v)))).finish()
    }

    fn tuple(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if self.view.items().is_empty() {
            return f.write_str("()");
        }
        let mut tuple = f.debug_tuple("");
        self.each(self.view.items()).for_each(|item| _ = tuple.field(&item));
        tuple.finish()
    }

    #[inline(never)]
    fn object(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (Some(object), Some((class, args))) = (self.view.object(), self.view.class_and_args())
        else {
            return Ok(());
        };
        self.inner(class).fmt(f)?;
        match args {
            Some(args) => self.inner(args).fmt(f)?,
            None => f.write_str("()")?,
        }
        if !object.items.is_empty() {
            f.write_str(" items=")?;
            f.debug_list().entries(self.each(&object.items)).finish()?;
        }
        if !object.entries.is_empty() {
            f.write_str(" entries=")?;
            self.dict(f)?;
        }
        for (label, part) in [(" kwargs=", object.kwargs), (" state=", object.state)] {
            if let Some(part) = part {
                f.write_str(label)?;
                self.inner(self.view.child(part)).fmt(f)?;
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn leaf(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let bytes = self.view.raw().unwrap_or_default();
        match (self.view.node(), self.view.kind()) {
            (Node::Bool(value), _) => f.write_str(if *value { "True" } else { "False" }),
            (Node::Int(value), _) => write!(f, "{value}"),
            // Decimal takes quadratic time.
            (Node::Big(_), _) if bytes.len() > 1024 => {
                write!(f, "{:#x}", BigInt::from_signed_bytes_le(bytes))
            }
            (Node::Big(_), _) => write!(f, "{}", BigInt::from_signed_bytes_le(bytes)),
            (Node::Float(value), _) => write!(f, "{value:?}"),
            (Node::Global(name, _), _) => f.write_str(name),
            (_, Kind::Str) => write!(f, "{:?}", String::from_utf8_lossy(bytes)),
            (_, Kind::Bytes) => write!(f, "b\"{}\"", bytes.escape_ascii()),
            (_, Kind::ByteArray) => write!(f, "bytearray(b\"{}\")", bytes.escape_ascii()),
            _ => f.write_str("None"),
        }
    }
}

impl Debug for Shown<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let cycle = self.view.holds_others() && self.is_cycle();
        if cycle || self.limits.visit(self.view, self.depth).is_err() {
            return f.write_str("...");
        }
        let items = self.view.items();
        match (self.view.node(), self.view.kind()) {
            (_, Kind::List) => f.debug_list().entries(self.each(items)).finish(),
            (_, Kind::Tuple) => self.tuple(f),
            (_, Kind::Dict) => self.dict(f),
            (_, kind @ (Kind::Set | Kind::FrozenSet)) => {
                f.write_str(if kind == Kind::Set { "set(" } else { "frozenset(" })?;
                f.debug_list().entries(self.each(items)).finish()?;
                f.write_str(")")
            }
            (_, Kind::Object) => self.object(f),
            (Node::Persistent(id), _) => {
                f.debug_tuple("persistent_id").field(&self.inner(self.view.child(*id))).finish()
            }
            _ => self.leaf(f),
        }
    }
}
