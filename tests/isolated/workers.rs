//! Process isolation.

use crate::driver;
use relight::process::{Service, Workers, WorkersBuilder};
use relight::{Access, Commits, Context, Driver, DurableBuffer, DurableHost, Error, Failure};
use relight::{Isolation, Job, Overdue, Policy, kernels};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::process::Stdio;
use std::time::{Duration, Instant};
use support::common::*;
use support::footprint::Footprint;
use support::harness;

pub fn serve_if_worker() {
    Service::new("kit", |start| Kit::new(start.context()))
        .job("echo", |_, kit, value| kit.echo(value))
        .job("pid", |_, _, ()| Ok(std::process::id()))
        .job("text", |_, _, length| Ok("x".repeat(length)))
        .job("panic", |_, _, ()| -> relight::Result<()> { panic!("on purpose") })
        .job("misbehave", |_, kit, how: String| misbehave(kit, &how))
        .job("spin", |_, kit, time| kit.spin(time))
        .job("linger", |_, kit, sign: std::path::PathBuf| {
            std::fs::write(sign, "").unwrap();
            misbehave(kit, "sleep")
        })
        .job("close", |context, _, ()| context.close().map(drop))
        .job("renew", |context, _, ()| context.renew().map(drop))
        .job("print", |_, _, length| Ok(_ = std::io::stdout().write_all(&vec![b'x'; length])))
        .job("cooperate", |context, kit, ()| cooperate(context, kit))
        .serve_if_worker();
    Service::new("durable", |start| {
        let context = start.context();
        let weights = start.buffer::<u64>("weights")?.attach(context, Access::ReadOnly)?;
        Ok((Kit::new(context)?, weights, start.host::<u64>("out")?.attach(context)?))
    })
    .job("copy", |_, (kit, weights, out), ()| {
        kit.stream.copy(out, weights).map(|()| weights.address())
    })
    .job("scribble", |_, (kit, weights, _), ()| kit.put_at(weights.address(), 0))
    .serve_if_worker();
}

fn misbehave(kit: &Kit, how: &str) -> relight::Result<()> {
    // SAFETY: the calls take plain numbers, or bytes that outlive them.
    let (raise, send) = unsafe {
        let is_channel =
            |fd: &i32| libc::getpeername(*fd, [0u8; 128].as_mut_ptr().cast(), &mut 128) == 0;
        let channel = (3..64).find(is_channel).unwrap();
        (
            |signal| libc::raise(signal),
            move |bytes: &[u8]| libc::write(channel, bytes.as_ptr().cast(), bytes.len()),
        )
    };
    match how {
        "fault" => return kit.put_at(8, 1),
        "spin" => return kit.spin(LONG),
        "abort" => std::process::abort(),
        "exit" => std::process::exit(3),
        "killed" => drop(raise(libc::SIGKILL)),
        "stopped" => drop(raise(libc::SIGSTOP)),
        "flood" => loop {
            println!("{:99}", "")
        },
        "broken" => drop(send(b"\x02\0\0\0\xFF\xFF")),
        "oversized" => drop(send(b"\xFF\xFF\xFF\xFF")),
        _ => {}
    }
    std::thread::sleep(Duration::from_secs(600));
    Ok(())
}

fn cooperate(context: &Context, kit: &Kit) -> relight::Result<()> {
    let kernel = context.load_module(kernels::COOPERATE)?.function("cooperate_squares")?;
    let (flag, markers) = (kit.stream.stop_flag()?, Commits::new(1)?.attach(context)?);
    let mut launch = kit.stream.launch(&kernel);
    launch.arg(&flag).arg(&kit.cell).arg(&markers).arg(1u32).arg(LONG.as_nanos() as u64);
    // SAFETY: there is room for the one chunk.
    unsafe { launch.run() }
}

fn builder() -> WorkersBuilder {
    Workers::builder("kit", &driver())
}

fn pid(workers: &Workers) -> i32 {
    workers.run(&Job::new("pid"), &()).unwrap()
}

fn assert_no_children() {
    // SAFETY: a null status is allowed.
    assert_eq!(unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::WNOHANG) }, -1);
}

fn is_running(pid: i32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn a_worker_that_misbehaves_fails_that_job_only() {
    let (builder, before) = (builder(), Footprint::now());
    let workers = builder.most_output_bytes(50).start(Policy::new()).unwrap();
    for (how, part) in [
        ("fault", "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("spin", "killed at its deadline"),
        ("sleep", "killed at its deadline"),
        ("stopped", "killed at its deadline"),
        ("abort", "SIGABRT"),
        ("killed", "SIGKILL"),
        ("exit", "status: 3"),
        ("flood", "flooded"),
        ("broken", "broken message"),
        ("oversized", "4294967295 bytes"),
    ] {
        let limit = Duration::from_millis(if part.contains("deadline") { 50 } else { 60_000 });
        let failure = workers.run::<()>(&Job::new("misbehave").deadline(limit), how).unwrap_err();
        assert!(failure.is_blamed(), "{how}: {failure}");
        assert_has(failure, part);
        assert_eq!(workers.run::<u64>(&Job::new("echo"), &7).unwrap(), 7, "after {how}");
    }
    assert_eq!(workers.control().counters().recoveries, 10);
    drop(workers);
    assert_no_children();
    before.assert_back();
}

pub fn a_mistake_or_a_panic_keeps_the_worker() {
    let quiet = builder().env("RUST_BACKTRACE", "0");
    let workers = quiet.most_message_bytes(1000).start(Policy::new()).unwrap();
    let first = pid(&workers);
    let failure = |job, length: usize| workers.run::<String>(&Job::new(job), &length).unwrap_err();
    assert_has(failure("absent", 0), "there is no job \"absent\"");
    assert_has(failure("pid", 0), "the arguments of \"pid\" are of another type");
    assert_has(failure("echo", 0), "the result of \"echo\" is of another type");
    assert_has(failure("text", 2000), "over the limit of 1000");
    let oversized = workers.run::<()>(&Job::new("echo"), &"x".repeat(2000));
    assert_has(oversized.unwrap_err(), "over the limit of 1000");
    let panicked = workers.run::<()>(&Job::new("panic"), &());
    assert!(matches!(panicked, Err(Failure::Panicked(message)) if message == "on purpose"));
    assert_eq!(pid(&workers), first);
}

pub fn a_worker_that_was_killed_while_idle_costs_no_job() {
    let workers = builder().start(Policy::new()).unwrap();
    let first = pid(&workers);
    // SAFETY: the process is this test's own worker.
    unsafe { libc::kill(first, libc::SIGKILL) };
    eventually("the loss is noticed", || workers.control().counters().faults == 1);
    assert_ne!(pid(&workers), first);
    let text: String = workers.run(&Job::new("text"), &(8 << 20)).unwrap();
    assert_eq!((text.len(), workers.control().counters().blamed), (8 << 20, 0));
}

pub fn a_job_that_closes_its_context_costs_only_its_worker() {
    let workers = builder().start(Policy::new()).unwrap();
    for job in ["close", "renew"] {
        assert_has(
            workers.run::<()>(&Job::new(job), &()).unwrap_err(),
            "closed its worker's context",
        );
        assert_eq!(block_on(workers.spawn::<u64>(&Job::new("echo"), 7)).unwrap(), 7);
    }
}

pub fn a_cancelled_job_does_not_hold_up_the_next_or_open_the_breaker() {
    let (long, folder) = (Duration::from_secs(600), tempfile::tempdir().unwrap());
    for standbys in [0, 1] {
        let policy = Policy::new().standbys(standbys).breaker(0, long).cool_down(long);
        let workers = builder().start(policy).unwrap();
        workers.control().settle(&patient()).unwrap();
        let (first, sign) = (pid(&workers), folder.path().join(standbys.to_string()));
        let endless = workers.spawn::<()>(&Job::new("linger"), sign.clone());
        eventually("the job begins", || sign.exists());
        drop(endless);
        assert_ne!(patient().scope(|| pid(&workers)), first);
        assert!(!is_running(first));
        let counters = workers.control().counters();
        assert_eq!((counters.faults, counters.breaker_trips), (0, 0));
    }
}

pub fn a_blocked_standard_error_delays_no_job() {
    let (mut unread, writer) = std::io::pipe().unwrap();
    // SAFETY: the process is this test's own, and so are the descriptors.
    let original = unsafe { (libc::dup(2), libc::dup2(writer.as_raw_fd(), 2)).0 };
    let workers = builder().start(Policy::new().deadline(Duration::from_secs(20))).unwrap();
    let printed: Vec<_> =
        (0..12).map(|_| workers.run::<()>(&Job::new("print"), &(1 << 19))).collect();
    let reader = std::thread::spawn(move || {
        let mut lines = BufReader::new(unread.by_ref()).lines().map_while(Result::ok);
        lines.find(|line| line.starts_with("relight:"))
    });
    let note = reader.join().unwrap();
    // SAFETY: as above.
    unsafe { libc::dup2(original, 2) };
    assert!(printed.iter().all(Result::is_ok), "{printed:?}");
    assert_has(note.unwrap(), "were dropped");
}

pub fn closed_standard_streams_harm_neither_jobs_nor_durable_memory() {
    // SAFETY: the process is this test's own, and so are the descriptors.
    let originals =
        unsafe { [0, 1, 2].map(|number| libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 10)) };
    // SAFETY: as above.
    let close_all = || (0..3).for_each(|number| _ = unsafe { libc::close(number) });
    close_all();
    let memory = [(); 3].map(|()| DurableHost::<u8>::new(8).unwrap());
    close_all();
    let workers = builder().start(Policy::new().deadline(Duration::from_secs(20))).unwrap();
    let printed: Vec<_> = (0..3).map(|_| workers.run::<()>(&Job::new("print"), &200_000)).collect();
    drop(workers);
    // SAFETY: as above.
    (0..).zip(originals).for_each(|(number, original)| _ = unsafe { libc::dup2(original, number) });
    assert!(printed.iter().all(Result::is_ok), "{printed:?}");
    let context = Context::new(&driver(), Isolation::Private).unwrap();
    let read = |it: &DurableHost<u8>| context.create_stream()?.to_vec(&it.attach(&context)?);
    assert_eq!(memory.map(|it| read(&it).unwrap()), [[0; 8]; 3]);
}

pub fn under_mps_the_dead_go_first_and_a_busy_worker_is_not_killed() {
    let workers = builder().env("RELIGHT_SIM_MPS", "1").start(Policy::new().standbys(1)).unwrap();
    assert!(workers.run::<()>(&Job::new("misbehave"), "fault").unwrap_err().is_blamed());
    let last = pid(&workers);
    let steps = workers.control().last_recovery().unwrap().steps.clone();
    let names: Vec<_> = steps.iter().take(3).map(|step| &*step.name).collect();
    assert_eq!(names, ["standby", "kill", "spawn"]);
    let (job, start) = (Job::new("spin").deadline(Duration::from_millis(50)), Instant::now());
    assert_has(workers.run::<()>(&job, &(LONG / 2)).unwrap_err(), "still running");
    workers.control().close().unwrap();
    eventually("the worker ends", || !is_running(last));
    assert!(start.elapsed() >= LONG / 2, "it ended before its kernel");
}

pub fn a_standby_takes_over_and_a_fallback_declares_itself() {
    let workers = builder().start(Policy::new().standbys(1)).unwrap();
    workers.control().settle(&patient()).unwrap();
    let outcome = workers.run_or(&Job::new("misbehave"), "fault", || ());
    assert_eq!(outcome.fell_back.unwrap().fault().unwrap().suspects[0].kernel, "work_put");
    assert_eq!(workers.run::<u64>(&Job::new("echo"), &7).unwrap(), 7);
    workers.control().settle(&patient()).unwrap();
    let counters = workers.control().counters();
    assert_eq!((counters.recoveries, counters.cold_starts, counters.standbys), (1, 0, 1));
}

pub fn a_kernel_that_polls_its_flag_saves_its_worker() {
    let workers = builder().start(Policy::new()).unwrap();
    let (first, job) = (pid(&workers), Job::new("cooperate").deadline(Duration::from_millis(200)));
    match workers.run::<()>(&job, &()) {
        Err(Failure::Blamed { error: Error::Timeout { work: Overdue::Stopped, .. }, .. }) => {}
        other => panic!("{other:?}"),
    }
    assert_eq!(pid(&workers), first);
}

pub fn durable_memory_is_shared_without_a_copy_and_outlives_the_worker() {
    let driver = Driver::simulated(&Default::default());
    let context = Context::new(&driver, Isolation::Private).unwrap();
    let weights = DurableBuffer::<u64>::new(&context, 2).unwrap();
    let (out, stream) = (DurableHost::<u64>::new(2).unwrap(), context.create_stream().unwrap());
    let writable = weights.attach(&context, Access::ReadWrite).unwrap();
    let sharing = Workers::builder("durable", &driver).share_host("out", &out);
    let sharing = sharing.share_buffer("weights", &weights, Access::ReadOnly);
    let workers = sharing.start(Policy::new()).unwrap();
    // Written after the worker has started, so no copy could have it.
    stream.write(&writable, &[5, 6]).unwrap();
    let copy = || (workers.run::<u64>(&Job::new("copy"), &()).unwrap(), out.to_vec());
    assert_eq!(copy(), (weights.address(), vec![5, 6]));
    assert!(workers.run::<()>(&Job::new("scribble"), &()).unwrap_err().is_blamed());
    assert_eq!((weights.is_suspect(), out.is_suspect()), (false, true));
    out.write(0, &[0, 0]).unwrap();
    assert_eq!(copy(), (weights.address(), vec![5, 6]));
}

pub fn be_a_busy_parent() {
    let workers = builder().start(Policy::new()).unwrap();
    println!("{}", pid(&workers));
    let _ = workers.run::<()>(&Job::new("misbehave"), "sleep");
}

pub fn workers_die_with_their_parent() {
    let mut command = harness::process_for("workers::be_a_busy_parent");
    let mut parent = command.stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(parent.stdout.take().unwrap()).lines().next().unwrap();
    let worker = line.unwrap().parse().unwrap();
    assert!(is_running(worker));
    parent.kill().unwrap();
    parent.wait().unwrap();
    eventually("the worker ends", || !is_running(worker));
}

pub fn a_program_that_offers_no_service_is_an_error() {
    let start = |builder: WorkersBuilder| builder.start(Policy::new()).unwrap_err();
    assert_has(start(builder().program("/no/such/program")), "check the path");
    assert_has(start(builder().program("true")), "offering the service \"kit\"");
    let silent = builder().program("sleep").args(["600"]).start_limit(Duration::from_millis(50));
    assert_has(start(silent), "did not start");
    assert_has(start(builder().env("RELIGHT_SIM_FAIL", "cuInit=803")), "call-operator");
    assert_no_children();
}
