//! Memory.

macro_rules! memory_rows {
    ($next:ident $($later:ident)*; $($groups:tt)*) => {
        $next! { $($later)*; $($groups)* [exact call real;
            Device cuMemAlloc_v2: (made: Out<CUdeviceptr>, bytes: usize)
                => memory::allocate(call, made, bytes);
            Device cuMemAllocPitch_v2:
                (made: Out<CUdeviceptr>, pitch: Out<usize>, width: usize, height: usize,
                    element: u32)
                => memory::allocate_pitched(call, made, pitch, [width, height], element);
            Record cuMemAllocHost_v2: (made: Out<Pointer>, bytes: usize)
                => memory::allocate_pinned(call, made.cast(), bytes, 0);
            Record cuMemHostAlloc: (made: Out<Pointer>, bytes: usize, flags: u32)
                => memory::allocate_pinned(call, made.cast(), bytes, flags);
            Record cuMemFree_v2: (address: CUdeviceptr) => memory::free(call, address, false);
            Record cuMemFreeHost: (address: Pointer) => memory::free(call, address.0, true);
            Record cuMemHostRegister cuMemHostRegister_v2:
                (address: Pointer, bytes: usize, flags: u32)
                => memory::register(call, address.0, bytes, move || real(address, bytes, flags));
            Record cuMemHostUnregister: (address: Pointer) => memory::unregister(call, address.0);
            Device cuMemGetInfo_v2: (free: Out<usize>, total: Out<usize>) => call.forward();

            // Questions about an address.
            Record cuPointerGetAttribute: (value: Pointer, which: u32, address: CUdeviceptr)
                => pointers::get_attribute(call, value, which, address);
            Record cuPointerGetAttributes:
                (count: u32, which: In<u32>, values: In<Pointer>, address: CUdeviceptr)
                => pointers::get_attributes(call, which.list(count as usize), values.list(count as
                    usize), address);
            Device cuPointerSetAttribute: (value: Pointer, which: u32, address: CUdeviceptr)
                => pointers::set_attribute(call, which, address);
            Record cuMemGetAddressRange_v2:
                (start: Out<CUdeviceptr>, bytes: Out<usize>, address: CUdeviceptr)
                => pointers::get_range(call, start, bytes, address);
            Record cuMemHostGetFlags: (flags: Out<u32>, address: Pointer)
                => pointers::get_pinned_flags(call, flags, address.0);
            Record cuMemHostGetDevicePointer_v2:
                (found: Out<CUdeviceptr>, address: Pointer, flags: u32)
                => pointers::get_device_address(call, found, address.0);

            // Arrays and textures.
            Device cuArrayCreate_v2: (made: Out<Pointer>, description: In<CUDA_ARRAY_DESCRIPTOR>)
                => description.read().and_then(|it| arrays::create_in_2d(call, made, it,
                    move |made| real(made.cast(), (&it).pass())));
            Device cuArray3DCreate_v2: (made: Out<Pointer>, description: In<CUDA_ARRAY3D_DESCRIPTOR>)
                => description.read().and_then(|it| arrays::create(call, made, it,
                    move |made| real(made.cast(), (&it).pass())));
            Device cuMipmappedArrayCreate:
                (made: Out<Pointer>, description: In<CUDA_ARRAY3D_DESCRIPTOR>, levels: u32)
                => description.read().and_then(|it| arrays::create_mipmap(call, made, it,
                    move |made| real(made.cast(), (&it).pass(), levels)));
            Device cuMipmappedArrayGetLevel: (found: Out<Pointer>, mipmap: Pointer, level: u32)
                => arrays::find_level(call, found, mipmap.0, level,
                    move |found, mipmap| real(found.cast(), Pointer(mipmap), level));
            Record cuArrayDestroy cuMipmappedArrayDestroy: (array: Pointer)
                => arrays::destroy(call, array.0);
            Device cuTexObjectCreate:
                (made: Out<usize>, resource: In<CUDA_RESOURCE_DESC>,
                    sampling: In<CUDA_TEXTURE_DESC>, view: In<CUDA_RESOURCE_VIEW_DESC>)
                => textures::create(call, made, resource, sampling, view);
            Record cuTexObjectDestroy: (texture: usize) => textures::destroy(call, texture);

            // Pools.
            Device cuMemPoolCreate: (made: Out<CUmemoryPool>, properties: In<CUmemPoolProps>)
                => pools::create(call, made, properties.read()?);
            Record cuMemPoolDestroy: (pool: CUmemoryPool) => pools::destroy(call, pool);
            Device cuDeviceGetDefaultMemPool cuDeviceGetMemPool:
                (found: Out<CUmemoryPool>, device: CUdevice)
                => pools::find(call, found, Place::of(device), move |found, _| real(found, device));
            Device cuMemGetDefaultMemPool cuMemGetMemPool:
                (found: Out<CUmemoryPool>, location: In<CUmemLocation>, kind: u32)
                => pools::find(call, found, Place { location: location.read()?, kind }, move |found,
                    location| real(found, location, kind));
            Device cuDeviceSetMemPool: (device: CUdevice, pool: CUmemoryPool)
                => pools::make_current(call, pool, Place::of(device), move |_, pool| real(device,
                    pool));
            Device cuMemSetMemPool: (location: In<CUmemLocation>, kind: u32, pool: CUmemoryPool)
                => pools::make_current(call, pool, Place { location: location.read()?, kind }, move
                    |location, pool| real(location, kind, pool));
            Device cuMemPoolSetAttribute: (pool: CUmemoryPool, which: u32, value: Pointer)
                => pools::set_attribute(call, pool, which, value);
            Device cuMemPoolGetAttribute: (pool: CUmemoryPool, which: u32, value: Pointer)
                => pools::get_attribute(call, pool, which, value);
            Device cuMemPoolSetAccess:
                (pool: CUmemoryPool, changes: In<CUmemAccessDesc>, count: usize)
                => pools::set_access(call, pool, changes.list(count));
            Record cuMemPoolTrimTo: (pool: CUmemoryPool, kept: usize)
                => pools::trim(call, pool, kept);
            Device cuMemAllocAsync cuMemAllocAsync_ptsz:
                (made: Out<CUdeviceptr>, bytes: usize, stream: CUstream)
                => pools::allocate(call, made, bytes, None, stream);
            Device cuMemAllocFromPoolAsync cuMemAllocFromPoolAsync_ptsz:
                (made: Out<CUdeviceptr>, bytes: usize, pool: CUmemoryPool, stream: CUstream)
                => pools::allocate(call, made, bytes, Some(pool), stream);
            Record cuMemFreeAsync cuMemFreeAsync_ptsz: (address: CUdeviceptr, stream: CUstream)
                => pools::free(call, address, stream);

            // Virtual memory.
            Device cuMemAddressReserve:
                (made: Out<CUdeviceptr>, bytes: usize, alignment: usize, hint: CUdeviceptr,
                    flags: u64)
                => virtual_memory::reserve(call, made, bytes, alignment, hint, flags);
            Record cuMemAddressFree: (start: CUdeviceptr, bytes: usize)
                => virtual_memory::unreserve(call, span(start, bytes));
            Device cuMemGetAllocationGranularity:
                (bytes: Out<usize>, properties: In<CUmemAllocationProp>, which: u32)
                => call.forward();
            Device cuMemCreate:
                (made: Out<CUmemGenericAllocationHandle>, bytes: usize,
                    properties: In<CUmemAllocationProp>, flags: u64)
                => virtual_memory::create(call, made, bytes, properties.read()?, flags);
            Device cuMemRetainAllocationHandle:
                (found: Out<CUmemGenericAllocationHandle>, address: Pointer)
                => virtual_memory::retain(call, found, address.0);
            Record cuMemRelease: (handle: CUmemGenericAllocationHandle)
                => virtual_memory::release(call, handle);
            Device cuMemMap:
                (start: CUdeviceptr, bytes: usize, offset: usize,
                    handle: CUmemGenericAllocationHandle, flags: u64)
                => virtual_memory::map(span(start, bytes), offset, handle, |handle| real(start,
                    bytes, offset, handle, flags));
            Record cuMemUnmap: (start: CUdeviceptr, bytes: usize)
                => virtual_memory::unmap(call, span(start, bytes));
            Device cuMemSetAccess:
                (start: CUdeviceptr, bytes: usize, changes: In<CUmemAccessDesc>, count: usize)
                => virtual_memory::set_access(call, span(start, bytes), changes.list(count));
            Device cuMemGetAllocationPropertiesFromHandle:
                (properties: Out<CUmemAllocationProp>, handle: CUmemGenericAllocationHandle)
                => virtual_memory::get_properties(properties, handle, |handle| real(properties,
                    handle));

            // Memory and events that are shared.
            Device cuIpcGetMemHandle: (handle: Out<CUipcMemHandle>, address: CUdeviceptr)
                => ipc::share_memory(call, handle, address);
            Device cuIpcOpenMemHandle cuIpcOpenMemHandle_v2:
                (made: Out<CUdeviceptr>, handle: CUipcMemHandle, flags: u32)
                => ipc::open_memory(call, made, handle);
            Record cuIpcCloseMemHandle: (address: CUdeviceptr) => ipc::close_memory(call, address);
            Device cuIpcGetEventHandle: (handle: Out<CUipcEventHandle>, event: CUevent)
                => ipc::share_event(call, handle, event);
            Device cuIpcOpenEventHandle: (made: Out<CUevent>, handle: CUipcEventHandle)
                => ipc::open_event(call, made, handle);
            Device cuMemPoolExportPointer: (handle: Pointer, address: CUdeviceptr) => call.forward();
            Device cuMemExportToShareableHandle:
                (exported: Pointer, handle: CUmemGenericAllocationHandle, kind: u32, flags: u64)
                => virtual_memory::export(exported, handle, kind, |handle| real(exported, handle,
                    kind, flags));
            Device cuMemImportFromShareableHandle:
                (made: Out<CUmemGenericAllocationHandle>, exported: Pointer, kind: u32)
                => virtual_memory::import(call, made, exported, kind);
            Device cuMemGetHandleForAddressRange:
                (exported: Pointer, start: CUdeviceptr, bytes: usize, kind: u32, flags: u64)
                => call.forward().map(|()| virtual_memory::disown(exported, kind));
            Device cuMemPoolExportToShareableHandle:
                (exported: Pointer, pool: CUmemoryPool, kind: u32, flags: u64)
                => losses::leave(call, "a pool that other processes use", pool).map(|()|
                    virtual_memory::disown(exported, kind));

            // Multicast.
            Device cuMulticastCreate: (made: Out<CUmemGenericAllocationHandle>, properties: Pointer)
                => multicast::create(call, made, properties);
            Device cuMulticastAddDevice: (object: CUmemGenericAllocationHandle, device: CUdevice)
                => multicast::add_device(object, device, |object| real(object, device));
            Device cuMulticastBindMem:
                (object: CUmemGenericAllocationHandle, at: usize,
                    handle: CUmemGenericAllocationHandle, offset: usize, bytes: usize, flags: u64)
                => multicast::bind_memory(
                    Target { object, device: None, range: span(at, bytes), flags }, handle, offset,
                    |object, handle| real(object, at, handle, offset, bytes, flags));
            Device cuMulticastBindMem_v2:
                (object: CUmemGenericAllocationHandle, device: CUdevice, at: usize,
                    handle: CUmemGenericAllocationHandle, offset: usize, bytes: usize, flags: u64)
                => multicast::bind_memory(
                    Target { object, device: Some(device), range: span(at, bytes), flags }, handle,
                    offset, |object, handle| real(object, device, at, handle, offset, bytes, flags));
            Device cuMulticastBindAddr:
                (object: CUmemGenericAllocationHandle, at: usize, start: CUdeviceptr, bytes: usize,
                    flags: u64)
                => multicast::bind_address(
                    Target { object, device: None, range: span(at, bytes), flags }, start,
                    |object| real(object, at, start, bytes, flags));
            Device cuMulticastBindAddr_v2:
                (object: CUmemGenericAllocationHandle, device: CUdevice, at: usize,
                    start: CUdeviceptr, bytes: usize, flags: u64)
                => multicast::bind_address(
                    Target { object, device: Some(device), range: span(at, bytes), flags }, start,
                    |object| real(object, device, at, start, bytes, flags));
            Record cuMulticastUnbind:
                (object: CUmemGenericAllocationHandle, device: CUdevice, at: usize, bytes: usize)
                => multicast::unbind(call, object, device, span(at, bytes), |object| real(object,
                    device, at, bytes));
        ] }
    };
}
