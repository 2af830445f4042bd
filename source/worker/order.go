package worker

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"lockstep/internal/auth"
	"lockstep/source/worker/workerpb"
)

// Order drains the worker of that name or ID, or stops it. With "" it does so to all. It returns how many there are.
func Order(ctx context.Context, server string, token []byte, worker string, stop bool) (int, error) {
	address, err := auth.Address(server)
	if err != nil {
		return 0, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, time.Minute, ErrSilent)
	defer cancel()
	work, err := connect(ctx, address, auth.ServiceTLS(token))
	if err != nil {
		return 0, fmt.Errorf("%s: %w", address, cmp.Or(context.Cause(ctx), err))
	}
	answer, err := work.Command(ctx, &workerpb.CommandRequest{Worker: worker, Stop: stop})
	if err != nil {
		return 0, fmt.Errorf("%s: %w", address, remote(err))
	}
	return int(answer.GetWorkers()), nil
}
