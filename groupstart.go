package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// StartGroup starts all the members' sandboxes, runs their commands in order, and returns once all are ready. The
// budget admits all of them or none. If any member fails, the error has its last output, and nothing that the call made
// is left.
//
// A member that a named group has left paused is resumed, under its spec as [Manager.Resume] takes one. Its command is
// started again unless its memory was saved.
func (m *Manager) StartGroup(ctx context.Context, spec GroupSpec) (_ *Group, err error) {
	ctx, end := m.telemetry.Begin(ctx, "start-group")
	defer end(&err)
	if err := spec.check(); err != nil {
		return nil, errs.Invalid("group", err)
	}
	g := newGroup(m, spec)
	if err := g.findEarlier(ctx); err != nil {
		return nil, err
	}
	err = g.start(ctx, func(ctx context.Context, i int, opts startOptions) (*sandbox, error) {
		own := spec.specFor(spec.Members[i])
		if !g.members[i].isNew {
			return m.resumePaused(ctx, own.Name, own, opts)
		}
		if own.Name != "" {
			own.Persistence = cmp.Or(own.Persistence, Filesystem)
		}
		opts.log, opts.previous = gate.Start{Step: gate.Create}, description.Settings{From: own.From}
		opts.priority = m.callersPriority()
		return m.start(ctx, own, opts)
	})
	if err != nil {
		return nil, err
	}
	return g, nil
}

// findEarlier notes which of the group's names exist already.
func (g *Group) findEarlier(ctx context.Context) error {
	listings, err := g.manager.List(ctx, nil)
	if err != nil {
		return err
	}
	for _, m := range g.members {
		name := g.spec.specFor(m.Member).Name
		i := slices.IndexFunc(listings, func(l Listing) bool { return name != "" && l.Name == name })
		if i >= 0 && (listings[i].Labels[GroupLabel] != g.spec.Name || listings[i].Labels[MemberLabel] != m.Name) {
			return fmt.Errorf("%w: sandbox %q is not of the group %q", ErrExists, name, g.spec.Name)
		}
		m.isNew = i < 0
	}
	return nil
}

// findNewVolumes is called just before the members lock their volumes, since somebody else may make one while the group
// builds its images or waits for the budget.
func (g *Group) findNewVolumes(ctx context.Context) {
	var names []string
	for _, m := range g.members {
		for _, mount := range m.Spec.Mounts {
			if mount.Volume != "" {
				names = append(names, mount.Volume)
			}
		}
	}
	if len(names) == 0 {
		return
	}
	volumes, err := g.manager.Volumes(ctx)
	if err != nil {
		return // any of them may have data, so none counts as new
	}
	g.newVolumes = slices.DeleteFunc(names, func(name string) bool {
		return slices.ContainsFunc(volumes, func(v VolumeInfo) bool { return v.Name == name })
	})
}

// A memberStarter starts the sandbox of member i, with opts and whatever else that kind of start needs.
type memberStarter func(ctx context.Context, i int, opts startOptions) (*sandbox, error)

// start boots all the sandboxes at once, since none runs a command yet, and then runs the commands.
func (g *Group) start(ctx context.Context, startMember memberStarter) error {
	batch := g.manager.budget.NewBatch(len(g.members), func() { g.findNewVolumes(ctx) })
	err := eachMember(ctx, g.members, func(ctx context.Context, i int, m *groupMember) error {
		s, err := startMember(ctx, i, startOptions{group: g, links: m.linksInGroup(), batch: batch})
		m.current.Store(s)
		return suggestFilesOnly(err)
	})
	if err == nil {
		close(g.assembled)
		err = eachMember(ctx, g.members, func(ctx context.Context, _ int, m *groupMember) error {
			return g.bringUp(ctx, m)
		})
	}
	for _, m := range g.members {
		if err == nil && m.command != nil && m.command.hasFailed() { // while others were starting
			err = fmt.Errorf("member %s: %w", m.Name, m.command.explain(errors.New("its command has ended")))
		}
	}
	if err != nil {
		return errors.Join(err, g.undoStart(context.WithoutCancel(ctx)))
	}
	return nil
}

// undoStart closes the members that have started, and removes the names and volumes that are new.
func (g *Group) undoStart(ctx context.Context) error {
	// Those that were resumed are to resume again from one moment.
	g.pauseRunning(ctx, slices.DeleteFunc(slices.Clone(g.members), func(m *groupMember) bool { return m.isNew }))
	var failures []error
	for _, m := range g.members {
		if m.sandbox() == nil {
			continue
		}
		if m.isNew && m.sandbox().Info().Name != "" {
			_ = m.sandbox().SetPersistence(ctx, Ephemeral, "") // it only spares a save; a name that stays is removed below
		}
		failures = append(failures, m.sandbox().Close())
		if name := g.spec.specFor(m.Member).Name; m.isNew && name != "" {
			failures = append(failures, g.manager.Remove(ctx, name))
		}
	}
	for _, name := range g.newVolumes {
		if err := g.manager.RemoveVolume(ctx, name); !errors.Is(err, ErrInUse) { // somebody else got to it first
			failures = append(failures, err)
		}
	}
	return errors.Join(slices.DeleteFunc(failures, func(err error) bool { return errors.Is(err, ErrNotFound) })...)
}

// bringUp returns once a member is ready. One that has come back with its memory is ready as it was.
func (g *Group) bringUp(ctx context.Context, m *groupMember) error {
	if !m.sandbox().hasResumedMemory {
		if err := g.startCommand(ctx, m); err != nil {
			return err
		}
	} else if err := m.rejoinCommand(ctx); err != nil {
		return err
	}
	close(m.started)
	if m.command != nil && !m.sandbox().hasResumedMemory {
		if err := m.awaitReady(ctx); err != nil {
			return m.command.explain(err)
		}
	}
	close(m.ready)
	return nil
}

// startCommand prepares a member, waits for those that it follows, and starts its command.
func (g *Group) startCommand(ctx context.Context, m *groupMember) error {
	if m.isNew && m.Prepare != nil {
		if err := m.Prepare(ctx, m.sandbox()); err != nil {
			return err
		}
	}
	for _, other := range g.members {
		event := other.started
		if slices.Contains(m.Needs, other.Name) {
			event = other.ready
		} else if !slices.Contains(m.After, other.Name) {
			continue
		}
		select {
		case <-event:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	cmd := m.Cmd
	if len(cmd.Args) == 0 {
		cmd.Args = m.sandbox().Info().Startup.Args(m.Args...)
	}
	if len(cmd.Args) == 0 {
		return nil
	}
	c := &memberCommand{ended: make(chan struct{})}
	cmd.Label, cmd.Stdout, cmd.Stderr = m.label(), c.tee(cmd.Stdout), c.tee(cmd.Stderr)
	p, err := m.sandbox().Start(ctx, cmd)
	if err == nil {
		m.command = c.follow(p)
	}
	return err
}

func (m *groupMember) label() string { return cmp.Or(m.Cmd.Label, "the member's command") }

// rejoinCommand follows a command that has come back with the memory, if it still runs.
func (m *groupMember) rejoinCommand(ctx context.Context) error {
	running, err := m.sandbox().Processes(ctx)
	i := slices.IndexFunc(running, func(p ProcessInfo) bool { return p.Label == m.label() && p.Exit == nil })
	if i < 0 {
		return err
	}
	c := &memberCommand{ended: make(chan struct{})}
	opts := AttachOptions{Offset: running[i].Offset, Stdout: c.tee(m.Cmd.Stdout), Stderr: c.tee(m.Cmd.Stderr)}
	p, err := m.sandbox().Attach(ctx, running[i].ID, opts)
	if err == nil {
		m.command = c.follow(p)
	}
	return err
}

// awaitReady waits for a member whose command has just started.
func (m *groupMember) awaitReady(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	checked := make(chan error, 1)
	if !m.RunsOnce {
		go func() { checked <- m.awaitChecks(ctx) }()
	}
	select {
	case err := <-checked:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-m.command.ended:
	}
	if m.command.hasFailed() {
		return errors.New("its command has ended")
	}
	if m.RunsOnce {
		return nil
	}
	return <-checked // a command may leave a daemon behind
}

func (m *groupMember) awaitChecks(ctx context.Context) error {
	if m.Port != 0 {
		if err := m.sandbox().WaitForPort(ctx, m.Port); err != nil {
			return err
		}
	}
	health := *cmp.Or(m.Health, new(m.sandbox().Info().Startup.Health))
	if len(health.Args) == 0 {
		return nil
	}
	return m.sandbox().awaitHealth(ctx, health)
}

// maxLastOutput is how much of a member's output an error shows.
const maxLastOutput = 2 << 10

// A memberCommand is a member's command, with the end of its output.
type memberCommand struct {
	process *Process
	// ended is closed once result and err are set.
	ended  chan struct{}
	result Result
	err    error

	mu   sync.Mutex // guards last
	last []byte
}

func (c *memberCommand) follow(p *Process) *memberCommand {
	c.process = p
	go func() {
		defer close(c.ended)
		result, err := p.view.Await()
		c.result, c.err = Result(result), err
	}()
	return c
}

// tee returns a writer to c and to w, which may be nil.
func (c *memberCommand) tee(w io.Writer) io.Writer {
	if w == nil {
		return c
	}
	return io.MultiWriter(c, w)
}

func (c *memberCommand) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.last = append(c.last, p[max(0, len(p)-maxLastOutput):]...)
	c.last = c.last[max(0, len(c.last)-maxLastOutput):]
	return len(p), nil
}

func (c *memberCommand) hasFailed() bool {
	select {
	case <-c.ended:
		return c.err != nil || c.result.ExitCode != 0
	default:
		return false
	}
}

// explain adds the command's status and last output to err.
func (c *memberCommand) explain(err error) error {
	if c.hasFailed() {
		err = fmt.Errorf("%w: %w", err, cmp.Or(c.err, fmt.Errorf("exit status %d", c.result.ExitCode)))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	var lines strings.Builder
	for line := range strings.Lines(string(c.last)) {
		lines.WriteString("\n  " + printable.Line(strings.TrimRight(line, "\r\n")))
	}
	return fmt.Errorf("%w; its last output:%s", err, cmp.Or(lines.String(), " none"))
}
