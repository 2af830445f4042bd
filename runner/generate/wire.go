package generate

import (
	"encoding/binary"
	"fmt"
	"unsafe"

	"lockstep/runner/schedule"
)

// work is a request as the lead broadcasts it.
type work struct {
	schedule.Request           // but for NewGuide
	schema           string    // that it must follow, if any
	options          [][]int32 // of which it must be one, if any; sorted
	dropsChoices     bool      // a stop string may end one choice before the others
}

var order = binary.LittleEndian

// transfer writes or reads every field. The ranks run one program, so values travel as they lie in memory.
func (w *work) transfer(c *codec) {
	for _, n := range []*int{&w.Priority, &w.Samples, &w.MinTokens, &w.Alternatives} {
		plain(c, n)
	}
	plain(c, &w.Sampling)
	plain(c, &w.Score)
	plain(c, &w.dropsChoices)
	list(c, &w.Bias)
	list(c, &w.Stops)
	list(c, &w.Early)
	for i := range length(c, &w.Prompts) {
		plain(c, &w.Prompts[i].MaxTokens)
		plain(c, &w.Prompts[i].Seed)
		plain(c, &w.Prompts[i].Shared)
		list(c, &w.Prompts[i].Tokens)
	}
	for i := range length(c, &w.Endings) {
		list(c, &w.Endings[i])
	}
	for i := range length(c, &w.options) {
		list(c, &w.options[i])
	}
	schema := []byte(w.schema)
	list(c, &schema)
	w.schema = string(schema)
}

func (w *work) encode() []byte {
	var c codec
	w.transfer(&c)
	return c.data
}

func decodeWork(data []byte) (*work, error) {
	w, c := new(work), codec{data: data, reading: true}
	if w.transfer(&c); c.short || len(c.data) > 0 || len(w.Prompts) == 0 {
		return nil, fmt.Errorf("the lead sent %d bytes that are not a request", len(data))
	}
	return w, nil
}

// codec appends values to data, or takes them from its start.
type codec struct {
	data           []byte
	reading, short bool
}

// move transfers values that hold no pointers.
func move[T any](c *codec, values []T) {
	var one T
	raw := unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(one)))
	if !c.reading {
		c.data = append(c.data, raw...)
		return
	}
	c.short = c.short || len(c.data) < len(raw)
	c.data = c.data[copy(raw, c.data):]
}

func plain[T any](c *codec, value *T) { move(c, unsafe.Slice(value, 1)) }

// length transfers the length of a list, and not its elements.
func length[T any](c *codec, values *[]T) int {
	n := uint32(len(*values))
	if plain(c, &n); c.reading {
		c.short = c.short || int(n) > len(c.data)
		*values = make([]T, min(int(n), len(c.data)))
	}
	return len(*values)
}

func list[T any](c *codec, values *[]T) {
	length(c, values)
	move(c, *values)
}
