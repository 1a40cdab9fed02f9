//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/store/tree"
)

const workSuffix = ".work"

// An overlay is a copy-on-write view of lowers, at target.
type overlay struct {
	// The upper directory has this name in parent.
	name, parent string
	target       string
	// lowers are topmost first.
	lowers []string
	// model, if set, is a directory whose attributes the top gets.
	model string

	isTrusted, isVolatile bool
	// isPrivate says that the lowers have files which the supervisor may read and the guest may not. No
	// directory can then be renamed, since a save would copy those files out of it.
	isPrivate bool

	// merged is a trusted overlay by itself, without what is later mounted on it.
	merged *os.File
}

func (o *overlay) upper() string { return filepath.Join(o.parent, o.name) }

func (s *stage) optionsOf(o *overlay) string {
	upper := o.upper()
	options := []string{"lowerdir=" + strings.Join(o.lowers, ":"), "upperdir=" + upper, "workdir=" + upper + workSuffix}
	switch {
	case !o.isTrusted:
		// These keep each change whole in the upper directory, whatever the kernel's defaults.
		options = append(options, "index=off,metacopy=off,userxattr")
	case o.isPrivate:
		options = append(options, "index=off,metacopy=off,redirect_dir=nofollow")
	case s.FileHandles:
		options = append(options, tree.TrustedOverlay, "nfs_export=on")
	default:
		options = append(options, tree.TrustedOverlay, "nfs_export=off")
	}
	if o.isVolatile {
		options = append(options, "volatile")
	}
	return strings.Join(options, ",")
}

func (s *stage) mountOverlay(o *overlay) error {
	prepare := s.makeUpper
	if s.OnlyChanges {
		prepare = reuseUpper
	}
	if err := prepare(o); err != nil {
		return err
	}
	if err := mount("overlay", o.target, "overlay", unix.MS_NODEV, s.optionsOf(o)); err != nil {
		return err
	}
	if s.interceptor != nil {
		if err := s.interceptor.Add(o.target); err != nil {
			return err
		}
	}
	if !o.isTrusted {
		return nil
	}
	fd, err := unix.OpenTree(unix.AT_FDCWD, o.target, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return err
	}
	o.merged = os.NewFile(uintptr(fd), o.target)
	if earlier := s.overlays[o.name]; earlier != nil { // of an attempt that failed
		earlier.merged.Close()
	}
	s.overlays[o.name] = o
	return nil
}

func (s *stage) makeUpper(o *overlay) error {
	if err := errors.Join(s.mkdir(o.upper(), 0o755), s.mkdir(o.upper()+workSuffix, 0o700)); err != nil {
		return err
	}
	if o.model == "" {
		return nil
	}
	return tree.Imitate(o.upper(), o.model)
}

// reuseUpper unties an upper directory from its topmost lower one. The root's is on the stage, and so is a new one.
func reuseUpper(o *overlay) error {
	if err := unix.Removexattr(o.upper(), "trusted.overlay.origin"); err != nil && !errors.Is(err, unix.ENODATA) {
		return &os.PathError{Op: "reuse", Path: o.upper(), Err: err}
	}
	return nil
}

// remountOverlays takes the place of a build, in a supervisor that only reads an earlier one's changes.
// Most changes can be read without their lower layers, so a failure is kept until it matters.
func (s *stage) remountOverlays() error {
	if s.Trusted {
		s.remountErr = s.makeShift()
	}
	if s.Trusted && s.remountErr == nil {
		s.remountErr = s.mountLayers()
		if !s.RuntimeKeepsRoot {
			s.remountErr = errors.Join(s.remountErr, s.mountRootfs())
		}
	}
	s.ownOverlays = nil
	for _, dir := range s.HostDirs {
		_, err := os.Lstat(filepath.Join(changes, rootUpper(dir.Path)))
		if err == nil {
			s.ownOverlays = append(s.ownOverlays, dir.Path)
		} else if !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// openMerged opens a trusted overlay as the guest sees it, but with the host's ids.
func (s *stage) openMerged(name string) (*os.Root, error) {
	o := s.overlays[name]
	if o == nil {
		return nil, fmt.Errorf("the overlay %s is not mounted: %v", name, s.remountErr) //nolint:errorlint // fs.ErrNotExist would mean that nothing was left
	}
	var stat unix.Statfs_t
	if err := unix.Fstatfs(int(o.merged.Fd()), &stat); err != nil {
		return nil, err
	}
	if stat.Flags&unix.ST_RDONLY != 0 { // the kernel then does without the index, and shows old contents
		return nil, fmt.Errorf("the overlay %s has no room for its work directory: %w", name, unix.ENOSPC)
	}
	return os.OpenRoot(fmt.Sprint("/proc/self/fd/", o.merged.Fd()))
}
