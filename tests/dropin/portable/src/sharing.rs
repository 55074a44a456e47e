//! Memory and events that two processes share.

use relight::Code;
use relight::dropin::Options;
use relight_sys::drop_in_types::CUipcMemHandle;
use relight_sys::types::*;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;
use support::cuda::*;
use support::harness::skip;

const IS_PEER: &str = "RELIGHT_TEST_PEER";
const PAGE: usize = 2 << 20;
const FOR_OTHER_PROCESSES: usize = 6;
const LOST: usize = Code::ILLEGAL_STATE.0 as usize;

/// An IPC handle.
type Handle = [usize; 8];

/// The code, and the address or the event.
fn open(function: &str, handle: Handle) -> [usize; 2] {
    type Open = extern "C" fn(&mut usize, CUipcMemHandle, u32) -> u32;
    // SAFETY: both functions take these arguments, or the first two, and a handle is any 64 bytes.
    let (open, handle) = unsafe {
        (
            std::mem::transmute::<usize, Open>(address_of(function)),
            std::mem::transmute::<Handle, CUipcMemHandle>(handle),
        )
    };
    let mut made = 0;
    [open(&mut made, handle, 1) as usize, made]
}

fn share_memory(address: usize) -> Handle {
    let mut handle = Handle::default();
    cu!(cuIpcGetMemHandle(&mut handle, address));
    handle
}

fn share_event(event: usize) -> Handle {
    let mut handle = Handle::default();
    cu!(cuIpcGetEventHandle(&mut handle, event));
    handle
}

/// What the other process does for one line.
fn obey(kit: Kit, verb: &str, given: &[usize]) -> Vec<usize> {
    let code = match (verb, given) {
        ("open", _) => return open("cuIpcOpenMemHandle_v2", given.try_into().unwrap()).into(),
        ("open_event", _) => return open("cuIpcOpenEventHandle", given.try_into().unwrap()).into(),
        ("share", &[value]) => {
            write(kit.cell, value);
            return share_memory(kit.cell).into();
        }
        ("read", &[address]) => return vec![read(address)],
        ("put", &[address, value]) => {
            try_launch(kit.put, 0, &[address, value]) | code!(cuCtxSynchronize())
        }
        ("close", &[address]) => code!(cuIpcCloseMemHandle(address)),
        ("query", &[event]) => code!(cuEventQuery(event)),
        ("wait", &[event]) => code!(cuEventSynchronize(event)),
        ("wait_in_stream", &[event]) => code!(cuStreamWaitEvent(0, event, 0)),
        ("spin_and_record", &[event]) => {
            kit.spin(0, Duration::from_secs(3));
            code!(cuEventRecord(event, 0))
        }
        ("fault_and_recover", _) => {
            kit.fault();
            recover();
            0
        }
        _ => panic!("{verb} {given:?}"),
    };
    vec![code as usize]
}

/// This test once more, in a process that does as it is told.
struct Peer(Child, Lines<BufReader<ChildStdout>>);

fn words(text: &str) -> Vec<usize> {
    text.split_whitespace().map(|word| word.parse().unwrap()).collect()
}

fn line(words: &[usize]) -> String {
    words.iter().map(|word| format!(" {word}")).collect()
}

impl Peer {
    /// It must be the first thing that a test does.
    fn start() -> Peer {
        if std::env::var_os(IS_PEER).is_some() {
            let kit = Kit::in_primary();
            for request in std::io::stdin().lines().map(Result::unwrap) {
                let (verb, given) = request.split_once(':').unwrap();
                println!("{}", line(&obey(kit, verb, &words(given))));
            }
            std::process::exit(0);
        }
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env(IS_PEER, "1").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines();
        Peer(child, answers)
    }

    fn ask(&mut self, verb: &str, given: &[usize]) -> Vec<usize> {
        writeln!(self.0.stdin.as_ref().unwrap(), "{verb}:{}", line(given)).unwrap();
        words(&self.1.next().unwrap().unwrap())
    }

    #[track_caller]
    fn open(&mut self, verb: &str, handle: Handle) -> usize {
        let answer = self.ask(verb, &handle);
        assert_eq!(answer[0], 0);
        answer[1]
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.0.kill().and(self.0.wait()).unwrap();
    }
}

pub fn either_process_recovers_and_both_go_on_with_the_same_memory() {
    let (mut peer, kit) = (Peer::start(), Kit::in_primary());
    for ours in [made!(cuMemAlloc_v2(64)), made!(cuMemAlloc_v2(3 * PAGE))] {
        write(ours + 8, 1);
        let theirs = peer.open("open", share_memory(ours + 16));
        assert_eq!(peer.ask("read", &[theirs + 8]), [1]);
        kit.fault();
        assert_eq!(peer.ask("put", &[theirs, 2]), [0]);
        recover();
        assert_eq!(read(ours), 2);
        peer.ask("fault_and_recover", &[]);
        write(ours, 3);
        cu!(cuCtxSynchronize());
        assert_eq!(peer.ask("read", &[theirs]), [3]);
        assert_eq!(peer.open("open", share_memory(ours)), theirs);
        assert_eq!([(); 3].map(|()| peer.ask("close", &[theirs])[0]), [0, 0, 1]);
    }
}

pub fn a_handle_that_cannot_be_opened_gives_an_error() {
    let (mut peer, kit) = (Peer::start(), Kit::in_primary());
    let open_memory = |handle| open("cuIpcOpenMemHandle_v2", handle);
    let freed = made!(cuMemAlloc_v2(64));
    let stale = share_memory(freed);
    cu!(cuMemFree_v2(freed));
    assert_eq!(made!(cuMemAlloc_v2(64)), freed);
    assert_eq!(peer.ask("open", &stale), [400, 0]);
    assert_eq!([share_memory(kit.cell), [0; 8]].map(open_memory), [[201, 0], [1, 0]]);
    assert_eq!(code!(cuIpcGetMemHandle(&mut Handle::default(), made!(cuMemAllocHost_v2(8)))), 1);

    let handle: Handle = peer.ask("share", &[5]).try_into().unwrap();
    let [code, theirs] = open_memory(handle);
    assert_eq!((code, code!(cuMemFree_v2(theirs))), (0, 1));
    drop(peer);
    assert_eq!((open_memory(handle), read(theirs)), ([400, 0], 5));
}

pub fn another_user_cannot_open_a_handle() {
    let (mut peer, kit) = (Peer::start(), Kit::in_primary());
    let handle = share_memory(kit.cell);
    let theirs: Handle = peer.ask("share", &[5]).try_into().unwrap();
    // SAFETY: it takes a plain number.
    if unsafe { libc::seteuid(65534) } != 0 {
        skip("only root can become another user");
    }
    assert_eq!(open("cuIpcOpenMemHandle_v2", theirs), [400, 0]);
    assert_eq!(peer.ask("open", &handle), [400, 0]);
}

pub fn an_event_tells_another_process_what_finished_and_what_was_lost() {
    let (mut peer, kit) = (Peer::start(), Kit::in_primary());
    let event = made!(cuEventCreate(FOR_OTHER_PROCESSES));
    let cell = peer.open("open", share_memory(kit.cell));
    let produce = |value: usize| {
        kit.spin(0, Duration::from_millis(50));
        launch(kit.put, 0, &[kit.cell + 8, value]);
        cu!(cuEventRecord(event, 0));
    };
    // The simulator runs work only while somebody calls it.
    let worker = Worker::new(primary());
    let consume = |peer: &mut Peer, theirs: usize| {
        std::thread::scope(|scope| {
            scope.spawn(|| worker.run(|| while code!(cuCtxSynchronize()) == 702 {}));
            assert_eq!(peer.ask("wait_in_stream", &[theirs]), [0]);
            peer.ask("read", &[cell + 8])[0]
        })
    };
    produce(1);
    let theirs = peer.open("open_event", share_event(event));
    assert_eq!(consume(&mut peer, theirs), 1);

    kit.spin(0, Duration::from_secs(3));
    cu!(cuEventRecord(event, 0));
    assert_eq!(peer.ask("query", &[theirs]), [600]);
    drop_in().kill().unwrap();
    recover();
    let questions = ["query", "wait", "wait_in_stream"];
    assert_eq!(questions.map(|verb| peer.ask(verb, &[theirs])[0]), [LOST; 3]);

    peer.ask("fault_and_recover", &[]);
    produce(2);
    assert_eq!(consume(&mut peer, theirs), 2);

    assert_eq!(peer.ask("spin_and_record", &[theirs]), [0]);
    assert_eq!(code!(cuEventQuery(event)), 600);
    drop(peer);
    assert_eq!(code!(cuEventSynchronize(event)) as usize, LOST);
    kit.assert_works();
}

pub fn virtual_memory_is_exported_and_imported_through_recoveries() {
    let kit = Kit::in_primary();
    let location = CUmemLocation { type_: CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };
    let properties =
        CUmemAllocationProp { type_: 1, requestedHandleTypes: 1, location, ..Default::default() };
    let map = |handle: usize| {
        let start = made!(cuMemAddressReserve(PAGE, 0, 0, 0));
        cu!(cuMemMap(start, PAGE, 0, handle, 0));
        cu!(cuMemSetAccess(start, PAGE, &CUmemAccessDesc { location, flags: 3 }, 1));
        start
    };
    let mut handle = made!(cuMemCreate(PAGE, &properties, 0));
    let mut views = vec![map(handle)];
    for value in 1..4 {
        let descriptor = made!(cuMemExportToShareableHandle(handle, 1, 0));
        cu!(cuMemRelease(handle));
        handle = made!(cuMemImportFromShareableHandle(descriptor, 1));
        // SAFETY: the descriptor is this test's.
        assert_eq!(unsafe { libc::close(descriptor as i32) }, 0);
        views.push(map(handle));
        recover_with(Options::default().force());
        launch(kit.put, 0, &[views[0], value]);
        assert!(views.iter().all(|&view| read(view) == value));
    }
}
