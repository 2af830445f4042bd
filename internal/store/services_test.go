//go:build services

package store

import (
	"net/url"
	"os"
	"strings"
	"sync"
	"testing"

	"lockstep/internal/fixture/services"
)

func inPostgres(t testing.TB) Options { return Options{URL: services.Database(t)} }

func TestServicesPostgres(t *testing.T)      { suite(t, inPostgres) }
func BenchmarkServicesPostgres(b *testing.B) { benchmarks(b, inPostgres) }

func TestServicesServersStartTogether(t *testing.T) {
	o := inPostgres(t)
	var group sync.WaitGroup
	for range 4 {
		group.Go(func() {
			if s, err := Open(t.Context(), o); err != nil {
				t.Error(err)
			} else {
				s.Close()
			}
		})
	}
	group.Wait()
}

func TestServicesFrozenServerIsEvicted(t *testing.T) {
	r := newRig(t, inPostgres(t))
	frozen, thaw, done := make(chan struct{}), make(chan struct{}), make(chan error)
	go func() {
		done <- r.peer.write(r.ctx, func(t *tx) error {
			t.exec(`UPDATE counters SET last_task = 500`)
			err := t.flush(t.ctx)
			close(frozen)
			<-thaw
			return err
		})
	}()
	<-frozen
	r.equal(r.submit(noop, 1, 0), int64(1))
	close(thaw)
	r.equal(<-done != nil, true)
	r.equal(names(r.claim(r.join("w"), 9)), "1.0#1")
}

func TestServicesLostConnectionIsMadeAgain(t *testing.T) {
	r := newRig(t, inPostgres(t))
	r.submit(noop, 1, 0)
	r.must(errOf(collect(r.ctx, r.engine, column[bool], `SELECT pg_terminate_backend($1, 60000)`, r.engine.(*postgres).writer.PgConn().PID())))
	r.equal(r.submit(noop, 1, 0), int64(2))
}

func TestServicesPasswordIsNeverShown(t *testing.T) {
	r := newRig(t, inPostgres(t))
	address, err := url.Parse(r.options.URL)
	r.must(err)
	password := os.Getenv("PGPASSWORD")
	address.User = url.UserPassword(address.User.Username(), password)
	s := newRig(t, Options{URL: address.String()})
	r.equal(strings.Contains(s.String(), password), false)

	address.User = url.UserPassword(address.User.Username(), "hunter2")
	err = r.openFails(Options{URL: address.String()}, "password authentication failed")
	r.equal(strings.Contains(err.Error(), "hunter2"), false)
}
