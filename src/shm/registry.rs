//! The arenas that this process has mapped, and what a fork does to them.

use std::cell::Cell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::member::Heir;
use super::{Arena, MemoryError};
use crate::sys::fork;
use crate::sys::memfd::Memfd;

pub(super) struct Registry {
    /// Where this process allocates: the first arena that it made or met.
    home: Option<Arc<Arena>>,
    all: Vec<Weak<Arena>>,
}

/// Held to take a lease, and held across a fork. So a child inherits no lease that was not copied
/// for it. Nothing waits for another process while holding it.
static REGISTRY: Mutex<Registry> = Mutex::new(Registry { home: None, all: Vec::new() });

pub(super) fn lock() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Registry {
    fn add(&mut self, arena: Arena) -> Arc<Arena> {
        let arena = Arc::new(arena);
        self.all.retain(|arena| arena.strong_count() > 0);
        self.all.push(Arc::downgrade(&arena));
        self.home.get_or_insert_with(|| arena.clone());
        arena
    }

    fn arenas(&self) -> impl Iterator<Item = Arc<Arena>> {
        self.all.iter().filter_map(Weak::upgrade)
    }
}

/// The arena in which this process allocates, made now if it has none.
pub(crate) fn home() -> Result<Arc<Arena>, MemoryError> {
    watch_forks();
    let mut registry = lock();
    match &registry.home {
        Some(arena) => Ok(arena.clone()),
        None => Ok(registry.add(Arena::create()?)),
    }
}

/// Makes `arena` the one in which this process allocates from now on.
pub(crate) fn move_home(arena: &Arc<Arena>) {
    lock().home = Some(arena.clone());
}

/// The arena in `file`, mapped now if it was not yet.
pub(super) fn attach(file: &Memfd) -> Result<Arc<Arena>, MemoryError> {
    watch_forks();
    let identity = file.identity()?;
    let mut registry = lock();
    let known = registry.arenas().find(|arena| arena.identity == identity);
    known.map_or_else(|| Ok(registry.add(Arena::open(file)?)), Ok)
}

/// From now on, forks are counted and a forked child gets leases of its own.
pub(crate) fn watch_forks() {
    fork::watch::<Forking>();
}

struct Forking {
    registry: MutexGuard<'static, Registry>,
    heirs: Vec<(Arc<Arena>, Heir)>,
}

thread_local! {
    static FORKING: Cell<Option<Forking>> = const { Cell::new(None) };
}

impl fork::Hooks for Forking {
    fn prepare() {
        let registry = lock();
        let with_heir = |arena: Arc<Arena>| {
            let heir = arena.prepare_heir(&registry);
            (arena, heir)
        };
        let heirs = registry.arenas().map(with_heir).collect();
        FORKING.set(Some(Self { registry, heirs }));
    }

    fn parent() {
        // The proofs are closed before the lock is released, so that no other child inherits them.
        if let Some(mut forking) = FORKING.take() {
            forking.heirs.clear();
        }
    }

    fn child() {
        if let Some(Self { registry, heirs }) = FORKING.take() {
            for (arena, heir) in heirs {
                arena.inherit(&registry, heir);
            }
        }
    }
}
