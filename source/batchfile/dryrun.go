package batchfile

import (
	"cmp"
	"context"
	"runtime"
	"sync"
	"sync/atomic"

	"lockstep/runner"
	"lockstep/source/internal/jsonline"
)

const (
	mostListed = 20 // bad lines that a dry run describes
	// Lines are checked in parallel, this many at a time.
	checkedLines = 1024
	checkedBytes = 8 << 20
)

// Checker checks a payload as its runner would, and counts the tokens of its
// prompt and the most that it may generate. It must be safe for concurrent use.
type Checker interface {
	Check(payload []byte) (prompt, maxOutput int, failure *runner.Failure)
	// Prompt is the text that the model would read first for a good payload.
	Prompt(payload []byte) string
	Task() runner.Task
}

// Findings is what a dry run has learnt of an input. Only good requests have tokens.
type Findings struct {
	Good, Bad                                    int
	PromptTokens, LongestPrompt, MaxOutputTokens int64
	First                                        []byte // the payload of the first good request
	Answered                                     int    // good requests that have a stored success, of whatever model
	Listed                                       []Line // the first of the bad
}

// checked is a line on its way through a dry run.
type checked struct {
	Line
	otherModel        []byte // that it names, which fails it if the input turns out to name several
	prompt, maxOutput int
}

// DryRun reads the input's shard once, so that a stream needs no Spool, and writes nothing.
// It refuses the inputs that Open does. With a nil Checker only the envelopes are checked.
func DryRun(ctx context.Context, o Options, c Checker) (found Findings, err error) {
	if err := CheckInput(o.Input); err != nil && o.Rows == nil {
		return found, err
	}
	in, err := openInput(o)
	if err != nil {
		return found, err
	}
	defer in.close()
	f := &File{opts: o}
	// Whether the input names several models is known only at its end, so both cases are counted.
	var ifSeveral Findings
	var batch []checked
	size := 0
	flush := func() {
		checkAll(batch, c)
		for _, l := range batch {
			found.add(l)
			if l.otherModel != nil {
				l.Failure = in.models.fault(l.otherModel)
			}
			ifSeveral.add(l)
		}
		batch, size = batch[:0], 0
	}
	err = in.read(ctx, in.file, &f.index, o.Shard, func(l Line, otherModel []byte) error {
		if found.First == nil {
			found.First, ifSeveral.First = l.Payload, l.Payload
		}
		batch, size = append(batch, checked{Line: l, otherModel: otherModel}), size+len(l.Payload)
		if len(batch) == checkedLines || size >= checkedBytes {
			flush()
		}
		return nil
	})
	if err != nil {
		return found, err
	}
	flush()
	if in.models.several {
		found = ifSeveral
	}
	found.Answered, err = f.countAnswered(ctx)
	return found, err
}

func (f *File) countAnswered(ctx context.Context) (n int, err error) {
	if f.opts.Output == "" || f.opts.Overwrite || IsStream(f.opts.Output) {
		return 0, nil
	}
	paths, _, err := storedPaths(f.opts.ResultsPath())
	for _, path := range paths {
		err = cmp.Or(err, eachRecordOf(ctx, path, func(rec record, _ jsonline.Line) error {
			if e := f.index.find(rec.id); rec.success && e != nil && e.state == pending && f.answers(rec, e) {
				e.state = kept
				n++
			}
			return nil
		}))
	}
	return n, err
}

func checkAll(batch []checked, c Checker) {
	var taken atomic.Int64
	var workers sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for i := taken.Add(1) - 1; i < int64(len(batch)); i = taken.Add(1) - 1 {
				if l := &batch[i]; l.Failure == nil && c != nil {
					l.prompt, l.maxOutput, l.Failure = c.Check(l.Payload)
					l.Payload = nil
				}
			}
		})
	}
	workers.Wait()
}

func (f *Findings) add(l checked) {
	if l.Failure == nil {
		f.Good++
		f.PromptTokens += int64(l.prompt)
		f.MaxOutputTokens += int64(l.maxOutput)
		f.LongestPrompt = max(f.LongestPrompt, int64(l.prompt))
	} else if f.Bad++; f.Bad <= mostListed {
		f.Listed = append(f.Listed, l.Line)
	}
}
