// Package identitytest checks that a struct's identity leaves out none of its fields by accident.
package identitytest

import (
	"reflect"
	"slices"
	"testing"

	"lockstep/model/identity"
)

// Covers sets each field of a zero T in turn, nested ones too, and fails unless that changes the
// digest. without names the fields that decide no answer, such as "RoPE.Note".
func Covers[T any](t *testing.T, record func(T) identity.Record, without ...string) {
	t.Helper()
	var value T
	zero := record(value).Digest()
	var visit func(v reflect.Value, prefix string)
	visit = func(v reflect.Value, prefix string) {
		for i := range v.NumField() {
			field, name := v.Field(i), prefix+v.Type().Field(i).Name
			switch {
			case slices.Contains(without, name):
			case field.Kind() == reflect.Struct:
				visit(field, name+".")
			case !field.CanSet() || !setNonZero(field):
				t.Errorf("%T.%s cannot be set by this test; export it, or extend setNonZero", value, name)
			default:
				if record(value).Digest() == zero {
					t.Errorf("%T.%s is not in the identity; add it with identity.IfSet, or if it decides no answer, name it in this test", value, name)
				}
				field.SetZero()
			}
		}
	}
	visit(reflect.ValueOf(&value).Elem(), "")
}

func setNonZero(v reflect.Value) bool {
	switch {
	case v.CanInt(), v.CanUint(), v.CanFloat():
		v.Set(reflect.ValueOf(1).Convert(v.Type()))
	case v.Kind() == reflect.Bool:
		v.SetBool(true)
	case v.Kind() == reflect.String:
		v.SetString("x")
	case v.Kind() == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
	default:
		return false
	}
	return true
}
