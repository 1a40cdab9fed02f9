//go:build linux

package disk

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/draft"
)

// groupSizes spreads 127 layers over the 12 disks that a machine has room for.
// A layer's group depends only on its place, so images that share their lower
// layers share disks, and a small image has one for each layer.
var groupSizes = []int{1, 1, 1, 1, 1, 1, 2, 4, 8, 16, 32, 64}

// A Layers is a read-only ext4 image. One layer is all of it, and several are
// its directories 0, 1, ..., bottom first.
type Layers struct {
	Path  string
	Count int
}

// FromLayers returns the disks, bottom first, for cached layers that are listed
// topmost first and never change.
func FromLayers(ctx context.Context, layers []string, cacheDir string) (disks []Layers, _ error) {
	layers = slices.Clone(layers)
	slices.Reverse(layers)
	for _, size := range groupSizes {
		group := layers[:min(size, len(layers))]
		if layers = layers[len(group):]; len(group) == 0 {
			break
		}
		path := layersPath(cacheDir, strings.Join(group, "\x00"))
		if err := pack(ctx, path, group, cacheDir); err != nil {
			return nil, err
		}
		disks = append(disks, Layers{path, len(group)})
	}
	return disks, nil
}

// FromDir returns a disk of a directory, which is made again after any change.
func FromDir(ctx context.Context, dir, cacheDir string) ([]Layers, error) {
	state := sha256.New()
	err := walk(ctx, dir, func(path string, stat *syscall.Stat_t) error {
		_, err := fmt.Fprintf(state, "%q %d %d %v\n", path, stat.Ino, stat.Size, stat.Ctim)
		return err
	})
	if err != nil {
		return nil, err
	}
	prefix := layersPath(cacheDir, dir) + "-"
	path := fmt.Sprintf("%s%.12x", prefix, state.Sum(nil))
	if _, err := os.Stat(path); err != nil {
		entries, _ := os.ReadDir(filepath.Dir(path)) // there may be none yet
		for _, entry := range entries {
			if old := filepath.Join(filepath.Dir(path), entry.Name()); old != path && strings.HasPrefix(old, prefix) {
				_ = os.Remove(old) // a machine that has it open keeps it
			}
		}
	}
	return []Layers{{path, 1}}, pack(ctx, path, []string{dir}, cacheDir)
}

func layersPath(cacheDir, identity string) string {
	return filepath.Join(cacheDir, "images", "disks", fmt.Sprintf("%.16x", sha256.Sum256([]byte(identity))))
}

func walk(ctx context.Context, dir string, visit func(path string, stat *syscall.Stat_t) error) error {
	return filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err := errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		return visit(path, info.Sys().(*syscall.Stat_t))
	})
}

func pack(ctx context.Context, path string, layers []string, cacheDir string) error {
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	return draft.In(cacheDir, func(drafts string) error {
		tree, image := layers[0], filepath.Join(drafts, "disk")
		if len(layers) > 1 {
			tree = filepath.Join(drafts, "tree")
			for i, layer := range layers {
				if err := linkTree(ctx, filepath.Join(tree, strconv.Itoa(i)), layer); err != nil {
					return err
				}
			}
		}
		// The image is sparse, so room to spare costs nothing.
		size, entries := int64(32<<20), int64(64)
		err := walk(ctx, tree, func(_ string, stat *syscall.Stat_t) error {
			size, entries = size+stat.Size+stat.Size/16+16<<10, entries+1
			return nil
		})
		if err == nil {
			err = format(ctx, image, size, "-N", fmt.Sprint(entries+entries/8), "-d", tree)
		}
		if err != nil {
			return fmt.Errorf("make a disk of the image: %w", err)
		}
		return errors.Join(os.Chmod(image, 0o644), os.MkdirAll(filepath.Dir(path), 0o700), os.Rename(image, path))
	})
}

// linkTree copies a tree's directories, and makes hard links to all else.
func linkTree(ctx context.Context, to, from string) error {
	var finish []func() error
	err := walk(ctx, from, func(path string, stat *syscall.Stat_t) error {
		twin := to + strings.TrimPrefix(path, from)
		if stat.Mode&syscall.S_IFMT != syscall.S_IFDIR {
			return os.Link(path, twin)
		}
		finish = append(finish, func() error {
			return errors.Join(os.Lchown(twin, int(stat.Uid), int(stat.Gid)), copyXattrs(twin, path),
				syscall.Chmod(twin, stat.Mode), syscall.UtimesNano(twin, []syscall.Timespec{stat.Atim, stat.Mtim}))
		})
		return os.MkdirAll(twin, 0o700)
	})
	for _, step := range slices.Backward(finish) {
		if err == nil {
			err = step()
		}
	}
	return err
}

func copyXattrs(to, from string) error {
	size, err := unix.Llistxattr(from, nil)
	if size <= 0 {
		return err
	}
	names, value := make([]byte, size), make([]byte, 64<<10)
	if _, err := unix.Llistxattr(from, names); err != nil {
		return err
	}
	for name := range strings.SplitSeq(strings.TrimSuffix(string(names), "\x00"), "\x00") {
		size, err := unix.Lgetxattr(from, name, value)
		if err == nil {
			err = unix.Lsetxattr(to, name, value[:size], 0)
		}
		if err != nil {
			return fmt.Errorf("copy %s of %s: %w", name, from, err)
		}
	}
	return nil
}
