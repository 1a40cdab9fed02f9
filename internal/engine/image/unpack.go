//go:build linux

package image

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/pkg/archive"

	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

const (
	entryCost     = 4096
	maxName       = 4096
	maxSteps      = 128
	maxRemembered = 512 << 20

	xattrRecord = "SCHILY.xattr."

	lostDevices      = "The image's device files were left out."
	lostOwners       = "All the image's files belong to root, because the host process is not root."
	lostCapabilities = "The image's file capabilities were left out, because the host process is not root."
	lostXattrs       = "Extended attributes that a sandbox cannot have were left off the image's files."
	lostHighIDs      = "Files that the image gives to ids above 65535 belong to nobody."
)

// An unpacker has containerd extract a layer, and does what that leaves undone
// for hostile layers, overlayfs, and hosts without root.
type unpacker struct {
	dir   string
	below []string // topmost first
	room  int64
	facts facts

	root       *os.Root
	privileged bool
	knownDirs  map[string]bool
	remembered int
	// lateModes are set last, since they would stop the unpacking itself.
	lateModes map[string]fs.FileMode
	// lateTimes are those of directories that the layer uses but does not list.
	lateTimes map[string]time.Time
	// devices were left out, and so are hard links to them.
	devices map[string]bool
	// markers are applied last, so that their order in the archive does not matter.
	markers []string
}

func (u *unpacker) unpack(ctx context.Context, r io.Reader) (err error) {
	if u.root, err = os.OpenRoot(u.dir); err != nil {
		return err
	}
	defer u.root.Close()
	u.privileged, u.knownDirs, u.lateModes = hostfs.Privileged(), map[string]bool{".": true}, map[string]fs.FileMode{}
	u.lateTimes, u.devices = map[string]time.Time{}, map[string]bool{}

	options := []archive.ApplyOpt{archive.WithFilter(u.filter), archive.WithConvertWhiteout(u.noteMarker)}
	if !u.privileged {
		options = append(options, archive.WithNoSameOwner())
	}
	if _, err := archive.Apply(ctx, u.dir, r, options...); err != nil {
		return err
	}
	if err := u.applyMarkers(); err != nil {
		return err
	}
	for name, modified := range u.lateTimes {
		if info, err := u.root.Lstat(name); err == nil && info.IsDir() {
			if err := u.root.Chtimes(name, modified, modified); err != nil {
				return err
			}
		}
	}
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(u.lateModes))) {
		if info, err := u.root.Lstat(name); err == nil && info.Mode()&fs.ModeSymlink == 0 {
			if err := u.root.Chmod(name, u.lateModes[name]); err != nil {
				return err
			}
		}
	}
	return nil
}

// resolve returns a name inside the layer in whose parents there is no link.
// Containerd confines writes too, but looks through links on its way.
func (u *unpacker) resolve(name string) (string, error) {
	local := path.Clean(strings.TrimLeft(name, "/"))
	if !filepath.IsLocal(local) {
		return "", fmt.Errorf("entry %.200q leads out of the root", name)
	}
	if len(local) > maxName {
		return "", exceeds("entry %.200q has a name of more than %d bytes", name, maxName)
	}
	dir, pending := "/", strings.SplitN(path.Dir(local), "/", maxSteps+1)
	for steps := 0; len(pending) > 0; steps++ {
		if steps == maxSteps {
			return "", exceeds("entry %.200q is too deep: it is under more than %d directories and links", name, maxSteps)
		}
		next := path.Join(dir, pending[0])
		pending = pending[1:]
		target, err := os.Readlink(u.dir + next)
		switch {
		case err != nil:
			dir = next
			continue
		case path.IsAbs(target):
			dir = "/"
		}
		pending = append(strings.Split(target, "/"), pending...)
	}
	return strings.Clone(path.Join(".", dir, path.Base(local))), nil
}

func (u *unpacker) filter(header *tar.Header) (keep bool, err error) {
	if header.Name, err = u.resolve(header.Name); err != nil {
		return false, err
	}
	if err := u.charge(header.Size); err != nil {
		return false, err
	}
	if u.remembered > maxRemembered {
		return false, exceeds("its entries' names take more than %d MiB", maxRemembered>>20)
	}
	delete(u.devices, header.Name)
	switch header.Typeflag {
	case tar.TypeXGlobalHeader:
		return false, nil
	case tar.TypeChar, tar.TypeBlock:
		u.dropDevice(header.Name)
		return false, nil
	case tar.TypeGNUSparse:
		header.Typeflag = tar.TypeReg
	case tar.TypeLink:
		if header.Linkname, err = u.resolve(header.Linkname); err != nil {
			return false, err
		}
		if u.devices[header.Linkname] {
			u.dropDevice(header.Name)
			return false, nil
		}
		if err := u.copyUp(header.Linkname); err != nil {
			return false, fmt.Errorf("hard link %.200q: %w", header.Name, err)
		}
	}
	if err := u.inheritDir(path.Dir(header.Name)); err != nil {
		return false, err
	}
	u.filterAttributes(header)
	u.remember(header)
	return true, nil
}

func (u *unpacker) dropDevice(name string) {
	u.devices[name] = true
	u.remembered += 64 + len(name)
	if !strings.HasPrefix(name, "dev/") { // which the sandbox covers anyway
		u.warn(lostDevices)
	}
}

// remember counts the memory that a header takes until the layer ends, and
// keeps it from holding on to the much larger block that it was cut from.
func (u *unpacker) remember(header *tar.Header) {
	u.remembered += 64 + len(u.dir) + len(header.Name)
	if header.Typeflag != tar.TypeDir {
		return
	}
	kept := map[string]string{}
	for record, value := range header.PAXRecords {
		if strings.HasPrefix(record, xattrRecord) {
			kept[strings.Clone(record)] = strings.Clone(value)
			u.remembered += 64 + len(record) + len(value)
		}
	}
	u.remembered += 256
	*header = tar.Header{
		Typeflag: tar.TypeDir, Name: header.Name, Mode: header.Mode, Uid: header.Uid, Gid: header.Gid,
		ModTime: header.ModTime, AccessTime: header.AccessTime, PAXRecords: kept,
	}
}

func (u *unpacker) charge(size int64) error {
	if size < 0 || size > u.room-u.facts.Size-entryCost {
		return errImageSize
	}
	u.facts.Size += size + entryCost
	return nil
}

func (u *unpacker) filterAttributes(header *tar.Header) {
	hasXattrs := false
	for record := range header.PAXRecords {
		name, isXattr := strings.CutPrefix(record, xattrRecord)
		switch {
		case !isXattr:
		case u.keepsXattr(name):
			hasXattrs = true
		default:
			delete(header.PAXRecords, record)
		}
	}
	delete(u.lateModes, header.Name)
	delete(u.lateTimes, header.Name)
	if u.privileged {
		if header.Uid >= supervisor.IDs || header.Gid >= supervisor.IDs {
			u.warn(lostHighIDs)
		}
		return
	}
	if header.Uid != 0 || header.Gid != 0 {
		u.warn(lostOwners)
	}
	if mode := header.FileInfo().Mode(); mode.IsDir() && mode&0o700 != 0o700 || hasXattrs && mode&0o200 == 0 {
		u.setModeLate(header.Name, mode)
		header.Mode |= 0o700
	}
}

func (u *unpacker) keepsXattr(name string) bool {
	switch {
	case name == "security.capability" && !u.privileged:
		u.warn(lostCapabilities)
	case tree.KeepsXattr(name) && (u.privileged || !strings.HasPrefix(name, "system.")):
		return true
	case name != "security.selinux" && !strings.Contains(name, ".overlay."): // which tell only of the machine that built it
		u.warn(lostXattrs)
	}
	return false
}

func (u *unpacker) setModeLate(name string, mode fs.FileMode) {
	if mode.IsDir() && !u.privileged {
		mode |= 0o500 // later layers look inside
	}
	u.lateModes[name] = mode & fileops.ModeBits
}

func (u *unpacker) warn(caveat string) {
	if !slices.Contains(u.facts.Caveats, caveat) {
		u.facts.Caveats = append(u.facts.Caveats, caveat)
	}
}
