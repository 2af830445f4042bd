package job

import (
	"cmp"
	"context"

	"lockstep/job/placement"
	"lockstep/job/workload"
)

// owner is the part of the last rank.
type owner struct {
	*member
	resources []placement.Resources

	// These are set by agree.
	folder      workload.Folder
	description workload.Description
}

// run does work, and has all ranks exit with the code that verdict makes of its error.
func (o *owner) run(work func() error, verdict func(error) int) int {
	go func() {
		if report, err := fatalKey.await(o.ctx, o.Agent); err == nil {
			o.halt(report.err())
		}
	}()
	if o.Size > 1 {
		o.startPulse() // for good, since a guest may wait for the owner at any time
	}
	var err error
	if o.Size%max(o.ReplicaSize, 1) != 0 {
		err = refuse("--tensor-parallel-size %d does not divide the job's %d ranks, so some would be idle", o.ReplicaSize, o.Size)
	} else {
		err = work()
	}
	err = o.explain(err)
	code := verdict(err)
	if isFinal(code, err) {
		o.tell(func(ctx context.Context) error { return verdictKey.put(ctx, o.Agent, code) })
	}
	if o.g != nil {
		_, _ = o.g.Conclude(code) // which cannot fail on a lead
	}
	return code
}

// gather hears from every rank, and watches them from then on.
func (o *owner) gather() (err error) {
	if err := o.introduce(); err != nil {
		return err
	}
	if o.resources, err = o.divideHosts(); err != nil {
		return err
	}
	for guest := range o.Size - 1 {
		go o.watchPulse(guest)
	}
	return nil
}

// agree completes the plan, once all hosts have shown the same model.
func (o *owner) agree(model string) (err error) {
	o.folder, err = o.fetchModel(choice{model, o.Revision}, func(commit string) error { return choiceKey.put(o.ctx, o.Agent, choice{model, commit}) })
	if err != nil {
		return err
	}
	o.description, err = o.describe(o.folder, func(w workload.Workload) { o.plan.ReplicaSize = cmp.Or(o.ReplicaSize, w.ReplicaSize(o.plan.Layout)) })
	if err != nil {
		return err
	}
	o.plan.Digests, o.plan.Capabilities, o.plan.Name = o.description.Digests, o.description.Capabilities, cmp.Or(o.Name, model)
	return o.compareModels(o.resources)
}

// start sets all replicas going, and leads the last. When it returns, all that this one fetched is reported.
func (o *owner) start(open opener, facts ...any) error {
	facts = append(facts, "replicas", o.replicas(), "tensor_parallel_size", o.plan.ReplicaSize)
	o.Log.Info("starting", append(facts, o.description.Facts...)...)
	if err := o.Agent.SetReplicaSize(o.ctx, o.plan.ReplicaSize); err != nil {
		return err
	}
	if err := planKey.put(o.ctx, o.Agent, o.plan); err != nil {
		return err
	}
	if err := o.join(); err != nil {
		return err
	}
	return o.serve(o.folder, open)
}
