package build

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/store/built"
	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/internal/text/redact"
)

// maxOutput is how much of the end of its output a [StepError] has.
const maxOutput = 16 << 10

// A command is a RUN. All its fields are part of the step's key.
type command struct {
	Args      []string
	Env       map[string]string
	User, Dir string
	// Script, if set, is a here-document that has its own interpreter. It is run from scriptPath.
	Script  string
	Offline bool
	Mounts  []mount
}

// scriptPath is where a step's script lies. Like a mount, it is in no layer.
const scriptPath = "/.sandbox-script"

// run obeys RUN.
func (j *job) run(ctx context.Context, parsed *instructions.RunCommand) (built.Step, error) {
	network := instructions.GetNetwork(parsed)
	switch {
	case network == instructions.NetworkHost:
		return built.Step{}, unsupported("--network=host, since a step reaches only what its policy allows")
	case instructions.GetSecurity(parsed) == instructions.SecurityInsecure:
		return built.Step{}, unsupported("--security=insecure")
	case len(instructions.GetDevices(parsed)) > 0:
		return built.Step{}, unsupported("--device")
	}
	config := j.stage.image.Config
	c := command{
		Env: j.stage.variables(), User: config.User, Dir: config.WorkingDir, Offline: network == instructions.NetworkNone,
	}
	c.Args, c.Script = j.stage.argsOf(parsed.ShellDependantCmdLine)
	if len(c.Args) == 0 {
		return built.Step{}, fmt.Errorf("%w: there is no command", sandbox.ErrInvalid)
	}
	var selections []selection
	for _, written := range instructions.GetMounts(parsed) {
		m, err := j.newMount(written)
		if err != nil {
			return built.Step{}, err
		}
		isSameCache := func(other mount) bool { return other.Type == m.Type && other.volume() == m.volume() }
		if m.Type == instructions.MountTypeCache && slices.ContainsFunc(c.Mounts, isSameCache) {
			return built.Step{}, unsupported("two mounts of the cache %.80q in one step", m.ID)
		}
		c.Mounts = append(c.Mounts, m)
		if m.Type == instructions.MountTypeBind && m.From == "" {
			selections = append(selections, m.selectFrom(j.context))
		}
	}
	produce := func() (built.Step, error) { return j.execute(ctx, c) }
	if len(selections) == 0 {
		return j.cached(j.key(c), produce)
	}
	return j.cachedByContext(ctx, c, selections, produce)
}

// argsOf returns the arguments of a RUN, and the script that they run if there is one.
func (s *stage) argsOf(line instructions.ShellDependantCmdLine) (args []string, script string) {
	if len(line.Files) == 0 || !line.PrependShell {
		return s.withShell(line), ""
	}
	if heredoc, _ := parser.ParseHeredoc(line.CmdLine[0]); heredoc == nil || len(line.Files) > 1 {
		// The shell reads them itself.
		parts := []string{line.CmdLine[0]}
		for _, file := range line.Files {
			parts = append(parts, file.Data+file.Name)
		}
		line.CmdLine = []string{strings.Join(parts, "\n")}
		return s.withShell(line), ""
	}
	text := line.Files[0].Data
	if line.Files[0].Chomp {
		text = parser.ChompHeredocContent(text)
	}
	if strings.HasPrefix(text, "#!") {
		return []string{scriptPath}, text
	}
	line.CmdLine = []string{text}
	return s.withShell(line), ""
}

// stepSpec returns the part of the options' spec that a step's sandbox has.
func (b *builder) stepSpec() sandbox.Spec {
	given := b.opts.Spec
	return sandbox.Spec{
		Isolation: given.Isolation, Provider: given.Provider, Require: slices.Clone(given.Require),
		Limits: given.Limits, GPUs: given.GPUs, Labels: given.Labels,
		Egress: given.Egress, AllowNewPrivileges: given.AllowNewPrivileges,
	}
}

// createInTurn creates a sandbox once no other build has one of its cache mounts. It waits for as long as a step may
// take.
func (b *builder) createInTurn(ctx context.Context, spec sandbox.Spec) (sandbox.Sandbox, error) {
	for began := time.Now(); ; {
		sb, err := b.manager.Create(ctx, spec)
		isLate := b.opts.Spec.Lifetime > 0 && time.Since(began) > b.opts.Spec.Lifetime
		if !errors.Is(err, sandbox.ErrInUse) || isLate || !wake.Sleep(ctx, 200*time.Millisecond) {
			return sb, err
		}
	}
}

// inSandbox calls work with a new sandbox over an image. An error of work's gains the sandbox's denials.
func (j *job) inSandbox(
	ctx context.Context, img draftImage, spec sandbox.Spec, work func(sandbox.Sandbox) error,
) error {
	ref, release, err := j.lend(img)
	if err != nil {
		return err
	}
	defer release()
	spec.Image = ref.String()
	sb, err := j.createInTurn(ctx, spec)
	if err != nil {
		return err
	}
	j.step.Log = sb.Info().Log
	workErr := work(sb)
	closeErr := sb.Close()
	if workErr == nil {
		return closeErr
	}
	failure, ok := errors.AsType[*StepError](workErr)
	if !ok {
		failure = &StepError{Err: workErr}
	}
	failure.Log = j.step.Log
	failure.Denied = slices.DeleteFunc(j.host.GateOf(sb).Denials(), func(denial egress.Event) bool {
		return redact.New(j.secretValues...).InAnyCase(denial.Host)
	})
	return failure
}

// execute runs a command, and returns its changes as a layer.
func (j *job) execute(ctx context.Context, c command) (result built.Step, _ error) {
	img, temporary, err := j.withMountLayer(ctx, c)
	if err != nil {
		return result, err
	}
	spec := j.stepSpec()
	spec.User = c.User // so that an engine with only root is refused
	if c.Offline {
		spec.Egress = egress.Policy{}
	}
	for _, m := range c.Mounts {
		if m.Type == instructions.MountTypeCache {
			spec.Mounts = append(spec.Mounts, sandbox.Mount{Path: m.Target, Volume: m.volume()})
		}
	}
	err = j.inSandbox(ctx, img, spec, func(sb sandbox.Sandbox) error {
		cmd := sandbox.Cmd{Args: c.Args, Env: maps.Clone(c.Env), Timeout: j.opts.Spec.Lifetime}
		if err := j.prepareMounts(ctx, sb, c.Mounts, &cmd); err != nil {
			return err
		}
		if err := j.runCommand(ctx, sb, cmd); err != nil {
			return err
		}
		id, err := sb.Snapshot(ctx, sandbox.SnapshotOptions{})
		if err != nil {
			return err
		}
		result, err = j.layerFromSnapshot(ctx, id, temporary)
		return errors.Join(err, j.manager.RemoveSnapshot(context.WithoutCancel(ctx), id))
	})
	return result, err
}

// runCommand runs a step's command, which must succeed.
func (j *job) runCommand(ctx context.Context, sb sandbox.Sandbox, cmd sandbox.Cmd) error {
	output := &tail{next: j.opts.Output}
	masked, flush := j.masking(output)
	running := cmd
	running.Stdout, running.Stderr = masked, masked
	result, err := sb.Exec(ctx, running)
	flush()
	switch {
	case err != nil:
	case result.TimedOut:
		err = fmt.Errorf("it was killed after %v", cmd.Timeout)
	case result.OutOfMemory:
		err = fmt.Errorf("it was killed: %w; raise the memory limit", sandbox.ErrOutOfMemory)
	case result.ExitCode != 0:
		err = fmt.Errorf("it exited with status %d", result.ExitCode)
	default:
		return nil
	}
	if j.opts.OnFailure != nil && ctx.Err() == nil && sb.Err() == nil {
		j.opts.OnFailure(ctx, sb, cmd)
	}
	return &StepError{Err: err, ExitCode: result.ExitCode, Output: output.bytes()}
}

// masking returns a writer to w that masks the step's late secrets. flush must be called after the last write.
func (j *job) masking(w io.Writer) (_ io.Writer, flush func()) {
	if len(j.secretValues) == 0 {
		return w, func() {}
	}
	from, to := io.Pipe()
	var copying sync.WaitGroup
	copying.Go(func() {
		_, err := io.Copy(w, redact.New(j.secretValues...).Reader(from, redact.Lines))
		from.CloseWithError(err)
	})
	return to, func() {
		to.Close()
		copying.Wait()
	}
}

// A tail passes on what it is given, and keeps the end of that.
type tail struct {
	next io.Writer

	mu   sync.Mutex
	kept []byte
}

func (t *tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	t.kept = append(t.kept, p...)
	if excess := len(t.kept) - maxOutput; excess > 0 {
		t.kept = slices.Delete(t.kept, 0, excess)
	}
	t.mu.Unlock()
	if t.next == nil {
		return len(p), nil
	}
	return t.next.Write(p)
}

func (t *tail) bytes() []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.kept)
}
