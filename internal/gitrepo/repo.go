// Package gitrepo reads the little of a repository that copying its checkout needs,
// and makes the files of a new one. It never runs git, so it runs nothing that a
// configuration names.
package gitrepo

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/sandbox/sandbox/internal/fileops"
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
		r.Dir = from(top, strings.TrimRight(target, "\r\n"))
	}
	if head, err := readFile(filepath.Join(r.Dir, "HEAD")); head == "" {
		return nil, err
	}
	common, err := readFile(filepath.Join(r.Dir, "commondir"))
	if err != nil {
		return nil, err
	}
	r.Dir = resolved(r.Dir)
	r.Common = resolved(from(r.Dir, strings.TrimRight(common, "\r\n")))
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

func from(dir, path string) string {
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(dir, path)
}

func resolved(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	return path
}

// readFile gives "" for what is absent or is not a regular file.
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
		return "", fmt.Errorf("%s is larger than %d MiB", path, maxFile>>20)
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

// Excludes returns the user's global patterns, and then the repository's own.
func (r *Repo) Excludes() (string, error) {
	var global, own string
	var err, ownErr error
	if path := cmp.Or(expandHome(r.config.last("core.excludesfile")), userFile("ignore")); path != "" {
		global, err = readFile(from(r.Top, path))
	}
	if r.Dir != "" {
		own, ownErr = readFile(filepath.Join(r.Common, "info", "exclude"))
	}
	return global + "\n" + strings.TrimPrefix(own, "\ufeff"), errors.Join(err, ownErr)
}

// Obeyed lists the files and directories that git runs or takes settings from.
// They need not exist, and may lie in the checkout or be links into it.
func (r *Repo) Obeyed() []string {
	paths := slices.Clone(r.config.files)
	var hookDirs []string
	if r.Dir != "" {
		hookDirs = append(hookDirs, filepath.Join(r.Common, "hooks"))
	}
	if dir := r.config.last("core.hookspath"); dir != "" {
		hookDirs = append(hookDirs, from(r.Top, expandHome(dir)))
	}
	for _, dir := range hookDirs {
		hooks, _ := os.ReadDir(dir) // nor can git run what cannot be read
		for _, hook := range hooks {
			paths = append(paths, filepath.Join(dir, hook.Name()))
		}
	}
	if monitor := r.config.last("core.fsmonitor"); strings.Contains(monitor, "/") {
		paths = append(paths, from(r.Top, expandHome(monitor)))
	}
	return append(paths, hookDirs...)
}
