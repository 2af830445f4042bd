// Package inventory says which GPUs this process may use, and binds a rank
// to the CPUs near its own. It creates no CUDA context.
//
// There are three ways to ask, by how much they load. Present needs only files,
// and is in every build. With the build tag cuda, Count asks NVML, which suits a
// launcher, and List also starts the driver, which alone knows CUDA's order.
// Their errors say what is missing. Load reads how busy the GPUs are.
package inventory
