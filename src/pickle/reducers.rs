//! Tables that say how types without serde support are pickled.

use std::any::{Any, TypeId, type_name};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::fs::File;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::rc::Rc;

use erased_serde::{Deserializer, Serialize as Erased};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Context;

/// What a reducer or constructor can fail with. `?` turns any error into it.
pub type ReducerError = Box<dyn std::error::Error + Send + Sync>;

/// A table of reducers, carried as a type so that a worker process has it too.
///
/// ```
/// use pickling_queue::{ReducerSet, Reducers};
/// use regex::Regex;
///
/// struct Mine;
///
/// impl ReducerSet for Mine {
///     fn register(table: &mut Reducers) {
///         table.register("re.compile", |r: &Regex| Ok((r.to_string(),)), |(p,)| Ok(Regex::new(&p)?));
///     }
/// }
/// ```
pub trait ReducerSet: 'static {
    /// Adds entries to a table that holds the [`Standard`] ones. It may be called on each thread.
    fn register(table: &mut Reducers);
}

/// The entries that every table starts with: `File`, `OwnedFd`, and the standard library's TCP,
/// UDP and Unix sockets, all of which travel as attached descriptors.
#[derive(Clone, Copy, Debug)]
pub struct Standard;

impl ReducerSet for Standard {
    fn register(table: &mut Reducers) {
        fn descriptor<T: AsFd + From<OwnedFd> + 'static>(table: &mut Reducers) {
            table.register_with_context(
                "pickling_queue._attached.descriptor",
                |value: &T, message| Ok((message.attach(value)?,)),
                |(attachment,), message| Ok(message.descriptor(attachment)?.into()),
            );
        }
        descriptor::<OwnedFd>(table);
        descriptor::<File>(table);
        descriptor::<TcpStream>(table);
        descriptor::<TcpListener>(table);
        descriptor::<UdpSocket>(table);
        descriptor::<UnixStream>(table);
        descriptor::<UnixListener>(table);
        descriptor::<UnixDatagram>(table);
    }
}

type Outcome<T> = Result<T, ReducerError>;
/// Arguments, and perhaps a state.
type Parts = (Box<dyn Erased>, Option<Box<dyn Erased>>);
type Reduce<T> = Box<dyn Fn(&T) -> Outcome<Parts>>;
type Construct<T> = Box<dyn Fn(&mut dyn Deserializer<'_>) -> Outcome<T>>;
type Restore<T> = Box<dyn Fn(&mut T, &mut dyn Deserializer<'_>) -> Outcome<()>>;

/// All that a table knows about one type.
pub(super) struct Entry<T> {
    pub reducer: Option<(String, Reduce<T>)>,
    /// By name, spelled with dots alone.
    pub constructors: HashMap<String, Constructor<T>>,
}

pub(super) struct Constructor<T> {
    pub construct: Construct<T>,
    pub restore: Option<Restore<T>>,
}

/// Maps Rust types to the Python calls that rebuild them, and those calls back to Rust.
///
/// A value opts in with [`#[serde(with = "pickling_queue::reduce")]`](crate::reduce) or the wrapper
/// [`Reduced`](crate::Reduced). Names are `module.name`, or `module:Outer.Inner` for a nested one.
/// A later entry for a type replaces how it is written; what earlier ones wrote can still be read.
pub struct Reducers {
    entries: HashMap<TypeId, (&'static str, Box<dyn Any>)>,
    /// The names of all their constructors.
    names: HashSet<String>,
}

impl Reducers {
    /// Writes a `T` as the call `name(*reduce(value))`, and reads that call with `construct`.
    ///
    /// The arguments must be a tuple.
    pub fn register<T: 'static, A: Serialize + DeserializeOwned + 'static>(
        &mut self,
        name: &str,
        reduce: impl Fn(&T) -> Outcome<A> + Send + Sync + 'static,
        construct: impl Fn(A) -> Outcome<T> + Send + Sync + 'static,
    ) -> &mut Self {
        self.register_with_context(name, move |value, _| reduce(value), move |a, _| construct(a))
    }

    /// Like [`register`](Self::register), with the message's [`Context`] given to both sides.
    pub fn register_with_context<T: 'static, A: Serialize + DeserializeOwned + 'static>(
        &mut self,
        name: &str,
        reduce: impl Fn(&T, &mut Context) -> Outcome<A> + Send + Sync + 'static,
        construct: impl Fn(A, &mut Context) -> Outcome<T> + Send + Sync + 'static,
    ) -> &mut Self {
        self.set_reducer(name, move |value| {
            Ok((Box::new(reduce(value, &mut Context::current())?), None))
        });
        self.add_constructor(name, move |args| construct(args, &mut Context::current()), None)
    }

    /// Like [`register`](Self::register), but `reduce` also returns a state. Python passes that to
    /// `__setstate__`, or updates the object's `__dict__` with it. Rust passes it to `restore`.
    pub fn register_with_state<T: 'static, A, S>(
        &mut self,
        name: &str,
        reduce: impl Fn(&T) -> Outcome<(A, S)> + Send + Sync + 'static,
        construct: impl Fn(A) -> Outcome<T> + Send + Sync + 'static,
        restore: impl Fn(&mut T, S) -> Outcome<()> + Send + Sync + 'static,
    ) -> &mut Self
    where
        A: Serialize + DeserializeOwned + 'static,
        S: Serialize + DeserializeOwned + 'static,
    {
        self.set_reducer(name, move |value| {
            let (args, state) = reduce(value)?;
            Ok((Box::new(args), Some(Box::new(state))))
        });
        let restore: Restore<T> =
            Box::new(move |value, state| restore(value, erased_serde::deserialize(state)?));
        self.add_constructor(name, construct, Some(restore))
    }

    /// Reads the call `name(*args)` as a `T` too, without changing how a `T` is written.
    ///
    /// Python, for one, pickles what `re.compile` made as `re._compile(pattern, flags)`.
    pub fn accept<T: 'static, A: DeserializeOwned>(
        &mut self,
        name: &str,
        construct: impl Fn(A) -> Outcome<T> + Send + Sync + 'static,
    ) -> &mut Self {
        self.add_constructor(name, construct, None)
    }

    fn set_reducer<T: 'static>(&mut self, name: &str, f: impl Fn(&T) -> Outcome<Parts> + 'static) {
        self.entry_mut().reducer = Some((name.into(), Box::new(f)));
    }

    fn add_constructor<T: 'static, A: DeserializeOwned>(
        &mut self,
        name: &str,
        construct: impl Fn(A) -> Outcome<T> + 'static,
        restore: Option<Restore<T>>,
    ) -> &mut Self {
        let construct: Construct<T> =
            Box::new(move |args| construct(erased_serde::deserialize(args)?));
        let (module, inner) = super::object::split_name(name);
        let constructor = Constructor { construct, restore };
        self.names.insert(format!("{module}.{inner}"));
        self.entry_mut().constructors.insert(format!("{module}.{inner}"), constructor);
        self
    }

    fn entry_mut<T: 'static>(&mut self) -> &mut Entry<T> {
        let (_, entry) = self.entries.entry(TypeId::of::<T>()).or_insert_with(|| {
            (type_name::<T>(), Box::new(Entry::<T> { reducer: None, constructors: HashMap::new() }))
        });
        entry.downcast_mut().expect("an entry is filed under its own type")
    }

    pub(super) fn constructs(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    pub(super) fn entry<T: 'static>(&self) -> Option<&Entry<T>> {
        self.entries.get(&TypeId::of::<T>())?.1.downcast_ref()
    }
}

impl fmt::Debug for Reducers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.entries.values().map(|(name, _)| name)).finish()
    }
}

/// A [`ReducerSet`] as a value. Its entries are made when a thread first needs one.
#[derive(Debug)]
pub(super) struct Table {
    id: fn() -> TypeId,
    pub name: fn() -> &'static str,
    register: fn(&mut Reducers),
}

impl Table {
    #[inline]
    pub(super) fn of<R: ReducerSet>() -> &'static Self {
        &const { Self { id: TypeId::of::<R>, name: type_name::<R>, register: R::register } }
    }

    pub(super) fn reducers(&self) -> Rc<Reducers> {
        thread_local! {
            static BUILT: RefCell<HashMap<TypeId, Rc<Reducers>>> = RefCell::default();
        }
        let id = (self.id)();
        if let Ok(Some(known)) = BUILT.try_with(|built| built.borrow().get(&id).cloned()) {
            return known;
        }
        let mut reducers = Reducers { entries: HashMap::new(), names: HashSet::new() };
        Standard::register(&mut reducers);
        (self.register)(&mut reducers);
        let reducers = Rc::new(reducers);
        // A thread that is ending does without the cache.
        let _ = BUILT.try_with(|built| built.borrow_mut().insert(id, reducers.clone()));
        reducers
    }
}
