package tablefile

import (
	"encoding/base64"
	"math"
	"strconv"
	"time"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/apache/arrow-go/v18/arrow/array"
	"github.com/apache/arrow-go/v18/arrow/extensions"
	"github.com/go-json-experiment/json/jsontext"
)

// AppendObject adds a row as a JSON object. It lacks the keys that the row lacked in JSONL.
func AppendObject(buf []byte, columns []Column, b *Batch, row int) []byte {
	buf = append(buf, '{')
	start := len(buf)
	for i, c := range columns {
		if c.Shape != nil && b.Arrays[i].IsNull(row) {
			continue
		}
		if len(buf) > start {
			buf = append(buf, ',')
		}
		buf = c.AppendJSON(append(appendText(buf, c.Name), ':'), b.Arrays[i], row)
	}
	return append(buf, '}')
}

// AppendJSON adds a cell. Times are ISO 8601 text, bytes are base64, and a number that is not finite is null.
func (c *Column) AppendJSON(buf []byte, a arrow.Array, row int) []byte {
	if texts, ok := a.(*array.String); ok && c.Shape != nil && a.IsValid(row) {
		return append(buf, texts.Value(row)...)
	}
	return appendJSON(buf, a, row)
}

// Text returns a cell that is stored as a string, and is not null. That is quicker than to read it from AppendJSON.
func (c *Column) Text(a arrow.Array, row int) (text string, ok bool) {
	if texts, ok := a.(array.StringLike); ok && c.Shape == nil && a.IsValid(row) {
		return texts.Value(row), true
	}
	return "", false
}

// IsBinary reports whether the cells are bytes.
func (c *Column) IsBinary() bool {
	return arrow.IsBinaryLike(c.Type.ID()) && c.Type.ID() != arrow.STRING || c.Type.ID() == arrow.LARGE_BINARY || c.Type.ID() == arrow.FIXED_SIZE_BINARY
}

func appendJSON(buf []byte, a arrow.Array, row int) []byte {
	if a.IsNull(row) || a.DataType().ID() == arrow.NULL {
		return append(buf, "null"...)
	}
	switch a := a.(type) {
	case *array.Boolean, *array.Int8, *array.Int16, *array.Int32, *array.Int64, *array.Uint8, *array.Uint16, *array.Uint32, *array.Uint64:
		return append(buf, a.ValueStr(row)...)
	case *array.Float16:
		return appendFloat(buf, float64(a.Value(row).Float32()), 32)
	case *array.Float32:
		return appendFloat(buf, float64(a.Value(row)), 32)
	case *array.Float64:
		return appendFloat(buf, a.Value(row), 64)
	case *array.Decimal128:
		return append(buf, a.Value(row).ToString(scaleOf(a))...)
	case *array.Decimal256:
		return append(buf, a.Value(row).ToString(scaleOf(a))...)
	case *array.Timestamp:
		return appendTime(buf, a, row)
	case array.StringLike:
		return appendText(buf, a.Value(row))
	case interface{ Value(int) []byte }:
		return append(base64.StdEncoding.AppendEncode(append(buf, '"'), a.Value(row)), '"')
	case *array.Dictionary:
		return appendJSON(buf, a.Dictionary(), a.GetValueIndex(row))
	case *extensions.UUIDArray:
		return appendText(buf, a.ValueStr(row))
	case array.ExtensionArray:
		return appendJSON(buf, a.Storage(), row)
	case *array.Struct:
		return appendStruct(buf, a, row)
	case *array.Map:
		return appendMap(buf, a, row)
	case array.ListLike:
		first, end := a.ValueOffsets(row)
		return appendEach(buf, "[]", first, end, func(buf []byte, i int) []byte { return appendJSON(buf, a.ListValues(), i) })
	}
	return appendText(buf, a.ValueStr(row))
}

func scaleOf(a arrow.Array) int32 {
	decimal, _ := a.DataType().(arrow.DecimalType)
	return decimal.GetScale()
}

// appendText writes U+FFFD for invalid UTF-8, which is all that AppendQuote can fail on.
func appendText(buf []byte, s string) []byte {
	buf, _ = jsontext.AppendQuote(buf, s)
	return buf
}

// appendFloat gives a whole number a fraction, so that readers keep its type.
func appendFloat(buf []byte, v float64, bits int) []byte {
	switch {
	case math.IsNaN(v) || math.IsInf(v, 0):
		return append(buf, "null"...)
	case v == math.Trunc(v) && math.Abs(v) < 1e21:
		return strconv.AppendFloat(buf, v, 'f', 1, bits)
	}
	return jsontext.AppendFloat(buf, v, bits)
}

func appendTime(buf []byte, a *array.Timestamp, row int) []byte {
	kind, _ := a.DataType().(*arrow.TimestampType)
	at, layout := a.Value(row).ToTime(kind.Unit), time.RFC3339Nano
	if kind.TimeZone == "" {
		layout = "2006-01-02T15:04:05.999999999"
	}
	return append(at.UTC().AppendFormat(append(buf, '"'), layout), '"')
}

func appendEach(buf []byte, brackets string, first, end int64, item func([]byte, int) []byte) []byte {
	buf = append(buf, brackets[0])
	for i := first; i < end; i++ {
		if i > first {
			buf = append(buf, ',')
		}
		buf = item(buf, int(i))
	}
	return append(buf, brackets[1])
}

func appendStruct(buf []byte, a *array.Struct, row int) []byte {
	kind, _ := a.DataType().(*arrow.StructType)
	return appendEach(buf, "{}", 0, int64(a.NumField()), func(buf []byte, i int) []byte {
		return appendJSON(append(appendText(buf, kind.Field(i).Name), ':'), a.Field(i), row)
	})
}

// appendMap spells a key that is no string as its JSON.
func appendMap(buf []byte, a *array.Map, row int) []byte {
	first, end := a.ValueOffsets(row)
	return appendEach(buf, "{}", first, end, func(buf []byte, i int) []byte {
		if key := appendJSON(nil, a.Keys(), i); key[0] == '"' {
			buf = append(buf, key...)
		} else {
			buf = appendText(buf, string(key))
		}
		return appendJSON(append(buf, ':'), a.Items(), i)
	})
}
