package pipeline

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

// lightX2VTimeout is what LightX2V's server allows a queue that its file does not list.
const lightX2VTimeout = time.Hour

// lightX2V reads data.TASK.MODEL.STAGE.WORKER as pipelines named TASK/MODEL/STAGE. Of meta, which
// mostly tunes that server's own monitor, only the running timeouts apply.
func (r *reader) lightX2V(n *node) (all []*Pipeline) {
	file := r.fields(n, "LightX2V's file", "data", "meta")
	monitor := r.fields(r.fields(file["meta"], "meta")["monitor"], "monitor")
	timeouts := r.fields(monitor["subtask_running_timeouts"], "subtask_running_timeouts")
	var walk func(n *node, keys []string)
	walk = func(n *node, keys []string) {
		if len(keys) == 3 {
			all = append(all, r.workers(n, keys, timeouts))
			return
		}
		for _, e := range r.entries(n, "each level of data") {
			walk(e.value, append(keys, r.name(e.key, "a key", true)))
		}
	}
	if walk(file["data"], nil); all == nil {
		r.fail(file["data"], "data holds no pipeline")
	}
	return all
}

// workers makes a stage of each. A worker needs only those before it, and any other input comes with the task.
func (r *reader) workers(n *node, keys []string, timeouts map[string]*node) *Pipeline {
	p := &Pipeline{Name: strings.Join(keys, "/")}
	workers := r.entries(n, "the workers")
	if r.checkSize(n, len(workers)); r.err != nil {
		return nil
	}
	for _, worker := range workers {
		f := r.fields(worker.value, "a worker", "inputs", "outputs", "queue")
		s := Stage{Name: r.name(worker.key, "a worker's name", true), Retries: DefaultRetries}
		queue := cmp.Or(r.name(f["queue"], "queue", true), strings.Join(keys, "-")+"-"+s.Name)
		s.Runner, s.Timeout = Handler(queue), cmp.Or(r.duration(timeouts[queue], "a timeout"), lightX2VTimeout)
		for _, input := range r.list(f["inputs"], "inputs") {
			name, made := r.name(input, "an input", true), false
			for i, earlier := range p.Stages {
				if slices.Contains(earlier.Outputs, name) {
					s.Needs, made = append(s.Needs, i), true
				}
			}
			if s.Inputs = append(s.Inputs, name); !made && !slices.Contains(p.Inputs, name) {
				p.Inputs = append(p.Inputs, name)
			}
		}
		for _, output := range r.list(f["outputs"], "outputs") {
			s.Outputs = append(s.Outputs, r.name(output, "an output", true))
		}
		slices.Sort(s.Needs)
		s.Needs = slices.Compact(s.Needs)
		p.Stages = append(p.Stages, s)
	}
	return p
}
