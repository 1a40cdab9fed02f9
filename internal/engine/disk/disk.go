//go:build linux

// Package disk makes sparse ext4 images of two kinds. [Create] makes an empty disk for what a guest writes. The size
// of that image is the guest's quota, so a full disk gives ENOSPC at the write. A [Packer] makes the read-only disks
// that hold a microVM's layers.
package disk

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/sys/programs"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

const (
	// formatVersion is in the name of each cached disk. Raise it if disks that were made before must not be
	// used. The memory snapshots that were taken over those disks then cannot resume.
	formatVersion = 1
	// templateVersion is the same for the empty disks that Create copies. No snapshot depends on those.
	templateVersion = 2
	// maxTemplates bounds the cache, since a spec may name any size.
	maxTemplates = 16

	// paddingFile takes up the part of a very small disk that is not the guest's.
	paddingFile = "padding"

	minJournal = 4 << 20 // the least that ext4 takes
	maxJournal = 64 << 20
	// minBesideJournal is needed since mkfs gives a journal no more than half of the free blocks.
	minBesideJournal = 5 << 20
)

// Create makes an empty, journalled filesystem at path that holds about size bytes. It copies a template, which it
// formats once for each size and keeps in cacheDir.
func Create(ctx context.Context, path string, size int64, cacheDir string) error {
	templates := filepath.Join(cacheDir, "disks")
	template := filepath.Join(templates, fmt.Sprintf("ext4-%d-%d", templateVersion, size))
	if err := CopySparse(path, template); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return cache.InDraft(cacheDir, func(dir string) error {
		fresh := filepath.Join(dir, "disk")
		if err := formatEmpty(ctx, fresh, size); err != nil {
			return err
		}
		if kept, _ := os.ReadDir(templates); len(kept) >= maxTemplates {
			_ = os.Remove(filepath.Join(templates, kept[rand.IntN(len(kept))].Name())) // another process may be first
		}
		if err := CopySparse(path, fresh); err != nil {
			return err
		}
		if err := os.MkdirAll(templates, 0o700); err != nil {
			return err
		}
		return os.Rename(fresh, template)
	})
}

// Formatter returns the path of mkfs.ext4, which is often not on an ordinary user's PATH.
func Formatter() (string, error) {
	for _, name := range []string{"mkfs.ext4", "/usr/sbin/mkfs.ext4", "/sbin/mkfs.ext4"} {
		if path, err := exec.LookPath(name); err == nil {
			return filepath.Abs(path)
		}
	}
	return "", &provider.Obstacle{Reason: "mkfs.ext4 is not installed", Remedy: programs.InstallRemedy("e2fsprogs")}
}

// format makes a file of the given size at path, and calls run to format it. run gets the command line of mkfs,
// without the file's name.
func format(path string, size int64, run func(file *os.File, command []string) error) error {
	mkfs, err := Formatter()
	if err != nil {
		return err
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := file.Truncate(size); err != nil {
		return err
	}
	// No backups or room to grow: they would only be more to copy. Only formatEmpty adds a journal.
	err = run(file, []string{
		mkfs, "-q", "-F", "-b", "4096", "-I", "256", "-m", "0", "-O", "^has_journal,^resize_inode,sparse_super2",
		"-E", "packed_meta_blocks=1,lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,root_owner=0:0",
	})
	if err != nil {
		return fmt.Errorf("%s: %w", mkfs, err)
	}
	return file.Sync()
}

// formatEmpty makes an empty filesystem with a journal. The image is larger than size by the journal, so that the
// journal costs the guest nothing.
func formatEmpty(ctx context.Context, path string, size int64) error {
	journal := min(max(size/128, minJournal), maxJournal) &^ (1<<20 - 1)
	options := []string{"-i", "8192", "-O", "has_journal", "-J", fmt.Sprint("size=", journal>>20)}
	if size < minBesideJournal {
		contents, err := writePadding(filepath.Dir(path), minBesideJournal-size)
		if err != nil {
			return err
		}
		options = append(options, "-d", contents)
		size = minBesideJournal
	}
	return format(path, size+journal, func(_ *os.File, command []string) error {
		cmd := exec.CommandContext(ctx, command[0], slices.Concat(command[1:], options, []string{path})...)
		cmd.Env = []string{}
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, printable.Line(string(output)))
		}
		return nil
	})
}

// writePadding makes a directory in parent with one file, which takes up the part of a small disk that is
// not the guest's. The file has no zeros, since mkfs would make holes of them.
func writePadding(parent string, size int64) (dir string, _ error) {
	dir = filepath.Join(parent, "contents")
	if err := os.Mkdir(dir, 0o755); err != nil {
		return "", err
	}
	return dir, os.WriteFile(filepath.Join(dir, paddingFile), bytes.Repeat([]byte{0xff}, int(size)), 0o600)
}

// Usage returns how many bytes have been written to a disk from [Create], which is mounted at dir.
func Usage(dir string) (int64, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(dir, &stat); err != nil {
		return 0, &fs.PathError{Op: "measure", Path: dir, Err: err}
	}
	used := int64(stat.Blocks-stat.Bfree) * stat.Bsize
	if padding, err := os.Stat(filepath.Join(dir, paddingFile)); err == nil {
		used -= padding.Size()
	}
	return used, nil
}
