//! Holds the drop-in's table of functions to the headers and to the drivers.

use crate::headers::assert_compiles;
use std::collections::BTreeSet;
use std::process::Command;

#[macro_use]
#[path = "../../dropin/src/table/mod.rs"]
mod rows;

/// A function's name, whether its parameters are complete, and their types.
type Row = (&'static str, bool, &'static [&'static str]);

macro_rules! row {
    ($form:ident $name:ident ($($parameter:ident: $type:ty),*)) => {
        (stringify!($name), matches!(stringify!($form).as_bytes(), b"exact"), &[$(stringify!($type)),*])
    };
}

macro_rules! rows {
    (; $([$form:ident $call:ident $real:ident;
        $($needs:ident $($name:ident)+: $parameters:tt => $handler:expr;)*
    ])*) => {
        &[$($($(row!($form $name $parameters),)+)*)*]
    };
}

const TABLE: &[Row] = with_table!(rows);

/// A header declares other functions under each of these.
const MODES: [&str; 3] =
    ["", "#define CUDA_API_PER_THREAD_DEFAULT_STREAM", "#define __CUDA_API_VERSION_INTERNAL"];

/// `fits` says that an untyped entry point passes on all of a function's arguments. `takes` says
/// that a function's parameters begin with the given types, or if `exact` are just those.
const PRELUDE: &str = "
#include <tuple>
#include <type_traits>
#include <cuda.h>
template <class... T> constexpr bool fits(CUresult (*)(T...)) {
    return (0 + ... + ((sizeof(T) + 7) / 8)) <= 16 && (0 + ... + std::is_floating_point_v<T>) <= 2;
}
struct Pointer; template <class> struct In; template <class T> using Out = In<T>;
template <int> struct Number;
using u8 = Number<1>; using u16 = Number<2>; using u32 = Number<4>; using i32 = u32;
using u64 = Number<8>; using usize = u64; using f32 = float; using c_char = char;
template <class Ours, class T> constexpr bool is = std::is_same_v<Ours, T>;
template <class T> constexpr bool is<Pointer, T> = std::is_pointer_v<T>;
template <int N, class T> constexpr bool is<Number<N>, T> =
    sizeof(T) == N && !std::is_pointer_v<T> && !std::is_floating_point_v<T>;
template <class Ours, class T> constexpr bool is<In<Ours>, T*> = is<Ours, std::remove_const_t<T>>;
template <class Theirs, class... Ours, size_t... I> constexpr bool each(std::index_sequence<I...>) {
    return (true && ... && is<Ours, std::tuple_element_t<I, Theirs>>);
}
template <bool exact, class... Ours, class... T> constexpr bool takes(CUresult (*)(T...)) {
    return (!exact || sizeof...(Ours) == sizeof...(T))
        && each<std::tuple<T...>, Ours...>(std::index_sequence_for<Ours...>());
}
";

fn printed_by(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn declared(mode: &str) -> BTreeSet<String> {
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, format!("{mode}\n#include <cuda.h>\n")).unwrap();
    let text = printed_by(Command::new("cc").args(["-E", "-P", "-I."]).arg(file.path()));
    // An inline function is the header's own.
    let text = text.replace("inline CUresult", "");
    let after_types = text.split("CUresult").map(str::trim_start).filter(|it| it.starts_with("cu"));
    after_types.filter_map(|it| Some(it.split_once('(')?.0.trim().into())).collect()
}

fn assert_in_table(names: &BTreeSet<String>) {
    assert!(names.len() > 300, "{names:?}");
    let is_missing = |name: &&String| !TABLE.iter().any(|row| row.0 == *name);
    assert_eq!(names.iter().filter(is_missing).collect::<Vec<_>>(), [""; 0]);
}

pub fn it_has_every_function_of_the_header_with_its_arguments() {
    for mode in MODES {
        let names = declared(mode);
        assert_in_table(&names);
        let mut claims = Vec::new();
        for (name, is_exact, types) in TABLE.iter().filter(|row| names.contains(row.0)) {
            let types: String = types.iter().map(|it| format!(", {it}")).collect();
            claims.push(format!("fits({name}) && takes<{is_exact}{types}>({name})"));
        }
        // In the header, a function's plain name stands for its latest version.
        let exact: String = names.iter().map(|name| format!("#undef {name}\n")).collect();
        assert_compiles(&format!("{mode}\n{PRELUDE}{exact}"), claims);
    }
}

pub fn it_has_every_function_of_the_driver() {
    let list = printed_by(Command::new("nm").args(["-Dj", "--defined-only", "libcuda.so.1"]));
    let is_public = |name: &&str| name.starts_with("cu") && !name.starts_with("cudbg");
    assert_in_table(&list.lines().filter(is_public).map(String::from).collect());
}
