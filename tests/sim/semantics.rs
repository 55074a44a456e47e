//! Holds the simulator, and the tables of docs/semantics.md, to the code and to a run on a GPU.

use crate::{Lab, Run, relight};
use relight::sim::Injection;
use relight::{Action, Class, Code, Error, Isolation};
use serde_json::{Value, json};
use std::time::Duration;

const DOCUMENT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/semantics.md");

fn measured() -> Value {
    serde_json::from_str(include_str!("../../docs/matrix-580.json")).unwrap()
}

fn rows(matrix: &Value) -> &[Value] {
    matrix["rows"].as_array().unwrap()
}

#[test]
fn the_simulators_580_profile_matches_the_gpu_cell_by_cell() {
    let untimed = |row: &Value| {
        let steps = row["steps"].as_array().unwrap().iter();
        let steps: Vec<_> = steps.map(|step| [&step["name"], &step["code"]]).collect();
        let facts =
            ["fault", "recipe", "code", "sticky", "recovered", "error"].map(|key| &row[key]);
        json!([facts, steps])
    };
    let (real, simulated) = (measured(), Run::of(&mut relight("matrix --sim --json")).json());
    assert_eq!([&real["simulated"], &simulated["simulated"]], [false, true]);
    assert_eq!(rows(&real).len(), rows(&simulated).len());
    for (real, simulated) in rows(&real).iter().zip(rows(&simulated)) {
        assert_eq!(untimed(real), untimed(simulated));
    }
}

fn table(heading: Vec<String>, body: impl Iterator<Item = Vec<String>>) -> String {
    let rule = vec!["---".to_owned(); heading.len()];
    [heading, rule]
        .into_iter()
        .chain(body)
        .map(|row| format!("| {} |\n", row.join(" | ")))
        .collect()
}

fn matrix_table() -> String {
    let (matrix, text) = (measured(), |value: &Value| value.as_str().unwrap().to_owned());
    let by_fault = || rows(&matrix).chunk_by(|one, next| one["fault"] == next["fault"]);
    let recipes = by_fault().next().unwrap().iter().map(|cell| text(&cell["recipe"]));
    let heading = ["fault", "code", "reported in"].map(String::from).into_iter().chain(recipes);
    let answer = |cell: &Value| match cell["steps"].as_array().unwrap().last() {
        Some(last) if cell["recovered"] == false => format!("no, {}", last["code"]),
        _ => format!("yes, {:.0} ms", cell["recovery_ms"].as_f64().unwrap()),
    };
    let row = |cells: &[Value]| {
        let mut times: Vec<_> = cells.iter().map(|it| it["report_ms"].as_f64().unwrap()).collect();
        times.sort_by(f64::total_cmp);
        let (code, time) = match &cells[0]["code"] {
            Value::Null => ("none".to_owned(), "never".to_owned()),
            code => (code.to_string(), format!("{:.0} ms", times[times.len() / 2])),
        };
        [text(&cells[0]["fault"]), code, time].into_iter().chain(cells.iter().map(answer)).collect()
    };
    let [device, release] = ["device", "driver_release"].map(|key| text(&matrix[key]));
    format!("{device}, driver {release}:\n\n{}", table(heading.collect(), by_fault().map(row)))
}

/// What the probe says on the shared copy if `code` stays, and what recovery says if a fresh
/// private copy gives it too. The document states the other two answers once, for every code.
fn verdicts(code: Code) -> [String; 2] {
    [Isolation::Shared, Isolation::Private].map(|isolation| {
        let lab = Lab::new();
        let context = lab.builder(isolation).patience(Duration::ZERO).build().unwrap();
        lab.sim.inject(Injection::new(code).at("cuMemGetInfo_v2"));
        assert!(!context.free_memory().unwrap_err().is_sticky());
        assert_eq!(context.probe().action, Action::Continue);
        for function in ["cuMemGetInfo_v2", "cuStreamQuery", "cuCtxCreate_v2"] {
            lab.sim.inject(Injection::new(code).at(function).forever());
        }
        assert!(context.free_memory().unwrap_err().is_sticky());
        let probed = context.probe().action;
        if isolation == Isolation::Shared {
            return probed.to_string();
        }
        assert_eq!(probed, Action::NewDriverCopy);
        let Err(Error::Unrecovered(report)) = context.recover() else { panic!("{code}") };
        report.verdict.action.to_string()
    })
}

fn code_table() -> String {
    let row = |code: Code| {
        let name = code.name().unwrap_or("any other").trim_start_matches("CUDA_ERROR_");
        let number = code.name().map(|_| code.0.to_string()).unwrap_or_default();
        let is_error = code.class() != Class::NotAnError;
        let verdicts = if is_error { verdicts(code) } else { Default::default() };
        [[number, name.to_owned(), format!("{:?}", code.class())].as_slice(), &verdicts].concat()
    };
    let heading = ["code", "name", "class", "stays, on the shared copy", "a fresh copy gives it"];
    table(heading.map(String::from).into(), Code::known().chain([Code(4242)]).map(row))
}

#[test]
fn the_documents_tables_have_not_drifted() {
    let stored = std::fs::read_to_string(DOCUMENT).unwrap().replace("\r\n", "\n");
    let mut made = stored.clone();
    for (name, table) in [("matrix", matrix_table()), ("codes", code_table())] {
        let (before, rest) = made.split_once(&format!("<!-- {name} -->\n")).unwrap();
        let (_, after) = rest.split_once("<!-- end -->").unwrap();
        made = format!("{before}<!-- {name} -->\n{table}<!-- end -->{after}");
    }
    match std::env::var_os("RELIGHT_BLESS") {
        Some(_) => std::fs::write(DOCUMENT, made).unwrap(),
        None => assert!(made == stored, "run again with RELIGHT_BLESS=1, and review the change"),
    }
}
