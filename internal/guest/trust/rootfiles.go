//go:build linux

package trust

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/moby/sys/mountinfo"

	"github.com/sandbox/sandbox/internal/proto/cabundle"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// rootFiles changes files of the guest's root filesystem, and never those of a bind or a mount, which are the user's.
// The caller must call finish.
type rootFiles struct {
	authority  cabundle.Authority
	isOriginal func(changed time.Time) bool
	// otherMounts are the mount points under which nothing may be written.
	otherMounts []string
	// dirs has each directory that has been written to, by its path without links.
	dirs map[string]dirState
	// stores has the stores that have been dealt with, since many paths may lead to one.
	stores map[string]bool
}

// A dirState describes a directory as it was before.
type dirState struct {
	modified time.Time
	// isUnchanged says that the guest had not changed the directory, and so had removed nothing from it.
	isUnchanged bool
}

func newRootFiles(authority cabundle.Authority, isOriginal func(time.Time) bool) (*rootFiles, error) {
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return nil, err
	}
	f := &rootFiles{
		authority: authority, isOriginal: isOriginal, dirs: map[string]dirState{}, stores: map[string]bool{},
	}
	for _, m := range mounts {
		// The host image's /usr is an overlay of its own. Every bind is nosuid.
		isImages := m.Mountpoint == "/usr" && m.FSType == "overlay" && !strings.Contains(m.Options, "nosuid")
		if m.Mountpoint != "/" && !isImages {
			f.otherMounts = append(f.otherMounts, m.Mountpoint)
		}
	}
	return f, nil
}

// finish gives the directories their times back.
func (f *rootFiles) finish() {
	for dir, before := range f.dirs {
		_ = os.Chtimes(dir, time.Time{}, before.modified) // the directory then only looks changed
	}
}

// checkInRoot refuses a path, which has no links, that is in another filesystem.
func (f *rootFiles) checkInRoot(name string) error {
	for _, mount := range f.otherMounts {
		if tree.Within(mount, name) {
			return fmt.Errorf("%s is in the mount %s", name, mount)
		}
	}
	return nil
}

func (f *rootFiles) isUnchanged(info fs.FileInfo) bool {
	return f.isOriginal(time.Unix(info.Sys().(*syscall.Stat_t).Ctim.Unix()))
}

// prepareDir makes a directory if it is missing, and returns its path without links.
func (f *rootFiles) prepareDir(dir string) (string, error) {
	resolved, err := filepath.EvalSymlinks(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return f.makeDir(dir)
	}
	if err != nil {
		return "", err
	}
	if _, isKnown := f.dirs[resolved]; isKnown {
		return resolved, nil
	}
	if err := f.checkInRoot(resolved); err != nil {
		return "", err
	}
	info, err := os.Stat(resolved)
	if err != nil {
		return "", err
	}
	f.dirs[resolved] = dirState{info.ModTime(), f.isUnchanged(info)}
	return resolved, nil
}

func (f *rootFiles) makeDir(dir string) (string, error) {
	parent, err := f.prepareDir(path.Dir(dir))
	if err != nil {
		return "", err
	}
	dir = path.Join(parent, path.Base(dir))
	if err := os.Mkdir(dir, 0o755); err != nil {
		return "", err
	}
	if f.dirs[parent].isUnchanged {
		f.dirs[dir] = dirState{cabundle.AddedDirTime, true}
	} else { // the directory may take the place of one that the guest has removed, which a save must know
		f.dirs[dir] = dirState{time.Now(), false}
	}
	return dir, nil
}

// prepare is prepareDir for the directory of a file, and returns the file's path.
func (f *rootFiles) prepare(name string) (string, error) {
	dir, err := f.prepareDir(path.Dir(name))
	if err != nil {
		return "", err
	}
	name = path.Join(dir, path.Base(name))
	return name, f.checkInRoot(name)
}

// addToStore adds the authority to the store that name leads to.
func (f *rootFiles) addToStore(name string) error {
	name, err := filepath.EvalSymlinks(name)
	if err != nil || f.stores[name] {
		return err
	}
	f.stores[name] = true
	if _, err := f.prepare(name); err != nil {
		return err
	}
	info, err := os.Stat(name)
	if err != nil {
		return err
	}
	const roomForAuthority = 4 << 10
	if !info.Mode().IsRegular() || info.Size() > cabundle.MaxStoreSize-roomForAuthority {
		return fmt.Errorf("%s is not a trust store", name)
	}
	contents, err := os.ReadFile(name)
	if err != nil {
		return err
	}
	uid, gid := fileops.Owner(info)
	file := provider.Entry{Path: name, Mode: info.Mode(), UID: uint32(uid), GID: uint32(gid), ModTime: info.ModTime()}
	contents, err = f.authority.AddTo(file, contents, f.isUnchanged(info))
	if err != nil || contents == nil {
		return err
	}
	return replace(file, contents)
}

// createBundle writes a bundle of roots and the authority, in an image that has none.
func (f *rootFiles) createBundle(name string, roots []byte) error {
	name, err := f.prepare(name)
	if err != nil {
		return err
	}
	file := provider.Entry{Path: name, Mode: 0o644, ModTime: cabundle.AddedDirTime}
	contents, err := f.authority.AddTo(file, roots, f.dirs[path.Dir(name)].isUnchanged)
	if err != nil {
		return err
	}
	return replace(file, contents)
}

// create writes a file, unless it has those contents. A guest that is restored from memory may have it open.
func (f *rootFiles) create(name string, contents []byte) error {
	name, err := f.prepare(name)
	if err != nil {
		return err
	}
	if info, err := os.Lstat(name); err == nil && info.Mode().IsRegular() && info.Size() == int64(len(contents)) {
		if had, _ := os.ReadFile(name); bytes.Equal(had, contents) {
			return nil
		}
	}
	return replace(provider.Entry{Path: name, Mode: 0o644}, contents)
}

// link makes a symbolic link, unless the name is taken.
func (f *rootFiles) link(target, name string) error {
	name, err := f.prepare(name)
	if err != nil {
		return err
	}
	return os.Symlink(target, name)
}

// replace writes a file in one step, so that neither a program nor a salvage finds half of it.
func replace(file provider.Entry, contents []byte) error {
	draft := path.Join(path.Dir(file.Path), fileops.DraftName())
	steps := []func() error{
		func() error { return os.WriteFile(draft, contents, 0o600) },
		func() error { return os.Chown(draft, int(file.UID), int(file.GID)) },
		func() error { return os.Chmod(draft, file.Mode) },
		func() error { return os.Chtimes(draft, time.Time{}, file.ModTime) },
		func() error { return os.Rename(draft, file.Path) },
	}
	for _, step := range steps {
		if err := step(); err != nil {
			os.Remove(draft)
			return err
		}
	}
	return nil
}
