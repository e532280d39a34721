//! A bounded map from one word to another. Any thread reads it without a lock; writers hold the
//! recorder's. A reader that races a writer may miss an entry, but never gets a wrong one.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

const FIRST_ENTRIES: usize = 1 << 10;
const MAX_ENTRIES: usize = 1 << 16;

pub struct Cache {
    /// Pairs of `key ^ value` and `value`, so that a pair torn by a writer matches no key.
    pairs: Box<[[AtomicU64; 2]; MAX_ENTRIES]>,
    /// Only as many entries as are needed are used, which keeps them on few pages.
    in_use: AtomicUsize,
    filled: AtomicUsize,
}

impl Cache {
    pub fn new() -> Self {
        Self {
            pairs: super::zeroed(),
            in_use: AtomicUsize::new(FIRST_ENTRIES),
            filled: AtomicUsize::new(0),
        }
    }

    #[inline]
    fn entries(&self) -> &[[AtomicU64; 2]] {
        &self.pairs[..self.in_use.load(Relaxed)]
    }

    #[inline]
    fn probes(&self, key: u64) -> impl Iterator<Item = &[AtomicU64; 2]> {
        let entries = self.entries();
        (0..entries.len())
            .map(move |step| &entries[(key as usize).wrapping_add(step) & (entries.len() - 1)])
    }

    #[inline]
    pub fn get(&self, key: u64) -> Option<u64> {
        for [check, value] in self.probes(key) {
            let value = value.load(Acquire);
            if value == 0 {
                break;
            }
            if check.load(Relaxed) ^ value == key {
                return Some(value);
            }
        }
        None
    }

    /// The value must not be 0.
    pub fn insert(&self, key: u64, value: u64) {
        if self.filled.load(Relaxed) > self.entries().len() / 2 {
            self.make_room();
        }
        for [check, held] in self.probes(key) {
            let old = held.load(Relaxed);
            if old == 0 || check.load(Relaxed) ^ old == key {
                self.filled.fetch_add(usize::from(old == 0), Relaxed);
                check.store(key ^ value, Relaxed);
                held.store(value, Release);
                return;
            }
        }
    }

    fn make_room(&self) {
        let entries = self.entries();
        if entries.len() == MAX_ENTRIES {
            return self.clear();
        }
        let pairs = entries
            .iter()
            .map(|pair| pair.each_ref().map(|word| word.load(Relaxed)));
        let held: Vec<[u64; 2]> = pairs.filter(|&[_, value]| value != 0).collect();
        self.clear();
        self.in_use.store(2 * entries.len(), Relaxed);
        for [check, value] in held {
            self.insert(check ^ value, value);
        }
    }

    pub fn clear(&self) {
        self.entries()
            .as_flattened()
            .iter()
            .for_each(|word| word.store(0, Relaxed));
        self.filled.store(0, Relaxed);
    }
}
