package launcher

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"

	"lockstep/launcher/internal/keeper"
)

// starter is the link to a keeper, with all that it takes to describe this agent's ranks to it.
type starter struct {
	*keeper.Link
	cfg  Config
	path string // of the program
	logs *logFolder
}

// startKeeper starts a keeper that has no ranks yet. It lasts until wait.
func startKeeper(cfg Config) (*starter, error) {
	path, err := exec.LookPath(cfg.Program)
	if errors.Is(err, exec.ErrNotFound) {
		err = fmt.Errorf("%w; if it is in this folder, write ./%s", err, cfg.Program)
	}
	if err != nil {
		return nil, fmt.Errorf("find the program to launch: %w", err)
	}
	link, err := keeper.Open([3]*os.File{cfg.Stdin, cfg.Stdout, cfg.Stderr}, cfg.MoreSignals)
	return &starter{Link: link, cfg: cfg, path: path}, err
}

// start starts local ranks that are not running. Unless it fails, each gives one event.
func (s *starter) start(a attempt, ranks ...int) (err error) {
	if s.logs == nil {
		if s.logs, err = newLogFolder(s.cfg.Logs, a.RunID, s.cfg.Logger); err != nil {
			return err
		}
		s.PruneAtEnd(s.logs.scratch)
	}
	specs := make([]keeper.Spec, len(ranks))
	for i, r := range ranks {
		specs[i] = keeper.Spec{Rank: r, Path: s.path, Argv: rankArgv(s.cfg, r)}
		if specs[i].Env, err = rankEnv(s.cfg, a, r); err != nil {
			return err
		}
		if err := s.logs.assign(&specs[i], s.cfg.role(), a); err != nil {
			return err
		}
	}
	s.Start(specs)
	return nil
}

// wait ends the keeper. A stop signal, earlier or meanwhile, cuts short the wait for a stalled console.
func (s *starter) wait(signalled bool) error {
	impatience := make(chan os.Signal, 1)
	signal.Notify(impatience, s.cfg.stopSignals()...)
	defer signal.Stop(impatience)
	return s.Wait(signalled, impatience)
}
