package tree

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/provider"
)

// MakePlain is an edit for [Rewrite] that keeps only directories and regular files, with no attributes, and readable by
// all. It is for a checkpoint, in which an engine that was taken over may have left links.
func MakePlain(e *provider.Entry) (keep bool) {
	isPlain := e.Mode.IsDir() || e.Mode.IsRegular()
	e.Xattrs = nil
	if e.Mode.IsDir() {
		e.Mode = fs.ModeDir | 0o755
	} else {
		e.Mode = 0o644
	}
	return isPlain
}

// WalkFile writes a tree that has only the file at path, under name.
func WalkFile(ctx context.Context, path, name string, w provider.TreeWriter) error {
	walker := Walker{Skip: func(other string) bool { return other != filepath.Base(path) }}
	return walker.WalkDir(ctx, filepath.Dir(path), Rewrite(w, func(e *provider.Entry) bool {
		if e.Path != "." {
			e.Path = name
		}
		return true
	}))
}

// TakeFile undoes [WalkFile]. It has extract fill a new directory, and moves the file name from there to path.
func TakeFile(path, name string, extract func(dir string) error) error {
	dir, err := os.MkdirTemp(filepath.Dir(path), "")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := extract(dir); err != nil {
		return err
	}
	return os.Rename(filepath.Join(dir, name), path)
}
