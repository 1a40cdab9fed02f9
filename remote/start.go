package remote

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

// start returns once the sandbox runs. After a failure the caller ends the session.
func (i *instance) start(ctx context.Context, cfg provider.Config) error {
	if err := i.do(ctx, via.CallCreate, i.id); err != nil {
		return err
	}
	args, err := i.prepare(ctx, cfg)
	if err != nil {
		return err
	}
	events, err := i.Begin(ctx, via.CallRun, args)
	if err != nil {
		return err
	}
	if err := i.awaitStart(ctx, events, cfg); err != nil {
		events.Close()
		return withNearPath(err, args.Image, cfg.Image)
	}
	go i.follow(events, cfg)
	return nil
}

// prepare puts on the far side all that cfg refers to, and returns cfg with the far side's paths.
func (i *instance) prepare(ctx context.Context, cfg provider.Config) (args via.Run, err error) {
	args = via.Run{
		ImageID: cfg.ImageID, Pull: cfg.Pull, Env: cfg.Env, User: cfg.User, Dir: cfg.Dir,
		Limits: cfg.Limits, GPUs: cfg.GPUs, AllowNewPrivileges: cfg.AllowNewPrivileges, Containers: cfg.Containers,
		KeepsRoot: cfg.KeepsRoot, FirstMounts: cfg.FirstMounts, Observes: cfg.Observe != nil,
	}
	if args.Image, err = i.sendImage(ctx, cfg); err != nil {
		return args, err
	}
	if cfg.BaseSource != nil {
		if args.Base, err = i.sendLayer(ctx, cfg.BaseID, cfg.BaseSource); err != nil {
			return args, err
		}
	}
	if cfg.Resume != nil {
		args.Resume, err = i.prepareResume(ctx, *cfg.Resume)
	}
	return args, err
}

func (i *instance) prepareResume(ctx context.Context, from provider.Resume) (*via.Resume, error) {
	resume := &via.Resume{Needs: from.Needs, State: from.State, Shared: from.Shared}
	for _, m := range from.Mounts {
		path, err := i.sendLayer(ctx, m.SourceID, m.Source)
		if err != nil {
			return nil, err
		}
		resume.Mounts = append(resume.Mounts, via.Mount{Tree: path, Guest: m.Guest})
	}
	return resume, i.put(ctx, via.CallPutMemory, func(c wire.Call) error { return via.SendMemory(ctx, c, from.Dir) })
}

// put makes a call that has no arguments and no result, but whose request is followed by what send sends.
func (i *instance) put(ctx context.Context, name string, send func(wire.Call) error) error {
	return i.inCall(ctx, name, via.None{}, func(c wire.Call) error {
		// A far side that stops early has left its reason in the stream.
		if err := send(c); err != nil && !errors.Is(err, mux.ErrReset) {
			return err
		}
		return c.Recv(ctx, &via.None{})
	})
}

// awaitStart serves the far engine until it says that the sandbox has started.
func (i *instance) awaitStart(ctx context.Context, events wire.Call, cfg provider.Config) error {
	for {
		var event via.Event
		if err := events.Recv(ctx, &event); err != nil {
			return err
		}
		switch {
		case event.Started != nil:
			i.info = *event.Started
			for n, caveat := range i.info.Caveats {
				i.info.Caveats[n] = printable.Line(caveat)
			}
			return nil
		case event.Progress != nil:
			p := *event.Progress
			p.Image, p.Action, p.Item = cfg.Image, printable.Line(p.Action), printable.Line(p.Item)
			cfg.Progress(p)
		case event.Sighting != nil && cfg.Observe != nil:
			cfg.Observe(*event.Sighting)
		case event.WantsDisk && cfg.Resume != nil:
			if err := i.sendDisk(ctx, *cfg.Resume); err != nil {
				return err
			}
		}
	}
}

func (i *instance) sendDisk(ctx context.Context, from provider.Resume) error {
	defer os.Remove(i.diskPath())
	if err := from.WriteDisk(ctx, i.diskPath()); err != nil {
		return err
	}
	return i.put(ctx, via.CallPutDisk, func(c wire.Call) error { return via.SendDisk(ctx, c, i.diskPath()) })
}

// diskPath is where a checkpoint's disk waits on its way to or from the far side.
func (i *instance) diskPath() string { return filepath.Join(i.dirs.Work, "disk") }

// follow passes on the far engine's sightings, and marks the sandbox's end.
func (i *instance) follow(events wire.Call, cfg provider.Config) {
	defer close(i.done)
	defer events.Close()
	for {
		var event via.Event
		if err := events.Recv(context.Background(), &event); err != nil {
			i.err = err
			if !errors.Is(err, provider.ErrDead) {
				i.err = fmt.Errorf("%w: %w", provider.ErrDead, err)
			}
			return
		}
		if event.Sighting != nil && cfg.Observe != nil {
			cfg.Observe(*event.Sighting)
		}
	}
}
