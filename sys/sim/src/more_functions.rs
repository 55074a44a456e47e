//! The functions that the simulator has beyond those that relight's own table calls.

/// Passes each function that only the drop-in driver and its programs call to the macro `$then`.
#[doc(hidden)]
#[macro_export]
macro_rules! with_more_functions {
    ($then:ident) => {
        $then! {
            cuCtxEnablePeerAccess(peer: u64, flags: c_uint);

            cuMemAllocManaged(address: *mut u64, bytes: usize, flags: c_uint);
            cuMemAllocAsync(address: *mut u64, bytes: usize, stream: CUstream);
            cuMemAllocHost_v2(address: *mut usize, bytes: usize);
            cuMemHostAlloc(address: *mut usize, bytes: usize, flags: c_uint);
            cuMemFreeHost(address: usize);
            cuMemGetAddressRange_v2(start: *mut u64, bytes: *mut usize, address: u64);
            cuMemcpyHtoD_v2(to: u64, from: *const c_void, bytes: usize);
            cuMemcpyDtoH_v2(to: *mut c_void, from: u64, bytes: usize);
            cuMemGetAccess(flags: *mut u64, location: *const CUmemLocation, address: u64);
            cuPointerGetAttributes(count: c_uint, attributes: *const c_uint, values: *const *mut c_void, address: u64);
            cuIpcGetMemHandle(handle: *mut CUipcMemHandle, address: u64);
            cuIpcOpenMemHandle_v2(address: *mut u64, handle: CUipcMemHandle, flags: c_uint);
            cuIpcCloseMemHandle(address: u64);
            cuIpcGetEventHandle(handle: *mut CUipcEventHandle, event: CUevent);
            cuIpcOpenEventHandle(event: *mut CUevent, handle: CUipcEventHandle);
            cuMulticastCreate(object: *mut u64, properties: *const [usize; 4]);
            cuMulticastAddDevice(object: u64, device: CUdevice);
            cuMulticastBindMem(object: u64, at: usize, memory: u64, offset: usize, bytes: usize, flags: u64);
            cuMulticastUnbind(object: u64, device: CUdevice, at: usize, bytes: usize);
            cuMemcpy3DAsync_v2(copy: *const CUDA_MEMCPY3D, stream: CUstream);
            cuMemcpy3DPeerAsync(copy: *const CUDA_MEMCPY3D, stream: CUstream);
            cuMemcpyBatchAsync_v2(to: *const u64, from: *const u64, bytes: *const usize, count: usize, attributes: usize, indices: usize, attribute_count: usize, stream: CUstream);
            cuArray3DCreate_v2(array: *mut u64, description: *const CUDA_ARRAY3D_DESCRIPTOR);
            cuArrayDestroy(array: u64);
            cuMipmappedArrayCreate(mipmap: *mut u64, description: *const CUDA_ARRAY3D_DESCRIPTOR, levels: c_uint);
            cuMipmappedArrayGetLevel(array: *mut u64, mipmap: u64, level: c_uint);
            cuMipmappedArrayDestroy(mipmap: u64);
            cuSurfObjectCreate(surface: *mut u64, resource: *const CUDA_RESOURCE_DESC);
            cuSurfObjectDestroy(surface: u64);
            cuTexObjectCreate(texture: *mut u64, resource: *const CUDA_RESOURCE_DESC, sampling: usize, view: usize);
            cuTexObjectGetResourceDesc(resource: *mut CUDA_RESOURCE_DESC, texture: u64);
            cuTexObjectDestroy(texture: u64);

            cuDeviceGetDevResource(device: CUdevice, resource: *mut CUdevResource, which: c_uint);
            cuGreenCtxGetDevResource(green: u64, resource: *mut CUdevResource, which: c_uint);
            cuDevSmResourceSplitByCount(groups: *mut CUdevResource, count: *mut c_uint, whole: *const CUdevResource, remainder: *mut CUdevResource, flags: c_uint, least: c_uint);
            cuDevResourceGenerateDesc(description: *mut u64, resources: *const CUdevResource, count: c_uint);
            cuGreenCtxCreate(green: *mut u64, description: u64, device: CUdevice, flags: c_uint);
            cuGreenCtxDestroy(green: u64);
            cuCtxFromGreenCtx(context: *mut u64, green: u64);
            cuGreenCtxStreamCreate(stream: *mut CUstream, green: u64, flags: c_uint, priority: c_int);
            cuStreamGetGreenCtx(stream: CUstream, green: *mut u64);

            cuStreamCreate(stream: *mut CUstream, flags: c_uint);
            cuStreamGetFlags(stream: CUstream, flags: *mut c_uint);
            cuStreamAddCallback(stream: CUstream, function: usize, data: usize, flags: c_uint);
            cuLaunchHostFunc(stream: CUstream, function: usize, data: usize);
            cuEventSynchronize(event: CUevent);

            cuModuleGetLoadingMode(mode: *mut c_uint);
            cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
            cuLibraryLoadData(library: *mut u64, image: *const c_void, options: usize, values: usize, count: c_uint, own_options: usize, own_values: usize, own_count: c_uint);
            cuLibraryUnload(library: u64);
            cuLibraryGetKernel(kernel: *mut u64, library: u64, name: *const c_char);
            cuLibraryGetGlobal(address: *mut u64, bytes: *mut usize, library: u64, name: *const c_char);
            cuLibraryGetModule(module: *mut CUmodule, library: u64);
            cuKernelGetFunction(function: *mut CUfunction, kernel: u64);
            cuKernelGetAttribute(value: *mut c_int, attribute: c_uint, kernel: u64, device: CUdevice);
            cuKernelSetAttribute(attribute: c_uint, value: c_int, kernel: u64, device: CUdevice);

            cuUserObjectCreate(object: *mut u64, data: usize, destructor: usize, count: c_uint, flags: c_uint);
            cuUserObjectRetain(object: u64, count: c_uint);
            cuUserObjectRelease(object: u64, count: c_uint);
            cuGraphRetainUserObject(graph: u64, object: u64, count: c_uint, flags: c_uint);

            cuGraphCreate(graph: *mut u64, flags: c_uint);
            cuGraphGetNodes(graph: u64, nodes: *mut u64, count: *mut usize);
            cuGraphNodeGetType(node: u64, kind: *mut c_uint);
            cuGraphNodeGetDependencies_v2(node: u64, nodes: *mut u64, data: usize, count: *mut usize);
            cuGraphKernelNodeGetParams_v2(node: u64, launch: *mut CUDA_KERNEL_NODE_PARAMS_v2);
            cuGraphMemcpyNodeGetParams(node: u64, copy: *mut CUDA_MEMCPY3D);
            cuGraphMemsetNodeGetParams(node: u64, fill: *mut CUDA_MEMSET_NODE_PARAMS);
            cuGraphDestroyNode(node: u64);
            cuGraphAddEmptyNode(node: *mut u64, graph: u64, after: *const u64, count: usize);
            cuGraphAddKernelNode_v2(node: *mut u64, graph: u64, after: *const u64, count: usize, launch: *const CUDA_KERNEL_NODE_PARAMS_v2);
            cuGraphAddMemcpyNode(node: *mut u64, graph: u64, after: *const u64, count: usize, copy: *const CUDA_MEMCPY3D, context: u64);
            cuGraphAddMemsetNode(node: *mut u64, graph: u64, after: *const u64, count: usize, fill: *const CUDA_MEMSET_NODE_PARAMS, context: u64);
            cuGraphAddMemAllocNode(node: *mut u64, graph: u64, after: *const u64, count: usize, allocation: *mut CUDA_MEM_ALLOC_NODE_PARAMS);
            cuGraphAddMemFreeNode(node: *mut u64, graph: u64, after: *const u64, count: usize, address: u64);
            cuGraphConditionalHandleCreate(variable: *mut u64, graph: u64, context: u64, default: c_uint, flags: c_uint);
            cuGraphAddNode(node: *mut u64, graph: u64, after: *const u64, count: usize, work: *mut CUgraphNodeParams);
            cuGraphMemAllocNodeGetParams(node: u64, allocation: *mut CUDA_MEM_ALLOC_NODE_PARAMS);
            cuGraphMemFreeNodeGetParams(node: u64, address: *mut u64);
            cuGraphAddDependencies_v2(graph: u64, from: *const u64, to: *const u64, data: usize, count: usize);
            cuGraphExecUpdate_v2(executable: u64, graph: u64, result: usize);
            cuGraphExecKernelNodeSetParams_v2(executable: u64, node: u64, launch: *const CUDA_KERNEL_NODE_PARAMS_v2);
        }
    };
}
