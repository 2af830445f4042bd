//go:build cuda

package driver

/*
#include <cuda.h>

// Thread-local capture leaves NCCL's own threads free to allocate meanwhile.
static CUresult begin_capture(uintptr_t stream) {
	return cuStreamBeginCapture((CUstream)stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
}

static CUresult end_capture(uintptr_t stream, CUgraph *graph) { return cuStreamEndCapture((CUstream)stream, graph); }
static CUresult launch_graph(uintptr_t exec, uintptr_t stream) { return cuGraphLaunch((CUgraphExec)exec, (CUstream)stream); }
*/
import "C"

import (
	"errors"
	"unsafe"

	"gorgonia.org/cu"
)

// Graph is captured work, ready to launch.
type Graph struct{ exec C.CUgraphExec }

// BeginCapture records, instead of running, the work enqueued on s until
// EndCapture. Meanwhile this thread must not allocate, wait or query.
func BeginCapture(s cu.Stream) error {
	return check("cuStreamBeginCapture", C.begin_capture(handle(s)))
}

// EndCapture instantiates what was recorded. It is called on the thread that
// began the capture, and ends the capture even if it fails. With priorities, each kernel keeps that of the stream that it came from.
func EndCapture(s cu.Stream, priorities bool) (Graph, error) {
	var recorded C.CUgraph
	if err := check("cuStreamEndCapture", C.end_capture(handle(s), &recorded)); err != nil {
		return Graph{}, err
	}
	var g Graph
	var flags C.ulonglong
	if priorities {
		flags = C.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
	}
	err := check("cuGraphInstantiate", C.cuGraphInstantiateWithFlags(&g.exec, recorded, flags))
	return g, errors.Join(err, check("cuGraphDestroy", C.cuGraphDestroy(recorded)))
}

// Launch enqueues the recorded work on s.
func (g Graph) Launch(s cu.Stream) error {
	return check("cuGraphLaunch", C.launch_graph(C.uintptr_t(uintptr(unsafe.Pointer(g.exec))), handle(s)))
}

// Destroy does not wait: launches in flight finish, and then the graph is freed.
func (g Graph) Destroy() error { return check("cuGraphExecDestroy", C.cuGraphExecDestroy(g.exec)) }
