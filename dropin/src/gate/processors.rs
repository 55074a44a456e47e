//! Waiting until each other thread of the process has had its turn on a processor.

use std::io::Read;
use std::time::{Duration, Instant};

/// Far more than any function of the driver's runs without touching its own data.
const TURN: Duration = Duration::from_micros(500);

/// How long all threads get where the system does not tell what they do.
const BLIND_WAIT: Duration = Duration::from_millis(20);

/// Whether the thread runs, waits for a processor, or is in a wait that no signal ends.
fn is_running(thread: i32) -> bool {
    let mut status = [0; 64];
    let file = std::fs::File::open(format!("/proc/self/task/{thread}/stat"));
    let length = file.and_then(|mut file| file.read(&mut status)).unwrap_or(0);
    // The state follows the name, which is in brackets and may hold any byte.
    let after_name = status[..length].rsplit(|&byte| byte == b')').next();
    matches!(after_name, Some([b' ', b'R' | b'D', ..]))
}

fn time_used(thread: i32) -> Option<Duration> {
    // The number of a thread's clock, as `pthread_getcpuclockid` makes it.
    let clock = !thread << 3 | 6;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live value.
    let is_known = unsafe { libc::clock_gettime(clock, &mut time) } == 0;
    is_known.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Returns once each other thread has been seen asleep, or has run for a turn. Returns false if
/// that is not so by `deadline`, or once the wait `is_pointless`.
pub fn await_turns(deadline: Instant, is_pointless: impl Fn() -> bool) -> bool {
    // SAFETY: `gettid` has no preconditions.
    let own = unsafe { libc::syscall(libc::SYS_gettid) } as i32;
    // One that ran may have woken one that had been seen asleep, so then there is a second round.
    for _ in 0..2 {
        let Ok(folder) = std::fs::read_dir("/proc/self/task") else {
            std::thread::sleep(BLIND_WAIT);
            return true;
        };
        let threads = folder.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
        let running = threads.filter(|&thread| thread != own && is_running(thread));
        let mut running: Vec<_> = running.map(|thread| (thread, time_used(thread))).collect();
        if running.is_empty() {
            break;
        }
        let start = Instant::now();
        while !running.is_empty() {
            if Instant::now() > deadline || is_pointless() {
                return false;
            }
            std::thread::sleep(TURN / 2);
            running.retain(|&(thread, before)| {
                let used =
                    time_used(thread).zip(before).map(|(now, then)| now.saturating_sub(then));
                is_running(thread) && used.map_or(start.elapsed() < BLIND_WAIT, |it| it < TURN)
            });
        }
    }
    true
}
