package wasm

import (
	"context"
	"errors"
	"os"

	"github.com/sandbox/sandbox/provider"
)

// These make an instance a [provider.Saver]. Commands run on through a freeze, up
// to their next change of a file.

func (i *instance) Mount(_ context.Context, _ int, m provider.Mount) error {
	upper, err := os.MkdirTemp(i.workDir, "mount-")
	if err != nil {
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
