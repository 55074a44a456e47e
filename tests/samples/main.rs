//! Makes sure that no Rust or C sample in `docs/` goes untested.
//!
//! A page's Rust samples run as doctests once `src/lib.rs` includes that page.

use std::path::Path;

/// A fenced block of a page.
struct Sample {
    page: String,
    /// What follows the opening fence, such as `rust` or `sh`.
    tags: String,
    code: String,
}

impl Sample {
    fn language(&self) -> &str {
        self.tags.split([',', ' ']).next().unwrap()
    }
}

fn samples() -> Vec<Sample> {
    let mut samples = Vec::new();
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let page = path.file_name().unwrap().to_str().unwrap();
        if page.ends_with(".md") {
            for block in std::fs::read_to_string(&path).unwrap().split("```").skip(1).step_by(2) {
                let (tags, code) = block.split_once('\n').unwrap();
                let tags = tags.trim().to_lowercase();
                samples.push(Sample { page: page.into(), tags, code: code.into() });
            }
        }
    }
    samples
}

#[test]
fn every_rust_sample_is_run_as_a_doctest() {
    let mut samples = samples();
    samples.retain(|sample| ["rust", "rs"].contains(&sample.language()));
    assert!(!samples.is_empty());
    for Sample { page, tags, code } in samples {
        let line = format!("#[doc = include_str!(\"../docs/{page}\")]");
        let is_included = include_str!("../../src/lib.rs").lines().any(|it| it.trim() == line);
        assert!(is_included, "add `{line}` to `mod manual` in src/lib.rs");
        // rustdoc runs `main`, or with `test_harness` the tests. Other tags can turn that off.
        let is_test = code.contains("#[test]");
        let wanted = if is_test { "rust,test_harness" } else { "rust" };
        assert_eq!(tags, wanted, "correct the fence of a sample in {page}");
        assert!(is_test || code.contains("fn main("), "give each sample in {page} a `main`");
    }
}

#[test]
fn c_samples_are_links_to_tested_files() {
    for sample in samples() {
        assert!(
            !["c", "c++", "cpp", "cuda"].contains(&sample.language()),
            "nothing runs the C in {}; link to a file that a test builds, as in capi/examples",
            sample.page
        );
    }
}
