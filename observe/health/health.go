//go:build cuda || services

package health

import (
	"context"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"lockstep/device/nvidia/inventory"
	"lockstep/observe/metrics"
)

// meanings are those of the Xid errors that most often end a job.
var meanings = map[int]string{
	13: "a kernel raised an exception", 31: "a kernel used a bad address", 43: "the GPU stopped a faulty program",
	45: "work was ended after an earlier error", 48: "an uncorrectable memory error", 63: "memory is to be remapped",
	64: "memory could not be remapped", 74: "an NVLink error", 79: "the GPU has fallen off the bus",
	94: "a contained memory error", 95: "an uncontained memory error", 119: "the GPU's firmware timed out", 120: "the GPU's firmware failed",
}

type sensors struct {
	lib     nvml.Interface
	devices []nvml.Device
	uuids   []string
}

// Open starts NVML for the life of the process. It returns nil if there is none.
func Open(lib nvml.Interface) metrics.Sensors {
	if lib.Init() != nvml.SUCCESS {
		return nil
	}
	s := &sensors{lib: lib}
	n, _ := lib.DeviceGetCount() // 0 on a failure
	for i := range n {
		// It refuses another job's GPUs.
		if d, r := lib.DeviceGetHandleByIndex(i); r == nvml.SUCCESS {
			// A MIG instance has no sensors of its own, and gets the readings of its GPU.
			uuids := inventory.InstancesOf(d)
			if uuid, r := d.GetUUID(); r == nvml.SUCCESS && uuids == nil {
				uuids = []string{uuid}
			}
			for _, uuid := range uuids {
				s.devices, s.uuids = append(s.devices, d), append(s.uuids, uuid)
			}
		}
	}
	return s
}

func (s *sensors) UUIDs() []string { return s.uuids }

// has says whether the library has a function. To call one that it lacks would end the process.
func (s *sensors) has(function string) bool { return s.lib.Extensions().LookupSymbol(function) == nil }

func (s *sensors) Read(gpu int) map[metrics.Reading]float64 {
	d, values := s.devices[gpu], map[metrics.Reading]float64{}
	put := func(reading metrics.Reading, value float64, r nvml.Return) {
		if r == nvml.SUCCESS {
			values[reading] = value
		}
	}
	busy, r := d.GetUtilizationRates()
	put(metrics.Utilization, float64(busy.Gpu)/100, r)
	memory, r := d.GetMemoryInfo()
	put(metrics.MemoryUsed, float64(memory.Used), r)
	put(metrics.MemoryTotal, float64(memory.Total), r)
	if s.has("nvmlDeviceGetPowerUsage") {
		milliwatts, r := d.GetPowerUsage()
		put(metrics.Power, float64(milliwatts)/1000, r)
	}
	if s.has("nvmlDeviceGetTemperature") {
		degrees, r := d.GetTemperature(nvml.TEMPERATURE_GPU)
		put(metrics.Temperature, float64(degrees), r)
	}
	if s.has("nvmlDeviceGetClockInfo") {
		megahertz, r := d.GetClockInfo(nvml.CLOCK_SM)
		put(metrics.Clock, float64(megahertz)*1e6, r)
	}
	if s.has("nvmlDeviceGetTotalEccErrors") {
		n, r := d.GetTotalEccErrors(nvml.MEMORY_ERROR_TYPE_CORRECTED, nvml.VOLATILE_ECC)
		put(metrics.CorrectedErrors, float64(n), r)
		n, r = d.GetTotalEccErrors(nvml.MEMORY_ERROR_TYPE_UNCORRECTED, nvml.VOLATILE_ECC)
		put(metrics.UncorrectedErrors, float64(n), r)
	}
	return values
}

func (s *sensors) Watch(ctx context.Context, seen func(gpu, xid int, meaning string)) {
	if !s.has("nvmlEventSetCreate") {
		return
	}
	events, r := s.lib.EventSetCreate()
	if r != nvml.SUCCESS {
		return
	}
	defer events.Free() //nolint:errcheck // nothing depends on it
	for _, d := range s.devices {
		_ = d.RegisterEvents(nvml.EventTypeXidCriticalError, events) // a virtual GPU has none
	}
	for ctx.Err() == nil {
		e, r := events.Wait(1000)
		if r != nvml.SUCCESS && r != nvml.ERROR_TIMEOUT {
			time.Sleep(time.Second) // a lost GPU makes it fail at once
		}
		// Handles are compared, since a GPU that is lost no longer gives its UUID.
		for gpu, d := range s.devices {
			if r == nvml.SUCCESS && e.EventType == nvml.EventTypeXidCriticalError && e.Device == d {
				seen(gpu, int(e.EventData), meanings[int(e.EventData)])
			}
		}
	}
}
