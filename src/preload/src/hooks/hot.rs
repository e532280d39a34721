//! Keeps the code that every launch runs, and the statics that it reads, on as few pages as
//! possible. PyTorch runs through more pages between two launches than the processor remembers,
//! and each of ours costs about 8 ns.

/// The first expression for a hook that PyTorch calls with every launch, and else the second.
macro_rules! if_hot {
    (__cudaLaunchKernel, $hot:expr, $cold:expr) => {
        $hot
    };
    (cudaLaunchKernel, $hot:expr, $cold:expr) => {
        $hot
    };
    (cuLaunchKernel, $hot:expr, $cold:expr) => {
        $hot
    };
    (cudaGetDevice, $hot:expr, $cold:expr) => {
        $hot
    };
    (cudaGetLastError, $hot:expr, $cold:expr) => {
        $hot
    };
    (_ZN2at15sequence_number17get_and_incrementEv, $hot:expr, $cold:expr) => {
        $hot
    };
    ($other:ident, $hot:expr, $cold:expr) => {
        $cold
    };
}
pub(crate) use if_hot;

/// The section for a hook's exported stub and its first wrapper.
macro_rules! section_of {
    ($symbol:ident) => {
        $crate::hooks::hot::if_hot!(
            $symbol,
            $crate::hooks::hot::section!(),
            concat!(".text.", stringify!($symbol))
        )
    };
}
pub(crate) use section_of;

macro_rules! data_section_of {
    ($symbol:ident) => {
        $crate::hooks::hot::if_hot!($symbol, $crate::hooks::hot::data_section!(), ".data")
    };
}
pub(crate) use data_section_of;

macro_rules! section {
    () => {
        "cublame_hot"
    };
}
pub(crate) use section;

macro_rules! data_section {
    () => {
        "cublame_hot_data"
    };
}
pub(crate) use data_section;
