//! Streams and events, the work that is queued, and the waits for it.

macro_rules! work_rows {
    ($next:ident $($later:ident)*; $($groups:tt)*) => {
        $next! { $($later)*; $($groups)* [exact call real;
            // Streams.
            Record cuStreamCreate: (made: Out<CUstream>, flags: u32)
                => streams::create(call, made, flags, 0, move |made| real(made, flags));
            Record cuStreamCreateWithPriority: (made: Out<CUstream>, flags: u32, priority: i32)
                => streams::create(call, made, flags, priority, move |made| real(made, flags,
                    priority));
            Record cuStreamDestroy cuStreamDestroy_v2: (stream: CUstream)
                => streams::destroy(call, stream);
            Device cuStreamSetAttribute cuStreamSetAttribute_ptsz:
                (stream: CUstream, which: u32, value: In<CUlaunchAttributeValue>)
                => streams::set_attribute(call, stream, which);
            Device cuStreamGetAttribute cuStreamGetAttribute_ptsz:
                (stream: CUstream, which: u32, value: Out<CUlaunchAttributeValue>)
                => call.forward();
            Device cuStreamCopyAttributes cuStreamCopyAttributes_ptsz: (to: CUstream, from: CUstream)
                => streams::copy_attributes(call, to);
            Record cuStreamGetId cuStreamGetId_ptsz: (stream: CUstream, id: Out<u64>)
                => objects::give_id(call, stream, id);
            Record cuStreamGetFlags cuStreamGetFlags_ptsz: (stream: CUstream, flags: Out<u32>)
                => streams::describe(call, stream, |it| flags.write(it.flags));
            Record cuStreamGetPriority cuStreamGetPriority_ptsz:
                (stream: CUstream, priority: Out<i32>)
                => streams::describe(call, stream, |it| priority.write(it.priority));
            Record cuStreamGetDevice cuStreamGetDevice_ptsz:
                (stream: CUstream, device: Out<CUdevice>)
                => streams::describe(call, stream, |it| device.write(it.device));
            Query cuStreamGetCtx cuStreamGetCtx_ptsz: (stream: CUstream, context: Out<CUcontext>)
                => streams::describe(call, stream, |it| context.write(it.context));
            Query cuStreamGetCtx_v2 cuStreamGetCtx_v2_ptsz:
                (stream: CUstream, context: Out<CUcontext>, green: Out<Pointer>)
                => streams::describe(call, stream, |it|
                    context.write_if_wanted(it.context).and(green.write_if_wanted(Pointer(0))));

            // Captures.
            Device cuStreamBeginCapture cuStreamBeginCapture_ptsz: (stream: CUstream)
                => captures::begin(call, stream, 0);
            Device cuStreamBeginCapture_v2 cuStreamBeginCapture_v2_ptsz:
                (stream: CUstream, mode: u32)
                => captures::begin(call, stream, 0);
            Device cuStreamBeginCaptureToGraph cuStreamBeginCaptureToGraph_ptsz:
                (stream: CUstream, graph: CUgraph, after: In<CUgraphNode>, edges: In<u64>,
                    count: usize, mode: u32)
                => captures::begin(call, stream, graph);
            Device cuStreamEndCapture cuStreamEndCapture_ptsz:
                (stream: CUstream, graph: Out<CUgraph>)
                => captures::end(call, stream, graph);
            Query cuStreamIsCapturing cuStreamIsCapturing_ptsz: (stream: CUstream, status: Out<u32>)
                => captures::get_status(call, status);
            Query cuStreamGetCaptureInfo cuStreamGetCaptureInfo_ptsz:
                (stream: CUstream, status: Out<u32>, id: Out<u64>)
                => captures::get_status(call, status);
            Query cuStreamGetCaptureInfo_v2 cuStreamGetCaptureInfo_v2_ptsz:
                (stream: CUstream, status: Out<u32>, id: Out<u64>, graph: Out<CUgraph>,
                    nodes: Pointer, count: Out<usize>)
                => captures::get_status(call, status);
            Query cuStreamGetCaptureInfo_v3 cuStreamGetCaptureInfo_v3_ptsz:
                (stream: CUstream, status: Out<u32>, id: Out<u64>, graph: Out<CUgraph>,
                    nodes: Pointer, edges: Pointer, count: Out<usize>)
                => captures::get_status(call, status);

            // Events.
            Record cuEventCreate: (made: Out<CUevent>, flags: u32)
                => events::create(call, made, flags);
            Record cuEventDestroy cuEventDestroy_v2: (event: CUevent)
                => events::destroy(call, event);
            Record cuEventRecord cuEventRecord_ptsz: (event: CUevent, stream: CUstream)
                => events::record(call, event, stream);
            Record cuEventRecordWithFlags cuEventRecordWithFlags_ptsz:
                (event: CUevent, stream: CUstream, flags: u32)
                => events::record(call, event, stream);
            Device cuCtxRecordEvent: (context: CUcontext, event: CUevent)
                => events::record_context(call, context, event);
            Device cuGreenCtxRecordEvent: (context: Pointer, event: CUevent)
                => events::record_context(call, green::primary_of(context.0), event);
            Device cuStreamWaitEvent cuStreamWaitEvent_ptsz:
                (stream: CUstream, event: CUevent, flags: u32)
                => events::await_on(call, stream, event);
            Device cuCtxWaitEvent cuGreenCtxWaitEvent: (context: Pointer, event: CUevent)
                => events::await_on_context(call, event);
            Device cuEventElapsedTime cuEventElapsedTime_v2:
                (milliseconds: Out<f32>, start: CUevent, end: CUevent)
                => events::get_elapsed_time(call, milliseconds, start, end);

            // Waits and queries.
            Device cuCtxSynchronize: () => waits::for_context(call, 0);
            Device cuCtxSynchronize_v2: (context: CUcontext) => waits::for_context(call, context);
            Device cuStreamSynchronize cuStreamSynchronize_ptsz: (stream: CUstream)
                => waits::for_stream(call, stream);
            Device cuStreamQuery cuStreamQuery_ptsz: (stream: CUstream)
                => waits::query_stream(call, stream);
            Record cuEventSynchronize: (event: CUevent)
                => ipc::await_others(call, event).and_then(|()| waits::for_event(call, event));
            Record cuEventQuery: (event: CUevent)
                => ipc::query_others(event).and_then(|()| waits::query_event(call, event));

            // Launches.
            Record cuLaunchKernel cuLaunchKernel_ptsz:
                (kernel: CUfunction, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32,
                    block_y: u32, block_z: u32, shared_bytes: u32, stream: CUstream,
                    list: In<Pointer>, extra: In<Pointer>)
                => cudnn::queue(call, stream, || launches::shaped(call, stream, kernel,
                    Passed { list, extra }, &|| Some(relight::dropin::Shape::new(
                        [grid_x, grid_y, grid_z], [block_x, block_y, block_z], shared_bytes))));
            Device cuLaunchCooperativeKernel cuLaunchCooperativeKernel_ptsz:
                (kernel: CUfunction, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32,
                    block_y: u32, block_z: u32, shared_bytes: u32, stream: CUstream,
                    list: In<Pointer>)
                => launches::shaped(call, stream, kernel, Passed { list, extra: In::NULL }, &||
                    Some(relight::dropin::Shape::new([grid_x, grid_y, grid_z],
                        [block_x, block_y, block_z], shared_bytes).cooperatively()));
            Record cuLaunchKernelEx cuLaunchKernelEx_ptsz:
                (config: In<CUlaunchConfig>, kernel: CUfunction, list: In<Pointer>,
                    extra: In<Pointer>)
                => {
                    let config = config.read()?;
                    let (stream, passed) = (config.hStream as usize, Passed { list, extra });
                    cudnn::queue(call, stream, || launches::shaped(call, stream, kernel, passed,
                        &|| Some(launches::shape_of(&config))))
                };
            Device cuLaunch: (kernel: CUfunction)
                => launches::kernel(call, 0, kernel, Passed::UNSEEN);
            Device cuLaunchGrid: (kernel: CUfunction, width: i32, height: i32)
                => launches::kernel(call, 0, kernel, Passed::UNSEEN);
            Device cuLaunchGridAsync: (kernel: CUfunction, width: i32, height: i32, stream: CUstream)
                => launches::kernel(call, stream, kernel, Passed::UNSEEN);
            Device cuLaunchCooperativeKernelMultiDevice:
                (launches: In<CUDA_LAUNCH_PARAMS>, count: u32, flags: u32)
                => launches::on_devices(call, launches.list(count as usize));
            Device cuGraphLaunch cuGraphLaunch_ptsz: (graph: CUgraphExec, stream: CUstream)
                => launches::graph(call, stream, graph);
            Device cuLaunchHostFunc cuLaunchHostFunc_ptsz:
                (stream: CUstream, function: Pointer, data: Pointer)
                => launches::callback(call, stream, function, data, false, |function, data|
                    real(stream, function, data));
            Device cuLaunchHostFunc_v2 cuLaunchHostFunc_v2_ptsz:
                (stream: CUstream, function: Pointer, data: Pointer, mode: u32)
                => launches::callback(call, stream, function, data, false, |function, data|
                    real(stream, function, data, mode));
            Device cuStreamAddCallback cuStreamAddCallback_ptsz:
                (stream: CUstream, function: Pointer, data: Pointer, flags: u32)
                => launches::callback(call, stream, function, data, true, |function, data|
                    real(stream, function, data, flags));

            // Copies.
            Device cuMemcpyHtoD_v2 cuMemcpyHtoD_v2_ptds:
                (to: CUdeviceptr, from: Pointer, bytes: usize)
                => copies::to_device(call, 0, to, bytes);
            Device cuMemcpyHtoDAsync_v2 cuMemcpyHtoDAsync_v2_ptsz:
                (to: CUdeviceptr, from: Pointer, bytes: usize, stream: CUstream)
                => copies::to_device(call, stream, to, bytes);
            Device cuMemcpyDtoH_v2 cuMemcpyDtoH_v2_ptds:
                (to: Pointer, from: CUdeviceptr, bytes: usize)
                => copies::to_host(call, None, from, bytes);
            Device cuMemcpyDtoHAsync_v2 cuMemcpyDtoHAsync_v2_ptsz:
                (to: Pointer, from: CUdeviceptr, bytes: usize, stream: CUstream)
                => copies::to_host(call, Some(stream), from, bytes);
            Device cuMemcpy cuMemcpy_ptds cuMemcpyDtoD_v2 cuMemcpyDtoD_v2_ptds:
                (to: CUdeviceptr, from: CUdeviceptr, bytes: usize)
                => copies::linear(call, None, to, from, bytes);
            Device cuMemcpyAsync cuMemcpyAsync_ptsz cuMemcpyDtoDAsync_v2 cuMemcpyDtoDAsync_v2_ptsz:
                (to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream)
                => copies::linear(call, Some(stream), to, from, bytes);
            Device cuMemcpyWithAttributesAsync cuMemcpyWithAttributesAsync_ptsz:
                (to: CUdeviceptr, from: CUdeviceptr, bytes: usize, attributes: Pointer,
                    stream: CUstream)
                => copies::linear(call, Some(stream), to, from, bytes);
            Device cuMemcpyPeer cuMemcpyPeer_ptds:
                (to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr, from_context: CUcontext,
                    bytes: usize)
                => copies::within_devices(call, 0, to, from, bytes);
            Device cuMemcpyPeerAsync cuMemcpyPeerAsync_ptsz:
                (to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr, from_context: CUcontext,
                    bytes: usize, stream: CUstream)
                => copies::within_devices(call, stream, to, from, bytes);
            Device cuMemcpy2D_v2 cuMemcpy2D_v2_ptds cuMemcpy2DUnaligned_v2
                cuMemcpy2DUnaligned_v2_ptds:
                (copy: In<CUDA_MEMCPY2D>)
                => copies::in_2d(call, 0, copy.read()?);
            Device cuMemcpy2DAsync_v2 cuMemcpy2DAsync_v2_ptsz:
                (copy: In<CUDA_MEMCPY2D>, stream: CUstream)
                => copies::in_2d(call, stream, copy.read()?);
            Device cuMemcpy3D_v2 cuMemcpy3D_v2_ptds: (copy: In<CUDA_MEMCPY3D>)
                => copies::in_3d(call, 0, copy.read()?);
            Device cuMemcpy3DAsync_v2 cuMemcpy3DAsync_v2_ptsz:
                (copy: In<CUDA_MEMCPY3D>, stream: CUstream)
                => copies::in_3d(call, stream, copy.read()?);
            Device cuMemcpy3DPeer cuMemcpy3DPeer_ptds: (copy: In<CUDA_MEMCPY3D_PEER>)
                => copies::in_3d(call, 0, copy.read()?);
            Device cuMemcpy3DPeerAsync cuMemcpy3DPeerAsync_ptsz:
                (copy: In<CUDA_MEMCPY3D_PEER>, stream: CUstream)
                => copies::in_3d(call, stream, copy.read()?);
            Device cuMemcpyBatchAsync cuMemcpyBatchAsync_ptsz:
                (to: In<CUdeviceptr>, from: In<CUdeviceptr>, bytes: In<usize>, count: usize,
                    attributes: Pointer, indices: In<usize>, attribute_count: usize,
                    failed: Out<usize>, stream: CUstream)
                => copies::batch(call, stream, to.list(count), from.list(count), bytes.list(count));
            Device cuMemcpyBatchAsync_v2 cuMemcpyBatchAsync_v2_ptsz:
                (to: In<CUdeviceptr>, from: In<CUdeviceptr>, bytes: In<usize>, count: usize,
                    attributes: Pointer, indices: In<usize>, attribute_count: usize,
                    stream: CUstream)
                => copies::batch(call, stream, to.list(count), from.list(count), bytes.list(count));
            Device cuMemcpy3DWithAttributesAsync cuMemcpy3DWithAttributesAsync_ptsz:
                (copy: In<CUDA_MEMCPY3D_BATCH_OP>, flags: u64, stream: CUstream)
                => copies::batch_in_3d(call, stream, copy.list(1));
            Device cuMemcpy3DBatchAsync cuMemcpy3DBatchAsync_ptsz:
                (count: usize, list: In<CUDA_MEMCPY3D_BATCH_OP>, failed: Out<usize>, flags: u64,
                    stream: CUstream)
                => copies::batch_in_3d(call, stream, list.list(count));
            Device cuMemcpy3DBatchAsync_v2 cuMemcpy3DBatchAsync_v2_ptsz:
                (count: usize, list: In<CUDA_MEMCPY3D_BATCH_OP>, flags: u64, stream: CUstream)
                => copies::batch_in_3d(call, stream, list.list(count));
            Device cuMemcpyHtoA_v2 cuMemcpyHtoA_v2_ptds:
                (array: Pointer, offset: usize, from: Pointer, bytes: usize)
                => arrays::write_bytes(call, 0, array, offset, bytes);
            Device cuMemcpyHtoAAsync_v2 cuMemcpyHtoAAsync_v2_ptsz:
                (array: Pointer, offset: usize, from: Pointer, bytes: usize, stream: CUstream)
                => arrays::write_bytes(call, stream, array, offset, bytes);
            Device cuMemcpyDtoA_v2 cuMemcpyDtoA_v2_ptds:
                (array: Pointer, offset: usize, from: CUdeviceptr, bytes: usize)
                => arrays::write_bytes(call, 0, array, offset, bytes);
            Device cuMemcpyAtoA_v2 cuMemcpyAtoA_v2_ptds:
                (array: Pointer, offset: usize, from: Pointer, from_offset: usize, bytes: usize)
                => arrays::write_bytes(call, 0, array, offset, bytes);
            Device cuMemcpyAtoD_v2 cuMemcpyAtoD_v2_ptds:
                (to: CUdeviceptr, array: Pointer, offset: usize, bytes: usize)
                => copies::to_device(call, 0, to, bytes);
            Device cuMemcpyAtoH_v2 cuMemcpyAtoH_v2_ptds:
                (to: Pointer, array: Pointer, offset: usize, bytes: usize)
                => copies::unseen(call, 0);
            Device cuMemcpyAtoHAsync_v2 cuMemcpyAtoHAsync_v2_ptsz:
                (to: Pointer, array: Pointer, offset: usize, bytes: usize, stream: CUstream)
                => copies::unseen(call, stream);
            Device cuMemBatchDecompressAsync cuMemBatchDecompressAsync_ptsz:
                (list: Pointer, count: usize, flags: u32, failed: Out<usize>, stream: CUstream)
                => copies::unseen(call, stream);
            Device cuFabricCpyBatchAsync cuFabricCpyBatchAsync_ptsz:
                (count: usize, list: Pointer, flags: u64, stream: CUstream)
                => copies::unseen(call, stream);

            // Fills, and values that streams write or wait for.
            Device cuMemsetD8_v2 cuMemsetD8_v2_ptds: (to: CUdeviceptr, value: u8, count: usize)
                => copies::to_device(call, 0, to, count);
            Record cuMemsetD8Async cuMemsetD8Async_ptsz:
                (to: CUdeviceptr, value: u8, count: usize, stream: CUstream)
                => cudnn::queue(call, stream, || copies::to_device(call, stream, to, count));
            Device cuMemsetD16_v2 cuMemsetD16_v2_ptds: (to: CUdeviceptr, value: u16, count: usize)
                => copies::to_device(call, 0, to, count.saturating_mul(2));
            Device cuMemsetD16Async cuMemsetD16Async_ptsz:
                (to: CUdeviceptr, value: u16, count: usize, stream: CUstream)
                => copies::to_device(call, stream, to, count.saturating_mul(2));
            Device cuMemsetD32_v2 cuMemsetD32_v2_ptds: (to: CUdeviceptr, value: u32, count: usize)
                => copies::to_device(call, 0, to, count.saturating_mul(4));
            Device cuMemsetD32Async cuMemsetD32Async_ptsz:
                (to: CUdeviceptr, value: u32, count: usize, stream: CUstream)
                => copies::to_device(call, stream, to, count.saturating_mul(4));
            Device cuMemsetD2D8_v2 cuMemsetD2D8_v2_ptds:
                (to: CUdeviceptr, pitch: usize, value: u8, width: usize, height: usize)
                => copies::fill_rows(call, 0, to, pitch, [width, height], 1);
            Device cuMemsetD2D8Async cuMemsetD2D8Async_ptsz:
                (to: CUdeviceptr, pitch: usize, value: u8, width: usize, height: usize,
                    stream: CUstream)
                => copies::fill_rows(call, stream, to, pitch, [width, height], 1);
            Device cuMemsetD2D16_v2 cuMemsetD2D16_v2_ptds:
                (to: CUdeviceptr, pitch: usize, value: u16, width: usize, height: usize)
                => copies::fill_rows(call, 0, to, pitch, [width, height], 2);
            Device cuMemsetD2D16Async cuMemsetD2D16Async_ptsz:
                (to: CUdeviceptr, pitch: usize, value: u16, width: usize, height: usize,
                    stream: CUstream)
                => copies::fill_rows(call, stream, to, pitch, [width, height], 2);
            Device cuMemsetD2D32_v2 cuMemsetD2D32_v2_ptds:
                (to: CUdeviceptr, pitch: usize, value: u32, width: usize, height: usize)
                => copies::fill_rows(call, 0, to, pitch, [width, height], 4);
            Device cuMemsetD2D32Async cuMemsetD2D32Async_ptsz:
                (to: CUdeviceptr, pitch: usize, value: u32, width: usize, height: usize,
                    stream: CUstream)
                => copies::fill_rows(call, stream, to, pitch, [width, height], 4);
            Device cuStreamWriteValue32 cuStreamWriteValue32_ptsz cuStreamWriteValue32_v2
                cuStreamWriteValue32_v2_ptsz:
                (stream: CUstream, to: CUdeviceptr, value: u32, flags: u32)
                => copies::signal(call, stream, to, 4);
            Device cuStreamWaitValue32 cuStreamWaitValue32_ptsz cuStreamWaitValue32_v2
                cuStreamWaitValue32_v2_ptsz:
                (stream: CUstream, at: CUdeviceptr, value: u32, flags: u32)
                => copies::to_device(call, stream, at, 0);
            Device cuStreamWriteValue64 cuStreamWriteValue64_ptsz cuStreamWriteValue64_v2
                cuStreamWriteValue64_v2_ptsz:
                (stream: CUstream, to: CUdeviceptr, value: u64, flags: u32)
                => copies::signal(call, stream, to, 8);
            Device cuStreamWaitValue64 cuStreamWaitValue64_ptsz cuStreamWaitValue64_v2
                cuStreamWaitValue64_v2_ptsz:
                (stream: CUstream, at: CUdeviceptr, value: u64, flags: u32)
                => copies::to_device(call, stream, at, 0);
            Device cuStreamBatchMemOp cuStreamBatchMemOp_ptsz cuStreamBatchMemOp_v2
                cuStreamBatchMemOp_v2_ptsz:
                (stream: CUstream, count: u32, list: Pointer, flags: u32)
                => copies::unseen(call, stream);
            Device cuSignalExternalSemaphoresAsync cuSignalExternalSemaphoresAsync_ptsz:
                (semaphores: Pointer, values: Pointer, count: u32, stream: CUstream)
                => copies::unseen(call, stream);
        ] }
    };
}
