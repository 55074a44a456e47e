//! From the markers to the suspects, and to the culprit if only one thing can be.

use super::detail::{Inputs, KernelLaunch};
use super::incident::Draft;
use super::launcher::{Origin, demangle};
use super::shadows::GraphLaunch;
use super::{arguments, captured, stalls};
use crate::carried::graphs::known;
use crate::carried::record::{self, Key};
use crate::driver::printing;
use crate::driver::state::{self, Fault};
use crate::work::effect::{Detail, Stream, Ticket};
use crate::work::tracker;
use crate::work::trail::Step;
use relight::dropin::internal::{self, function_name, short_name};
use relight::dropin::{Assertion, Blame, Launch, Shape};
use relight::{Cause, Code, Suspect};
use relight_sys::hash::{WordMap, WordSet};
use relight_sys::restart::debugger;
use std::collections::HashSet;

/// Faults that only a kernel can cause, and those that a copy can too. Any other is the machine's.
const OF_KERNELS: [Code; 6] = [
    Code::ASSERT,
    Code::HARDWARE_STACK_ERROR,
    Code::ILLEGAL_INSTRUCTION,
    Code::MISALIGNED_ADDRESS,
    Code::INVALID_ADDRESS_SPACE,
    Code::INVALID_PC,
];
const OF_ANY_WORK: [Code; 3] = [Code::ILLEGAL_ADDRESS, Code::LAUNCH_FAILED, Code::LAUNCH_TIMEOUT];

/// A report describes this many running launches at most.
const MOST_RUNNING: usize = 64;

pub struct Verdict {
    pub suspects: Vec<Suspect>,
    blame: Blame,
    /// The culprit's launch, if that is to be saved.
    pub draft: Option<Draft>,
}

impl Verdict {
    /// With what has become known since.
    pub fn blame(&self) -> Blame {
        let mut blame = self.blame.clone();
        blame.assertion = printing::assertion().or(blame.assertion);
        let path = self.draft.as_ref().and_then(|draft| draft.path.as_ref());
        blame.incident = path.map(|path| path.to_string_lossy().into());
        blame
    }
}

/// A kernel that may have been running.
struct Candidate {
    ticket: Ticket,
    stream: Stream,
    kernel: usize,
    /// The graph that it is part of.
    graph: Option<usize>,
    origin: Option<Origin>,
    inputs: Inputs,
    has_stalled: bool,
}

#[derive(Default)]
struct Scene {
    candidates: Vec<Candidate>,
    /// The kernels that never began, with their launches' tickets.
    never_ran: Vec<(Ticket, usize)>,
    has_copies: bool,
    /// Whether a kernel that is no candidate may have been running.
    has_gap: bool,
}

/// A graph's kernels, or else the one that was launched.
fn kernels_of(launched: usize) -> (Vec<usize>, bool) {
    let summary = known::lock().executables.get_mut(&launched).map(|it| it.summary());
    summary.map_or((vec![launched], false), |it| (it.kernels.clone(), true))
}

impl Scene {
    fn read() -> Scene {
        // Once the driver has written a core dump it calls all work complete, and may mark it so.
        let (has_gap, positions) = {
            let ledger = &tracker::lock().ledger;
            (ledger.has_launch_under_way(), ledger.positions(!debugger::has_dumped()))
        };
        let mut scene = Scene { has_gap, ..Scene::default() };
        for (stream, position) in positions {
            scene.has_gap |= position.has_gap;
            position.running.into_iter().for_each(|(step, detail)| scene.add(stream, step, detail));
            for Step { ticket, launched, .. } in position.never_ran {
                scene.never_ran.extend(kernels_of(launched).0.into_iter().map(|it| (ticket, it)));
            }
        }
        scene.candidates.sort_by_key(|it| it.ticket);
        scene.never_ran.sort_by_key(|it| it.0);
        scene
    }

    fn add(&mut self, stream: Stream, Step { ticket, launched, .. }: Step, detail: Option<Detail>) {
        let has_stalled = detail.as_ref().is_some_and(|it| stalls::has_stalled(ticket, it));
        let candidate = |kernel, in_graph, origin: Option<&Origin>, inputs| Candidate {
            ticket,
            stream,
            kernel,
            graph: bool::then_some(in_graph, launched),
            origin: origin.cloned(),
            inputs,
            has_stalled,
        };
        let graph = detail.as_ref().and_then(|it| it.downcast_ref::<GraphLaunch>());
        if launched == 0 {
            self.has_copies = true;
        } else if let Some(KernelLaunch { origin, inputs }) =
            detail.as_ref().and_then(|it| it.downcast_ref())
        {
            self.candidates.push(candidate(launched, false, Some(origin), inputs.clone()));
        } else if let Some(GraphLaunch { origin, shadow: Some(shadow) }) = graph {
            for (index, part) in shadow.parts.iter().enumerate().filter(|it| !shadow.is_done(it.0))
            {
                match (part.launched, shadow.has_reached(index)) {
                    (None, _) | (Some(0), false) => {}
                    (Some(0), true) => self.has_copies = true,
                    (Some(kernel), false) => self.never_ran.push((ticket, kernel)),
                    (Some(kernel), true) => {
                        self.candidates.push(candidate(
                            kernel,
                            true,
                            Some(origin),
                            part.inputs.clone(),
                        ));
                    }
                }
            }
        } else {
            let (kernels, in_graph) = kernels_of(launched);
            // A graph has other nodes too, and perhaps kernels that cannot be listed.
            self.has_gap |= in_graph;
            let (origin, mut seen) = (graph.map(|it| &it.origin), WordSet::default());
            for kernel in kernels.into_iter().filter(|&it| seen.insert(it)) {
                self.candidates.push(candidate(kernel, in_graph, origin, Inputs::default()));
            }
        }
    }

    fn is_certain(&self, fault: &Fault) -> bool {
        // A fault that a context still owes is older than all of this work.
        let ([only], false) = (&self.candidates[..], self.has_gap || state::has(state::TAINTED))
        else {
            return false;
        };
        match fault.cause {
            Cause::Killed => only.has_stalled && !fault.is_forced,
            _ => {
                OF_KERNELS.contains(&fault.code)
                    || OF_ANY_WORK.contains(&fault.code) && !self.has_copies
            }
        }
    }
}

/// Each kernel's name as its image has it, and demangled.
#[derive(Default)]
struct Names(WordMap<usize, (String, String)>);

impl Names {
    fn of(&mut self, kernel: usize) -> &(String, String) {
        self.0.entry(kernel).or_insert_with(|| {
            let name = record::lock().get(Key::Handle(kernel)).and_then(|it| it.name.clone());
            let name = name.unwrap_or_else(|| "a kernel of unknown name".into());
            (name.clone(), demangle(&name))
        })
    }
}

fn could_fail(assertion: &Assertion, Shape { grid, block, .. }: Shape) -> bool {
    (0..3).all(|axis| assertion.block[axis] < grid[axis] && assertion.thread[axis] < block[axis])
}

/// How well a kernel's name fits the file and the function of an assertion. A name in an anonymous
/// namespace has its file's in it.
fn likeness(assertion: &Assertion, symbol: &str) -> usize {
    let plain = |text: &str| text.replace('_', "").to_lowercase();
    let file = assertion.file.rsplit('/').next().and_then(|it| it.split('.').next()).unwrap_or("");
    let (symbol, file) = (plain(symbol), plain(file));
    let clues = [&*plain(function_name(&assertion.function)), file.trim_end_matches("kernel")];
    let fits = |clue: &&&str| clue.len() > 3 && **clue != "operator" && symbol.contains(**clue);
    clues.iter().filter(fits).count()
}

/// Keeps the last of each, in order.
fn distinct<T, K: Eq + std::hash::Hash>(mut items: Vec<T>, key: impl Fn(&T) -> K) -> Vec<T> {
    let mut seen = HashSet::new();
    items.reverse();
    items.retain(|item| seen.insert(key(item)));
    items.reverse();
    items
}

fn describe(candidate: &Candidate, kernel: &str) -> Launch {
    let mut launch = Launch::default();
    (launch.kernel, launch.name) = (kernel.into(), short_name(kernel));
    (launch.stream, launch.in_graph) = (candidate.stream.to_string(), candidate.graph.is_some());
    launch.launcher = candidate.origin.as_ref().map(Origin::describe);
    launch.shape = candidate.inputs.shape;
    launch.arguments =
        arguments::describe(kernel, &candidate.inputs.arguments().unwrap_or_default());
    launch
}

/// Weighs the evidence of the present fault, while the record still has the names.
pub fn reach() -> Verdict {
    let (mut scene, mut names, mut blame) = (Scene::read(), Names::default(), Blame::default());
    blame.assertion = printing::assertion();
    if let Some(assertion) = &blame.assertion {
        let is_possible =
            |it: &Candidate| it.inputs.shape.is_none_or(|it| could_fail(assertion, it));
        if scene.candidates.iter().any(is_possible) {
            scene.candidates.retain(is_possible);
        }
    }
    let certain = state::any_fault().filter(|fault| scene.is_certain(fault));
    let (is_certain, mut draft) = (certain.is_some(), None);
    let mut candidates = scene.candidates;
    blame.precise = !candidates.is_empty() && candidates.iter().all(|it| it.origin.is_some());
    if let Some((fault, only)) = certain.zip(candidates.first()) {
        let (symbol, kernel) = &names.of(only.kernel).clone();
        let mut culprit = describe(only, kernel);
        // A node can name a kernel by another handle than its launch did.
        let is_kernel = |handle| names.of(handle).0 == *symbol;
        let capture = only.graph.and_then(|graph| captured::origin(graph, &only.inputs, is_kernel));
        culprit.captured_by = capture.as_ref().map(Origin::describe);
        blame.culprit = Some(culprit);
        let age = only.origin.as_ref().map(Origin::age).unwrap_or_default();
        draft = Draft::new(&fault, &blame, only.kernel, symbol, &only.inputs, age);
    } else if blame.precise && !scene.has_gap && candidates.len() <= MOST_RUNNING {
        blame.running = candidates.iter().map(|it| describe(it, &names.of(it.kernel).1)).collect();
    }
    // Names prove nothing, since a device function can have any. They only narrow the suspects.
    if let Some(assertion) = &blame.assertion {
        let function = function_name(&assertion.function);
        let mut has_it = |it: &Candidate| function_name(&names.of(it.kernel).1) == function;
        if blame.running.is_empty() && candidates.iter().any(&mut has_it) {
            candidates.retain(has_it);
        }
        let scores =
            candidates.iter().map(|it| (likeness(assertion, &names.of(it.kernel).0), it.kernel));
        let best = scores.rev().max_by_key(|it| it.0).filter(|it| it.0 > 0 && !is_certain);
        blame.likeliest = best.map(|it| short_name(&names.of(it.1).1));
    }
    let suspect =
        |it: &Candidate| internal::suspect(names.of(it.kernel).1.clone(), it.stream.to_string());
    let suspects = distinct(candidates.iter().map(suspect).collect(), |it| it.kernel.clone());
    blame.suspects =
        distinct(suspects.iter().map(|it| short_name(&it.kernel)).collect(), Clone::clone);
    blame.launches_not_run = scene.never_ran.len();
    let (mut kernels, mut seen) = (WordSet::default(), HashSet::new());
    let never_ran = scene.never_ran.iter().filter(|it| kernels.insert(it.1));
    let never_ran = never_ran.map(|it| short_name(&names.of(it.1).1));
    blame.kernels_not_run = never_ran.filter(|name| seen.insert(name.clone())).collect();
    Verdict { suspects, blame, draft }
}
