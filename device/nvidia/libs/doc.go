// Package libs finds and opens NVIDIA's libraries where users have them. It
// needs the build tag cuda.
//
// The order is LD_LIBRARY_PATH, the system's loader, CUDA_HOME, CUDA_PATH,
// /usr/local/cuda, the conda environment, and pip's nvidia folders in the
// virtualenv, the conda environment and the python3 on PATH. Python is never
// run. When no copy will do, the error lists each place tried, and why any copy
// found there was passed over.
package libs
