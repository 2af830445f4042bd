package launcher

import "time"

// DefaultJoinTimeout is how long agents wait for each other.
const DefaultJoinTimeout = 10 * time.Minute

// Hosts says how the agents of a job find each other. Leave out what the user did not give.
type Hosts struct {
	// NNodes is the number of agents. Zero means as many as srun or another launcher started, or else one.
	NNodes int
	// NodeRank is this agent's place among them. If it is nil, agents that meet at
	// an Endpoint are numbered as they come, and one that does not is node 0.
	NodeRank *int

	// MasterAddr and MasterPort are the ranks' MASTER_ADDR and MASTER_PORT: node 0,
	// and a port that the launcher leaves free. Without an Endpoint, the agents meet
	// on that host, at another port that follows from this one. Several nodes that
	// know no other way default to 127.0.0.1 and 29500; otherwise a free port is found.
	MasterAddr string
	MasterPort int

	// Endpoint is HOST or HOST:PORT (29400 by default), where an agent on that host listens for the others.
	Endpoint string
	// RunID names the job, and is the ranks' TORCHELASTIC_RUN_ID. Agents that differ in it refuse each other.
	RunID string
	// LocalAddr is where the other hosts reach this one. By default it is the address from which the agents met.
	LocalAddr string
	// MeetingFile, on storage that all hosts share, tells Native agents where to meet if nothing else does.
	MeetingFile string
	// JoinTimeout bounds the wait for the other agents. Zero means DefaultJoinTimeout.
	JoinTimeout time.Duration
}
