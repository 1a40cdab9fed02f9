package tree

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"github.com/sandbox/sandbox/provider"
)

// maxSurveyBytes bounds what a guest can make a survey remember.
const maxSurveyBytes = 256 << 20

// A survey finds the changes of an [Overlay] that must be read from its merged view.
type survey struct {
	// top is the path of the overlay's own top, as entries name it.
	top  string
	skip func(path string) bool

	// paths holds the renamed directories, and outside those each name of a file whose hard links
	// the upper directory does not have in full.
	paths map[string]bool
	// merged is nil unless the overlay had to be opened.
	merged *os.Root
	bytes  int
}

// An inode is a device and a number.
type inode [2]uint64

func inodeOf(stat *syscall.Stat_t) inode { return inode{stat.Dev, stat.Ino} }

func (s *survey) close() {
	if s.merged != nil {
		s.merged.Close()
	}
}

func (s *survey) skips(path string) bool { return s.skip != nil && s.skip(path) }

// relative turns an entry's path into one under the overlay's top.
func (s *survey) relative(path string) string {
	if path == s.top {
		return "."
	}
	if s.top == "." {
		return path
	}
	return strings.TrimPrefix(path, s.top+"/")
}

func depthOf(relative string) int {
	if relative == "." {
		return 0
	}
	return strings.Count(relative, "/") + 1
}

func (s *survey) charge(bytes int) error {
	s.bytes += bytes + 64
	if s.bytes > maxSurveyBytes {
		return fmt.Errorf("%w: the paths of renamed directories and of changed hard links may take %d MiB",
			provider.ErrLimit, maxSurveyBytes>>20)
	}
	return nil
}

func (s *survey) add(path string) error {
	s.paths[path] = true
	return s.charge(len(path))
}

func (s *survey) run(ctx context.Context, o Overlay) error {
	if err := s.findRenamed(ctx, o.Upper); err != nil {
		return err
	}
	changed, err := changeTimesOfLinked(o.Work)
	if err != nil {
		return err
	}
	if len(s.paths) == 0 && len(changed) == 0 {
		return nil
	}
	s.merged, err = o.Merged()
	if err != nil {
		return fmt.Errorf("open the layers under renamed directories and hard links: %w", err)
	}
	moved, err := s.linkedInRenamed(ctx)
	if err != nil {
		return err
	}
	if len(moved) == 0 && len(changed) == 0 {
		return nil
	}
	return s.findLinks(ctx, changed, moved)
}

func (s *survey) findRenamed(ctx context.Context, upper *os.Root) error {
	return s.scan(ctx, upper, s.top, func(dir *os.Root, entry fs.DirEntry, path string) error {
		if !entry.IsDir() {
			return nil
		}
		if _, isRenamed := readMark(dir, entry.Name(), redirectMark); !isRenamed {
			return nil
		}
		if err := s.add(path); err != nil {
			return err
		}
		return fs.SkipDir
	})
}

// changeTimesOfLinked looks in the overlay's index for changed files that have names outside the upper
// directory. The merged view gives such a file another number, so it is recognised by its time of
// change. A false match costs only the saving of a file that had not changed.
func changeTimesOfLinked(work *os.Root) (map[syscall.Timespec]bool, error) {
	index, err := work.OpenRoot("index")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil // the lower filesystems have no file handles, and the kernel did without
	}
	if err != nil {
		return nil, err
	}
	defer index.Close()
	times := map[syscall.Timespec]bool{}
	err = eachEntry(index, func(entry fs.DirEntry) error {
		if entry.Type()&(fs.ModeDir|fs.ModeDevice) != 0 {
			return nil
		}
		// "U-1" says that the file has as many names as the upper inode has links, less the index's own.
		if entry.Type().IsRegular() {
			if count, _ := readMark(index, entry.Name(), linkCountMark); count == "U-1" {
				return nil
			}
		}
		info, err := index.Lstat(entry.Name())
		if err != nil {
			return ignoreVanished(err)
		}
		times[info.Sys().(*syscall.Stat_t).Ctim] = true
		return nil
	})
	return times, err
}

// linkedInRenamed finds the files in renamed directories that may have other names.
func (s *survey) linkedInRenamed(ctx context.Context) (map[inode]bool, error) {
	linked := map[inode]bool{}
	note := func(dir *os.Root, entry fs.DirEntry, _ string) error {
		stat := statOfFile(dir, entry)
		if stat == nil || stat.Nlink < 2 {
			return nil
		}
		linked[inodeOf(stat)] = true
		return s.charge(0)
	}
	for path := range s.paths {
		dir, err := s.merged.OpenRoot(s.relative(path))
		if err != nil {
			continue // the walk reports it
		}
		err = s.scan(ctx, dir, path, note)
		dir.Close()
		if err != nil {
			return nil, err
		}
	}
	return linked, nil
}

// findLinks searches the whole overlay, since nothing else says where a file's other names are.
func (s *survey) findLinks(ctx context.Context, changed map[syscall.Timespec]bool, moved map[inode]bool) error {
	return s.scan(ctx, s.merged, s.top, func(dir *os.Root, entry fs.DirEntry, path string) error {
		if s.paths[path] {
			return fs.SkipDir
		}
		stat := statOfFile(dir, entry)
		if stat != nil && (changed[stat.Ctim] || moved[inodeOf(stat)]) {
			return s.add(path)
		}
		return nil
	})
}

// statOfFile returns nil for a directory, and for a file that cannot be reached.
func statOfFile(dir *os.Root, entry fs.DirEntry) *syscall.Stat_t {
	if entry.IsDir() {
		return nil
	}
	info, err := dir.Lstat(entry.Name())
	if err != nil {
		return nil
	}
	return info.Sys().(*syscall.Stat_t)
}

// scan calls visit for all that a walk of dir would reach. With [fs.SkipDir], visit keeps it out of a directory.
func (s *survey) scan(
	ctx context.Context, dir *os.Root, path string, visit func(dir *os.Root, entry fs.DirEntry, path string) error,
) error {
	if depthOf(s.relative(path)) > MaxDepth {
		return nil
	}
	return eachEntry(dir, func(entry fs.DirEntry) error {
		if err := ctx.Err(); err != nil {
			return err
		}
		child := Join(path, entry.Name())
		if s.skips(child) {
			return nil
		}
		err := visit(dir, entry, child)
		if errors.Is(err, fs.SkipDir) {
			return nil
		}
		if err != nil || !entry.IsDir() {
			return err
		}
		inner, err := dir.OpenRoot(entry.Name() + "/.")
		if errors.Is(err, fs.ErrPermission) {
			return nil // the guest cannot have been in it either
		}
		if err != nil {
			return ignoreVanished(err)
		}
		defer inner.Close()
		return s.scan(ctx, inner, child, visit)
	})
}

func eachEntry(dir *os.Root, visit func(fs.DirEntry) error) error {
	file, err := dir.Open(".")
	if err != nil {
		return err
	}
	defer file.Close()
	for {
		entries, readErr := file.ReadDir(1024)
		for _, entry := range entries {
			if err := visit(entry); err != nil {
				return err
			}
		}
		if errors.Is(readErr, io.EOF) {
			return nil
		}
		if readErr != nil {
			return readErr
		}
	}
}

func ignoreVanished(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// readMark reads an attribute of a directory or a regular file.
func readMark(dir *os.Root, name, mark string) (value string, found bool) {
	file, err := dir.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return "", false // the walk reports it
	}
	defer file.Close()
	marks, _ := readXattrs(file, func(attribute string) bool { return attribute == mark }) // as above
	text, found := marks[mark]
	return string(text), found
}
