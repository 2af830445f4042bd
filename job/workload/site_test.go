package workload

import (
	"crypto/rand"
	"net"
	"os"
	"strings"
	"sync"
	"testing"

	"lockstep/collective"
	"lockstep/job/placement"
)

// torchEnvs gives each rank's variables, by name.
func torchEnvs(t *testing.T, s Site, sees func(rank int) []placement.GPU) []map[string]string {
	job, envs := rand.Text(), make([]map[string]string, len(s.Replica))
	var wg sync.WaitGroup
	for r := range envs {
		wg.Go(func() {
			g, err := collective.Join(t.Context(), collective.Config{Job: job, Rank: r, Size: len(envs)})
			if err != nil {
				t.Error(err)
				return
			}
			t.Cleanup(func() { g.Close() })
			own := s
			own.Group, own.Part, own.GPUs, own.Address = g, s.Replica[r], sees(r), []string{"127.0.0.1", "elsewhere"}[min(r, 1)]
			env, release, err := own.TorchEnv()
			if err != nil {
				t.Error(err)
				return
			}
			t.Cleanup(release)
			envs[r] = map[string]string{}
			for _, v := range env {
				name, value, _ := strings.Cut(v, "=")
				envs[r][name] = value
			}
		})
	}
	wg.Wait()
	return envs
}

func TestTorchEnvPlacesAChildInItsReplica(t *testing.T) {
	gpus := func(uuids ...string) (list []placement.GPU) {
		for _, uuid := range uuids {
			list = append(list, placement.GPU{UUID: uuid})
		}
		return list
	}
	none := func(int) []placement.GPU { return nil }
	for name, c := range map[string]struct {
		site    Site
		sees    func(rank int) []placement.GPU
		visible string   // in this process
		want    []string // RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, GROUP_RANK and CUDA_VISIBLE_DEVICES
	}{
		"the second replica of a host": {
			Site{First: 2, Replica: placement.Layout{{UUID: "c"}, {UUID: "d"}}}, func(int) []placement.GPU { return gpus("a", "b", "c", "d") }, "",
			[]string{"0 2 0 2 0 c,d", "1 2 1 2 0 c,d"},
		},
		"a GPU for each task": {
			Site{Replica: placement.Layout{{UUID: "a"}, {UUID: "b"}}}, func(r int) []placement.GPU { return gpus("ab"[r : r+1]) }, "0",
			[]string{"0 2 0 2 0 a", "1 2 0 2 0 b"},
		},
		"two hosts without a list of GPUs": {
			Site{First: 3, Replica: placement.Layout{{Host: 0}, {Host: 4}, {Host: 4}}}, none, "",
			[]string{"0 3 0 1 0 3", "1 3 0 2 1 ", "2 3 1 2 1 "},
		},
		"the user's list": {Site{First: 1, Replica: placement.Layout{{}}}, none, "4,7", []string{"0 1 0 1 0 7"}},
	} {
		t.Run(name, func(t *testing.T) {
			if t.Setenv("CUDA_VISIBLE_DEVICES", c.visible); c.visible == "" {
				_ = os.Unsetenv("CUDA_VISIBLE_DEVICES")
			}
			t.Setenv("MASTER_PORT", "the launcher's")
			envs := torchEnvs(t, c.site, c.sees)
			master := net.JoinHostPort(envs[0]["MASTER_ADDR"], envs[0]["MASTER_PORT"])
			for r, e := range envs {
				got := strings.Join([]string{e["RANK"], e["WORLD_SIZE"], e["LOCAL_RANK"], e["LOCAL_WORLD_SIZE"], e["GROUP_RANK"], e["CUDA_VISIBLE_DEVICES"]}, " ")
				if theirs := net.JoinHostPort(e["MASTER_ADDR"], e["MASTER_PORT"]); got != c.want[r] || theirs != master {
					t.Errorf("rank %d has %q and %s, want %q and %s", r, got, theirs, c.want[r], master)
				}
			}
			l, err := net.Listen("tcp", master)
			if err != nil {
				t.Fatal(err)
			}
			l.Close()
		})
	}
}
