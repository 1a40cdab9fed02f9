//go:build linux

package supervisor

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/engine/intercept"
)

// prepareIntercepting comes between the mount of the changes and that of the first overlay.
func (s *stage) prepareIntercepting() (err error) {
	if s.Intercept != nil {
		s.interceptor, err = intercept.New(changes, *s.Intercept)
	}
	return err
}

// startIntercepting must be called on the thread that is about to start the runtime.
func (s *stage) startIntercepting() error {
	if s.interceptor == nil {
		return nil
	}
	if err := s.interceptor.Attach(); err != nil {
		return err
	}
	go func() { s.ended <- s.interceptor.Watch() }()
	return nil
}

// DiskUsage returns the bytes that count toward the limit in the plan's Intercept.
func (p *Process) DiskUsage(ctx context.Context) (used int64, _ error) {
	err := p.call(ctx, request{DiskUsage: true}, func(r io.Reader) error {
		err := json.NewDecoder(r).Decode(&used)
		if errors.Is(err, io.EOF) {
			return io.ErrUnexpectedEOF // the reply says why
		}
		return err
	})
	return used, err
}

func (s *stage) writeDiskUsage(w io.Writer) error {
	if s.interceptor == nil {
		return errors.New("the supervisor does not measure this sandbox's files")
	}
	return json.NewEncoder(w).Encode(s.interceptor.Used())
}

// takeOverDirs repeats in mask the directories of lower that are under top. An overlay without root cannot copy up
// another user's directory, so the guest could otherwise install nothing there. It can read no more than before,
// since the overlay checks each access to lower too.
func takeOverDirs(mask, lower, top string) error {
	if info, err := os.Lstat(filepath.Join(lower, top)); err != nil || !info.IsDir() {
		return nil //nolint:nilerr // the host has no such directory
	}
	var made []string
	err := fs.WalkDir(os.DirFS(lower), top, func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return nil //nolint:nilerr // what cannot be read is left as it is
		}
		if info, err := os.Lstat(filepath.Join(mask, name)); err == nil && !info.IsDir() {
			return fs.SkipDir // it is hidden
		}
		made = append(made, name)
		return os.MkdirAll(filepath.Join(mask, name), 0o755)
	})
	if err != nil {
		return err
	}
	for _, name := range made {
		info, err := os.Lstat(filepath.Join(lower, name))
		if err != nil {
			continue // the host has removed it
		}
		dir := filepath.Join(mask, name)
		if err := errors.Join(os.Chmod(dir, info.Mode()), os.Chtimes(dir, info.ModTime(), info.ModTime())); err != nil {
			return err
		}
	}
	return nil
}
