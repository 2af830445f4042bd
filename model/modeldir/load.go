package modeldir

import (
	"cmp"
	"sync"

	"lockstep/collective"
)

// Load has every rank load its shard while the lead, beside that, loads what reads requests.
func Load(g collective.Group, shard, front func() error) error {
	var loading sync.WaitGroup
	var frontErr error
	if g.Rank() == g.Size()-1 {
		loading.Go(func() {
			if frontErr = front(); frontErr != nil {
				g.Abort(frontErr)
			}
		})
	}
	err := shard()
	loading.Wait()
	return cmp.Or(Refuse(frontErr), err)
}
