package grammar

import (
	"cmp"
	"context"
	"math"
	"math/big"
	"strings"
	"sync"
)

// The digits that a number may have, unless its bounds need more. Without a
// limit, a small model can go on with one for ever.
const (
	maxWholeDigits    = 19
	maxFractionDigits = 20
	maxExponentDigits = 2
)

// A decimal is a magnitude's digits, with no trailing zeros in the fraction.
type decimal struct{ whole, fraction string }

// A magnitudes is the range that the numbers of one sign may have.
type magnitudes struct {
	lo, hi decimal
	empty  bool
}

// A numberSyntax describes the spellings of the numbers in a range.
type numberSyntax struct {
	positive, negative magnitudes
	places             int // of the fraction; 0 for integers
	exponent           bool
	factor             factor
}

// Nearly every schema has numbers without bounds, so these are built once.
var (
	anyInteger = sync.OnceValue(func() *dfa { return numbersWithin(newBudget(context.Background()), nil, nil, true) })
	anyNumber  = sync.OnceValue(func() *dfa { return numbersWithin(newBudget(context.Background()), nil, nil, false) })
)

// numbersWithin accepts the JSON numbers that the bounds admit, and that are multiples of each factor.
func numbersWithin(work *budget, bounds []bound, factors []*big.Rat, integer bool) *dfa {
	for _, b := range bounds {
		if !work.spend(16 * numberWeight(b.value)) {
			return &dfa{}
		}
	}
	n := numberSyntax{exponent: !integer && len(bounds)+len(factors) == 0, factor: factor{modulus: 1}}
	switch {
	case len(factors) > 0:
		n.factor, n.places = commonFactor(work, factors, integer)
		integer = n.places == 0
	case !integer:
		n.places = maxFractionDigits
		for _, b := range bounds {
			places, _ := b.value.FloatPrec()
			n.places = max(n.places, places+1)
		}
	}
	// From here on, numbers count units of the last place.
	scale := new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(n.places)), nil)
	var lo, hi *big.Int
	for _, b := range bounds {
		switch x := b.inUnits(scale, integer); {
		case b.upper && (hi == nil || x.Cmp(hi) < 0):
			hi = x
		case !b.upper && (lo == nil || x.Cmp(lo) > 0):
			lo = x
		}
	}
	n.positive, n.negative = n.magnitudes(lo, hi, 0), n.magnitudes(negate(hi), negate(lo), 1)
	if n.exponent {
		n.negative = n.positive // any float can be -0.0
	}
	return explore(work, numberState{}, n.visit)
}

func negate(x *big.Int) *big.Int {
	if x == nil {
		return nil
	}
	return new(big.Int).Neg(x)
}

// inUnits returns the last multiple of 1/scale that b admits. A fraction must stay
// clear of an exclusive bound even when it is read as a float64.
func (b bound) inUnits(scale *big.Int, integer bool) *big.Int {
	x := new(big.Rat).Set(b.value)
	if !b.upper {
		x.Neg(x)
	}
	if b.exclusive && !integer {
		f, _ := x.Float64()
		x.SetFloat64(math.Nextafter(f, -math.MaxFloat64))
	}
	x.Mul(x, new(big.Rat).SetInt(scale))
	units := new(big.Int).Div(x.Num(), x.Denom()) // rounds down
	if b.exclusive && x.IsInt() {
		units.Sub(units, big.NewInt(1))
	}
	if !b.upper {
		units.Neg(units)
	}
	return units
}

// magnitudes returns the part of the range from least up. A nil end is open.
func (n *numberSyntax) magnitudes(lo, hi *big.Int, least int64) magnitudes {
	if floor := big.NewInt(least); lo == nil || lo.Cmp(floor) < 0 {
		lo = floor
	}
	m := magnitudes{lo: n.decimal(lo)}
	switch {
	case hi == nil:
		m.hi = decimal{strings.Repeat("9", max(maxWholeDigits, len(m.lo.whole))), strings.Repeat("9", n.places)}
	case hi.Cmp(lo) < 0:
		m.empty = true
	default:
		m.hi = n.decimal(hi)
	}
	return m
}

func (n *numberSyntax) decimal(units *big.Int) decimal {
	digits := units.String()
	digits = strings.Repeat("0", max(0, n.places+1-len(digits))) + digits
	point := len(digits) - n.places
	return decimal{digits[:point], strings.TrimRight(digits[point:], "0")}
}

type numberPart uint8

const (
	inWhole numberPart = iota
	afterZero
	inFraction
	afterE
	inExponent
)

type numberState struct {
	part       numberPart
	negative   bool
	digits     int // read in this part
	vsLo, vsHi int // how what was read compares with as much of each end
	remainder  remainder
}

func (n *numberSyntax) visit(s numberState) (edges []edge[numberState], accepts bool) {
	for _, c := range []byte("+-.0123456789Ee") {
		if next, ok := n.step(s, c); ok {
			edges = append(edges, edge[numberState]{rune(c), rune(c), next})
		}
	}
	return edges, n.accepts(s)
}

func (n *numberSyntax) side(s numberState) *magnitudes {
	if s.negative {
		return &n.negative
	}
	return &n.positive
}

// pointed returns the state after the whole part, where more digits are greater.
func (n *numberSyntax) pointed(s numberState) numberState {
	m := n.side(s)
	return numberState{
		part: inFraction, negative: s.negative, remainder: s.remainder,
		vsLo: cmp.Or(cmp.Compare(s.digits, len(m.lo.whole)), s.vsLo),
		vsHi: cmp.Or(cmp.Compare(s.digits, len(m.hi.whole)), s.vsHi),
	}
}

func (n *numberSyntax) accepts(s numberState) bool {
	if s.digits == 0 || s.part == inExponent {
		return s.digits > 0
	}
	if s.part != inFraction {
		s = n.pointed(s)
	}
	return n.factor.divides(s.remainder, n.places-s.digits) && s.vsHi <= 0 && (s.vsLo > 0 || s.vsLo == 0 && s.digits >= len(n.side(s).lo.fraction))
}

func (n *numberSyntax) step(s numberState, c byte) (numberState, bool) {
	m := n.side(s)
	switch {
	case c == '-' && s == numberState{}:
		return numberState{negative: true}, true
	case c == '-' || c == '+':
		return numberState{part: inExponent}, s.part == afterE
	case c == '.':
		return n.pointed(s), s.part <= afterZero && s.digits > 0 && n.places > 0
	case c == 'e' || c == 'E':
		return numberState{part: afterE}, n.exponent && s.part <= inFraction && n.accepts(s)
	case s.part >= afterE:
		return numberState{part: inExponent, digits: s.digits + 1}, s.digits < maxExponentDigits
	case s.part == afterZero || m.empty:
		return s, false
	}
	lo, hi, limit := m.lo.whole, m.hi.whole, len(m.hi.whole)
	if s.part == inFraction {
		lo, hi, limit = m.lo.fraction, m.hi.fraction, n.places
	} else if c == '0' && s.digits == 0 {
		s.part = afterZero
	}
	s.vsLo = cmp.Or(s.vsLo, cmp.Compare(c, digitAt(lo, s.digits)))
	s.vsHi = cmp.Or(s.vsHi, cmp.Compare(c, digitAt(hi, s.digits)))
	s.remainder = n.factor.next(s.remainder, c-'0')
	s.digits++
	return s, s.digits <= limit
}

func digitAt(digits string, i int) byte {
	if i < len(digits) {
		return digits[i]
	}
	return '0'
}
