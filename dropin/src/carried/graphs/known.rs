//! What is known of each graph and executable graph.

use super::node::{self, Node, Nodes, Work};
use super::summary::Summary;
use crate::carried::record::{self, Record};
use crate::driver::Outcome;
use crate::locks::{Guard, Lock, Rank};
use crate::work::effect::overlap;
use relight_sys::hash::WordMap;
use relight_sys::restart::heap::{self, Tag};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Carried,
    /// It has something that cannot be built again, which this names.
    NotCarried(&'static str),
    /// A restart has taken it, and nobody has accepted that yet.
    Lost(&'static str),
    /// Its context is gone, so it can only be destroyed.
    Orphaned,
    /// The driver no longer knows it, and nothing more is to be said of that.
    Gone,
}

/// What graphs and executable graphs have in common.
pub struct Object {
    pub state: State,
    pub context: usize,
    pub tag: Tag,
}

pub struct Graph {
    pub object: Object,
    /// Each node by its number, which grows with the order of their making.
    pub nodes: BTreeMap<u64, Arc<Node>>,
    /// Whether it belongs to a conditional node, and so comes back or is lost with that.
    pub is_body: bool,
}

pub struct Executable {
    pub object: Object,
    pub flags: u64,
    /// The graph that it was made from. Later changes name that graph's nodes.
    pub source: usize,
    /// What it runs now. The handles and the edges are those of the source's nodes at the time.
    pub nodes: Nodes,
    /// Whether an update came from a graph with its nodes in another order, so that the handles
    /// may stand beside the wrong parameters.
    pub is_shuffled: bool,
    pub disabled: Vec<usize>,
    summary: Option<Arc<Summary>>,
}

#[derive(Default)]
pub struct Graphs {
    pub graphs: WordMap<usize, Graph>,
    pub executables: WordMap<usize, Executable>,
    /// Each node's graph and number.
    pub homes: WordMap<usize, (usize, u64)>,
    nodes_made: u64,
}

pub fn lock() -> Guard<Graphs> {
    static GRAPHS: Lock<Graphs> = Lock::new(Rank::Graphs);
    GRAPHS.lock()
}

impl Executable {
    pub fn summary(&mut self) -> Arc<Summary> {
        self.summary.get_or_insert_with(|| Arc::new(Summary::of(&self.nodes))).clone()
    }
}

impl Object {
    /// Gives the block of `handle` a tag of its own.
    fn new(handle: usize, context: usize) -> Object {
        let tag = record::new_tag();
        heap::rename(handle, tag);
        Object { state: State::Carried, context, tag }
    }

    pub fn give_up(&mut self, why: &'static str) {
        if self.state == State::Carried {
            self.state = State::NotCarried(why);
        }
    }

    /// Whether its handle means nothing to the present driver.
    pub fn is_gone(&self) -> bool {
        matches!(self.state, State::Lost(_) | State::Gone)
    }
}

const UNREADABLE: &str = "a graph that this driver cannot describe";
const BODY_NOT_FOLLOWED: &str = "a graph with a conditional body that could not be followed";

impl Graphs {
    /// Adds a graph, or replaces what is known of it.
    pub fn note_graph(&mut self, handle: usize, context: usize, nodes: Outcome<Nodes>) {
        let is_body = self.graphs.get(&handle).is_some_and(|known| known.is_body);
        self.forget_graph(handle);
        let graph = Graph { object: Object::new(handle, context), nodes: BTreeMap::new(), is_body };
        self.graphs.insert(handle, graph);
        match nodes {
            Ok(nodes) => nodes.into_iter().for_each(|node| self.note_node(handle, Ok(node))),
            Err(failure) => self.note_node(handle, Err(failure)),
        }
    }

    /// Adds a node to a graph, or replaces what is known of it.
    pub fn note_node(&mut self, graph: usize, node: Outcome<Arc<Node>>) {
        let Some(known) = self.graphs.get_mut(&graph) else { return };
        let Ok(mut node) = node else { return known.object.give_up(UNREADABLE) };
        self.nodes_made += 1;
        let (_, number) = *self.homes.entry(node.handle).or_insert((graph, self.nodes_made));
        // After a recovery the driver has an empty node in the place of these two kinds.
        if let Some(work @ (Work::Allocate(..) | Work::Free(_))) =
            known.nodes.get(&number).map(|it| &it.work)
        {
            Arc::make_mut(&mut node).work = work.clone();
        }
        known.nodes.insert(number, node.clone());
        if let Work::Conditional(condition, contents) = &node.work {
            let context = known.object.context;
            for (&body, nodes) in condition.bodies.iter().zip(contents) {
                self.note_graph(body, context, Ok(nodes.clone()));
                self.graphs.entry(body).and_modify(|body| body.is_body = true);
            }
        }
    }

    pub fn forget_node(&mut self, handle: usize) {
        let Some((graph, number)) = self.homes.remove(&handle) else { return };
        let Some(graph) = self.graphs.get_mut(&graph) else { return };
        let removed = graph.nodes.remove(&number);
        for node in
            graph.nodes.values_mut().filter(|it| it.after.iter().any(|edge| edge.0 == handle))
        {
            Arc::make_mut(node).after.retain(|edge| edge.0 != handle);
        }
        removed.iter().flat_map(|node| node.bodies()).for_each(|&body| self.forget_graph(body));
    }

    pub fn forget_graph(&mut self, handle: usize) {
        for node in self.graphs.remove(&handle).iter().flat_map(|graph| graph.nodes.values()) {
            self.homes.remove(&node.handle);
            node.bodies().iter().for_each(|&body| self.forget_graph(body));
        }
    }

    /// A graph, and the bodies in it at any depth.
    pub fn with_bodies(&self, handle: usize) -> Vec<usize> {
        let nodes = self.graphs.get(&handle).into_iter().flat_map(|graph| graph.nodes.values());
        let bodies = nodes.flat_map(|node| node.bodies()).flat_map(|&it| self.with_bodies(it));
        [handle].into_iter().chain(bodies).collect()
    }

    /// The nodes of a graph that is being followed. Its conditional nodes are brought up to date with
    /// their bodies, and if one of those is no longer followed, nor is the graph.
    pub fn nodes_of(&mut self, handle: usize) -> Option<Nodes> {
        let graph =
            self.graphs.get(&handle).filter(|graph| graph.object.state == State::Carried)?;
        let mut nodes = graph.nodes.clone();
        for node in nodes.values_mut() {
            let Work::Conditional(condition, known) = &node.work else { continue };
            let present = condition.bodies.iter().map(|&body| self.nodes_of(body));
            let Some(present) = present.collect::<Option<Vec<_>>>() else {
                self.graphs.get_mut(&handle)?.object.give_up(BODY_NOT_FOLLOWED);
                return None;
            };
            if !known.iter().zip(&present).all(|(known, present)| node::are_same(known, present)) {
                Arc::make_mut(node).work = Work::Conditional(condition.clone(), present);
            }
        }
        let graph = self.graphs.get_mut(&handle)?;
        graph.nodes = nodes;
        Some(graph.nodes.values().cloned().collect())
    }

    /// The graphs that are no bodies.
    pub fn outermost(&self) -> Vec<usize> {
        self.graphs.iter().filter(|it| !it.1.is_body).map(|it| *it.0).collect()
    }

    pub fn note_executable(
        &mut self,
        handle: usize,
        context: usize,
        source: usize,
        flags: u64,
        nodes: Outcome<Nodes>,
    ) -> &mut Object {
        let mut object = Object::new(handle, context);
        let nodes = nodes.inspect_err(|_| object.give_up(UNREADABLE)).unwrap_or_default();
        let executable = Executable {
            object,
            flags,
            source,
            nodes,
            is_shuffled: false,
            disabled: Vec::new(),
            summary: None,
        };
        &mut self.executables.entry(handle).insert_entry(executable).into_mut().object
    }

    /// Notes that an executable graph has taken its parameters from a graph with these nodes.
    pub fn note_update(&mut self, handle: usize, nodes: Outcome<Nodes>) {
        let Some(executable) = self.executables.get_mut(&handle) else { return };
        executable.summary = None;
        let Some(nodes) = nodes.ok().filter(|nodes| nodes.len() == executable.nodes.len()) else {
            return executable.object.give_up(UNREADABLE);
        };
        executable.is_shuffled |= shape(&nodes) != shape(&executable.nodes);
        if executable.is_shuffled {
            (executable.nodes, executable.source) = (nodes, 0);
            if !executable.disabled.is_empty() {
                executable.object.give_up(SHUFFLED);
            }
            return;
        }
        for (known, node) in executable.nodes.iter_mut().zip(nodes) {
            *known = Arc::new(Node {
                handle: known.handle,
                after: known.after.clone(),
                work: node.work.clone(),
            });
        }
    }

    /// The executable graph `handle`, if a change to one of its nodes can be followed.
    pub fn changeable(&mut self, handle: usize) -> Option<&mut Executable> {
        let executable = self.executables.get_mut(&handle)?;
        executable.summary = None;
        if executable.is_shuffled {
            executable.object.give_up(SHUFFLED);
        }
        Some(executable).filter(|executable| executable.object.state == State::Carried)
    }

    pub fn objects(&mut self) -> impl Iterator<Item = &mut Object> {
        let graphs = self.graphs.values_mut().filter(|it| !it.is_body).map(|it| &mut it.object);
        graphs.chain(self.executables.values_mut().map(|executable| &mut executable.object))
    }

    fn with_nodes(&mut self) -> Vec<(&mut Object, Vec<&Arc<Node>>)> {
        let graphs = self.graphs.values_mut().filter(|it| !it.is_body);
        let graphs = graphs.map(|it| (&mut it.object, it.nodes.values().collect()));
        let executables =
            self.executables.values_mut().map(|it| (&mut it.object, it.nodes.iter().collect()));
        graphs.chain(executables).collect()
    }

    /// The memory that the graphs which the driver has allocate for themselves, with its context.
    pub fn allocations(&mut self) -> Vec<(Range<usize>, usize)> {
        let alive = self.with_nodes().into_iter().filter(|it| !it.0.is_gone());
        let alive = alive.filter(|it| it.0.state != State::Orphaned);
        let of_one = |(object, nodes): (&mut Object, Vec<&Arc<Node>>)| -> Vec<_> {
            allocated_by(&nodes).map(|range| (range.clone(), object.context)).collect()
        };
        alive.flat_map(of_one).collect()
    }

    /// Marks each graph that allocates memory in `range` as lost.
    pub fn lose_those_allocating_in(&mut self, range: &Range<usize>, why: &'static str) {
        for (object, nodes) in
            self.with_nodes().into_iter().filter(|it| it.0.state == State::Carried)
        {
            if allocated_by(&nodes).any(|it| overlap(it, range)) {
                object.state = State::Lost(why);
            }
        }
    }

    /// Gives up each graph that has something which the record cannot bring back.
    pub fn check_against(&mut self, record: &Record) {
        self.outermost().into_iter().for_each(|graph| _ = self.nodes_of(graph));
        for (object, nodes) in self.with_nodes() {
            nodes.iter().find_map(|node| node.obstacle(record)).inspect(|why| object.give_up(why));
            if !frees_what_it_allocates(&nodes) {
                object.give_up("a graph whose memory outlives its launch, or that frees another's");
            }
        }
    }
}

fn allocated_by<'a>(nodes: &'a [&Arc<Node>]) -> impl Iterator<Item = &'a Range<usize>> {
    nodes
        .iter()
        .filter_map(|it| if let Work::Allocate(range, _) = &it.work { Some(range) } else { None })
}

fn frees_what_it_allocates(nodes: &[&Arc<Node>]) -> bool {
    let mut allocated: Vec<_> = allocated_by(nodes).map(|range| range.start).collect();
    let freed =
        |it: &&Arc<Node>| if let Work::Free(address) = it.work { Some(address) } else { None };
    let mut freed: Vec<_> = nodes.iter().filter_map(freed).collect();
    allocated.sort_unstable();
    freed.sort_unstable();
    allocated == freed
}

const SHUFFLED: &str = "a graph that was changed both by node and from a graph in another order";

/// Each node's edges, by the positions of the nodes.
fn shape(nodes: &Nodes) -> Vec<Vec<(Option<usize>, u64)>> {
    let positions: WordMap<_, _> =
        nodes.iter().enumerate().map(|(at, node)| (node.handle, at)).collect();
    let edges = |node: &Arc<Node>| {
        node.after.iter().map(|edge| (positions.get(&edge.0).copied(), edge.1)).collect()
    };
    nodes.iter().map(edges).collect()
}
