package tablefile

import (
	"errors"
	"reflect"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/apache/arrow-go/v18/arrow/array"
	"github.com/apache/arrow-go/v18/parquet/pqarrow"
	"github.com/apache/arrow-go/v18/parquet/schema"
)

// This file keeps the types that the library would lose between reading a column and writing it.

// columnOf describes a top-level field of a Parquet file.
func columnOf(field pqarrow.SchemaField, file *schema.Schema) Column {
	c := Column{Field: *field.Field}
	retype := func(change func(arrow.DataType, schema.LogicalType) arrow.DataType) arrow.DataType {
		leaves := appendLeaves(nil, field)
		return mapLeaves(c.Type, func(t arrow.DataType) arrow.DataType {
			logical := file.Column(leaves[0]).LogicalType()
			leaves = leaves[1:]
			return change(t, logical)
		})
	}
	c.Type = retype(func(t arrow.DataType, logical schema.LogicalType) arrow.DataType {
		if _, ok := logical.(schema.JSONLogicalType); ok {
			return arrow.BinaryTypes.String
		}
		return t
	})
	c.written = retype(func(t arrow.DataType, logical schema.LogicalType) arrow.DataType {
		switch logical.(type) {
		case schema.JSONLogicalType, schema.IntervalLogicalType, schema.TimeLogicalType:
			return &annotated{arrow.ExtensionBase{Storage: t}, logical}
		}
		return withoutDuration(t)
	})
	return c
}

// withoutDuration gives a duration as the int64 that Parquet stores. The file's Arrow schema tells readers what it is.
func withoutDuration(t arrow.DataType) arrow.DataType {
	if t.ID() == arrow.DURATION {
		return arrow.PrimitiveTypes.Int64
	}
	return t
}

// makeReadable rids a field of durations, which the library cannot read.
func makeReadable(field pqarrow.SchemaField) {
	field.Field.Type = mapLeaves(field.Field.Type, withoutDuration)
	for _, child := range field.Children {
		makeReadable(child)
	}
}

// mapLeaves changes each type in t that holds no others, in the order of a Parquet file's columns.
func mapLeaves(t arrow.DataType, change func(arrow.DataType) arrow.DataType) arrow.DataType {
	inner := func(f arrow.Field) arrow.Field {
		f.Type = mapLeaves(f.Type, change)
		return f
	}
	switch t := t.(type) {
	case *arrow.ListType:
		return arrow.ListOfField(inner(t.ElemField()))
	case *arrow.LargeListType:
		return arrow.LargeListOfField(inner(t.ElemField()))
	case *arrow.FixedSizeListType:
		return arrow.FixedSizeListOfField(t.Len(), inner(t.ElemField()))
	case *arrow.MapType:
		return arrow.MapOfFields(inner(t.KeyField()), inner(t.ItemField()))
	case *arrow.StructType:
		fields := t.Fields()
		for i := range fields {
			fields[i] = inner(fields[i])
		}
		return arrow.StructOf(fields...)
	case arrow.ExtensionType:
		mapLeaves(t.StorageType(), change) // which only passes its leaves by
		return t
	}
	return change(t)
}

// as views an array in another type of the same layout.
func as(a arrow.Array, t arrow.DataType) arrow.Array {
	if arrow.TypeEqual(a.DataType(), t) {
		return a
	}
	return array.MakeFromData(dataAs(a.Data(), t))
}

func dataAs(d arrow.ArrayData, t arrow.DataType) arrow.ArrayData {
	if arrow.TypeEqual(d.DataType(), t) {
		return d
	}
	var children []arrow.ArrayData
	if nested, ok := t.(arrow.NestedType); ok {
		for i, f := range nested.Fields() {
			children = append(children, dataAs(d.Children()[i], f.Type))
		}
	}
	return array.NewData(t, d.Len(), d.Buffers(), children, d.NullN(), d.Offset())
}

// annotated is a type that is written with a logical type of Parquet's. It is never stored itself.
type annotated struct {
	arrow.ExtensionBase
	logical schema.LogicalType
}

type annotatedArray struct{ array.ExtensionArrayBase }

func (t *annotated) ParquetLogicalType() schema.LogicalType { return t.logical }
func (*annotated) ArrayType() reflect.Type                  { return reflect.TypeFor[annotatedArray]() }
func (*annotated) ExtensionName() string                    { return "lockstep.annotated" }
func (*annotated) Serialize() string                        { return "" }

func (t *annotated) ExtensionEquals(other arrow.ExtensionType) bool {
	return other.ExtensionName() == t.ExtensionName() && arrow.TypeEqual(other.StorageType(), t.Storage)
}

func (*annotated) Deserialize(arrow.DataType, string) (arrow.ExtensionType, error) {
	return nil, errors.ErrUnsupported
}
