//go:build linux

package image

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/pkg/archive"

	"github.com/sandbox/sandbox/internal/fileops"
	"github.com/sandbox/sandbox/internal/hostfs"
	"github.com/sandbox/sandbox/internal/supervisor"
	"github.com/sandbox/sandbox/internal/tree"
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
	// markers are applied last, so that their order in the archive does not matter.
	markers []string
}

func (u *unpacker) unpack(ctx context.Context, r io.Reader) (err error) {
	if u.root, err = os.OpenRoot(u.dir); err != nil {
		return err
	}
	defer u.root.Close()
	u.privileged, u.knownDirs, u.lateModes = hostfs.Privileged(), map[string]bool{".": true}, map[string]fs.FileMode{}

	options := []archive.ApplyOpt{archive.WithFilter(u.filter), archive.WithConvertWhiteout(u.noteMarker)}
	if !u.privileged {
		options = append(options, archive.WithNoSameOwner())
	}
	if _, err := archive.Apply(ctx, u.dir, r, options...); err != nil {
		return err
	}
	for _, marker := range u.markers {
		if err := u.applyMarker(marker); err != nil {
			return fmt.Errorf("whiteout %q: %w", marker, err)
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
	dir, pending := "/", strings.SplitN(path.Dir(local), "/", maxSteps+1)
	for steps := 0; len(pending) > 0; steps++ {
		if steps == maxSteps || len(local) > maxName {
			return "", fmt.Errorf("entry %.200q is too deep", name)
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
	switch header.Typeflag {
	case tar.TypeXGlobalHeader:
		return false, nil
	case tar.TypeChar, tar.TypeBlock:
		if !strings.HasPrefix(header.Name, "dev/") { // which the sandbox covers anyway
			u.warn(lostDevices)
		}
		return false, nil
	case tar.TypeGNUSparse:
		header.Typeflag = tar.TypeReg
	case tar.TypeLink:
		if header.Linkname, err = u.resolve(header.Linkname); err != nil {
			return false, err
		}
		if err := u.copyUp(header.Linkname); err != nil {
			return false, fmt.Errorf("hard link %.200q: %w", header.Name, err)
		}
	}
	u.inheritDir(path.Dir(header.Name))
	u.filterAttributes(header)
	if u.remember(header); u.remembered > maxRemembered {
		return false, errors.New("it has too many entries")
	}
	return true, nil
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
		return fmt.Errorf("the image unpacks to more than %d GiB", maxImageSize>>30)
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
	if u.privileged {
		if header.Uid >= supervisor.IDs || header.Gid >= supervisor.IDs {
			u.warn(lostHighIDs)
		}
		return
	}
	if header.Uid != 0 {
		u.warn(lostOwners)
	}
	if mode := header.FileInfo().Mode(); mode.IsDir() && mode&0o700 != 0o700 || hasXattrs && mode&0o200 == 0 {
		u.setModeLate(header.Name, mode)
		header.Mode |= 0o700
	}
}

func (u *unpacker) keepsXattr(name string) bool {
	if name == "security.capability" && !u.privileged {
		u.warn(lostCapabilities)
		return false
	}
	return tree.KeepsXattr(name) && (u.privileged || !strings.HasPrefix(name, "system."))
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
