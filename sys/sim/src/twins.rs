//! Twins of the kernels that come with relight.

use crate::kernel::Kernel;
use crate::kernel::Progress::{Done, Running};
use crate::world::Machine;
use relight_sys::Code;
use std::time::Duration;

/// The kernels that would otherwise run for ever end by themselves after this long.
const LONGEST: Duration = Duration::from_secs(4);

pub(crate) fn install(machine: &mut Machine) {
    canary(machine);
    digest(machine);
    variables(machine);
    faults(machine);
    work(machine);
    cooperate(machine);
}

fn threads(kernel: &Kernel<'_>) -> u64 {
    u64::from(kernel.grid()[0]) * u64::from(kernel.block()[0])
}

fn canary(machine: &mut Machine) {
    let mix = |x: u32| {
        [(0x9E37_79B1, 15), (0x85EB_CA77, 13)].iter().fold(x, |x, &(factor, shift)| {
            let product = x.wrapping_mul(factor);
            product ^ product >> shift
        })
    };
    machine.twin("relight_canary", &[8, 4], move |kernel| {
        let nonce: u32 = kernel.arg(1)?;
        let each = (0..kernel.block()[0]).map(|thread| mix(nonce.wrapping_add(thread)));
        let (sum, count) = (each.fold(0, u32::wrapping_add), kernel.multiprocessors.max(1));
        let pair = |block| [mix(sum.wrapping_add(block)), block % count];
        let pairs: Vec<_> = (0..kernel.grid()[0]).map(pair).collect();
        kernel.write(kernel.arg(0)?, &pairs).map(|()| Done)
    });
    machine.twin("relight_trap", &[], |_| Err(Code::LAUNCH_FAILED));
}

fn digest(machine: &mut Machine) {
    let mix = |x: u64| {
        let steps = [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB), (31, 1)];
        steps.iter().fold(x, |x, &(shift, factor)| (x ^ x >> shift).wrapping_mul(factor))
    };
    machine.twin("relight_digest", &[8; 5], move |kernel| {
        let mut words = kernel.read::<u64>(kernel.arg(1)?, kernel.arg(2)?)?;
        let (head, tail): (u64, u64) = (kernel.arg(3)?, kernel.arg(4)?);
        words.first_mut().into_iter().for_each(|word| *word &= head);
        words.last_mut().into_iter().for_each(|word| *word &= tail);
        let term = |(place, word): (u64, u64)| {
            mix(place.wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_add(word))
        };
        let total =
            (1..).zip(words).map(term).fold(kernel.load(kernel.arg(0)?)?, u64::wrapping_add);
        kernel.store(kernel.arg(0)?, total).map(|()| Done)
    });
}

fn variables(machine: &mut Machine) {
    machine.twin("relight_variables", &[8; 5], |kernel| {
        let [start, copy, marks, count, mode] = [0, 1, 2, 3, 4].map(|at| kernel.arg::<u64>(at));
        let (start, copy, marks, count, mode) = (start?, copy?, marks?, count?, mode?);
        // All of a block is mapped, though only its variables are simulated.
        kernel.memory.borrowed.block_of(start).ok_or(Code::ILLEGAL_ADDRESS)?;
        let regions = kernel.memory.regions.range(start..start + count * 8);
        for (at, bytes) in regions.map(|(&at, it)| (at, it.bytes)).collect::<Vec<_>>() {
            let (copy, marks) = (copy + (at - start), marks + (at - start) / 8);
            let (mut values, mut saved) =
                (kernel.read::<u8>(at, bytes)?, kernel.read(copy, bytes)?);
            let mut changed = kernel.read::<u8>(marks, bytes.div_ceil(8))?;
            for ((value, saved), mark) in
                values.chunks_mut(8).zip(saved.chunks_mut(8)).zip(&mut changed)
            {
                match mode {
                    0 => *mark |= u8::from(value != saved),
                    2 if *mark != 0 => value.copy_from_slice(saved),
                    _ => *mark = 0,
                }
                saved.copy_from_slice(value);
            }
            kernel.write(at, &values).and(kernel.write(copy, &saved))?;
            kernel.write(marks, &changed)?;
        }
        Ok(Done)
    });
    machine.twin("heap_allocate", &[8], |kernel| {
        kernel.memory.has_heap = true;
        Ok(Done)
    });
}

fn faults(machine: &mut Machine) {
    machine.twin("fault_illegal_address", &[8, 8], |kernel| kernel.store(8, 8u64).map(|()| Done));
    machine.twin("fault_misaligned", &[8, 8], |kernel| {
        kernel.store(kernel.arg::<u64>(0)?.wrapping_add(1), 1u64).map(|()| Done)
    });
    machine.twin("fault_hang", &[8, 8], |kernel| {
        let (elapsed, limit) = (kernel.elapsed(), Duration::from_nanos(kernel.arg(1)?));
        kernel.store(kernel.arg(0)?, elapsed.as_nanos() as u64)?;
        Ok(if elapsed < limit.min(LONGEST) { Running } else { Done })
    });
    // The simulator has no stack, instructions or shared memory, so these give the measured code.
    for (name, code) in [
        ("fault_trap", Code::LAUNCH_FAILED),
        ("fault_assert", Code::ASSERT),
        ("fault_stack_overflow", Code::ILLEGAL_ADDRESS),
        ("fault_illegal_instruction", Code::ILLEGAL_INSTRUCTION),
        ("fault_invalid_pc", Code::INVALID_PC),
        ("fault_invalid_address_space", Code::INVALID_ADDRESS_SPACE),
        ("fault_shared_overrun", Code::ILLEGAL_ADDRESS),
    ] {
        machine.twin(name, &[8, 8], move |_| Err(code));
    }
}

fn work(machine: &mut Machine) {
    machine.twin("work_nothing", &[], |_| Ok(Done));
    machine.twin("work_put", &[8, 8], |kernel| {
        kernel.store(kernel.arg(0)?, kernel.arg::<u64>(1)?).map(|()| Done)
    });
    machine.twin("work_scale", &[8, 8, 4, 4], |kernel| {
        let (factor, count): (u32, u32) = (kernel.arg(2)?, kernel.arg(3)?);
        let input =
            kernel.read::<u32>(kernel.arg(1)?, threads(kernel).min(count.into()) as usize)?;
        let scaled =
            (0..).zip(input).map(|(at, value)| value.wrapping_mul(factor).wrapping_add(at));
        kernel.write(kernel.arg(0)?, &scaled.collect::<Vec<u32>>()).map(|()| Done)
    });
    machine.twin("work_checksum", &[8, 8, 8], |kernel| {
        let input = kernel.read::<u64>(kernel.arg(1)?, kernel.arg(2)?)?;
        let terms = (0..).zip(input).map(|(at, value): (u64, u64)| value.wrapping_mul(2 * at + 1));
        let total = terms.fold(kernel.load(kernel.arg(0)?)?, u64::wrapping_add);
        kernel.store(kernel.arg(0)?, total).map(|()| Done)
    });
    machine.twin("work_count", &[], |kernel| {
        let counter = kernel.global("work_counter")?;
        let count = kernel.load::<u32>(counter)?.wrapping_add(threads(kernel) as u32);
        kernel.store(counter, count).map(|()| Done)
    });
}

fn cooperate(machine: &mut Machine) {
    machine.twin("cooperate_squares", &[8, 8, 8, 4, 8], |kernel| {
        let (out, markers): (u64, u64) = (kernel.arg(1)?, kernel.arg(2)?);
        let (chunks, pause) = (u64::from(kernel.arg::<u32>(3)?), kernel.arg::<u64>(4)?);
        let due = (kernel.elapsed().as_nanos() as u64).checked_div(pause).unwrap_or(chunks);
        for chunk in 0..due.min(chunks) {
            kernel.store(out + chunk * 8, chunk * chunk)?;
            kernel.store(markers + chunk * 4, 1u32)?;
        }
        let is_stopped = kernel.load::<u32>(kernel.arg(0)?)? != 0 || kernel.elapsed() > LONGEST;
        Ok(if is_stopped || due >= chunks { Done } else { Running })
    });
}
