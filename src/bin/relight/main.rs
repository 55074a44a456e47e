//! The `relight` program: `run`, `replay`, `drill`, `doctor`, `matrix` and `bench`.
#![deny(unsafe_code)]

#[cfg(target_os = "linux")]
mod bench;
#[cfg(target_os = "linux")]
mod child;
#[cfg(target_os = "linux")]
mod commands;
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod doctor;
#[cfg(target_os = "linux")]
mod drill;
#[cfg(target_os = "linux")]
mod matrix;
#[cfg(target_os = "linux")]
mod output;
#[cfg(target_os = "linux")]
mod replay;
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod rig;
#[cfg(target_os = "linux")]
mod run;
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod trial;

#[cfg(target_os = "linux")]
fn main() -> std::process::ExitCode {
    commands::run()
}

#[cfg(not(target_os = "linux"))]
fn main() -> std::process::ExitCode {
    eprintln!("the relight program needs Linux; use the library here");
    std::process::ExitCode::FAILURE
}
