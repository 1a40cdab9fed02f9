// Package gitrepo reads the parts of a repository that copying its checkout needs (configuration, index, refs
// and objects), and makes the files of a new repository. It never runs git, so it runs no command that a configuration
// names.
package gitrepo

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

const maxFile = 1 << 30

// A Repo is the repository of one checkout. A plain folder has one with no Dir.
type Repo struct {
	// Top is the checkout. Dir is its own git directory, and Common the one that
	// it shares with other worktrees.
	Top, Dir, Common string
	config           config
}

// Plain treats top as a folder, to which only the user's configuration applies.
func Plain(top string) (*Repo, error) {
	r := &Repo{Top: top}
	return r, r.loadConfig()
}

// At returns the repository whose checkout is top, or nil.
func At(top string) (*Repo, error) {
	r := &Repo{Top: top, Dir: filepath.Join(top, ".git")}
	pointer, err := readFile(r.Dir)
	if err != nil {
		return nil, err
	}
	if target, ok := strings.CutPrefix(pointer, "gitdir: "); ok {
		r.Dir = joinUnlessAbs(top, strings.TrimRight(target, "\r\n"))
	}
	if head, err := readFile(filepath.Join(r.Dir, "HEAD")); head == "" {
		return nil, err
	}
	common, err := readFile(filepath.Join(r.Dir, "commondir"))
	if err != nil {
		return nil, err
	}
	r.Dir = resolved(r.Dir)
	r.Common = resolved(joinUnlessAbs(r.Dir, strings.TrimRight(common, "\r\n")))
	return r, r.loadConfig()
}

// Around returns the nearest repository at or above dir, or nil.
func Around(dir string) (*Repo, error) {
	r, err := At(dir)
	if parent := filepath.Dir(dir); r == nil && err == nil && parent != dir {
		return Around(parent)
	}
	return r, err
}

// joinUnlessAbs interprets path relative to dir.
func joinUnlessAbs(dir, path string) string {
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(dir, path)
}

// resolved returns path without symbolic links, or unchanged if the links cannot be followed.
func resolved(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	return path
}

// readFile returns a file's contents, or "" if the file is absent or not regular. It never blocks on a FIFO.
func readFile(path string) (string, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|fileops.NonBlock, 0)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) {
		return "", nil
	}
	if err != nil {
		return "", err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return "", err
	}
	if info.Size() > maxFile {
		return "", fmt.Errorf("%w: %s is larger than %d MiB", provider.ErrLimit, path, maxFile>>20)
	}
	var text strings.Builder
	text.Grow(int(info.Size()))
	_, err = io.Copy(&text, file)
	return text.String(), err
}

// Format is the hash that names the repository's objects.
func (r *Repo) Format() Format {
	if r.config.last("extensions.objectformat") == string(SHA256) {
		return SHA256
	}
	return SHA1
}

// IgnoresCase reports whether patterns match in any letter case.
func (r *Repo) IgnoresCase() bool { return r.config.isTrue("core.ignorecase") }

const excludesKey = "core.excludesfile"

// Excludes returns the user's global ignore patterns, followed by the repository's own. A repository can name
// or link to any file of the host's, so shareable, which a guest may see, omits patterns that were found in
// that way.
func (r *Repo) Excludes() (all, shareable string, _ error) {
	var err error
	if path := cmp.Or(expandHome(r.config.last(excludesKey)), userFile("ignore")); path != "" {
		all, err = readFile(joinUnlessAbs(r.Top, path))
		if filepath.IsAbs(path) && r.config.last(excludesKey) == r.config.usersExcludes {
			shareable = all
		}
	}
	if err != nil || r.Dir == "" {
		return all, shareable, err
	}
	path := filepath.Join(r.Common, "info", "exclude")
	own, err := readFile(path)
	own = "\n" + strings.TrimPrefix(own, "\ufeff")
	if resolved(path) == path {
		shareable += own
	}
	return all + own, shareable, err
}
