// Command gen writes twins.go from the CUDA sources in the current folder.
//
// It is not a C++ parser. It reads these forms, when they start a line:
//
//	constexpr int kName = 1;                       a constant
//	enum { kOne, kTwo };                           constants
//	struct Name { int a, b; };                     a record, if a kernel takes a pointer to it
//	extern "C" __global__ void name(...)           a kernel
//	#define FAMILY_KERNEL(name, ...) extern "C"... kernels with the same parameters,
//	FAMILY_KERNEL(name, ...)                       and one of them
//
// A type or an expression that it cannot translate is an error.
package main

import (
	"fmt"
	"os"
)

func main() {
	text, err := generate(os.DirFS("."))
	if err == nil {
		err = os.WriteFile("twins.go", text, 0o644)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "gen:", err)
		os.Exit(1)
	}
}
