//! What this process holds, and the soak that checks that it stays the same.

use crate::common::{assert_works, eventually};
use relight::{Context, Driver, Isolation};
use std::path::PathBuf;

#[derive(Debug)]
pub struct Footprint {
    /// What each descriptor leads to.
    pub descriptors: Vec<PathBuf>,
    pub threads: i64,
    pub address_kib: i64,
    pub resident_kib: i64,
}

impl Footprint {
    pub fn now() -> Footprint {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let field = |name| {
            let rest = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            rest.split_whitespace().next().unwrap().parse().unwrap()
        };
        let links = std::fs::read_dir("/proc/self/fd").unwrap();
        Footprint {
            descriptors: links.filter_map(|link| link.ok()?.path().read_link().ok()).collect(),
            threads: field("Threads:"),
            address_kib: field("VmSize:"),
            resident_kib: field("VmRSS:"),
        }
    }

    /// A joined thread can be counted for a moment longer.
    #[track_caller]
    pub fn assert_back(&self) {
        eventually("the threads end", || Footprint::now().threads == self.threads);
        assert_eq!(Footprint::now().descriptors, self.descriptors);
    }

    /// Checks that memory has grown by less than 16 MiB, and says by how much.
    #[track_caller]
    pub fn assert_flat(&self) -> String {
        let now = Footprint::now();
        let (addresses, resident) =
            (now.address_kib - self.address_kib, now.resident_kib - self.resident_kib);
        let growth = format!("address space {addresses:+} KiB, resident {resident:+} KiB");
        assert!(addresses.max(resident) < 16 << 10, "{growth}");
        growth
    }
}

/// The descriptors and mappings of the GPU's devices. The simulator's is /dev/zero.
pub fn open_devices() -> Vec<String> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let links = Footprint::now().descriptors.into_iter().map(|path| path.display().to_string());
    let is_device = |name: &String| name.contains("/dev/nvidia") || name.contains("/dev/zero");
    links.chain(maps.lines().map(str::to_owned)).filter(is_device).collect()
}

/// Retires and replaces a healthy copy, with a job in each.
pub fn cycle(context: &Context, cycles: usize) {
    for _ in 0..cycles {
        assert_works(context);
        assert_eq!(context.renew().unwrap().teardown.unwrap().leaked, [""; 0]);
    }
}

/// Runs 1,000 cycles, the last 990 of them through `surround`, and says how memory grew.
pub fn soak(driver: &Driver, surround: impl Fn(&dyn Fn())) -> String {
    let empty = Footprint::now();
    let context = Context::new(driver, Isolation::Private).unwrap();
    let (first, free) = (Footprint::now(), context.free_memory().unwrap());
    surround(&|| cycle(&context, 10));
    let tenth = Footprint::now();
    surround(&|| cycle(&context, 990));
    let growth = tenth.assert_flat();
    eventually("the threads end", || Footprint::now().threads == first.threads);
    assert_eq!(Footprint::now().descriptors.len(), first.descriptors.len());
    assert_eq!(context.free_memory().unwrap(), free);
    drop(context);
    empty.assert_back();
    assert_eq!(open_devices(), [""; 0]);
    growth
}
