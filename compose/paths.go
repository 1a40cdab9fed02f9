package compose

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/text/decode"
)

const maxFileSize = 1 << 20

// resolve returns a path without links, and fails unless that is in the project. The path need not exist.
func (r *reader) resolve(path string) (string, error) {
	whole := path
	if !filepath.IsAbs(path) {
		whole = filepath.Join(r.dir, path)
	}
	resolved, err := resolveExisting(filepath.Clean(whole))
	if err != nil || !hostfs.Contains(r.Root, resolved) {
		return "", fmt.Errorf("the path %.200q is outside the project", path)
	}
	return resolved, nil
}

// resolveExisting follows the links in as much of a clean path as exists. A link that leads nowhere is an error.
func resolveExisting(path string) (string, error) {
	if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) || filepath.Dir(path) == path {
		return filepath.EvalSymlinks(path)
	}
	dir, err := resolveExisting(filepath.Dir(path))
	return filepath.Join(dir, filepath.Base(path)), err
}

// readText returns a small file of the project.
func (r *reader) readText(path string) (string, error) {
	path, err := r.resolve(path)
	if err != nil {
		return "", err
	}
	file, err := os.OpenFile(path, os.O_RDONLY|fileops.NonBlock, 0)
	if err != nil {
		return "", fileops.Cause(err)
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return "", errors.Join(err, errors.New("it is not a regular file"))
	}
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if len(data) > maxFileSize {
		return "", fmt.Errorf("%w: the file has more than %d MiB", sandbox.ErrLimit, maxFileSize>>20)
	}
	return decode.Text(data), err
}

// A guard is a loader of compose-go's that claims each path outside the project, in order to refuse it. So `extends`
// reads no other file.
type guard struct{ reader *reader }

func (g guard) Accept(path string) bool {
	resolved, err := g.reader.resolve(path)
	if err != nil {
		return true
	}
	info, err := os.Stat(resolved)
	return err == nil && !info.IsDir() && (!info.Mode().IsRegular() || info.Size() > maxFileSize)
}

func (guard) Load(_ context.Context, path string) (string, error) {
	return "", fmt.Errorf("%w: %.200q is not a small file inside the project", ErrRefused, path)
}

func (guard) Dir(path string) string { return filepath.Dir(path) }
