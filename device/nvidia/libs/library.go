//go:build cuda

package libs

/*
#cgo LDFLAGS: -ldl
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>

// The loader's message belongs to the thread, which a goroutine may leave between two calls.
static void *open_library(const char *name, char *why, size_t size) {
	void *handle = dlopen(name, RTLD_NOW | RTLD_LOCAL);
	if (!handle) snprintf(why, size, "%s", dlerror());
	return handle;
}

static const char *library_path(void *handle) {
	struct link_map *map;
	return dlinfo(handle, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : "";
}
*/
import "C"

import (
	"errors"
	"fmt"
	"unsafe"
)

// Library is an open shared library. It stays open until the process ends.
type Library struct {
	Path   string
	handle unsafe.Pointer
}

// open takes a path, or a bare name for the system's loader to find.
func open(name string) (*Library, error) {
	cname := C.CString(name)
	defer C.free(unsafe.Pointer(cname))
	var why [1024]C.char
	handle := C.open_library(cname, &why[0], C.size_t(len(why)))
	if handle == nil {
		return nil, errors.New(C.GoString(&why[0]))
	}
	return &Library{Path: C.GoString(C.library_path(handle)), handle: handle}, nil
}

func (l *Library) close() { C.dlclose(l.handle) }

// Symbol is the address of a function.
func (l *Library) Symbol(name string) (unsafe.Pointer, error) {
	cname := C.CString(name)
	defer C.free(unsafe.Pointer(cname))
	if p := C.dlsym(l.handle, cname); p != nil {
		return p, nil
	}
	return nil, fmt.Errorf("%s has no %s", l.Path, name)
}
