//! Counts each thread's use of the host's heap. The dry device works on the calling thread alone.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

thread_local! {
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
    static REQUESTED_BYTES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: it hands each call to the system's allocator, and the counters allocate nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        REQUESTED_BYTES.set(REQUESTED_BYTES.get() + layout.size());
        // SAFETY: the caller gives the same guarantees.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller gives the same guarantees.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub fn live_bytes() -> isize {
    LIVE_BYTES.get()
}

/// All that this thread has asked for so far. It follows the host's work, and a busy machine does not change it.
pub fn requested_bytes() -> usize {
    REQUESTED_BYTES.get()
}
