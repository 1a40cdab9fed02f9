package sandbox

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// maxOutputAfterKill is far more than the pipes and buffers of an honest guest hold.
const maxOutputAfterKill = 64 << 20

// Kill ends the command and all that it started. It is not an error if the
// command has exited already. If the guest does not comply within
// [Config.KillGrace], the host ends the sandbox, even after ctx has ended.
func (p *Process) Kill(ctx context.Context) error {
	killed := make(chan error, 1)
	go func() { killed <- p.kill(false) }()
	select {
	case err := <-killed:
		if errors.Is(err, ErrNoProcess) {
			return nil
		}
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// kill returns ErrNoProcess if the command had exited. Whatever it returns, the
// process's output ends in bounded time.
func (p *Process) kill(timedOut bool) error {
	err := p.box.killProcess(p.id, timedOut)
	if err == nil || !timedOut { // a command that ended within its timeout loses no output to it
		p.output.LimitEach()
	}
	if err == nil || errors.Is(err, ErrNoProcess) {
		go p.insistOnExit()
	}
	return err
}

// killProcess ends the sandbox if the guest does not kill the process within [Config.KillGrace].
func (b *box) killProcess(id ProcessID, timedOut bool) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		if b.outlastsGrace(ctx) {
			cancel()
		}
	}()
	err := b.instance.Processes().Kill(ctx, id, timedOut)
	if err == nil || errors.Is(err, ErrNoProcess) {
		return err
	}
	if !errors.Is(err, ErrDead) {
		b.destroy(fmt.Errorf("it did not kill process %d when asked: %v", id, err)) //nolint:errorlint // the caller's context did not end
	}
	return b.Err()
}

// insistOnExit ends the sandbox if the guest says that a process is gone, but
// does not end its output. Time in the caller's writers is not held against it.
func (p *Process) insistOnExit() {
	ticker := p.box.graceTicker()
	defer ticker.Stop()
	most := p.delivered.Load() + maxOutputAfterKill
	for waited := 0; waited < graceSteps && p.delivered.Load() <= most; {
		select {
		case <-p.done:
			return
		case <-ticker.C:
			if !p.delivering.Load() && !p.box.isFrozen.Load() {
				waited++
			}
		}
	}
	p.box.destroy(fmt.Errorf("process %d did not end when it was killed", p.id))
}

const graceSteps = 100

func (b *box) graceTicker() *time.Ticker {
	return time.NewTicker(max(b.shared.cfg.KillGrace/graceSteps, time.Millisecond))
}

// outlastsGrace waits for ctx to end, but no longer than the guest has to obey.
// Time that it spends frozen is not held against it.
func (b *box) outlastsGrace(ctx context.Context) bool {
	ticker := b.graceTicker()
	defer ticker.Stop()
	for waited := 0; waited < graceSteps; {
		select {
		case <-ctx.Done():
			return false
		case <-ticker.C:
			if !b.isFrozen.Load() {
				waited++
			}
		}
	}
	return true
}
