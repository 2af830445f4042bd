package store

import "strconv"

// Statements give these numbers as literals rather than as parameters, since only
// a literal lets the database choose a partial index. The migrations spell them out,
// so the constants can never change.
var (
	sqlReady     = literal(ready)
	sqlSuspect   = literal(suspect)
	sqlRunning   = literal(running)
	sqlSucceeded = literal(succeeded)

	sqlSuspected = literal(suspected)
	sqlPardoned  = literal(pardoned)

	sqlErasureNone  = literal(erasureNone)
	sqlErasureBegun = literal(erasureBegun)
	sqlErasureDone  = literal(erasureDone)

	sqlMaxPriority = literal(MaxPriority)
)

func literal[N int | state](n N) string { return strconv.Itoa(int(n)) }
