//! Ties a backward kernel to the forward line that made its autograd node.
//!
//! PyTorch numbers each node as it is made, by a function that is hooked here to note the
//! Python stack. During the backward pass it says which node is running.

use std::cell::Cell;
use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::AcqRel;

use cublame_recording::Ref;
use once_cell::race::OnceBox;

use super::forward_places::ForwardPlaces;
use super::thread_variable::ThreadVariable;
use super::{field, python};
use crate::guard::{catch, contain};
use crate::hooks::{Hook, Layer, hook};
use crate::loader::Scope;
use crate::loader::module::Module;
use crate::loader::stubs::call_returning_object;
use crate::recorder::{lifecycle, thread};

/// The minor versions of PyTorch 2 whose `Node` is known to have one of the layouts below.
const KNOWN_MINORS: std::ops::RangeInclusive<u32> = 0..=16;

#[derive(Clone, Copy)]
struct NodeLayout {
    /// `get_current_node` has one mangled name for both kinds of pointer; the base class tells.
    base_class: &'static CStr,
    /// Which word of the returned pointer leads to the count, at offset 8.
    count_holder: usize,
    sequence_number: u8,
    forward_thread: u8,
}

const LAYOUTS: [NodeLayout; 2] = [
    NodeLayout {
        base_class: c"St23enable_shared_from_thisIN5torch8autograd4NodeEE",
        count_holder: 1,
        sequence_number: 24,
        forward_thread: 48,
    },
    NodeLayout {
        base_class: c"N3c1020intrusive_ptr_targetE",
        count_holder: 0,
        sequence_number: 16,
        forward_thread: 40,
    },
];

hook!(_ZN2at15sequence_number17get_and_incrementEv, Layer::Torch, () -> u64);
pub static HOOKS: &[&Hook] = &[&HOOK];

#[inline(always)]
unsafe fn forward<const SLOT: usize>() -> u64 {
    // SAFETY: the slot holds `at::sequence_number::get_and_increment`, which has this signature.
    let number =
        unsafe { std::mem::transmute::<usize, unsafe extern "C" fn() -> u64>(HOOK.real(SLOT))() };
    catch(|| {
        let prepared = thread::calm()
            .and_then(|it| Some((it.autograd.learned.get()?, it.recent_forward_place()?)));
        match prepared {
            Some(((forward, own_number), place)) => forward.note(own_number, number, place),
            None => note_unprepared(number)?,
        }
        Some(())
    });
    number
}

/// For a node at a place that is not recent or has no Python stack, and while launches are not
/// routine.
#[cold]
#[inline(never)]
fn note_unprepared(number: u64) -> Option<()> {
    contain(|| {
        let recorder = lifecycle::running()?;
        let torch = TORCH.get_or_init(|| {
            let torch = Torch::recognize(HOOK.first_real());
            if torch.is_none() {
                recorder.note(
                    "backward kernels have no forward line: this PyTorch's layout is not recognized",
                );
            }
            Box::new(torch)
        });
        let torch = torch.as_ref()?;
        // SAFETY: takes no argument, and the node's constructor is about to call it too.
        let own_number = unsafe { (torch.thread_number)() };
        if let Some(thread) = thread::existing() {
            thread
                .autograd
                .learned
                .set(Some((torch.nodes.forward, own_number)));
        }
        // Under `create_graph` a node makes others, on a thread that runs no Python.
        let of_maker = || Some(ThreadView::default().current()?.forward);
        let place = recorder
            .forward_place(thread::existing(), python::interpreter()?)
            .or_else(of_maker)?;
        torch.nodes.forward.note(own_number, number, place);
        Some(())
    })
}

static TORCH: OnceBox<Option<Torch>> = OnceBox::new();

struct Torch {
    count_holder: usize,
    current_node: usize,
    /// The one that `current_node` reads.
    node_variable: ThreadVariable,
    thread_number: unsafe extern "C" fn() -> u64,
    nodes: Nodes,
}

/// What it takes to describe a running node, small enough for each thread to keep a copy.
#[derive(Clone, Copy)]
struct Nodes {
    forward: ForwardPlaces,
    sequence_number: u8,
    forward_thread: u8,
}

/// The `torch` folder, from `torch/lib/libtorch_cpu.so`.
fn package_of(library: &Module) -> Option<&Path> {
    Path::new(OsStr::from_bytes(library.path.to_bytes()))
        .parent()?
        .parent()
}

/// Where PyTorch is installed, if that is a folder such as one of `pip install --target`.
pub fn package_folder() -> Option<String> {
    let library = Module::at(Scope::loaded(c"libtorch_cpu.so")?.find(HOOK.symbol)?)?;
    let folder = package_of(&library)?
        .parent()
        .filter(|folder| !folder.ends_with("site-packages"))?;
    let is_metadata =
        |entry: std::fs::DirEntry| entry.file_name().as_bytes().ends_with(b".dist-info");
    folder
        .read_dir()
        .ok()?
        .flatten()
        .any(is_metadata)
        .then(|| folder.to_string_lossy().into_owned())
}

impl Torch {
    fn recognize(inside: Option<usize>) -> Option<Self> {
        let module = Module::at(inside?)?;
        let version = std::fs::read_to_string(package_of(&module)?.join("version.py")).ok()?;
        let version = version
            .lines()
            .find_map(|line| line.strip_prefix("__version__ = '2."))?;
        KNOWN_MINORS
            .contains(&version.split('.').next()?.parse().ok()?)
            .then_some(())?;

        let library = Scope::loaded(&module.path)?;
        // SAFETY: the symbol is the `type_info` of `Node`.
        let base_class = unsafe { only_base_class(library.find(c"_ZTIN5torch8autograd4NodeE")?) }?;
        let layout = LAYOUTS.iter().find(|it| it.base_class == base_class)?;
        Some(Self {
            count_holder: layout.count_holder,
            current_node: library.find(c"_ZN5torch8autograd16get_current_nodeEv")?,
            node_variable: ThreadVariable::of(&module, library),
            // SAFETY: a static member function with this signature.
            thread_number: unsafe {
                library.function(c"_ZN2at14RecordFunction15currentThreadIdEv")
            }?,
            nodes: Nodes {
                forward: ForwardPlaces::new(),
                sequence_number: layout.sequence_number,
                forward_thread: layout.forward_thread,
            },
        })
    }

    /// The address of the node that this thread is running, or 0.
    fn ask_for_node(&self, view: &ThreadView) -> usize {
        // SAFETY: `recognize` established the return type and the offsets. The engine and its
        // thread-local both hold the node, so the count that is given back is never the last, nor
        // the second, at which PyTorch would take the GIL. Either kind keeps it in 32 bits.
        let node = unsafe {
            let pointer = call_returning_object(self.current_node);
            if pointer[0] != 0 {
                AtomicU32::from_ptr((pointer[self.count_holder] + 8) as *mut u32)
                    .fetch_sub(1, AcqRel);
            }
            pointer[0]
        };
        view.node_variable.set(
            self.node_variable
                .locate(node)
                .map(|variable| (self.nodes, variable)),
        );
        node
    }
}

/// What a thread has learned about its own part of PyTorch's state.
#[derive(Default)]
pub struct ThreadView {
    node_variable: Cell<Option<(Nodes, NonNull<usize>)>>,
    /// PyTorch's number for the thread.
    learned: Cell<Option<(ForwardPlaces, u64)>>,
}

/// # Safety
/// `class` must be a `std::type_info`.
unsafe fn class_name(class: usize) -> &'static CStr {
    // SAFETY: the Itanium ABI puts a static name after the vtable pointer.
    unsafe { CStr::from_ptr(field::<*const c_char>(class, 8)) }
}

/// # Safety
/// `vtable` must be the first word of an object of a polymorphic class.
unsafe fn class_of(vtable: usize) -> usize {
    // SAFETY: the Itanium ABI puts the `type_info` just before the vtable's functions.
    unsafe { field(vtable - 8, 0) }
}

/// # Safety
/// `class` must be a `std::type_info`.
unsafe fn only_base_class(class: usize) -> Option<&'static CStr> {
    // SAFETY: a `type_info` is itself polymorphic, and its class says which fields it has.
    unsafe {
        match class_name(class_of(field(class, 0))).to_bytes() {
            b"N10__cxxabiv120__si_class_type_infoE" => Some(class_name(field(class, 16))),
            b"N10__cxxabiv121__vmi_class_type_infoE" if field::<u32>(class, 20) == 1 => {
                Some(class_name(field(class, 24)))
            }
            _ => None,
        }
    }
}

/// The autograd node that this thread is running.
#[derive(Clone, Copy)]
pub struct Node {
    /// It tells the node's class.
    pub vtable: usize,
    pub forward: Ref,
}

impl ThreadView {
    #[inline(always)]
    pub fn current(&self) -> Option<Node> {
        let (nodes, node) = match self.node_variable.get() {
            // SAFETY: a variable of this thread, in a library that is kept loaded.
            Some((nodes, variable)) => (nodes, unsafe { variable.read() }),
            None => self.ask().map(|(nodes, node)| (*nodes, node))?,
        };
        // SAFETY: the node lives while it runs, and `recognize` established the offsets.
        (node != 0).then(|| unsafe {
            Node {
                vtable: field(node, 0),
                forward: nodes.forward.get(
                    field(node, nodes.forward_thread.into()),
                    field(node, nodes.sequence_number.into()),
                ),
            }
        })
    }

    #[cold]
    #[inline(never)]
    fn ask(&self) -> Option<(&'static Nodes, usize)> {
        let torch = TORCH.get()?.as_ref()?;
        Some((&torch.nodes, torch.ask_for_node(self)))
    }
}

impl Node {
    /// From the C++ class, because `Node::name` takes the GIL for a Python node.
    pub fn name(&self) -> String {
        // SAFETY: a vtable and its `type_info` are static.
        let mangled = unsafe { class_name(class_of(self.vtable)) }.to_string_lossy();
        match last_identifier(&mangled) {
            "PyNode" => {
                let class = python::interpreter()
                    .and_then(|python| python.class_running("backward", "Tensor"));
                class.map_or("a custom autograd.Function".to_owned(), |class| {
                    class + "Backward"
                })
            }
            name => name.to_owned(),
        }
    }
}

/// A mangled name is a run of identifiers, each after its length.
fn last_identifier(mangled: &str) -> &str {
    let (mut last, mut rest) = (mangled, mangled);
    while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
        let digits = rest[start..].bytes().take_while(u8::is_ascii_digit).count();
        let length = rest[start..start + digits].parse().unwrap_or(usize::MAX);
        let Some((identifier, after)) = rest[start + digits..].split_at_checked(length) else {
            break;
        };
        (last, rest) = (identifier, after);
    }
    last
}
