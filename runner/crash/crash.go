// Package crash decides when a request is to blame for crashing the processes that ran it.
//
// A crash ends all the requests that were running, and nothing says which of them caused it. So a crash
// in company only makes a request run again, sooner or later alone. It fails once it has crashed twice alone.
//
// A run's input file and a handler's batches both follow this rule. They differ in how soon they run a request
// alone: a handler at once, and a run only after further crashes, since that holds up all its replicas.
//
// A server's queue does not count crashes here. There the user sets a stage's retries, every kind of failure
// uses one, and a stage without any must never run twice. service/store adds one last attempt, alone.
package crash

// aloneToBlame is above 1 because a crash may have another cause, such as a kill, even before the request came.
const aloneToBlame = 2

// Record is the crashes that a request has been in.
type Record struct {
	Crashes int
	Alone   int // those of them in which nothing else was running
}

// Add counts a crash.
func (r *Record) Add(alone bool) {
	r.Crashes++
	if alone {
		r.Alone++
	}
}

// ToBlame reports whether the request should fail, and not run again.
func (r Record) ToBlame() bool { return r.Alone >= aloneToBlame }
