//! A generated skeleton borrows a word from its caller, and so cannot be kept in a structure as it is.

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use libbpf_rs::skel::Skel;
use libbpf_rs::{OpenObject, PrintLevel};

use crate::lock;

/// The words that [`storage`] has given out.
static LENT: Mutex<Vec<AtomicPtr<MaybeUninit<OpenObject>>>> = Mutex::new(Vec::new());

/// The word that a skeleton borrows for as long as it lives, and that [`Loaded`] frees. libbpf's
/// warnings go to the log.
pub fn storage() -> &'static mut MaybeUninit<OpenObject> {
    libbpf_rs::set_print(Some((PrintLevel::Warn, |_, line| tracing::warn!("{}", line.trim_end()))));
    let word = Box::into_raw(Box::new(MaybeUninit::uninit()));
    lock(&LENT).push(AtomicPtr::new(word));
    // SAFETY: it is newly allocated, and is freed only after the skeleton that holds this borrow.
    unsafe { &mut *word }
}

/// An address, at which a lent word is freed when this is dropped.
struct Word(usize);

impl Drop for Word {
    fn drop(&mut self) {
        for word in lock(&LENT).extract_if(.., |it| it.load(Relaxed).addr() == self.0) {
            // SAFETY: it came from a box, and leaves the list once. A generated skeleton keeps its
            // object in the word and holds the only borrow of it, and that skeleton is gone.
            drop(unsafe { Box::from_raw(word.into_inner()) });
        }
    }
}

/// A skeleton that frees its [`storage`] after itself.
pub struct Loaded<S: Skel<'static>> {
    skeleton: S,
    /// Last, so that it is dropped last.
    word: Word,
}

impl<S: Skel<'static>> From<S> for Loaded<S> {
    fn from(skeleton: S) -> Self {
        Self { skeleton, word: Word(0) }
    }
}

impl<S: Skel<'static>> Drop for Loaded<S> {
    /// Only now, since the skeleton may have been exchanged for another.
    fn drop(&mut self) {
        self.word.0 = std::ptr::from_ref(self.skeleton.object()).addr();
    }
}

impl<S: Skel<'static>> Deref for Loaded<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.skeleton
    }
}

impl<S: Skel<'static>> DerefMut for Loaded<S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.skeleton
    }
}
