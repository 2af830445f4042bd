package worker

import (
	"context"

	"google.golang.org/protobuf/proto"

	"lockstep/runner"
	"lockstep/source/worker/workerpb"
)

// outbox is what a Client has yet to deliver. Whatever gathers while one report is
// stored goes in the next, so that no tick waits for a commit and commits are shared.
type outbox struct {
	results  []*workerpb.Result
	partials []*workerpb.Partial
	sending  bool
}

// Report implements rank.Source. A client from Join returns at once, and delivers the results in the background.
func (c *Client) Report(results []runner.Result) error {
	limit := mostPoolOutputBytes
	if c.lasting() {
		limit = MaxOutputBytes
	}
	c.mu.Update(func() {
		for _, r := range results {
			r = Bounded(r, limit)
			if h := c.running[r.ID]; h != nil && h.Attempt == r.Attempt {
				if h.stream && r.Failure == nil {
					c.addPartial(h, nil)
				}
				delete(c.running, r.ID)
			}
			c.results = append(c.results, encodeResult(r))
		}
	})
	if c.lasting() {
		return context.Cause(c.alive)
	}
	return c.Flush(context.Background())
}

// Partial implements rank.Listener.
func (c *Client) Partial(id string, attempt int, data []byte) {
	c.mu.Update(func() {
		if h := c.held[Lease{id, attempt}]; h != nil && !h.revoked && len(data) > 0 {
			c.addPartial(h, data)
		}
	})
}

// addPartial needs the lock.
func (c *Client) addPartial(h *holding, data []byte) {
	if len(data) <= MaxOutputBytes { // else the gap in the sequence breaks its stream
		c.partials = append(c.partials, &workerpb.Partial{Lease: encodeLease(h.Lease), Sequence: h.partials, Data: data})
	}
	h.partials++
}

// Flush waits until all that was reported has been acknowledged.
func (c *Client) Flush(ctx context.Context) error {
	return c.await(ctx, func() bool { return len(c.results) == 0 && !c.sending })
}

func (c *Client) send() {
	for {
		request := &workerpb.ReportRequest{}
		if c.await(context.Background(), func() bool { return c.fill(request) }) != nil {
			return
		}
		err := c.call(context.Background(), func(ctx context.Context, l *link) error {
			request.Session, request.Usage = l.session, encodeUsage(c.options.Usage())
			_, err := l.Report(ctx, request)
			return err
		})
		if err != nil {
			return
		}
		c.mu.Update(func() {
			c.sending = false
			for _, r := range request.GetResults() {
				delete(c.held, Lease{string(r.GetId()), int(r.GetAttempt())})
			}
		})
	}
}

// fill moves the next report's worth into request, and reports whether there is any.
func (o *outbox) fill(request *workerpb.ReportRequest) bool {
	room := MessageBytes
	request.Partials = takeFront(&o.partials, &room) // which leaves no room if any stay, so no result overtakes them
	request.Results = takeFront(&o.results, &room)
	o.sending = len(request.Results)+len(request.Partials) > 0
	return o.sending
}

// takeFront takes messages from the front of a list until room is used up. The last may pass it.
func takeFront[M proto.Message](list *[]M, room *int) []M {
	all, n := *list, 0
	for ; n < len(all) && *room > 0; n++ {
		*room -= proto.Size(all[n])
	}
	*list = append([]M(nil), all[n:]...)
	return all[:n:n]
}
