package job

import (
	"errors"
	"math"
	"strconv"
	"strings"
)

// Allowance is how many requests may fail in a job that still exits with 0. It
// is the value of a flag: a count, or a percentage of all requests.
type Allowance struct {
	amount  float64
	percent bool
}

// Set reads "N" or "P%".
func (a *Allowance) Set(s string) error {
	number, percent := strings.CutSuffix(s, "%")
	amount, err := strconv.ParseFloat(number, 64)
	if valid := err == nil && amount >= 0 && (percent && amount <= 100 || !percent && amount == math.Trunc(amount)); !valid {
		return errors.New("want a count such as 10, or a percentage such as 0.5%")
	}
	*a = Allowance{amount, percent}
	return nil
}

func (a *Allowance) String() string {
	s := strconv.FormatFloat(a.amount, 'f', -1, 64)
	if a.percent {
		s += "%"
	}
	return s
}

// Type names the value in a command's help.
func (*Allowance) Type() string { return "N|P%" }

// Covers reports whether that many failures are allowed.
func (a *Allowance) Covers(failed, total int) bool {
	if a.percent {
		return float64(failed)*100/float64(total) <= a.amount
	}
	return float64(failed) <= a.amount
}
