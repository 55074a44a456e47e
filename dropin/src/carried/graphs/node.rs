//! One node of a graph, as the driver's query functions describe it.

use super::conditions::{self, Condition};
use crate::carried::arrays;
use crate::carried::parameters::{self, Copied, Passed};
use crate::carried::record::{self, Record};
use crate::driver::types::*;
use crate::driver::{Outcome, contexts};
use relight::Code;
use relight_sys::restart::heap;
use relight_sys::types::{CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_LOCATION_TYPE_DEVICE};
use std::ops::Range;
use std::sync::Arc;

/// A graph's nodes, in the order in which they were made. They are shared until one changes.
pub type Nodes = Vec<Arc<Node>>;

#[derive(Clone)]
pub struct Node {
    pub handle: usize,
    /// The nodes that it depends on, each with the 8 bytes of that edge's data.
    pub after: Vec<(usize, u64)>,
    pub work: Work,
}

#[derive(Clone)]
pub enum Work {
    Kernel(Kernel),
    /// With the context that does it.
    Copy(Box<CUDA_MEMCPY3D>, usize),
    Fill(CUDA_MEMSET_NODE_PARAMS, usize),
    /// A function and its data.
    Host([usize; 2]),
    /// Values to write or to wait for. The header points to nothing.
    Batch(CUDA_BATCH_MEM_OP_NODE_PARAMS, Vec<CUstreamBatchMemOpParams>),
    Child(Nodes),
    /// With the nodes of each of its bodies.
    Conditional(Condition, Vec<Nodes>),
    Empty,
    Wait(Needed),
    Record(Needed),
    /// The graph's own memory, and whether that is ordinary memory which only its device can reach.
    Allocate(Range<usize>, bool),
    Free(usize),
    NotCarried(&'static str),
}

#[derive(Clone)]
pub struct Kernel {
    pub needed: Needed,
    launch: CUDA_KERNEL_NODE_PARAMS_v2,
    pub arguments: Copied,
    pub attributes: Vec<(u32, CUlaunchAttributeValue)>,
}

/// A handle that a node uses, and the entry that brings it back.
#[derive(Clone, Copy)]
pub struct Needed {
    pub handle: usize,
    maker: Option<record::Id>,
}

impl Needed {
    fn new(handle: usize) -> Needed {
        Needed { handle, maker: record::lock().maker_of(handle) }
    }

    /// The handle, if the driver has it.
    pub fn get(self) -> Outcome<usize> {
        heap::tag_of(self.handle).map(|_| self.handle).ok_or(Code::INVALID_HANDLE.into())
    }
}

/// # Safety
/// The graph must be alive.
pub unsafe fn read_graph(graph: CUgraph) -> Outcome<Nodes> {
    let mut count = 0usize;
    // SAFETY: passed on to the caller, and the list has room for the count.
    unsafe {
        cu!(cuGraphGetNodes(graph, Out::NULL, &mut count))?;
        let mut handles = vec![0usize; count];
        if count > 0 {
            cu!(cuGraphGetNodes(graph, &mut handles[..], &mut count))?;
        }
        handles.into_iter().map(|handle| Node::read(handle)).collect()
    }
}

/// Whether two lists have nothing but the very same nodes.
pub fn are_same(one: &Nodes, other: &Nodes) -> bool {
    one.iter().map(Arc::as_ptr).eq(other.iter().map(Arc::as_ptr))
}

/// `nodes`, and the nodes in their bodies at any depth.
pub fn with_inner<'a>(nodes: impl IntoIterator<Item = &'a Arc<Node>>) -> Vec<&'a Arc<Node>> {
    let mut all = Vec::new();
    for node in nodes {
        all.push(node);
        if let Work::Conditional(_, bodies) = &node.work {
            all.extend(with_inner(bodies.iter().flatten().collect::<Vec<_>>()));
        }
    }
    all
}

/// The node `handle` among `nodes` or in their bodies, no longer shared.
pub fn find_mut(nodes: &mut Nodes, handle: usize) -> Option<&mut Node> {
    let has = |node: &&mut Arc<Node>| with_inner([&**node]).iter().any(|it| it.handle == handle);
    let node = Arc::make_mut(nodes.iter_mut().find(has)?);
    if node.handle == handle {
        return Some(node);
    }
    let Work::Conditional(_, bodies) = &mut node.work else { return None };
    bodies.iter_mut().find_map(|body| find_mut(body, handle))
}

impl Node {
    /// # Safety
    /// The node must be alive.
    pub unsafe fn read(handle: usize) -> Outcome<Arc<Node>> {
        let mut count = 0usize;
        // SAFETY: passed on to the caller, and both lists have room for the count.
        unsafe {
            cu!(cuGraphNodeGetDependencies_v2(handle, Out::NULL, Out::NULL, &mut count))?;
            let (mut before, mut data) = (vec![0usize; count], vec![0u64; count]);
            if count > 0 {
                cu!(cuGraphNodeGetDependencies_v2(
                    handle,
                    &mut before[..],
                    &mut data[..],
                    &mut count
                ))?;
            }
            Ok(Arc::new(Node {
                handle,
                after: before.into_iter().zip(data).collect(),
                work: Work::read(handle)?,
            }))
        }
    }

    /// The handles of its bodies, if it is a conditional node.
    pub fn bodies(&self) -> &[CUgraph] {
        if let Work::Conditional(condition, _) = &self.work { &condition.bodies } else { &[] }
    }

    /// Why it cannot be built again, if it cannot.
    pub fn obstacle(&self, record: &Record) -> Option<&'static str> {
        match &self.work {
            Work::NotCarried(why) => Some(why),
            Work::Allocate(_, false) => Some("a graph that allocates special or shared memory"),
            Work::Child(nodes) if nodes.iter().any(|it| matches!(it.work, Work::Allocate(..))) => {
                Some("a graph whose child graph allocates memory")
            }
            Work::Child(nodes) => nodes.iter().find_map(|node| node.obstacle(record)),
            Work::Conditional(_, bodies) => {
                bodies.iter().flatten().find_map(|node| node.obstacle(record))
            }
            Work::Kernel(Kernel { needed, .. }) | Work::Wait(needed) | Work::Record(needed) => {
                let is_carried = needed.maker.is_some_and(|id| record.is_carried(id));
                (!is_carried).then_some("a graph whose kernel or event is gone, or is not carried")
            }
            _ => None,
        }
    }
}

impl Work {
    /// # Safety
    /// The node must be alive.
    pub unsafe fn read(node: usize) -> Outcome<Work> {
        let (mut kind, mut handle) = (0u32, 0usize);
        // SAFETY: passed on to the caller, and each pointer is to what that query fills.
        unsafe {
            cu!(cuGraphNodeGetType(node, &mut kind))?;
            Ok(match kind {
                CU_GRAPH_NODE_TYPE_KERNEL => Kernel::read(node)?,
                CU_GRAPH_NODE_TYPE_MEMCPY => {
                    let mut copy = Box::<CUDA_MEMCPY3D>::default();
                    cu!(cuGraphMemcpyNodeGetParams(node, &mut *copy))?;
                    if copy.dst.memoryType == CU_MEMORYTYPE_ARRAY {
                        let what = "an array that a graph writes";
                        arrays::give_up(copy.dst.array, what, "the graph functions");
                    }
                    match [copy.src, copy.dst]
                        .iter()
                        .any(|side| side.memoryType == CU_MEMORYTYPE_ARRAY)
                    {
                        true => Work::NotCarried("a graph that copies an array"),
                        false => Work::Copy(copy, contexts::current()),
                    }
                }
                CU_GRAPH_NODE_TYPE_MEMSET => {
                    let mut fill = CUDA_MEMSET_NODE_PARAMS::default();
                    cu!(cuGraphMemsetNodeGetParams(node, &mut fill))?;
                    Work::Fill(fill, contexts::current())
                }
                CU_GRAPH_NODE_TYPE_HOST => {
                    let mut host = [0usize; 2];
                    cu!(cuGraphHostNodeGetParams(node, &mut host))?;
                    Work::Host(host)
                }
                CU_GRAPH_NODE_TYPE_GRAPH => {
                    cu!(cuGraphChildGraphNodeGetGraph(node, &mut handle))?;
                    Work::Child(read_graph(handle)?)
                }
                CU_GRAPH_NODE_TYPE_EMPTY => Work::Empty,
                CU_GRAPH_NODE_TYPE_WAIT_EVENT => {
                    cu!(cuGraphEventWaitNodeGetEvent(node, &mut handle))?;
                    Work::Wait(Needed::new(handle))
                }
                CU_GRAPH_NODE_TYPE_EVENT_RECORD => {
                    cu!(cuGraphEventRecordNodeGetEvent(node, &mut handle))?;
                    Work::Record(Needed::new(handle))
                }
                CU_GRAPH_NODE_TYPE_MEM_ALLOC => {
                    let mut allocation = CUDA_MEM_ALLOC_NODE_PARAMS::default();
                    cu!(cuGraphMemAllocNodeGetParams(node, &mut allocation))?;
                    let CUmemPoolProps { allocType, location, .. } = allocation.poolProps;
                    let is_plain = (allocType, location.type_, allocation.accessDescCount)
                        == (CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_LOCATION_TYPE_DEVICE, 0)
                        && contexts::device_of(contexts::current()) == Some(location.id);
                    Work::Allocate(span(allocation.dptr, allocation.bytesize), is_plain)
                }
                CU_GRAPH_NODE_TYPE_MEM_FREE => {
                    cu!(cuGraphMemFreeNodeGetParams(node, &mut handle))?;
                    Work::Free(handle)
                }
                CU_GRAPH_NODE_TYPE_BATCH_MEM_OP => {
                    let mut batch = CUDA_BATCH_MEM_OP_NODE_PARAMS::default();
                    cu!(cuGraphBatchMemOpNodeGetParams(node, &mut batch))?;
                    let steps = Pointer(std::mem::take(&mut batch.paramArray)).to();
                    Work::Batch(batch, steps.list(batch.count as usize).to_vec())
                }
                CU_GRAPH_NODE_TYPE_CONDITIONAL => match conditions::of(node) {
                    Some(condition) => {
                        let bodies = condition.bodies.iter().map(|&body| read_graph(body));
                        Work::Conditional(condition.clone(), bodies.collect::<Outcome<_>>()?)
                    }
                    None => Work::NotCarried("a graph with a condition whose making was not seen"),
                },
                _ => Work::NotCarried("a graph with a semaphore, or a node of an unknown kind"),
            })
        }
    }
}

impl Kernel {
    unsafe fn read(node: usize) -> Outcome<Work> {
        let mut launch = CUDA_KERNEL_NODE_PARAMS_v2::default();
        // SAFETY: the node is alive, and owns the arguments that the query points to.
        unsafe {
            cu!(cuGraphKernelNodeGetParams_v2(node, &mut launch))?;
            // A library's function is another object in each context, so its kernel is named.
            let handle = if launch.kern != 0 { launch.kern } else { launch.func };
            launch.func = if launch.kern != 0 { 0 } else { launch.func };
            let passed = Passed {
                list: Pointer(launch.kernelParams).to(),
                extra: Pointer(launch.extra).to(),
            };
            let arguments = passed.copy(&parameters::layout_of(handle)?);
            let attribute = |which: u32| {
                let mut value = CUlaunchAttributeValue::default();
                cu!(cuGraphKernelNodeGetAttribute(node, which, &mut value)).ok()?;
                (value != CUlaunchAttributeValue::default()).then_some((which, value))
            };
            let attributes: Vec<_> =
                (1..=CU_LAUNCH_ATTRIBUTE_SHARED_MEMORY_MODE).filter_map(attribute).collect();
            if attributes.iter().any(|it| it.0 == CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE)
            {
                return Ok(Work::NotCarried("a graph that kernels can change"));
            }
            Ok(Work::Kernel(Kernel { needed: Needed::new(handle), launch, arguments, attributes }))
        }
    }

    /// # Safety
    /// The graph must be alive.
    pub unsafe fn add_to(&self, graph: CUgraph, made: Out<CUgraphNode>) -> Outcome {
        self.needed.get()?;
        let list = self.arguments.list();
        let kernel_params = if list.is_empty() { 0 } else { list.as_ptr() as usize };
        let launch =
            CUDA_KERNEL_NODE_PARAMS_v2 { kernelParams: kernel_params, extra: 0, ..self.launch };
        // SAFETY: the graph and the kernel are alive, and the list has the kernel's arguments.
        unsafe {
            cu!(cuGraphAddKernelNode_v2(made, graph, In::NULL, 0, &launch))?;
            let node = made.read()?;
            let set = |(which, value): &(u32, CUlaunchAttributeValue)| {
                cu!(cuGraphKernelNodeSetAttribute(node, *which, value))
            };
            self.attributes.iter().try_for_each(set)
        }
    }
}
