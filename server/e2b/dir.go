package e2b

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox"
)

const (
	// formatFile marks a directory as a server's, and holds dirFormat.
	formatFile = "format"
	dirFormat  = "sandbox e2b 1"
	// draftMark is in the name of a file that is still being written.
	draftMark = ".draft-"
)

// A recordDir is [Options.Dir], locked for one server.
type recordDir struct {
	path string
	lock *flock.Flock
}

// openRecordDir makes the directory at path private, marks it as a server's if it is new, and locks it.
func openRecordDir(path string) (*recordDir, error) {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return nil, err
	}
	path, err := resolvePath(path)
	if err != nil {
		return nil, err
	}
	isNew, err := checkFormat(path)
	if err != nil {
		return nil, err
	}
	if err := makePrivate(path); err != nil {
		return nil, err
	}
	if isNew {
		if err := writeDurably(filepath.Join(path, formatFile), []byte(dirFormat+"\n")); err != nil {
			return nil, err
		}
	}
	lock := flock.New(filepath.Join(path, "lock"))
	isLocked, err := lock.TryLock()
	if err != nil {
		return nil, err
	}
	if !isLocked {
		return nil, fmt.Errorf("%w: another server has %s", sandbox.ErrInUse, path)
	}
	return &recordDir{path, lock}, nil
}

func (d *recordDir) close() error { return d.lock.Close() }

// resolvePath returns path as an absolute path without symbolic links.
func resolvePath(path string) (string, error) {
	if !filepath.IsAbs(path) {
		dir, err := os.Getwd()
		if err != nil {
			return "", err
		}
		path = dir + string(filepath.Separator) + path // filepath.Join would apply ".." before the links
	}
	return filepath.EvalSymlinks(path)
}

// checkFormat refuses a directory that has another format, or that holds someone else's files. It reports
// whether the directory has yet to be marked.
func checkFormat(dir string) (isNew bool, _ error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return false, err
	}
	text, err := os.ReadFile(filepath.Join(dir, formatFile))
	if errors.Is(err, fs.ErrNotExist) {
		if slices.ContainsFunc(entries, isForeign) {
			return false, fmt.Errorf("%s already holds other files; choose an empty or new directory", dir)
		}
		return true, nil
	}
	if err != nil {
		return false, err
	}
	if found := strings.TrimSpace(string(text)); found != dirFormat {
		return false, fmt.Errorf(
			"%w: %s has format %.40q, and this release reads %q; upgrade, or choose another directory",
			errors.ErrUnsupported, dir, found, dirFormat)
	}
	return false, nil
}

// isForeign reports whether an entry of an unmarked directory shows that the directory is used for something else.
func isForeign(entry fs.DirEntry) bool {
	return entry.Name() != "lost+found" && !strings.HasPrefix(entry.Name(), formatFile+draftMark)
}

// writeDurably replaces a private file in one step, which outlasts a power cut.
func writeDurably(path string, data []byte) error {
	draft, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+draftMark)
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	defer draft.Close()
	if _, err := draft.Write(data); err != nil {
		return err
	}
	if err := draft.Sync(); err != nil {
		return err
	}
	if err := draft.Close(); err != nil {
		return err
	}
	if err := os.Rename(draft.Name(), path); err != nil {
		return err
	}
	return syncDir(filepath.Dir(path))
}

// syncDir makes the names in a directory durable.
func syncDir(path string) error {
	if runtime.GOOS == "windows" {
		return nil // Windows cannot sync a directory
	}
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}
