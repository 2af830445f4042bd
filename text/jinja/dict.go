package jinja

import (
	"fmt"
	"iter"
	"math"
)

// A Dict keeps its keys in the order of their first insertion. The zero value is empty.
type Dict struct {
	entries []entry
	index   map[any]int // of entries by hash, once they are too many to scan
}

type entry struct {
	key, value Value
	hash       any // equal for keys that Python takes for the same
}

// NewDict returns an empty dict with room for n keys.
func NewDict(n int) *Dict { return &Dict{entries: make([]entry, 0, n)} }

// Set gives key a value.
func (d *Dict) Set(key string, value Value) {
	var boxed Value = key
	d.set(entry{boxed, value, boxed})
}

// All yields the keys that are strings, with their values.
func (d *Dict) All() iter.Seq2[string, Value] {
	return func(yield func(string, Value) bool) {
		for _, e := range d.entries {
			if key, ok := asString(e.key); ok && !yield(key, e.value) {
				return
			}
		}
	}
}

const maxScanned = 8

func (d *Dict) find(hash any) (int, bool) {
	if d.index != nil {
		i, ok := d.index[hash]
		return i, ok
	}
	for i := range d.entries {
		if d.entries[i].hash == hash {
			return i, true
		}
	}
	return 0, false
}

func (d *Dict) set(e entry) {
	if i, ok := d.find(e.hash); ok {
		d.entries[i].value = e.value
		return
	}
	d.entries = append(d.entries, e)
	if d.index == nil && len(d.entries) > maxScanned {
		d.index = map[any]int{}
	}
	for i := len(d.index); d.index != nil && i < len(d.entries); i++ {
		d.index[d.entries[i].hash] = i
	}
}

func (r *renderer) newDict() *Dict {
	r.newObject()
	return &Dict{}
}

func (r *renderer) get(d *Dict, key Value) (Value, bool) {
	return r.getByHash(d, r.needHash(key))
}

func (r *renderer) getByHash(d *Dict, hash any) (Value, bool) {
	if d.index != nil {
		r.spend(4)
	}
	if i, ok := d.find(hash); ok {
		return d.entries[i].value, true
	}
	return nil, false
}

// getName is get for an attribute's name, which it need not put on the heap.
func (r *renderer) getName(d *Dict, name string) (Value, bool) {
	r.spend(1 + len(name)/bytesScannedPerStep)
	return r.getByHash(d, name)
}

func (r *renderer) put(d *Dict, key, value Value) {
	before := len(d.entries)
	r.spend(4)
	d.set(entry{key, value, r.needHash(key)})
	if len(d.entries) > before {
		r.newObject()
	}
}

func (r *renderer) needHash(key Value) any {
	hash, ok := r.hash(key)
	if !ok {
		panic(errorf("%s cannot be a key, or hold a list or dict if it is one", describe(key)))
	}
	return hash
}

type tupleHash string

// hash returns a comparable stand-in for key, or false if Python cannot hash it.
func (r *renderer) hash(key Value) (any, bool) {
	switch k := key.(type) {
	case string:
		r.scan(k)
		return key, true
	case markup:
		return r.hash(string(k))
	case nil, int:
		return key, true
	case undefined:
		return undefined{}, true
	case bool:
		n, _ := asInt(k)
		return n, true
	case float64:
		if math.IsNaN(k) {
			panic(errNaN)
		}
		if k == math.Trunc(k) && -1<<63 <= k && k < 1<<63 {
			return int(k), true
		}
		return key, true
	case tuple:
		r.descend()
		defer r.ascend()
		w := r.newBuffer()
		for _, item := range k.items {
			hash, ok := r.hash(item)
			if !ok {
				return nil, false
			}
			r.spend(4 * stepsPerObject)
			text := fmt.Sprint(hash)
			w.write(fmt.Sprintf("%T %d %s", hash, len(text), text))
		}
		return tupleHash(w.String()), true
	case []Value, *Dict:
		return nil, false
	}
	panic(unsupported("%s as a key", describe(key)))
}

// MapStrings returns a copy of v in which f has rewritten every string, keys included.
func MapStrings(v Value, f func(string) string) Value {
	switch v := v.(type) {
	case string:
		return f(v)
	case []Value:
		items := make([]Value, len(v))
		for i, item := range v {
			items[i] = MapStrings(item, f)
		}
		return items
	case *Dict:
		d := NewDict(len(v.entries))
		for key, value := range v.All() {
			d.Set(f(key), MapStrings(value, f))
		}
		return d
	}
	return v
}
