//! What is known of the launch that caused a fault.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The text names this many suspects, the likeliest first, and this many frames and arguments.
const SHOWN: usize = 16;

/// What is known of the cause of a fault.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Blame {
    /// The launch that faulted or hung, if that is certain.
    pub culprit: Option<Launch>,
    /// Otherwise, in precise mode, the launches that were running: one for each busy stream.
    pub running: Vec<Launch>,
    /// The short names of the suspect kernels, the latest last.
    pub suspects: Vec<String>,
    /// The one of those whose name fits the assertion best.
    pub likeliest: Option<String>,
    /// The first device-side assertion that failed.
    pub assertion: Option<Assertion>,
    /// How many later launches are known never to have begun.
    pub launches_not_run: usize,
    /// The short names of their kernels, each once and the earliest first.
    pub kernels_not_run: Vec<String>,
    /// Whether the suspects were launched in precise mode.
    pub precise: bool,
    /// The bundle in which the culprit's launch was saved.
    pub incident: Option<String>,
}

/// One launch of a kernel. Only precise mode knows more than its name and its stream.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Launch {
    /// The kernel's whole name, demangled.
    pub kernel: String,
    /// Its short name.
    pub name: String,
    /// Its stream, in words.
    pub stream: String,
    /// Whether it was part of a graph. The launcher is then the graph's.
    pub in_graph: bool,
    /// Who launched it.
    pub launcher: Option<Launcher>,
    /// Who captured it into its graph, if that was in precise mode too.
    pub captured_by: Option<Launcher>,
    /// Its grid and its blocks.
    pub shape: Option<Shape>,
    /// Its arguments, in order.
    pub arguments: Vec<Argument>,
}

/// Who made a launch, and from where.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Launcher {
    /// The thread, as `pthread_self` gives it. For PyTorch's autograd thread, it is the one that had
    /// called `backward`, or zero if that is not known.
    pub thread: u64,
    /// What tells apart Python's tasks on that thread, or zero.
    pub task: u64,
    /// When, by `CLOCK_MONOTONIC`.
    pub nanoseconds: u64,
    /// Python's frames, the innermost last.
    pub python: Vec<Frame>,
    /// The native frames of a thread that runs no Python, the innermost last.
    pub host: Vec<Frame>,
    /// For a kernel of PyTorch's backward pass, such as `EmbeddingBackward0`.
    pub autograd_node: Option<String>,
}

/// One call on a stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Frame {
    /// The source file, or without debugging information the program's or the library's.
    pub file: String,
    /// The line, or zero.
    pub line: u32,
    /// The function's name.
    pub function: String,
}

/// The configuration of a launch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shape {
    /// How many blocks there are in each dimension.
    pub grid: [u32; 3],
    /// How many threads each has.
    pub block: [u32; 3],
    /// The dynamic shared memory of each.
    pub shared_bytes: u32,
    /// How many blocks a cluster has, if the launch says so.
    pub cluster: Option<[u32; 3]>,
    /// Whether the launch is cooperative.
    pub cooperative: bool,
}

/// One argument of a launch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Argument {
    /// Its value in words.
    pub value: String,
    /// It, or those words of a structure that look like pointers.
    pub pointers: Vec<Pointer>,
}

/// A pointer among a launch's arguments.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pointer {
    /// Its value.
    pub address: u64,
    /// What is there.
    pub pointee: Pointee,
}

/// What a pointer points into.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Pointee {
    /// An allocation. A framework cuts its tensors from larger ones.
    Allocation {
        /// Its address.
        start: u64,
        /// Its length.
        bytes: u64,
        /// Whether it is pinned host memory.
        pinned: bool,
    },
    /// Memory that the program has mapped itself.
    Mapping,
    /// Memory of the driver's or of the host's, of which the drop-in cannot say.
    #[default]
    Unknown,
    /// Nothing. It has been freed, or was never allocated.
    Wild,
}

/// A device-side assertion that failed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Assertion {
    /// Its condition.
    pub text: String,
    /// Its source file.
    pub file: String,
    /// Its line.
    pub line: u32,
    /// The function that it is in.
    pub function: String,
    /// The block of the first thread that the driver told of.
    pub block: [u32; 3],
    /// That thread.
    pub thread: [u32; 3],
    /// How many threads the driver told of.
    pub threads: u64,
}

impl Assertion {
    /// Reads a line as the driver prints it, which the CUDA programming guide describes.
    pub fn parse(line: &str) -> Option<Assertion> {
        let index = |text: &str| {
            let numbers = text.split(',').map(|number| number.trim().parse().ok());
            numbers.collect::<Option<Vec<u32>>>()?.try_into().ok()
        };
        let (place, rest) = line.split_once(": block: [")?;
        let (block, rest) = rest.split_once("], thread: [")?;
        let (thread, rest) = rest.split_once("] Assertion `")?;
        // Both a path and a function's signature can have colons.
        let (file, line, function) = place.match_indices(": ").find_map(|(at, _)| {
            let (file, line) = place[..at].rsplit_once(':')?;
            Some((file, line.parse().ok()?, &place[at + 2..]))
        })?;
        let rest = rest.trim_end();
        Some(Assertion {
            text: rest.strip_suffix("` failed.").unwrap_or(rest).into(),
            file: file.into(),
            line,
            function: function.into(),
            block: index(block)?,
            thread: index(thread)?,
            threads: 1,
        })
    }
}

impl Shape {
    /// A launch without clusters, which is not cooperative.
    pub fn new(grid: [u32; 3], block: [u32; 3], shared_bytes: u32) -> Shape {
        Shape { grid, block, shared_bytes, cluster: None, cooperative: false }
    }

    /// The same launch, as a cooperative one.
    #[must_use]
    pub fn cooperatively(self) -> Shape {
        Shape { cooperative: true, ..self }
    }
}

impl Frame {
    /// A frame with these fields.
    pub fn new(file: String, line: u32, function: String) -> Frame {
        Frame { file, line, function }
    }
}

impl fmt::Display for Assertion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Assertion { text, file, line, block, thread, threads, .. } = self;
        write!(f, "`{text}` at {file}:{line}, in block {block:?}, thread {thread:?}")?;
        if *threads > 1 { write!(f, " and {} more", threads - 1) } else { Ok(()) }
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.200} at {}", self.function, self.file)?;
        if self.line > 0 { write!(f, ":{}", self.line) } else { Ok(()) }
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.address)?;
        match self.pointee {
            Pointee::Allocation { start, bytes, pinned } => {
                let offset = self.address.wrapping_sub(start);
                let kind = if pinned { "a pinned" } else { "an" };
                write!(f, ", at byte {offset} of {kind} allocation of {bytes}")
            }
            Pointee::Mapping => f.write_str(", in memory that the program has mapped"),
            Pointee::Unknown => f.write_str(", in the host's memory or the driver's"),
            Pointee::Wild => f.write_str(", which looks wild: it is in no allocation"),
        }
    }
}

impl fmt::Display for Argument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pointers = self.pointers.iter().take(SHOWN / 4).map(ToString::to_string);
        let value = Some(self.value.clone()).filter(|value| !value.is_empty());
        f.write_str(&value.into_iter().chain(pointers).collect::<Vec<_>>().join("; "))
    }
}

impl Launch {
    fn describe(&self, label: &str, most_frames: usize, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let graph = if self.in_graph { ", in a graph" } else { "" };
        write!(f, "\n  {label}: {}{graph}, on {}", self.name, self.stream)?;
        let launchers = [("from", &self.launcher), ("captured in", &self.captured_by)];
        let mut launchers = launchers.into_iter().filter_map(|it| Some((it.0, it.1.as_ref()?)));
        let mut nodes = launchers.clone().filter_map(|it| it.1.autograd_node.as_ref());
        nodes.try_for_each(|node| write!(f, ", for {node}"))?;
        launchers.try_for_each(|(verb, Launcher { python, host, .. })| {
            let frames = if python.is_empty() { host } else { python };
            frames.iter().rev().take(most_frames).try_for_each(|it| write!(f, "\n    {verb} {it}"))
        })
    }
}

/// Each line begins with a line break, so that this can follow a headline.
impl fmt::Display for Blame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |names: Vec<&str>, most: usize| match names.len().saturating_sub(most) {
            0 => names.join("; "),
            hidden => format!("{}, and {hidden} more", names[..most].join("; ")),
        };
        self.assertion.iter().try_for_each(|it| write!(f, "\n  failed assertion: {it}"))?;
        if let Some(culprit) = &self.culprit {
            culprit.describe("culprit", SHOWN, f)?;
            if let Some(Shape { grid, block, .. }) = culprit.shape {
                write!(f, "\n  grid: {grid:?} blocks of {block:?} threads")?;
            }
            for (index, argument) in culprit.arguments.iter().enumerate().take(SHOWN) {
                write!(f, "\n  argument {index}: {argument}")?;
            }
        } else if !self.running.is_empty() {
            self.running.iter().take(SHOWN).try_for_each(|it| it.describe("suspect", 4, f))?;
        } else if !self.suspects.is_empty() {
            self.likeliest.iter().try_for_each(|name| write!(f, "\n  likeliest kernel: {name}"))?;
            let names = list(self.suspects.iter().map(String::as_str).collect(), 2 * SHOWN);
            write!(f, "\n  kernels that may not have run or finished: {names}")?;
        }
        if self.launches_not_run > 0 {
            let names = list(self.kernels_not_run.iter().map(String::as_str).collect(), 4);
            write!(f, "\n  later launches that never ran: {} ({names})", self.launches_not_run)?;
        }
        if !self.precise && !self.suspects.is_empty() {
            f.write_str("\n  for the launch with its stack and arguments: relight run --precise")?;
        }
        let Some(path) = &self.incident else { return Ok(()) };
        f.write_str("\n  to run it again: relight replay ")?;
        match path.chars().all(|it| it.is_alphanumeric() || "/._-".contains(it)) {
            true => f.write_str(path),
            false => write!(f, "'{}'", path.replace('\'', r"'\''")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn an_assertion_is_read_whatever_its_path_and_its_function() {
        let line = "C:/a: b/k.cu:12: void n::f(T) [with T = x::y]: block: [1,2,3], thread: [4,5,6] \
                    Assertion `a[0] && \"`b`\"` failed.\n";
        let found = Assertion::parse(line).unwrap();
        assert_eq!((&*found.file, found.line), ("C:/a: b/k.cu", 12));
        assert_eq!(found.function, "void n::f(T) [with T = x::y]");
        assert_eq!(
            (found.block, found.thread, &*found.text),
            ([1, 2, 3], [4, 5, 6], "a[0] && \"`b`\"")
        );
    }

    proptest! {
        #[test]
        fn no_text_makes_a_reader_panic(parts in prop::collection::vec(0..14usize, 0..24)) {
            const PARTS: [&str; 14] = [": block: [", "], thread: [", "] Assertion `", "` failed.",
                ": ", ":7", "1,2,3", "é", "<", ">", "(", ")", "::", "k"];
            let text: String = parts.iter().map(|&part| PARTS[part]).collect();
            prop_assert!(Assertion::parse(&text).is_none_or(|it| text.contains(&it.text)));
            prop_assert!(super::super::names::short_name(&text).len() <= text.len() + 4);
        }
    }
}
