package device

import "math"

// MaxE4M3 is the largest number of type E4M3.
const MaxE4M3 = 448

var fromE4M3 = func() (table [256]float32) {
	for code := range 128 {
		exponent, mantissa := code>>3, float64(code&7)
		value := math.Ldexp(8+mantissa, exponent-10)
		if exponent == 0 {
			value = math.Ldexp(mantissa, -9)
		} else if code == 127 {
			value = math.NaN()
		}
		table[code], table[128+code] = float32(value), float32(-value)
	}
	return table
}()

// toE4M3 rounds to nearest even. Past the largest number, infinity included, it gives that.
func toE4M3(v float32) byte {
	bits := math.Float32bits(v)
	sign, bits := byte(bits>>24)&0x80, bits&0x7fff_ffff
	switch size := math.Float32frombits(bits); {
	case bits > 0x7f80_0000:
		return sign | 0x7f
	case size >= MaxE4M3:
		return sign | 0x7e
	case size < 0x1p-6:
		// Float32s near 2^14 lie as far apart as E4M3's subnormals, so the sum rounds.
		return sign | byte(math.Float32bits(size+0x1p14))
	}
	const rebias = (127 - 7) << 3
	return sign | byte((bits+0x7ffff+bits>>20&1)>>20-rebias)
}

// fromE8M0 takes 255 to NaN.
func fromE8M0(code byte) float32 {
	switch code {
	case 0:
		return 0x1p-127
	case 255:
		return float32(math.NaN())
	}
	return math.Float32frombits(uint32(code) << 23)
}
