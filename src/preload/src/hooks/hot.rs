//! Keeps the code that every launch runs on as few pages as possible. PyTorch runs through more
//! pages between two launches than the processor remembers, and each of ours costs about 8 ns.

/// The section for a hook's exported stub and its first wrapper.
macro_rules! section_of {
    (__cudaLaunchKernel) => {
        $crate::hooks::hot::section!()
    };
    (cudaLaunchKernel) => {
        $crate::hooks::hot::section!()
    };
    (cuLaunchKernel) => {
        $crate::hooks::hot::section!()
    };
    (cudaGetDevice) => {
        $crate::hooks::hot::section!()
    };
    (cudaGetLastError) => {
        $crate::hooks::hot::section!()
    };
    ($other:ident) => {
        concat!(".text.", stringify!($other))
    };
}
pub(crate) use section_of;

macro_rules! section {
    () => {
        "cublame_hot"
    };
}
pub(crate) use section;

// From the start of a page, the section takes no more pages than it must.
std::arch::global_asm!(
    concat!(".pushsection ", section!(), ",\"ax\""),
    ".balign 4096",
    ".popsection"
);
