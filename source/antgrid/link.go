package antgrid

import (
	"context"
	"encoding/json"
	"errors"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"

	"lockstep/internal/guard"
	"lockstep/internal/permanent"
	"lockstep/internal/retry"
	"lockstep/source/feed"
)

// The types of message.
const (
	typeLogin        = 0
	typeVerification = 1
	typeState        = 2
	typeRequest      = 3
	typeResponse     = 5
	typePulse        = 7
	typeJoin         = 8
	typeLeave        = 9
)

const (
	// patience bounds a login and a write. TCP's keep-alives find a host that has gone silent.
	patience = 30 * time.Second
	// soundAfter is how long a connection must last for the pauses between tries to start short again.
	soundAfter     = 10 * time.Second
	mostFrameBytes = 16 << 20
	mostLabelBytes = 4 << 10 // of a message's tid, servername and model together, which are echoed and logged
)

// message is any that the scheduler sends. What is only echoed is kept as it came.
type message struct {
	Type       int
	State      json.RawMessage
	Model      json.RawMessage
	ModelInfo  json.RawMessage `json:"model_info"` // marks the older form
	Tid        json.RawMessage
	Servername json.RawMessage
	Payload    json.RawMessage
}

func (m *message) model() (name string) {
	if json.Unmarshal(m.Model, &name) != nil {
		return string(m.Model)
	}
	return name
}

type object = map[string]any

// link keeps a connection, and what has come and is to go over it.
type link struct {
	*Feed
	device  string
	memory  int
	alive   context.Context
	end     context.CancelCauseFunc
	orders  chan feed.Orders
	leaving atomic.Bool // so that a closed socket is not opened again

	assigned chan struct{} // closed once model is set
	model    string        // to load; the first that the scheduler assigned

	mu      guard.Mutex
	conn    *connection // nil between connections
	waiting []*request
	running map[string]*request
	unsent  []*request
	count   int
}

// connection is one WebSocket. Only its reader uses name and state.
type connection struct {
	*websocket.Conn
	name, state string
}

func dial(f *Feed, devices []feed.Device) *link {
	l := &link{Feed: f, orders: make(chan feed.Orders, 1), assigned: make(chan struct{}), running: map[string]*request{}}
	l.device, l.memory = f.Describe(devices)
	l.alive, l.end = context.WithCancelCause(context.Background())
	go func() {
		var err error
		for err == nil {
			err = f.Retry.Do(l.alive, "reach the scheduler", l.attend)
		}
		if !permanent.Is(err) {
			err = feed.Fatal(false, err)
		}
		l.end(err)
	}()
	return l
}

func (l *link) awaitModel(ctx context.Context) (string, error) {
	select {
	case <-l.assigned:
		return l.model, nil
	case <-l.alive.Done():
		return "", context.Cause(l.alive)
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

// attend makes one connection, and reads it until it breaks.
func (l *link) attend() error {
	ctx, cancel := context.WithCancelCause(l.alive)
	defer cancel(nil)
	unverified := time.AfterFunc(patience, func() { cancel(errors.New("the scheduler did not answer the login")) })
	defer unverified.Stop()
	c, err := l.login(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = c.CloseNow() }() // it has usually broken
	defer l.mu.Update(func() { l.conn = nil })

	start, verified := time.Now(), false
	for err == nil {
		var frame []byte
		if _, frame, err = c.Read(ctx); err != nil {
			break
		}
		var m message
		if err := json.Unmarshal(frame, &m); err != nil {
			l.Retry.Log.Warn("the scheduler sent what is no message", "cause", err)
			continue
		}
		if len(m.Tid)+len(m.Servername)+len(m.Model) > mostLabelBytes {
			l.Retry.Log.Warn("the scheduler sent a message whose tid, servername and model are too long", "most_bytes", mostLabelBytes)
			continue
		}
		if err = l.hear(ctx, c, &m); err == nil && m.Type == typeVerification && unverified.Stop() {
			verified = true
			l.mu.Update(func() { l.conn = c })
			go func() { cancel(l.sendAnswers(ctx, c)) }()
		}
	}
	if permanent.Is(err) || l.leaving.Load() {
		return retry.Final(err)
	} else if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	if verified && time.Since(start) > soundAfter && l.alive.Err() == nil {
		l.Retry.Log.Warn("lost the scheduler; connecting again", "cause", err)
		return nil
	}
	return err
}

func (c *connection) send(ctx context.Context, message object) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return wsjson.Write(ctx, c.Conn, message)
}

// hear never waits for the ranks, so pulses are answered however busy they are.
func (l *link) hear(ctx context.Context, c *connection, m *message) error {
	switch m.Type {
	case typeVerification:
		if err := l.verify(c, m); err != nil {
			return err
		}
		fallthrough
	case typePulse:
		return c.send(ctx, object{"type": typeState, "state": c.state, "model": c.name})
	case typeRequest:
		return l.accept(c, m)
	case typeJoin, typeLeave:
		state := "Leave"
		if model, ok := l.Allowed[m.model()]; m.Type == typeLeave {
			c.state = state
		} else if ok && model == l.Allowed[c.name] {
			state, c.state = "Running", "Running"
		} else {
			l.Retry.Log.Warn("declining to join for a model that is not the assigned one", "model", m.model(), "assigned", c.name)
		}
		return c.send(ctx, object{"type": m.Type, "state": state, "model": m.Model, "servername": m.Servername, "tid": m.Tid})
	}
	l.Retry.Log.Warn("the scheduler sent a message of an unknown type", "type", m.Type)
	return nil
}

func (l *link) verify(c *connection, m *message) error {
	if string(m.State) == `"failed"` {
		return feed.Refused(errors.New("the scheduler refuses this worker's token; check " + TokenVar + ", or --username"))
	}
	if err := l.allowed(m.model()); err != nil {
		return feed.Refused(err)
	}
	if c.name, c.state = m.model(), "Ready"; m.ModelInfo != nil {
		c.state = "Running"
	}
	l.Retry.Log.Info("the scheduler assigns a model", "model", c.name)
	select {
	case <-l.assigned:
		if l.Allowed[c.name] != l.model {
			// With no model in the order, the new ranks ask again, and keep the connection that tells them.
			select {
			case l.orders <- feed.Orders{Reassign: true}:
			default:
			}
		}
	default:
		l.model = l.Allowed[c.name]
		close(l.assigned)
	}
	return nil
}
