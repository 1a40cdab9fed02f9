package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/snapshot"
)

// withConnection calls work with a connection to a running sandbox. Signals are for work to pass on.
func withConnection(ctx context.Context, name string, work func(*sandbox.Connection, *caughtSignals) error) error {
	connecting, signals := catchSignals(ctx)
	providers, err := new(clusterFlags).providers(nil)
	if err != nil {
		return err
	}
	cfg, err := managerConfig(connecting, providers)
	if err != nil {
		return err
	}
	cfg.CollectInterval = -1 // that is the owner's work, and would only hold the user up
	m, err := sandbox.Open(connecting, cfg)
	if err != nil {
		return err
	}
	defer m.Close()
	conn, err := m.Connect(connecting, name)
	if errors.Is(err, sandbox.ErrNotRunning) {
		return fmt.Errorf("%w; start it with `sandbox run -d --name %s -- sleep infinity`", err, name)
	}
	if err != nil {
		return err
	}
	defer conn.Close()
	return work(conn, signals)
}

// borrowed is what a connection and a sandbox have in common.
type borrowed interface {
	sandbox.Guest
	Snapshot(context.Context, sandbox.SnapshotOptions) (snapshot.ID, error)
}

// borrow calls work with a sandbox in any state, and leaves it in that state. One that has no owner is resumed for
// that, with no network.
func borrow(ctx context.Context, m *sandbox.Manager, name string, work func(borrowed) error) error {
	conn, err := m.Connect(ctx, name)
	if err == nil {
		defer conn.Close()
		return work(conn)
	}
	// With shared names, only a resume finds one that another machine has saved.
	if !errors.Is(err, sandbox.ErrNotRunning) && !errors.Is(err, sandbox.ErrNotFound) {
		return err
	}
	before, _ := findListing(ctx, m, name) // if there is none, the resume says so
	sb, err := m.Resume(ctx, cmp.Or(before.Name, name), sandbox.Spec{})
	if err != nil {
		return err
	}
	tellLosses(sb.Info().Losses)
	err = work(sb)
	if sb.Info().ID == before.ID {
		return errors.Join(err, sb.Detach(context.WithoutCancel(ctx)))
	}
	return errors.Join(err, sb.Close())
}

// findListing returns the sandbox with a name or an id.
func findListing(ctx context.Context, m *sandbox.Manager, name string) (sandbox.Listing, error) {
	all, err := m.List(ctx, nil)
	if err != nil {
		return sandbox.Listing{}, err
	}
	for _, l := range all {
		if name != "" && (l.Name == name || l.ID == name) {
			return l, nil
		}
	}
	return sandbox.Listing{}, fmt.Errorf("%w: sandbox %.80q", sandbox.ErrNotFound, name)
}

// mainCommand returns the running command of the newest `sandbox run`, or else the oldest that runs at all.
func mainCommand(ctx context.Context, guest sandbox.Guest) (_ sandbox.ProcessInfo, isOfRun bool, _ error) {
	all, err := guest.Processes(ctx)
	if err != nil {
		return sandbox.ProcessInfo{}, false, err
	}
	running := slices.DeleteFunc(all, func(p sandbox.ProcessInfo) bool { return p.Exit != nil })
	for _, p := range slices.Backward(running) {
		if p.Label == mainLabel || p.Label == recordedLabel {
			return p, true, nil
		}
	}
	if len(running) == 0 {
		return sandbox.ProcessInfo{}, false, fmt.Errorf("%w: no command is running in the sandbox", sandbox.ErrNoProcess)
	}
	return running[0], false, nil
}

// chooseCommand returns the command with an id, or the main one if id is zero.
func chooseCommand(ctx context.Context, guest sandbox.Guest, id uint64) (sandbox.ProcessInfo, error) {
	if id == 0 {
		p, _, err := mainCommand(ctx, guest)
		return p, err
	}
	all, err := guest.Processes(ctx)
	for _, p := range all {
		if p.ID == sandbox.ProcessID(id) {
			return p, nil
		}
	}
	return sandbox.ProcessInfo{}, cmp.Or(err, fmt.Errorf("%w: command %d", sandbox.ErrNoProcess, id))
}

// registerCommandChoice adds the flag whose value chooseCommand takes.
func registerCommandChoice(flags *pflag.FlagSet, id *uint64) {
	flags.Uint64Var(id, "command", 0, "choose the command with this `ID`, which ps NAME shows, and not the main one")
}
