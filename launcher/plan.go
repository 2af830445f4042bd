package launcher

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"lockstep/internal/version"
	"lockstep/launcher/cluster"
	"lockstep/launcher/internal/meeting"
	"lockstep/launcher/internal/wire"
)

// torchrun's defaults.
const (
	defaultMasterAddr   = "127.0.0.1"
	defaultMasterPort   = 29500
	defaultEndpointPort = 29400
)

// plan is who this agent is, and where it meets the others.
type plan struct {
	meeting.Venue
	agents, index int           // index is -1 for any that is free
	task          *cluster.Task // if another launcher started the agents
	masterPort    int           // 0 for a free one
	unused        string        // what the scheduler gave and this job leaves out, for a warning
}

// makePlan weighs the flags against the environment. Its errors are the user's to mend.
func makePlan(cfg Config, getenv func(string) string) (p plan, err error) {
	if p.task, err = taskOf(cfg, getenv); err != nil {
		return p, err
	}
	p.unused = unusedPart(cfg, p.task, getenv)
	p.agents, p.index, p.masterPort = max(cfg.NNodes, 1), 0, cfg.MasterPort
	p.Job, p.WithRanks, p.Role = cmp.Or(cfg.RunID, "none"), cfg.Native, meeting.Guest
	if cfg.NodeRank != nil {
		p.index = *cfg.NodeRank
	}
	first := p.index == 0
	if t := p.task; t != nil {
		p.agents, p.index, first = t.Count, t.Index, t.First
		p.Job = strings.TrimSpace(t.Launcher + " " + t.Job + " " + cfg.RunID)
	}
	if first {
		p.Role = meeting.Host
	}
	switch {
	case p.index < 0 || p.index >= p.agents:
		return p, fmt.Errorf("--node-rank %d is not from 0 to %d; give --nnodes too, the same on every host", p.index, p.agents-1)
	case p.agents == 1:
		p.Job, p.Lone = rand.Text(), true
	case p.task != nil && p.task.OneHost():
		if file, err := filepath.Abs(cfg.MeetingFile); err == nil && cfg.MeetingFile != "" && !p.task.Named() {
			p.Job += " " + file // not every launcher names its jobs
		}
	case cfg.Endpoint != "":
		err = p.atEndpoint(cfg)
	case p.task != nil && p.task.Launcher == cluster.Srun:
		p.Host = cmp.Or(cfg.MasterAddr, p.task.Master)
	case cfg.Native:
		p.File = cfg.MeetingFile
		if p.task != nil {
			p.Host = p.task.Master
		}
		if p.Private() || p.task == nil && cfg.NodeRank == nil {
			err = errors.New("the job spans hosts, and nothing says where they meet; pass --rdzv-endpoint HOST[:PORT], naming one of them")
		}
	case p.task != nil:
		p.Host = cmp.Or(cfg.MasterAddr, p.task.Master)
		if p.Host == "" {
			err = fmt.Errorf("%s started %d tasks, and nothing says where they meet; pass --master-addr with the first one's host, or --standalone to run each alone",
				p.task.Launcher, p.task.Count)
		}
	default:
		p.Host, p.masterPort = cmp.Or(cfg.MasterAddr, defaultMasterAddr), cmp.Or(cfg.MasterPort, defaultMasterPort)
		p.Job += ":" + strconv.Itoa(p.masterPort)
	}
	return p, err
}

func (p *plan) atEndpoint(cfg Config) error {
	host, port, err := net.SplitHostPort(cfg.Endpoint)
	if err != nil {
		host, port = strings.Trim(cfg.Endpoint, "[]"), strconv.Itoa(defaultEndpointPort)
	}
	number, err := strconv.ParseUint(port, 10, 16)
	p.Host, p.Port = host, int(number)
	if err != nil || number == 0 || host == "" || strings.ContainsAny(host, "/, ") {
		return fmt.Errorf("--rdzv-endpoint %q is not HOST or HOST:PORT, with a port from 1 to 65535", cfg.Endpoint)
	}
	if p.Port == p.masterPort {
		p.masterPort = 0 // the coordinator holds it
	}
	if cfg.NodeRank == nil {
		p.Role = meeting.Candidate
		if p.task == nil || !cfg.Native { // MASTER_PORT is found on the coordinator's host, so rank 0 must be there
			p.index = -1
		}
	}
	return nil
}

// host is what messages call this host.
func (p plan) host() string {
	if p.task != nil && p.task.Launcher == cluster.Srun {
		return p.task.Node
	}
	host, _ := os.Hostname()
	return cmp.Or(host, "localhost")
}

func (p plan) meet(ctx context.Context, cfg Config) (line *meeting.Line, err error) {
	hello := &wire.Hello{
		Agents: int32(p.agents), Index: int32(p.index), Ranks: int32(cfg.NProc), Host: p.host(), Address: cfg.LocalAddr,
		Patience: int64(cmp.Or(cfg.JoinTimeout, DefaultJoinTimeout)), Version: version.Version, MaxRestarts: int32(cfg.MaxRestarts),
	}
	if p.task != nil && cfg.Native {
		hello.Node = p.task.Node
	}
	if p.task != nil && p.Host != "" && p.Host == p.task.Master {
		if p.Host, err = p.task.MasterAddress(ctx); err != nil {
			return nil, err
		}
	}
	if p.Host == "" && p.File != "" && p.Role == meeting.Host {
		p.Host = cfg.LocalAddr
	}
	return meeting.Meet(ctx, p.Venue, hello, cfg.Logger)
}
