//! Short names for kernels. A templated one's whole name can fill a screen.

const LONGEST: usize = 100;

/// How many of a template's arguments a short name keeps.
const HINTS: usize = 2;

/// Words in a template's arguments that say nothing of what the kernel does.
const PLAIN_WORDS: &str = "bool char short int long float double signed unsigned void const true \
    false operator lambda array Array tuple Half BFloat16 __half __nv_bfloat16 complex OpaqueType \
    ReduceOp func_wrapper_t";

/// The same for PyTorch's wrappers, by a part of their names.
const PLAIN_PARTS: [&str; 8] = [
    "gpu_kernel",
    "gpu_index_kernel",
    "internal_kernel",
    "naryFunctor",
    "OffsetCalculator",
    "WithCast",
    "WithoutCast",
    "TensorListMetadata",
];

fn is_word(character: char) -> bool {
    character.is_alphanumeric() || "_$".contains(character)
}

/// The words outside parentheses and braces that name no namespace, each with whether it lies within
/// a template's arguments.
fn words(name: &str) -> Vec<(&str, bool)> {
    let (mut found, mut rest, mut angles, mut brackets) = (Vec::new(), name, 0i32, 0i32);
    while let Some(first) = rest.chars().next() {
        let (word, after) = rest.split_at(rest.find(|it| !is_word(it)).unwrap_or(rest.len()));
        match first {
            '(' | '{' | '[' => brackets += 1,
            ')' | '}' | ']' => brackets -= 1,
            _ if brackets > 0 => {}
            '<' => angles += 1,
            '>' => angles -= 1,
            _ if word.is_empty() || first.is_ascii_digit() || after.starts_with("::") => {}
            _ => found.push((word, angles > 0)),
        }
        rest = if word.is_empty() { &rest[first.len_utf8()..] } else { after };
    }
    found
}

/// A C++ function's name without its namespaces and its types.
pub fn function_name(signature: &str) -> &str {
    let outer =
        words(signature).into_iter().rfind(|&(word, is_inner)| !is_inner && word != "const");
    outer.map_or(signature, |it| it.0)
}

/// A kernel's name with only those of its template's arguments that tell it from its kin, as in
/// `vectorized_elementwise_kernel<GeluCUDAKernelImpl>`.
pub fn short_name(kernel: &str) -> String {
    let is_plain = |word: &str| {
        PLAIN_WORDS.split_whitespace().any(|plain| plain == word)
            || PLAIN_PARTS.iter().any(|part| word.contains(part))
    };
    let mut hints = Vec::new();
    for (word, _) in words(kernel).into_iter().filter(|it| it.1 && !is_plain(it.0)) {
        if hints.len() < HINTS && !hints.contains(&word) {
            hints.push(word);
        }
    }
    let name = if kernel.contains(['(', '<']) { function_name(kernel) } else { kernel };
    match hints.is_empty() || name == kernel {
        true => format!("{name:.LONGEST$}"),
        false => format!("{name:.LONGEST$}<{:.LONGEST$}>", hints.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::short_name;

    #[test]
    fn short_names_tell_elementwise_kernels_apart() {
        for (whole, short) in [
            ("triton_poi_fused_add_0", "triton_poi_fused_add_0"),
            ("put(int*, int)", "put"),
            ("void at::(anonymous namespace)::gather<4, (Mode)1>(int*)", "gather"),
            (
                "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>, \
                 std::array<char*, 3ul> >(int, at::native::CUDAFunctor_add<float>, Other)",
                "vectorized_elementwise_kernel<CUDAFunctor_add>",
            ),
            (
                "void at::native::elementwise_kernel<128, 2, at::native::gpu_kernel_impl_nocast<\
                 at::native::BinaryFunctor<float, at::native::binary_internal::MulFunctor<float> > >\
                 (at::TensorIteratorBase&)::{lambda(int)#1}>(int)",
                "elementwise_kernel<MulFunctor>",
            ),
            ("a kernel of unknown name", "a kernel of unknown name"),
            (">)é<(", "é"),
        ] {
            assert_eq!(short_name(whole), short);
        }
    }
}
