package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/sys/localsock"
	"github.com/sandbox/sandbox/internal/visit"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

// ErrNotRunning is a connection to a sandbox that is paused, or has no owner.
var ErrNotRunning = errors.New("sandbox: not running")

// A Connection uses a running sandbox through the process that owns it. Each action passes that process's
// [Config.Decide], and is in the sandbox's log. It differs from the owner's [Sandbox] in three ways: [Cmd.Secrets] are
// refused, a command that it attaches to stays listed for the owner, and Info is as it was at the start.
//
// It ends when the sandbox ends or changes its owner, and Err then says why.
type Connection struct {
	Guest
	visitor *visitor
}

// A visitor is the [Guest] of a Connection. Its instance is the sandbox's owner.
type visitor struct {
	guest
	client *wire.Client
	info   []byte
}

// Connect returns a connection to the running sandbox with that name or id, which any process of this user may own,
// unless that has set [Config.NoConnect]. It must be closed. The context bounds the connecting only.
func (m *Manager) Connect(ctx context.Context, name string) (_ *Connection, err error) {
	ctx, end := m.telemetry.Begin(ctx, "connect")
	defer end(&err)
	found, err := m.findOwned(ctx, name)
	if err != nil {
		return nil, err
	}
	conn, err := localsock.Dial(ctx, filepath.Join(m.stateDir.DirOf(found.ID), visit.Socket))
	if err != nil {
		const format = "%w: the owner of sandbox %q, process %d, takes no connections: %w"
		return nil, cmp.Or(ctx.Err(), fmt.Errorf(format, ErrRefused, name, found.PID, errors.Unwrap(err)))
	}
	v, err := m.visit(ctx, conn)
	if err != nil {
		return nil, fmt.Errorf("connect to sandbox %q: %w", name, err)
	}
	return &Connection{v, v}, nil
}

// findOwned returns the sandbox with a name or an id. It fails unless that has an owner.
func (m *Manager) findOwned(ctx context.Context, name string) (found description.Listing, _ error) {
	err := m.whileOpen(ctx, func(ctx context.Context) (err error) {
		found, err = m.space.Find(ctx, name)
		return err
	})
	switch {
	case err != nil:
		return found, err
	case found.State == description.Detached:
		return found, fmt.Errorf("%w under an owner: sandbox %q takes no commands until it is resumed", ErrNotRunning, name)
	case found.State != description.Running && found.State != description.Held:
		return found, fmt.Errorf("%w: sandbox %q is %s", ErrNotRunning, name, found.State)
	}
	return found, nil
}

// visit greets the owner at the other end of conn, which it then owns.
func (c *core) visit(ctx context.Context, conn net.Conn) (*visitor, error) {
	session, version, err := mux.Connect(ctx, conn, wire.Version, nil)
	if err != nil {
		return nil, err
	}
	v := &visitor{guest: guest{core: c}}
	v.life = lifecycle.New(lifecycle.Running, lifecycle.Options{KillGrace: 2 * c.cfg.KillGrace}) // the owner acts first
	v.client = &wire.Client{Session: session, Kinds: visit.Kinds, Lost: func() error {
		<-v.life.Context().Done()
		return v.life.Err()
	}}
	go v.awaitEnd()
	var info Info
	if err := v.fetchInfo(ctx, version, &info); err != nil {
		v.life.End(err)
		return nil, err
	}
	v.description = description.NewCurrent(description.Sandbox{ID: info.ID, Actual: description.Actual{
		Provider: info.Provider, Capabilities: info.Capabilities, Guest: provider.Info{Dir: info.Dir, Startup: info.Startup},
	}})
	v.gate = gate.New(gate.Options{}, v.life, v.description, gate.Carryover{}) // the owner's gate decides
	v.instance = visit.NewInstance(v.client, v.life)
	return v, nil
}

func (v *visitor) fetchInfo(ctx context.Context, version uint16, info *Info) error {
	if err := wire.CheckVersion(version); err != nil {
		return err
	}
	if err := v.client.Ask(ctx, visit.Info, nil, &v.info); err != nil {
		return err
	}
	return json.Unmarshal(v.info, info)
}

// awaitEnd ends the connection, with the sandbox's own cause if the owner tells that.
func (v *visitor) awaitEnd() {
	session := v.client.Session
	// This client has no Lost that waits, since the wait would be for this very call.
	client := &wire.Client{Session: session, Kinds: visit.Kinds, Lost: func() error {
		return errs.Wrap(ErrDead, errors.New("the sandbox's owner has gone"))
	}}
	v.life.End(client.Ask(v.life.Context(), visit.Wait, nil, new(struct{})))
	session.Close()
	v.life.Release(nil)
}

func (v *visitor) Info() (info Info) {
	_ = json.Unmarshal(v.info, &info) // fetchInfo has decoded it
	return info
}

// Snapshot is as on a [Sandbox].
func (c *Connection) Snapshot(ctx context.Context, opts SnapshotOptions) (id snapshot.ID, _ error) {
	asked := visit.SnapshotOptions{
		Dir: opts.Dir, Exclude: opts.Exclude, Memory: opts.Memory, EvenIfMarked: opts.EvenIfMarked, Labels: opts.Labels,
	}
	err := c.visitor.client.Ask(ctx, visit.Snapshot, asked, &id)
	return id, err
}

// Usage is as on a [Sandbox].
func (c *Connection) Usage(ctx context.Context) (usage Usage, _ error) {
	err := c.visitor.client.Ask(ctx, visit.Usage, nil, &usage)
	return usage, err
}

// Close ends the connection. The sandbox and its commands run on.
func (c *Connection) Close() error {
	c.visitor.life.End(errs.Wrap(ErrClosed, errors.New("the connection is closed")))
	return c.visitor.life.Wait()
}

// Stop ends the sandbox with that name or id as [Sandbox.Close] does, whichever process owns it, or if none does. Its
// owner sees [ErrStopped]. It is not an error if the sandbox is paused.
func (m *Manager) Stop(ctx context.Context, name string) error {
	err := m.stopOwned(ctx, name)
	if errors.Is(err, ErrNotRunning) || errors.Is(err, ErrDetached) {
		return m.whileOpen(ctx, func(ctx context.Context) error { return m.stopUnowned(ctx, name) })
	}
	return err
}

func (m *Manager) stopOwned(ctx context.Context, name string) error {
	conn, err := m.Connect(ctx, name)
	if err != nil {
		return err
	}
	defer conn.Close()
	return conn.visitor.client.Ask(ctx, visit.Stop, nil, new(struct{}))
}

// stopUnowned saves a sandbox that has no owner. It adopts one that still runs, which alone can save its memory.
func (m *Manager) stopUnowned(ctx context.Context, name string) error {
	found, err := m.space.Find(ctx, name)
	if err != nil || found.State == description.Paused {
		return err
	}
	if found.Name == "" {
		m.store.Recover(ctx)
		return ctx.Err()
	}
	s, adoptErr := m.adopt(ctx, found.Name, Spec{})
	if s != nil {
		return s.Close()
	}
	if adoptErr != nil { // as under another ceiling
		if _, err := m.adopt(ctx, found.Name, Spec{FilesOnly: true}); err != nil {
			return errors.Join(adoptErr, err)
		}
	}
	paused, err := m.space.OpenPaused(ctx, found.Name) // which saves the files
	if err != nil {
		return err
	}
	paused.Close()
	return nil
}
