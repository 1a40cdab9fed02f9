package far

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// resumeDir is the directory, in a lease's memory, of the image that the sandbox resumes from.
const resumeDir = "resume"

var errNoMemoryDir = fmt.Errorf("%w: the far side has no directory in memory", errors.ErrUnsupported)

// A diskRequest is an engine's call to [provider.Resume.WriteDisk].
type diskRequest struct {
	path    string
	written chan<- error
}

func (s *held) receiveMemory(ctx context.Context, c wire.Call) error {
	if s.lease.Record.MemoryDir == "" {
		return errNoMemoryDir
	}
	return s.whileHeld(ctx, func(ctx context.Context) error {
		dir := filepath.Join(s.lease.Memory(), resumeDir)
		if err := os.Mkdir(dir, 0o700); err != nil {
			return err
		}
		return via.ReceiveMemory(c.Reader(ctx), dir)
	})
}

// resumeOf follows receiveMemory.
func (s *held) resumeOf(args via.Resume, report func(via.Event)) *provider.Resume {
	resume := &provider.Resume{
		Needs: args.Needs, State: args.State, Shared: args.Shared, Dir: filepath.Join(s.lease.Memory(), resumeDir),
	}
	for _, m := range args.Mounts {
		resume.Mounts = append(resume.Mounts, provider.Mount{Tree: m.Tree, Guest: m.Guest})
	}
	resume.WriteDisk = func(ctx context.Context, path string) error {
		report(via.Event{WantsDisk: true})
		written := make(chan error)
		select {
		case s.disks <- diskRequest{path, written}:
			return <-written
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return resume
}

func (s *held) receiveDisk(ctx context.Context, c wire.Call) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.life, cancel)() // a release waits for the start, which waits for this call
	select {
	case request := <-s.disks:
		err := via.ReceiveDisk(c.Reader(ctx), request.path)
		request.written <- err
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// checkpoint serves [via.CallCheckpoint].
func (s *held) checkpoint(ctx context.Context, c wire.Call) error {
	checkpointer, err := as[provider.Checkpointer](s.instance)
	if err != nil {
		return err
	}
	if s.lease.Record.MemoryDir == "" {
		return errNoMemoryDir
	}
	dir, err := os.MkdirTemp(s.lease.Memory(), "")
	if err != nil {
		return err
	}
	err = checkpointer.Checkpoint(ctx, dir, func(taken provider.Checkpoint) error {
		if err := c.Send(ctx, taken); err != nil {
			return err
		}
		if err := via.SendMemory(ctx, c, dir); err != nil || taken.Disk == "" {
			return err
		}
		return via.SendDisk(ctx, c, taken.Disk)
	})
	return errors.Join(err, hostfs.RemoveAll(dir))
}
