//! Recognizes PyTorch's device-side asserts, from a kernel's name or from the line it printed.

pub use super::assert_table::ASSERTS;
use super::assert_table::{
    ASSERT_FREE_PARTS, ASSERT_FREE_SCOPES, ASSERTING_FUNCTORS, INDUCTOR_KERNELS, WITH_VALUES,
};
use super::text::squeeze;
use crate::kernel_name::Names;
use crate::site::{Owner, owner_of};
use crate::verdict::{Assertion, Diagnosis};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KnownAssert {
    /// The operation as the user knows it.
    pub operation: &'static str,
    pub diagnosis: Diagnosis,
    pub meaning: &'static str,
    /// The usual causes, each with its fix, most likely first.
    pub causes: &'static [&'static str],
    /// How the names of the kernels, or of the functors in their symbols, begin.
    pub kernels: &'static [&'static str],
    /// Parts of the asserted expression, in current and older releases.
    pub expressions: &'static [&'static str],
    /// Source files, where the expression alone is shared with another entry or too common.
    pub files: &'static [&'static str],
}

impl KnownAssert {
    /// Whether `--values` can show this operation's indices or labels.
    pub fn has_values(&self) -> bool {
        let is_read = |kernel: &&str| WITH_VALUES.iter().any(|start| kernel.starts_with(start));
        self.kernels.iter().any(is_read)
    }

    fn is_in(&self, kernel: &Names) -> bool {
        self.kernels.iter().any(|start| {
            // The functor's name alone is evidence only inside one of PyTorch's own kernels.
            let in_pytorch = kernel.scope.first() == Some(&"at");
            let is_lookalike = *start == INDUCTOR_KERNELS && !kernel.is_inductors();
            kernel.own.starts_with(start) && kernel.functor().is_none() && !is_lookalike
                || in_pytorch && kernel.arguments.iter().any(|name| name.starts_with(start))
        })
    }

    fn prints(&self, assertion: &Assertion) -> bool {
        let expression = squeeze(&assertion.expression);
        let in_file = |file: &String| self.files.iter().any(|name| file.ends_with(name));
        let is_lookalike =
            self.kernels == [INDUCTOR_KERNELS] && is_in_handwritten_triton(assertion);
        !is_lookalike
            && (self.files.is_empty() || assertion.file.as_ref().is_none_or(in_file))
            && (self.expressions.iter()).any(|part| expression.contains(&squeeze(part)))
    }
}

/// Whether a person wrote this `tl.device_assert`. Inductor's variables give its own away even where
/// a paste has lost the start of the path.
pub fn is_in_handwritten_triton(assertion: &Assertion) -> bool {
    let is_source = |file: &str| {
        file.ends_with(".py") && matches!(owner_of(file, None), Owner::User | Owner::Library)
    };
    assertion.file.as_deref().is_some_and(is_source) && !assertion.expression.contains("tmp")
}

/// The assert that a kernel holds, from its mangled or plain name.
pub fn by_kernel(symbol: &str) -> Option<&'static KnownAssert> {
    let kernel = Names::of(symbol);
    ASSERTS.iter().find(|known| known.is_in(&kernel))
}

pub fn by_assertion(assertion: &Assertion) -> Option<&'static KnownAssert> {
    let function = assertion.function.as_deref().map(Names::of);
    let printing = || ASSERTS.iter().filter(|known| known.prints(assertion));
    let in_function = |known: &&KnownAssert| function.as_ref().is_some_and(|f| known.is_in(f));
    printing().find(in_function).or_else(|| printing().next())
}

/// Whether this kernel could have printed this line.
pub fn fits(symbol: &str, assertion: &Assertion) -> bool {
    let kernel = Names::of(symbol);
    let function = assertion.function.as_deref().map(Names::of);
    if let Some(function) = function.filter(|f| !is_anonymous(f.own)) {
        if function.own == kernel.own || kernel.arguments.contains(&function.own) {
            return true;
        }
        // Siblings such as `indexSelectSmallIndex` and `indexSelectLargeIndex` share an expression.
        let names_a_kernel = |known: &KnownAssert| known.is_in(&function);
        if ASSERTS.iter().any(names_a_kernel) {
            return false;
        }
    }
    (ASSERTS.iter()).any(|known| known.is_in(&kernel) && known.prints(assertion))
}

/// Lambdas and Triton kernels print no name of their own.
fn is_anonymous(function: &str) -> bool {
    ["", "operator", "unknown", "lambda"].contains(&function)
}

/// Whether the kernel is known to hold no assert that a program's data can trip.
///
/// PyTorch's casting loops and reductions do hold asserts, but on its own invariants.
pub fn never_asserts(symbol: &str) -> bool {
    if by_kernel(symbol).is_some() {
        return false;
    }
    let kernel = Names::of(symbol);
    if let Some(functor) = kernel.functor() {
        return !ASSERTING_FUNCTORS.iter().any(|part| functor.contains(part));
    }
    let outermost = kernel.scope.first().copied().unwrap_or_default();
    ASSERT_FREE_SCOPES.contains(&outermost)
        || ASSERT_FREE_PARTS
            .iter()
            .any(|part| kernel.own.contains(part))
}
