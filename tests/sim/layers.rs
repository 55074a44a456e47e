//! The core's files import each other in one direction only.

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
