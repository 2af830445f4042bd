package tablefile

import (
	"math"
	"strconv"
	"strings"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/apache/arrow-go/v18/arrow/array"
	"github.com/tidwall/gjson"
)

// Past these limits a value is kept as JSON text.
const (
	maxFields = 1000 // of an object inside a column
	maxDepth  = 32
)

type kind uint8

const (
	nothing kind = iota // only nulls so far
	boolean
	integer
	float
	text
	list
	object
	mixed // no one type holds all its values, so they are kept as JSON text
)

// Shape is the type that some JSON values have in common. The zero value is that of nulls.
type Shape struct {
	kind    kind
	precise bool // it has an integer that a float64 would round
	item    *Shape
	fields  []*field
	byName  map[string]*field
}

type field struct {
	Shape
	name string
}

func (s *Shape) field(name string) *Shape {
	f := s.byName[name]
	if f == nil {
		if s.byName == nil {
			s.byName = map[string]*field{}
		}
		f = &field{name: strings.Clone(name)}
		s.byName[f.name], s.fields = f, append(s.fields, f)
	}
	return &f.Shape
}

func kindOf(v gjson.Result) kind {
	switch v.Type {
	case gjson.Null:
		return nothing
	case gjson.True, gjson.False:
		return boolean
	case gjson.String:
		return text
	case gjson.Number:
		if strings.ContainsAny(v.Raw, ".eE") && !math.IsInf(v.Num, 0) {
			return float
		} else if _, err := strconv.ParseInt(v.Raw, 10, 64); err == nil {
			return integer
		}
		return mixed
	case gjson.JSON:
	}
	if v.IsArray() {
		return list
	}
	return object
}

// widen makes s hold values of kind k too.
func (s *Shape) widen(k kind) {
	switch {
	case k == nothing || k == s.kind:
	case s.kind == nothing:
		s.kind = k
	case min(k, s.kind) == integer && max(k, s.kind) == float:
		s.kind = float
	default:
		s.kind = mixed
	}
	if s.kind == mixed || s.kind == float && s.precise || len(s.fields) > maxFields {
		*s = Shape{kind: mixed}
	} else if s.kind == list && s.item == nil {
		s.item = &Shape{}
	}
}

// Observe makes s hold a valid value too.
func (s *Shape) Observe(v gjson.Result) { s.observe(v, 0) }

func (s *Shape) observe(v gjson.Result, depth int) {
	k := kindOf(v)
	if s.precise = s.precise || k == integer && math.Abs(v.Num) >= 1<<53; depth > maxDepth {
		k = mixed
	}
	if s.widen(k); s.kind != k || k != list && k != object {
		return
	}
	for key, inner := range v.ForEach {
		if k == list {
			s.item.observe(inner, depth+1)
		} else {
			s.field(key.Str).observe(inner, depth+1)
		}
	}
	s.widen(k)
}

// Column is one of JSON values of this shape, which must change no more.
func (s *Shape) Column(name string) Column {
	c := NewColumn(name, s.dataType())
	c.Shape = s
	return c
}

// asJSON reports whether values are kept as JSON text. Parquet has no object without fields.
func (s *Shape) asJSON() bool { return s.kind == mixed || s.kind == object && len(s.fields) == 0 }

func (s *Shape) dataType() arrow.DataType {
	switch {
	case s.kind == boolean:
		return arrow.FixedWidthTypes.Boolean
	case s.kind == integer:
		return arrow.PrimitiveTypes.Int64
	case s.kind == float:
		return arrow.PrimitiveTypes.Float64
	case s.kind == list:
		return arrow.ListOfField(arrow.Field{Name: "element", Type: s.item.dataType(), Nullable: true})
	case s.kind == object && !s.asJSON():
		fields := make([]arrow.Field, len(s.fields))
		for i, f := range s.fields {
			fields[i] = f.Column(f.name).Field
		}
		return arrow.StructOf(fields...)
	}
	return arrow.BinaryTypes.String
}

// Holds reports whether a value is of this shape, leaving aside fields that the shape lacks.
func (s *Shape) Holds(v gjson.Result) bool {
	switch k := kindOf(v); {
	case k == nothing || s.asJSON():
		return true
	case s.kind == float:
		return v.Type == gjson.Number && !math.IsInf(v.Num, 0)
	case s.kind == integer && k == float:
		return v.Num == math.Trunc(v.Num) && math.Abs(v.Num) < 1<<53
	case k != s.kind:
		return false
	case k != list && k != object:
		return true
	}
	for key, inner := range v.ForEach {
		if f := s.byName[key.Str]; s.item != nil && !s.item.Holds(inner) || f != nil && !f.Holds(inner) {
			return false
		}
	}
	return true
}

// parse turns JSON texts that s holds into an array of its dataType.
func (s *Shape) parse(texts *array.String) arrow.Array {
	b := array.NewBuilder(heap, s.dataType())
	for row := range texts.Len() {
		s.appendTo(b, gjson.Parse(texts.Value(row)))
	}
	return b.NewArray()
}

func (s *Shape) appendTo(b array.Builder, v gjson.Result) {
	if v.Type == gjson.Null {
		b.AppendNull()
		return
	}
	switch b := b.(type) {
	case *array.BooleanBuilder:
		b.Append(v.Bool())
	case *array.Int64Builder:
		b.Append(v.Int())
	case *array.Float64Builder:
		b.Append(v.Num)
	case *array.ListBuilder:
		b.Append(true)
		for _, item := range v.ForEach {
			s.item.appendTo(b.ValueBuilder(), item)
		}
	case *array.StructBuilder:
		b.Append(true)
		members := v.Map()
		for i, f := range s.fields {
			f.appendTo(b.FieldBuilder(i), members[f.name])
		}
	case *array.StringBuilder:
		if s.asJSON() {
			b.Append(v.Raw)
		} else {
			b.Append(v.Str)
		}
	}
}
