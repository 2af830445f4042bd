// Package nccl is a collective.Group whose tensors are on GPUs. It needs the
// build tag cuda, and loads NCCL 2.21.5 or later at run time.
//
// A Group lies over a group from collective.Join of the same ranks, which remains
// its Host channel. NCCL only moves data: it can neither wake a rank nor say
// which one failed. So blame is settled there, with its collective.Watch:
//
//   - A rank that dies or freezes is named by the host group. An NCCL error is reported only
//     once every peer has shown that it is alive, since it may be the echo of a death.
//   - When the stream makes no progress for the StallTimeout, the rank that is not
//     taking part is named. If all are, the rank that noticed reports collective.ErrStalled.
//
// Any failure aborts the communicator, which ends its kernels. No call waits
// inside NCCL or the driver.
package nccl
