//! Where the driver's library may be.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

/// The environment variable that names a library to load instead of searching.
pub const DRIVER_VARIABLE: &str = "RELIGHT_DRIVER";

/// Why a library was chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// The caller named it.
    Explicit,
    /// `RELIGHT_DRIVER` named it.
    Environment,
    /// The system's loader found it by name.
    Loader,
    /// It was in a folder that some platform uses and the loader does not search.
    KnownFolder,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Origin::Explicit => "named by the caller",
            Origin::Environment => "named by RELIGHT_DRIVER",
            Origin::Loader => "found by the system's loader",
            Origin::KnownFolder => "found in a known driver folder",
        })
    }
}

const FOLDERS: &[&str] = &[
    "/usr/lib/wsl/lib",                         // WSL 2
    "/run/opengl-driver/lib",                   // NixOS
    "/usr/local/nvidia/lib64",                  // containers
    "/usr/local/nvidia/lib",                    // containers
    "/usr/lib/aarch64-linux-gnu/nvidia",        // Jetson
    "/usr/lib/aarch64-linux-gnu/tegra",         // older Jetson
    "/usr/lib/x86_64-linux-gnu/nvidia/current", // Debian
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
    "/usr/local/cuda/compat", // forward compatibility
];

/// The places to try, in order, given the value of [`DRIVER_VARIABLE`].
pub(crate) fn candidates(variable: Option<OsString>) -> Vec<(PathBuf, Origin)> {
    if let Some(path) = variable.filter(|path| !path.is_empty()) {
        return vec![(path.into(), Origin::Environment)];
    }
    if cfg!(windows) {
        return vec![("nvcuda.dll".into(), Origin::Loader)];
    }
    let mut places = vec![("libcuda.so.1".into(), Origin::Loader)];
    places.extend(
        FOLDERS.iter().map(|f| (PathBuf::from(f).join("libcuda.so.1"), Origin::KnownFolder)),
    );
    // Last, because the bare name is often the toolkit's stub, whose soname would then shadow
    // the real driver.
    places.push(("libcuda.so".into(), Origin::Loader));
    places
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn versioned_name_comes_first_and_bare_name_last() {
        let places = candidates(Some("".into()));
        assert_eq!(places[0].0, PathBuf::from("libcuda.so.1"));
        assert_eq!(places[places.len() - 1].0, PathBuf::from("libcuda.so"));
    }

    #[test]
    fn variable_replaces_the_search() {
        assert_eq!(candidates(Some("/a b/c".into())), [("/a b/c".into(), Origin::Environment)]);
    }
}
