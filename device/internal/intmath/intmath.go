// Package intmath rounds the sizes of tiles, grids and buffers. Its arguments are not negative.
package intmath

// CeilDiv is the number of parts of size by that cover n.
func CeilDiv(n, by int) int { return (n + by - 1) / by }

// RoundUp is the least multiple of to that is at least n.
func RoundUp(n, to int) int { return CeilDiv(n, to) * to }

// GCD is the greatest common divisor. That of a and 0 is a.
func GCD(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
