//! Result codes and their classes.

use crate::code_table::with_codes;
use std::fmt;

/// A `CUresult`. It is an integer, not an enum, because newer drivers return newer codes.
#[doc(alias = "CUresult")]
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Code(pub u32);

/// What a code suggests before anything has been probed. Only a probe says whether it is sticky.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Class {
    /// Success, or work that is still pending.
    NotAnError,
    /// The arguments or the order of calls were wrong.
    CallerMistake,
    /// The same call may work later.
    Retryable,
    /// The device cannot be used at present.
    DeviceUnavailable,
    /// NVIDIA's header asks for a new context.
    ContextUnusable,
    /// NVIDIA's header asks for a new process.
    RelaunchProcess,
    /// The driver, its installation or the machine is at fault.
    DriverOrSystem,
    /// The code is newer than this table.
    Unknown,
}

macro_rules! codes {
    ($($number:literal $name:ident $class:ident,)*) => {
        impl Code {
            $(
                #[doc = concat!("Code ", $number, ", of class [`Class::", stringify!($class), "`].")]
                pub const $name: Code = Code($number);
            )*
        }

        /// Sorted by number.
        const TABLE: &[(Code, &str, Class)] =
            &[$((Code::$name, concat!("CUDA_ERROR_", stringify!($name)), Class::$class),)*];
    };
}

with_codes!(codes);

impl Code {
    /// Every code that has a name here, in ascending order.
    pub fn known() -> impl Iterator<Item = Code> {
        TABLE.iter().map(|row| row.0)
    }

    /// The name in `cuda.h`, if this code is known.
    #[doc(alias = "cuGetErrorName")]
    pub fn name(self) -> Option<&'static str> {
        if self == Code::SUCCESS { Some("CUDA_SUCCESS") } else { self.row().map(|row| row.1) }
    }

    /// The first guess at what this code means.
    pub fn class(self) -> Class {
        self.row().map_or(Class::Unknown, |row| row.2)
    }

    fn row(self) -> Option<&'static (Code, &'static str, Class)> {
        TABLE.binary_search_by_key(&self, |row| row.0).ok().map(|index| &TABLE[index])
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name().unwrap_or("an unknown code"), self.0)
    }
}

impl fmt::Debug for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn table_is_sorted_and_complete() {
        assert!(TABLE.windows(2).all(|pair| pair[0].0 < pair[1].0));
        assert_eq!(Code::known().count(), 106);
    }

    #[test]
    fn twelve_codes_ask_for_a_new_process() {
        let fatal: Vec<u32> =
            Code::known().filter(|c| c.class() == Class::RelaunchProcess).map(|c| c.0).collect();
        assert_eq!(fatal, [226, 700, 702, 714, 715, 716, 717, 718, 719, 721, 810, 911]);
    }

    #[test]
    fn codes_print_with_name_and_number() {
        assert_eq!(Code(0).to_string(), "CUDA_SUCCESS (0)");
        assert_eq!(Code(46).to_string(), "CUDA_ERROR_DEVICE_UNAVAILABLE (46)");
        assert_eq!(Code(4242).to_string(), "an unknown code (4242)");
        assert_eq!(Code(4242).class(), Class::Unknown);
    }
}
