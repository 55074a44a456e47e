//! The types and constants of `cuda.h` that only the drop-in driver and the simulator use.
//! Handles and pointers are plain words here.
#![allow(missing_docs, non_camel_case_types, non_snake_case)]

use std::ffi::c_uint;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUDA_KERNEL_NODE_PARAMS_v2 {
    pub func: usize,
    pub gridDim: [c_uint; 3],
    pub blockDim: [c_uint; 3],
    pub sharedMemBytes: c_uint,
    pub kernelParams: usize,
    pub extra: usize,
    pub kern: usize,
    pub ctx: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUDA_MEMSET_NODE_PARAMS {
    pub dst: usize,
    pub pitch: usize,
    pub value: c_uint,
    pub elementSize: c_uint,
    pub width: usize,
    pub height: usize,
}

/// The source or the destination of a copy in three dimensions.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Side3D {
    pub position: [usize; 4],
    pub memoryType: c_uint,
    pub host: usize,
    pub device: usize,
    pub array: usize,
    /// In `CUDA_MEMCPY3D_PEER`, which is otherwise the same, a context.
    pub reserved: usize,
    pub pitch: usize,
    pub height: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUDA_MEMCPY3D {
    pub src: Side3D,
    pub dst: Side3D,
    pub extent: [usize; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUDA_LAUNCH_PARAMS {
    pub function: usize,
    pub gridDim: [c_uint; 3],
    pub blockDim: [c_uint; 3],
    pub sharedMemBytes: c_uint,
    pub hStream: usize,
    pub kernelParams: usize,
}

/// The source or the destination of one copy of a batch.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUmemcpy3DOperand {
    pub type_: c_uint,
    /// This and the next two hold for a pointer, and not for an array.
    pub ptr: usize,
    pub rowLength: usize,
    pub layerHeight: usize,
    pub locHint: [c_uint; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUDA_MEMCPY3D_BATCH_OP {
    pub src: CUmemcpy3DOperand,
    pub dst: CUmemcpy3DOperand,
    pub extent: [usize; 3],
    pub srcAccessOrder: c_uint,
    pub flags: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUDA_MEM_ALLOC_NODE_PARAMS {
    pub poolProps: crate::types::CUmemPoolProps,
    pub accessDescs: usize,
    pub accessDescCount: usize,
    pub bytesize: usize,
    pub dptr: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUDA_CONDITIONAL_NODE_PARAMS {
    pub handle: u64,
    pub type_: c_uint,
    pub size: c_uint,
    pub phGraph_out: usize,
    pub ctx: usize,
}

/// The parameters of any kind of node. Of their union, only a conditional node's are declared.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUgraphNodeParams {
    pub type_: c_uint,
    pub reserved0: [c_uint; 3],
    pub conditional: CUDA_CONDITIONAL_NODE_PARAMS,
    pub rest: [u64; 26],
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CUipcMemHandle {
    pub reserved: [u8; 64],
}

pub type CUipcEventHandle = CUipcMemHandle;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUDA_BATCH_MEM_OP_NODE_PARAMS {
    pub ctx: usize,
    pub count: c_uint,
    pub paramArray: usize,
    pub flags: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUstreamBatchMemOpParams {
    pub pad: [u64; 6],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUDA_RESOURCE_DESC {
    pub resType: c_uint,
    /// For memory: its address, its format with its channels, and then either its length or its
    /// width, height and pitch.
    pub res: [usize; 16],
    pub flags: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUDA_TEXTURE_DESC {
    pub words: [c_uint; 26],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUDA_RESOURCE_VIEW_DESC {
    pub words: [u64; 14],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUDA_ARRAY_DESCRIPTOR {
    pub Width: usize,
    pub Height: usize,
    pub Format: c_uint,
    pub NumChannels: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUDA_ARRAY3D_DESCRIPTOR {
    pub Width: usize,
    pub Height: usize,
    pub Depth: usize,
    pub Format: c_uint,
    pub NumChannels: c_uint,
    pub Flags: c_uint,
}

/// Some of a GPU's multiprocessors. It is only copied and compared.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CUdevResource {
    pub words: [[c_uint; 12]; 3],
}

crate::types::constants! {
    CU_AD_FORMAT_UNSIGNED_INT8 = 0x01,
    CU_AD_FORMAT_UNSIGNED_INT16 = 0x02,
    CU_AD_FORMAT_UNSIGNED_INT32 = 0x03,
    CU_AD_FORMAT_SIGNED_INT8 = 0x08,
    CU_AD_FORMAT_SIGNED_INT16 = 0x09,
    CU_AD_FORMAT_SIGNED_INT32 = 0x0a,
    CU_AD_FORMAT_HALF = 0x10,
    CU_AD_FORMAT_FLOAT = 0x20,
    CUDA_ARRAY3D_LAYERED = 1,
    CUDA_ARRAY3D_SURFACE_LDST = 2,
    CUDA_ARRAY3D_CUBEMAP = 4,
    CUDA_ARRAY3D_TEXTURE_GATHER = 8,
    CU_DEV_RESOURCE_TYPE_SM = 1,
    CU_RESOURCE_TYPE_ARRAY = 0,
    CU_RESOURCE_TYPE_MIPMAPPED_ARRAY = 1,
    CU_RESOURCE_TYPE_LINEAR = 2,
    CU_RESOURCE_TYPE_PITCH2D = 3,
    CU_USER_OBJECT_NO_DESTRUCTOR_SYNC = 1,
    CU_EVENT_INTERPROCESS = 4,
    CU_GRAPH_NODE_TYPE_KERNEL = 0,
    CU_GRAPH_NODE_TYPE_MEMCPY = 1,
    CU_GRAPH_NODE_TYPE_MEMSET = 2,
    CU_GRAPH_NODE_TYPE_HOST = 3,
    CU_GRAPH_NODE_TYPE_GRAPH = 4,
    CU_GRAPH_NODE_TYPE_EMPTY = 5,
    CU_GRAPH_NODE_TYPE_WAIT_EVENT = 6,
    CU_GRAPH_NODE_TYPE_EVENT_RECORD = 7,
    CU_GRAPH_NODE_TYPE_MEM_ALLOC = 10,
    CU_GRAPH_NODE_TYPE_MEM_FREE = 11,
    CU_GRAPH_NODE_TYPE_BATCH_MEM_OP = 12,
    CU_GRAPH_NODE_TYPE_CONDITIONAL = 13,
    CU_GRAPH_COND_TYPE_IF = 0,
    CU_GRAPH_COND_TYPE_SWITCH = 2,
    CU_GRAPH_COND_ASSIGN_DEFAULT = 1,
    CU_GRAPH_USER_OBJECT_MOVE = 1,
    CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD = 2,
    CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH = 4,
    CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE = 13,
    CU_LAUNCH_ATTRIBUTE_SHARED_MEMORY_MODE = 18,
    CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT = 1,
    CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT = 2,
    CU_LIBRARY_HOST_UNIVERSAL_FUNCTION_AND_DATA_TABLE = 0,
    CU_LIBRARY_BINARY_IS_PRESERVED = 1,
    CU_JIT_WALL_TIME = 2,
    CU_JIT_GLOBAL_SYMBOL_NAMES = 17,
    CU_JIT_REFERENCED_KERNEL_NAMES = 25,
    CU_JIT_REFERENCED_VARIABLE_NAMES = 27,
    CU_MODULE_LAZY_LOADING = 2,
    CU_LIMIT_CIG_ENABLED = 8,
    CU_MEMORYTYPE_ARRAY = 3,
    CU_MEMORYTYPE_UNIFIED = 4,
    CU_MEMCPY_OPERAND_TYPE_POINTER = 1,
    CU_MEMHOSTALLOC_PORTABLE = 1,
    CU_MEM_CREATE_USAGE_TILE_POOL = 1,
    CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT = 14,
    CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM = 91,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED = 110,
    CU_POINTER_ATTRIBUTE_CONTEXT = 1,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3,
    CU_POINTER_ATTRIBUTE_HOST_POINTER = 4,
    CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6,
    CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
    CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
    CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES = 14,
    CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE = 17,
    CU_POINTER_ATTRIBUTE_MAPPING_SIZE = 18,
    CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR = 19,
    CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT = 5,
    CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH = 6,
    CU_MEMPOOL_ATTR_USED_MEM_CURRENT = 7,
    CU_MEMPOOL_ATTR_USED_MEM_HIGH = 8,
}
