//! Putting a launch's arguments into words. The driver knows only their sizes, so a word counts as a
//! pointer if the kernel's C++ name says so, or if it lies where device memory does.

use crate::carried::memory::chunks::Owner;
use crate::carried::memory::{self, store::ADDRESSES};
use crate::carried::variables::copies;
use crate::driver::settings::SETTINGS;
use crate::driver::types::span;
use relight::dropin::{Argument, Pointee, Pointer};
use relight_sys::hash::WordSet;

/// Where Linux puts a program's heap, its mappings and its stacks, and the driver its memory.
const USUAL_ADDRESSES: std::ops::Range<usize> = 0x5000_0000_0000..1 << 48;

fn pointee(address: usize) -> Pointee {
    let is_variable = copies::may_be_in(&span(address, 1));
    let memory = memory::lock();
    match memory.chunks.find(address) {
        Some(found) => Pointee::Allocation {
            start: found.start as u64,
            bytes: found.bytes as u64,
            pinned: matches!(found.owner, Owner::Pinned(..)),
        },
        None if memory.mapped.has_mapping_at(address) => Pointee::Mapping,
        None if ADDRESSES.contains(&address) => Pointee::Wild,
        None if is_variable || SETTINGS.plain_memory || is_mapped(address) => Pointee::Unknown,
        None => Pointee::Wild,
    }
}

/// The pages around `address` that the program has mapped without a gap.
pub fn mapping_around(address: u64) -> std::ops::Range<u64> {
    /// Every device's page is this large.
    const PAGE: u64 = 2 << 20;
    let (memory, first) = (memory::lock(), address / PAGE);
    let is_mapped = |page: &u64| memory.mapped.has_mapping_at((page * PAGE) as usize);
    let before = (0..first).rev().take_while(is_mapped).count() as u64;
    (first - before) * PAGE..(first + (first..).take_while(is_mapped).count() as u64) * PAGE
}

/// Whether the process has a mapping there, as it has for all memory of the driver's.
fn is_mapped(address: usize) -> bool {
    let page = rustix::param::page_size();
    // SAFETY: this only asks about one page, and there is room for the answer.
    unsafe { libc::mincore((address / page * page) as _, page, &mut 0) == 0 }
}

/// The types of a demangled kernel's parameters.
fn parameter_types(kernel: &str) -> Vec<&str> {
    let Some(list) = kernel.strip_suffix(')') else { return Vec::new() };
    let (mut types, mut depth, mut end) = (Vec::new(), 0, list.len());
    for (at, character) in list.char_indices().rev() {
        match character {
            '(' | ',' if depth == 0 => {
                types.insert(0, list[at + 1..end].trim());
                end = at;
                if character == '(' {
                    break;
                }
            }
            ')' | '>' | '}' => depth += 1,
            '(' | '<' | '{' => depth -= 1,
            _ => {}
        }
    }
    types
}

pub fn pointer(address: usize) -> Pointer {
    let mut pointer = Pointer::default();
    (pointer.address, pointer.pointee) = (address as u64, pointee(address));
    pointer
}

/// The pointers into device memory or pinned memory among the aligned words of `bytes`, each once.
/// Padding and text can pass for a wild one, so that must be aligned as an allocation is.
pub fn pointers_in(bytes: &[u8]) -> impl Iterator<Item = Pointer> {
    let (words, mut seen) =
        (bytes.as_chunks().0.iter().map(|&it| usize::from_ne_bytes(it)), WordSet::default());
    let candidates = words.filter(|it| ADDRESSES.contains(it) || USUAL_ADDRESSES.contains(it));
    candidates.filter(move |&word| seen.insert(word)).map(pointer).filter(|it| match it.pointee {
        Pointee::Wild => ADDRESSES.contains(&(it.address as usize)) && it.address % 256 == 0,
        pointee => pointee != Pointee::Unknown,
    })
}

/// `kind` is empty if the type is not known.
fn describe_one(bytes: &[u8], kind: &str) -> Argument {
    let mut argument = Argument::default();
    let is_pointer = kind.trim_end_matches(" const").trim_end_matches(" restrict").ends_with('*');
    argument.value = match (bytes.try_into().map(usize::from_ne_bytes), bytes.try_into()) {
        (Ok(0), _) if is_pointer => "null".into(),
        (Ok(word), _) if kind == "double" => f64::from_bits(word as u64).to_string(),
        (Ok(word), _)
            if is_pointer
                || ADDRESSES.contains(&word)
                || kind.is_empty() && USUAL_ADDRESSES.contains(&word) =>
        {
            argument.pointers.push(pointer(word));
            String::new()
        }
        (Ok(word), _) => (word as i64).to_string(),
        (_, Ok(word)) if kind == "float" => f32::from_ne_bytes(word).to_string(),
        (_, Ok(word)) => i32::from_ne_bytes(word).to_string(),
        _ if bytes.len() == 1 => bytes[0].to_string(),
        _ => {
            argument.pointers = pointers_in(bytes).collect();
            format!("{} bytes", bytes.len())
        }
    };
    argument
}

pub fn describe(kernel: &str, values: &[&[u8]]) -> Vec<Argument> {
    let types = Some(parameter_types(kernel)).filter(|types| types.len() == values.len());
    let kind = |index: usize| types.as_ref().map_or("", |types| types[index]);
    values.iter().enumerate().map(|(index, bytes)| describe_one(bytes, kind(index))).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cpp_name_says_which_arguments_are_pointers() {
        let kernel = "void f<g(int, int)>(float const*, A<int, 2>, float, long, int*)";
        let values: [&[u8]; 5] =
            [&8u64.to_ne_bytes(), &[0; 12], &1.5f32.to_ne_bytes(), &[0xFF; 8], &[0; 8]];
        let described: Vec<_> =
            super::describe(kernel, &values).iter().map(|it| it.to_string()).collect();
        let wild = "0x8, which looks wild: it is in no allocation";
        assert_eq!(described, [wild, "12 bytes", "1.5", "-1", "null"]);
    }
}
