package worker

import (
	"fmt"
	"testing"

	"lockstep/source/worker/workerpb"
)

func TestReportsStaySmallAndResultsFollowTheirPartials(t *testing.T) {
	half := make([]byte, MessageBytes/2)
	o := outbox{
		partials: []*workerpb.Partial{{Data: half}, {Data: half}, {Data: half}},
		results:  []*workerpb.Result{{Output: half}, {}},
	}
	var sizes [][2]int
	for request := new(workerpb.ReportRequest); o.fill(request); {
		sizes = append(sizes, [2]int{len(request.GetPartials()), len(request.GetResults())})
	}
	if got := fmt.Sprint(sizes); got != "[[2 0] [1 1] [0 1]]" {
		t.Errorf("the reports had these partials and results: %s", got)
	}
}
