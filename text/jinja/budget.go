package jinja

import (
	"context"
	"strings"
)

// The limits on a template's source.
const (
	maxSourceBytes = 1 << 20
	maxNesting     = 250 // of tags, brackets and operators
)

// The limits on one rendering grow with the size of the template and of the
// variables that it names. They count work, never time, so that the same input
// fails or passes on every machine.
const (
	baseSteps, stepsPerByte, maxSteps = 5_000_000, 100, 64_000_000
	baseMemory, memoryPerByte         = 32 << 20, 12
	baseOutput, outputPerByte         = 2 << 20, 4
	maxDepth                          = 200      // of calls, nested values and chained generators
	maxStack                          = 32 << 20 // bytes, which do not grow with the input
)

// A step is about the work of evaluating one node. These rates price the rest.
const (
	bytesCopiedPerStep  = 64 // copied, hashed or compared
	bytesScannedPerStep = 16 // searched or counted
	bytesDecodedPerStep = 2  // handled one character at a time
	stepsPerObject      = 8  // for making a frame, a container or a generator
	stepsPerPoll        = 1 << 14

	itemBytes   = 32  // the memory of an item of a list
	objectBytes = 128 // the memory of a generator, a dict or an entry of one
	slotBytes   = 16  // the stack of a variable or an argument
	nodeBytes   = 512 // the stack of an expression while it is evaluated
)

// A budget is what one rendering may spend. Each operation pays before it works.
// Memory counts all that is allocated, since nothing tells when a value is dropped.
type budget struct {
	ctx                            context.Context
	steps, memory, depth, stack    int
	maxSteps, maxMemory, maxOutput int
	nextPoll                       int
}

func (b *budget) allow(inputBytes int) {
	b.maxSteps = min(baseSteps+stepsPerByte*inputBytes, maxSteps)
	b.maxMemory = baseMemory + memoryPerByte*inputBytes
	b.maxOutput = baseOutput + outputPerByte*inputBytes
}

// sizeOf returns about how many bytes a variable holds, and checks its types.
func (b *budget) sizeOf(v Value) int {
	const overhead = 16
	size := overhead
	switch v := v.(type) {
	case nil, bool, int, float64, Func:
	case string:
		size += len(v)
	case []Value:
		b.descend()
		for _, item := range v {
			size += b.sizeOf(item)
		}
		b.ascend()
	case *Dict:
		b.descend()
		for _, e := range v.entries {
			size += b.sizeOf(e.key) + b.sizeOf(e.value)
		}
		b.ascend()
	default:
		panic(unsupported("a variable of Go type %T", v))
	}
	return size
}

func (b *budget) spend(steps int) {
	b.steps += steps
	if b.steps > b.nextPoll {
		b.poll()
	}
}

func (b *budget) poll() {
	if b.steps > b.maxSteps {
		panic(errorf("its work is %w of %d steps for an input of this size", ErrLimit, b.maxSteps))
	}
	if err := b.ctx.Err(); err != nil {
		panic(failure{err})
	}
	b.nextPoll = min(b.steps+stepsPerPoll, b.maxSteps)
}

// scan and decode pay for one pass over s.
func (b *budget) scan(s string)   { b.spend(1 + len(s)/bytesScannedPerStep) }
func (b *budget) decode(s string) { b.spend(1 + len(s)/bytesDecodedPerStep) }

// search pays for finding part in s. At worst, part is compared at each position.
func (b *budget) search(s, part string) {
	b.spend(1 + len(s)/bytesScannedPerStep*(1+len(part)/bytesCopiedPerStep))
}

// allocate pays for count things of a size.
func (b *budget) allocate(count, size int) {
	if count <= 0 || size == 0 {
		return
	}
	// The first two tests keep the product from overflowing.
	if count > b.maxMemory || size > b.maxMemory || count*size > b.maxMemory-b.memory {
		panic(errorf("its memory is %w of %d MiB for an input of this size", ErrLimit, b.maxMemory>>20))
	}
	b.memory += count * size
	b.spend(1 + count*size/bytesCopiedPerStep)
}

func (b *budget) newObject() {
	b.spend(stepsPerObject)
	b.allocate(1, objectBytes)
}

// newList returns an empty list with room for n items.
func (b *budget) newList(n int) []Value {
	b.allocate(n, itemBytes)
	b.spend(stepsPerObject + n)
	return make([]Value, 0, n)
}

func (b *budget) push(list []Value, item Value) []Value {
	b.allocate(1, itemBytes)
	b.spend(stepsPerObject)
	return append(list, item)
}

// descend and ascend enclose each recursion that the source's nesting does not bound.
func (b *budget) descend() {
	b.depth++
	if b.depth > maxDepth {
		panic(errorf("its recursion is %w of %d levels", ErrLimit, maxDepth))
	}
}

func (b *budget) ascend() { b.depth-- }

// hold pays for what lasts until the current expression or statement ends. The limit
// on depth is not enough: each level may be a long chain of operators, or have many variables.
func (b *budget) hold(bytes int) {
	b.stack += bytes
	if b.stack > maxStack {
		panic(errStack)
	}
}

var errStack = errorf("its stack is %w of %d MiB", ErrLimit, maxStack>>20)

// A buffer builds a string, and pays for it as it grows.
type buffer struct {
	budget *budget
	text   strings.Builder
	limit  int // in bytes, for the template's output only
}

func (b *budget) newBuffer() *buffer {
	b.spend(stepsPerObject)
	return &buffer{budget: b}
}

func (w *buffer) write(s string) {
	if w.limit > 0 && w.text.Len()+len(s) > w.limit {
		panic(errorf("its output is %w of %d MiB for an input of this size", ErrLimit, w.limit>>20))
	}
	w.budget.allocate(1, len(s))
	w.text.Grow(len(s)) // by doubling
	w.text.WriteString(s)
}

func (w *buffer) String() string { return w.text.String() }

func (b *budget) repeat(s string, count int) string {
	b.allocate(count, len(s))
	return strings.Repeat(s, max(count, 0))
}
