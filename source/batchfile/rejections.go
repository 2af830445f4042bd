package batchfile

import "context"

// storeRejections writes the error line of each bad line and condemned request. The
// causes are found by reading the input again, since a file may hold more of them than memory would.
func (f *File) storeRejections(ctx context.Context) error {
	const mostLogged = 5
	total := f.counts.Failed - f.streamedFailures
	if total == 0 {
		return nil
	}
	lines, err := f.input.lines(ctx)
	if err != nil {
		return err
	}
	defer lines.Close()
	for i, stored := 0, 0; stored < total; i++ {
		e := f.index.at(i)
		if e.state != rejected && e.state != condemned {
			continue
		}
		l, req, err := f.input.reread(lines, e)
		if err != nil {
			return err
		}
		if e.state == condemned {
			req.Fault = crashedAlone
			if err := f.files.read(ctx, e, l.Text); err != nil {
				return err
			}
		} else if e.otherModel {
			req.Fault = f.input.models.fault(req.Model)
		} else if req.Fault == nil {
			req.Fault = f.input.duplicate(&f.index, req.ID)
			if req.Fault == nil {
				return f.input.changed()
			}
		}
		start := len(f.records.buf)
		f.records.failure(req.ID, e, req.Fault)
		f.locate(e, start)
		stored++
		if stored <= mostLogged && e.state == condemned {
			f.logCondemned(string(req.ID), e)
		} else if stored <= mostLogged {
			f.opts.Log.Warn("bad input "+f.opts.unit(), f.opts.unit(), e.line, "cause", req.Fault.Message)
		}
		if len(f.records.buf) >= bufferSize {
			if err := f.flush(); err != nil {
				return err
			}
		}
	}
	if total > mostLogged {
		f.opts.Log.Warn("more input "+f.opts.unit()+"s are bad; each gets an error "+f.opts.unit()+" in the output", "more", total-mostLogged)
	}
	return f.flush()
}
