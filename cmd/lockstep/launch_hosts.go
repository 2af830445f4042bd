package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/pflag"

	"lockstep/device/nvidia/inventory"
	"lockstep/launcher"
)

// meetingFlags are torchrun's flags for how nodes find each other.
type meetingFlags struct {
	given      launcher.Hosts
	backend    *string
	standalone bool
}

func (m *meetingFlags) define(f *pflag.FlagSet) {
	h := &m.given
	f.Var(checked{"N", "", func(s string) (err error) {
		h.NNodes, err = parseNodes(s)
		return err
	}}, "nnodes", "hosts that each run this command (default: as many as srun or another launcher started, or one)")
	f.Var(checked{"N", "", func(s string) error {
		h.NodeRank = new(int)
		return wholeNumber(s, h.NodeRank)
	}}, "node-rank", "this host's place among --nnodes, from 0")
	f.StringVar(&h.MasterAddr, "master-addr", "", "`address` of node 0")
	f.Var(checked{"PORT", "", func(s string) (err error) {
		h.MasterPort, err = parsePort(s)
		return err
	}}, "master-port", "the ranks' MASTER_PORT (default: 29500 with --master-addr and several nodes, else a free one)")
	m.backend = choice(f, "rdzv-backend", "static numbers the nodes by --node-rank, and c10d as they come", "static", "c10d")
	f.StringVar(&h.Endpoint, "rdzv-endpoint", "", "`HOST:PORT` where c10d nodes meet; for static ones, the same as --master-addr and --master-port")
	f.StringVar(&h.RunID, "rdzv-id", "", "`name` of the job, the same on all its nodes")
	f.Var(checked{"join_timeout=SECONDS", "", func(s string) (err error) {
		h.JoinTimeout, err = parseRendezvousConf(s)
		return err
	}}, "rdzv-conf", "how long to wait for the other nodes (default 600)")
	f.StringVar(&h.LocalAddr, "local-addr", "", "`address` at which the other nodes reach this one")
	f.BoolVar(&m.standalone, "standalone", false, "run on this host alone, whatever the --rdzv flags, srun or another launcher say")
}

// hosts settles which of the flags count, as torchrun does.
func (m *meetingFlags) hosts(log hclog.Logger) (launcher.Hosts, error) {
	h := m.given
	h.MasterAddr = strings.Trim(h.MasterAddr, "[]")
	h.Endpoint = strings.TrimSpace(h.Endpoint)
	switch {
	case m.standalone && h.NNodes > 1:
		return h, fmt.Errorf("--standalone is for one node, but --nnodes is %d", h.NNodes)
	case m.standalone:
		return launcher.Hosts{NNodes: 1, LocalAddr: h.LocalAddr}, nil
	case *m.backend == "c10d":
		// Job scripts often give these too, and --node-rank the same on every node.
		if h.NodeRank != nil || h.MasterAddr != "" || h.MasterPort != 0 {
			log.Warn("--node-rank, --master-addr and --master-port have no effect with --rdzv-backend c10d")
		}
		h.NodeRank, h.MasterAddr, h.MasterPort = nil, "", 0
		if anyPort := strings.HasSuffix(h.Endpoint, ":0"); anyPort && h.NNodes > 1 {
			return h, fmt.Errorf("--rdzv-endpoint %s: several nodes cannot meet at port 0; name a port", h.Endpoint)
		} else if anyPort {
			h.NNodes, h.Endpoint = 1, ""
		} else if h.NNodes > 1 && os.Getenv("SLURM_STEP_ID") == "" {
			h.Endpoint = cmp.Or(h.Endpoint, "localhost")
		}
	case h.Endpoint != "":
		host, port, err := net.SplitHostPort(h.Endpoint)
		if err == nil {
			h.MasterPort, err = parsePort(port)
		}
		if err != nil {
			return h, fmt.Errorf("--rdzv-endpoint %s: the static backend needs HOST:PORT; or pass --rdzv-backend c10d", h.Endpoint)
		}
		h.MasterAddr, h.Endpoint = host, ""
	}
	if h.NNodes > 1 || h.Endpoint != "" || h.MasterPort != 0 {
		h.RunID = cmp.Or(h.RunID, "none") // any other job gets a random one
	}
	return h, nil
}

func parsePort(s string) (int, error) {
	port, err := strconv.ParseUint(s, 10, 16)
	if err != nil {
		return 0, errors.New("want a port from 0 to 65535")
	}
	return int(port), nil
}

// parseNodes reads N or N:N.
func parseNodes(s string) (int, error) {
	low, high, ranged := strings.Cut(s, ":")
	if !ranged {
		high = low
	}
	least, errLow := strconv.Atoi(low)
	most, errHigh := strconv.Atoi(high)
	switch {
	case errLow != nil || errHigh != nil || least < 1 || least > most || most > maxNodes:
		return 0, fmt.Errorf("want a whole number from 1 to %d", maxNodes)
	case least < most:
		return 0, errors.New("an elastic MIN:MAX range is not supported; give one number")
	}
	return least, nil
}

// parseRendezvousConf reads KEY=VALUE,... and returns the time to wait for other nodes, or 0.
func parseRendezvousConf(s string) (time.Duration, error) {
	timeouts := map[string]time.Duration{}
	for entry := range strings.FieldsFuncSeq(strings.TrimSpace(s), func(r rune) bool { return r == ',' }) {
		key, value, _ := strings.Cut(entry, "=")
		if key = strings.TrimSpace(key); key != "join_timeout" && key != "timeout" {
			return 0, fmt.Errorf("the key %q is not supported; only join_timeout and timeout are", key)
		}
		timeout, err := parseSeconds(value)
		if err != nil {
			return 0, fmt.Errorf("%s: %w", key, err)
		}
		timeouts[key] = timeout
	}
	return cmp.Or(timeouts["join_timeout"], timeouts["timeout"]), nil
}

// ranksPerNode resolves --nproc-per-node.
func ranksPerNode(asked string) (n int, err error) {
	_, noAMD := os.Stat("/dev/kfd")
	switch {
	case asked == "gpu", asked == "auto" && inventory.Present():
		if n, err = inventory.Count(); err == nil && n == 0 {
			err = errors.New("this process has no NVIDIA GPU")
		} else if inventory.HasInstances() {
			n = 1 // each copy of another program would take the first
		}
	case asked == "xpu", asked == "auto" && noAMD == nil:
		err = errors.New("only NVIDIA's GPUs can be counted")
	case asked == "cpu", asked == "auto":
		n = runtime.NumCPU() // the affinity mask, and like torchrun no quota
	default:
		if n, err = strconv.Atoi(asked); err != nil || n < 1 || n > maxRanks {
			return 0, fmt.Errorf("--nproc-per-node %s: want cpu, gpu, auto or a whole number from 1 to %d", asked, maxRanks)
		}
	}
	if err != nil {
		return 0, fmt.Errorf("--nproc-per-node %s: %w; give a number", asked, err)
	}
	return n, nil
}
