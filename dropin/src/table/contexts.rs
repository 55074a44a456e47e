//! Starting the driver, contexts, and code.

macro_rules! context_rows {
    ($next:ident $($later:ident)*; $($groups:tt)*) => {
        $next! { $($later)*; $($groups)* [exact call real;
            Nothing cuGetProcAddress:
                (name: In<c_char>, found: Out<Pointer>, version: i32, flags: u64)
                => lookup::find(call, name, found, address);
            Nothing cuGetProcAddress_v2:
                (name: In<c_char>, found: Out<Pointer>, version: i32, flags: u64, status: Out<u32>)
                => lookup::find(call, name, found, address);
            Record cuInit: (flags: u32) => {
                loader::hide_missing_functions(address);
                profiler::prepare();
                contexts::init(call)
            };
            Device cuCoredumpSetAttribute: (which: u32, value: Pointer, length: Out<usize>)
                => settings::set_for_dumps(call, which, value, length, move |value, length|
                    real(which, value, length));
            Query cuDeviceGetAttribute: (value: Out<i32>, which: u32, device: CUdevice)
                => call.forward_to_host();
            Record cuDeviceGetName: (name: Out<u8>, room: i32, device: CUdevice)
                => properties::get_name(call, name, room, device);

            // The lives of contexts.
            Record cuCtxCreate cuCtxCreate_v2: (made: Out<CUcontext>, flags: u32, device: CUdevice)
                => contexts::create(call, made, device, false, move |made| real(made, flags,
                    device));
            Record cuCtxCreate_v3:
                (made: Out<CUcontext>, affinities: Pointer, count: i32, flags: u32,
                    device: CUdevice)
                => contexts::create(call, made, device, count != 0, move |made| real(made,
                    Pointer(0), 0, flags, device));
            Record cuCtxCreate_v4:
                (made: Out<CUcontext>, options: Pointer, flags: u32, device: CUdevice)
                => contexts::create(call, made, device, contexts::asks_for_more(options), move
                    |made| real(made, Pointer(0), flags, device));
            Record cuCtxDestroy cuCtxDestroy_v2: (context: CUcontext)
                => contexts::destroy(call, context);
            Record cuDevicePrimaryCtxRetain: (made: Out<CUcontext>, device: CUdevice)
                => contexts::retain_primary(call, made, device);
            Record cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2: (device: CUdevice)
                => contexts::release_primary(call, device);
            Record cuDevicePrimaryCtxReset cuDevicePrimaryCtxReset_v2: (device: CUdevice)
                => contexts::reset_primary(call, device);
            Device cuDevicePrimaryCtxSetFlags cuDevicePrimaryCtxSetFlags_v2:
                (device: CUdevice, flags: u32)
                => contexts::set_primary_flags(call, device, flags);
            Query cuDevicePrimaryCtxGetState:
                (device: CUdevice, flags: Out<u32>, is_active: Out<i32>)
                => contexts::get_primary_state(call, device, flags, is_active);

            // Green contexts.
            Device cuDeviceGetDevResource: (device: CUdevice, found: Out<CUdevResource>, which: u32)
                => green::of_device(call, device, found, which);
            Device cuCtxGetDevResource: (context: CUcontext, found: Out<CUdevResource>, which: u32)
                => green::of_context(call, context, found, which);
            Device cuGreenCtxGetDevResource: (of: Pointer, found: Out<CUdevResource>, which: u32)
                => green::of_green(call, of.0, found, which);
            Device cuDevSmResourceSplitByCount:
                (groups: Out<CUdevResource>, count: Out<u32>, whole: In<CUdevResource>,
                    remainder: Out<CUdevResource>, flags: u32, least: u32)
                => green::split(call, [groups, whole, remainder], count, flags, least);
            Device cuDevResourceGenerateDesc:
                (made: Out<Pointer>, resources: In<CUdevResource>, count: u32)
                => green::describe(call, made, resources.list(count as usize));
            Device cuGreenCtxCreate:
                (made: Out<Pointer>, description: Pointer, device: CUdevice, flags: u32)
                => green::create(call, made, description, device, flags);
            Device cuCtxFromGreenCtx: (found: Out<CUcontext>, of: Pointer)
                => green::convert(call, found, of);
            Device cuGreenCtxStreamCreate:
                (made: Out<CUstream>, of: Pointer, flags: u32, priority: i32)
                => green::create_stream(call, made, of, flags, priority);
            Record cuGreenCtxDestroy: (handle: Pointer) => green::destroy(call, handle.0);

            // What each thread has current.
            Query cuCtxGetCurrent: (context: Out<CUcontext>) => current::get(call, context);
            Record cuCtxSetCurrent: (context: CUcontext) => current::set(call, context);
            Record cuCtxPushCurrent cuCtxPushCurrent_v2: (context: CUcontext)
                => current::push(call, context);
            Record cuCtxPopCurrent cuCtxPopCurrent_v2: (popped: Out<CUcontext>)
                => current::pop(call, popped);
            Query cuCtxGetDevice: (device: Out<CUdevice>) => current::get_device(call, device, 0);
            Query cuCtxGetDevice_v2: (device: Out<CUdevice>, context: CUcontext)
                => current::get_device(call, device, context);
            Record cuCtxGetId: (context: CUcontext, id: Out<u64>)
                => objects::give_id(call, call.context_or_bound(context), id);
            Record cuThreadExchangeStreamCaptureMode: (mode: Out<u32>)
                => current::exchange_capture_mode(call, mode);

            // Their settings.
            Device cuCtxSetLimit: (limit: u32, value: usize)
                => objects::set(call, 0, Life::Context, [limit, 0], move |_| real(limit, value));
            Record cuCtxGetLimit: (value: Out<usize>, limit: u32)
                => properties::get_limit(call, value, limit);
            Device cuCtxSetCacheConfig cuCtxSetFlags cuCtxSetSharedMemConfig: (value: u32)
                => objects::set(call, 0, Life::Context, [0, 0], move |_| real(value));
            Device cuCtxEnablePeerAccess: (peer: CUcontext, flags: u32)
                => contexts::enable_peer(call, peer, move |peer| real(peer, flags));
            Record cuCtxDisablePeerAccess: (peer: CUcontext) => contexts::disable_peer(call, peer);
            Record cuCtxGetStreamPriorityRange: (least: Out<i32>, greatest: Out<i32>)
                => streams::get_priority_range(call, least, greatest);

            // Libraries and modules.
            Record cuLibraryLoadData:
                (made: Out<CUlibrary>, image: Pointer, compiler_names: In<u32>,
                    compiler_values: In<Pointer>, compiler_count: u32, names: In<u32>,
                    values: In<Pointer>, count: u32)
                => code::load_library(call, made, image, Options::read(compiler_names,
                    compiler_values, compiler_count), Options::read(names, values, count));
            Device cuLibraryLoadFromFile:
                (made: Out<CUlibrary>, path: In<c_char>, compiler_names: In<u32>,
                    compiler_values: In<Pointer>, compiler_count: u32, names: In<u32>,
                    values: In<Pointer>, count: u32)
                => code::load_library_file(call, made, path, (compiler_names, compiler_values,
                    compiler_count), Options::read(names, values, count));
            Device cuModuleLoadData cuModuleLoadFatBinary: (made: Out<CUmodule>, image: Pointer)
                => code::load_module(call, made, image, Options::default(), move |made, image, _|
                    real(made, image));
            Device cuModuleLoadDataEx:
                (made: Out<CUmodule>, image: Pointer, count: u32, names: In<u32>,
                    values: In<Pointer>)
                => code::load_module(call, made, image, Options::read(names, values, count), move
                    |made, image, (names, values, count)| real(made, image, count, names, values));
            Device cuModuleLoad: (made: Out<CUmodule>, path: In<c_char>)
                => code::load_module_file(call, made, path);
            Record cuLibraryUnload: (library: CUlibrary) => code::unload(call, library);
            Record cuModuleUnload: (module: CUmodule) => code::unload(call, module);
            Record cuModuleGetLoadingMode: (mode: Out<u32>) => call.forward_to_host();

            // Their parts.
            Record cuLibraryGetKernel: (found: Out<CUkernel>, library: CUlibrary, name: In<c_char>)
                => kernels::find_by_name(call, found, library, name, Kind::Kernel, real);
            Device cuModuleGetFunction: (found: Out<CUfunction>, module: CUmodule, name: In<c_char>)
                => kernels::find_by_name(call, found, module, name, Kind::Function, real);
            Record cuKernelGetFunction: (found: Out<CUfunction>, kernel: CUkernel)
                => kernels::find_function(call, found, kernel, real);
            Device cuFuncGetModule: (found: Out<CUmodule>, function: CUfunction)
                => kernels::find_from(call, found, function, Kind::Module, real);
            Device cuLibraryGetModule: (found: Out<CUmodule>, library: CUlibrary)
                => kernels::find_from(call, found, library, Kind::Module, real);
            Device cuKernelGetLibrary: (found: Out<CUlibrary>, kernel: CUkernel)
                => kernels::find_from(call, found, kernel, Kind::Library, real);
            Device cuLibraryGetKernelCount: (count: Out<u32>, library: CUlibrary) => call.forward();
            Device cuModuleGetFunctionCount: (count: Out<u32>, module: CUmodule) => call.forward();
            Device cuLibraryEnumerateKernels: (list: Out<CUkernel>, room: u32, library: CUlibrary)
                => kernels::enumerate(call, list, room, library, Life::Process, real);
            Device cuModuleEnumerateFunctions: (list: Out<CUfunction>, room: u32, module: CUmodule)
                => kernels::enumerate(call, list, room, module, Life::Context, real);
            Device cuLibraryGetGlobal:
                (address: Out<CUdeviceptr>, bytes: Out<usize>, library: CUlibrary, name: In<c_char>)
                => kernels::find_variable(call, address, library, name);
            Device cuModuleGetGlobal_v2:
                (address: Out<CUdeviceptr>, bytes: Out<usize>, module: CUmodule, name: In<c_char>)
                => kernels::find_variable(call, address, module, name);
            Record cuKernelSetAttribute: (which: u32, value: i32, kernel: CUkernel, device: CUdevice)
                => kernels::set_for_kernel(call, kernel, [which, device as u32], move |kernel|
                    real(which, value, kernel, device));
            Device cuKernelSetCacheConfig: (kernel: CUkernel, value: u32, device: CUdevice)
                => objects::set(call, kernel, Life::Process, [device as u32, 0], move |kernel|
                    real(kernel, value, device));
            Device cuFuncSetAttribute: (function: CUfunction, which: u32, value: i32)
                => objects::set(call, function, Life::Context, [which, 0], move |function|
                    real(function, which, value));
            Device cuFuncSetCacheConfig cuFuncSetSharedMemConfig: (function: CUfunction, value: u32)
                => objects::set(call, function, Life::Context, [0, 0], move |function|
                    real(function, value));
            Query cuFuncGetName: (name: Pointer, function: CUfunction) => call.forward();
            Query cuKernelGetName: (name: Pointer, kernel: CUkernel) => call.forward();
            Device cuFuncGetParamInfo:
                (function: CUfunction, index: usize, offset: Out<usize>, bytes: Out<usize>)
                => call.forward();
            Device cuKernelGetParamInfo:
                (kernel: CUkernel, index: usize, offset: Out<usize>, bytes: Out<usize>)
                => call.forward();

            // Notifications.
            Device cuLogsRegisterCallback: (function: Pointer, data: Pointer, made: Out<Pointer>)
                => objects::make(call, made.cast(), Kind::Notification, move |made| real(function,
                    data, made.cast()));
            Device cuDeviceRegisterAsyncNotification:
                (device: CUdevice, function: Pointer, data: Pointer, made: Out<Pointer>)
                => objects::make(call, made.cast(), Kind::Notification, move |made| real(device,
                    function, data, made.cast()));
            Record cuLogsUnregisterCallback: (handle: Pointer) => objects::destroy(call, handle.0);
            Record cuDeviceUnregisterAsyncNotification: (device: CUdevice, handle: Pointer)
                => objects::destroy(call, handle.0);
        ] }
    };
}
