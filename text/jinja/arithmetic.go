package jinja

import (
	"math"
	"math/big"
)

var (
	errBigInteger = unsupported("an integer of more than 64 bits")
	errZero       = errorf("division by zero")
)

func (r *renderer) arithmetic(operator string, a, b Value) Value {
	r.spend(1)
	if s, ok := asString(a); ok && operator == "+" {
		if t, ok := asString(b); ok {
			if is[markup](a) || is[markup](b) {
				return markup(r.concat(string(r.escape(a)), string(r.escape(b))))
			}
			return r.concat(s, t)
		}
	}
	m, aIsInt := asInt(a)
	n, bIsInt := asInt(b)
	if aIsInt && bIsInt {
		return r.onIntegers(operator, m, n)
	}
	x, aIsNumber := asFloat(a)
	y, bIsNumber := asFloat(b)
	switch {
	case aIsNumber && bIsNumber:
		return r.onFloats(operator, x, y)
	case operator == "+":
		if first, second, ok := sameSequences(a, b); ok {
			return likeItems(a, r.concatItems(first, second))
		}
	case operator == "*" && aIsInt:
		return r.times(b, m)
	case operator == "*" && bIsInt:
		return r.times(a, n)
	case operator == "%" && is[markup](a):
		panic(unsupported("%% on a string marked safe"))
	case operator == "%" && is[string](a):
		return r.percent(a.(string), b)
	}
	panic(wrongOperands(operator, a, b))
}

func (r *renderer) times(v Value, count int) Value {
	if s, ok := asString(v); ok {
		return like(v, r.repeat(s, count))
	}
	items, ok := asItems(v)
	if !ok {
		panic(wrongOperands("*", v, count))
	}
	size := multiply(len(items), max(count, 0))
	repeated := r.newList(size)
	for len(repeated) < size {
		repeated = append(repeated, items...)
	}
	return likeItems(v, repeated)
}

func add(a, b int) int {
	if sum := a + b; sum > a == (b > 0) {
		return sum
	}
	panic(errBigInteger)
}

func subtract(a, b int) int {
	if difference := a - b; difference < a == (b > 0) {
		return difference
	}
	panic(errBigInteger)
}

func multiply(a, b int) int {
	product := a * b
	if a != 0 && (product/a != b || a == -1 && b == math.MinInt) {
		panic(errBigInteger)
	}
	return product
}

func (r *renderer) onIntegers(operator string, a, b int) Value {
	switch operator {
	case "+":
		return add(a, b)
	case "-":
		return subtract(a, b)
	case "*":
		return multiply(a, b)
	case "**":
		return r.integerPower(a, b)
	}
	if b == 0 {
		panic(errZero)
	}
	if operator == "/" {
		if exact := 1 << 53; a == 0 || max(a, b) <= exact && min(a, b) >= -exact {
			return float64(a) / float64(b)
		}
		r.spend(bigNumberSteps)
		quotient, _ := big.NewRat(int64(a), int64(b)).Float64()
		return quotient
	}
	// Python rounds the quotient down, so the remainder has the divisor's sign.
	quotient, remainder := a/b, a%b
	if remainder != 0 && remainder < 0 != (b < 0) {
		quotient, remainder = quotient-1, remainder+b
	}
	if operator == "%" {
		return remainder
	}
	if b == -1 {
		return multiply(a, b)
	}
	return quotient
}

// bigNumberSteps pays for an operation that may work on a number's exact digits.
const bigNumberSteps = 200

// checkBase refuses what Jinja2 gets wrong: it computes (-2) ** n as -(2 ** n),
// but only if the base is a constant and the exponent is not.
func checkBase(base, exponent float64) {
	if math.Signbit(base) && math.Abs(math.Mod(exponent, 2)) != 1 {
		panic(unsupported("** with a negative base and an exponent that is not odd"))
	}
}

func (r *renderer) integerPower(base, exponent int) Value {
	if exponent < 0 {
		return r.floatPower(float64(base), float64(exponent))
	}
	r.spend(bigNumberSteps)
	checkBase(float64(base), float64(exponent%2))
	result := 1
	for ; exponent > 0; exponent /= 2 {
		if exponent%2 == 1 {
			result = multiply(result, base)
		}
		if exponent > 1 {
			base = multiply(base, base)
		}
	}
	return result
}

// floatPower gives only exact results. The last digit of any other depends on Python's C library.
func (r *renderer) floatPower(base, exponent float64) float64 {
	const maxExponent = 64
	r.spend(10 * bigNumberSteps)
	if base == 0 && exponent < 0 {
		panic(errZero)
	}
	if root := math.Sqrt(base); exponent == 0.5 && root > 0 && root < 1<<26 && root == math.Trunc(root) && root*root == base {
		return root
	}
	if exponent == math.Trunc(exponent) && math.Abs(exponent) <= maxExponent && !math.IsNaN(base) && !math.IsInf(base, 0) {
		checkBase(base, exponent)
		const precision = 53 * (maxExponent + 1)
		power := big.NewFloat(1).SetPrec(precision)
		for range int(math.Abs(exponent)) {
			power.Mul(power, big.NewFloat(base))
		}
		if exponent < 0 {
			power.Quo(big.NewFloat(1), power)
		}
		if result, accuracy := power.Float64(); accuracy == big.Exact && power.Acc() == big.Exact {
			return result
		}
	}
	panic(unsupported("** with a result that a float cannot hold exactly"))
}

func (r *renderer) onFloats(operator string, a, b float64) float64 {
	switch operator {
	case "+":
		return a + b
	case "-":
		return a - b
	case "*":
		return a * b
	case "**":
		return r.floatPower(a, b)
	}
	if b == 0 {
		panic(errZero)
	}
	if operator == "/" {
		return a / b
	}
	r.spend(5 * bigNumberSteps)
	remainder := math.Mod(a, b)
	quotient := (a - remainder) / b
	if remainder == 0 {
		remainder = math.Copysign(0, b)
	} else if remainder < 0 != (b < 0) {
		quotient, remainder = quotient-1, remainder+b
	}
	switch floor := math.Floor(quotient); {
	case operator == "%":
		return remainder
	case quotient == 0:
		return math.Copysign(0, a/b)
	case quotient-floor > 0.5:
		return floor + 1
	default:
		return floor
	}
}
