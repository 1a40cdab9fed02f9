package via

import (
	"context"
	"io"

	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A checkpoint's files hold all that the guest knew. So they travel as plain streams of trees, and are never cached.

// SendMemory sends the files of a checkpoint's directory.
func SendMemory(ctx context.Context, c wire.Call, dir string) error {
	walker := tree.Walker{Copier: tree.Copier{FindHoles: true}}
	return tree.Encode(c.Writer(ctx), func(w provider.TreeWriter) error { return walker.WalkDir(ctx, dir, w) })
}

// ReceiveMemory fills dir with what [SendMemory] sends.
func ReceiveMemory(r io.Reader, dir string) error {
	return tree.Extract(dir, tree.ExtractOptions{}, func(w provider.TreeWriter) error {
		return tree.Decode(r, tree.Rewrite(w, tree.MakePlain))
	})
}

// diskName is the name of the one file in the tree that carries a disk.
const diskName = "disk"

// SendDisk sends the file at path, with its holes.
func SendDisk(ctx context.Context, c wire.Call, path string) error {
	return tree.Encode(c.Writer(ctx), func(w provider.TreeWriter) error { return tree.WalkFile(ctx, path, diskName, w) })
}

// ReceiveDisk makes a file at path out of what [SendDisk] sends.
func ReceiveDisk(r io.Reader, path string) error {
	return tree.TakeFile(path, diskName, func(dir string) error { return ReceiveMemory(r, dir) })
}
