package metrics

import (
	"slices"

	"lockstep/runner"
)

// examples/monitoring/alerts.yml has the same rules.
const (
	// mostHoldup is passed by a rank whose share of the work takes it 1.7 times as long as the others' takes them.
	mostHoldup = 0.4
	// leastSpeed is that of a replica, as a share of the others'.
	leastSpeed = 0.4
	// leastSeconds of work are needed for a verdict, and leastResults by the others if there are no tokens to go by.
	leastSeconds = 2
	leastResults = 50
)

// Pace is what a rank did over some time.
type Pace struct {
	Active, Busy, Peers float64 // seconds: with work; not waiting; and the mean of the latter for the others in its replica
	Replica             int
	// These are 0 unless it leads.
	Leads                  bool
	Ticks, Tokens, Results float64
}

// Verdict says whether a rank holds its job back.
type Verdict struct {
	// Holdup is the share of its replica's time that would be saved if it were as quick as the others.
	Holdup    float64 `json:"holdup"`
	Straggler bool    `json:"straggler"`
}

// Judge gives each rank its verdict on the time since an earlier report, which may be nil, and returns what it went by.
func (r *Report) Judge(earlier []Rank) []Pace {
	paces := make([]Pace, len(r.Ranks))
	for i, k := range r.Ranks {
		var was Pace
		if at := slices.IndexFunc(earlier, func(e Rank) bool { return e.Rank == k.Rank }); at >= 0 {
			was = earlier[at].pace()
		}
		paces[i] = k.pace().since(was)
	}
	for i, v := range Judge(paces) {
		r.Ranks[i].Verdict = v
	}
	return paces
}

// ReplicaPaces is what each rank of a server's worker has done since an earlier heartbeat, which may be empty.
func ReplicaPaces(now, earlier runner.Pace) []Pace {
	each := func(p runner.Pace) []Pace {
		paces, all := make([]Pace, len(p.Busy)), 0.0
		for _, ns := range p.Busy {
			all += float64(ns) / 1e9
		}
		for i, ns := range p.Busy {
			if paces[i] = (Pace{Active: float64(p.Active) / 1e9, Busy: float64(ns) / 1e9, Peers: all}); len(paces) > 1 {
				paces[i].Peers = (all - paces[i].Busy) / float64(len(paces)-1)
			}
		}
		return paces
	}
	paces := each(now)
	if len(earlier.Busy) == len(now.Busy) {
		for i, was := range each(earlier) {
			paces[i] = paces[i].since(was)
		}
	}
	return paces
}

func (r Rank) pace() (p Pace) {
	if r.Loop == nil {
		return Pace{Replica: -1}
	}
	p = Pace{Active: r.active(), Busy: r.busy(), Peers: r.PeerSeconds, Replica: r.Replica}
	if l := r.Lead; l != nil {
		p.Leads, p.Ticks, p.Tokens, p.Results = true, float64(r.Ticks), float64(l.PromptTokens-l.CachedTokens+l.OutputTokens), float64(l.Results)
	}
	return p
}

// since takes away an earlier Pace, unless the counts have started again.
func (p Pace) since(was Pace) Pace {
	if p.Active < was.Active {
		return p
	}
	p.Active, p.Busy, p.Peers = p.Active-was.Active, p.Busy-was.Busy, p.Peers-was.Peers
	p.Ticks, p.Tokens, p.Results = p.Ticks-was.Ticks, p.Tokens-was.Tokens, p.Results-was.Results
	return p
}

// Judge marks each rank that keeps its replica waiting. Of a replica that
// is far slower than the rest with no such rank, it marks the lead.
func Judge(paces []Pace) []Verdict {
	verdicts, explained := make([]Verdict, len(paces)), map[int]bool{}
	for i, p := range paces {
		if p.Active > 0 {
			verdicts[i].Holdup = min(max(p.Busy-p.Peers, 0)/p.Active, 1)
		}
		if p.Active >= leastSeconds && verdicts[i].Holdup > mostHoldup {
			verdicts[i].Straggler, explained[p.Replica] = true, true
		}
	}
	for i, p := range paces {
		if p.Leads && p.Active >= leastSeconds && !explained[p.Replica] && lags(paces, i) {
			verdicts[i].Straggler = true
		}
	}
	return verdicts
}

// lags compares a lead with the others. A replica that reads prompts makes fewer
// ticks, and one that decodes makes fewer tokens, but only a slow one does both.
func lags(paces []Pace, lead int) bool {
	var rest Pace
	for i, p := range paces {
		if p.Leads && i != lead {
			rest.Active, rest.Ticks, rest.Tokens, rest.Results = rest.Active+p.Active, rest.Ticks+p.Ticks, rest.Tokens+p.Tokens, rest.Results+p.Results
		}
	}
	p := paces[lead]
	below := func(own, others float64) bool { return own/p.Active < leastSpeed*others/rest.Active }
	switch {
	case rest.Active < leastSeconds:
		return false
	case rest.Tokens > 0:
		return below(p.Ticks, rest.Ticks) && below(p.Tokens, rest.Tokens)
	}
	return rest.Results >= leastResults && below(p.Results, rest.Results)
}
