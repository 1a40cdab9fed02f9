//go:build linux

package container

import (
	"cmp"
	"context"
	"io"

	"github.com/sandbox/sandbox/internal/engine/imagegofer"
	"github.com/sandbox/sandbox/provider"
)

// This file has how a runtime with [provider.LazyMemory] saves and restores, through package imagegofer.

// StreamsMemory implements [provider.MemoryStreamer].
func (s *Sandbox) StreamsMemory() bool { return s.Launch.HasGofer }

// StreamCheckpoint implements [provider.MemoryStreamer].
func (s *Sandbox) StreamCheckpoint(ctx context.Context, create provider.CreateFunc) (c provider.Checkpoint, _ error) {
	server, err := imagegofer.Serve(s.Launch.Plan.Work, imagegofer.Files{Create: create})
	if err != nil {
		return c, err
	}
	err = s.checkpoint(ctx, server.Dir, create, func(taken provider.Checkpoint) error {
		c = taken
		return nil
	})
	return c, cmp.Or(server.Close(), err) // runsc learns only that the gofer has gone
}

// A loader serves a resumed guest its memory. A nil one has nothing to serve.
type loader struct {
	server *imagegofer.Server
	image  provider.MemoryImage
}

// startLoader returns nil unless the launch resumes from a [provider.MemoryImage]. It closes that once it is not needed.
func (l *Launch) startLoader() (*loader, error) {
	resume := l.Config.Resume
	if resume == nil || resume.Image == nil {
		return nil, nil //nolint:nilnil // see loader
	}
	server, err := imagegofer.Serve(l.Plan.Work, imagegofer.Files{Open: resume.Image.Open})
	if err != nil {
		return nil, err
	}
	l.Plan.Memory = server.Dir
	go func() {
		<-server.Done()
		resume.Image.Close()
	}()
	return &loader{server, resume.Image}, nil
}

// endOnFailure closes the guest's stream if a read fails. The guest would go on until it needed the missing page.
func (l *loader) endOnFailure(stream io.Closer) {
	if l == nil {
		return
	}
	go func() {
		<-l.server.Done()
		if l.server.Close() != nil {
			stream.Close()
		}
	}()
}

// wait returns once the guest has all of its memory, or never will.
func (l *loader) wait(ctx context.Context) error {
	if l == nil {
		return nil
	}
	select {
	case <-l.server.Done():
		return l.server.Close()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// stop returns the read that failed, if one did.
func (l *loader) stop() error {
	if l == nil {
		return nil
	}
	select {
	case <-l.server.Done():
		return l.server.Close()
	default:
		l.image.Close() // a read may be waiting for a remote store
		_ = l.server.Close()
		return nil
	}
}

// AwaitMemory implements [provider.MemoryStreamer].
func (s *Sandbox) AwaitMemory(ctx context.Context) error { return s.loader.wait(ctx) }
