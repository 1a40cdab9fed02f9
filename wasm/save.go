package wasm

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strconv"

	"github.com/sandbox/sandbox/internal/engine/jailfs"
	"github.com/sandbox/sandbox/provider"
)

// The methods in this file make an instance a [provider.Saver]. Commands keep running during a freeze, until they
// next change a file.

// upperOf returns the upper directory of a layer.
func upperOf(workDir string, layer int) string {
	return filepath.Join(workDir, "layer"+strconv.Itoa(layer))
}

func (i *instance) Mount(_ context.Context, n int, m provider.Mount) error {
	upper := upperOf(i.workDir, n)
	if err := os.MkdirAll(upper, 0o700); err != nil { // an earlier attempt that failed may have left it, empty
		return err
	}
	return i.fsys.Mount(m.Guest, upper, m.Tree)
}

func (i *instance) Freeze(context.Context) error {
	i.fsys.SetFrozen(true)
	return nil
}

func (i *instance) Thaw(context.Context) error {
	i.fsys.SetFrozen(false)
	return nil
}

func (i *instance) Walk(ctx context.Context, dir string, skip []string, w provider.TreeWriter) error {
	return i.fsys.Walk(ctx, dir, skip, w)
}

func (i *instance) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	for n, w := range layers {
		if err := i.fsys.Changes(ctx, n, w); err != nil {
			return err
		}
	}
	return nil
}

func (*instance) Chown(context.Context, []provider.Entry) error { return errors.ErrUnsupported }

// Salvage finds every change in the sandbox's directory, since none is buffered. After a power cut it finds
// at least what the guest had synced. Nothing there depends on where the directory is.
func (*engine) Salvage(_ context.Context, _ string, dirs provider.Dirs) (provider.Remains, error) {
	return salvagedDir(dirs.Work), nil
}

// A salvagedDir is the work directory of a sandbox that has died. It implements [provider.Remains].
type salvagedDir string

func (salvagedDir) Close() error { return nil }

func (r salvagedDir) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	for n, w := range layers {
		if err := jailfs.ReadRemains(ctx, upperOf(string(r), n), w); err != nil {
			return err
		}
	}
	return nil
}
