//! What is not carried, which a recovery names before it would lose it.

macro_rules! not_carried_rows {
    ($next:ident $($later:ident)*; $($groups:tt)*) => {
        $next! { $($later)*; $($groups)* [leading call real;
            Device cuMemAllocManaged: (made: Out<CUdeviceptr>)
                => losses::make_memory(call, "managed memory", made);
            Device cuLibraryGetManaged: (address: Pointer, bytes: Pointer, library: CUlibrary)
                => losses::leave(call, "a managed variable", library);
            Device cuMemPoolImportPointer: (made: Out<CUdeviceptr>)
                => losses::make_memory(call, "memory from a pool of another process", made);
            Device cuMemPoolImportFromShareableHandle: (made: Out<CUmemoryPool>)
                => losses::make(call, "a pool of another process", made, Key::Handle,
                    Life::Process);
            Device cuEventCreateFromEGLSync: (made: Out<CUevent>)
                => losses::make_handle(call, "an event from graphics", made);
            Device cuArray3DCreate cuArrayCreate: (made: Out<Pointer>)
                => losses::make_handle(call, "an array of CUDA 3", made.cast());
            Device cuExternalMemoryGetMappedMipmappedArray: (made: Out<Pointer>)
                => losses::make_handle(call, "external memory or a semaphore", made.cast());
            Device cuSurfObjectCreate: (made: Out<usize>, resource: In<CUDA_RESOURCE_DESC>)
                => arrays::create_surface(call, made, resource.read()?);
            Device cuSurfRefSetArray: (surface: Pointer, array: Pointer)
                => arrays::expose(call, array.0, arrays::WRITTEN_BY_KERNELS);
            Record cuSurfObjectDestroy: (surface: usize)
                => objects::release(call, Key::Surface(surface, call.local.context()));
            Device cuMemcpy2D cuMemcpy2DAsync cuMemcpy2DUnaligned cuMemcpy3D cuMemcpy3DAsync: ()
                => losses::leave(call, "what a copy of CUDA 3 may have written to an array", 0);
            Device cuMemcpyAtoA cuMemcpyDtoA cuMemcpyHtoA cuMemcpyHtoAAsync: (array: Pointer)
                => arrays::expose(call, array.0, "an array that a function of CUDA 3 has written");
            Device cuTexRefCreate: (made: Out<Pointer>)
                => losses::make_handle(call, "a texture reference", made.cast());
            Device cuModuleGetSurfRef cuModuleGetTexRef: (found: Pointer, module: CUmodule)
                => losses::leave(call, "a texture or surface reference", module);
            Device cuLibraryGetUnifiedFunction: (found: Pointer, library: CUlibrary)
                => losses::leave(call, "a pointer to a unified function", library);
            Device cuLinkCreate cuLinkCreate_v2:
                (count: u32, names: Pointer, values: Pointer, made: Out<Pointer>)
                => losses::make_handle(call, "a link that is under way", made.cast());
            Device cuGraphicsEGLRegisterImage cuGraphicsGLRegisterBuffer cuGraphicsGLRegisterImage
                cuGraphicsVDPAURegisterOutputSurface cuGraphicsVDPAURegisterVideoSurface:
                (made: Out<Pointer>)
                => losses::make_handle(call, "a graphics resource", made.cast());
            Device cuImportExternalMemory cuImportExternalSemaphore: (made: Out<Pointer>)
                => losses::make_handle(call, "external memory or a semaphore", made.cast());
            Device cuExternalMemoryGetMappedBuffer: (made: Out<CUdeviceptr>)
                => losses::make_memory(call, "external memory or a semaphore", made);
            Record cuDestroyExternalMemory cuDestroyExternalSemaphore
                cuGraphicsUnregisterResource cuLinkDestroy cuTexRefDestroy:
                (handle: Pointer)
                => objects::destroy(call, handle.0);
            Device cuFuncSetBlockShape cuFuncSetSharedSize cuParamSetSize cuParamSetTexRef
                cuParamSetf cuParamSeti cuParamSetv:
                (function: CUfunction)
                => losses::leave(call, "a CUDA 3 launch's state", function);
            Device cuCoredumpRegisterCompleteCallback cuCoredumpRegisterStartCallback
                cuCoredumpSetAttributeGlobal: ()
                => losses::leave(call, "a global setting or a callback for core dumps", 0);
            Device cuCtxAttach cuCtxDetach cuEGLApiInit
                cuEGLStreamConsumerAcquireFrame cuEGLStreamConsumerConnect
                cuEGLStreamConsumerConnectWithFlags cuEGLStreamConsumerDisconnect
                cuEGLStreamConsumerReleaseFrame cuEGLStreamProducerConnect
                cuEGLStreamProducerDisconnect cuEGLStreamProducerPresentFrame
                cuEGLStreamProducerReturnFrame cuGLCtxCreate cuGLCtxCreate_v2 cuGLInit
                cuGLMapBufferObject cuGLMapBufferObjectAsync cuGLMapBufferObjectAsync_v2
                cuGLMapBufferObjectAsync_v2_ptsz cuGLMapBufferObject_v2 cuGLMapBufferObject_v2_ptds
                cuGLRegisterBufferObject cuGLSetBufferObjectMapFlags cuLogicalEndpointAddDevice
                cuLogicalEndpointBindAddr cuLogicalEndpointBindMem cuLogicalEndpointCreate
                cuLogicalEndpointDestroy cuLogicalEndpointExport cuLogicalEndpointIdRelease
                cuLogicalEndpointIdReserve cuLogicalEndpointImport cuLogicalEndpointUnbind
                cuMemAlloc cuMemAllocHost cuMemAllocPitch cuModuleGetGlobal
                cuStreamBeginCaptureToCig cuStreamBeginCaptureToCig_ptsz
                cuStreamBeginRecaptureToGraph cuStreamBeginRecaptureToGraph_ptsz
                cuStreamEndCaptureToCig cuStreamEndCaptureToCig_ptsz cuVDPAUCtxCreate
                cuVDPAUCtxCreate_v2: ()
                => losses::leave(call, "what this function makes or changes", 0);

            // These use only what is noted elsewhere, and leave nothing of their own.
            Device cuArray3DGetDescriptor cuArray3DGetDescriptor_v2 cuArrayGetDescriptor
                cuArrayGetDescriptor_v2 cuArrayGetMemoryRequirements cuArrayGetPlane
                cuArrayGetSparseProperties cuCoredumpDeregisterCompleteCallback
                cuCoredumpDeregisterStartCallback cuGLUnmapBufferObject cuGLUnmapBufferObjectAsync
                cuGLUnregisterBufferObject
                cuGraphicsMapResources cuGraphicsMapResources_ptsz
                cuGraphicsResourceGetMappedEglFrame cuGraphicsResourceGetMappedMipmappedArray
                cuGraphicsResourceGetMappedPointer cuGraphicsResourceGetMappedPointer_v2
                cuGraphicsResourceSetMapFlags cuGraphicsResourceSetMapFlags_v2
                cuGraphicsSubResourceGetMappedArray cuGraphicsUnmapResources
                cuGraphicsUnmapResources_ptsz cuGreenCtxGetId cuLinkAddData
                cuLinkAddData_v2 cuLinkAddFile cuLinkAddFile_v2 cuLinkComplete cuMemMapArrayAsync
                cuMemMapArrayAsync_ptsz cuMemcpyAtoD cuMemcpyAtoH cuMemcpyAtoHAsync
                cuMipmappedArrayGetMemoryRequirements
                cuMipmappedArrayGetSparseProperties cuSurfObjectGetResourceDesc
                cuSurfRefGetArray cuTexObjectGetResourceDesc
                cuTexObjectGetResourceViewDesc cuTexObjectGetTextureDesc cuTexRefGetAddress
                cuTexRefGetAddressMode cuTexRefGetAddress_v2 cuTexRefGetArray cuTexRefGetBorderColor
                cuTexRefGetFilterMode cuTexRefGetFlags cuTexRefGetFormat cuTexRefGetMaxAnisotropy
                cuTexRefGetMipmapFilterMode cuTexRefGetMipmapLevelBias cuTexRefGetMipmapLevelClamp
                cuTexRefGetMipmappedArray cuTexRefSetAddress cuTexRefSetAddress2D
                cuTexRefSetAddress2D_v2 cuTexRefSetAddress2D_v3 cuTexRefSetAddressMode
                cuTexRefSetAddress_v2 cuTexRefSetArray cuTexRefSetBorderColor cuTexRefSetFilterMode
                cuTexRefSetFlags cuTexRefSetFormat cuTexRefSetMaxAnisotropy
                cuTexRefSetMipmapFilterMode cuTexRefSetMipmapLevelBias cuTexRefSetMipmapLevelClamp
                cuTexRefSetMipmappedArray cuWaitExternalSemaphoresAsync
                cuWaitExternalSemaphoresAsync_ptsz: ()
                => call.forward();
        ] }
    };
}
