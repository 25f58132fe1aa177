//! Mappings of a file.

use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use nix::sys::mman::{MRemapFlags, MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mremap, munmap};

use super::fork;
use super::memfd::Memfd;

/// A multiple of the page size on every architecture.
pub(crate) const LARGEST_PAGE: u64 = 64 << 10;

const WRITABLE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);
const PRIVATE: MapFlags = MapFlags::MAP_PRIVATE.union(MapFlags::MAP_NORESERVE);

/// A range of a file that is mapped, for reading and writing, on first use.
///
/// `OnceLock` would do, except that a fork could leave it locked.
pub(crate) struct LazyMapping {
    start: AtomicPtr<u8>,
    offset: u64,
    len: usize,
}

impl LazyMapping {
    pub(crate) fn new(offset: u64, len: usize) -> Self {
        Self { start: AtomicPtr::new(ptr::null_mut()), offset, len }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The range's address, which holds until `self` is dropped.
    #[inline]
    pub(crate) fn get(&self, file: &Memfd) -> io::Result<NonNull<u8>> {
        self.get_if_mapped().map_or_else(|| self.establish(file), Ok)
    }

    #[inline]
    pub(crate) fn get_if_mapped(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.start.load(Acquire))
    }

    #[cold]
    fn establish(&self, file: &Memfd) -> io::Result<NonNull<u8>> {
        let start = map(file, self.offset, self.len, WRITABLE, MapFlags::MAP_SHARED)?;
        // A core dump would fill in every hole. This is only advice, so its failure is no error.
        // SAFETY: the range was just mapped, and this advice does not change its contents.
        let _ = unsafe { madvise(start.cast(), self.len, MmapAdvise::MADV_DONTDUMP) };
        if self.start.compare_exchange(ptr::null_mut(), start.as_ptr(), AcqRel, Acquire).is_err() {
            // SAFETY: another thread's mapping won, so nobody has seen this one.
            let _ = unsafe { munmap(start.cast(), self.len) };
        }
        self.get(file)
    }
}

impl Drop for LazyMapping {
    fn drop(&mut self) {
        if let Some(start) = NonNull::new(*self.start.get_mut()) {
            // SAFETY: this is the range that `establish` mapped, and its address was good only
            // until now.
            let _ = unsafe { munmap(start.cast(), self.len) };
        }
    }
}

/// A range of a file, mapped so that the kernel copies each page that is written.
pub(crate) struct CopyOnWrite {
    start: AtomicPtr<u8>,
    /// The bytes between the mapping's start and the range's.
    lead: usize,
    len: usize,
}

impl CopyOnWrite {
    pub(crate) fn new(file: &Memfd, offset: u64, len: usize) -> io::Result<Self> {
        let lead = offset % LARGEST_PAGE;
        let start = map(file, offset - lead, lead as usize + len, WRITABLE, PRIVATE)?;
        Ok(Self { start: AtomicPtr::new(start.as_ptr()), lead: lead as usize, len })
    }

    pub(crate) fn memory(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.start.load(Acquire).wrapping_add(self.lead), self.len)
    }
}

impl Drop for CopyOnWrite {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and its address was good only until now.
        unsafe { libc::munmap(self.start.get_mut().cast(), self.lead + self.len) };
    }
}

/// A shared mapping that can be made copy-on-write where it lies.
pub(crate) struct Detachable {
    in_use: LazyMapping,
    /// The private mapping that will take its place, until it has. It is made in advance, because
    /// a fork cannot report a failure.
    replacement: LazyMapping,
    detaching: Mutex<()>,
}

impl Detachable {
    pub(crate) fn new(file: &Memfd, offset: u64, len: usize) -> io::Result<Self> {
        let (in_use, mut replacement) =
            (LazyMapping::new(offset, len), LazyMapping::new(offset, len));
        in_use.get(file)?;
        let start = map(file, offset, len, WRITABLE, PRIVATE)?;
        *replacement.start.get_mut() = start.as_ptr();
        // SAFETY: the range was just mapped, and this advice does not change its contents.
        let _ = unsafe { madvise(start.cast(), len, MmapAdvise::MADV_DONTDUMP) };
        Ok(Self { in_use, replacement, detaching: Mutex::new(()) })
    }

    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.in_use.start.load(Acquire)
    }

    pub(crate) fn is_detached(&self) -> bool {
        self.replacement.start.load(Acquire).is_null()
    }

    /// From now on, what is written here stays in this process. A write that another thread makes
    /// meanwhile lands before the change or after it, and is kept either way.
    pub(crate) fn detach(&self) -> io::Result<()> {
        let _one_at_a_time = self.detaching.lock();
        let from = self.replacement.start.load(Acquire);
        let (Some(from), len) = (NonNull::new(from), self.in_use.len) else { return Ok(()) };
        let flags = MRemapFlags::MREMAP_MAYMOVE | MRemapFlags::MREMAP_FIXED;
        // SAFETY: both mappings are ours, and show the same bytes.
        unsafe { mremap(from.cast(), len, len, flags, NonNull::new(self.start().cast())) }?;
        self.replacement.start.store(ptr::null_mut(), Release);
        Ok(())
    }

    /// Frees the copies of the pages that lie wholly in `range`, whose contents nobody needs.
    pub(crate) fn discard(&self, range: Range<usize>) {
        let page = page_size() as usize;
        let (first, end) = (range.start.next_multiple_of(page), range.end / page * page);
        if first < end && end <= self.in_use.len {
            let start = self.start().wrapping_add(first).cast();
            // SAFETY: the range lies in our mapping, to which no reference is ever made.
            unsafe { libc::madvise(start, end - first, libc::MADV_DONTNEED) };
        }
    }
}

/// The unit in which this kernel hands out memory, and takes it back.
pub(crate) fn page_size() -> u64 {
    let size = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE);
    size.ok().flatten().map_or(LARGEST_PAGE, |size| size as u64)
}

/// Enters a range's pages in the page table at once, which costs far less than a fault for each.
pub(crate) fn populate(start: NonNull<u8>, len: usize) {
    let lead = start.addr().get() % LARGEST_PAGE as usize;
    let start = start.as_ptr().wrapping_sub(lead);
    // Shared memory that is mapped by a read is writable too, and reads map many pages a step.
    // Kernels before 5.14 refuse, and fault page by page instead.
    // SAFETY: this advice changes no contents, whatever the range.
    unsafe { libc::madvise(start.cast(), lead + len, libc::MADV_POPULATE_READ) };
}

/// Asks the processor for the two cache lines from `address` on, which need not be valid.
#[inline]
pub(crate) fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    for line in [0, 64] {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch never faults, and every x86-64 processor has it.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(_address.wrapping_add(line).cast()) };
    }
}

/// Like [`prefetch`], for lines that are about to be written.
#[inline]
pub(crate) fn prefetch_for_write(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and a processor without this one ignores it.
    unsafe {
        std::arch::asm!("prefetchw [{0}]", "prefetchw [{0} + 64]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}

/// Keeps an open file description, and so its locks, alive in this process and no other.
///
/// A descriptor would not do: a forked child would inherit it.
pub(crate) struct Pin {
    start: AtomicPtr<u8>,
    generation: u32,
}

impl Pin {
    pub(crate) fn new(file: &Memfd) -> io::Result<Self> {
        let start = map(file, 0, 1, ProtFlags::PROT_NONE, MapFlags::MAP_SHARED)?;
        let pin = Self { start: AtomicPtr::new(start.as_ptr()), generation: fork::generation() };
        // SAFETY: the page was just mapped, and is never accessed.
        unsafe { madvise(start.cast(), 1, MmapAdvise::MADV_DONTFORK) }?;
        Ok(pin)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if self.generation == fork::generation() {
            // SAFETY: this process mapped the page itself, and nothing points into it.
            unsafe { libc::munmap(self.start.get_mut().cast(), 1) };
        }
    }
}

fn map(
    file: &Memfd,
    offset: u64,
    len: usize,
    access: ProtFlags,
    kind: MapFlags,
) -> io::Result<NonNull<u8>> {
    let len = NonZeroUsize::new(len).ok_or(io::ErrorKind::InvalidInput)?;
    let file = file.fd()?;
    // SAFETY: the kernel picks an address that is not in use.
    Ok(unsafe { mmap(None, len, access, kind, file, offset as i64) }?.cast())
}
