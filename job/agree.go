package job

import (
	"context"
	"fmt"
	"slices"

	"lockstep/job/placement"
	"lockstep/source/batchfile"
)

// divideHosts hears from every rank, and starts the plan.
func (o *owner) divideHosts() ([]placement.Resources, error) {
	timeout := o.startTimeout()
	ctx, cancel := context.WithTimeout(o.ctx, timeout)
	defer cancel()
	resources, mixed := make([]placement.Resources, o.Size), false
	for r := range resources {
		s, err := helloKey(r).await(ctx, o.Agent)
		if err != nil {
			if ctx.Err() != nil && o.ctx.Err() == nil {
				err = fmt.Errorf("rank %d did not start within %v", r, timeout)
				o.blame(r, err.Error())
			}
			return nil, err
		}
		if err := o.sameCommand(r, s); err != nil {
			return nil, err
		}
		if s.Kernels != o.Hardware.Kernels && !mixed {
			mixed = true
			o.Log.Warn(fmt.Sprintf("%s has %s kernels and %s has %s, so a request may round differently on each; --cpu-kernels makes them agree",
				s.Hostname, s.Kernels, o.hostname, o.Hardware.Kernels))
		}
		resources[r] = s.Resources
	}
	parts, notes, err := placement.Divide(resources, o.Hardware.ShareGPUs)
	if err != nil {
		return nil, refuse("%v", err)
	}
	for _, note := range notes {
		o.Log.Warn(note)
	}
	o.plan.Layout = parts
	return resources, nil
}

// sameCommand refuses a rank that was asked for something else. Only the owner opens
// the files, but a rank that names others would report success for a job that never ran.
func (o *owner) sameCommand(rank int, s hello) error {
	name, theirs, ours := firstDifference(s.Paths, o.paths)
	wayOn := "these ranks form one job, so give them all the same absolute paths; " +
		"independent jobs each need their own launch or --rdzv-id, or --shard in a job array"
	if name == "" {
		name, theirs, ours = firstDifference(s.Common, o.Common)
		wayOn = "run the same command on every host"
	}
	if name == "" {
		return nil
	}
	return refuse("%s is %q for rank %d on %s, and %q for rank %d on %s; %s", name, theirs, rank, s.Hostname, ours, o.Rank, o.hostname, wayOn)
}

// firstDifference names one of our settings that they lack or have otherwise, if there is one.
func firstDifference(theirs, ours []batchfile.Setting) (name, their, our string) {
	for _, s := range ours {
		their = ""
		if i := slices.IndexFunc(theirs, func(t batchfile.Setting) bool { return t.Name == s.Name }); i >= 0 {
			their = theirs[i].Value
		}
		if their != s.Value {
			return s.Name, their, s.Value
		}
	}
	return "", "", ""
}

// compareModels waits until every host has the model, and checks that it is the owner's.
func (o *owner) compareModels(resources []placement.Resources) error {
	for r, s := range resources {
		if r+1 == len(resources) || resources[r+1].Host == s.Host {
			continue // only the last rank of another host fetches
		}
		local, err := modelKey(s.Host).await(o.ctx, o.Agent)
		if err != nil {
			return err
		}
		if err := sameModel(local.Digests, o.plan.Digests, s.Hostname); err != nil {
			return err
		}
	}
	return nil
}

func sameModel(local, owners []batchfile.Setting, hostname string) error {
	if name, theirs, ours := firstDifference(local, owners); name != "" {
		return refuse("the model on %s is not the job's: the digest of its %s is %s, and not %s; give every host the same files", hostname, name, theirs, ours)
	}
	return nil
}
