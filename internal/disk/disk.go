//go:build linux

// Package disk makes the sparse ext4 images that hold what a guest writes. The
// size of the image is the quota, so a full one gives ENOSPC at the write.
package disk

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/printable"
	"github.com/sandbox/sandbox/provider"
)

// Create makes an empty filesystem at path, by copying one that it formats once
// for each size and keeps in cacheDir.
func Create(ctx context.Context, path string, size int64, cacheDir string) error {
	template := filepath.Join(cacheDir, "disks", fmt.Sprintf("ext4-%d", size))
	err := CopySparse(path, template)
	if errors.Is(err, fs.ErrNotExist) {
		if err = format(ctx, template, size); err == nil {
			err = CopySparse(path, template)
		}
	}
	return err
}

// Formatter finds mkfs.ext4, which is often not on an ordinary user's PATH.
func Formatter() (string, error) {
	for _, name := range []string{"mkfs.ext4", "/usr/sbin/mkfs.ext4", "/sbin/mkfs.ext4"} {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", &provider.Obstacle{Reason: "mkfs.ext4 is not installed", Remedy: "install e2fsprogs"}
}

func format(ctx context.Context, path string, size int64) error {
	mkfs, err := Formatter()
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	draft, err := os.CreateTemp(filepath.Dir(path), "draft-")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	defer draft.Close()
	if err := draft.Truncate(size); err != nil {
		return err
	}
	// No journal, backups or room to grow: they would only be more to copy.
	cmd := exec.CommandContext(ctx, mkfs, "-q", "-F", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0",
		"-O", "^has_journal,^resize_inode,sparse_super2", "-E", "lazy_itable_init=1,num_backup_sb=0,root_owner=0:0", draft.Name())
	cmd.Env = []string{}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", mkfs, err, printable.Line(string(output)))
	}
	if err := draft.Sync(); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}

// CopySparse copies a file to a new one, and keeps its holes.
func CopySparse(to, from string) error {
	src, err := os.Open(from)
	if err != nil {
		return err
	}
	defer src.Close()
	dst, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(copyExtents(dst, src), dst.Close())
}

func copyExtents(dst, src *os.File) error {
	size, err := src.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	for end := int64(0); ; {
		start, err := src.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return dst.Truncate(size)
		}
		if err == nil {
			end, err = src.Seek(start, unix.SEEK_HOLE)
		}
		if err == nil {
			_, err = io.Copy(io.NewOffsetWriter(dst, start), io.NewSectionReader(src, start, end-start))
		}
		if err != nil {
			return err
		}
	}
}
