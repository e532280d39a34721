//! The unified address space: which addresses the device knows, and the bytes behind them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use crate::abi::{Address, Handle};
use crate::error::{ALREADY_REGISTERED, INVALID_VALUE, NOT_REGISTERED, Result};
use crate::pages::{self, Pages};
use crate::work::{Marker, Rows, Transfer};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Device,
    Managed,
    /// Allocated by the driver, with one address for host and device.
    Pinned,
    /// The program's own pages, which the device can reach only through `alias`.
    Registered {
        alias: Address,
    },
    Alias,
}

pub struct Region {
    pub start: Address,
    pub length: usize,
    pub kind: Kind,
    pub context: Handle,
    /// Whether other contexts may write markers to it.
    pub portable: bool,
    /// Where the bytes really are.
    pub backing: Address,
    _owned: Vec<Pages>,
}

impl Region {
    pub fn is_on_device(&self) -> bool {
        matches!(self.kind, Kind::Device | Kind::Managed)
    }

    pub fn device_address(&self, address: Address) -> Address {
        match self.kind {
            Kind::Registered { alias } => alias + (address - self.start),
            _ => address,
        }
    }
}

#[derive(Default)]
pub struct AddressSpace {
    regions: BTreeMap<Address, Region>,
    /// Markers come as often as launches, and nearly all go to one region.
    marked: Cell<Option<MarkedRegion>>,
}

#[derive(Clone, Copy)]
pub struct MarkedRegion {
    start: Address,
    length: usize,
    backing: Address,
    /// Whether a stream can write to it at all, and if only one context's can, which.
    pub is_reachable: bool,
    pub only_from: Option<Handle>,
}

impl AddressSpace {
    pub fn find(&self, address: Address) -> Option<&Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        (address - region.start < region.length).then_some(region)
    }

    /// The region that holds all of a range.
    pub fn holding(&self, start: Address, length: usize) -> Result<&Region> {
        let region = self.find(start).ok_or(INVALID_VALUE)?;
        (length <= region.length - (start - region.start))
            .then_some(region)
            .ok_or(INVALID_VALUE)
    }

    #[inline(always)]
    pub fn holding_marker(&self, marker: Marker) -> Result<MarkedRegion> {
        let holds = |region: &MarkedRegion| {
            let room = (region.length).checked_sub(marker.address.wrapping_sub(region.start));
            room.is_some_and(|room| marker.width <= room)
        };
        match self.marked.get().filter(holds) {
            Some(region) => Ok(region),
            None => self.remember_marked(marker),
        }
    }

    #[cold]
    fn remember_marked(&self, marker: Marker) -> Result<MarkedRegion> {
        let region = self.holding(marker.address, marker.width)?;
        let marked = MarkedRegion {
            start: region.start,
            length: region.length,
            backing: region.backing,
            is_reachable: !matches!(region.kind, Kind::Registered { .. } | Kind::Managed),
            only_from: (!region.portable).then_some(region.context),
        };
        self.marked.set(Some(marked));
        Ok(marked)
    }

    fn translate(&self, start: Address, length: usize) -> Result<*mut u8> {
        let region = self.holding(start, length)?;
        Ok((region.backing + (start - region.start)) as *mut u8)
    }

    pub fn bytes_on_device(&self, owns: impl Fn(Handle) -> bool) -> usize {
        let counts = |region: &&Region| region.is_on_device() && owns(region.context);
        self.regions
            .values()
            .filter(counts)
            .map(|region| region.length)
            .sum()
    }

    pub fn allocate(&mut self, context: Handle, kind: Kind, length: usize) -> Result<Address> {
        let mut owned = vec![Pages::writable(length)?];
        if kind == Kind::Device {
            owned.push(Pages::forbidden(length)?);
        }
        let (backing, start) = (owned[0].start, owned[owned.len() - 1].start);
        let region = Region {
            start,
            length,
            kind,
            context,
            portable: true,
            backing,
            _owned: owned,
        };
        self.regions.insert(start, region);
        Ok(start)
    }

    pub fn free(&mut self, start: Address) -> Result {
        self.marked.set(None);
        self.regions.remove(&start).map(drop).ok_or(INVALID_VALUE)
    }

    pub fn register(
        &mut self,
        context: Handle,
        host: Address,
        length: usize,
        portable: bool,
    ) -> Result {
        let end = host
            .checked_add(length)
            .filter(|_| length > 0)
            .ok_or(INVALID_VALUE)?;
        if self.find(host).is_some() || self.regions.range(host..end).next().is_some() {
            return Err(ALREADY_REGISTERED);
        }
        if !pages::can_be_pinned(host, length) {
            return Err(INVALID_VALUE);
        }
        // The alias keeps the host address's alignment.
        let offset = host % 4096;
        let reserved = Pages::forbidden(offset + length)?;
        let alias = reserved.start + offset;
        let views = [
            (host, Kind::Registered { alias }, vec![]),
            (alias, Kind::Alias, vec![reserved]),
        ];
        for (start, kind, _owned) in views {
            let region = Region {
                start,
                length,
                kind,
                context,
                portable,
                backing: host,
                _owned,
            };
            self.regions.insert(start, region);
        }
        Ok(())
    }

    pub fn unregister(&mut self, host: Address) -> Result {
        let Some(&Region {
            kind: Kind::Registered { alias },
            ..
        }) = self.regions.get(&host)
        else {
            return Err(NOT_REGISTERED);
        };
        self.free(alias)?;
        self.free(host)
    }

    pub fn remove_context(&mut self, context: Handle) {
        self.marked.set(None);
        self.regions.retain(|_, region| region.context != context);
    }

    pub fn copy(&self, transfer: &Transfer) -> Result {
        let Transfer {
            from,
            to,
            width,
            rows,
            ..
        } = *transfer;
        let locate = |end: Rows, row: usize| match end.start + row * end.pitch {
            start if end.pageable => Ok(start as *mut u8),
            start => self.translate(start, width),
        };
        for row in 0..rows {
            let (from, to) = (locate(from, row)?, locate(to, row)?);
            // SAFETY: a known range has just been checked, and a pageable one is either staged or
            // vouched for by a caller who is still waiting or has captured the copy.
            unsafe { to.copy_from(from, width) };
        }
        Ok(())
    }

    pub fn fill(&self, start: Address, pattern: &[u8], count: usize) -> Result {
        let length = pattern.len() * count;
        let start = self.translate(start, length)?;
        // SAFETY: the range lies within a region's backing.
        let bytes = unsafe { std::slice::from_raw_parts_mut(start, length) };
        match pattern {
            [byte] => bytes.fill(*byte),
            _ => bytes
                .chunks_mut(pattern.len())
                .for_each(|chunk| chunk.copy_from_slice(pattern)),
        }
        Ok(())
    }

    /// Returns the write that would undo this one.
    #[inline(always)]
    pub fn write_marker(&self, marker: Marker) -> Result<Marker> {
        let region = self.holding_marker(marker)?;
        let target = (region.backing + (marker.address - region.start)) as *mut u8;
        // SAFETY: the range lies within a region's backing, and was queued only if aligned. The
        // write is atomic because other threads and processes may be reading.
        let value = unsafe {
            if marker.width == 4 {
                let slot = AtomicU32::from_ptr(target.cast());
                let before = slot.load(Ordering::Relaxed);
                slot.store(marker.value as u32, Ordering::Release);
                u64::from(before)
            } else {
                let slot = AtomicU64::from_ptr(target.cast());
                let before = slot.load(Ordering::Relaxed);
                slot.store(marker.value, Ordering::Release);
                before
            }
        };
        Ok(Marker { value, ..marker })
    }
}
