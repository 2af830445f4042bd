package batchfile

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"

	"lockstep/source/internal/jsonline"
)

// Spool is the paths at which the ranks reach the files that Streams holds. Those files
// have no name in any folder, so they go with its process, however that ends.
type Spool struct {
	Input string // a copy of the input, if that is a stream
	// If the output is one, all attempts append to Results, from which Streams passes each final line on.
	Results, Ledger string
}

// Streamed reports whether results go to a stream, so that a restart resumes the job and a new run does not.
func (o Options) Streamed() bool { return o.Spool.Results != "" }

func (o Options) inputName() string {
	if o.Input == "-" {
		return "standard input"
	}
	return "the input " + o.Input
}

// ResultsPath is the JSONL file in which the results end.
func (o Options) ResultsPath() string { return cmp.Or(o.Store, o.Output) }

func (o Options) inputPaths() []string {
	if o.Rows != nil {
		return o.Rows.Paths()
	}
	return []string{cmp.Or(o.Spool.Input, o.Input)}
}

// unit is what messages call a request's place in the input.
func (o Options) unit() string {
	if o.Rows != nil {
		return "row"
	}
	return "line"
}

func spoolPlace() string { return "a temporary file in " + os.TempDir() + " (TMPDIR)" }

// finalResults calls visit with each line of a Spool's Results that is a request's one result.
// The relay and a restart both decide by it, so they agree on what has been streamed.
func finalResults(r io.Reader, visit func(record, jsonline.Line) error) error {
	return eachRecord(r, func(rec record, l jsonline.Line) error {
		if rec.unfinished {
			return nil
		}
		return visit(rec, l)
	})
}

// resumeStream settles the requests that earlier attempts answered. Unlike in a file,
// failures stand too: a line that has been streamed cannot be taken back.
func (f *File) resumeStream(ctx context.Context) error {
	file, err := os.OpenFile(f.opts.Spool.Results, os.O_RDWR|os.O_APPEND, 0)
	if err != nil {
		return fmt.Errorf("read earlier results: %w", err)
	}
	f.results = append(f.results, file)
	err = finalResults(contextReader{ctx, file}, func(rec record, _ jsonline.Line) error {
		switch e := f.index.onLine(rec.line); {
		case e == nil || e.request != rec.request:
			return f.input.changed()
		case !f.adopts(rec):
			return refuse("the job changed across a restart: %s; run it again", jobDifference(string(rec.job), f.job))
		case rec.success:
			e.state = kept
			f.counts.addStored(rec, f.opts.AnyObject)
		default:
			e.state = failed
			f.streamedFailures++
		}
		return nil
	})
	if err != nil {
		return err
	}
	if err := f.readLedger(f.opts.Spool.Ledger); err != nil {
		return err
	}
	return f.judge(ctx)
}

// beginStream syncs nothing, since a Spool does not outlive its host.
func (f *File) beginStream(ctx context.Context) (err error) {
	f.journal = newJournal(f.results[0], func() error { return nil })
	f.records.put("\n") // ends a line that the last attempt tore
	if f.ledger.file, err = os.OpenFile(f.opts.Spool.Ledger, os.O_WRONLY|os.O_TRUNC, 0); err != nil {
		return f.dir.failure(f.dir.storing(), err)
	}
	if err := f.storeRejections(ctx); err != nil {
		return err
	}
	f.ledger.buf = f.ledger.summary()
	return f.flush()
}
