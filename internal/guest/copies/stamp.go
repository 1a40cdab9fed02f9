//go:build linux

package copies

import (
	"context"
	"errors"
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

// A stamp is enough of a file to tell later whether it has changed.
type stamp struct {
	name    string
	changed int64
	sum     uint64
	// hasContents says that sum covers them. That is for a file which was copied: no
	// overlay will copy it up, and gVisor does not count a write through a mapping as a change.
	hasContents bool
	children    []stamp // in the order of their names
}

func (s *stamp) child(name string) *stamp {
	if s == nil {
		return nil
	}
	i, found := slices.BinarySearchFunc(s.children, name, func(child stamp, name string) int { return strings.Compare(child.name, name) })
	if !found {
		return nil
	}
	return &s.children[i]
}

func changeTime(info fs.FileInfo) int64 { return info.Sys().(*syscall.Stat_t).Ctim.Nano() }

// A stamper reads one layer.
type stamper struct {
	ctx context.Context
	// skip holds the paths that are no part of it.
	skip   []string
	copier tree.Copier
}

var seed = maphash.MakeSeed()

// A digest is a [provider.TreeWriter] that takes one file's contents.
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

func (s *stamper) stampOne(dir *os.Root, info fs.FileInfo, withContents bool) (stamp, error) {
	one := stamp{name: info.Name(), changed: changeTime(info), hasContents: withContents && info.Mode().IsRegular()}
	var d digest
	d.SetSeed(seed)
	stat := info.Sys().(*syscall.Stat_t)
	fmt.Fprintln(&d, stat.Mode, stat.Uid, stat.Gid, stat.Mtim)
	if !info.IsDir() { // an overlay's directories get new numbers as they leave its cache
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

// each visits what a directory holds, in order. For a directory, inner is open.
func (s *stamper) each(dir *os.Root, path string, visit func(path string, info fs.FileInfo, inner *os.Root) error) error {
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
		var inner *os.Root
		info, err := dir.Lstat(name)
		if err == nil && info.IsDir() {
			inner, err = dir.OpenRoot(name)
		}
		if err != nil {
			return tree.At(child, fileops.Cause(err))
		}
		err = errors.Join(visit(child, info, inner), s.ctx.Err())
		if inner != nil {
			inner.Close()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// stampAll returns those of what a directory holds.
func (s *stamper) stampAll(dir *os.Root, path string, wasCopied func(path string) bool) (all []stamp, _ error) {
	err := s.each(dir, path, func(path string, info fs.FileInfo, inner *os.Root) error {
		one, err := s.stampOne(dir, info, wasCopied(path))
		if err == nil && inner != nil {
			one.children, err = s.stampAll(inner, path, wasCopied)
		}
		all = append(all, one)
		return err
	})
	return slices.Clip(all), err
}
