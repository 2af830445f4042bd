package e2e

import (
	"fmt"
	"strings"
	"testing"

	"lockstep/test/fixture/puppet"
)

func TestAQuickHandlerKeepsNoWorkBehindALongTask(t *testing.T) {
	s := startServer(t, "--lease-timeout=1h")
	flags := []string{"--handler", puppet.Command(), "--capability=h", "--device=cpu", "--handler-grace=1ms"}
	s.worker(append(flags, "--name=first", "--nproc-per-node=2")...)
	const quick, behind = 200, 50
	s.call("POST /v1/tasks", `{"handler":"h","tasks":[`+strings.Repeat("{},", quick)+`{"params":{"do":"hang"}}`+strings.Repeat(",{}", behind)+`]}`)
	task := func(id int) string { return fmt.Sprint("GET /v1/tasks/", id) }
	s.await("the first worker to hold only the long task", func() bool {
		return s.call("GET /v1/tasks?status=running", "").Get("data.#.id").Raw == fmt.Sprintf("[%d]", quick+1)
	})
	s.worker(append(flags, "--name=second", "--nproc-per-node=1")...)
	for id := quick + 2; id <= quick+1+behind; id++ {
		if got := s.call(task(id)+"?wait=60", "").Get("status").Str; got != "succeeded" {
			t.Fatalf("task %d is %s", id, got)
		}
	}
	t.Log("leases of the last task:", s.call(task(quick+1+behind), "").Get("stages.0.attempt")) // 2 if it was fetched ahead
}
