package interpreter

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"regexp"
	"strings"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/text/printable"
)

const (
	// labelPrefix marks a process as a kernel. Its settings follow.
	labelPrefix = "interpreter:"
	// kernelVersion covers the label, the requests and the frames. A memory snapshot keeps its
	// kernels, so the host must speak every version from 1.
	kernelVersion = 1
	// reseedSignal is SIGURG, which few programs use, and which kills none that has no handler yet.
	reseedSignal sandbox.Signal = 23
	// launchTimeout is for a kernel that neither answers nor exits.
	launchTimeout = 2 * time.Minute
	maxEnv        = 64 << 10
)

var validID = regexp.MustCompile(`^[A-Za-z0-9._-]{1,128}$`)

// settings are all that it takes to start a kernel again. They are kept in its label,
// so they go wherever the guest's memory does.
type settings struct {
	// Version and the id keep their names in every version.
	Version int `json:"v"`
	Info
	User string            `json:"user,omitzero"`
	Env  map[string]string `json:"env,omitempty"`
}

func (s settings) check() error {
	if _, ok := runtimes[s.Language]; !ok {
		return fmt.Errorf("%w: the language %.40q; use %s or %s", errors.ErrUnsupported, s.Language, Python, JavaScript)
	}
	if !validID.MatchString(s.ID) {
		return fmt.Errorf("%w name %.140q: use up to 128 letters, digits, dots, dashes and underscores", sandbox.ErrInvalid, s.ID)
	}
	return checkEnv(s.Env)
}

// parseLabel takes what it can from a later version's, so that the context keeps its name.
func parseLabel(label string) (s settings, isKernel bool) {
	text, ok := strings.CutPrefix(label, labelPrefix)
	if !ok {
		return s, false
	}
	err := json.Unmarshal([]byte(text), &s)
	if s.Version > kernelVersion {
		return s, validID.MatchString(s.ID)
	}
	return s, err == nil && s.Version >= 1 && s.check() == nil
}

func (s settings) checkVersion() error {
	if s.Version > kernelVersion {
		return fmt.Errorf("%w: its kernel has version %d, and this release speaks up to %d; upgrade", errors.ErrUnsupported, s.Version, kernelVersion)
	}
	return nil
}

func checkEnv(env map[string]string) error {
	size := 0
	for name, value := range env {
		if name == "" || strings.Contains(name, "=") || !isText(name) || !isText(value) {
			return fmt.Errorf("%w variable %.80q: it needs a name without \"=\", and UTF-8 without NUL", sandbox.ErrInvalid, name)
		}
		size += len(name) + len(value)
	}
	if size > maxEnv {
		return fmt.Errorf("%w: the variables have %d bytes, and may have %d", sandbox.ErrLimit, size, maxEnv)
	}
	return nil
}

// A kernel is a context's process. It may have exited, with nobody there to hear.
type kernel struct {
	settings
	sb      sandbox.Sandbox
	process sandbox.ProcessID
}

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

func findKernel(ctx context.Context, sb sandbox.Sandbox, id string) (kernel, error) {
	kernels, err := listKernels(ctx, sb)
	k, ok := kernels[id]
	if err == nil && !ok {
		err = sandbox.ErrNotFound
	}
	return k, cmp.Or(err, k.checkVersion())
}

// launch returns once the kernel answers, and otherwise leaves nothing running.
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
	t := newTalk(s.Language)
	var complaint strings.Builder
	t.stderr.onEarlyText = func(text []byte) { complaint.Write(text[:min(len(text), 2048-complaint.Len())]) }
	p, err := sb.Start(ctx, sandbox.Cmd{
		Args: runtimes[s.Language].args, Env: env, Dir: s.Dir, User: s.User, Label: labelPrefix + string(label),
		OpenStdin: true, Stdout: tap{t, t.stdout}, Stderr: tap{t, t.stderr}, OnRestore: reseedSignal,
	})
	if err != nil {
		return err
	}
	t.begin(ctx, p)
	err = t.await(ctx, t.isReady)
	t.end()
	if err == nil {
		return nil
	}
	if complaint.Len() > 0 {
		err = fmt.Errorf("%w: %s", err, printable.Line(complaint.String()))
	}
	k := kernel{s, sb, p.ID()}
	return errors.Join(fmt.Errorf("%s did not start: %w", s.Language, err), k.kill(context.WithoutCancel(ctx)))
}

// relaunch outlasts ctx, since a context without a kernel is gone.
func (k kernel) relaunch(ctx context.Context) error {
	return launch(context.WithoutCancel(ctx), k.sb, k.settings)
}

// attach passes over the output so far.
func (k kernel) attach(ctx context.Context, stdout, stderr io.Writer) (*sandbox.Process, error) {
	return k.sb.Attach(ctx, k.process, sandbox.AttachOptions{Stdout: stdout, Stderr: stderr, Offset: math.MaxInt64})
}

// kill also waits, which takes the kernel off the list of processes.
func (k kernel) kill(ctx context.Context) error {
	attaching, cancel := context.WithTimeout(ctx, launchTimeout) // ctx may never end, nor the guest answer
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
