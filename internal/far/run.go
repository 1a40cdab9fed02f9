package far

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/sys/relay"
	"github.com/sandbox/sandbox/provider"
)

// run serves [via.CallRun]: it starts the sandbox, and reports on it until it has ended.
func (s *held) run(ctx context.Context, c wire.Call) error {
	var args via.Run
	if err := c.Recv(ctx, &args); err != nil {
		return err
	}
	var sending sync.Mutex // keeps the parts of two events apart
	report := func(event via.Event) {
		sending.Lock()
		defer sending.Unlock()
		_ = c.Send(ctx, event) // an error means that the near side has stopped listening
	}
	if err := s.whileHeld(ctx, func(ctx context.Context) error { return s.start(ctx, args, report) }); err != nil {
		return err
	}
	report(via.Event{Started: new(s.instance.Info())})
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-s.instance.Done():
	}
	cause := s.instance.Err()
	if s.isReleased() {
		cause = s.whyReleased()
	}
	return errors.Join(cause, s.instance.Close()) // Close delivers the last sightings
}

func (s *held) start(ctx context.Context, args via.Run, report func(via.Event)) error {
	if s.instance != nil {
		return errors.New("the sandbox has started already")
	}
	cfg := provider.Config{
		ID: s.lease.ID, Dirs: s.lease.Dirs, KeepMark: layersNote.Path(s.lease),
		Image: args.Image, Pull: args.Pull, ImageID: args.ImageID, Base: args.Base,
		KeepsRoot: args.KeepsRoot, FirstMounts: args.FirstMounts,
		Env: args.Env, User: args.User, Dir: args.Dir,
		Limits: args.Limits, GPUs: args.GPUs, AllowNewPrivileges: args.AllowNewPrivileges, Containers: args.Containers,
		Progress: func(p provider.Progress) { report(via.Event{Progress: &p}) },
	}
	if args.Observes {
		cfg.Observe = func(seen provider.Sighting) { report(via.Event{Sighting: &seen}) }
	}
	layers := 1
	if args.Resume != nil {
		cfg.Resume = s.resumeOf(*args.Resume, report)
		layers += len(cfg.Resume.Mounts)
	}
	instance, err := s.engine.Start(ctx, cfg)
	if err != nil {
		return err
	}
	s.instance = instance
	s.hasDiskLimit = args.Limits.Disk > 0
	close(s.started)

	switch {
	case args.Resume == nil:
		err = s.restoreOwners(ctx, args.Base, "/")
	case !args.Resume.Shared: // the engine has read the image, and does not map it
		err = hostfs.RemoveAll(cfg.Resume.Dir)
	}
	if err != nil {
		return err
	}
	return s.noteLayers(layers)
}

// noteLayers makes durable all that a salvage needs.
func (s *held) noteLayers(count int) error {
	// Syncs that wait together share the filesystem's commits.
	var writes errgroup.Group
	writes.Go(func() error { return layersNote.WriteDurably(s.lease, count) })
	writes.Go(s.lease.Sync)
	return writes.Wait()
}

// serveRunning serves a call to a sandbox that has started.
func (s *held) serveRunning(ctx context.Context, name string, c wire.Call) error {
	switch name {
	case via.CallUpload:
		return acknowledge(ctx, c, func(u via.Upload) error { return s.upload(ctx, u, s.chunks(ctx, c)) })
	case via.CallEgress:
		return acknowledge(ctx, c, func(e via.Egress) error { return s.openEgress(ctx, e, c.Host()) })
	case via.CallMeasure:
		return wire.Answer(ctx, c, func(via.None) (provider.Usage, error) { return s.measure(ctx) })
	}
	s.changing.Lock()
	defer s.changing.Unlock()
	saver, err := as[provider.Saver](s.instance)
	if err := cmp.Or(ctx.Err(), err); err != nil {
		return err
	}
	return s.serveChange(ctx, name, c, saver)
}

// serveChange serves a call that runs by itself.
func (s *held) serveChange(ctx context.Context, name string, c wire.Call, saver provider.Saver) error {
	switch name {
	case via.CallResize:
		return acknowledge(ctx, c, func(limits provider.Limits) error { return s.resize(ctx, limits) })
	case via.CallCheckpoint:
		return acknowledge(ctx, c, func(via.None) error { return s.checkpoint(ctx, c) })
	case via.CallMount:
		return acknowledge(ctx, c, func(m via.Mount) error { return s.mount(ctx, saver, m) })
	case via.CallFreeze:
		return acknowledge(ctx, c, func(via.None) error { return saver.Freeze(ctx) })
	case via.CallThaw:
		return acknowledge(ctx, c, func(via.None) error { return saver.Thaw(ctx) })
	case via.CallChanges:
		return sendChanges(ctx, c, saver.Changes)
	case via.CallWalk:
		var walk wire.Walk
		if err := c.Recv(ctx, &walk); err != nil {
			return err
		}
		return tree.Encode(c.Writer(ctx), func(w provider.TreeWriter) error {
			return saver.Walk(ctx, walk.Dir, walk.Skip, w)
		})
	}
	return fmt.Errorf("%w: the call %.40q", errors.ErrUnsupported, name)
}

func (s *held) upload(ctx context.Context, u via.Upload, r io.Reader) error {
	files := s.instance.Files(u.User)
	if u.IsArchive {
		return files.Unpack(ctx, u.Path, r)
	}
	return files.Write(ctx, u.Path, r, u.Mode)
}

// openEgress passes the guest's connections to the near side as they are. Those that get a secret are in TLS that ends
// there, so the far side sees no more of them than the guest does.
func (s *held) openEgress(ctx context.Context, e via.Egress, near wire.Host) error {
	if len(e.Authority) == 0 {
		reporter, err := as[provider.RefusalReporter](s.instance)
		if err != nil {
			return err
		}
		return reporter.ReportRefusals(ctx, func(to provider.Destination) {
			if conn, err := near.Connect(s.life, to.Host, to.Port); err == nil { // the near side notes it, and refuses
				conn.Close()
			}
		})
	}
	networker, err := as[provider.Networker](s.instance)
	if err != nil {
		return err
	}
	return networker.OpenEgress(ctx, provider.Gateway{
		Authority: e.Authority, Sandbox: e.Sandbox,
		Serve: func(ctx context.Context, to provider.Destination, accept func() (net.Conn, error)) error {
			outer, err := near.Connect(ctx, to.Host, to.Port)
			if err != nil {
				return err
			}
			defer outer.Close()
			defer context.AfterFunc(ctx, func() { outer.Close() })()
			inner, err := accept()
			if err != nil {
				return err
			}
			relay.Join(inner, outer)
			return nil
		},
		LookupSRV: func(ctx context.Context, name string) ([]*net.SRV, error) {
			records, err := near.LookUp(ctx, wire.SRV, name)
			return records.Services, err
		},
		LookupTXT: func(ctx context.Context, name string) ([]string, error) {
			records, err := near.LookUp(ctx, wire.TXT, name)
			return records.Texts, err
		},
	})
}

func (s *held) resize(ctx context.Context, limits provider.Limits) error {
	resizer, err := as[provider.Resizer](s.instance)
	if err != nil {
		return err
	}
	return resizer.Resize(ctx, limits)
}

func (s *held) measure(ctx context.Context) (provider.Usage, error) {
	meter, err := as[provider.Meter](s.instance)
	if err != nil {
		return provider.Usage{}, err
	}
	usage := meter.Usage()
	if s.hasDiskLimit {
		usage.Disk, err = meter.DiskUsage(ctx)
	}
	return usage, err
}

func (s *held) mount(ctx context.Context, saver provider.Saver, m via.Mount) error {
	// A running process may write to the mount as soon as that is there.
	if err := s.noteLayers(m.Layer + 1); err != nil {
		return err
	}
	if err := saver.Mount(ctx, m.Layer, provider.Mount{Tree: m.Tree, Guest: m.Guest}); err != nil {
		return errors.Join(err, s.noteLayers(m.Layer))
	}
	if err := s.restoreOwners(ctx, m.Tree, m.Guest); err != nil {
		return errors.Join(err, s.instance.Close()) // the near side would take the mount for one that is not there
	}
	return nil
}
