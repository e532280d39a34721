//! The places that a thread met last, by a key that is cheaper than the shared cache's.
//!
//! That key leaves out when each piece of code was loaded. Instead it holds one count of every
//! change that could give it a new meaning. So a change costs each place one look in the shared
//! cache, which knows better what has changed.

use std::cell::Cell;
use std::hint::select_unpredictable;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use cublame_recording::hash;

use crate::hooks::hot;

/// Enough for the places in a layer of a model, and few enough to fit a page with the rest
/// of the thread's state.
const SETS: usize = 96;

#[unsafe(link_section = hot::data_section!())]
static CHANGES: AtomicU64 = AtomicU64::new(0);

/// For every key. It is to be read before whatever is stored under that key.
#[inline(always)]
pub fn changes() -> u64 {
    CHANGES.load(Acquire)
}

/// Follows any change to what an address, a handle or a place stands for.
pub fn forget_all() {
    CHANGES.fetch_add(1, Release);
}

#[derive(Clone, Copy, Default)]
struct Entry {
    key: u64,
    value: u64,
}

/// Each set holds its newer entry first.
#[repr(align(32))]
pub struct Recent([Cell<[Entry; 2]>; SETS]);

impl Default for Recent {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Cell::default()))
    }
}

impl Recent {
    #[inline(always)]
    fn set(&self, key: u64) -> &Cell<[Entry; 2]> {
        // One more link spreads the last word of the chain that made the key.
        &self.0[(((hash::chain(key, 0) >> 32) * SETS as u64) >> 32) as usize]
    }

    /// 0 if there is none.
    #[inline(always)]
    pub fn get(&self, key: u64) -> u64 {
        let [newer, older] = self.set(key).get();
        let value = select_unpredictable(older.key == key, older.value, 0);
        select_unpredictable(newer.key == key, newer.value, value)
    }

    pub fn insert(&self, key: u64, value: u64) {
        let set = self.set(key);
        set.set([Entry { key, value }, set.get()[0]]);
    }
}

#[cfg(test)]
mod tests {
    use cublame_recording::hash::mix;

    use super::*;

    #[test]
    fn a_key_gives_its_own_value_or_none_and_the_last_two_are_kept() {
        let (recent, key) = (Recent::default(), |value| mix(0, value));
        for value in 2..2000 {
            assert_eq!(recent.get(key(value)), 0);
            recent.insert(key(value), value);
            assert_eq!(recent.get(key(value)), value);
            assert!(value == 2 || recent.get(key(value - 1)) == value - 1);
            assert!((2..value).all(|old| [0, old].contains(&recent.get(key(old)))));
        }
    }
}
