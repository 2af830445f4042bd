// Package devicetest runs the cases of opcheck as tests.
package devicetest

import (
	"testing"

	"lockstep/device"
	"lockstep/device/opcheck"
)

// The suite's batches stay within these limits.
const (
	MaxRows    = 4096
	MaxDraws   = 3000
	MaxContext = 2048
)

// Run checks every op. open returns a fresh device, which the suite closes.
// The quick cases share one, as they do when a device starts.
func Run(t *testing.T, open func(t *testing.T) device.Device) {
	var quick []opcheck.Case
	for _, c := range opcheck.Cases() {
		if c.Quick {
			quick = append(quick, c)
			continue
		}
		t.Run(c.Name, func(t *testing.T) { runCases(t, open(t), c) })
	}
	t.Run("Quick", func(t *testing.T) { runCases(t, open(t), quick...) })
}

func runCases(t *testing.T, d device.Device, cases ...opcheck.Case) {
	for _, c := range cases {
		if _, err := c.Run(d); err != nil {
			t.Errorf("%s: %v", c.Name, err)
		}
	}
	if err := d.Close(); err != nil {
		t.Error(err)
	}
}
