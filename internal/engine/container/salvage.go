//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/provider"
)

// Salvage implements [provider.Salvager]. It starts a supervisor that serves the changes in the work directory. Only
// the host's kernel has written a disk image, so the image is safe to mount.
func (e *engine) Salvage(ctx context.Context, _ string, dirs provider.Dirs) (provider.Remains, error) {
	host, err := e.probedHost(dirs)
	if err != nil {
		return nil, err
	}
	archive := exitArchive{engine: e, work: dirs.Work}
	record, err := readChangesRecord(dirs.Work)
	if errors.Is(err, os.ErrNotExist) {
		return archive, archive.check()
	}
	if err != nil {
		return nil, err
	}
	process, err := supervisor.Launch(record.plan(host.agent, dirs.Work))
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { process.Stream.Close() })
	defer stop()
	// The stream ends when the supervisor is ready, or has failed. The first request reports a failure.
	_, _ = io.Copy(io.Discard, process.Stream)
	left := supervisedChanges{process: process}
	if record.RuntimeKeepsRoot {
		left.root = &archive
	}
	return left, nil
}

// A nothingLeftError is a [provider.ErrNothingLeft] that names the engine.
type nothingLeftError string

func (n nothingLeftError) Error() string { return string(n) + " ended, and its files with it" }
func (nothingLeftError) Unwrap() error   { return provider.ErrNothingLeft }

// An exitArchive is the [provider.Remains] in a [supervisor.ExitArchiveFile]: the layers that the runtime kept, as it
// wrote them when the sandbox ended.
type exitArchive struct {
	engine *engine
	work   string
}

func (a exitArchive) path() string { return filepath.Join(a.work, supervisor.ExitArchiveFile) }

// check fails unless the archive exists and is complete.
func (a exitArchive) check() error {
	_, err := os.Stat(a.path())
	if !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if _, err := os.Stat(a.path() + supervisor.PartSuffix); err == nil {
		return fmt.Errorf("%s had written out only a part of its files after %v",
			a.engine.Name(), supervisor.MaxExitSaveTime)
	}
	return nothingLeftError(a.engine.Name())
}

func (a exitArchive) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	if err := a.check(); err != nil {
		return err
	}
	file, err := os.Open(a.path())
	if err != nil {
		return err
	}
	defer file.Close()
	stop := context.AfterFunc(ctx, func() { file.Close() })
	defer stop()
	return a.engine.runtime.ReadExitArchive(file, layers)
}

func (exitArchive) Close() error { return nil }

// supervisedChanges are the [provider.Remains] in a guest's upper directories, which a supervisor reads.
type supervisedChanges struct {
	process *supervisor.Process
	// root, if set, has layer 0, which the runtime kept.
	root *exitArchive
}

func (c supervisedChanges) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	if c.root != nil && layers[0] != nil {
		if err := c.root.Changes(ctx, map[int]provider.TreeWriter{0: layers[0]}); err != nil {
			return err
		}
		layers = maps.Clone(layers)
		delete(layers, 0)
	}
	return c.process.Changes(ctx, layers)
}

func (c supervisedChanges) Close() error {
	if log := c.process.Stop(); log != "" {
		return errors.New(log)
	}
	return nil
}
