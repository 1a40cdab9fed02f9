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

// Salvage implements [provider.Salvager]. Only the host's kernel has written a disk, so it is safe to mount.
func (e *engine) Salvage(ctx context.Context, _ string, dirs provider.Dirs) (provider.Remains, error) {
	host, err := e.probed(dirs)
	if err != nil {
		return nil, err
	}
	dumped := will{engine: e, work: dirs.Work}
	noted, err := readPlaces(dirs.Work)
	if errors.Is(err, os.ErrNotExist) {
		return dumped, dumped.check()
	}
	if err != nil {
		return nil, err
	}
	process, err := supervisor.Launch(noted.plan(host.agent, dirs.Work))
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { process.Stream.Close() })()
	_, _ = io.Copy(io.Discard, process.Stream) // it ends when the supervisor is ready, and a request shows a failure
	left := overlays{process: process}
	if noted.RuntimeKeepsRoot {
		left.root = &dumped
	}
	return left, nil
}

type nothingLeft string

func (n nothingLeft) Error() string { return string(n) + " ended, and its files with it" }
func (nothingLeft) Unwrap() error   { return provider.ErrNothingLeft }

// A will is what a runtime wrote, at the end, of the layers that it kept.
type will struct {
	engine *engine
	work   string
}

func (w will) path() string { return filepath.Join(w.work, supervisor.WillFile) }

// check fails unless the will is whole.
func (w will) check() error {
	_, err := os.Stat(w.path())
	if !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if _, err := os.Stat(w.path() + supervisor.PartSuffix); err == nil {
		return fmt.Errorf("%s had written out only a part of its files after %v", w.engine.Name(), supervisor.LongestWill)
	}
	return nothingLeft(w.engine.Name())
}

func (w will) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	if err := w.check(); err != nil {
		return err
	}
	file, err := os.Open(w.path())
	if err != nil {
		return err
	}
	defer file.Close()
	defer context.AfterFunc(ctx, func() { file.Close() })()
	return w.engine.runtime.ReadWill(file, layers)
}

func (will) Close() error { return nil }

// overlays are a guest's upper directories, which a supervisor reads.
type overlays struct {
	process *supervisor.Process
	// root, if set, has layer 0.
	root *will
}

func (o overlays) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	if o.root != nil && layers[0] != nil {
		if err := o.root.Changes(ctx, map[int]provider.TreeWriter{0: layers[0]}); err != nil {
			return err
		}
		layers = maps.Clone(layers)
		delete(layers, 0)
	}
	return o.process.Changes(ctx, layers)
}

func (o overlays) Close() error {
	if log := o.process.Stop(); log != "" {
		return errors.New(log)
	}
	return nil
}
