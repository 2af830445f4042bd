//go:build cuda

package cuda

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/opcheck"
)

// Check is the result of one case of the start-up check.
type Check struct {
	Name    string
	Kernels []string // that the case launched; cuBLAS's are not among them
	// Worst is the largest error, as a share of what was allowed.
	Worst float64
	// Mismatch describes the first wrong answer. It is empty if the case passed.
	Mismatch string
	// Fallback says that the case failed, but passes now that plain kernels serve in place of its tensor-core ones.
	Fallback bool
}

// Passed reports whether the case gave the right answers at its first try.
func (c Check) Passed() bool { return c.Mismatch == "" }

func (c Check) fatal() bool { return !c.Passed() && !c.Fallback }

// MismatchError says that kernels which have no fallback gave wrong answers.
type MismatchError struct {
	Facts  Facts
	Checks []Check // all of them
}

func (e *MismatchError) Error() string {
	var names []string
	var first Check
	for _, c := range e.Checks {
		if !c.fatal() {
			continue
		}
		if names == nil {
			first = c
		}
		names = append(names, c.Name)
	}
	return fmt.Sprintf("the %s (CUDA %s, cuBLAS %s) gives wrong answers in %s; the first launched %v, and found: %s; "+
		"try another GPU or driver, or --device cpu, and report this with the output of lockstep doctor",
		e.Facts.GPU, e.Facts.Driver, e.Facts.CUBLAS, strings.Join(names, ", "), first.Kernels, first.Mismatch)
}

// Checks lists the results of the start-up check, and of the features that have been needed since.
func (d *Device) Checks() []Check { return slices.Clone(d.checks) }

// check runs the quick cases of opcheck that belong to no feature. ops is d, or in a test something that spoils d's answers.
func (d *Device) check(ops device.Device) error {
	d.checks, d.checked = nil, map[string]error{}
	return d.runQuickCases("", ops)
}

// checkFeature runs a feature's quick cases, the first time that it is asked. Call it before allocating
// what needs the feature. If its cases stage a batch, that replaces the caller's.
func (d *Device) checkFeature(feature string) error {
	if d.checking {
		return nil // a case is asking
	}
	if _, done := d.checked[feature]; !done {
		d.checked[feature] = d.runQuickCases(feature, d)
	}
	return d.checked[feature]
}

// CheckFeatures checks the kernels that would otherwise wait until a model needs them. It may give a *MismatchError.
func (d *Device) CheckFeatures() error {
	for _, c := range opcheck.Cases() {
		if c.Feature == "" {
			continue
		}
		if err := d.checkFeature(c.Feature); err != nil {
			return err
		}
	}
	return nil
}

func (d *Device) runQuickCases(feature string, ops device.Device) error {
	start, first := time.Now(), len(d.checks)
	d.checking = true
	err := d.temporarily(func() error {
		for _, c := range opcheck.Cases() {
			if !c.Quick || c.Feature != feature {
				continue
			}
			result, err := d.checkCase(c, ops)
			if err != nil {
				return fmt.Errorf("check %s: %w", c.Name, err)
			}
			d.checks = append(d.checks, result)
		}
		return nil
	})
	d.checking = false
	d.facts.CheckTime += time.Since(start)
	if err == nil && slices.ContainsFunc(d.checks[first:], Check.fatal) {
		return &MismatchError{d.facts, d.checks}
	}
	return err
}

// checkCase runs a case. While that fails, it retires the tensor-core kernels that ran, and tries again.
func (d *Device) checkCase(c opcheck.Case, ops device.Device) (Check, error) {
	first, err := d.runCase(c, ops)
	last := first
	var retired []string
	for err == nil && !last.Passed() {
		more := d.retire(last.Kernels)
		if len(more) == 0 {
			return first, nil
		}
		retired = append(retired, more...)
		last, err = d.runCase(c, ops)
	}
	if err == nil && !first.Passed() {
		first.Fallback = true
		d.options.Log.Warn("a tensor-core kernel gives wrong answers, so the slower plain kernel serves; report this with the output of lockstep doctor",
			"kernel", strings.Join(retired, ", "), "error", first.Mismatch, "gpu", d.facts.GPU)
	}
	return first, err
}

// runCase returns an error only if the device failed.
func (d *Device) runCase(c opcheck.Case, ops device.Device) (Check, error) {
	before := d.kernels
	worst, err := c.Run(ops)
	result := Check{Name: c.Name, Worst: worst}
	for i, k := range d.kernels {
		if k.launches > before[i].launches {
			result.Kernels = append(result.Kernels, kernels.All[i].Name)
		}
	}
	if mismatch, ok := errors.AsType[*opcheck.Mismatch](err); ok {
		result.Mismatch = mismatch.Detail
		err = nil
	}
	return result, err
}

// retire stops the use of those of the named kernels that have a fallback, and returns their names.
// A deterministic device has none, since the fallback would round in another way than the kernels for other rows.
func (d *Device) retire(names []string) (retired []string) {
	for i, entry := range kernels.All {
		k := &d.kernels[i]
		if k.hasFallback && !k.retired && !d.options.Deterministic && slices.Contains(names, entry.Name) {
			k.retired = true
			retired = append(retired, entry.Name)
		}
	}
	return retired
}
