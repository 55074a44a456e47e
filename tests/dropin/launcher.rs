//! `relight run` itself, and what a program under it hears on standard error.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Output};
use support::common::{
    LONG, assert_has, build_library, drop_in_library, relight_program, sim_library,
};
use support::cuda::*;
use support::harness::{TEST, Test, tests};

/// What these tests run.
pub const PROGRAMS: &[Test] = tests![hang_and_reset, start_and_recover, outlast_the_deadline];

fn hang_and_reset() {
    std::env::set_current_dir("/").unwrap();
    Kit::in_primary().spin(0, LONG);
    assert_eq!(code!(cuCtxSynchronize()), 702);
    cu!(cuDevicePrimaryCtxReset_v2(0));
    Kit::in_primary().assert_works();
}

fn outlast_the_deadline() {
    let kit = Kit::in_primary();
    kit.spin(0, LONG / 4);
    assert_eq!(code!(cuCtxSynchronize()), 0);
    kit.spin(0, LONG / 4);
    assert_eq!(std::iter::repeat_with(|| code!(cuStreamQuery(0))).find(|&it| it != 600), Some(0));
    assert_has(relight::dropin::DropIn::find().unwrap().kill().unwrap_err(), "--kill-under-mps");
    kit.fault();
    try_recover(Default::default()).unwrap();
    kit.assert_works();
}

fn start_and_recover() {
    let (first, second) = (code!(cuInit(0)), code!(cuInit(0)));
    println!(
        "{first} {second} {:?}",
        try_recover(Default::default()).map(drop).map_err(|it| it.outcome)
    );
}

fn run(arguments: &[&str]) -> Command {
    let mut command = Command::new(relight_program());
    command.arg("run").args(arguments);
    command
}

fn run_program(options: &[&str], program: &str) -> Command {
    let mut command = run(options);
    command.arg("--").arg(std::env::current_exe().unwrap()).env(TEST, program);
    command
}

/// The exit status, the standard output and the standard error.
fn outcome(command: &mut Command) -> (i32, String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (status.code().or(status.signal().map(|it| -it)).unwrap(), text(stdout), text(stderr))
}

pub fn it_becomes_the_program() {
    let script = r#"echo $$ "$1" "$2"; exit 7"#;
    let mut command = run(&["--", "sh", "-c", script, "sh", "a  b", "--json"]);
    let child = command.stdout(std::process::Stdio::piped()).spawn().unwrap();
    let (id, output) = (child.id(), child.wait_with_output().unwrap());
    assert_eq!(
        (output.status.code(), output.stdout),
        (Some(7), format!("{id} a  b --json\n").into())
    );
    assert_eq!(outcome(&mut run(&["sh", "-c", "kill -PIPE $$"])).0, -libc::SIGPIPE);
    let statuses = ["no-such-program", "/etc/passwd"].map(|it| outcome(&mut run(&["--", it])).0);
    assert_eq!(statuses, [127, 126]);
    assert_eq!(outcome(&mut run(&["--deadline-ms", "0", "--", "true"])).0, 2);
}

pub fn under_mps_nothing_is_killed_without_opting_in() {
    let under_mps =
        |options, program| outcome(run_program(options, program).env("RELIGHT_SIM_MPS", "1"));
    let (status, _, said) = under_mps(&["--deadline-ms", "100"], "outlast_the_deadline");
    assert_eq!(
        (status, said.matches("nothing is killed at the deadline").count()),
        (0, 1),
        "{said}"
    );
    let (status, _, said) =
        under_mps(&["--deadline-ms", "200", "--kill-under-mps"], "hang_and_reset");
    assert_eq!(status, 0, "{said}");
}

pub fn nothing_happens_until_the_first_call() {
    let (_, maps, _) =
        outcome(&mut run(&["--", "sh", "-c", "cat /proc/self/maps /proc/self/status"]));
    assert_has(&maps, "librelight_dropin.so");
    assert_has(&maps, "Threads:\t1\n");
    assert!(!maps.contains("librelight_sim_driver.so"));
}

pub fn a_program_still_finds_libraries_by_its_own_search_path() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"
        mkdir own && cc -shared -o own/libplugin.so -xc /dev/null
        echo 'int main(void) { return !dlopen("libplugin.so", RTLD_NOW); }' |
            cc -include dlfcn.h -xc - -ldl -Wl,--enable-new-dtags,-rpath,'$ORIGIN/own' && ./a.out"#;
    let (status, _, said) = outcome(run(&["sh", "-ec", script]).current_dir(&folder));
    assert_eq!(status, 0, "{said}");
}

pub fn each_recovery_prints_one_line_unless_it_is_quiet() {
    let (status, _, said) = outcome(&mut run_program(&["--deadline-ms", "100"], "hang_and_reset"));
    assert_eq!((status, said.lines().count()), (0, 1), "{said}");
    assert_has(&said, "relight: made a new context after a kill for cuCtxSynchronize");
    assert_has(&said, "simulated driver; suspect: fault_hang");
    let mut quiet = run_program(&["--quiet", "--deadline-ms", "100"], "hang_and_reset");
    assert_eq!(outcome(&mut quiet), (0, String::new(), String::new()));
}

pub fn odd_paths_work_and_a_missing_library_says_how_to_get_it() {
    let folder = tempfile::Builder::new().prefix("a b:c$ü").tempdir().unwrap();
    let program = folder.path().join("relight");
    std::fs::copy(relight_program(), &program).unwrap();
    std::fs::copy(sim_library(), folder.path().join("driver.so")).unwrap();
    let mut command = Command::new(program);
    command.args(["run", "--deadline-ms", "100", "--"]).arg(std::env::current_exe().unwrap());
    command.env(TEST, "hang_and_reset").env("RELIGHT_DRIVER", "./driver.so").current_dir(&folder);
    let temporary = tempfile::tempdir().unwrap();
    command.env("XDG_CACHE_HOME", folder.path()).env("TMPDIR", temporary.path());
    let (status, _, said) = outcome(&mut command);
    assert_eq!(status, 125);
    assert_has(said, "cargo build --release --workspace");
    let (library, whole) =
        (folder.path().join("librelight_dropin.so"), std::fs::read(drop_in_library()).unwrap());
    for (contents, problem) in [
        (&b"some text"[..], "is not a shared library"),
        (&whole[..5000], "is truncated"),
        (&std::fs::read(sim_library()).unwrap(), "is another library"),
    ] {
        std::fs::write(&library, contents).unwrap();
        let (status, _, said) = outcome(&mut command);
        assert_eq!(status, 125);
        assert_has(said, problem);
    }
    std::fs::write(library, whole).unwrap();
    let (status, _, said) = outcome(&mut command);
    assert_eq!(status, 0, "{said}");
}

pub fn a_driver_that_is_missing_or_unfit_gets_one_clear_message() {
    let folder = tempfile::tempdir().unwrap();
    let compile = |name: &str, source: &str| {
        let (file, library) = (folder.path().join("driver.c"), folder.path().join(name));
        std::fs::write(&file, source).unwrap();
        build_library(&file, library, &[])
    };
    let stub =
        compile("stub.so", "int cuInit() { return 34; } int cuDriverGetVersion() { return 34; }");
    let fixed_thread_locals = compile(
        "fixed.so",
        r#"__attribute__((tls_model("initial-exec"))) __thread int calls;
           int cuInit() { return calls++; } int cuDriverGetVersion() { return 0; }"#,
    );
    for (driver, codes, message) in [
        (Path::new("/no/such/libcuda.so.1"), "100 100", "does not exist"),
        (&stub, "34 34", "stub"),
        (&drop_in_library(), "100 100", "is relight's drop-in"),
        (&fixed_thread_locals, "0 1", "cannot be restarted, because"),
    ] {
        let mut command = run_program(&["--quiet"], "start_and_recover");
        let (_, printed, said) = outcome(command.env("RELIGHT_DRIVER", driver));
        assert_eq!(
            (printed, said.lines().count()),
            (format!("{codes} Err(Unavailable)\n"), 1),
            "{said}"
        );
        assert_has(said, message);
    }
}

pub fn the_search_passes_over_the_drop_in() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(sim_library(), folder.path().join("libcuda.so.1")).unwrap();
    let mut nested =
        run_program(&["--", relight_program().to_str().unwrap(), "run"], "start_and_recover");
    nested.env_remove("RELIGHT_DRIVER").env("LD_LIBRARY_PATH", folder.path());
    assert_eq!(outcome(&mut nested), (0, "0 0 Ok(())\n".into(), String::new()));
}

pub fn the_c_header_serves_a_program_with_and_without_the_drop_in() {
    let (folder, root) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let program = folder.path().join("contract");
    let mut compiler = Command::new("cc");
    compiler.args([
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-fPIE",
        "-pie",
        "-Idropin/include",
        "tests/dropin/contract.c",
        "-o",
    ]);
    assert!(compiler.arg(&program).current_dir(root).status().unwrap().success());
    assert_eq!(outcome(&mut Command::new(&program)).1, "no drop-in\n");
    let (status, printed, said) = outcome(run(&["--"]).arg(program));
    assert_eq!(status, 0, "{said}");
    let report: serde_json::Value = serde_json::from_str(&printed).unwrap();
    assert_eq!([&report["outcome"], &report["fault"]["cause"]], ["recovered", "killed"]);
}
