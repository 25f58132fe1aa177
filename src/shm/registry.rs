//! The arenas that this process has mapped, and what a fork does to them.

use std::cell::Cell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::member::ChildMembership;
use super::{Arena, MemoryError};
use crate::sys::fork;
use crate::sys::memfd::Memfd;

pub(super) struct Registry {
    /// Where this process allocates: the first arena that it made or met.
    home: Option<Arc<Arena>>,
    all: Vec<Weak<Arena>>,
}

/// Held to take or drop a lease, and held across a fork. So a child has exactly the leases that
/// were recorded for it. Nothing waits for another process while holding it.
static REGISTRY: Mutex<Registry> = Mutex::new(Registry { home: None, all: Vec::new() });

#[inline]
pub(super) fn lock() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Registry {
    pub(super) fn add(&mut self, arena: Arena) -> Arc<Arena> {
        let arena = Arc::new(arena);
        self.all.retain(|arena| arena.strong_count() > 0);
        self.all.push(Arc::downgrade(&arena));
        self.home.take_if(|home| !home.is_intact());
        self.home.get_or_insert_with(|| arena.clone());
        arena
    }

    fn arenas(&self) -> impl Iterator<Item = Arc<Arena>> {
        self.all.iter().filter_map(Weak::upgrade)
    }
}

/// The arena in which this process allocates, made now if it has none that it can use.
pub(crate) fn home() -> Result<Arc<Arena>, MemoryError> {
    lock().home.take_if(|home| !home.is_intact());
    usual_home()
}

/// Like [`home`], without the system call that checks the arena's descriptor.
#[inline]
fn usual_home() -> Result<Arc<Arena>, MemoryError> {
    watch_forks();
    let mut registry = lock();
    match &registry.home {
        Some(arena) => Ok(arena.clone()),
        None => Ok(registry.add(Arena::create()?)),
    }
}

/// Runs `work` in that arena. If it fails because the program has closed the arena's descriptor,
/// it runs again in a new one.
#[inline]
pub(crate) fn at_home<T>(
    work: impl Fn(&Arc<Arena>) -> Result<T, MemoryError>,
) -> Result<T, MemoryError> {
    let arena = usual_home()?;
    work(&arena).or_else(|error| if arena.is_intact() { Err(error) } else { work(&home()?) })
}

/// The [`home`] arena, if there is one yet. Making one would keep the process from adopting another.
pub(crate) fn existing_home() -> Option<Arc<Arena>> {
    let home = lock().home.clone();
    home.filter(|home| home.is_intact())
}

/// All that this process has mapped.
pub(super) fn arenas() -> Vec<Arc<Arena>> {
    lock().arenas().collect()
}

/// Makes `arena` the one in which this process allocates from now on.
pub(crate) fn move_home(arena: &Arc<Arena>) {
    lock().home = Some(arena.clone());
}

/// The arena in `file`, mapped now if it was not yet.
pub(super) fn attach(file: &Memfd) -> Result<Arc<Arena>, MemoryError> {
    watch_forks();
    let mut registry = lock();
    let known = registry
        .arenas()
        .find(|arena| arena.file.identity() == file.identity() && arena.is_intact());
    known.map_or_else(|| Ok(registry.add(Arena::open(file)?)), Ok)
}

/// From now on, forks are counted and a forked child gets leases of its own.
pub(crate) fn watch_forks() {
    fork::watch::<Forking>();
}

struct Forking {
    registry: MutexGuard<'static, Registry>,
    children: Vec<(Arc<Arena>, ChildMembership)>,
}

thread_local! {
    static FORKING: Cell<Option<Forking>> = const { Cell::new(None) };
}

impl fork::Hooks for Forking {
    fn prepare() {
        let registry = lock();
        let with_child = |arena: Arc<Arena>| {
            let child = arena.prepare_child(&registry);
            (arena, child)
        };
        let children = registry.arenas().map(with_child).collect();
        FORKING.set(Some(Self { registry, children }));
    }

    fn parent() {
        // The proofs are closed before the lock is released, so that no other child inherits them.
        if let Some(mut forking) = FORKING.take() {
            forking.children.clear();
        }
    }

    fn child() {
        if let Some(Self { registry, children }) = FORKING.take() {
            for (arena, child) in children {
                arena.become_child(&registry, child);
            }
        }
    }
}
