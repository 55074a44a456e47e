//! The examples, run as their users would run them.

use crate::{Run, without_gpu};
use image::RgbImage;
use relight::{Incident, Incidents};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use support::common::*;

fn example(name: &str) -> Command {
    let program = sim_library().with_file_name("../examples").join(name);
    assert!(program.exists(), "plain `cargo test` builds the examples, but `--test` does not");
    without_gpu(program)
}

#[track_caller]
fn output(command: &mut Command) -> String {
    let run = Run::of(command);
    assert_eq!(run.status, 0, "{}{}", run.out, run.err);
    run.out
}

#[test]
fn the_minimal_example_is_the_readmes_and_survives_its_fault() {
    let (_, code) = include_str!("../../examples/minimal.rs").split_once("\n\n").unwrap();
    assert!(include_str!("../../README.md").contains(code));
    let printed = output(example("minimal").env("RELIGHT_DRIVER", sim_library()));
    assert!(printed.starts_with("continue: ") && printed.ends_with("[42]\n"), "{printed}");
}

#[test]
fn the_filter_makes_its_own_images_and_never_simulates_unasked() {
    let printed = output(example("filter").arg("--sim"));
    assert_has(printed, "9 on the GPU, 3 on the CPU, 0 skipped, 0 wrong.");
    let run = Run::of(&mut example("filter"));
    assert_eq!((run.status, run.err.contains("or pass --sim")), (1, true));
}

#[test]
fn the_filter_finishes_a_batch_and_saves_the_input_that_faulted() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let stripes = |width| RgbImage::from_fn(width, 3, |_, y| [[0, 200, 0][y as usize]; 3].into());
    stripes(5).save(path("odd width, é.png")).unwrap();
    stripes(8).save_with_format(path("really a png.jpg"), image::ImageFormat::Png).unwrap();
    std::fs::write(path("empty.png"), "").unwrap();
    let mut command = example("filter");
    command.args(["odd width, é.png", "empty.png", "absent.jpg", "really a png.jpg"]);
    command.args(["--sim", "--out", "out", "--incidents", "incidents"]).current_dir(&folder);
    let printed = output(&mut command);
    assert_has(&printed, "empty.png: skipped");
    assert_has(&printed, "1 on the GPU, 1 on the CPU, 2 skipped, 0 wrong.");
    for name in ["out/0-odd width, é.png", "out/3-really a png.png"] {
        let blurred = image::open(path(name)).unwrap().into_rgb8();
        assert_eq!([0, 1, 2].map(|y| blurred[(4, y)][0]), [50, 100, 50]);
    }
    let incident = Incident::read(&Incidents::new(path("incidents")).list().unwrap()[0]).unwrap();
    assert_eq!(incident.input().unwrap().unwrap(), stripes(5).into_raw());
}

#[test]
fn the_search_is_killed_and_its_partial_result_is_confirmed() {
    let printed = output(example("search").args(["--sim", "--deadline-ms", "200"]));
    for part in ["simulated", "the kernel was killed", "as the CPU confirms", "context: continue"] {
        assert_has(&printed, part);
    }
}

#[test]
fn the_server_answers_eight_clients_through_a_bad_request() {
    let printed = output(example("server").arg("--sim"));
    for part in ["The bad request: error: the job caused", "all right. Ready: yes", "with 1 blamed"]
    {
        assert_has(&printed, part);
    }
}

#[test]
fn the_server_answers_any_line_and_stops_gracefully() {
    let mut command = example("server");
    let mut server =
        command.args(["--sim", "--listen", "127.0.0.1:0"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut printed = BufReader::new(server.stdout.take().unwrap()).lines().map(Result::unwrap);
    let listening = printed.nth(1).unwrap();
    let address = listening.trim_start_matches("Listening on ").trim_end_matches('.');
    let (_idle, mut client) =
        (TcpStream::connect(address).unwrap(), TcpStream::connect(address).unwrap());
    let mut answers = String::new();
    client.write_all(b"ready\r\nseven\n0").unwrap();
    client.shutdown(std::net::Shutdown::Write).unwrap();
    client.read_to_string(&mut answers).unwrap();
    // SAFETY: the process is this test's own.
    unsafe { libc::kill(server.id() as i32, libc::SIGTERM) };
    let sum: u32 = (0..256u32).map(|at| (at.wrapping_mul(0x9E37_79B1) >> 16) * 3 + at).sum();
    assert_eq!(answers, format!("yes\nerror: send a row's number, or ready\n{sum}\n"));
    assert_eq!(printed.next().unwrap(), "Stopped after 1 jobs, with 0 blamed.");
    assert!(server.wait().unwrap().success());
}

#[test]
fn the_tuner_blames_exactly_the_twelve_bad_candidates() {
    let printed = output(example("autotune").arg("--sim"));
    let count = |start| printed.lines().filter(|line| line.starts_with(start)).count();
    assert_eq!([count("scale,"), count("scale_wild,"), count("scale_endless,")], [0, 10, 2]);
    assert!(printed.ends_with("100 candidates: 88 right, 12 blamed.\n"), "{printed}");
}

#[test]
fn the_tuner_reads_files_and_goes_on_past_one_that_is_no_kernel() {
    let mut command = example("autotune");
    let printed = output(command.args(["--sim", "Cargo.toml", "examples/autotune/scale.ptx"]));
    assert_has(printed, "2 candidates: 1 right, 0 blamed.");
}
