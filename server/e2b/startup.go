package e2b

import (
	"cmp"
	"context"
	"io"
	"regexp"
	"strconv"
	"time"

	"github.com/sandbox/sandbox"
)

// A startup is a built template's start command, and the command that succeeds once that is ready. Either may be empty.
type startup struct {
	Start string `json:"start,omitzero"`
	Ready string `json:"ready,omitzero"`
}

// readyTimeout bounds the wait for a ready command.
const readyTimeout = 10 * time.Minute

// inShell returns the arguments that run a client's command as E2B does, or with sh where an image lacks bash.
func inShell(command string) []string {
	return []string{"/bin/sh", "-c", `exec "$(command -v bash || echo /bin/sh)" -l -c "$1"`, "sh", command}
}

// run starts the start command, which it leaves running, and waits until that is ready.
func (s startup) run(ctx context.Context, sb sandbox.Sandbox, output io.Writer) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	ctx, cancel := context.WithTimeoutCause(ctx, readyTimeout,
		badRequest("the ready command has not succeeded in %v", readyTimeout))
	defer cancel()
	if s.Start != "" {
		cmd := sandbox.Cmd{Args: inShell(s.Start), Label: "start command", Stdout: output, Stderr: output}
		p, err := sb.Start(context.WithoutCancel(ctx), cmd)
		if err != nil {
			return err
		}
		defer p.Detach()
		go func() {
			if result, err := p.Wait(ctx); err == nil && result.ExitCode != 0 {
				fail(badRequest("the start command exited with status %d", result.ExitCode))
			}
		}()
	}
	err := s.awaitReady(ctx, sb)
	return cmp.Or(context.Cause(ctx), err)
}

// portCheck matches the commands by which the SDKs wait for a port. They need ss, which few images have.
var portCheck = regexp.MustCompile(`^(?:\[ -n "\$\(ss -Htuln sport = :(\d+)\)" \]|ss -tuln \| grep :(\d+))$`)

func (s startup) awaitReady(ctx context.Context, sb sandbox.Sandbox) error {
	if match := portCheck.FindStringSubmatch(s.Ready); match != nil {
		port, _ := strconv.Atoi(match[1] + match[2]) // WaitForPort refuses what is no port
		return sb.WaitForPort(ctx, port)
	}
	for s.Ready != "" {
		result, err := sb.Exec(ctx, sandbox.Cmd{Args: inShell(s.Ready), Label: "ready command", MaxCapture: 1 << 10})
		if err != nil || result.ExitCode == 0 {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(250 * time.Millisecond):
		}
	}
	return nil
}
