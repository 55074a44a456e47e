//! Every function of `cuda.h` 11.8 to 13, and the others that drivers 470 to 595 export.
//!
//! A row says what its functions need in order to run, and has their exact names, their parameters
//! and their handler. In a handler, `call` is the program's call, and `real` makes the same call
//! with other arguments. The parameters of an `exact` group are complete. A `leading` group names
//! only the first few, and passes the others on unseen.
//!
//! This is only data, which `driver` and `exports` expand. `tests/nvidia` holds it to the headers.
//! A function that is not here is not carried.

#[macro_use]
mod contexts;
#[macro_use]
mod graphs;
#[macro_use]
mod memory;
#[macro_use]
mod not_carried;
#[macro_use]
mod passed_on;
#[macro_use]
mod work;

/// Passes the table to the macro `$then`. Each file's macro adds its group, and calls the next.
macro_rules! with_table {
    ($then:ident) => {
        context_rows! { work_rows memory_rows graph_rows not_carried_rows passed_on_rows $then; }
    };
}
