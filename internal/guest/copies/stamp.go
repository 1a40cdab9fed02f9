//go:build linux

package copies

import (
	"context"
	"fmt"
	"hash/maphash"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// A stamp holds enough of a file to tell later whether the file has changed.
type stamp struct {
	name       string
	changeTime int64 // in Unix nanoseconds
	// sum is a hash of the file's metadata.
	sum uint64
	// hasContents says that sum covers the file's contents too. That is needed for a file that the agent copied: no
	// overlay will copy it up, and gVisor does not update its times for a write through a mapping.
	hasContents bool
	children    []stamp // sorted by name
}

// child returns the stamp of a directory's entry, or nil if there is none. s may be nil.
func (s *stamp) child(name string) *stamp {
	if s == nil {
		return nil
	}
	i, found := slices.BinarySearchFunc(s.children, name, func(child stamp, name string) int {
		return strings.Compare(child.name, name)
	})
	if !found {
		return nil
	}
	return &s.children[i]
}

func changeTime(info fs.FileInfo) int64 { return info.Sys().(*syscall.Stat_t).Ctim.Nano() }

// A stamper takes the stamps of one layer.
type stamper struct {
	ctx context.Context
	// skip holds the paths that are no part of the layer.
	skip   []string
	copier tree.Copier
}

var seed = maphash.MakeSeed()

// A digest is a [provider.TreeWriter] that hashes one file's contents.
type digest struct{ maphash.Hash }

func (*digest) Entry(provider.Entry) error { return nil }

func (d *digest) Data(p []byte) error {
	_, err := d.Write(p)
	return err
}

func (d *digest) Hole(size int64) error {
	maphash.WriteComparable(&d.Hash, size)
	return nil
}

// stampOne returns the stamp of one entry of dir, without children.
func (s *stamper) stampOne(dir *os.Root, info fs.FileInfo, withContents bool) (stamp, error) {
	one := stamp{name: info.Name(), changeTime: changeTime(info)}
	one.hasContents = withContents && info.Mode().IsRegular()
	var d digest
	d.SetSeed(seed)
	stat := info.Sys().(*syscall.Stat_t)
	fmt.Fprintln(&d, stat.Mode, stat.Uid, stat.Gid, stat.Mtim)
	if !info.IsDir() { // an overlay's directories get new inode numbers when they leave its cache
		fmt.Fprintln(&d, stat.Ino, stat.Nlink, stat.Size)
	}
	if one.hasContents {
		file, err := dir.OpenFile(one.name, os.O_RDONLY|fileops.NonBlock, 0)
		if err != nil {
			return one, err
		}
		defer file.Close()
		if err := s.copier.CopyFile(&d, file, info.Size()); err != nil {
			return one, err
		}
	}
	one.sum = d.Sum64()
	return one, nil
}

// A visitFunc is called for one entry of a directory. If the entry is a directory too, inner is that directory, open.
type visitFunc func(path string, info fs.FileInfo, inner *os.Root) error

// forEachEntry visits the entries of dir, which is at path in the layer, in the order of their names.
func (s *stamper) forEachEntry(dir *os.Root, path string, visit visitFunc) error {
	if strings.Count(path, "/") >= tree.MaxDepth {
		return tree.At(path, tree.ErrTooDeep)
	}
	names, err := tree.Names(dir)
	if err != nil {
		return tree.At(path, fileops.Cause(err))
	}
	for _, name := range names {
		child := tree.Join(path, name)
		if slices.Contains(s.skip, child) || fileops.IsDraft(name) {
			continue
		}
		if err := visitEntry(dir, name, child, visit); err != nil {
			return err
		}
		if err := s.ctx.Err(); err != nil {
			return err
		}
	}
	return nil
}

// visitEntry calls visit for the entry name of dir, whose path in the layer is path.
func visitEntry(dir *os.Root, name, path string, visit visitFunc) error {
	info, err := dir.Lstat(name)
	if err != nil {
		return tree.At(path, fileops.Cause(err))
	}
	if !info.IsDir() {
		return visit(path, info, nil)
	}
	inner, err := dir.OpenRoot(name)
	if err != nil {
		return tree.At(path, fileops.Cause(err))
	}
	defer inner.Close()
	return visit(path, info, inner)
}

// stampAll returns the stamps of all that is below dir. They cover the contents of the files for which wasCopied
// returns true.
func (s *stamper) stampAll(dir *os.Root, path string, wasCopied func(path string) bool) ([]stamp, error) {
	var all []stamp
	err := s.forEachEntry(dir, path, func(path string, info fs.FileInfo, inner *os.Root) error {
		one, err := s.stampOne(dir, info, wasCopied(path))
		if err != nil {
			return err
		}
		if inner != nil {
			if one.children, err = s.stampAll(inner, path, wasCopied); err != nil {
				return err
			}
		}
		all = append(all, one)
		return nil
	})
	return slices.Clip(all), err
}
