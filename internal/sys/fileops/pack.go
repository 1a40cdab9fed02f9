package fileops

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"syscall"
)

// Pack implements [provider.Files]. Links are stored and never followed.
// Devices, FIFOs and sockets hold no data, and are left out.
func (f Files) Pack(ctx context.Context, dir string, w io.Writer) error {
	p := packer{fsys: f.FS, root: f.Abs(dir), archive: tar.NewWriter(w), firstNames: map[[2]uint64]string{}}
	info, err := f.FS.Stat(p.root)
	if err != nil {
		return Cause(err)
	}
	if !info.IsDir() {
		return syscall.ENOTDIR
	}
	if err := p.add(ctx, ".", info); err != nil {
		return err
	}
	return p.archive.Close()
}

// A packer writes the tree at root to a tar archive.
type packer struct {
	fsys    FS
	root    string
	archive *tar.Writer
	// firstNames holds the first name that was written of each file with hard links.
	firstNames map[[2]uint64]string
}

// add writes an entry and everything below it.
func (p *packer) add(ctx context.Context, name string, info fs.FileInfo) error {
	if err := p.write(ctx, name, info); err != nil {
		return entryError(name, err)
	}
	if !info.IsDir() {
		return nil
	}
	// The directory is closed before its children open, so depth costs no descriptors.
	var children []string
	err := eachName(ctx, p.fsys, join(p.root, name), func(child string) error {
		children = append(children, join(name, child))
		return nil
	})
	if err != nil {
		return entryError(name, err)
	}
	for _, child := range children {
		info, err := p.fsys.Lstat(join(p.root, child))
		if errors.Is(err, fs.ErrNotExist) || IsDraft(child) {
			continue
		}
		if err != nil {
			return entryError(child, err)
		}
		if err := p.add(ctx, child, info); err != nil {
			return err
		}
	}
	return nil
}

// write writes a single entry.
func (p *packer) write(ctx context.Context, name string, info fs.FileInfo) (err error) {
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime(), Format: tar.FormatPAX}
	switch info.Mode().Type() {
	case fs.ModeDir:
		header.Typeflag = tar.TypeDir
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = p.fsys.Readlink(join(p.root, name)); err != nil {
			return err
		}
	case 0:
		if id, shared := SharedInode(info); shared {
			header.Typeflag = tar.TypeLink
			header.Linkname = p.firstNames[id]
			if header.Linkname != "" {
				break
			}
			p.firstNames[id] = name
		}
		return p.writeFile(ctx, header)
	default:
		return nil
	}
	return p.archive.WriteHeader(header)
}

// writeFile writes a regular file, with the size that the file has when it is opened.
func (p *packer) writeFile(ctx context.Context, header *tar.Header) error {
	file, info, err := OpenRegular(p.fsys, join(p.root, header.Name))
	if err != nil {
		return err
	}
	defer file.Close()
	header.Typeflag = tar.TypeReg
	header.Size = info.Size()
	if err := p.archive.WriteHeader(header); err != nil {
		return err
	}
	_, err = io.CopyN(p.archive, contextReader{ctx, file}, header.Size)
	if errors.Is(err, io.EOF) {
		return errors.New("the file shrank while it was copied")
	}
	return err
}

// entryError names the archive's entry that err is about.
func entryError(name string, err error) error { return fmt.Errorf("%.256q: %w", name, Cause(err)) }
