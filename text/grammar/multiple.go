package grammar

import (
	"math/big"
	"math/bits"
	"strconv"
	"strings"
)

// maxModulus bounds what is left of multipleOf without its trailing zeros. An automaton has states for each remainder.
const maxModulus = 1 << 30

// A factor is what a number must be a multiple of, in units of its last decimal place. A
// multiple ends in some zeros and leaves nothing over when divided by the modulus.
type factor struct {
	zeros   int
	modulus int64
}

// A remainder is what a factor needs to know of the digits so far.
type remainder struct {
	value        int64
	missingZeros int
}

// commonFactor returns the least common multiple of some decimals, and its number of decimal places.
func commonFactor(work *budget, decimals []*big.Rat, integer bool) (f factor, places int) {
	common := decimals[0]
	others := decimals[1:]
	if integer {
		others = append([]*big.Rat{big.NewRat(1, 1)}, others...)
	}
	for _, x := range others {
		if !work.spend(16 * (numberWeight(common) + numberWeight(x))) {
			return factor{modulus: 1}, 0
		}
		// If common/x is p/q in lowest terms, common*q is the first multiple of both.
		ratio := new(big.Rat).Quo(common, x)
		common = new(big.Rat).Mul(common, new(big.Rat).SetInt(ratio.Denom()))
	}
	work.spend(16 * numberWeight(common))
	places, _ = common.FloatPrec()
	digits := strings.Replace(common.FloatString(places), ".", "", 1)
	significant := strings.TrimRight(digits, "0")
	f.zeros = len(digits) - len(significant)
	f.modulus, _ = strconv.ParseInt(significant, 10, 64) // the greatest int64 if it is too long
	// The zeros see to the twos and the fives, unless the other digits need more of one.
	for _, prime := range []int64{2, 5} {
		for i := 0; i < f.zeros && f.modulus%prime == 0 && f.modulus <= maxModulus; i++ {
			f.modulus *= prime
		}
	}
	if f.modulus > maxModulus {
		work.spend(maxWork)
		return factor{modulus: 1}, 0
	}
	return f, places
}

// next returns the remainder after one more digit.
func (f factor) next(r remainder, digit byte) remainder {
	r.value = (10*r.value + int64(digit)) % f.modulus
	if digit == 0 {
		r.missingZeros = max(r.missingZeros-1, 0)
	} else {
		r.missingZeros = f.zeros
	}
	return r
}

// divides reports whether the digits so far, followed by some zeros, are a multiple.
func (f factor) divides(r remainder, zeros int) bool {
	// More zeros than the modulus has bits change nothing.
	for range min(zeros, bits.Len64(uint64(f.modulus-1))) {
		r.value = 10 * r.value % f.modulus
	}
	return r.value == 0 && r.missingZeros <= zeros
}
