//! Asks the processor for memory that is about to be needed.

/// Into the nearest cache if `SOON`, and else the next.
#[inline(always)]
pub fn prefetch<const SOON: bool>(value: &impl Sized) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing that the program can see, and never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        let address = std::ptr::from_ref(value).cast();
        match SOON {
            true => _mm_prefetch::<_MM_HINT_T0>(address),
            false => _mm_prefetch::<_MM_HINT_T1>(address),
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}
