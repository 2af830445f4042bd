package worker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"testing"
	"time"

	"lockstep/internal/auth"
	"lockstep/internal/convert"
	"lockstep/runner"
	"lockstep/source/feed"
	"lockstep/source/worker/workerpb"
	"lockstep/test/fixture"
)

// counter is a Dispatcher with one Session, whose subtasks are numbered without end. job/pool and service/dispatch test the real ones.
type counter struct {
	next int
	lost chan []Lease // from Leave
}

func (c *counter) Open(context.Context, Arrival, *Notifier) (Session, error) { return c, nil }

func (c *counter) Fetch(_ context.Context, limit int) (subtasks []runner.Subtask, _ error) {
	for range limit {
		subtasks = append(subtasks, runner.Subtask{ID: fmt.Sprint(c.next), Attempt: 1})
		c.next++
	}
	return subtasks, nil
}

func (c *counter) Leave(_ context.Context, lost []Lease) error {
	c.lost <- lost
	return nil
}

func (*counter) Report([]runner.Result) error { return nil }
func (*counter) Heard(Vitals)                 {}
func (*counter) Used(runner.Usage)            {}
func (*counter) Close()                       {}

var key = auth.NewKey([]byte("a token for the tests of this package"), "job")

// dial joins d, or with nil a listener that never answers.
func dial(t *testing.T, d Dispatcher, patience time.Duration) (*Client, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	fixture.Must(t, err)
	t.Cleanup(func() { l.Close() })
	if d != nil {
		t.Cleanup(ServeTLS(l, d, ServerOptions{TLS: key.ServerTLS(), Patience: patience, Silent: func(feed.Profile) {}}).Close)
	}
	return Dial(t.Context(), l.Addr().String(), ClientOptions{Profile: feed.Profile{Slots: 4, Capacity: 8},
		TLS: key.ClientTLS(), Patience: patience, Usage: func() runner.Usage { return runner.Usage{} }})
}

// loseAnAnswer fetches two subtasks behind the client's back.
func loseAnAnswer(t *testing.T, c *Client) []runner.Subtask {
	answer, err := c.link.Fetch(t.Context(), &workerpb.FetchRequest{Session: c.link.session, Sequence: c.link.answers[ordinary], Limit: 2})
	fixture.Must(t, err)
	return convert.All(answer.GetSubtasks(), decodeSubtask)
}

func TestARepeatedFetchGetsTheSameSubtasks(t *testing.T) {
	c, err := dial(t, &counter{}, time.Minute)
	fixture.Must(t, err)
	defer c.Close()
	lost := loseAnAnswer(t, c)
	again, err := c.Fetch(t.Context(), 8)
	fixture.Must(t, err)
	next, err := c.Fetch(t.Context(), 8)
	fixture.Must(t, err)
	if fmt.Sprint(again) != fmt.Sprint(lost) || next[0].ID != "2" {
		t.Fatalf("lost %v, and then got %v and %v", lost, again, next)
	}
}

func TestLeaveNamesOnlyTheSubtasksThatArrived(t *testing.T) {
	d := &counter{lost: make(chan []Lease, 1)}
	c, err := dial(t, d, time.Minute)
	fixture.Must(t, err)
	defer c.Close()
	_, err = c.Fetch(t.Context(), 1)
	fixture.Must(t, err)
	loseAnAnswer(t, c)
	fixture.Must(t, c.Leave())
	if lost := <-d.lost; !slices.Equal(lost, []Lease{{"0", 1}}) {
		t.Fatal(lost)
	}
}

func TestASilentServerIsNamed(t *testing.T) {
	if _, err := dial(t, nil, 100*time.Millisecond); !errors.Is(err, ErrSilent) || !errors.Is(err, ErrCutOff) {
		t.Fatal(err)
	}
}
