//! The driver's functions, as the drop-in exports them. Each hands its row of the table to `dispatch`.
//!
//! Every handler runs in an `unsafe` block, which holds for one reason: the program passes what the
//! driver's function requires.
#![allow(unused_variables, unused_unsafe, unused_mut)]

use super::dispatch::{Needs, Row, dispatch, is_answered_quickly};
use super::{loader, lookup, profiler};
use crate::calls::images::Options;
use crate::calls::multicast::Target;
use crate::calls::pools::Place;
use crate::calls::*;
use crate::carried::parameters::Passed;
use crate::carried::record::{Key, Kind, Life};
use crate::driver::Function;
use crate::driver::api::{self, Arguments};
use crate::driver::types::*;
use relight::Code;

macro_rules! entry {
    (exact $call:ident $real:ident $needs:ident $name:ident ($($parameter:ident: $type:ty),*) $handler:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $type),*) -> Code {
            const ROW: Row = Row::new(Function::$name, Needs::$needs);
            // SAFETY: see the top of this file.
            unsafe {
                let pass_on = move || api::$name($($parameter),*);
                if matches!(ROW.needs, Needs::Query) && is_answered_quickly(&ROW, pass_on) {
                    return Code::SUCCESS;
                }
                let $real = |$($parameter: $type),*| cu!($name($($parameter),*));
                dispatch(&ROW, &pass_on, &move |$call| $handler)
            }
        }
    };
    (leading $call:ident $real:ident $needs:ident $name:ident ($($parameter:ident: $type:ty),*) $handler:expr) => {
        untyped_entry!(#[unsafe(no_mangle)] $name, Row::new(Function::$name, Needs::$needs), |words| {
            $(let $parameter = <$type>::from_word(words.next().unwrap_or(0));)*
            move |$call: &mut call::Call| $handler
        });
    };
}

/// An entry point that takes every argument that any function could have.
macro_rules! untyped_entry {
    ($(#[$attribute:meta])* $name:ident $(<$constant:ident>)?, $row:expr, |$words:ident| $handler:block) => {
        $(#[$attribute])*
        unsafe extern "C" fn $name$(<const $constant: usize>)?(
            a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, g: usize, h: usize,
            i: usize, j: usize, k: usize, l: usize, m: usize, n: usize, o: usize, p: usize,
            x: f64, y: f64,
        ) -> Code {
            let words = [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p];
            let (row, arguments) = (&const { $row }, Arguments { words, floats: [x, y] });
            let mut $words = words.into_iter();
            // SAFETY: see the top of this file.
            unsafe { dispatch(row, &|| api::call_untyped(row.entry, &arguments), &$handler) }
        }
    };
}

macro_rules! entries {
    (; $([$form:ident $call:ident $real:ident;
        $($needs:ident $($name:ident)+: $parameters:tt => $handler:expr;)*
    ])*) => {
        $($($(entry!($form $call $real $needs $name $parameters $handler);)+)*)*

        /// Each function's entry point, and then the spare ones.
        fn address(entry: usize) -> usize {
            const ALL: &[*const ()] = &[$($($($name as _,)+)*)*];
            *ALL.iter().chain(SPARES.as_flattened()).nth(entry).unwrap_or(&std::ptr::null()) as usize
        }
    };
}

with_table!(entries);

untyped_entry!(
    spare<NUMBER>,
    Row { entry: Function::COUNT + NUMBER, ..Row::new(Function::cuGetProcAddress, Needs::Device) },
    |words| { |call: &mut call::Call| lookup::call_unknown(call, NUMBER) }
);

macro_rules! spares {
    ($($high:literal)*) => { [$(spares!($high * 16 + 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)),*] };
    ($high:literal * 16 + $($low:literal)*) => { [$(spare::<{ $high * 16 + $low }> as _),*] };
}

/// Entry points for functions that are not in the table.
const SPARES: [[*const (); 16]; crate::driver::function::SPARE_ENTRIES / 16] =
    spares!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
