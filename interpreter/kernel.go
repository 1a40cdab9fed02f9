package interpreter

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/sandbox/sandbox"
)

const (
	// labelPrefix marks a process as a kernel. Its settings follow.
	labelPrefix = "interpreter:"
	// kernelVersion covers the label, the requests and the frames. A memory snapshot keeps its
	// kernels, so the host must speak every version from 1.
	kernelVersion = 1
	// reseedSignal tells a restored kernel to reseed its random numbers. It is SIGURG, which few
	// programs use, and which does not kill a kernel that has no handler yet.
	reseedSignal sandbox.Signal = 23
	// launchTimeout bounds the wait for a kernel that neither answers nor exits.
	launchTimeout = 2 * time.Minute
	// maxEarlyStderr bounds how much of a failed kernel's standard error is quoted.
	maxEarlyStderr = 2048
	maxEnv         = 64 << 10
)

// A kernel is the process of a context. The process may have exited while no call was attached to it.
type kernel struct {
	settings
	sb      sandbox.Sandbox
	process sandbox.ProcessID
}

// listKernels returns the kernels among the sandbox's processes, by the ids of their contexts.
func listKernels(ctx context.Context, sb sandbox.Sandbox) (map[string]kernel, error) {
	processes, err := sb.Processes(ctx)
	if err != nil {
		return nil, err
	}
	kernels := map[string]kernel{}
	for _, p := range processes {
		if s, ok := parseLabel(p.Label); ok {
			kernels[s.ID] = kernel{s, sb, p.ID}
		}
	}
	return kernels, nil
}

// findKernel returns the kernel of the context with that id, or [sandbox.ErrNotFound].
func findKernel(ctx context.Context, sb sandbox.Sandbox, id string) (kernel, error) {
	kernels, err := listKernels(ctx, sb)
	if err != nil {
		return kernel{}, err
	}
	k, ok := kernels[id]
	if !ok {
		return kernel{}, sandbox.ErrNotFound
	}
	return k, k.checkVersion()
}

// launch starts a kernel, and returns once the kernel answers. If launch fails, it leaves nothing running.
func launch(ctx context.Context, sb sandbox.Sandbox, s settings) error {
	sources, err := s.Language.sources()
	if err != nil {
		return err
	}
	s.Version = kernelVersion
	label, err := json.Marshal(s)
	if err != nil {
		return err
	}
	env := map[string]string{}
	maps.Copy(env, s.Env)
	env[sourcesVariable] = sources

	ctx, cancel := context.WithTimeout(ctx, launchTimeout)
	defer cancel()
	x := newExchange(s.Language)
	var earlyStderr strings.Builder
	x.stderr.onEarlyText = func(text []byte) {
		room := maxEarlyStderr - earlyStderr.Len()
		earlyStderr.Write(text[:min(len(text), room)])
	}
	p, err := sb.Start(ctx, sandbox.Cmd{
		Args: s.Language.command(), Env: env, Dir: s.Dir, User: s.User, Label: labelPrefix + string(label),
		OpenStdin: true, Stdout: outputWriter{x, x.stdout}, Stderr: outputWriter{x, x.stderr},
		OnRestore: reseedSignal,
	})
	if err != nil {
		return err
	}
	x.begin(ctx, p)
	err = x.await(ctx, x.isReady)
	x.end()
	if err == nil {
		return nil
	}
	if strings.HasPrefix(earlyStderr.String(), noKernel) {
		err = errors.ErrUnsupported
	}
	if earlyStderr.Len() > 0 {
		err = fmt.Errorf("%w: %s", err, escapeControls(earlyStderr.String()))
	}
	k := kernel{s, sb, p.ID()}
	killErr := k.kill(context.WithoutCancel(ctx))
	return errors.Join(fmt.Errorf("%s did not start: %w", s.Language, err), killErr)
}

// escapeControls returns a guest's text as one line, with all that a terminal would act on escaped.
func escapeControls(text string) string {
	var line strings.Builder
	for _, r := range strings.TrimSpace(text) {
		if unicode.IsPrint(r) {
			line.WriteRune(r)
		} else {
			line.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return line.String()
}

// relaunch starts another kernel with the same settings. It goes on even if ctx ends, since a context
// that is left without a kernel no longer exists.
func (k kernel) relaunch(ctx context.Context) error {
	return launch(context.WithoutCancel(ctx), k.sb, k.settings)
}

// attach connects to the kernel's process, and skips the output that it has written so far.
func (k kernel) attach(ctx context.Context, stdout, stderr io.Writer) (*sandbox.Process, error) {
	return k.sb.Attach(ctx, k.process, sandbox.AttachOptions{Stdout: stdout, Stderr: stderr, Offset: math.MaxInt64})
}

// kill ends the kernel and waits for its exit, which takes it off the sandbox's list of processes.
func (k kernel) kill(ctx context.Context) error {
	attaching, cancel := context.WithTimeout(ctx, launchTimeout) // ctx may never end, and the guest may never answer
	defer cancel()
	p, err := k.attach(attaching, io.Discard, io.Discard)
	if errors.Is(err, sandbox.ErrNoProcess) {
		return nil
	}
	if err != nil {
		return err
	}
	defer p.Detach()
	ctx = context.WithoutCancel(ctx) // the sandbox bounds a kill
	if err := p.Kill(ctx); err != nil {
		return err
	}
	_, err = p.Wait(ctx)
	return err
}

// replace kills a lost kernel and starts another, even if ctx ends.
func (k kernel) replace(ctx context.Context) error {
	if err := k.kill(context.WithoutCancel(ctx)); err != nil {
		return err
	}
	return k.relaunch(ctx)
}
