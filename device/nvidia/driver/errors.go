//go:build cuda

package driver

// #include <cuda.h>
import "C"

import (
	"fmt"
	"reflect"

	"gorgonia.org/cu"
)

// Error is a driver call that failed.
type Error struct {
	Call string
	Code int // a CUresult
}

func (e *Error) Error() string {
	text := e.Call + ": " + ErrorName(e.Code)
	var meaning *C.char
	if C.cuGetErrorString(C.CUresult(e.Code), &meaning) == C.CUDA_SUCCESS {
		text += " (" + C.GoString(meaning) + ")"
	}
	return text
}

// Is matches cu's constants, as in errors.Is(err, cu.OutOfMemory).
func (e *Error) Is(target error) bool {
	code, ok := codeOf(target)
	return ok && code == e.Code
}

// ErrorName is the driver's name for a CUresult, such as CUDA_ERROR_OUT_OF_MEMORY.
func ErrorName(code int) string {
	var name *C.char
	switch {
	case C.cuGetErrorName(C.CUresult(code), &name) == C.CUDA_SUCCESS:
		return C.GoString(name)
	case code == C.CUDA_ERROR_NOT_INITIALIZED: // the answer when there is no driver to ask
		return "CUDA_ERROR_NOT_INITIALIZED"
	}
	return fmt.Sprintf("CUDA error %d", code)
}

// Wrap names the call of cu that returned err, which may be nil. A CUresult becomes an *Error.
func Wrap(call string, err error) error {
	if err == nil {
		return nil
	}
	if code, ok := codeOf(err); ok {
		return &Error{call, code}
	}
	return fmt.Errorf("%s: %w", call, err)
}

// codeOf uses reflection because cu does not export the type of its errors.
func codeOf(err error) (int, bool) {
	if reflect.TypeOf(err) != reflect.TypeOf(cu.Success) {
		return 0, false
	}
	return int(reflect.ValueOf(err).Int()), true
}

func check(call string, code C.CUresult) error {
	if code == C.CUDA_SUCCESS {
		return nil
	}
	return &Error{call, int(code)}
}
