package grammar

// The work of masks is counted in ticks, of about five nanoseconds. What is
// counted is what the work would cost with an empty cache, so that every rank
// comes to the same sum, whatever it has cached.
const (
	maxMoveTicks    = 3_000_000  // to read one byte
	maxMaskTicks    = 20_000_000 // to work out one mask
	maxRequestTicks = 60_000_000 // that a request starts with, and can save up

	// A request earns these as it goes, so that long answers are not refused for their length.
	ticksPerToken = 20_000  // of any output: about what it costs to pick the token on a CPU
	ticksPerPass  = 200_000 // for each token of its longest output: a fraction of a forward pass
)

// What each piece of work costs, in ticks.
const (
	ticksToStepFrame = 3
	ticksToKeepFrame = 15
	ticksToFindState = 40
	ticksToOpenState = 200 // which makes its table of moves
	ticksToKeepMask  = 2000
	ticksToTryToken  = 10
)

// A charge is the cost of a result that is cached, and so is paid once by a request.
type charge struct {
	result uint64 // a hash that identifies it
	ticks  int
}

// An Allowance bounds the work that the outputs of one request cause, since
// other requests wait for it. The zero value is a full one, and nil has no bound.
type Allowance struct {
	used    int
	longest int             // of its outputs, in tokens
	paid    map[uint64]bool // by result
}

// spent reports whether the request has taken too much. That is final.
func (a *Allowance) spent() bool { return a != nil && a.used > maxRequestTicks }

func (a *Allowance) spend(ticks int) {
	if a != nil {
		a.used += ticks
	}
}

// pay spends the ticks of a result that the request has not had before.
func (a *Allowance) pay(c charge) {
	if a == nil || a.paid[c.result] {
		return
	}
	if a.paid == nil {
		a.paid = map[uint64]bool{}
	}
	a.paid[c.result] = true
	a.used += c.ticks
}

// earn adds the share of a token, which brings its output to some length.
func (a *Allowance) earn(length int) {
	if a == nil || a.spent() {
		return
	}
	earned := ticksPerToken
	if length > a.longest {
		a.longest = length
		earned += ticksPerPass
	}
	a.used = max(a.used-earned, 0)
}
