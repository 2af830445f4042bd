//go:build cluster

package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

// atTerminal runs a command line as if a person had typed it. Its shell may be named in env.
func (s *slurm) atTerminal(env []string, line string) {
	s.t.Helper()
	const spawn = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(['bash', '-ec', sys.argv[1]])))"
	p := s.start(env, "python3", "-c", spawn, line)
	waitFor(s.t, line, p.ended)
	if !p.ProcessState.Success() {
		s.t.Fatalf("%s: %v\n%s%s", line, p.ProcessState, &p.stdout, p.log())
	}
}

// program writes a shell script that can be run.
func program(t *testing.T, text string) string {
	path := writeScript(t, "script", "#!/bin/bash\nset -e\n"+text+"\n")
	fixture.Must(t, os.Chmod(path, 0o700))
	return path
}

// Each way to reach a command leaves its own mix of variables from outer steps, jobs and launchers.
func TestClusterSlurmFormsTheWorldThatItWasGiven(t *testing.T) {
	t.Parallel()
	s := newSlurm(t)
	const both, alone = "0/2 1/2", "0/1"
	launch := program(t, `exec lockstep launch sh -c 'echo $RANK/$WORLD_SIZE >>"$PLACES"'`)
	hook := program(t, `export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID; exec "$@"`)
	for _, c := range []struct{ line, want string }{
		{"SHELL=$STEP salloc -N2 -n2", both},
		{"SHELL=$LAUNCH salloc -N2 -n2", alone},
		{"srun -n1 --pty $SUBMIT $STEP", both},
		{"srun -N2 -n2 --pty $SUBMIT $LAUNCH", alone},
		{"srun -N2 -n2 --pty $LAUNCH", both},
		{`srun -N2 -n2 --pty bash --norc -ic 'if [ $SLURM_PROCID = 0 ]; then $LAUNCH; fi; true'`, alone},
		{`srun -N2 -n2 --pty bash --norc -ic 'if [ $SLURM_PROCID = 0 ]; then said=$($LAUNCH); setsid -w $LAUNCH; fi; true'`, alone + " " + alone},
		{"srun -N2 -n2 $HOOK $LAUNCH", both},
		{"lockstep launch srun -N2 -n2 $LAUNCH", both},
		{"srun -N2 -n2 --mpi=pmi2 $LAUNCH", both},
		{"srun -N1 -n1 $LAUNCH : -N1 -n1 $LAUNCH", both},
	} {
		places := filepath.Join(t.TempDir(), "places")
		s.atTerminal([]string{
			"PLACES=" + places, "LAUNCH=" + launch, "HOOK=" + hook, "STEP=" + program(t, "srun $LAUNCH"),
			"SUBMIT=" + program(t, `[ $SLURM_PROCID != 0 ] || sbatch -N2 -n2 --output=/dev/null "$1"`),
		}, c.line)
		s.await("the jobs to end", func() bool { return s.run("squeue", "--noheader") == "" })
		data, err := os.ReadFile(places)
		if got := strings.Join(slices.Sorted(strings.FieldsSeq(string(data))), " "); got != c.want {
			t.Errorf("%s: the ranks were %q, want %q (%v)", c.line, got, c.want, err)
		}
	}

	j, unbroken := twinJobs(t, 20)
	run := "srun " + hook + " lockstep run " + strings.Join(j.flags("--tensor-parallel-size=3"), " ")
	s.atTerminal([]string{"SHELL=" + program(t, run)}, "salloc -N2 -n3")
	j.equals(unbroken)
}
