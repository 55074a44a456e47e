//! The driver's functions by number, and what a call of one comes to.

use relight::dropin::internal;
use relight::{Code, Error};

/// How many functions that are not in the table a program can look up.
pub const SPARE_ENTRIES: usize = 256;

macro_rules! numbers {
    (; $([$form:ident $call:ident $real:ident;
        $($needs:ident $($name:ident)+: $parameters:tt => $handler:expr;)*
    ])*) => {
        /// A function of the table.
        #[allow(non_camel_case_types, clippy::enum_variant_names)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Function {
            $($($($name,)+)*)*
        }

        impl Function {
            pub const ALL: &[Function] = &[$($($(Function::$name,)+)*)*];

            pub const fn name(self) -> &'static str {
                const NAMES: &[&str] = &[$($($(stringify!($name),)+)*)*];
                NAMES[self as usize]
            }
        }
    };
}

with_table!(numbers);

impl Function {
    pub const COUNT: usize = Function::ALL.len();

    /// Whether a null stream means this thread's own default stream.
    pub const fn is_per_thread(self) -> bool {
        matches!(self.name().as_bytes(), [.., b'_', b'p', b't', _, _])
    }

    /// Whether its failure is about the state of the GPU, and not about an object.
    pub fn opens_device(self) -> bool {
        use Function::*;
        let creates = [cuCtxCreate, cuCtxCreate_v2, cuCtxCreate_v3, cuCtxCreate_v4];
        [cuInit, cuDevicePrimaryCtxRetain].contains(&self) || creates.contains(&self)
    }

    #[inline]
    pub fn check(self, code: Code) -> Outcome {
        if code == Code::SUCCESS { Ok(()) } else { Err(Failure { function: Some(self), code }) }
    }
}

/// A call that did not succeed.
#[derive(Clone, Copy, Debug)]
pub struct Failure {
    /// Nothing, if the drop-in itself has refused.
    pub function: Option<Function>,
    pub code: Code,
}

pub type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    pub fn call(self) -> &'static str {
        self.function.map_or("the drop-in", Function::name)
    }
}

impl From<Code> for Failure {
    fn from(code: Code) -> Failure {
        Failure { function: None, code }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        internal::driver_error(failure.call(), failure.code)
    }
}
