package grammar

import (
	"math"
	"math/big"

	"github.com/tidwall/gjson"
)

// A schema is what one schema object demands of a value. Each keyword binds only
// the type that it is about.
type schema struct {
	id   int
	text string    // as written, if it was
	all  []*schema // the value must satisfy each of these too
	any  []*schema // and one of these, unless it is nil
	not  []*schema // and none of these
	// except lists, for each branch of a oneOf in any, the others that it could match. It is nil if there are none.
	except [][]*schema

	unchecked bool    // a validator may pass over its keywords
	derived   bool    // it stands for part of another keyword, so says nothing of what the author meant
	opposite  *schema // made on demand

	types     typeSet
	literals  *literalSet // nil allows any value
	forbidden *literalSet

	length    span
	patterns  []*dfa // from pattern and format
	bounds    []bound
	multiples []*big.Rat

	names        []string // of properties, in the order written
	properties   map[string]*schema
	patterned    []patternProperty
	additional   *schema
	required     []string
	absent       []string
	members      span
	nameSchema   *schema
	namesKeyword *element // propertyNames or patternProperties

	prefix        []*schema // a nil one allows anything
	items         *schema
	elements      span
	uniqueKeyword *element
}

type patternProperty struct {
	pattern *dfa
	value   *schema
}

// A typeSet has a bit for each kind of value. A number is an integer or a fraction.
type typeSet uint8

const (
	typeNull typeSet = 1 << iota
	typeBoolean
	typeInteger
	typeFraction
	typeString
	typeArray
	typeObject
	allTypes   = typeObject<<1 - 1
	typeNumber = typeInteger | typeFraction
)

// typeNamed returns 0 for a name that JSON Schema does not have.
func typeNamed(name string) typeSet {
	return map[string]typeSet{
		"null": typeNull, "boolean": typeBoolean, "integer": typeInteger, "number": typeNumber,
		"string": typeString, "array": typeArray, "object": typeObject,
	}[name]
}

// A span is an inclusive range of counts.
type span struct{ min, max int32 }

const unlimited = math.MaxInt32

func anyCount() span { return span{0, unlimited} }

func (s span) intersect(other span) span { return span{max(s.min, other.min), min(s.max, other.max)} }

func (s span) contains(n int32) bool { return s.min <= n && n <= s.max }

// outside returns the counts below s and those above it, where there are some.
func (s span) outside() (others []span) {
	if s.min > 0 {
		others = append(others, span{0, s.min - 1})
	}
	if s.max < unlimited {
		others = append(others, span{s.max + 1, unlimited})
	}
	return others
}

// after returns the count that follows n. Without a maximum it stops at the
// minimum, since greater counts would only multiply equal states.
func (s span) after(n int32) int32 {
	if s.max == unlimited {
		return min(n+1, s.min)
	}
	return n + 1
}

// A bound is one of minimum, maximum and their exclusive forms.
type bound struct {
	value            *big.Rat
	upper, exclusive bool
}

func (b bound) admits(x *big.Rat) bool {
	order := x.Cmp(b.value)
	return order == 0 && !b.exclusive || order != 0 && order < 0 == b.upper
}

// A literal is a member of an enum that is neither an array nor an object.
type literal struct {
	kind   typeSet
	text   string // a string's characters, or the JSON of anything else
	number *big.Rat
}

// identity is the same for literals that JSON Schema calls equal, such as 1 and 1.0.
func (l literal) identity() string {
	switch {
	case l.number != nil:
		return l.number.String()
	case l.kind == typeString:
		return `"` + l.text
	}
	return l.text
}

// weight is the steps that it takes to compare l with something.
func (l literal) weight() int {
	if l.number != nil {
		return numberWeight(l.number)
	}
	return 1 + len(l.text)/16
}

// numberWeight is the steps of one operation on x.
func numberWeight(x *big.Rat) int { return 3 + (x.Num().BitLen()+x.Denom().BitLen())/16 }

type literalSet struct {
	list []literal
	has  map[string]bool // by identity
}

func (s *literalSet) add(e *element) error {
	l := literal{text: e.Raw}
	switch e.Type {
	case gjson.Null:
		l.kind = typeNull
	case gjson.String:
		l.kind, l.text = typeString, e.Str
	case gjson.Number:
		var err error
		if l.number, err = readNumber(e); err != nil {
			return err
		}
		if l.kind = typeFraction; l.number.IsInt() {
			l.kind = typeInteger
		}
	default:
		l.kind = typeBoolean
	}
	s.list, s.has[l.identity()] = append(s.list, l), true
	return nil
}
