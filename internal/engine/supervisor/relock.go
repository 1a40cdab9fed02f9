//go:build linux

package supervisor

import (
	"context"
	"encoding/json"
	"errors"
	"os"

	"github.com/sandbox/sandbox/internal/engine/relock"
)

// RelockRole is the argument with which the supervisor starts its own program, to run [Relock].
const RelockRole = "relock"

// locksFile passes the locks to that process.
const locksFile = Stage + "/locks.json"

// Relock has the processes of a guest that CRIU has restored take locks again. The guest must be frozen.
func (p *Process) Relock(ctx context.Context, locks []relock.Lock) error {
	return p.call(ctx, request{Relock: locks}, nil)
}

// relock answers the request of [Process.Relock]. It needs a helper, since reap would take a tracer's events.
func (s *supervisor) relock(ctx context.Context, locks []relock.Lock, output *os.File) error {
	if err := s.awaitGuest(ctx); err != nil {
		return err
	}
	data, err := json.Marshal(locks)
	if err != nil {
		return err
	}
	if err := os.WriteFile(locksFile, data, 0o600); err != nil {
		return err
	}
	defer os.Remove(locksFile)
	return s.runHelper(ctx, []string{Self, RelockRole}, output)
}

// Relock is the main function of that helper.
func Relock() error {
	if os.Getppid() != 1 {
		return errors.New("refusing to take locks outside a supervisor")
	}
	data, err := os.ReadFile(locksFile)
	if err != nil {
		return err
	}
	var locks []relock.Lock
	if err := json.Unmarshal(data, &locks); err != nil {
		return err
	}
	return relock.Restore(locks)
}
