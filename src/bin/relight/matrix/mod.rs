//! `relight matrix`: every recipe after every kind of fault, each pair in a process of its own.

#[allow(unsafe_code)]
pub mod cell;

use crate::output::{self, Fallible, Machine, note, say, spelling};
use crate::{child, rig};
use cell::{Recipe, Row, Trouble};
use clap::ValueEnum;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Options {
    /// Use the simulated driver
    #[arg(long)]
    sim: bool,
    /// Only this kind of fault; can be repeated
    #[arg(long = "fault", value_name = "KIND")]
    faults: Vec<Trouble>,
    /// Only this recipe; can be repeated
    #[arg(long = "recipe", value_name = "RECIPE")]
    recipes: Vec<Recipe>,
    /// Print the table as Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// The time that each cell gets
    #[arg(long, default_value_t = 30_000, value_name = "MS", value_parser = clap::value_parser!(u64).range(1..))]
    timeout_ms: u64,
}

#[derive(serde::Serialize)]
struct Report {
    format: u32,
    #[serde(flatten)]
    machine: Machine,
    rows: Vec<Row>,
}

fn chosen<T: ValueEnum + PartialEq>(only: &[T]) -> Vec<T> {
    T::value_variants().iter().filter(|it| only.is_empty() || only.contains(it)).cloned().collect()
}

pub fn run(options: &Options, json: bool) -> Fallible<bool> {
    let machine = Machine::of(&rig::driver(options.sim)?)?;
    let (faults, mut recipes) = (chosen(&options.faults), chosen(&options.recipes));
    if options.recipes.is_empty()
        && let Err(error) = child::under_drop_in(options.sim)
    {
        note(format_args!("The drop-in's recipes are left out: {error}"));
        recipes.retain(|recipe| !recipe.needs_drop_in());
    }
    if !machine.simulated {
        let count = faults.iter().filter(|fault| matches!(fault, Trouble::Kernel(_))).count()
            * recipes.len();
        note(format_args!("This will cause {count} kernel faults and hangs on {machine}."));
    }
    let bar = output::progress((faults.len() * recipes.len()) as u64);
    let mut rows = Vec::new();
    for &fault in &faults {
        for &recipe in &recipes {
            bar.set_message(format!("{}, {}", spelling(&fault), spelling(&recipe)));
            rows.push(cell::in_child(
                options.sim,
                Some(fault),
                recipe,
                Duration::from_millis(options.timeout_ms),
            )?);
            bar.inc(1);
        }
    }
    bar.finish_and_clear();
    if json {
        output::json(&Report { format: 1, machine, rows });
        return Ok(true);
    }
    say(format_args!("Does the canary pass afterwards? On {machine}.\n"));
    let heading =
        ["fault".to_owned(), "code".to_owned()].into_iter().chain(recipes.iter().map(spelling));
    let mut table = vec![heading.collect::<Vec<_>>()];
    for cells in rows.chunks(recipes.len()) {
        let code = cells
            .iter()
            .find_map(|cell| cell.code)
            .map_or("none".into(), |code| code.0.to_string());
        let answers = cells.iter().map(|cell| cell.answer(machine.simulated));
        table.push([cells[0].fault.clone(), code].into_iter().chain(answers).collect());
    }
    output::table(&table, options.markdown);
    for row in &rows {
        if let Some(error) = &row.error {
            note(format_args!("{}, {}: {error}", row.fault, row.recipe));
        }
    }
    Ok(true)
}
