//go:build services

package dispatch

import (
	"context"
	"testing"

	"lockstep/source/worker"
	"lockstep/test/fixture/services"
)

// twoPlaces share a database and a data folder.
func twoPlaces(t *testing.T) (place, place) {
	dir, database := t.TempDir(), services.Database(t)
	return place{dir, database, reservePort(t)}, place{dir, database, reservePort(t)}
}

func TestServicesCallsReachAWorkerOnAnotherServer(t *testing.T) {
	a, b := twoPlaces(t)
	testCalls(t, newSite(t, a, Options{}), newSite(t, b, Options{}))
}

func TestServicesAWorkerMovesWithItsLeases(t *testing.T) {
	a, b := twoPlaces(t)
	first, second := newSite(t, a, Options{}), newSite(t, b, Options{})
	ids, c := second.submit(plain, 2), first.join(model("w"), b.Address)
	held := first.fetch(c, 2)
	first.close()
	second.report(c, held, "done", nil)
	expect(t, second.outcomes(ids...), `map["done":2]`)
	expect(t, second.Counts().Leased, 0)
}

func TestServicesTheNewerOfTwoWorkersKeepsTheName(t *testing.T) {
	a, b := twoPlaces(t)
	first, second := newSite(t, a, Options{}), newSite(t, b, Options{})
	older, newer := first.join(model("w")), second.join(model("w"))
	receive(t, older.Alive().Done())
	expectError(t, context.Cause(older.Alive()), worker.ErrRefused)
	must(t, newer.Alive().Err())
}
