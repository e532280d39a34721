//! Short, readable names for kernels.
//!
//! Only the identifiers of a symbol matter here, so they are scanned in one pass. A full
//! demangler backtracks: `cpp_demangle` 0.6 needs a second for 53 crafted bytes, and a symbol
//! can come from any recording.

const MAX_NAME_CHARS: usize = 120;

/// Kernels that only loop over a functor, and so say nothing by their own name.
const LAUNCHERS: &[&str] = &[
    "elementwise_kernel",
    "vectorized_elementwise_kernel",
    "vectorized_templated_elementwise_kernel",
    "unrolled_elementwise_kernel",
    "unrolled_elementwise_kernel_for_multi_outputs",
    "elementwise_kernel_with_index",
    "distribution_elementwise_grid_stride_kernel",
    "index_elementwise_kernel",
    "_elemwise_kernel",
    "kernelPointwiseApply1",
    "kernelPointwiseApply2",
    "reduce_kernel",
    FOREACH_LAUNCHER,
];
const FOREACH_LAUNCHER: &str = "multi_tensor_apply_kernel";

/// Types and adapters that stand between a launcher and its functor.
#[rustfmt::skip]
const PLUMBING: &[&str] = &[
    "gpu_kernel_impl", "gpu_kernel_impl_nocast", "gpu_index_kernel", "AUnaryFunctor",
    "BUnaryFunctor", "BinaryFunctor", "ReduceOp", "func_wrapper_t", "cuda_take_put_kernel",
    "distribution_nullary_kernel", "Half", "BFloat16", "complex", "OpaqueType", "array", "Array",
    "pair", "tuple", "qint8", "quint8", "qint32", "float2", "float4", "double2", "uint4",
    "ulonglong2", "CUDAGeneratorImpl", "TensorIterator", "TensorIteratorBase", "void", "bool",
    "char", "short", "int", "long", "signed", "unsigned", "float", "double", "const", "true",
    "false", "lambda", "operator", "anonymous", "namespace",
];
#[rustfmt::skip]
const PLUMBING_PREFIXES: &[&str] = &[
    "Float8_", "Float4_", "TensorList", "FusedOptimizerTensorList", "UnaryOp", "BinaryOp",
    "TernaryOp", "PointwiseOp",
];

#[rustfmt::skip]
const FUNCTOR_PREFIXES: &[&str] = &[
    "CUDAFunctorOnSelf_", "CUDAFunctorOnOther_", "CUDAFunctor_", "launch_", "cuda_",
];
#[rustfmt::skip]
const FUNCTOR_SUFFIXES: &[&str] = &[
    "_", "Internal", "Impl", "Kernel", "CUDA", "Functor", "Ops", "_impl", "_helper", "_functor",
    "_cuda", "_kernel", "_out",
];
const RENAMED_FUNCTORS: &[(&str, &str)] = &[
    ("direct_copy", "copy"),
    ("plus", "add"),
    ("minus", "sub"),
    ("multiplies", "mul"),
    ("divides", "div"),
    ("arg_max", "argmax"),
    ("arg_min", "argmin"),
    ("normal_and_transform", "normal"),
    ("uniform_and_transform", "uniform"),
];

/// The kernel's own name, or its functor's where the kernel is one of PyTorch's generic loops.
pub fn short(symbol: &str) -> String {
    let names = Names::of(symbol);
    let name = match names.functor().map(operation_of) {
        Some(operation) if names.own == FOREACH_LAUNCHER => format!("foreach_{operation}"),
        Some(operation) => operation,
        None => (names.wrapped_kernel())
            .or_else(|| scatter_or_gather(symbol, &names))
            .unwrap_or(names.own)
            .to_owned(),
    };
    name.chars().take(MAX_NAME_CHARS).collect()
}

/// One kernel serves both directions, which differ in a flag of its maker's template.
fn scatter_or_gather(symbol: &str, names: &Names<'_>) -> Option<&'static str> {
    (names.own == "_scatter_gather_elementwise_kernel").then_some(())?;
    let reduction = names
        .arguments
        .iter()
        .find(|name| name.starts_with("Reduce"));
    let (_, maker) = symbol.split_once("_cuda_scatter_")?;
    let flag = maker
        .strip_prefix("gather_internal_kernel")
        .unwrap_or_default();
    Some(match reduction {
        _ if flag.starts_with("ILb0E") || flag.starts_with("<false") => "gather",
        None => "scatter",
        Some(&"ReduceAdd") => "scatter_add",
        Some(_) => "scatter_reduce",
    })
}

/// The identifiers of a mangled symbol, a demangled signature or a plain name.
pub(crate) struct Names<'a> {
    /// The function's name, without scope, template arguments or parameters.
    pub own: &'a str,
    /// The namespaces and classes around it, outermost first.
    pub scope: Vec<&'a str>,
    /// The identifiers after it that are not themselves a scope, in order.
    pub arguments: Vec<&'a str>,
}

impl<'a> Names<'a> {
    pub fn of(symbol: &'a str) -> Self {
        // With relocatable device code, nvcc puts a unique prefix before a static kernel's symbol.
        let mangled = match symbol.strip_prefix("__nv_static_") {
            Some(rest) => rest.split_once("__Z").map(|(_, encoding)| encoding),
            None => symbol.strip_prefix("_Z"),
        };
        let parsed = match mangled {
            Some(encoding) => Self::of_mangled(encoding),
            None => Self::of_signature(symbol),
        };
        parsed.unwrap_or(Self {
            own: symbol,
            scope: Vec::new(),
            arguments: Vec::new(),
        })
    }

    /// What a generic launcher runs. `None` for a kernel with a name of its own.
    pub fn functor(&self) -> Option<&'a str> {
        let is_pytorch = self.scope.first() == Some(&"at") || self.own.ends_with("_with_index");
        if !is_pytorch || !LAUNCHERS.contains(&self.own) {
            return None;
        }
        self.arguments.iter().copied().find(|name| {
            !PLUMBING.contains(name) && !PLUMBING_PREFIXES.iter().any(|p| name.starts_with(p))
        })
    }

    /// Whether Inductor chose this name: `triton_poi_fused_add_0`, or in older releases `triton_`.
    /// People start the names of their own kernels with `triton_` too.
    pub fn is_inductors(&self) -> bool {
        let mut words = self.own.split('_');
        match [words.next(), words.next(), words.next()] {
            [Some("triton"), Some(""), _] => true,
            [Some("triton"), Some(kind), Some("fused" | "")] => kind.len() == 3,
            _ => false,
        }
    }

    /// CUTLASS names every kernel alike, and passes the real one as the first template argument.
    fn wrapped_kernel(&self) -> Option<&'a str> {
        let is_wrapper =
            self.scope == ["cutlass"] && ["Kernel", "Kernel2", "device_kernel"].contains(&self.own);
        self.arguments.first().copied().filter(|_| is_wrapper)
    }

    fn of_mangled(encoding: &'a str) -> Option<Self> {
        let nested = encoding.strip_prefix('N');
        let mut rest = nested.unwrap_or(encoding);
        let mut scope = Vec::new();
        // `L` marks internal linkage.
        while let Some((name, after)) = source_name(rest.strip_prefix('L').unwrap_or(rest)) {
            scope.push(name);
            rest = after;
            if nested.is_none() {
                break;
            }
        }
        Some(Self {
            own: scope.pop()?,
            scope,
            arguments: mangled_identifiers(rest),
        })
    }

    fn of_signature(signature: &'a str) -> Option<Self> {
        let (head, tail) = signature.split_at_checked(end_of_name(signature)?)?;
        let name = head.trim_end();
        let qualified = name.rsplit([' ', '*', '&']).next()?;
        let mut scope: Vec<_> = qualified.split("::").collect();
        if name.contains("(anonymous namespace)") {
            let outer = name.split("(anonymous").next()?.rsplit(' ').next()?;
            scope.splice(..1.min(scope.len()), outer.split("::"));
        }
        Some(Self {
            own: scope.pop().filter(|own| !own.is_empty())?,
            scope,
            arguments: tail
                .split(|c: char| !is_identifier_char(c) && c != ':')
                .filter_map(|path| path.rsplit("::").next())
                .filter(|name| name.starts_with(|c: char| c.is_alphabetic() || c == '_'))
                .collect(),
        })
    }
}

fn is_identifier_char(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// Where the template arguments or parameters of a demangled signature begin.
fn end_of_name(signature: &str) -> Option<usize> {
    let opens_list = |&(at, _): &(usize, &str)| {
        !signature
            .get(at..)
            .is_some_and(|rest| rest.starts_with("(anonymous namespace)"))
    };
    let list = signature.match_indices(['<', '(']).find(opens_list);
    list.map(|(at, _)| at)
        .or_else(|| signature.contains("::").then_some(signature.len()))
}

fn split_digits(text: &str) -> (&str, &str) {
    let length = text.bytes().take_while(u8::is_ascii_digit).count();
    text.split_at_checked(length).unwrap_or(("", text))
}

/// Splits off `<length><identifier>`.
fn source_name(text: &str) -> Option<(&str, &str)> {
    let (digits, rest) = split_digits(text);
    let length = digits.parse().ok().filter(|&length| length > 0)?;
    rest.split_at_checked(length)
}

fn mangled_identifiers(mut rest: &str) -> Vec<&str> {
    let mut identifiers = Vec::new();
    loop {
        if let Some((name, after)) = source_name(rest) {
            let is_scope = source_name(after.strip_prefix('L').unwrap_or(after)).is_some();
            if !is_scope {
                identifiers.push(name);
            }
            rest = after;
            continue;
        }
        let mut chars = rest.chars();
        let Some(code) = chars.next() else {
            return identifiers;
        };
        rest = skip_number_after(code, chars.as_str());
    }
}

/// Steps over the numbers of a mangled name that are not the length of an identifier.
fn skip_number_after(code: char, rest: &str) -> &str {
    let after_digits = split_digits(rest).1;
    match code {
        // A substitution such as `S1A_`; its sequence number has at most a few characters.
        'S' => {
            let is_base36 = |b: &u8| b.is_ascii_digit() || b.is_ascii_uppercase();
            let length = rest.bytes().take(3).take_while(is_base36).count();
            let after = rest.get(length..).and_then(|r| r.strip_prefix('_'));
            after.unwrap_or(rest)
        }
        // A template parameter, an array's size, or a lambda's ordinal.
        'T' | 'A' | 'E' if after_digits.starts_with('_') => after_digits,
        // The value of an enumerator.
        'E' if ["EE", "EL", "EN"]
            .iter()
            .any(|e| after_digits.starts_with(e)) =>
        {
            after_digits
        }
        // A literal such as `Li128E`.
        'L' => match rest.strip_prefix(|c: char| c.is_ascii_lowercase()) {
            Some(value) => split_digits(value.strip_prefix('n').unwrap_or(value)).1,
            None => rest,
        },
        '0'..='9' => after_digits,
        _ => rest,
    }
}

/// `sin_kernel_cuda` is `sin`, and `GeluBackwardCUDAKernelImpl` is `gelu_backward`.
fn operation_of(functor: &str) -> String {
    let mut name = FUNCTOR_PREFIXES
        .iter()
        .find_map(|prefix| functor.strip_prefix(prefix))
        .unwrap_or(functor);
    while let Some(stem) = FUNCTOR_SUFFIXES
        .iter()
        .find_map(|suffix| name.strip_suffix(suffix))
    {
        name = stem;
    }
    let name = snake_case(if name.is_empty() { functor } else { name });
    let renamed = RENAMED_FUNCTORS.iter().find(|(from, _)| *from == name);
    renamed.map_or(name, |(_, to)| (*to).to_owned())
}

fn snake_case(name: &str) -> String {
    let mut words = String::new();
    let mut after_lowercase = false;
    for c in name.trim_start_matches('_').chars() {
        if c.is_ascii_uppercase() && after_lowercase {
            words.push('_');
        }
        after_lowercase = c.is_ascii_lowercase();
        words.push(c.to_ascii_lowercase());
    }
    words
}

#[cfg(test)]
mod tests {
    use super::short;
    use crate::knowledge::real_symbols::*;

    #[test]
    fn names_generic_loops_after_their_functor() {
        let symbols = [
            SIN,
            ADD,
            MUL,
            FILL,
            COPY,
            GELU,
            MEAN,
            FOREACH_ADD,
            BCE,
            INDEX,
            GATHER,
            ONE_HOT,
        ];
        let names = "sin add mul fill copy gelu_backward mean foreach_add binary_cross_entropy index gather scatter";
        assert_eq!(symbols.map(short).join(" "), names);
    }

    #[test]
    fn keeps_a_name_of_its_own() {
        for (symbol, name) in [
            (NLL, "nll_loss_forward_reduce_cuda_kernel_2d"),
            (INDEX_SELECT, "indexSelectSmallIndex"),
            (ROW_GATHER, "vectorized_gather_kernel"),
            ("_Z5saxpyifPfS_", "saxpy"),
            ("_ZL5saxpyifPfS_", "saxpy"),
            ("__nv_static_25__6f1c_4_a_cu_main__Z5saxpyifPfS_", "saxpy"),
            ("_ZN4mine13reduce_kernelI3SumEEvPf", "reduce_kernel"),
            (
                "triton_poi_fused_embedding_0",
                "triton_poi_fused_embedding_0",
            ),
            ("void mine::(anonymous namespace)::blur<3>(float*)", "blur"),
            (
                "void at::native::elementwise_kernel<4, at::native::FillFunctor<int> >(int)",
                "fill",
            ),
        ] {
            assert_eq!(short(symbol), name);
        }
    }

    #[test]
    fn survives_cut_and_crafted_symbols() {
        let crafted =
            ["S_IL", "9", "(anonymous namespace)", "1é", "<"].map(|part| part.repeat(50_000));
        for body in &crafted {
            assert_eq!(short(&format!("_Z1fI{body}")), "f");
            assert!(short(body).chars().count() <= super::MAX_NAME_CHARS);
        }
        for end in 1..BCE.len() {
            assert!(!short(&BCE[..end]).is_empty());
        }
    }
}
