//! Where candidates come from: files, or a template with planted bugs.

use relight::sim::{Progress, Sim};
use std::path::Path;

const TEMPLATE: &str = include_str!("scale.ptx");

/// A kernel's name, the bytes that it steps by for each value, and how far its loop advances.
type Variant = (&'static str, u32, u32);
const RIGHT: Variant = ("scale", 4, 1);
const WILD: Variant = ("scale_wild", 1 << 30, 1);
const ENDLESS: Variant = ("scale_endless", 4, 0);

pub struct Candidate {
    pub name: String,
    pub image: Vec<u8>,
    pub kernel: String,
    pub grid: u32,
    pub block: u32,
}

pub fn read(path: &Path, kernel: &str, grid: u32, block: u32) -> std::io::Result<Candidate> {
    let (name, image) = (path.display().to_string(), std::fs::read(path)?);
    Ok(Candidate { name, image, kernel: kernel.to_owned(), grid, block })
}

/// A hundred launch shapes, of which ten fault and two hang.
pub fn generate() -> Vec<Candidate> {
    let make = |number: u32| {
        let (kernel, bytes, step) = match number {
            _ if number % 10 == 7 => WILD,
            30 | 45 => ENDLESS,
            _ => RIGHT,
        };
        let ptx = TEMPLATE
            .replace("scale(", &format!("{kernel}("))
            .replace("%bytes, 4;", &format!("%bytes, {bytes};"))
            .replace("%step, 1;", &format!("%step, {step};"));
        let (grid, block) = (1 << (number / 10), 32 * (number % 10 + 1));
        let name = format!("{kernel}, {grid} blocks of {block}");
        Candidate { name, image: ptx.into(), kernel: kernel.to_owned(), grid, block }
    };
    (0..100).map(make).collect()
}

pub fn scale(input: &[u32], factor: u32) -> Vec<u32> {
    input.iter().zip(0..).map(|(value, at)| value.wrapping_mul(factor).wrapping_add(at)).collect()
}

pub fn install_twins(sim: &Sim) {
    for (name, bytes, step) in [RIGHT, WILD, ENDLESS] {
        sim.twin(name, &[8, 8, 4, 4], move |kernel| {
            let input = kernel.read(kernel.arg(1)?, kernel.arg::<u32>(3)? as usize)?;
            for (at, value) in (0..).zip(scale(&input, kernel.arg(2)?)) {
                kernel.store(kernel.arg::<u64>(0)? + at * u64::from(bytes), value)?;
            }
            Ok(if step == 0 { Progress::Running } else { Progress::Done })
        });
    }
}
