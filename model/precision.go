package model

import "lockstep/device"

// Precision is what the user gives up for speed and memory. Its zero value gives up nothing.
type Precision struct {
	// Weights is Int8 or FP8 to quantise an ordinary checkpoint as it loads.
	Weights device.Code
	// FP8Cache keeps keys and values in one byte each.
	FP8Cache bool
}
