"""Runs the samples of the README and the docs, as they stand there, with the installed package.

A sample needs a test that `covers` it, or an entry in `RUN_ELSEWHERE`. On a GPU these tests cause
about 60 faults and kills.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import gpu
import manual
import pytest
from manual import ROOT
from samples import (
    COVERED,
    OTHER_LANGUAGES,
    SAMPLES,
    commands,
    covers,
    needs_a_gpu,
    needs_packages,
    needs_program,
)

# For each command: a file that CI runs, and the words in it that do the same, in a debug build.
RUN_ELSEWHERE = {
    "pip install .": (".ci/python", "pip wheel -q --no-deps"),
    "cargo run --release -- drill": (".ci/ship", 'relight" drill'),
    "cargo test --workspace": (".ci/run", "cargo test --workspace"),
    "cargo build --release --workspace": (".ci/run", "cargo test --workspace"),
    "cargo build --release -p relight-capi": ("capi/tests/c.rs", '"librelight_c.a"'),
    "cc -Icapi/include capi/examples/survive.c target/release/librelight_c.a -lpthread -ldl -lm "
    "-o survive": ("capi/tests/c.rs", '["-lpthread", "-ldl", "-lm", "-o"]'),
    "./survive --sim": ("capi/tests/c.rs", 'run("examples/survive.c", library, "--sim")'),
}

IMPORTS = "import gpu, relight\nrelight.enable()\n"
RECOVERED = "relight has recovered"


def test_every_sample_has_a_test():
    left = [it for it in SAMPLES if it.language not in OTHER_LANGUAGES and it not in COVERED]
    assert [it for it in left if it.text not in RUN_ELSEWHERE] == []


@pytest.mark.parametrize("command", RUN_ELSEWHERE)
def test_ci_runs_the_commands_that_are_not_run_here(command):
    file, words = RUN_ELSEWHERE[command]
    assert command in [it.text for it in SAMPLES]
    assert words in manual.read(file)


def shown_output(page):
    return next(it.text for it in manual.samples(page) if it.language == "text")


def steady(output):
    """The lines, less what differs between runs and between builds of PyTorch."""
    output = re.sub(r"recovered in \d+ ms", "recovered", output)
    return re.sub(r'(?<=[ "])/\S*/|(?<=\.cu):\d+', "", output).splitlines()


@covers("README.md", "cross_entropy")
def test_the_first_sample_prints_what_is_shown(sample, run, pytorch):
    *shown, ellipsis = steady(shown_output("README.md"))
    printed = steady(run(sample, python=pytorch))
    assert ellipsis == "..."
    if not gpu.is_simulated():
        assert printed[: len(shown)] == shown
        return
    # The fault and the kernel are the simulator's here, but the line of the launch is the same.
    assert RECOVERED in printed[0] and "\n".join(shown[3:]) in "\n".join(printed)
    assert shown[:3] == steady(shown_output("docs/debugging.md"))[:3]


@covers("README.md", "%load_ext")
def test_a_notebook_goes_on_after_a_cell_that_faults(sample):
    needs_packages("ipykernel")
    import notebook

    with notebook.opened() as run:
        assert run(sample).error is None
        assert run("import gpu; kept = gpu.Array([7]); gpu.fault()").error == "KernelFault"
        assert run("print(kept.read())").stdout == "[7]\n"


@covers("README.md", "relight.torch.transaction")
def test_a_step_with_a_bad_label_changes_nothing(sample, run, pytorch):
    given = """
        import torch
        model, loss_function = torch.nn.Linear(8, 4).cuda(), torch.nn.CrossEntropyLoss()
        optimizer = torch.optim.AdamW(model.parameters())
    """
    check = """
        for label in 99, 1:
            before = model.weight.cpu().clone()
            try:
                step(torch.ones(1, 8).cuda(), torch.tensor([label]).cuda())
            except relight.KernelFault:
                print("raised")
            print("same" if torch.equal(model.weight.cpu(), before) else "trained")
    """
    assert run(IMPORTS, given, sample, check, python=pytorch) == "raised\nsame\ntrained\n"


@covers("README.md", "relight.isolated")
def test_a_server_faults_and_recovers_without_pytorch(sample, run):
    given = """
        from concurrent.futures import ThreadPoolExecutor
        table = gpu.Array([7, 0, 0, 0])
        def model(at):
            table.put(at, at)
            return table.read()[at]
    """
    check = """
        with ThreadPoolExecutor(4) as pool:
            for future in [pool.submit(serve, at) for at in (1, 2, 1 << 36, 3)]:
                print(type(future.exception()).__name__ if future.exception() else future.result())
        print(table.read())
    """
    assert run(IMPORTS, given, sample, check) == "1\n2\nKernelFault\n3\n[7, 1, 2, 3]\n"


def write_program(name):
    """One that gets the drop-in only from `relight run`, faults, and recovers as C code would."""
    program = f"""\
        #!{sys.executable}
        import ctypes
        recover = ctypes.CDLL(None).relight_recover
        import gpu
        kept = gpu.Array([7])
        gpu.fault()
        print("results:", gpu.driver().cuCtxSynchronize(), recover(), kept.read())
    """
    Path(name).write_text(dedent(program))
    Path(name).chmod(0o755)


@covers("README.md", "./program")
def test_a_precise_run_names_the_culprit_and_recovers(sample, shell):
    write_program("program")
    printed = shell(sample)
    assert "culprit: fault_illegal_address" in printed and "results: 700 0 [7]" in printed


@covers("drop-in.md", "./program")
def test_a_program_recovers_under_the_command(sample, shell):
    write_program("program")
    assert "results: 700 0 [7]" in shell(sample)


@covers("README.md", "default-features")
def test_the_dependency_leaves_the_command_out(sample, shell):
    needs_program("cargo")
    Path("relight").symlink_to(ROOT)
    shell("cargo new -q --vcs none user")
    shutil.copy(ROOT / "Cargo.lock", "user")
    with open("user/Cargo.toml", "a") as manifest:
        manifest.write(sample)
    tree = shell("cd user && cargo tree -q --offline --edges normal")
    assert "relight-sys" in tree and "clap" not in tree


@covers("python.md", "torch.nn.Embedding")
def test_a_table_outlives_a_bad_index(sample, run, pytorch):
    printed = run(sample, python=pytorch)
    assert RECOVERED in printed and "\ntensor([[" in printed


@covers("python.md", "relight.protect")
def test_a_changed_tensor_is_named(sample, run):
    given = """
        model, x, y = {"weight": gpu.Array([1])}, gpu.Array([2]), gpu.Array([3])
        def candidate(x, y):
            y.put(0, 9)
            gpu.synchronize()
            gpu.fault()
    """
    assert run(IMPORTS, given, sample) == "('inputs[1]',)\n['inputs[1]']\n"


@covers("python.md", "pytest --relight")
def test_a_test_that_faults_fails_alone(sample, shell):
    tests = """
        import gpu
        def test_bad(): gpu.fault()
        def test_good(): assert gpu.Array([7]).read() == [7]
    """
    Path("test_two.py").write_text(dedent(tests))
    Path("examples").unlink()
    printed = shell(sample, status=1)
    assert "1 failed, 1 passed" in printed and "Culprit: fault_illegal_address" in printed


TO_THE_JUDGE = commands("python.md", "cd examples/evaluate")


@covers("python.md", "evaluate.py")
def test_the_judge_gives_its_candidates_their_verdicts(sample, shell):
    needs_a_gpu()
    needs_packages("torch", "triton", "tqdm")
    needs_program("nvcc")
    printed = shell(" && ".join([*TO_THE_JUDGE, sample]))
    assert "1 fault" in printed and "2 right" in printed


@covers("debugging.md", "precise=True")
def test_a_precise_guard_shows_the_line(sample, run):
    given = """
        batch = None
        def model(batch):
            gpu.fault()
            gpu.synchronize()
    """
    printed = run(IMPORTS, given, sample)
    assert "Culprit: fault_illegal_address" in printed and "model(batch).loss.backward()" in printed


SAVE = commands("debugging.md", "--incidents")


@pytest.fixture
def bundle(shell):
    write_program("train.py")
    assert "results: 700 0 [7]" in shell(*SAVE)
    (saved,) = Path("saved").glob("incident-*")
    Path("BUNDLE").symlink_to(saved)


@covers("debugging.md", "replay saved/")
def test_a_saved_launch_faults_again(sample, shell, bundle):
    assert "fault_illegal_address faulted again" in shell(sample)


@covers("debugging.md", "--keep-dump")
def test_a_replay_keeps_its_dump(sample, shell, request):
    needs_a_gpu()
    request.getfixturevalue("bundle")
    assert "faulted again" in shell(sample)
    assert Path("core").read_bytes().startswith(b"\x7fELF")


@covers("debugging.md", "compute-sanitizer", "cuda-gdb")
def test_a_tool_watches_the_replay(sample, shell, request):
    needs_a_gpu()
    needs_program(sample.split()[0])
    request.getfixturevalue("bundle")
    # Each tool has its own status after a fault. Only the debugger reads what is typed.
    printed = shell(f"{sample} || true", typed="run\nquit\n")
    assert re.search("Invalid __global__ write|CUDA Exception|a debugger can hide", printed), (
        printed
    )


@covers("training.md", "relight.torch.transaction")
def test_training_skips_exactly_the_bad_batch(sample, run, pytorch):
    printed = run(sample, "assert model.weight.isfinite().all()\n", python=pytorch)
    outcomes = re.findall(r"^trained on \d+|^skipped", printed, re.MULTILINE)
    assert outcomes == ["trained on 0", "trained on 1", "skipped", "trained on 3"]


@covers("training.md", "relight.transformers")
def test_hugging_faces_trainer_skips_the_bad_batch(sample, run):
    needs_packages("torch", "transformers", "accelerate", "lightning")
    given = """
        import training, trainers
        trainer = trainers.hugging_face("out", training.rows(3, bad=[1]), num_train_epochs=1)
    """
    check = "print(trainer.state.global_step, trainer.state.log_history[-1]['skipped_batches'])\n"
    assert run(IMPORTS, given, sample, check).endswith("3 1\n")


@covers("training.md", "relight.lightning")
def test_lightnings_trainer_skips_the_bad_batch(sample, run):
    needs_packages("torch", "transformers", "lightning")
    given = """
        import training, trainers
        trainer, module = trainers.lightning_trainer(), trainers.Module()
        loader = training.loader(3, bad=[1])
    """
    check = "print(trainer.global_step, int(trainer.callback_metrics['skipped_batches']))\n"
    assert run(IMPORTS, given, sample, check).endswith("3 1\n")


@covers("serving.md", "ThreadPoolExecutor")
def test_only_the_third_request_fails(sample, run, pytorch):
    outcomes = re.findall(r"^\[\[-?\d|^A GPU kernel", run(sample, python=pytorch), re.MULTILINE)
    assert [it.startswith("[[") for it in outcomes] == [True, True, False, True]


@covers("serving.md", "relight.batched")
def test_only_the_bad_member_of_a_batch_fails(sample, run, pytorch):
    given = "import torch\ntable = torch.nn.Embedding(100, 8).cuda()\n"
    check = "print([first, last] == table.weight[[1, 3]].tolist(), type(bad).__name__)\n"
    assert run(IMPORTS, given, sample, check, python=pytorch) == "True KernelFault\n"


@covers("serving.md", "sent=()")
def test_a_stream_goes_on_after_a_fault(sample, run):
    given = """
        faults = [gpu.fault]
        def next_token(tokens, cache):
            if len(tokens) == 50 and faults:
                faults.pop()()
            return len(tokens), cache
    """
    check = "print([*generate([0])] == [*range(1, 100)], relight.health().reruns)\n"
    assert run(IMPORTS, given, sample, check) == "True 1\n"


@covers("serving.md", "relight.torch.writable")
def test_read_only_weights_are_replaced(sample, run):
    needs_a_gpu()
    needs_packages("torch")
    given = """
        import torch
        model = relight.torch.read_only(torch.nn.Linear(8, 8).cuda())
        newer_weights = torch.nn.Linear(8, 8).state_dict()
    """
    check = "print(model.weight.cpu().equal(newer_weights['weight']), relight.recover().whole)\n"
    assert run(IMPORTS, given, sample, check) == "True ('Linear',)\n"


TINY_LLAMA = """
    import transformers
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=1, eos_token_id=None, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
"""


@covers("serving.md", "continuous_batching.isolate")
def test_the_engine_outlives_a_bad_request(sample, run, pytorch):
    needs_packages("transformers")
    # By default the engine's cache takes most of the memory that is free.
    given = """
        import functools
        small = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32)
        start = model.cuda().init_continuous_batching
        model.init_continuous_batching = functools.partial(start, continuous_batching_config=small)
    """
    check = """
        try:
            for prompt in [1, 999], [1, 2]:
                manager.add_request(prompt, max_new_tokens=4)
                result = manager.get_result(timeout=60)
                print("has recovered" in (result.error or ""), len(result.generated_tokens))
        finally:
            manager.stop(hard_stop=True)
    """
    assert run(IMPORTS, TINY_LLAMA, given, sample, check, python=pytorch) == "True 0\nFalse 4\n"


REQUESTS = commands("serving.md", "curl ")


@covers("serving.md", "llm_server/server.py")
def test_the_example_server_answers_the_requests(sample, shell, pytorch):
    needs_packages("transformers", "aiohttp")
    needs_program("curl")
    _, program, *options = sample.split()
    if gpu.is_simulated():
        # The CPU gets a tiny model, and cannot prepare a batch ahead.
        start = f"""
            import functools, os, runpy, sys
            sys.path.append(os.path.dirname({program!r}))
            import llm
            llm.load = lambda name: model
            llm.manager_of = functools.partial(llm.manager_of, use_async_batching=False)
            runpy.run_path({program!r}, run_name="__main__")
        """
        Path(program := "tiny.py").write_text(dedent(TINY_LLAMA) + dedent(start))
    command = [*pytorch, program, *options, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().partition("listening on ")[2].strip()
            assert address, "the server did not start"
            curl = f"--silent --noproxy '*' {address}"
            good, bad, health = (shell(it.replace("localhost:8000", curl)) for it in REQUESTS)
        finally:
            server.kill()
    assert [[*json.loads(line)] for line in good.splitlines()] == [["token"]] * 8 + [["done"]]
    assert RECOVERED in json.loads(bad)["error"]
    assert json.loads(health)["blamed"] == 1


@covers("embedding.md", "beside_pytorch.py")
def test_pytorch_is_intact_beside_the_c_interface(sample, shell):
    needs_a_gpu()
    needs_packages("torch")
    library = ROOT / "target/release/librelight_c.so"
    if not library.exists():
        pytest.skip("it needs `cargo build --release -p relight-capi`")
    Path("target/release", library.name).symlink_to(library)
    assert "PyTorch is intact" in shell(sample)


@covers("operations.md", "scontrol")
def test_the_health_check_drains_only_a_sick_node(sample, shell):
    # The script's programs and its log are moved into the test's folder.
    script = sample.replace("/usr/local/bin/", "target/release/").replace("/var/log/", "./")
    script = script.replace("/usr/bin/scontrol", "echo")
    assert not re.search(r"[\s>]/", script), "the script names another path of the machine"
    Path("check").write_text(script)
    assert shell("SLURMD_NODENAME=node sh check") == ""
    drained = shell("SLURMD_NODENAME=node RELIGHT_DRIVER=/no/such/libcuda.so.1 sh check")
    assert drained.startswith("update NodeName=node State=DRAIN")
