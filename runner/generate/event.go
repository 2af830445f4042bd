package generate

import (
	"math"

	"lockstep/device"
	"lockstep/runner/schedule"
)

// event is a schedule.Event as a Collector gets it.
type event struct {
	key            uint64
	choice, cached int
	end            schedule.End
	ofPrompt       bool
	scored         []device.Scored // the pick, if there is one, and its alternatives
}

func appendEvent(data []byte, e schedule.Event) []byte {
	data = order.AppendUint32(order.AppendUint32(order.AppendUint64(data, e.Key), uint32(e.Choice)), uint32(e.Cached))
	data = append(data, byte(e.End), 0)
	if e.Scored {
		data[len(data)-1] = 1
	}
	if e.Pick == nil {
		return data
	}
	data = appendScored(data, e.Pick.Scored)
	for _, s := range e.Pick.Top[:e.Alternatives] {
		data = appendScored(data, s)
	}
	return data
}

func appendScored(data []byte, s device.Scored) []byte {
	return order.AppendUint32(order.AppendUint32(data, uint32(s.Token)), math.Float32bits(s.Logprob))
}

func decodeEvent(data []byte) event {
	e := event{
		key: order.Uint64(data), choice: int(order.Uint32(data[8:])), cached: int(order.Uint32(data[12:])),
		end: schedule.End(data[16]), ofPrompt: data[17] == 1, scored: make([]device.Scored, len(data[18:])/8),
	}
	for i := range e.scored {
		at := data[18+8*i:]
		e.scored[i] = device.Scored{Token: int32(order.Uint32(at)), Logprob: math.Float32frombits(order.Uint32(at[4:]))}
	}
	return e
}
