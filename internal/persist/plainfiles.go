package persist

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// plainFiles writes a layer's directories, files and links, at their paths in the guest, for the user to read.
type plainFiles struct {
	*remainsCopy
	root *os.Root
	top  string
	// absent holds the guest's paths that were not written, for what lies under them or links to them.
	absent omissions

	// file, if set, is being written for current, whose path is the guest's. Without it, contents are dropped.
	file    *os.File
	current provider.Entry
	size    int64
}

// entrySize is what each name counts towards remainsCopy.room.
const entrySize = 4096

func hostName(guestPath string) string { return filepath.FromSlash("." + guestPath) }

func (p *plainFiles) Entry(e provider.Entry) error {
	isInvalid := func(name string) bool { return !tree.ValidName(name) }
	if e.Path != "." && slices.ContainsFunc(strings.Split(e.Path, "/"), isInvalid) {
		return tree.At(e.Path, fs.ErrInvalid)
	}
	e.Path = path.Join(p.top, e.Path)
	endFile := p.finishFile
	if e.Omitted != nil && e.Path == p.current.Path {
		endFile = p.discardFile
	}
	if err := endFile(); err != nil {
		return err
	}
	if err := p.use(entrySize); err != nil {
		return err
	}
	if e.Removed || p.absent.cover(e.Path) {
		return nil
	}
	// One name that the host refuses does not cost the others.
	if err := p.create(e); err != nil {
		p.absent[e.Path] = err
		p.leftOut.add(e.Path, fileops.Cause(err))
	}
	return nil
}

func (p *plainFiles) create(e provider.Entry) (err error) {
	name := hostName(e.Path)
	switch {
	case e.Omitted != nil:
		return e.Omitted
	case e.SameAs != "":
		first := path.Join(p.top, e.SameAs)
		if _, isAbsent := p.absent[first]; isAbsent {
			return nil
		}
		return p.root.Link(hostName(first), name)
	case e.Mode.IsDir():
		return p.root.MkdirAll(name, 0o755)
	case e.Mode&fs.ModeSymlink != 0:
		return p.root.Symlink(e.Target, name)
	case e.Mode.IsRegular():
		p.current = e
		p.size = 0
		p.file, err = p.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, e.Mode&0o755|0o600)
		return err
	}
	p.absent[e.Path] = errors.ErrUnsupported
	return nil
}

// finishFile closes the file that is being written, if any, with its length and its time.
func (p *plainFiles) finishFile() error {
	if p.file == nil {
		return nil
	}
	if err := p.file.Truncate(p.size); err != nil {
		p.leftOut.add(p.current.Path, fileops.Cause(err))
		return p.discardFile()
	}
	file := p.file
	p.file = nil
	if err := file.Close(); err != nil {
		return err
	}
	return p.root.Chtimes(hostName(p.current.Path), time.Time{}, p.current.ModTime)
}

// discardFile removes the part of a file that has been written, which must not pass for the file.
func (p *plainFiles) discardFile() error {
	if p.file == nil {
		return nil
	}
	p.file.Close()
	p.file = nil
	return p.root.Remove(hostName(p.current.Path))
}

// use counts bytes towards remainsCopy.room.
func (p *plainFiles) use(size int64) error {
	p.room -= size
	if p.room < 0 {
		return fmt.Errorf("%w: the copy is larger than the remains by more than Config.MaxCopyOut",
			provider.ErrLimit)
	}
	return nil
}

func (p *plainFiles) Data(data []byte) error {
	if err := p.use(int64(len(data))); err != nil || p.file == nil {
		return err
	}
	_, err := p.file.WriteAt(data, p.size)
	p.size += int64(len(data))
	return err
}

func (p *plainFiles) Hole(size int64) error {
	p.size += size
	return nil
}
