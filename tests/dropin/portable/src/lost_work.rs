//! Who is told of lost work, and who is not.

use support::common::LONG;
use support::cuda::*;

/// A stream whose work is lost, with an event behind that work and the word that it was to write.
#[derive(Clone, Copy)]
struct Lost {
    kit: Kit,
    stream: usize,
    event: usize,
    word: usize,
}

impl Lost {
    fn queue(kit: Kit, stream: usize) -> Lost {
        let lost = Lost { kit, stream, event: made!(cuEventCreate(0)), word: kit.cell + 8 };
        kit.spin(stream, LONG);
        launch(kit.put, stream, &[lost.word, 7]);
        cu!(cuEventRecord(lost.event, stream));
        lost
    }
}

fn kill_and_recover() {
    drop_in().kill().unwrap();
    recover();
}

extern "C" fn nothing(_: usize) {}

/// Every way to learn that the work is done.
const QUESTIONS: [fn(Lost) -> u32; 10] = [
    |it| code!(cuStreamSynchronize(it.stream)),
    |it| code!(cuStreamQuery(it.stream)),
    |_| code!(cuCtxSynchronize()),
    |it| code!(cuEventSynchronize(it.event)),
    |it| code!(cuEventQuery(it.event)),
    |it| code!(cuEventElapsedTime(&mut 0f32, it.event, it.event)),
    |it| code!(cuStreamWaitEvent(0, it.event, 0)),
    |it| code!(cuMemcpyDtoHAsync_v2(&mut 0usize, it.word, 8, it.stream)),
    |it| code!(cuLaunchHostFunc(it.stream, nothing as *const () as usize, 0)),
    |it| {
        let later = made!(cuEventCreate(0));
        cu!(cuEventRecord(later, it.stream));
        code!(cuEventSynchronize(later))
    },
];

pub fn every_question_fails_once_for_its_author_and_for_others() {
    let (context, kit) = (primary(), Kit::new());
    let askers = QUESTIONS.map(|_| Worker::new(context));
    let authors = QUESTIONS.map(|_| Worker::new(context));
    let queue = move || Lost::queue(kit, made!(cuStreamCreate(1)));
    let (own, theirs) = (queue(), authors.each_ref().map(|author| author.run(queue)));
    kill_and_recover();
    for (at, ask) in QUESTIONS.into_iter().enumerate() {
        let twice = |lost| move || [ask(lost), ask(lost)].map(|code| code % 600);
        assert_eq!(askers[at].run(twice(own)), [102, 0], "another thread asks question {at}");
        assert_eq!(authors[at].run(twice(theirs[at])), [102, 0], "the author asks question {at}");
    }
}

pub fn later_work_or_a_destroyed_stream_hides_nothing() {
    let (context, kit) = (primary(), Kit::new());
    let [on_default, on_destroyed, reader] = [(); 3].map(|()| Worker::new(context));
    kit.assert_works();
    let lost = on_default.run(move || Lost::queue(kit, 0));
    on_destroyed
        .run(move || cu!(cuStreamDestroy_v2(Lost::queue(kit, made!(cuStreamCreate(1))).stream)));
    kill_and_recover();
    let add_and_wait = move || {
        launch(lost.kit.put, 0, &[lost.kit.cell, 1]);
        code!(cuStreamSynchronize(0))
    };
    assert_eq!(reader.run(add_and_wait), 702, "the author has yet to hear of it");
    assert_eq!(on_default.run(add_and_wait), 702);
    assert_eq!(on_destroyed.run(|| code!(cuCtxSynchronize())), 702);
}

pub fn a_thread_that_depends_on_none_of_it_is_not_told() {
    let (context, kit) = (primary(), Kit::new());
    let (own, bystander) = (Kit::new(), Worker::new(context));
    let helper = Worker::named("pt_autograd_0", context);
    bystander.run(move || own.assert_works());
    helper.run(move || Lost::queue(kit, 0));
    kill_and_recover();
    bystander.run(move || own.assert_works());
    kit.assert_works();
    helper.run(move || kit.assert_works());
    Worker::new(context).run(|| cu!(cuCtxSynchronize()));
}

pub fn a_frameworks_watchdog_gets_no_error_before_or_after_the_recovery() {
    let (context, kit) = (primary(), Kit::new());
    let watchdog = Worker::named("pt_nccl_watchdg", context);
    let lost = Lost::queue(kit, 0);
    let query = move || code!(cuEventQuery(lost.event));
    drop_in().kill().unwrap();
    assert_eq!([watchdog.run(query), query()], [600, 702]);
    recover();
    assert_eq!([watchdog.run(query), Worker::new(context).run(query)], [0, 702]);
}

pub fn a_wait_for_an_event_is_lost_only_with_the_work_before_that() {
    let (context, kit) = (primary(), Kit::new());
    let [on_finished, on_lost, on_destroyed] = [(); 3].map(|()| Worker::new(context));
    let wait_for = |event: usize| {
        move || {
            let stream = made!(cuStreamCreate(1));
            cu!(cuStreamWaitEvent(stream, event, 0));
        }
    };
    let (stream, event) = (made!(cuStreamCreate(1)), made!(cuEventCreate(0)));
    launch(kit.put, stream, &[kit.cell, 1]);
    cu!(cuEventRecord(event, stream));
    on_finished.run(wait_for(event));
    cu!(cuStreamSynchronize(stream));
    let [lost, destroyed] = [(); 2].map(|()| Lost::queue(kit, made!(cuStreamCreate(1))));
    on_lost.run(wait_for(lost.event));
    on_destroyed.run(wait_for(destroyed.event));
    cu!(cuStreamDestroy_v2(destroyed.stream));
    kill_and_recover();
    let ask = move || code!(cuStreamSynchronize(stream));
    assert_eq!([on_finished, on_lost, on_destroyed].map(|it| it.run(ask)), [0, 702, 702]);
}

/// JAX reads results on threads and streams of its own, and gives up after one error.
pub fn a_kernel_without_arguments_spoils_only_variables() {
    let (context, kit) = (primary(), Kit::new());
    let count = made!(cuModuleGetFunction(kit.module, c"work_count"));
    let variable = made!(cuModuleGetGlobal_v2(0, kit.module, c"work_counter"));
    let [first, second] = [(); 2].map(|()| Worker::new(context));
    let read = |from: usize| move || code!(cuMemcpyDtoH_v2(&mut 0u32, from, 4));
    cu!(cuLaunchKernel(count, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0));
    kill_and_recover();
    assert_eq!([first.run(read(kit.cell)), second.run(read(variable))], [0, 702]);
}
