//go:build linux

package supervisor

import (
	"os"

	"github.com/sandbox/sandbox/internal/engine/limiter"
)

// limiterFD leads to [Process.Limiter]. It comes after the supervisor's other descriptors.
const limiterFD = 5

// start starts the supervisor's process, with a connection for its limiter if the plan has one.
func (p *Process) start(plan Plan) error {
	if plan.Limiter == nil {
		return p.startCommand(plan)
	}
	ours, theirs, err := socketPair()
	if err != nil {
		return err
	}
	defer theirs.Close() // which also ends the client, if the process does not start
	p.Limiter = limiter.NewClient(ours)
	const firstExtraFD = 3
	unused := make([]*os.File, limiterFD-firstExtraFD-len(p.cmd.ExtraFiles))
	p.cmd.ExtraFiles = append(p.cmd.ExtraFiles, unused...)
	p.cmd.ExtraFiles = append(p.cmd.ExtraFiles, theirs)
	return p.startCommand(plan)
}

// startLimiter enforces the plan's Limiter, if it has one, on the sandbox whose first process is initPID.
func (s *supervisor) startLimiter(initPID int) error {
	if s.Limiter == nil {
		return nil
	}
	running, err := limiter.Run(os.NewFile(limiterFD, "limiter"), *s.Limiter, initPID)
	s.limiter.Store(running)
	return err
}

// connectLimiter returns a connection for the next [limiter.Client], or nil if no limiter runs.
func (s *supervisor) connectLimiter() (*os.File, error) {
	running := s.limiter.Load()
	if running == nil {
		return nil, nil
	}
	clients, limiters, err := socketPair()
	if err != nil {
		return nil, err
	}
	running.Serve(limiters)
	return clients, nil
}
