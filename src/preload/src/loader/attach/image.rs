//! The loaded modules, and the relocation slots through which they call other modules.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};

use crate::guard::contain;
use crate::loader::stubs::{GLOB_DAT, JUMP_SLOT};

const DT_NEEDED: usize = 1;
const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_SONAME: usize = 14;
const DT_JMPREL: usize = 23;

/// `Elf64_Rela`.
#[repr(C)]
struct Relocation {
    offset: usize,
    info: u64,
    addend: i64,
}

/// A module that cannot be unloaded meanwhile, since `for_each` holds the loader's list.
pub struct Image<'a>(&'a dl_phdr_info);

pub struct Slot<'a> {
    pub name: &'a CStr,
    /// The module defines the symbol itself.
    pub is_own: bool,
    address: usize,
}

/// Visits the modules in load order, until `visit` gives false. Visitors run one at a time, and
/// must not call the loader. False if none could be visited.
pub fn for_each(mut visit: impl FnMut(&Image<'_>) -> bool) -> bool {
    type Visit<'a> = &'a mut dyn FnMut(&Image<'_>) -> bool;
    unsafe extern "C" fn callback(info: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> i32 {
        // SAFETY: the loader passes a live description, and the pointer that is given below.
        let (info, visit) = unsafe { (&*info, &mut *visit.cast::<Visit<'_>>()) };
        i32::from(contain(|| visit(&Image(info)).then_some(())).is_none())
    }
    let mut visit: Visit<'_> = &mut visit;
    let in_fork = FORK_HAS_TURN.get();
    let has_turn = in_fork || take_turn();
    if has_turn {
        // SAFETY: the callback has the loader's signature, and does not unwind.
        unsafe { libc::dl_iterate_phdr(Some(callback), (&raw mut visit).cast()) };
        if !in_fork {
            end_turn();
        }
    }
    has_turn
}

/// A child forked during a visit would inherit the loader's lock held, so the two take turns.
static TURN_TAKEN: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Other fork handlers run between ours, and may call `dlsym`.
    static FORK_HAS_TURN: Cell<bool> = const { Cell::new(false) };
}

pub fn keep_apart_from_forks() {
    extern "C" fn before() {
        FORK_HAS_TURN.set(take_turn());
    }
    extern "C" fn after() {
        FORK_HAS_TURN.set(false);
        end_turn();
    }
    // SAFETY: the handlers take no arguments, and this library is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
}

/// Gives up rather than deadlock: the other thread may be waiting for a lock of this one's.
fn take_turn() -> bool {
    let start = Instant::now();
    while TURN_TAKEN.swap(true, Acquire) {
        if start.elapsed() > Duration::from_secs(1) {
            return false;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
    true
}

fn end_turn() {
    TURN_TAKEN.store(false, Release);
}

impl<'a> Image<'a> {
    /// How many modules the process has ever loaded, and unloaded.
    pub fn history(&self) -> (u64, u64) {
        (self.0.dlpi_adds, self.0.dlpi_subs)
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segments(libc::PT_LOAD)
            .any(|(_, span)| span.contains(&address))
    }

    fn bias(&self) -> usize {
        self.0.dlpi_addr as usize
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = (&'a Elf64_Phdr, Range<usize>)> {
        // SAFETY: the loader's description counts the headers that it points at.
        let all = unsafe { std::slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) };
        let of_kind = all.iter().filter(move |segment| segment.p_type == kind);
        of_kind.map(|segment| {
            let start = self.bias().wrapping_add(segment.p_vaddr as usize);
            (segment, start..start + segment.p_memsz as usize)
        })
    }

    pub fn path(&self) -> &'a CStr {
        // SAFETY: the loader's description has a name, which is empty for the main program.
        unsafe { CStr::from_ptr(self.0.dlpi_name) }
    }

    pub fn soname(&self) -> Option<&'a CStr> {
        self.names(DT_SONAME).next()
    }

    pub fn needed(&self) -> impl Iterator<Item = &'a CStr> {
        self.names(DT_NEEDED)
    }

    fn names(&self, tag: usize) -> impl Iterator<Item = &'a CStr> {
        let strings = self.table(DT_STRTAB);
        self.all_dynamic(tag).filter_map(move |offset| {
            // SAFETY: an entry with one of these tags is the offset of a name in that table.
            Some(unsafe { CStr::from_ptr((strings? + offset) as *const c_char) })
        })
    }

    fn all_dynamic(&self, tag: usize) -> impl Iterator<Item = usize> {
        // SAFETY: the segment is mapped, and holds pairs of a tag and a value.
        let entries = self
            .segments(libc::PT_DYNAMIC)
            .flat_map(|(_, span)| unsafe {
                std::slice::from_raw_parts(span.start as *const [usize; 2], span.len() / 16)
            });
        (entries.take_while(|entry| entry[0] != 0))
            .filter_map(move |&[kind, value]| (kind == tag).then_some(value))
    }

    fn dynamic(&self, tag: usize) -> Option<usize> {
        self.all_dynamic(tag).next()
    }

    /// The loader adds the bias to these, except where the dynamic section is read-only.
    fn table(&self, tag: usize) -> Option<usize> {
        let value = self.dynamic(tag)?;
        [value, self.bias().wrapping_add(value)]
            .into_iter()
            .find(|&address| self.contains(address))
    }

    /// The slots that hold, or will hold, a symbol's address.
    pub fn slots(&self) -> impl Iterator<Item = Slot<'a>> {
        let relocations = [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)].map(|(start, size)| {
            let count = self.dynamic(size)? / size_of::<Relocation>();
            // SAFETY: the dynamic section gives this table's place and size.
            Some(unsafe {
                std::slice::from_raw_parts(self.table(start)? as *const Relocation, count)
            })
        });
        let tables = self.table(DT_SYMTAB).zip(self.table(DT_STRTAB));
        relocations
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(move |relocation| {
                let kind = relocation.info as u32;
                let (symbols, names) = tables
                    .filter(|_| [JUMP_SLOT, GLOB_DAT].contains(&kind) && relocation.addend == 0)?;
                let address = self.bias().wrapping_add(relocation.offset);
                // SAFETY: the loader has used this same symbol, name and slot.
                let (symbol, name, is_empty) = unsafe {
                    let symbol =
                        &*(symbols as *const Elf64_Sym).add((relocation.info >> 32) as usize);
                    let name = CStr::from_ptr((names + symbol.st_name as usize) as *const c_char);
                    (symbol, name, (address as *const usize).read_volatile() == 0)
                };
                let is_own = symbol.st_shndx != 0;
                // A program's PLT entry can serve as the function's address for the whole process.
                // A hook would find it as the real function, and so call itself.
                let stands_for_function = !is_own && symbol.st_value != 0;
                // An empty slot is a weak reference that found nothing.
                (!is_empty && !stands_for_function).then_some(Slot {
                    name,
                    is_own,
                    address,
                })
            })
    }

    /// False if the slot cannot be written.
    pub fn fill(&self, slot: &Slot<'_>, target: usize) -> bool {
        let in_data = self.segments(libc::PT_LOAD).any(|(segment, span)| {
            span.contains(&slot.address) && segment.p_flags & libc::PF_W != 0
        });
        if !in_data || !slot.address.is_multiple_of(size_of::<usize>()) {
            return false;
        }
        // SAFETY: sysconf has no preconditions.
        let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page_of = |address: usize| address & !(page_bytes - 1);
        let page = page_of(slot.address);
        // The loader leaves the last page writable if it is shared with other data.
        let is_sealed = self
            .segments(libc::PT_GNU_RELRO)
            .any(|(_, span)| (page_of(span.start)..page_of(span.end)).contains(&page));
        // SAFETY: the page is the module's, stays readable, and ends as the loader left it. The
        // slot is aligned, so a thread that calls through it sees the old target or the new.
        unsafe {
            let protect = |access| libc::mprotect(page as *mut c_void, page_bytes, access) == 0;
            if is_sealed && !protect(libc::PROT_READ | libc::PROT_WRITE) {
                return false;
            }
            AtomicUsize::from_ptr(slot.address as *mut usize).store(target, Release);
            if is_sealed {
                protect(libc::PROT_READ);
            }
        }
        true
    }
}
