package grammar

import (
	"context"
	"errors"
)

// maxWork is the steps that compiling one schema may take. A step is about a tenth of a microsecond.
const maxWork = 2_000_000

// stepsPerCheck is how often a budget looks at its context.
const stepsPerCheck = 10_000

var errTooComplex = errors.New("the schema is too complex; use fewer alternatives, simpler patterns, or bounds beside a large multipleOf")

// A budget is the work that compiling one schema may still do. It bounds memory
// too, and is the same on every machine.
type budget struct {
	ctx       context.Context
	left      int
	nextCheck int // the value of left at which to look at ctx
}

func newBudget(ctx context.Context) *budget {
	return &budget{ctx: ctx, left: maxWork, nextCheck: maxWork}
}

// spend reports whether there was enough. There is none once the context has ended.
func (b *budget) spend(steps int) bool {
	b.left -= steps
	if b.left < b.nextCheck {
		b.nextCheck = b.left - stepsPerCheck
		if b.ctx.Err() != nil {
			b.left = -1
		}
	}
	return b.left >= 0
}

// err says why the budget is spent, or is nil.
func (b *budget) err() error {
	switch {
	case b.left >= 0:
		return nil
	case b.ctx.Err() != nil:
		return b.ctx.Err()
	}
	return errTooComplex
}
