//! What to change: by diagnosis, and by the values that a kernel rejected.

use crate::text::counted;
use crate::verdict::{Diagnosis, Values};

pub(super) const DEVICE_ASSERT: &[&str] = &[
    "the usual causes are an index past an embedding table, or a label outside 0..classes-1",
    "the kernel's own `Assertion ... failed` line is on stderr; a notebook sends it to the server's log",
];
pub(crate) const TRITON_ASSERT: &[&str] = &[
    "find the kernel's `tl.device_assert`, and check the inputs that it tests, in masked lanes too",
    "TRITON_INTERPRET=1 runs the kernel in Python, where its values can be printed",
];
pub(super) const ILLEGAL_ADDRESS: &[&str] = &[
    "check the indices, sizes and strides given to the kernel; offsets past 2^31 overflow an int",
    "check that each tensor is on the kernel's GPU, contiguous if need be, and not freed too early",
    "`compute-sanitizer` names the instruction and the address, at a large cost in speed",
];
pub const BAD_TRANSFER: (&str, &[&str]) = (
    "a copy or memset reached memory that it does not own",
    &["check its addresses and size, and that its buffers live until the stream has finished it"],
);
pub(super) const LAUNCH_FAILURE: &[&str] = &[
    "check the kernel's shared-memory indices and barriers; `compute-sanitizer` names the instruction",
    "if it strikes a different kernel each time, look for Xid lines in `dmesg` and try `cublame each-gpu`",
];
pub(super) const OUT_OF_MEMORY: &[&str] = &[
    "use a smaller batch, and run evaluation under `torch.no_grad()`",
    "see in `nvidia-smi` whether another process holds the memory",
    "to see which tensors hold it, take PyTorch's memory snapshot: `torch.cuda.memory._record_memory_history()`",
];
pub(super) const DEVICE_NUMBERS: &[&str] = &[
    "use a number below `torch.cuda.device_count()`: CUDA_VISIBLE_DEVICES renumbers its GPUs from 0",
    "start no more processes per node than it has GPUs, and select by local rank, not global rank",
];
pub(super) const REBUILD: &[&str] = &[
    "install a build that supports this GPU: compare `torch.cuda.get_arch_list()` with its capability",
    "rebuild an extension with this GPU in TORCH_CUDA_ARCH_LIST, or in nvcc's `-arch`",
];
pub(super) const HARDWARE: &[&str] = &[
    "read the card's record: Xid lines in `dmesg`, and `nvidia-smi -q -d ECC,ROW_REMAPPER`",
    "run on another GPU; reset or reboot this one, and have it checked if the fault returns",
];

/// The meaning of a diagnosis, and the advice that holds when nothing more is known.
pub fn for_diagnosis(diagnosis: Diagnosis) -> (&'static str, &'static [&'static str]) {
    match diagnosis {
        Diagnosis::IndexOutOfRange => (
            "an index is outside the tensor that it selects from",
            &["compare the least and greatest index with the size of the indexed dimension"],
        ),
        Diagnosis::ClassLabelOutOfRange => (
            "a label is outside 0..classes-1",
            &["map the labels to 0..classes-1, or give the last layer one output per class"],
        ),
        Diagnosis::ProbabilityOutOfRange => (
            "a value used as a probability is NaN or outside [0, 1]",
            &["look for NaN in the model's output, and for logits passed as probabilities"],
        ),
        Diagnosis::DeviceAssert => (
            "a kernel checked its input and found it invalid",
            DEVICE_ASSERT,
        ),
        Diagnosis::IllegalAddress => (
            "a kernel read or wrote memory that it does not own",
            ILLEGAL_ADDRESS,
        ),
        Diagnosis::LaunchFailure => ("the GPU stopped a kernel before its end", LAUNCH_FAILURE),
        Diagnosis::CudaAfterFork => (
            "this process was forked after CUDA had started, and a forked child cannot use CUDA",
            &[
                "keep a Dataset's tensors on the CPU, and move each batch to the GPU in the training loop",
                "or use no workers: `DataLoader(..., num_workers=0)`",
                "or start workers with spawn: `multiprocessing_context=\"spawn\"`, or `set_start_method(\"spawn\")`",
            ],
        ),
        Diagnosis::CudaUnavailable => (
            "CUDA does not work in this process at all",
            &[
                "check that `nvidia-smi` lists a GPU here, and that CUDA_VISIBLE_DEVICES does not hide it",
                "`cublame doctor` checks the driver and the devices",
            ],
        ),
        Diagnosis::DeviceMismatch => (
            "one operation was given tensors that live on different devices",
            &[
                "move the inputs and the model to one device; make new tensors with `device=x.device`",
                "to work on a GPU other than 0, set CUDA_VISIBLE_DEVICES or call `torch.cuda.set_device` first",
            ],
        ),
        Diagnosis::InvalidDevice => (
            "the program asked for a GPU number that this process does not have",
            DEVICE_NUMBERS,
        ),
        Diagnosis::InvalidLaunch => (
            "the launch asks for more than this GPU allows",
            &["use a smaller block or grid, or less shared memory; split a huge batch"],
        ),
        Diagnosis::NoKernelImage => (
            "the program holds no code for this GPU's architecture",
            REBUILD,
        ),
        Diagnosis::OutOfMemory => (
            "the GPU has too little free memory for this request",
            OUT_OF_MEMORY,
        ),
        Diagnosis::Hardware => ("the GPU itself reported a fault", HARDWARE),
        Diagnosis::Hang => (
            "work on the GPU has stopped making progress",
            &[
                "check that every rank makes the same collective calls, in the same order and with the same sizes",
                "look for a rank that failed or left its loop early, and for a kernel whose loop never ends",
            ],
        ),
        Diagnosis::LibraryError => (
            "a CUDA library returned an error of its own",
            &[
                "libraries report an earlier kernel's fault under their own name: check indices and labels first",
                "check the operands' shapes and types, and that the GPU has free memory for the library's workspace",
                "check that LD_LIBRARY_PATH does not bring in another version of the library",
            ],
        ),
        Diagnosis::Other => (
            "a CUDA call returned an error",
            &["look the error up in the CUDA Runtime API's list of `cudaError` values"],
        ),
        Diagnosis::None => ("no CUDA failure was found", &[]),
    }
}

const MAX_LISTED: usize = 6;
/// The mark of a pixel without a class in most segmentation data sets.
const VOID_LABEL: i64 = 255;
/// PyTorch's default `ignore_index`.
const IGNORED_LABEL: i64 = -100;

/// A one-line finding, and the advice that these values choose. `None` without a bound.
/// `is_table` says that the indices are an embedding's.
pub fn for_values(
    diagnosis: Diagnosis,
    values: &Values,
    is_table: bool,
) -> Option<(String, Vec<String>)> {
    let bound = values.bound?;
    let (limit, nouns, advise): (_, _, fn(&Values, i64) -> Vec<String>) = match diagnosis {
        Diagnosis::ClassLabelOutOfRange => (
            format!("the model has {}", extent(bound, "class", "classes")),
            ("label", "labels"),
            label_advice,
        ),
        Diagnosis::IndexOutOfRange if is_table => (
            format!("the table has {}", extent(bound, "row", "rows")),
            ("index", "indices"),
            table_advice,
        ),
        Diagnosis::IndexOutOfRange => (
            format!(
                "the indexed dimension has {}",
                extent(bound, "entry", "entries")
            ),
            ("index", "indices"),
            dimension_advice,
        ),
        _ => return None,
    };
    let cap = match (values.examined, values.count) {
        (Some(examined), Some(count)) if examined < count => Some((examined, count)),
        _ => None,
    };
    if values.offenders.is_empty() {
        let finding = match cap {
            Some((examined, count)) => format!(
                "{limit}; the copy is capped at {examined} of {count} {}, and the bad one is not among them",
                nouns.1
            ),
            None if values.examined.is_some() => {
                format!(
                    "{limit}, yet all the {} copied before the launch are in range",
                    nouns.1
                )
            }
            None => limit,
        };
        return Some((finding, Vec::new()));
    }
    let noun = if values.offenders.len() == 1 {
        nouns.0
    } else {
        nouns.1
    };
    let mut finding = format!("{noun} {}, but {limit}", listed(&values.offenders));
    finding.extend(whereabouts(values));
    if let Some((examined, count)) = cap {
        finding += &format!("; the copy is capped at {examined} of {count}");
    }
    Some((finding, advise(values, bound)))
}

/// `; at positions 0 and 2 of 4; least 1, greatest 6`.
fn whereabouts(values: &Values) -> Option<String> {
    const MAX_POSITIONS: usize = 3;
    let shown = values.positions.iter().take(MAX_POSITIONS);
    let shown: Vec<i64> = shown.map(|&position| position as i64).collect();
    let lead = match values.positions.len() {
        0 => return None,
        1 => "at position",
        2..=MAX_POSITIONS => "at positions",
        _ => "first at positions",
    };
    Some(format!(
        "; {lead} {} of {}; least {}, greatest {}",
        listed(&shown),
        values.count?,
        values.min?,
        values.max?
    ))
}

fn label_advice(values: &Values, classes: i64) -> Vec<String> {
    let last = classes.saturating_sub(1);
    let (negative, too_large) = split_offenders(values);
    let mut advice = Vec::new();
    match negative.as_slice() {
        [] => {}
        [label] => advice.push(format!(
            "if {label} marks padding or \"no label\", pass `ignore_index={label}` to the loss; else map it to a class"
        )),
        _ => advice.push(format!(
            "labels cannot be negative: map them to 0..{last}, and padding to the loss's `ignore_index`"
        )),
    }
    let Some(&greatest) = too_large.last() else {
        return advice;
    };
    let outputs = greatest.saturating_add(1);
    advice.push(match too_large.as_slice() {
        [1] if classes == 1 => "one output cannot tell two classes apart: give the last layer 2 outputs, or use BCEWithLogitsLoss".to_owned(),
        [VOID_LABEL] if classes < VOID_LABEL => format!(
            "{VOID_LABEL} usually marks void pixels: pass `ignore_index={VOID_LABEL}`; in a black and white mask, map it to 1"
        ),
        [only] if *only == classes && values.min.is_some_and(|least| least >= 1) => format!(
            "the labels seem to start at 1: subtract 1 to get 0..{last}, or give the last layer {outputs} outputs"
        ),
        [only] if *only == classes => format!(
            "label {classes} is one past the last class: give the last layer {outputs} outputs, or ignore it with `ignore_index={classes}`"
        ),
        _ => format!("map the labels to 0..{last}, or give the last layer {outputs} outputs"),
    });
    advice
}

fn table_advice(values: &Values, rows: i64) -> Vec<String> {
    let last = rows.saturating_sub(1);
    let (negative, too_large) = split_offenders(values);
    let mut advice = Vec::new();
    match negative.as_slice() {
        [] => {}
        [IGNORED_LABEL] => advice.push(format!(
            "{IGNORED_LABEL} is the loss's ignore_index: replace it with the pad id before labels are used as indices"
        )),
        [-1] => advice.push(
            "-1 usually marks padding or an unknown token: give it a real row (`padding_idx`), or mask it out".to_owned(),
        ),
        _ => advice.push(format!(
            "negative indices are out of range here: look for an overflow or a wrong offset, and keep them in 0..{last}"
        )),
    }
    let Some(&greatest) = too_large.last() else {
        return advice;
    };
    let needed = greatest.saturating_add(1);
    match too_large.as_slice() {
        [only] if *only == rows => {
            advice.push(format!(
                "{rows} is one past the last row: if you added a token, such as a pad token, resize the table to {needed} rows"
            ));
            advice.push(format!(
                "otherwise it is off by one: if the indices start at 1, subtract 1 to get 0..{last}"
            ));
        }
        [VOID_LABEL] if rows < VOID_LABEL => advice.push(format!(
            "{VOID_LABEL} usually marks padding or a void label: mask it out, or map it into 0..{last}"
        )),
        _ => advice.push(format!(
            "check that these indices are meant for this table: keep them in 0..{last}, or give it at least {needed} rows"
        )),
    }
    advice
}

fn dimension_advice(values: &Values, size: i64) -> Vec<String> {
    let last = size.saturating_sub(1);
    let is_mark = |value: &i64| [IGNORED_LABEL, -1, VOID_LABEL].contains(value) && *value != size;
    vec![match values.offenders[..] {
        [only] if only == size && values.min.is_some_and(|least| least >= 1) => {
            format!("off by one: if the indices start at 1, subtract 1 to get 0..{last}")
        }
        [only] if only == size => format!(
            "off by one: the last index is {last}; if {size} is a real class or row, the size (`num_classes`) must be {}",
            size.saturating_add(1)
        ),
        [only] if is_mark(&only) => format!(
            "{only} usually marks padding or a void label: replace it with 0, and mask the result"
        ),
        [.., greatest] if greatest >= size => format!(
            "check `dim`, and that these indices are meant for this tensor: keep them in 0..{last}, or make the size (`num_classes`) {}",
            greatest.saturating_add(1)
        ),
        _ => format!("look for an overflow or a wrong offset, and keep the indices in 0..{last}"),
    }]
}

/// The offenders below zero, and the others.
fn split_offenders(values: &Values) -> (Vec<i64>, Vec<i64>) {
    values.offenders.iter().partition(|&&value| value < 0)
}

/// A size, with the indices that it allows.
fn extent(size: i64, one: &str, many: &str) -> String {
    let indices = match size {
        ..=0 => return format!("no {many}"),
        1 => "only 0".to_owned(),
        _ => format!("0..{}", size - 1),
    };
    format!("{} ({indices})", counted(size.unsigned_abs(), one, many))
}

fn listed(values: &[i64]) -> String {
    let Some((last, others)) = values.split_last() else {
        return String::new();
    };
    let shown: Vec<_> = others
        .iter()
        .take(MAX_LISTED - 1)
        .map(i64::to_string)
        .collect();
    match values.len() {
        1 => last.to_string(),
        ..=MAX_LISTED => format!("{} and {last}", shown.join(", ")),
        // Of very many offenders only some are kept, so their number is not known.
        _ => format!("{} and more up to {last}", shown.join(", ")),
    }
}
