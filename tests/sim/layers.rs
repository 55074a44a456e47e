//! The files of every crate in the workspace import each other in one direction only.

mod source;

use source::{Crate, Name, child};
use std::collections::BTreeSet;
use std::path::Path;

/// The folders of `src/`, from the lowest floor. Any other file there is below them all.
const FLOORS: [&[&str]; 8] = [
    &["domain"],
    &["timeline"],
    &["context"],
    &["resource"],
    &["recovery"],
    &["future", "supervisor"],
    &["process"],
    &["checkup", "dropin"],
];

fn read(folder: &str) -> Crate {
    Crate::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder))
}

/// The folder of each crate's source.
fn workspace() -> Vec<String> {
    let (_, members) = include_str!("../../Cargo.toml").split_once("\nmembers = [").unwrap();
    let members = members.split(']').next().unwrap().split('"').skip(1).step_by(2);
    let own = ["src", "src/bin/relight"].map(String::from);
    members.map(|member| format!("{member}/src")).chain(own).collect()
}

/// Files that each need the next, of which the last is the first again.
fn find_circle(files: &Crate) -> Option<Vec<String>> {
    fn visit(files: &Crate, file: &Name, trail: &mut Vec<Name>, seen: &mut BTreeSet<Name>) -> bool {
        if let Some(start) = trail.iter().position(|earlier| earlier == file) {
            trail.drain(..start);
            trail.push(file.clone());
            return true;
        }
        if !seen.insert(file.clone()) {
            return false;
        }
        trail.push(file.clone());
        let is_found = files.needed_by(file).iter().any(|next| visit(files, next, trail, seen));
        if !is_found {
            trail.pop();
        }
        is_found
    }
    let (mut trail, mut seen) = (Vec::new(), BTreeSet::new());
    let is_found = files.0.keys().any(|file| visit(files, file, &mut trail, &mut seen));
    is_found.then(|| trail.iter().map(|file| file.join("::")).collect())
}

/// Holds the files below `top` to the lists in their folders' first files. Returns how many paths
/// it has checked.
fn assert_in_listed_order(files: &Crate, top: &[String]) -> usize {
    let mut checked = 0;
    for (module, file) in files.0.iter().filter(|(module, _)| module.starts_with(top)) {
        for used in file.uses.iter().filter(|used| used.starts_with(top)) {
            let Some(depth) = module.iter().zip(used).position(|(own, other)| own != other) else {
                continue;
            };
            let order = &files.0[&module[..depth]].listed;
            let rank = |path: &Name| order.iter().position(|listed| *listed == path[depth]);
            assert!(rank(used).is_some() && rank(used) < rank(module), "{module:?} uses {used:?}");
            checked += 1;
        }
    }
    checked
}

#[test]
fn no_crate_has_a_circle_of_imports() {
    for folder in workspace() {
        let files = read(&folder);
        assert!(files.0.keys().any(|file| !files.needed_by(file).is_empty()), "{folder}");
        assert_eq!(find_circle(&files), None, "in {folder}");
    }
}

#[test]
fn a_circle_is_found_through_a_name_that_is_exported_again() {
    let circle_with = |last: &str| {
        let texts = [
            (vec![], "pub use a::{First as Renamed};\npub use b::Second;"),
            (child(&[], "a"), "use crate::{\n    Second,\n};"),
            (child(&[], "b"), last),
        ];
        find_circle(&Crate::of(&texts.map(|(name, text)| (name, text.to_owned())).into()))
    };
    assert_eq!(circle_with("fn new() { super::Renamed::new() }").unwrap(), ["a", "b", "a"]);
    assert_eq!(circle_with("/// See [`crate::Renamed`]."), None);
}

#[test]
fn no_floor_of_the_core_uses_a_higher_one() {
    let files = read("src");
    let floor = |file: &Name| {
        let folder = file.first()?.as_str();
        FLOORS.iter().position(|floor| floor.contains(&folder))
    };
    for file in files.0.keys() {
        for needed in files.needed_by(file) {
            assert!(floor(&needed) <= floor(file), "{file:?} uses {needed:?}");
        }
    }
}

#[test]
fn each_file_uses_only_those_listed_before_it() {
    let files = read("src");
    for folder in FLOORS[..3].concat() {
        let top = child(&[], folder);
        let within = files.0.keys().filter(|file| file.starts_with(&top));
        assert_eq!(files.0[&top].listed.len() + 1, within.count(), "{folder} does not list all");
        assert!(assert_in_listed_order(&files, &top) > 10);
    }
}

#[test]
fn so_does_each_file_of_the_drop_in() {
    assert!(assert_in_listed_order(&read("dropin/src"), &[]) > 500);
}
