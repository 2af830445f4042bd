// Package kernels holds Lockstep's CUDA C++, the fatbin that it compiles to, and the
// Go twins of its declarations, so that the Go compiler checks every launch.
//
// To add a kernel, write it in a .cuh file that kernels.cu includes, and run
// scripts/build-kernels. That registers it in All, and gives it a constant and an
// Args type in twins.go. Package cuda loads all that is registered.
package kernels

import (
	_ "embed"
	"unsafe"
)

//go:generate go run ./gen

// Fatbin is the compiled code of all kernels.
//
//go:embed kernels.fatbin
var Fatbin string

// Kernel is an index into All. Args is the struct of that kernel's parameters.
type Kernel[Args any] int

func (k Kernel[Args]) String() string { return All[k].Name }

// Entry is what it takes to load and launch a kernel.
type Entry struct {
	Name    string    // in the fatbin
	Offsets []uintptr // of its parameters in its Args, in order
}

// Address is a place in a GPU's memory. 0 is the null pointer.
type Address uint64

// Pointer is the address of an array of records.
type Pointer[Record any] uint64

// Plus is the address n records further on.
func (p Pointer[Record]) Plus(n int) Pointer[Record] {
	var record Record
	return p + Pointer[Record](uintptr(n)*unsafe.Sizeof(record))
}
