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

// maxSurveyBytes bounds the memory that a guest can make a survey take.
const maxSurveyBytes = 256 << 20

// A survey finds the changes in an [Overlay] that its upper directory lacks, and so must be read from the merged view.
type survey struct {
	// top is the path of the overlay's own top, as entries name it.
	top  string
	skip func(path string) bool

	// paths holds the renamed directories. Outside those, it holds every name of each file whose hard links
	// are not all in the upper directory.
	paths map[string]bool
	// merged is the merged view, or nil if the survey did not need it.
	merged *os.Root
	// bytes estimates the memory that the survey takes.
	bytes int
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

// relative turns an entry's path into a path relative to the overlay's top.
func (s *survey) relative(path string) string {
	if path == s.top {
		return "."
	}
	if s.top == "." {
		return path
	}
	return strings.TrimPrefix(path, s.top+"/")
}

// depthOf returns the number of elements in a relative path.
func depthOf(relative string) int {
	if relative == "." {
		return 0
	}
	return strings.Count(relative, "/") + 1
}

// charge counts the memory for one more remembered item, whose text has the given bytes.
func (s *survey) charge(bytes int) error {
	s.bytes += bytes + 64
	if s.bytes > maxSurveyBytes {
		return fmt.Errorf("%w: the paths of renamed directories and of changed hard links may take %d MiB",
			provider.ErrLimit, maxSurveyBytes>>20)
	}
	return nil
}

// add puts path in s.paths, and fails if the survey then takes too much memory.
func (s *survey) add(path string) error {
	s.paths[path] = true
	return s.charge(len(path))
}

// run fills s.paths. It opens the merged view only if there are renamed directories or changed hard links.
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

// findRenamed adds the renamed directories in upper to s.paths.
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

// changeTimesOfLinked returns the change times of the files in the overlay's index that have names outside the upper
// directory. The merged view gives such a file another inode number, so the file is recognised by its change time.
// A false match only means that an unchanged file is saved.
func changeTimesOfLinked(work *os.Root) (map[syscall.Timespec]bool, error) {
	index, err := work.OpenRoot("index")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil // the lower filesystems have no file handles, so the kernel made no index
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

// linkedInRenamed returns the files in renamed directories that have more than one name.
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
			continue // the walk reports the failure
		}
		err = s.scan(ctx, dir, path, note)
		dir.Close()
		if err != nil {
			return nil, err
		}
	}
	return linked, nil
}

// findLinks adds to s.paths every name of the files in changed and moved. It searches the whole overlay, since nothing
// records where a file's other names are.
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

// statOfFile returns the status of an entry of dir, or nil for a directory or a file that cannot be reached.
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

// scan calls visit for every name that a walk of dir would reach. If visit returns [fs.SkipDir] for a directory, scan
// does not enter that directory.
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
			return nil // the guest cannot have entered the directory either
		}
		if err != nil {
			return ignoreVanished(err)
		}
		defer inner.Close()
		return s.scan(ctx, inner, child, visit)
	})
}

// eachEntry calls visit for each entry of dir, without holding the whole listing in memory.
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

// ignoreVanished returns nil if err says that a file no longer exists, and err otherwise.
func ignoreVanished(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// readMark reads the attribute mark of a directory or a regular file. It ignores failures, which the walk reports.
func readMark(dir *os.Root, name, mark string) (value string, found bool) {
	file, err := dir.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return "", false
	}
	defer file.Close()
	marks, _ := ReadXattrs(file, func(attribute string) bool { return attribute == mark })
	text, found := marks[mark]
	return string(text), found
}
