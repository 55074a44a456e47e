//! The functions that leave nothing in the driver that a program can miss.

macro_rules! passed_on_rows {
    ($next:ident $($later:ident)*; $($groups:tt)*) => {
        $next! { $($later)*; $($groups)* [leading call real;
            Nothing cuDriverGetVersion cuGetErrorName cuGetErrorString cuGetExportTable: ()
                => call.forward_always();

            // Questions that the driver answers without the device.
            Record cuCtxGetApiVersion cuCtxGetFlags cuDeviceCanAccessPeer cuDeviceComputeCapability
                cuDeviceGet cuDeviceGetByPCIBusId cuDeviceGetCount cuDeviceGetLuid
                cuDeviceGetP2PAttribute cuDeviceGetPCIBusId cuDeviceGetProperties cuDeviceGetUuid
                cuDeviceGetUuid_v2 cuDeviceTotalMem cuDeviceTotalMem_v2 cuKernelGetAttribute
                cuLogsCurrent cuLogsDumpToFile cuLogsDumpToMemory: ()
                => call.forward_to_host();

            Device cuCheckpointOperationComplete cuCheckpointProcessCheckpoint
                cuCheckpointProcessGetRestoreThreadId cuCheckpointProcessGetState
                cuCheckpointProcessLock cuCheckpointProcessRestore cuCheckpointProcessUnlock
                cuCoredumpGetAttribute cuCoredumpGetAttributeGlobal cuCtxGetCacheConfig
                cuCtxGetExecAffinity cuCtxGetSharedMemConfig
                cuCtxResetPersistingL2Cache cuDevSmResourceSplit
                cuDeviceGetCliqueCount cuDeviceGetCliqueInfo
                cuDeviceGetExecAffinitySupport cuDeviceGetFabricClusterUuid
                cuDeviceGetGraphMemAttribute cuDeviceGetHostAtomicCapabilities
                cuDeviceGetNvSciSyncAttributes cuDeviceGetP2PAtomicCapabilities
                cuDeviceGetTexture1DLinearMaxWidth cuDeviceGraphMemTrim cuDeviceSetGraphMemAttribute
                cuDriverGetGpuCodeIsaVersion cuFlushGPUDirectRDMAWrites cuFuncGetAttribute
                cuFuncGetParamCount cuFuncIsLoaded cuFuncLoad cuGLGetDevices cuGLGetDevices_v2
                cuGraphDebugDotPrint cuGraphExecGetFlags
                cuGraphExecGetId cuGraphExternalSemaphoresSignalNodeGetParams
                cuGraphExternalSemaphoresWaitNodeGetParams cuGraphGetEdges cuGraphGetEdges_v2
                cuGraphGetId cuGraphGetRootNodes cuGraphKernelNodeGetParams cuGraphNodeFindInClone
                cuGraphNodeGetContainingGraph cuGraphNodeGetDependencies
                cuGraphNodeGetDependentNodes cuGraphNodeGetDependentNodes_v2 cuGraphNodeGetEnabled
                cuGraphNodeGetLocalId cuGraphNodeGetParams cuGraphNodeGetToolsId cuGraphUpload
                cuGraphUpload_ptsz cuKernelGetParamCount
                cuLogicalEndpointGetLimits cuLogicalEndpointQuery cuMemAdvise cuMemAdvise_v2
                cuMemDiscardAndPrefetchBatchAsync cuMemDiscardAndPrefetchBatchAsync_ptsz
                cuMemDiscardBatchAsync cuMemDiscardBatchAsync_ptsz cuMemFree cuMemGetAccess
                cuMemGetAddressRange cuMemGetAttribute cuMemGetAttribute_v2 cuMemGetInfo
                cuMemGetLocationInfo cuMemHostGetDevicePointer cuMemPoolGetAccess cuMemPrefetchAsync
                cuMemPrefetchAsync_ptsz cuMemPrefetchAsync_v2 cuMemPrefetchAsync_v2_ptsz
                cuMemPrefetchBatchAsync cuMemPrefetchBatchAsync_ptsz cuMemRangeGetAttribute
                cuMemRangeGetAttributes cuMemcpyDtoD cuMemcpyDtoDAsync cuMemcpyDtoH
                cuMemcpyDtoHAsync cuMemcpyHtoD cuMemcpyHtoDAsync cuMemsetD16
                cuMemsetD2D16 cuMemsetD2D32 cuMemsetD2D8 cuMemsetD32 cuMemsetD8
                cuMulticastGetGranularity cuOccupancyAvailableDynamicSMemPerBlock
                cuOccupancyMaxActiveBlocksPerMultiprocessor
                cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags cuOccupancyMaxActiveClusters
                cuOccupancyMaxPotentialBlockSize cuOccupancyMaxPotentialBlockSizeWithFlags
                cuOccupancyMaxPotentialClusterSize cuProfilerInitialize cuProfilerStart
                cuProfilerStop cuStreamAttachMemAsync cuStreamAttachMemAsync_ptsz
                cuStreamGetDevResource cuStreamGetDevResource_ptsz cuStreamGetGreenCtx
                cuStreamUpdateCaptureDependencies cuStreamUpdateCaptureDependencies_ptsz
                cuStreamUpdateCaptureDependencies_v2 cuStreamUpdateCaptureDependencies_v2_ptsz
                cuTensorMapEncodeIm2col cuTensorMapEncodeIm2colWide cuTensorMapEncodeTiled
                cuTensorMapReplaceAddress cuTensorMapSetAllocationClass cuVDPAUGetDevice: ()
                => call.forward();
        ] }
    };
}
