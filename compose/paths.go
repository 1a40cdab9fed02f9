package compose

import (
	"cmp"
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
	if err := r.cost.check(); err != nil {
		return "", err
	}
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
	return decode.Text(data), cmp.Or(err, r.cost.addBytes(len(data)))
}

// A baseLoader finds the files that `extends` names. It claims every path, so compose-go opens none but those that Load
// has checked. compose-go then leaves the paths in a base as they are written, and follows one chain of bases at a
// time.
type baseLoader struct {
	reader *reader
	// dir is that of the last file in the present chain.
	dir string
}

// startChain is a listener, which compose-go calls only for an `extends` in one of the project's own files.
func (b *baseLoader) startChain(string, map[string]any) { b.dir = b.reader.dir }

func (*baseLoader) Accept(string) bool { return true }

// Load returns a path without links, since the system would not read "link/.." as [filepath.Clean] does.
func (b *baseLoader) Load(ctx context.Context, path string) (string, error) {
	whole := path
	if !filepath.IsAbs(path) {
		whole = filepath.Join(b.dir, path)
	}
	resolved, err := b.reader.resolve(whole)
	if err != nil {
		return "", fmt.Errorf("%w: extends: the path %.200q is outside the project", ErrRefused, path)
	}
	text, err := b.reader.readText(resolved)
	if err == nil {
		_, err = b.reader.cost.parse(text)
	}
	if err != nil {
		return "", fmt.Errorf("extends: %.200q: %w", path, err)
	}
	b.dir = filepath.Dir(whole)
	return resolved, ctx.Err()
}

// Dir is called for the path that has just been loaded.
func (b *baseLoader) Dir(string) string { return b.dir }
