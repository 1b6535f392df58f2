//! The released name of [`trimtab_memtier_pages`].

pub use trimtab_memtier_pages::*;
