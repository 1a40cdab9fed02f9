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

// workSuffix turns the name of an upper directory into that of the overlay's work directory.
const workSuffix = ".work"

// An overlay is a copy-on-write view of lowers, mounted at target.
type overlay struct {
	// name is the name of the upper directory, which is in parent.
	name, parent string
	target       string
	// lowers are topmost first.
	lowers []string
	// attributesFrom, if set, is a directory whose owner, mode and other attributes the overlay's root gets.
	attributesFrom string

	// isTrusted makes the overlay a [tree.TrustedOverlay], and isVolatile makes it ignore fsync.
	isTrusted, isVolatile bool
	// isPrivate says that the lowers have files which the supervisor may read and the guest may not. No
	// directory can then be renamed, since a save would copy those files out of it.
	isPrivate bool

	// merged is a copy of a trusted overlay's mount, without what is later mounted on it.
	merged *os.File
}

// upper returns the path of the overlay's upper directory.
func (o *overlay) upper() string { return filepath.Join(o.parent, o.name) }

// overlayOptions returns the mount options for o.
func (s *supervisor) overlayOptions(o *overlay) string {
	upper := o.upper()
	options := []string{
		"lowerdir=" + strings.Join(o.lowers, ":"), "upperdir=" + upper, "workdir=" + upper + workSuffix,
	}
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

// mountOverlay mounts o, and registers it with the interceptor and, if o is trusted, in s.overlays.
func (s *supervisor) mountOverlay(o *overlay) error {
	prepare := s.makeUpper
	if s.OnlyChanges {
		prepare = reuseUpper
	}
	if err := prepare(o); err != nil {
		return err
	}
	if err := mount("overlay", o.target, "overlay", unix.MS_NODEV, s.overlayOptions(o)); err != nil {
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
	if earlier := s.overlays[o.name]; earlier != nil { // left by an attempt that failed
		earlier.merged.Close()
	}
	s.overlays[o.name] = o
	return nil
}

// makeUpper creates the upper and work directories of o.
func (s *supervisor) makeUpper(o *overlay) error {
	if err := s.mkdir(o.upper(), 0o755); err != nil {
		return err
	}
	if err := s.mkdir(o.upper()+workSuffix, 0o700); err != nil {
		return err
	}
	if o.attributesFrom == "" {
		return nil
	}
	return tree.CopyDirAttributes(o.upper(), o.attributesFrom)
}

// reuseUpper lets an existing upper directory be mounted again. Overlayfs ties an upper directory to its topmost lower
// one, and the root's topmost lower directory is made anew on each stage.
func reuseUpper(o *overlay) error {
	if err := unix.Removexattr(o.upper(), "trusted.overlay.origin"); err != nil && !errors.Is(err, unix.ENODATA) {
		return &os.PathError{Op: "reuse", Path: o.upper(), Err: err}
	}
	return nil
}

// remountOverlays takes the place of build in an OnlyChanges supervisor. Most changes can be read without their lower
// layers, so a failure to mount is kept in s.remountErr until openMerged needs the overlay.
func (s *supervisor) remountOverlays() error {
	if s.Trusted {
		s.remountErr = s.mountTrustedOverlays()
	}
	s.hostDirOverlays = nil
	for _, dir := range s.HostDirs {
		_, err := os.Lstat(filepath.Join(changesDir, rootUpper(dir.Path)))
		if err == nil {
			s.hostDirOverlays = append(s.hostDirOverlays, dir.Path)
		} else if !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// openMerged opens a trusted overlay as the guest sees it, but with the host's ids.
func (s *supervisor) openMerged(name string) (*os.Root, error) {
	o := s.overlays[name]
	if o == nil {
		//nolint:errorlint // a wrapped fs.ErrNotExist would tell the caller that the sandbox left nothing
		return nil, fmt.Errorf("the overlay %s is not mounted: %v", name, s.remountErr)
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

// mountTrustedOverlays mounts as many of an earlier supervisor's overlays as it can, and returns every failure.
func (s *supervisor) mountTrustedOverlays() error {
	if err := s.makeIDMap(); err != nil {
		return err
	}
	layersErr := s.mountLayers()
	if s.RuntimeKeepsRoot {
		return layersErr
	}
	rootErr := s.mountRootfs()
	return errors.Join(layersErr, rootErr)
}
