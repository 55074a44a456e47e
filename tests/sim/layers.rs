//! The files of the core and of the drop-in import each other in one direction only.

use std::path::Path;

/// From the lowest.
const LAYERS: [&str; 4] = ["domain", "timeline", "context", "resource"];

/// The first name after each `prefix` in the code of a file.
fn names_after(text: &str, prefix: &str) -> Vec<String> {
    let before_tests = text.lines().take_while(|&line| line != "#[cfg(test)]");
    let code = before_tests.filter(|line| !line.trim_start().starts_with("//"));
    let name = |rest: &str| rest.chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect();
    code.flat_map(|line| line.split(prefix).skip(1)).map(name).collect()
}

#[test]
fn each_file_uses_only_those_listed_before_it() {
    for (height, layer) in LAYERS[..3].iter().enumerate() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(layer);
        let read = |name: &str| std::fs::read_to_string(folder.join(format!("{name}.rs"))).unwrap();
        let index = read("mod");
        let list = index.lines().filter(|line| line.starts_with("//! - "));
        let order: Vec<_> = list.flat_map(|line| line.split('`').skip(1).step_by(2)).collect();
        assert_eq!(order.len() + 1, folder.read_dir().unwrap().count(), "{layer}: {order:?}");
        for (at, file) in order.iter().enumerate() {
            for used in names_after(&read(file), "super::") {
                assert!(order[..at].contains(&&*used), "{layer}::{file} uses {used:?}");
            }
            for used in names_after(&read(file), "crate::") {
                assert!(!LAYERS[height..].contains(&&*used), "{layer}::{file} uses {used}");
            }
        }
    }
}

/// Every path that follows from the start of `text`, with its braces multiplied out. Returns the
/// rest of the text.
fn expand<'a>(mut text: &'a str, mut path: Vec<String>, paths: &mut Vec<Vec<String>>) -> &'a str {
    loop {
        if let Some(mut rest) = text.strip_prefix('{') {
            while !rest.starts_with('}') {
                rest = expand(rest.trim_start(), path.clone(), paths);
                rest = rest
                    .trim_start_matches(|c| !",}".contains(c))
                    .trim_start_matches(',')
                    .trim_start();
            }
            return &rest[1..];
        }
        let rest = text.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_');
        match &text[..text.len() - rest.len()] {
            "super" => _ = path.pop(),
            "crate" => path.clear(),
            name => path.push(name.into()),
        }
        let Some(more) = rest.strip_prefix("::") else {
            paths.push(path);
            return rest;
        };
        text = more;
    }
}

/// The modules of a folder of the drop-in, in the order in which its first file lists them.
fn listed_in(folder: &Path) -> Vec<String> {
    let index =
        ["mod.rs", "lib.rs"].iter().find_map(|it| std::fs::read_to_string(folder.join(it)).ok());
    let list = index.iter().flat_map(|it| it.lines()).filter(|line| line.starts_with("//! - "));
    list.flat_map(|line| line.split('`').skip(1).step_by(2)).map(String::from).collect()
}

/// Returns how many imports it has checked in `module` and below.
fn check_imports(root: &Path, module: &[String]) -> usize {
    let place = module.iter().fold(root.to_owned(), |path, name| path.join(name));
    let file = if place.is_dir() { place.join("mod.rs") } else { place.with_extension("rs") };
    let (text, mut paths) = (std::fs::read_to_string(file).unwrap_or_default(), Vec::new());
    let code = text
        .split("#[cfg(test)]\npub mod")
        .next()
        .unwrap()
        .split("#[cfg(test)]\nmod tests")
        .next()
        .unwrap();
    for (at, _) in code.match_indices("super::").chain(code.match_indices("crate::")) {
        expand(&code[at..], module.to_vec(), &mut paths);
    }
    for used in &paths {
        let Some(depth) = module.iter().zip(used).position(|(own, other)| own != other) else {
            continue;
        };
        let order =
            listed_in(&module[..depth].iter().fold(root.to_owned(), |path, it| path.join(it)));
        let rank = |name: &String| order.iter().position(|listed| listed == name);
        assert!(
            rank(&used[depth]).is_some_and(|it| Some(it) < rank(&module[depth])),
            "{module:?} uses {used:?}"
        );
    }
    let files = place.read_dir().into_iter().flatten().map(|it| it.unwrap().path());
    let names = files.map(|it| it.file_stem().unwrap().to_str().unwrap().to_owned());
    let below = names.filter(|name| !["mod", "lib"].contains(&&**name));
    paths.len() + below.map(|name| check_imports(root, &[module, &[name]].concat())).sum::<usize>()
}

#[test]
fn so_does_each_file_of_the_drop_in() {
    assert!(check_imports(&Path::new(env!("CARGO_MANIFEST_DIR")).join("dropin/src"), &[]) > 500);
}
