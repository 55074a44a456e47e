//! The programs in `hosts/`, which use the runtime API, PyTorch, CuPy and JAX.

use crate::common::{drop_in_library, relight_program};
use crate::harness;
use libtest_mimic::Trial;
use std::path::Path;
use std::process::Command;

const BUILD: &str = "nvcc -arch=native -std=c++17 -o runtime runtime.cu -lcublas";
const BUILD_STATE: &str = "nvcc -arch=native -std=c++17 -o state state.cu -lcuda";

/// Each test's name, what must be installed, and its commands. `run` stands for `relight run`.
const TESTS: &[(&str, &str, &str)] = &[
    ("reset_with_static_cudart", "nvcc", "$BUILD; run ./runtime reset"),
    ("reset_with_shared_cudart", "nvcc", "$BUILD -cudart shared; run ./runtime reset"),
    ("deadline", "nvcc", "$BUILD; run --deadline-ms 2000 ./runtime deadline"),
    ("objects", "nvcc", "$BUILD; run ./runtime objects"),
    (
        "objects_with_per_thread_streams",
        "nvcc",
        "$BUILD -default-stream per-thread; run ./runtime objects",
    ),
    ("losses", "nvcc", "$BUILD; run ./runtime losses"),
    ("threads_that_keep_calling", "nvcc", "$BUILD; run ./runtime busy"),
    ("variables", "nvcc", "$BUILD_STATE; run ./state variables"),
    (
        "variables_loaded_eagerly",
        "nvcc",
        "$BUILD_STATE; CUDA_MODULE_LOADING=EAGER run ./state variables",
    ),
    ("function_pointers", "nvcc", "$BUILD_STATE; run ./state function_pointers"),
    (
        "relocatable_code",
        "nvcc",
        "$BUILD_STATE -rdc=true; run ./state function_pointers; run ./state variables",
    ),
    (
        "an_exit_is_as_without_the_drop_in",
        "nvcc",
        "$BUILD_STATE; ./state exit >plain; run ./state exit >ours; diff plain ours",
    ),
    ("captures_and_graph_memory", "nvcc", "$BUILD_STATE; run ./state graphs"),
    (
        "core_dumps",
        "nvcc",
        "$BUILD_STATE; CUDA_ENABLE_COREDUMP_ON_EXCEPTION=1 CUDA_COREDUMP_FILE=dump \
         CUDA_COREDUMP_GENERATION_FLAGS=skip_global_memory,skip_abort run ./state dumps",
    ),
    (
        "culprit_and_replay",
        "nvcc",
        r#"nvcc -arch=native -g -lineinfo -o culprit culprit.cu
           RELIGHT_QUIET=0 run --incidents saved ./culprit 2>said; cat said
           grep -q 'culprit: fill' said; grep -q 'guilty_caller.*culprit.cu:9' said
           test "$(grep -c innocent said)" = 0
           "$RELIGHT" replay saved/* | tee found
           grep -q 'thread: \[40, 0, 0\]' found; grep -q 'culprit.cu:5' found"#,
    ),
    ("settings_for_core_dumps", "nvcc", "$BUILD_STATE; run ./state dump_settings"),
    ("textures", "nvcc", "$BUILD_STATE; run ./state textures"),
    ("values_that_streams_write", "nvcc", "$BUILD_STATE; run ./state values"),
    ("a_texture_over_an_array", "nvcc", "$BUILD_STATE; run ./state arrays"),
    ("a_graphs_workspace", "nvcc", "$BUILD_STATE; run ./state workspaces"),
    ("captured_loops", "nvcc", "$BUILD_STATE; run ./state loops"),
    ("a_green_context", "nvcc", "$BUILD_STATE; run ./state green_context"),
    #[cfg(target_arch = "x86_64")]
    ("visits_outside_the_gate", "nvcc", "nvcc -arch=native -o visits visits.cu; run ./visits"),
    ("allocators", "torch", "run python3 background.py allocators"),
    ("training_beside_nccl", "torch", "run python3 background.py nccl"),
    ("training_beside_gloo", "torch", "run python3 background.py gloo"),
    ("sixteen_threads_and_five_hundred_recoveries", "torch", "run python3 background.py threads"),
    ("notebook", "triton", "run python3 pytorch.py notebook"),
    (
        "notebook_with_expandable_segments",
        "triton",
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True run python3 pytorch.py notebook",
    ),
    (
        "notebook_with_pools",
        "triton",
        "PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync run python3 pytorch.py notebook",
    ),
    ("notebook_loaded_by_ctypes", "triton", "LOAD_DROPIN=$LIBRARY python3 pytorch.py notebook"),
    ("compiled_and_captured", "triton", "run python3 pytorch.py graphs"),
    ("training", "transformers", "run python3 pytorch.py training"),
    ("data_loaders", "torch", "run python3 pytorch.py loaders"),
    ("idle_and_blocked_threads", "torch", "run python3 pytorch.py threads"),
    ("profiler", "torch", "run python3 pytorch.py profiler"),
    ("profiler_loaded_by_ctypes", "torch", "LOAD_DROPIN=$LIBRARY python3 pytorch.py profiler"),
    ("tensors_sent_to_a_child", "torch", "run python3 sharing.py"),
    ("two_hundred_forced_recoveries", "torch", "run python3 pytorch.py soak"),
    ("cupy", "cupy", "run python3 others.py cupy"),
    ("jax", "jax", "run python3 others.py jax"),
];

/// The sources are part of this program, so that it can be copied to another machine.
pub fn write_sources() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("background.py", include_str!("hosts/background.py")),
        ("culprit.cu", include_str!("hosts/culprit.cu")),
        ("expect.h", include_str!("hosts/expect.h")),
        ("state.cu", include_str!("hosts/state.cu")),
        ("visits.cu", include_str!("hosts/visits.cu")),
        ("common.py", include_str!("hosts/common.py")),
        ("others.py", include_str!("hosts/others.py")),
        ("pytorch.py", include_str!("hosts/pytorch.py")),
        ("sharing.py", include_str!("hosts/sharing.py")),
        ("workload.py", include_str!("hosts/workload.py")),
        ("runtime.cu", include_str!("hosts/runtime.cu")),
        ("relight_dropin.h", include_str!("../../dropin/include/relight_dropin.h")),
    ] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

fn is_installed(what: &str) -> bool {
    let find = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))";
    let output = match what {
        "nvcc" => Command::new(what).arg("--version").output(),
        _ => Command::new("python3").args(["-c", find, what]).output(),
    };
    output.is_ok_and(|it| it.status.success())
}

pub fn trials(sources: &Path, has_gpu: bool) -> impl Iterator<Item = Trial> {
    TESTS.iter().map(move |&(name, needed, script)| {
        let script = format!(r#"run() {{ "$RELIGHT" run "$@"; }}; {script}"#);
        let mut command = Command::new("bash");
        command.args(["-ec", &script]).current_dir(sources).env("RELIGHT_QUIET", "1");
        command
            .env("BUILD", BUILD)
            .env("BUILD_STATE", BUILD_STATE)
            .env("RELIGHT", relight_program());
        command.env("LIBRARY", drop_in_library());
        harness::trial(format!("hosts::{name}"), command)
            .with_ignored_flag(!has_gpu || !is_installed(needed))
    })
}
