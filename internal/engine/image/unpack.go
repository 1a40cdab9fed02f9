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
	// entryCost is what each entry counts toward the image's size, beside its contents.
	entryCost = 4096
	// maxName bounds the length of an entry's name, and maxSteps the directories and links above the entry.
	maxName  = 4096
	maxSteps = 128
	// maxHeapBytes bounds the memory that the names of one layer take while it is unpacked.
	maxHeapBytes = 512 << 20

	// xattrRecord begins the name of each PAX record that holds an extended attribute.
	xattrRecord = "SCHILY.xattr."
)

// These caveats tell the user what an unpacked image lacks.
const (
	lostDevices      = "The image's device files were left out."
	lostOwners       = "On this engine all the image's files belong to root, because the host process is not root."
	lostCapabilities = "The image's file capabilities were left out, because the host process is not root."
	lostXattrs       = "Extended attributes that a sandbox cannot have were left off the image's files."
	lostHighIDs      = "Files that the image gives to ids above 65535 belong to nobody."
)

// An unpacker has containerd extract a layer, and does what that leaves undone
// for hostile layers, overlayfs, and hosts without root.
type unpacker struct {
	// dir is where the layer is unpacked, and below lists the lower layers, topmost first.
	dir   string
	below []string
	// room is how many bytes the layer may take.
	room int64
	// info is the result.
	info layerInfo

	root       *os.Root
	privileged bool
	// knownDirs are the directories that inheritDir has handled.
	knownDirs map[string]bool
	// heapBytes is about how much memory the names of this layer take, here and in containerd.
	heapBytes int
	// lateModes are set last, since they would stop the unpacking itself.
	lateModes map[string]fs.FileMode
	// lateTimes are those of directories that the layer uses but does not list.
	lateTimes map[string]time.Time
	// devices were left out, and so are hard links to them.
	devices map[string]bool
	// markers are applied last, so that their order in the archive does not matter.
	markers []string
}

// unpack extracts the tar archive r into u.dir.
func (u *unpacker) unpack(ctx context.Context, r io.Reader) (err error) {
	if u.root, err = os.OpenRoot(u.dir); err != nil {
		return err
	}
	defer u.root.Close()
	u.privileged = hostfs.Privileged()
	u.knownDirs = map[string]bool{".": true}
	u.lateModes = map[string]fs.FileMode{}
	u.lateTimes = map[string]time.Time{}
	u.devices = map[string]bool{}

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
	return u.applyLateAttributes()
}

// applyLateAttributes sets u.lateTimes, and then u.lateModes, children before their parents.
func (u *unpacker) applyLateAttributes() error {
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

// resolve returns the name, inside the layer, that an entry's name leads to once the links in its parents are
// followed. Containerd confines writes too, but looks through links on its way.
func (u *unpacker) resolve(name string) (string, error) {
	local := path.Clean(strings.TrimLeft(name, "/"))
	if !filepath.IsLocal(local) {
		return "", fmt.Errorf("entry %.200q leads out of the root", name)
	}
	if len(local) > maxName {
		return "", exceeds("entry %.200q has a name of more than %d bytes", name, maxName)
	}
	dir := "/"
	pending := strings.SplitN(path.Dir(local), "/", maxSteps+1)
	for steps := 0; len(pending) > 0; steps++ {
		if steps == maxSteps {
			return "", exceeds("entry %.200q is too deep: it is under more than %d directories and links",
				name, maxSteps)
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

// filter is containerd's hook for each entry. It checks the entry against the limits, rewrites its header, and reports
// whether to extract it.
func (u *unpacker) filter(header *tar.Header) (keep bool, err error) {
	if header.Name, err = u.resolve(header.Name); err != nil {
		return false, err
	}
	if err := u.charge(header.Size); err != nil {
		return false, err
	}
	if u.heapBytes > maxHeapBytes {
		return false, exceeds("the layer's entries' names take more than %d MiB", maxHeapBytes>>20)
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
	u.compactHeader(header)
	return true, nil
}

// dropDevice leaves out a device file.
func (u *unpacker) dropDevice(name string) {
	u.devices[name] = true
	u.heapBytes += 64 + len(name)
	if !strings.HasPrefix(name, "dev/") { // which the sandbox covers anyway
		u.warn(lostDevices)
	}
}

// compactHeader counts the memory that a header takes until the layer ends. Containerd keeps the header of each
// directory, so compactHeader also copies what is needed of it out of the much larger block that it was parsed from.
func (u *unpacker) compactHeader(header *tar.Header) {
	u.heapBytes += 64 + len(u.dir) + len(header.Name)
	if header.Typeflag != tar.TypeDir {
		return
	}
	kept := map[string]string{}
	for record, value := range header.PAXRecords {
		if strings.HasPrefix(record, xattrRecord) {
			kept[strings.Clone(record)] = strings.Clone(value)
			u.heapBytes += 64 + len(record) + len(value)
		}
	}
	u.heapBytes += 256
	*header = tar.Header{
		Typeflag: tar.TypeDir, Name: header.Name, Mode: header.Mode, Uid: header.Uid, Gid: header.Gid,
		ModTime: header.ModTime, AccessTime: header.AccessTime, PAXRecords: kept,
	}
}

// charge counts an entry of size bytes toward the layer's size, or fails if there is no room.
func (u *unpacker) charge(size int64) error {
	if size < 0 || size > u.room-u.info.Size-entryCost {
		return errImageSize
	}
	u.info.Size += size + entryCost
	return nil
}

// filterAttributes removes the extended attributes that a sandbox cannot have, and notes a caveat for owners that will
// be lost. Without root it puts off a mode that would stop the unpacking.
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
		markOwner(header)
		hasXattrs = true
	}
	isLink := header.Typeflag == tar.TypeSymlink
	if mode := header.FileInfo().Mode(); mode.IsDir() && mode&0o700 != 0o700 || hasXattrs && !isLink && mode&0o200 == 0 {
		u.setModeLate(header.Name, mode)
		header.Mode |= 0o700
	}
}

// markOwner has an entry extracted with an owner mark, for the engines that read those.
func markOwner(header *tar.Header) {
	owner := tree.Owner{UID: uint32(header.Uid), GID: uint32(header.Gid)}
	if header.Typeflag == tar.TypeSymlink || header.Typeflag == tar.TypeFifo {
		header.AccessTime = owner.AccessTime()
		return
	}
	if header.PAXRecords == nil {
		header.PAXRecords = map[string]string{}
	}
	header.PAXRecords[xattrRecord+tree.OwnerAttribute] = string(owner.Value())
}

// keepsXattr reports whether an extended attribute can be kept, and notes a caveat if one that matters cannot.
func (u *unpacker) keepsXattr(name string) bool {
	switch {
	case name == tree.OwnerAttribute: // the header's owner counts
	case name == "security.capability" && !u.privileged:
		u.warn(lostCapabilities)
	case tree.KeepsXattr(name) && (u.privileged || !strings.HasPrefix(name, "system.")):
		return true
	case name == "security.selinux", strings.Contains(name, ".overlay."):
		// These describe only the machine that built the image, so their loss needs no caveat.
	default:
		u.warn(lostXattrs)
	}
	return false
}

// setModeLate has applyLateAttributes set the mode of name.
func (u *unpacker) setModeLate(name string, mode fs.FileMode) {
	if mode.IsDir() && !u.privileged {
		mode |= 0o500 // later layers look inside
	}
	u.lateModes[name] = mode & fileops.ModeBits
}

// warn adds a caveat to the layer, once.
func (u *unpacker) warn(caveat string) {
	if !slices.Contains(u.info.Caveats, caveat) {
		u.info.Caveats = append(u.info.Caveats, caveat)
	}
}
