//! Reads a crate's source for the paths by which its files name each other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// A path from the root of a crate, such as `["context", "ledger"]`. The root's own is empty.
pub type Name = Vec<String>;

#[derive(Default)]
pub struct File {
    /// The modules that the list in its first comment names, in order.
    pub listed: Vec<String>,
    /// Every path into the crate that its code has, but for those that it only exports again.
    pub uses: Vec<Name>,
    /// Where each name that it imports or exports again comes from.
    imported: BTreeMap<String, Name>,
}

/// Each file of a crate, by the name of its module.
pub struct Crate(pub BTreeMap<Name, File>);

impl Crate {
    pub fn read(folder: &Path) -> Crate {
        let mut texts = BTreeMap::new();
        read_folder(folder, &[], &mut texts);
        Crate::of(&texts)
    }

    pub fn of(texts: &BTreeMap<Name, String>) -> Crate {
        let parse = |(module, text): (&Name, &String)| {
            let is_child = |name: &str| texts.contains_key(&child(module, name));
            (module.clone(), File::parse(module, text, is_child))
        };
        Crate(texts.iter().map(parse).collect())
    }

    /// The file that defines what `path` names.
    fn definition(&self, path: &[String]) -> Name {
        let length = (0..=path.len()).rfind(|&length| self.0.contains_key(&path[..length]));
        let (module, rest) = path.split_at(length.unwrap());
        match rest.first().and_then(|name| self.0[module].imported.get(name)) {
            Some(origin) if !path.starts_with(origin) => {
                self.definition(&[origin, &rest[1..]].concat())
            }
            _ => module.to_vec(),
        }
    }

    /// The other files that define what `module` uses.
    pub fn needed_by(&self, module: &Name) -> BTreeSet<Name> {
        let files = self.0[module].uses.iter().map(|path| self.definition(path));
        files.filter(|file| file != module).collect()
    }
}

pub fn child(module: &[String], name: &str) -> Name {
    [module, &[name.to_owned()]].concat()
}

fn read_folder(folder: &Path, module: &[String], texts: &mut BTreeMap<Name, String>) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = match path.file_stem().unwrap().to_str().unwrap() {
            "bin" => continue,
            "lib" | "main" | "mod" => module.to_vec(),
            stem => child(module, stem),
        };
        if path.is_dir() {
            read_folder(&path, &name, texts);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            texts.insert(name, std::fs::read_to_string(path).unwrap());
        }
    }
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn split_word(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c| !is_in_word(c)).unwrap_or(text.len()))
}

/// The text before the file's unit tests, without the lines that are comments.
fn code_of(text: &str) -> String {
    let ends = ["#[cfg(test)]\nmod tests {", "#[cfg(test)]\npub mod"];
    let end = ends.iter().filter_map(|end| text.find(end)).min().unwrap_or(text.len());
    text[..end].split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")).collect()
}

impl File {
    fn parse(module: &[String], text: &str, is_child: impl Fn(&str) -> bool) -> File {
        let list = text.lines().filter(|line| line.starts_with("//! - "));
        let listed = list.flat_map(|line| line.split('`').skip(1).step_by(2)).map(String::from);
        let (mut file, code) =
            (File { listed: listed.collect(), ..File::default() }, code_of(text));
        for (at, _) in code.match_indices("::") {
            let before = code[..at].trim_end_matches(is_in_word);
            let first = &code[before.len()..at];
            let is_local = ["crate", "super", "self"].contains(&first) || is_child(first);
            if !is_local || before.ends_with("::") {
                continue;
            }
            let (line, mut found) = (before.rsplit('\n').next().unwrap(), Vec::new());
            expand(&code[before.len()..], module.to_vec(), &mut found);
            let is_import = line.ends_with("use ");
            if !(is_import && line.starts_with("pub")) {
                file.uses.extend(found.iter().map(|(_, path)| path.clone()));
            }
            if is_import {
                file.imported.extend(found);
            }
        }
        file
    }
}

/// Finds each path that follows from the start of `text`, with its braces multiplied out, and the
/// name that it goes by. Returns the rest of the text.
fn expand<'a>(mut text: &'a str, mut path: Name, found: &mut Vec<(String, Name)>) -> &'a str {
    loop {
        if let Some(mut rest) = text.strip_prefix('{') {
            while !rest.starts_with('}') {
                rest = expand(rest.trim_start(), path.clone(), found);
                rest = rest.trim_start_matches(|c| !",}".contains(c));
                rest = rest.trim_start_matches(',').trim_start();
            }
            return &rest[1..];
        }
        let (word, rest) = split_word(text);
        match word {
            // This is how a module that is written inside a file sees that file.
            "super" if rest.starts_with("::*") => return rest,
            // An exported macro is named from the root, whichever file has it.
            _ if path.is_empty() && rest.starts_with('!') => return rest,
            "super" => _ = path.pop(),
            "crate" => path.clear(),
            "self" | "" => {}
            name => path.push(name.into()),
        }
        let Some(more) = rest.strip_prefix("::") else {
            let name = rest.strip_prefix(" as ").map_or(word, |alias| split_word(alias).0);
            found.push((name.into(), path));
            return rest;
        };
        text = more;
    }
}
