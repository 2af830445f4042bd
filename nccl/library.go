//go:build cuda

package nccl

/*
#include <stdint.h>
#include "api.h"

static int get_version(nc_api *a, int *version) { return a->ncclGetVersion(version); }
static int get_id(nc_api *a, nc_id *id) { return a->ncclGetUniqueId(id); }
static const char *error_string(nc_api *a, int result) { return a->ncclGetErrorString(result); }
static const char *last_error(nc_api *a) { return a->ncclGetLastError(NULL); }

static int comm_init(nc_api *a, uintptr_t *out, int size, nc_id *id, int rank) {
	nc_config config = nc_nonblocking();
	void *comm = NULL;
	int result = a->ncclCommInitRankConfig(&comm, size, *id, rank, &config);
	*out = (uintptr_t)comm;
	return result;
}

static int comm_state(nc_api *a, uintptr_t comm) {
	int state, result = a->ncclCommGetAsyncError((void *)comm, &state);
	return result == NC_SUCCESS ? state : result;
}

static int comm_abort(nc_api *a, uintptr_t comm) { return a->ncclCommAbort((void *)comm); }

static int all_reduce(nc_api *a, uintptr_t comm, uintptr_t stream, uintptr_t p, size_t count, int type) {
	return a->ncclAllReduce((void *)p, (void *)p, count, type, NC_SUM, (void *)comm, (void *)stream);
}

static int broadcast(nc_api *a, uintptr_t comm, uintptr_t stream, uintptr_t p, size_t bytes, int root) {
	return a->ncclBroadcast((void *)p, (void *)p, bytes, NC_UINT8, root, (void *)comm, (void *)stream);
}

static int all_gather(nc_api *a, uintptr_t comm, uintptr_t stream, uintptr_t p, size_t bytes, int rank) {
	return a->ncclAllGather((void *)(p + rank * bytes), (void *)p, bytes, NC_UINT8, (void *)comm, (void *)stream);
}

// A group must be ended even if a call in it fails.
static int exchange(nc_api *a, uintptr_t comm, uintptr_t stream, uintptr_t p, size_t bytes, int rank, int size) {
	int result = a->ncclGroupStart();
	if (result != NC_SUCCESS) return result;
	for (int i = 0; i < 2 * size && (result == NC_SUCCESS || result == NC_IN_PROGRESS); i++) {
		void *part = (void *)(p + i * bytes);
		if (i % size == rank) continue;
		result = i < size ? a->ncclSend(part, bytes, NC_UINT8, i, (void *)comm, (void *)stream)
		                  : a->ncclRecv(part, bytes, NC_UINT8, i - size, (void *)comm, (void *)stream);
	}
	int ended = a->ncclGroupEnd();
	return result == NC_SUCCESS || result == NC_IN_PROGRESS ? ended : result;
}
*/
import "C"

import (
	"fmt"
	"strings"
	"sync"
	"unsafe"

	"lockstep/device"
	"lockstep/device/nvidia/driver"
	"lockstep/device/nvidia/libs"
)

// Version is a release of NCCL, as 10000*major + 100*minor + patch.
type Version int

const (
	// Oldest is the first release that Lockstep loads.
	Oldest Version = 22105
	// SafeWithGraphs is the first release in which plain launches do not race with those of a graph.
	SafeWithGraphs Version = 22703
)

func (v Version) String() string {
	if v < 10000 { // until 2.8 the major counted 1000
		return fmt.Sprintf("%d.%d.%d", v/1000, v%1000/100, v%100)
	}
	return fmt.Sprintf("%d.%d.%d", v/10000, v%10000/100, v%100)
}

// Library is the copy of NCCL that this process uses.
type Library struct {
	Path    string
	Version Version
	api     *C.nc_api
}

// Load finds NCCL, once. Its error lists the places tried.
func Load() (*Library, error) { return load() }

var load = sync.OnceValues(func() (*Library, error) {
	if err := driver.Load(); err != nil {
		return nil, err
	}
	return find(driver.Version())
})

// find takes an older copy only if there is none that is safe with graphs.
func find(driverVersion int) (l *Library, err error) {
	for _, least := range []Version{SafeWithGraphs, Oldest} {
		_, err = libs.NCCL(driverVersion, func(file *libs.Library) (err error) {
			l, err = bind(file, least)
			return err
		})
		if err == nil {
			break
		}
	}
	return l, err
}

func bind(file *libs.Library, least Version) (*Library, error) {
	api := new(C.nc_api)
	var missing error
	symbol := func(name string) *[0]byte {
		p, err := file.Symbol(name)
		if missing == nil {
			missing = err
		}
		return (*[0]byte)(p)
	}

	if api.ncclGetVersion = symbol("ncclGetVersion"); missing != nil {
		return nil, missing
	}
	var version C.int
	if C.get_version(api, &version) != C.NC_SUCCESS || Version(version) < least {
		return nil, fmt.Errorf("%s is NCCL %v, and Lockstep needs %v or later", file.Path, Version(version), least)
	}
	api.ncclGetUniqueId = symbol("ncclGetUniqueId")
	api.ncclCommInitRankConfig = symbol("ncclCommInitRankConfig")
	api.ncclCommGetAsyncError = symbol("ncclCommGetAsyncError")
	api.ncclCommAbort = symbol("ncclCommAbort")
	api.ncclGetErrorString = symbol("ncclGetErrorString")
	api.ncclGetLastError = symbol("ncclGetLastError")
	api.ncclAllReduce = symbol("ncclAllReduce")
	api.ncclBroadcast = symbol("ncclBroadcast")
	api.ncclAllGather = symbol("ncclAllGather")
	api.ncclGroupStart, api.ncclGroupEnd = symbol("ncclGroupStart"), symbol("ncclGroupEnd")
	api.ncclSend, api.ncclRecv = symbol("ncclSend"), symbol("ncclRecv")
	if missing != nil {
		return nil, missing
	}
	return &Library{Path: file.Path, Version: Version(version), api: api}, nil
}

// result is an ncclResult_t.
type result int

const (
	success    result = C.NC_SUCCESS
	inProgress result = C.NC_IN_PROGRESS
)

// explain describes a call that failed, with the last warning that NCCL logged.
func (l *Library) explain(call string, r result) error {
	text := C.GoString(C.error_string(l.api, C.int(r)))
	if last := strings.TrimSpace(C.GoString(C.last_error(l.api))); last != "" {
		text += ": " + last
	}
	return fmt.Errorf("%s in NCCL %v: %s", call, l.Version, text)
}

type uniqueID [C.sizeof_nc_id]byte

// newID starts a listener in this process, at which the ranks that get the id meet.
func (l *Library) newID() (id uniqueID, r result) {
	r = result(C.get_id(l.api, (*C.nc_id)(unsafe.Pointer(&id))))
	return id, r
}

// comm is a nonblocking communicator, and the stream of its work. After a call
// that returns inProgress, only state and abort are allowed until state says otherwise.
type comm struct {
	api            *C.nc_api
	handle, stream C.uintptr_t
}

// newComm may return a communicator, which must be aborted, even if it fails.
func (l *Library) newComm(id uniqueID, rank, size int, stream unsafe.Pointer) (comm, result) {
	var handle C.uintptr_t
	r := C.comm_init(l.api, &handle, C.int(size), (*C.nc_id)(unsafe.Pointer(&id)), C.int(rank))
	return comm{l.api, handle, C.uintptr_t(uintptr(stream))}, result(r)
}

func (c comm) exists() bool { return c.handle != 0 }

func (c comm) state() result { return result(C.comm_state(c.api, c.handle)) }

// abort ends c's kernels, waits until no graph holds its work, and frees it.
func (c comm) abort() result { return result(C.comm_abort(c.api, c.handle)) }

func (c comm) allReduce(p uintptr, count int, t device.DType) result {
	dtype := C.int(C.NC_FLOAT32)
	if t == device.BF16 {
		dtype = C.NC_BFLOAT16
	}
	return result(C.all_reduce(c.api, c.handle, c.stream, C.uintptr_t(p), C.size_t(count), dtype))
}

func (c comm) broadcast(p uintptr, bytes, root int) result {
	return result(C.broadcast(c.api, c.handle, c.stream, C.uintptr_t(p), C.size_t(bytes), C.int(root)))
}

// allGather completes the run of parts at p, each of so many bytes.
func (c comm) allGather(p uintptr, bytes, rank int) result {
	return result(C.all_gather(c.api, c.handle, c.stream, C.uintptr_t(p), C.size_t(bytes), C.int(rank)))
}

// exchange sends the first size parts at p, each of so many bytes, one to each rank. It receives the next size parts, one from each.
// It leaves out this rank's own.
func (c comm) exchange(p uintptr, bytes, rank, size int) result {
	return result(C.exchange(c.api, c.handle, c.stream, C.uintptr_t(p), C.size_t(bytes), C.int(rank), C.int(size)))
}
