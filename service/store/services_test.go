//go:build services

package store

import (
	"net/url"
	"os"
	"strings"
	"sync"
	"testing"

	"lockstep/test/fixture/services"
)

func inPostgres(t testing.TB) Options { return Options{URL: services.Database(t)} }

func TestServicesPostgres(t *testing.T)      { suite(t, inPostgres) }
func BenchmarkServicesPostgres(b *testing.B) { benchmarks(b, inPostgres) }

func TestServicesUpgradeFromSchema1(t *testing.T) { upgradeFromSchema1(t, inPostgres(t)) }
func TestServicesUpgradeFromSchema2(t *testing.T) { upgradeFromSchema2(t, inPostgres(t)) }

func TestServicesCommitsAreNeverWeakened(t *testing.T) {
	for given, want := range map[string]string{"off": "on", "local": "on", "remote_apply": "remote_apply"} {
		r := newRig(t, Options{URL: services.Database(t) + "&synchronous_commit=" + given})
		var got string
		r.must(r.write(r.ctx, func(t *tx) error { return t.query(t.ctx, `SHOW synchronous_commit`, nil, into(&got)) }))
		r.equal(got, want)
	}
}

func TestServicesPoolIsSmallOnAnyHost(t *testing.T) {
	address := services.Database(t)
	for option, want := range map[string]int32{"": 8, "&pool_max_conns=3": 3} {
		r := newRig(t, Options{URL: address + option})
		r.equal(r.engine.(*postgres).readers.Stat().MaxConns(), want)
	}
}

func TestServicesOnlyASessionPoolerIsAccepted(t *testing.T) {
	r := &rig{t: t, ctx: t.Context()}
	_ = r.openFails(Options{URL: services.Pooler(t, "transaction")}, "a pooler in transaction mode")
	e, err := openEngine(r.ctx, Options{URL: services.Pooler(t, "session")}.withDefaults())
	r.must(err)
	r.must(e.close())
}

// While a backup runs, PostgreSQL keeps every version of the row. A scan would read their pages for ever after.
func TestServicesCountersAreFoundByTheirKey(t *testing.T) {
	r := newRig(t, inPostgres(t))
	if plan := explain(r, r.engine, selectCounters, nil); !strings.Contains(plan, "Index Cond") {
		t.Errorf("the plan is %s", plan)
	}
}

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
