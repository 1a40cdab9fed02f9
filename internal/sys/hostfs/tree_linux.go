package hostfs

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"syscall"
)

// Walk calls visit for dir and everything under it, except for directories of other filesystems.
func Walk(ctx context.Context, dir string, visit func(path string, stat *syscall.Stat_t) error) error {
	var top *syscall.Stat_t
	return filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err := errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		stat := info.Sys().(*syscall.Stat_t)
		if top == nil {
			top = stat
		}
		if info.IsDir() && stat.Dev != top.Dev {
			return fs.SkipDir
		}
		return visit(path, stat)
	})
}

// TreeState returns a short hash that changes when anything under dir does.
func TreeState(ctx context.Context, dir string) (string, error) {
	state := sha256.New()
	err := Walk(ctx, dir, func(path string, stat *syscall.Stat_t) error {
		_, err := fmt.Fprintf(state, "%q %d %d %v\n", path, stat.Ino, stat.Size, stat.Ctim)
		return err
	})
	return fmt.Sprintf("%.12x", state.Sum(nil)), err
}
