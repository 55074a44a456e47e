//! `relight bench`: each row is ours against a baseline, interleaved in one run.

#[allow(unsafe_code)]
mod calls;
mod drop_in;
mod faults;
#[allow(unsafe_code)]
mod memory;
mod plan;
mod readers;
#[allow(unsafe_code)]
pub mod restart;
mod row;
mod server;
#[allow(unsafe_code)]
mod stopping;
#[allow(unsafe_code)]
pub mod under_drop_in;

use crate::output::{self, Fallible, Machine, note, say, spelling};
use crate::{child, rig};
use clap::ValueEnum;
use plan::Bench;
use row::Row;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Group {
    /// Launches, waits, allocations, health and jobs
    Calls,
    /// Pinned copies, durable memory and the ledger
    Memory,
    /// From a fault to the next verified result
    Recovery,
    /// Jobs a second when some of them fault
    Throughput,
    /// Killing a kernel at its deadline
    Stopping,
    /// What the drop-in costs, and how soon it recovers
    DropIn,
    /// A bad request among busy clients, a storm of faults, and awaited jobs
    Server,
}

#[derive(clap::Args)]
pub struct Options {
    /// Use the simulated driver, whose times mean nothing
    #[arg(long)]
    sim: bool,
    /// Only this group of rows; can be repeated
    #[arg(long = "only", value_name = "GROUP")]
    groups: Vec<Group>,
    /// How many times to go round; each round of recovery causes 8 faults
    #[arg(long, default_value_t = 5, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// Print the table as Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

#[derive(serde::Serialize)]
struct Report {
    #[serde(flatten)]
    machine: Machine,
    rows: Vec<Row>,
}

pub fn run(options: &Options, json: bool) -> Fallible<bool> {
    let driver = rig::driver(options.sim)?;
    let machine = Machine::of(&driver)?;
    let rounds = if machine.simulated { 1 } else { options.rounds as usize };
    let bench = Bench { driver, sim: options.sim, rounds };
    // Memory and calls come last: they start the shared copy, which holds the GPU open from then on and so
    // would flatter every later start.
    let mut groups = vec![
        Group::Recovery,
        Group::Throughput,
        Group::Server,
        Group::Stopping,
        Group::DropIn,
        Group::Memory,
        Group::Calls,
    ];
    groups.retain(|group| options.groups.is_empty() || options.groups.contains(group));
    if options.groups.is_empty()
        && let Err(error) = child::under_drop_in(options.sim)
    {
        note(format_args!("The drop-in's rows are left out: {error}"));
        groups.retain(|&group| group != Group::DropIn);
    }
    let count = |group, count| usize::from(groups.contains(&group)) * count;
    let faults = count(Group::Recovery, faults::PER_ROUND * rounds)
        + count(Group::Throughput, faults::IN_THROUGHPUT)
        + count(Group::Server, server::faults(rounds))
        + count(Group::DropIn, drop_in::faults(rounds));
    let kills = count(Group::Stopping, stopping::PER_ROUND * rounds)
        + count(Group::Server, server::KILLS_PER_ROUND * rounds);
    if !machine.simulated && faults + kills > 0 {
        note(format_args!(
            "This will cause {faults} kernel faults and {kills} kills on {machine}."
        ));
    }
    let (bar, mut rows) = (output::progress(groups.len() as u64), Vec::new());
    for group in groups {
        bar.set_message(spelling(&group));
        rows.extend(match group {
            Group::Calls => calls::rows(&bench),
            Group::Memory => memory::rows(&bench),
            Group::Recovery => faults::recovery(&bench),
            Group::Throughput => faults::throughput(&bench),
            Group::DropIn => drop_in::rows(&bench),
            Group::Server => server::rows(&bench),
            Group::Stopping => stopping::rows(&bench),
        }?);
        bar.inc(1);
    }
    bar.finish_and_clear();
    if machine.simulated {
        rows.iter_mut().for_each(|row| row.met = None);
    }
    if json {
        output::json(&Report { machine, rows });
    } else {
        say(format_args!("Medians, with the 99th percentile in brackets. On {machine}.\n"));
        let table: Vec<_> =
            [Row::heading()].into_iter().chain(rows.iter().map(Row::cells)).collect();
        output::table(&table, options.markdown);
    }
    Ok(true)
}
