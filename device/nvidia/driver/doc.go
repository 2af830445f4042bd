// Package driver lets a binary that holds gorgonia.org/cu start on any host, and
// adds the driver calls that cu lacks or cannot make without allocating. It
// needs the build tag cuda, and must be imported wherever cu is.
//
// The binary does not link libcuda. This package defines the driver's symbols
// as jumps that Load points at the real library, so a process that never calls
// Load never touches the driver. Until Load succeeds, calls here and in cu fail
// with CUDA_ERROR_NOT_INITIALIZED.
//
// A call that fails returns an *Error; one that succeeds allocates nothing. The
// calls on streams, graphs and memory need a context current on the calling thread.
package driver
