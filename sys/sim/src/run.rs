//! Running what is queued. Nothing runs until some call looks, so faults are reported late.

use crate::calls::Call;
use crate::handles::Id;
use crate::kernel::{Kernel, Launch, Progress};
use crate::memory::{READ, WRITE};
use crate::profile::Profile;
use crate::world::{Operation, Thing};
use relight_sys::Code;
use relight_sys::types::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use std::mem::transmute;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

const WATCHDOG: Duration = Duration::from_millis(100);

/// Other tests' output stays clean: it prints only into a stream without a file, which is the
/// drop-in's, or if `RELIGHT_SIM_PRINT` is set.
#[cfg(target_os = "linux")]
fn print_error(text: &str) {
    unsafe extern "C" {
        static stderr: *mut libc::FILE;
    }
    // SAFETY: the text has this length, and the stream is the C library's.
    unsafe {
        if libc::fileno(stderr) < 0 || std::env::var_os("RELIGHT_SIM_PRINT").is_some() {
            libc::fwrite(text.as_ptr().cast(), 1, text.len(), stderr);
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn print_error(_: &str) {}

impl Call<'_> {
    /// Takes every stream as far as it can go.
    pub fn advance(&mut self) {
        loop {
            let streams = self.copy.streams.iter().filter(|(_, stream)| !stream.queue.is_empty());
            let busy: Vec<Id> = streams.map(|(&id, _)| id).collect();
            if busy.into_iter().filter(|&id| self.advance_stream(id)).count() == 0 {
                break;
            }
        }
        self.copy.streams.retain(|&id, stream| {
            let is_gone = stream.is_destroyed && stream.queue.is_empty();
            if is_gone {
                self.copy.handles.free(id);
            }
            !is_gone
        });
    }

    /// Returns whether anything finished.
    fn advance_stream(&mut self, id: Id) -> bool {
        let mut has_moved = false;
        while let Some(stream) = self.copy.streams.get_mut(&id)
            && let Some(mut operation) = stream.queue.pop_front()
        {
            let context = stream.context;
            match self.perform(&mut operation) {
                Ok(Progress::Done) => has_moved = true,
                Ok(Progress::Running) => {
                    self.copy.streams.entry(id).or_default().queue.push_front(operation);
                    break;
                }
                Err(code) => self.fault(context, code),
            }
        }
        has_moved
    }

    fn perform(&mut self, operation: &mut Operation) -> Result<Progress, Code> {
        let memory = &mut self.copy.memory;
        match operation {
            Operation::Kernel(launch) => return self.run_kernel(launch),
            Operation::Copy { to, from, bytes } => {
                let (to, from) =
                    (memory.locate(*to, *bytes, WRITE)?, memory.locate(*from, *bytes, READ)?);
                // SAFETY: both were located with this length.
                unsafe { to.copy_from(from, *bytes) };
            }
            Operation::CopyRows { to, from, width, height } => {
                for row in 0..*height {
                    let start = |(first, pitch): (Id, usize)| first + (row * pitch) as Id;
                    let (to, from) = (start(*to), start(*from));
                    self.perform(&mut Operation::Copy { to, from, bytes: *width })?;
                }
            }
            Operation::Fill { to, pattern, stride, count } => {
                let to = memory.locate(*to, *stride * (*count - 1) + pattern.len(), WRITE)?;
                // SAFETY: the last element ends at the length that was located.
                unsafe {
                    match (&**pattern, *stride) {
                        (&[byte], 1) => to.write_bytes(byte, *count),
                        _ => (0..*count).for_each(|at| {
                            to.add(at * *stride).copy_from(pattern.as_ptr(), pattern.len())
                        }),
                    }
                }
            }
            Operation::Record(event, number) => {
                if let Some((_, Thing::Event { pending, reached })) =
                    self.copy.things.get_mut(event)
                    && *pending == Some(*number)
                {
                    (*pending, *reached) = (None, Some(Instant::now()));
                }
            }
            Operation::Await(awaited) => {
                let records = |it: &Operation| matches!(*it, Operation::Record(_, it) if Some(it) == *awaited);
                if self.copy.streams.values().any(|stream| stream.queue.iter().any(records)) {
                    return Ok(Progress::Running);
                }
            }
            Operation::Callback { function, data, stream } => {
                type WithCode = extern "C" fn(usize, Code, usize);
                // SAFETY: the program queued a function of this type.
                unsafe {
                    match *stream {
                        Some(stream) => {
                            transmute::<usize, WithCode>(*function)(stream, Code::SUCCESS, *data)
                        }
                        None => transmute::<usize, extern "C" fn(usize)>(*function)(*data),
                    }
                }
            }
            Operation::GraphMemory(..) | Operation::Conditional { .. } => {}
            Operation::Free(address) => self.release_region(*address),
        }
        Ok(Progress::Done)
    }

    fn run_kernel(&mut self, launch: &mut Launch) -> Result<Progress, Code> {
        if !self.copy.things.contains_key(&launch.function) {
            return Err(self.misuse("a kernel's module was unloaded under it"));
        }
        let started = *launch.started.get_or_insert_with(Instant::now);
        let mut kernel = Kernel {
            launch,
            memory: &mut self.copy.memory,
            multiprocessors: self.machine.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
                as u32,
            stores_garbage: self.machine.stores_garbage,
        };
        let Ok(progress) = catch_unwind(AssertUnwindSafe(|| (launch.twin.run)(&mut kernel))) else {
            self.machine.violation("a kernel's twin panicked".into());
            return Err(Code::LAUNCH_FAILED);
        };
        let has_watchdog = matches!(self.machine.profile, Profile::Watchdog { .. });
        match progress {
            Ok(Progress::Running) if has_watchdog && started.elapsed() > WATCHDOG => {
                Err(Code::LAUNCH_TIMEOUT)
            }
            Err(Code::ASSERT) if self.machine.borrows_addresses => {
                self.print_assertion(launch);
                Err(Code::ASSERT)
            }
            progress => progress,
        }
    }

    /// As libcuda does, it prints a line for each thread to the C library's standard error.
    fn print_assertion(&self, launch: &Launch) {
        let mut twins = self.machine.twins.iter();
        let Some((name, _)) = twins.find(|it| Arc::ptr_eq(it.1, &launch.twin)) else { return };
        for thread in 0..launch.block[0] {
            print_error(&format!(
                "simulated.cu:1: {name}: block: [0,0,0], thread: [{thread},0,0] Assertion \
                 `deliberate` failed.\n"
            ));
        }
    }

    fn fault(&mut self, context: Id, code: Code) {
        self.log(&format!("a kernel faulted with {code}"));
        let is_contagious = self.machine.profile == Profile::Driver580;
        match self.machine.profile {
            Profile::Driver580 => self.copy.poison = Some(code),
            Profile::Watchdog { attempts, .. } if code == Code::LAUNCH_TIMEOUT => {
                self.machine.unavailable_for = attempts;
            }
            Profile::Garbage => self.machine.stores_garbage = true,
            _ => {}
        }
        if let Some(context) = self.copy.contexts.get(&context).filter(|_| self.machine.has_mps()) {
            self.machine.mps.faults.push((context.device, code));
        }
        self.copy.contexts.entry(context).and_modify(|context| context.poison = Some(code));
        let hit =
            self.copy.streams.values_mut().filter(|it| is_contagious || it.context == context);
        hit.for_each(|stream| stream.queue.clear());
    }
}
