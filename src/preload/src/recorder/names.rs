//! Kernel names, learned at first sight because a dead context answers no question.
//!
//! From CUDA 12.3 the driver names a handle. Before that, the name is the one under which the
//! program registered the kernel or asked for it.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use super::Recorder;
use super::action::Origin;
use crate::abi::Handle;
use crate::loader::module::Module;

static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Changes whenever a handle or an address may have come to stand for other code.
#[inline]
pub fn generation() -> u64 {
    GENERATION.load(Relaxed)
}

pub fn code_changed() {
    GENERATION.fetch_add(1, Relaxed);
    super::recent::forget_all();
}

/// PyTorch registers tens of thousands of kernels at import, before CUDA starts, and may fork
/// meanwhile. So this is a list that takes no lock and copies no name.
struct Registration {
    handle: Handle,
    means: Meaning,
    older: *mut Registration,
}

#[derive(Clone, Copy)]
enum Meaning {
    Name(*const c_char),
    HostFunction(Handle),
}

static NEWEST: AtomicPtr<Registration> = AtomicPtr::new(std::ptr::null_mut());

fn push(handle: Handle, means: Meaning) {
    let entry = Box::into_raw(Box::new(Registration {
        handle,
        means,
        older: std::ptr::null_mut(),
    }));
    let _ = NEWEST.fetch_update(AcqRel, Acquire, |older| {
        // SAFETY: the entry is not yet shared.
        unsafe { (*entry).older = older };
        Some(entry)
    });
}

pub fn register(host_function: Handle, name: *const c_char) {
    if !name.is_null() {
        push(host_function, Meaning::Name(name));
        code_changed();
    }
}

pub fn alias(kernel: Option<Handle>, host_function: Handle) {
    // nvcc asks once for each kernel. Other code might ask before every launch.
    let repeats = |kernel| matches!(meaning(kernel, 1024), Some(Meaning::HostFunction(known)) if known == host_function);
    if let Some(kernel) = kernel.filter(|&kernel| kernel != host_function && !repeats(kernel)) {
        push(kernel, Meaning::HostFunction(host_function));
    }
}

fn meaning(handle: Handle, depth: usize) -> Option<Meaning> {
    // SAFETY: entries are never freed, nor changed once shared.
    let entries = unsafe {
        std::iter::successors(NEWEST.load(Acquire).as_ref(), |entry| entry.older.as_ref())
    };
    entries
        .take(depth)
        .find(|entry| entry.handle == handle)
        .map(|entry| entry.means)
}

fn registered_name(handle: Handle) -> Option<String> {
    let means = match meaning(handle, usize::MAX)? {
        Meaning::HostFunction(host_function) => meaning(host_function, usize::MAX)?,
        name => name,
    };
    let Meaning::Name(name) = means else {
        return None;
    };
    // SAFETY: the name lives as long as the code that registered it, which is being launched.
    Some(
        unsafe { CStr::from_ptr(name) }
            .to_string_lossy()
            .into_owned(),
    )
}

#[derive(Default)]
pub struct Names {
    asked_for: HashMap<Handle, String>,
    bytes: usize,
    driver_knows: bool,
}

impl Names {
    const MAX_BYTES: usize = 4 << 20;

    pub fn learn(&mut self, function: Option<Handle>, name: *const c_char) {
        let name = (!name.is_null()).then(|| {
            // SAFETY: the driver has just read this C string.
            unsafe { CStr::from_ptr(name) }
                .to_string_lossy()
                .into_owned()
        });
        self.set(function, name);
    }

    pub fn share(&mut self, function: Option<Handle>, kernel: Handle) {
        self.set(function, self.asked_for.get(&kernel).cloned());
    }

    fn set(&mut self, function: Option<Handle>, name: Option<String>) {
        let Some(function) = function.filter(|_| !self.driver_knows) else {
            return;
        };
        if self.bytes > Self::MAX_BYTES {
            *self = Self::default();
        }
        self.bytes -= self.asked_for.remove(&function).map_or(0, |old| old.len());
        if let Some(name) = name {
            self.bytes += name.len();
            self.asked_for.insert(function, name);
        }
    }
}

impl Recorder {
    pub(super) fn kernel_name(&self, function: Handle, origin: &Origin) -> Option<String> {
        if origin.is_runtime_standing_in {
            // The handle may be a host function, which the driver must not be asked about.
            let from_driver = || {
                Module::at(function)
                    .is_none()
                    .then(|| self.driver()?.kernel_name(function))?
            };
            return registered_name(function).or_else(from_driver);
        }
        if let Some(name) = self
            .driver()
            .and_then(|driver| driver.kernel_name(function))
        {
            self.lock().names = Names {
                driver_knows: true,
                ..Names::default()
            };
            return Some(name);
        }
        registered_name(origin.host_function)
            .or_else(|| self.lock().names.asked_for.get(&function).cloned())
    }
}
