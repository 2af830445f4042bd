package collective_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"lockstep/collective"
	"lockstep/collective/collectivetest"
	"lockstep/device"
)

// tap is a Store that routes a rank's connections through a relay, which keeps all that the rank sends.
type tap struct {
	collective.Store
	t *testing.T

	mu     sync.Mutex
	seen   []byte
	damage atomic.Bool // the next large read
}

func (p *tap) Get(ctx context.Context, key string) ([]byte, error) {
	address, err := p.Store.Get(ctx, key)
	if err != nil || !strings.Contains(key, "/address/") {
		return address, err
	}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	go func() {
		defer l.Close()
		if near, err := l.Accept(); err == nil {
			defer near.Close()
			p.relay(near, string(address))
		}
	}()
	return []byte(l.Addr().String()), nil
}

func (p *tap) relay(near net.Conn, address string) {
	far, err := net.Dial("tcp", address)
	if err != nil {
		p.t.Error(err)
		return
	}
	defer far.Close()
	go func() {
		_, _ = io.Copy(near, far)
		_ = near.(*net.TCPConn).CloseWrite()
	}()
	for buf := make([]byte, 7001); ; { // which cuts TLS's records anywhere
		n, err := near.Read(buf)
		if n > 1000 && p.damage.CompareAndSwap(true, false) {
			buf[n/2] ^= 1
		}
		p.mu.Lock()
		p.seen = append(p.seen, buf[:n]...)
		p.mu.Unlock()
		if _, writeErr := far.Write(buf[:n]); err != nil || writeErr != nil {
			return
		}
	}
}

// tapped runs f on two ranks that count as two hosts.
func tapped(t *testing.T, plaintext bool, f func(collective.Group, *tap) error) *tap {
	hosts := collectivetest.NewHosts(t, "ab")
	p := &tap{Store: hosts.Store, t: t}
	hosts.Store, hosts.Plaintext = p, plaintext
	hosts.Backend().Ranks(t, 2, func(g collective.Group) error { return f(g, p) })
	return p
}

func TestATapReadsNothingUnlessPlaintextIsAskedFor(t *testing.T) {
	const prompt, tensor = "a private prompt", "a private tensor"
	message := bytes.Repeat([]byte(prompt), 1<<19) // more than the sockets hold
	for _, plaintext := range []bool{false, true} {
		p := tapped(t, plaintext, func(g collective.Group, _ *tap) error {
			values, err := g.Alloc(device.Dense(device.F32, 1, len(tensor)/4), collective.Private)
			if err != nil {
				return err
			}
			var mine []byte
			if g.Rank() == 0 {
				mine = message
				copy(values.Row(0), tensor)
			}
			got, err := g.Announce(mine, 0)
			if g.Broadcast(values, 0); !bytes.Equal(got, message) || string(values.Row(0)) != tensor {
				return errors.Join(errors.New("the data did not arrive"), err, g.Err())
			}
			return nil
		})
		p.mu.Lock()
		for _, secret := range []string{prompt, tensor} {
			if read := bytes.Contains(p.seen, []byte(secret)); read != plaintext {
				t.Errorf("with Plaintext %v, that the tap read %q is %v", plaintext, secret, read)
			}
		}
		p.mu.Unlock()
	}
}

func TestAnAlteredMessageFailsTheGroup(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	tapped(t, false, func(g collective.Group, p *tap) error {
		if g.Rank() == 0 {
			p.damage.Store(true)
		}
		err := g.BroadcastBytes(make([]byte, 50_000), 0)
		if g.Rank() == 0 {
			<-g.Done()
		} else if !errors.Is(err, collective.ErrLost) {
			return fmt.Errorf("the message was taken: %w", err)
		}
		return nil
	})
}
