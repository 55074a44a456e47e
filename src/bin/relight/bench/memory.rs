//! Large copies, durable memory, and the ledger at scale.

use super::Bench;
use super::row::{Row, Samples, timed};
use crate::output::Fallible;
use relight::{Access, Context, DeviceBuffer, DurableBuffer, Isolation};
use std::cell::RefCell;

pub fn rows(bench: &Bench) -> Fallible<Vec<Row>> {
    let mut rows = copies(bench)?;
    rows.extend(ledger(bench)?);
    Ok(rows)
}

fn copies(bench: &Bench) -> Fallible<Vec<Row>> {
    let context = Context::new(&bench.driver, Isolation::Private)?;
    let (stream, bytes) = (context.create_stream()?, bench.size(1 << 30, 1 << 20));
    let (mut host, device) = (context.alloc_host::<u8>(bytes)?, context.alloc::<u8>(bytes)?);
    let (pinned, raw) = (host.as_mut_slice()?.as_mut_ptr(), stream.as_raw()?);
    let host = RefCell::new(host);
    let rate = |copy: &dyn Fn() -> relight::Result<()>| Ok(bytes as f64 / 1e9 / timed(copy)?);
    let raw_copy = |up: bool| {
        // SAFETY: both sides have this many bytes, and no slice of the host's is lent meanwhile.
        context.with_raw(|api| unsafe {
            match up {
                true => api.cuMemcpyHtoDAsync_v2(device.address(), pinned.cast(), bytes, raw),
                false => api.cuMemcpyDtoHAsync_v2(pinned.cast(), device.address(), bytes, raw),
            }?;
            api.cuStreamSynchronize(raw)
        })
    };
    let up = || stream.copy_to_device(&device, &host.borrow()).and_then(|()| stream.synchronize());
    let down =
        || stream.copy_to_host(&mut host.borrow_mut(), &device).and_then(|()| stream.synchronize());
    let count = 4 * bench.rounds;
    let mut rows = vec![
        Samples::interleave(count, || rate(&up), || rate(&|| raw_copy(true)))?
            .row("copy-1g-to-device", "GB/s", "raw driver calls")
            .ratio_at_least(0.97),
        Samples::interleave(count, || rate(&down), || rate(&|| raw_copy(false)))?
            .row("copy-1g-to-host", "GB/s", "raw driver calls")
            .ratio_at_least(0.97),
    ];

    // On a GPU too small for 8 GiB the row says how much it was.
    let pieces = (context.free_memory()? as usize / bytes * 3 / 4).clamp(1, 8);
    let durable = DurableBuffer::<u8>::new(&context, pieces * bytes)?;
    let attach = || {
        let (next, mut attached) = (Context::new(&bench.driver, Isolation::Private)?, None);
        Ok(timed(|| durable.attach(&next, Access::ReadOnly).map(|it| attached = Some(it)))? * 1e3)
    };
    let upload = || Ok(timed(|| (0..pieces).try_for_each(|_| raw_copy(true)))? * 1e3);
    let samples = Samples::interleave(bench.rounds, attach, upload)?;
    rows.push(
        samples.row(format!("durable-attach-{pieces}g"), "ms", "uploading it again").under(10.0),
    );
    Ok(rows)
}

fn ledger(bench: &Bench) -> Fallible<Vec<Row>> {
    let (many, batch) = (bench.size(100_000, 1000), bench.size(2000, 20));
    let holding = |count| -> Fallible<(Context, Vec<DeviceBuffer<u8>>)> {
        let context = Context::new(&bench.driver, Isolation::Private)?;
        let buffers = (0..count).map(|_| context.alloc(256)).collect::<Result<_, _>>()?;
        Ok((context, buffers))
    };
    let (large, small) = (holding(many)?, holding(many / 10)?);
    let cost = |context: &Context| {
        Ok(timed(|| (0..batch).try_for_each(|_| context.alloc::<u8>(256).map(drop)))? * 1e6
            / batch as f64)
    };
    let operation = Samples::interleave(
        bench.size(10 * bench.rounds, 2),
        || cost(&large.0),
        || cost(&small.0),
    )?;
    drop((large, small));
    let teardown = |count| {
        let (context, _buffers) = holding(count)?;
        let steps = context.close()?.steps;
        let freeing = steps.iter().find(|step| step.name == "free").ok_or("nothing was freed")?;
        Ok(freeing.time.as_secs_f64() * 1e6 / count as f64)
    };
    let teardown = Samples::interleave(bench.rounds, || teardown(many), || teardown(many / 10))?;
    let raw = |count| raw_frees(bench, count);
    let raw = Samples::interleave(bench.rounds, || raw(many), || raw(many / 10))?;
    Ok(vec![
        operation.row("ledger-100k-alloc-free", "us", "10,000 live objects").ratio_at_most(1.2),
        teardown
            .row("ledger-100k-teardown", "us an object", "10,000 live objects")
            .ratio_at_most(1.2),
        raw.row("raw-100k-frees", "us an object", "10,000 live objects"),
    ])
}

/// What the driver itself takes for each free, with no ledger and none of a private copy's hooks.
fn raw_frees(bench: &Bench, count: usize) -> Fallible<f64> {
    let (context, mut addresses) =
        (Context::new(&bench.driver, Isolation::Shared)?, vec![0; count]);
    // SAFETY: each pointer is to a live integer, and each allocation is freed once.
    let seconds = unsafe {
        context
            .with_raw(|api| addresses.iter_mut().try_for_each(|at| api.cuMemAlloc_v2(at, 256)))?;
        timed(|| context.with_raw(|api| addresses.iter().try_for_each(|&at| api.cuMemFree_v2(at))))?
    };
    Ok(seconds * 1e6 / count as f64)
}
