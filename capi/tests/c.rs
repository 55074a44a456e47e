//! The header, and C programs that are linked against each kind of library.
#![cfg(target_os = "linux")]

use std::path::Path;
use std::process::Command;

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_header_is_what_cbindgen_makes() {
    let config = cbindgen::Config::from_root_or_default(CRATE);
    let builder = cbindgen::Builder::new().with_config(config);
    let (mut made, path) = (Vec::new(), Path::new(CRATE).join("include/relight.h"));
    builder.with_src(Path::new(CRATE).join("src/lib.rs")).generate().unwrap().write(&mut made);
    if std::env::var_os("RELIGHT_BLESS").is_some() {
        std::fs::write(&path, &made).unwrap();
    }
    assert!(std::fs::read(path).unwrap() == made, "run again with RELIGHT_BLESS=1");
}

/// Builds a program against `library`, runs it, and returns what it printed.
fn run(source: &str, library: &str, argument: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let (program, beside) = (folder.path().join("program"), std::env::current_exe().unwrap());
    let mut compiler = Command::new("cc");
    compiler.current_dir(CRATE).args([
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-Iinclude",
        source,
    ]);
    compiler.arg(beside.with_file_name(library)).args(["-lpthread", "-ldl", "-lm", "-o"]);
    assert!(compiler.arg(&program).status().unwrap().success());
    let output = Command::new(program).arg(argument).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_example_survives_its_fault_with_either_library() {
    for library in ["librelight_c.so", "librelight_c.a"] {
        let printed = run("examples/survive.c", library, "--sim");
        assert!(printed.starts_with("This run is simulated.\nnew-driver-copy: "), "{printed}");
        assert!(printed.ends_with("The kernel stored 42.\n"), "{printed}");
    }
}

#[test]
fn the_contract_holds() {
    assert_eq!(run("tests/contract.c", "librelight_c.so", relight::kernels::FAULTS), "");
}
