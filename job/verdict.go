package job

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"lockstep/observe/progress"
	"lockstep/source/batchfile"
)

// snapshotFile leaves out the tokens.
func (o *batchOwner) snapshotFile() progress.Snapshot {
	c := o.file.Counts()
	return progress.Snapshot{Total: c.Total, Kept: c.Kept, Done: c.Succeeded, Failed: c.Failed, Stopped: c.Stopped, Cut: c.Cut, Null: c.Null}
}

// snapshot covers all replicas.
func (o *batchOwner) snapshot() progress.Snapshot {
	s, own := o.snapshotFile(), o.usage()
	s.PromptTokens, s.OutputTokens = own.PromptTokens, own.OutputTokens
	if o.pool != nil {
		for _, a := range o.pool.Accounts() { // among which this rank's has no usage
			s.PromptTokens, s.OutputTokens = s.PromptTokens+a.PromptTokens, s.OutputTokens+a.OutputTokens
		}
	}
	return s
}

func (o *batchOwner) summarize() {
	var elapsed time.Duration
	if !o.started.IsZero() {
		elapsed = time.Since(o.started)
		if stats := o.instance.Load().Stats; stats != nil {
			o.Log.Debug("scheduler", "cached_tokens", stats().CachedTokens, "preemptions", stats().Preemptions)
		}
	}
	if o.pool != nil {
		accounts := o.pool.Accounts()
		for _, lead := range slices.Sorted(maps.Keys(accounts)) {
			o.Log.Info("replica", "lead", lead, "requests", accounts[lead].Results)
		}
	}
	o.Log.Info(progress.Summary(o.snapshot(), elapsed))
}

// verdict tells the user how the job ended, and returns its exit code.
func (o *batchOwner) verdict(err error) int {
	ran := !o.started.IsZero()
	if ran || err == nil {
		o.summarize()
	}
	var counts batchfile.Counts
	if err == nil { // else the files may never have been opened
		counts = o.file.Counts()
	}
	code := batchCode(err, counts, o.MaxFailures)
	switch {
	case err == nil:
		o.logComplete(counts.Failed)
	case code == ExitInterrupted && ran:
		o.Log.Warn("interrupted; " + o.resumeHint())
	case code == ExitInterrupted:
		o.Log.Warn("interrupted; run the same command again")
	case code == ExitError && ran:
		o.Log.Error(fmt.Sprintf("%v; %s", err, o.resumeHint()))
	default:
		o.Log.Error(err.Error())
	}
	return code
}

// logComplete tells of a job in which every request has its line.
func (o *batchOwner) logComplete(failed int) {
	caveat := progress.Caveat(o.snapshotFile())
	switch {
	case failed == 0 && caveat == "":
		o.Log.Info("complete", "output", o.Files.Output)
		return
	case failed == 0:
		o.Log.Warn("complete, but "+caveat, "output", o.Files.Output)
		return
	}
	facts := []any{"output", o.Files.Output, "failed", failed}
	if f := o.failures.first.Load(); f != nil {
		facts = append(facts, "first", headline(f))
	}
	if caveat != "" {
		caveat = "; and " + caveat
	}
	if o.Table != nil {
		o.Log.Warn("complete, but some rows failed; their column of errors gives the cause"+caveat, facts...)
		return
	}
	o.Log.Warn("complete, but some requests failed; their lines give the cause under \"error\", and the same command tries again all but request_crashed"+caveat, facts...)
}

func (o *Batch) resumeHint() string {
	if o.Files.Streamed() {
		return "the results went to a stream, so another run starts over; with a file as -o it would resume"
	}
	if o.Files.Overwrite {
		return "finished results are kept; to resume, run the command again WITHOUT --overwrite, which would discard them"
	}
	return "finished results are kept, and the same command resumes"
}
