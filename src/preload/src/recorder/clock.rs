//! The time of an event. Between two of PyTorch's launches `clock_gettime` goes cold, and costs
//! several times its usual price. So it is read every few milliseconds, and the processor's tick
//! counter fills the gaps.

use std::cell::Cell;

/// About 3 ms.
const STRETCH_TICKS: u64 = 1 << 23;
/// A reading that took longer was interrupted, and would bend the rate.
const READING_TICKS: u64 = 1 << 12;

/// What the threads' clocks share.
#[derive(Clone, Copy)]
pub struct Epoch {
    started_ns: u64,
    has_ticks: bool,
}

impl Epoch {
    pub fn now() -> Self {
        // Linux uses the counter only where it runs evenly, and alike on every core.
        let source = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
        Self {
            has_ticks: std::fs::read(source).is_ok_and(|name| name == b"tsc\n"),
            started_ns: monotonic_ns(),
        }
    }
}

/// One thread's clock, which never runs backwards.
pub struct Clock {
    reading: Cell<Reading>,
    latest_ns: Cell<u64>,
    epoch: Epoch,
}

#[derive(Clone, Copy, Default)]
struct Reading {
    ticks: u64,
    ns: u64,
    /// Nanoseconds for each tick, with 32 bits of fraction.
    rate: u64,
    /// For how many ticks it may be extrapolated; 0 until the rate is known.
    lasts: u64,
}

impl Clock {
    pub fn new(epoch: Epoch) -> Self {
        Self {
            reading: Cell::default(),
            latest_ns: Cell::new(0),
            epoch,
        }
    }

    /// Since the recording started.
    #[inline(always)]
    pub fn elapsed_ns(&self) -> u64 {
        let reading = self.reading.get();
        let passed = ticks().wrapping_sub(reading.ticks);
        let ns = if passed < reading.lasts {
            reading.ns + ((passed * reading.rate) >> 32)
        } else {
            self.read()
        };
        self.latest_ns.set(self.latest_ns.get().max(ns));
        self.latest_ns.get()
    }

    #[cold]
    #[inline(never)]
    fn read(&self) -> u64 {
        let (before, ns, ticks) = (ticks(), monotonic_ns() - self.epoch.started_ns, ticks());
        let last = self.reading.get();
        let passed = ticks.wrapping_sub(last.ticks);
        let is_usable = self.epoch.has_ticks && ticks.wrapping_sub(before) < READING_TICKS;
        if is_usable && passed >= STRETCH_TICKS {
            // Over a long pause the machine may have slept, or moved.
            let is_recent = last.ticks != 0 && passed < 1024 * STRETCH_TICKS;
            let rate = match is_recent {
                true => ((u128::from(ns - last.ns) << 32) / u128::from(passed)) as u64,
                false => last.rate,
            };
            // No counter is slower than 100 MHz, and so `elapsed_ns` cannot overflow.
            let is_sane = (1..10 << 32).contains(&rate);
            self.reading.set(Reading {
                ticks,
                ns,
                rate,
                lasts: if is_sane { STRETCH_TICKS } else { 0 },
            });
        }
        ns
    }
}

#[inline(always)]
fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and `clock_gettime` uses it too.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    0
}

fn monotonic_ns() -> u64 {
    let mut now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the pointer is to a live local.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_to_the_system_clock_and_never_runs_backwards() {
        // The worst that a reading's own length can bend the rate, at 1 GHz.
        const TOLERANCE_NS: u64 = 3 * READING_TICKS;
        let epoch = Epoch::now();
        let (clock, mut last, mut was_extrapolated) = (Clock::new(epoch), 0, false);
        for _ in 0..1_000_000 {
            let before = monotonic_ns() - epoch.started_ns;
            let ns = clock.elapsed_ns();
            let after = monotonic_ns() - epoch.started_ns;
            assert!(last <= ns && before <= ns + TOLERANCE_NS && ns <= after + TOLERANCE_NS);
            was_extrapolated |= clock.reading.get().lasts > 0;
            last = ns;
        }
        assert_eq!(was_extrapolated, epoch.has_ticks);
    }
}
