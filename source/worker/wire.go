package worker

import (
	"math"
	"strings"
	"time"

	"lockstep/internal/convert"
	"lockstep/runner"
	"lockstep/source/feed"
	"lockstep/source/worker/workerpb"
)

// mostBytesSent is protobuf's own limit. The source and the runner have tighter ones.
const mostBytesSent = math.MaxInt32

// valid mends text that may quote a request's bytes, since protobuf refuses a string that is not UTF-8.
func valid(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }

func encodeSubtask(s runner.Subtask) *workerpb.Subtask {
	return &workerpb.Subtask{Id: []byte(s.ID), Attempt: int64(s.Attempt), Priority: int64(s.Priority), Payload: s.Payload,
		Stream: s.Stream, Inputs: s.Inputs, Outputs: s.Outputs}
}

func decodeSubtask(s *workerpb.Subtask) runner.Subtask {
	return runner.Subtask{ID: string(s.GetId()), Attempt: int(s.GetAttempt()), Priority: int(s.GetPriority()), Payload: s.GetPayload(),
		Stream: s.GetStream(), Inputs: s.GetInputs(), Outputs: s.GetOutputs()}
}

func encodeResult(r runner.Result) *workerpb.Result {
	encoded := &workerpb.Result{Id: []byte(r.ID), Attempt: int64(r.Attempt), Output: r.Output}
	if f := r.Failure; f != nil {
		encoded.Failure = &workerpb.Failure{Code: valid(f.Code), Message: valid(f.Message), Param: valid(f.Param), Invalid: f.Invalid}
	}
	return encoded
}

func decodeResult(r *workerpb.Result) runner.Result {
	decoded := runner.Result{ID: string(r.GetId()), Attempt: int(r.GetAttempt()), Output: r.GetOutput()}
	if f := r.GetFailure(); f != nil {
		decoded.Failure = &runner.Failure{Code: f.GetCode(), Message: f.GetMessage(), Param: f.GetParam(), Invalid: f.GetInvalid()}
	}
	return decoded
}

func encodeUsage(u runner.Usage) *workerpb.Usage {
	return &workerpb.Usage{PromptTokens: u.PromptTokens, OutputTokens: u.OutputTokens}
}

func decodeUsage(u *workerpb.Usage) runner.Usage {
	return runner.Usage{PromptTokens: u.GetPromptTokens(), OutputTokens: u.GetOutputTokens()}
}

func encodeLease(l Lease) *workerpb.Lease {
	return &workerpb.Lease{Id: []byte(l.ID), Attempt: int64(l.Attempt)}
}

func decodeLease(l *workerpb.Lease) Lease { return Lease{string(l.GetId()), int(l.GetAttempt())} }

func decodePartial(p *workerpb.Partial) Partial {
	return Partial{decodeLease(p.GetLease()), int(p.GetSequence()), p.GetData()}
}

func encodeOrders(o feed.Orders) *workerpb.Orders {
	return &workerpb.Orders{Drain: o.Drain, Stop: o.Stop, Model: o.Model}
}

func decodeOrders(o *workerpb.Orders) feed.Orders {
	return feed.Orders{Drain: o.GetDrain(), Stop: o.GetStop(), Model: o.GetModel()}
}

func encodeProfile(w feed.Profile) *workerpb.Profile {
	return &workerpb.Profile{
		Rank: int64(w.Rank), Slots: int64(w.Slots), Capacity: int64(w.Capacity),
		Id: w.ID, Host: valid(w.Host), Ranks: int64(w.Ranks), Memory: w.Memory, Capabilities: w.Capabilities,
		Devices: convert.All(w.Devices, func(d feed.Device) *workerpb.Device { return &workerpb.Device{Name: d.Name, Memory: d.Memory} }),
		Model:   w.Model, Fingerprint: w.Fingerprint, Handler: w.Handler, Assignable: w.Assignable, Unfit: w.Unfit,
		StartedNs: w.Started.UnixNano(), Settings: w.Settings,
	}
}

func decodeProfile(w *workerpb.Profile) feed.Profile {
	return feed.Profile{
		Rank: int(w.GetRank()), Slots: int(w.GetSlots()), Capacity: int(w.GetCapacity()),
		ID: w.GetId(), Host: w.GetHost(), Ranks: int(w.GetRanks()), Memory: w.GetMemory(), Capabilities: w.GetCapabilities(),
		Devices: convert.All(w.GetDevices(), func(d *workerpb.Device) feed.Device { return feed.Device{Name: d.GetName(), Memory: d.GetMemory()} }),
		Model:   w.GetModel(), Fingerprint: w.GetFingerprint(), Handler: w.GetHandler(), Assignable: w.GetAssignable(), Unfit: w.GetUnfit(),
		Started: time.Unix(0, w.GetStartedNs()), Settings: w.GetSettings(),
	}
}

func encodeVitals(v Vitals) *workerpb.Vitals {
	return &workerpb.Vitals{Usage: encodeUsage(v.Usage), Load: int64(v.Load), LagNs: int64(v.Lag),
		CpuPercent: v.CPUPercent, Memory: v.Memory, GpuPercent: v.GPUPercent, GpuMemory: v.GPUMemory,
		Pace: &workerpb.Pace{FirstRank: int64(v.Pace.First), Results: v.Pace.Results, ActiveNs: v.Pace.Active, BusyNs: v.Pace.Busy}}
}

func decodeVitals(v *workerpb.Vitals) Vitals {
	return Vitals{Usage: decodeUsage(v.GetUsage()), Load: int(v.GetLoad()), Lag: time.Duration(v.GetLagNs()),
		CPUPercent: v.GetCpuPercent(), Memory: v.GetMemory(), GPUPercent: v.GetGpuPercent(), GPUMemory: v.GetGpuMemory(),
		Pace: runner.Pace{First: int(v.GetPace().GetFirstRank()), Results: v.GetPace().GetResults(), Active: v.GetPace().GetActiveNs(), Busy: v.GetPace().GetBusyNs()}}
}
