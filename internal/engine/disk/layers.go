//go:build linux

package disk

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// maxPackSeconds bounds the processor time of mkfs, whose work grows with the square of a directory's size.
const maxPackSeconds = 600

// A Packer makes read-only disks of directories, and keeps them in the cache.
type Packer struct {
	// Dirs are those of the sandbox that is to hold the disks.
	Dirs provider.Dirs
	// Agent is the path of the binary that supervises mkfs, which is a C program reading hostile input.
	Agent string
	// Privileged is true for the host's real root.
	Privileged bool
}

// groupSizes spreads 127 layers over the 12 disks that a machine has room for.
// A layer's group depends only on its place, so images that share their lower
// layers share disks, and a small image has one for each layer.
var groupSizes = []int{1, 1, 1, 1, 1, 1, 2, 4, 8, 16, 32, 64}

// A Layers is a read-only ext4 image, whose directories 0, 1, ... are layers, bottom first.
type Layers struct {
	Path  string
	Count int
}

// FromLayers returns the disks, bottom first, for cached layers that are listed
// topmost first and never change.
func (p Packer) FromLayers(ctx context.Context, layers []string) (disks []Layers, _ error) {
	layers = slices.Clone(layers)
	slices.Reverse(layers)
	for _, size := range groupSizes {
		group := layers[:min(size, len(layers))]
		if len(group) == 0 {
			break
		}
		layers = layers[len(group):]
		path := p.pathOf(group...)
		if err := p.pack(ctx, path, group); err != nil {
			return nil, err
		}
		disks = append(disks, Layers{path, len(group)})
	}
	return disks, nil
}

// FromTree returns a disk of one directory that never changes.
func (p Packer) FromTree(ctx context.Context, dir string) (Layers, error) {
	disk := Layers{p.pathOf(dir), 1}
	return disk, p.pack(ctx, disk.Path, []string{dir})
}

// Identity returns the filesystem's UUID, which differs each time that a disk is made.
func (l Layers) Identity() (string, error) {
	const uuidOffset = 1024 + 0x68
	file, err := os.Open(l.Path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	var uuid [16]byte
	_, err = file.ReadAt(uuid[:], uuidOffset)
	return hex.EncodeToString(uuid[:]), err
}

// FromDir returns a disk of a directory, which is made again after any change.
func (p Packer) FromDir(ctx context.Context, dir string) ([]Layers, error) {
	state, err := hostfs.TreeState(ctx, dir)
	if err != nil {
		return nil, err
	}
	prefix := p.pathOf(dir) + "-"
	path := prefix + state
	if _, err := os.Stat(path); err != nil {
		entries, _ := os.ReadDir(filepath.Dir(path)) // there may be none yet
		for _, entry := range entries {
			old := filepath.Join(filepath.Dir(path), entry.Name())
			if !strings.HasPrefix(old, path) && strings.HasPrefix(old, prefix) {
				_ = os.Remove(old) // a microVM that has the disk open keeps it
			}
		}
	}
	return []Layers{{path, 1}}, p.pack(ctx, path, []string{dir})
}

// pathOf names the disk of some directories. The first release named its disks by the directories
// alone. Those have opaque marks that today's guests ignore, so only [Packer.Find] returns them.
func (p Packer) pathOf(dirs ...string) string {
	return p.path("trusted marks\x00" + strings.Join(dirs, "\x00"))
}

// path returns the path in the cache of the disk that identity describes.
func (p Packer) path(identity string) string {
	name := fmt.Sprintf("%d-%.16x", formatVersion, sha256.Sum256([]byte(identity)))
	return filepath.Join(p.Dirs.Cache, "images", "disks", name)
}

// pack makes sure that the cache has a disk of layers at path, and holds it for the sandbox. A lock keeps two
// processes from making the same disk.
func (p Packer) pack(ctx context.Context, path string, layers []string) error {
	if err := cache.Hold(ctx, p.Dirs, path); err != nil {
		return err
	}
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	lock := flock.New(path + ".lock")
	if _, err := lock.TryLockContext(ctx, 10*time.Millisecond); err != nil {
		return err
	}
	defer lock.Close()
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	if err := p.build(ctx, path, layers); err != nil {
		return fmt.Errorf("make a disk of the image: %w", err)
	}
	return nil
}

// build makes a disk of layers as a draft, and renames it to path once it is complete.
func (p Packer) build(ctx context.Context, path string, layers []string) error {
	size, inodes, err := estimateSize(ctx, layers)
	if err != nil {
		return err
	}
	fill := func(file *os.File, command []string) error {
		// fixMetadata can edit only a filesystem with these features.
		const features = "extent,uninit_bg,^metadata_csum,^metadata_csum_seed,^inline_data,^meta_bg"
		command = append(command, "-N", fmt.Sprint(inodes), "-O", features)
		if err := p.runJailedMkfs(ctx, file, layers, command); err != nil {
			return err
		}
		return fixMetadata(ctx, file, layers)
	}
	return cache.InDraft(p.Dirs.Cache, func(drafts string) error {
		image := filepath.Join(drafts, "disk")
		if err := format(image, size, fill); err != nil {
			return err
		}
		return os.Rename(image, path)
	})
}

// estimateSize returns the bytes and inodes for a disk of layers. The estimate is generous, since the image is sparse.
func estimateSize(ctx context.Context, layers []string) (size, inodes int64, _ error) {
	size = 32 << 20
	inodes = 256
	linked := map[uint64]bool{}
	count := func(_ string, stat *syscall.Stat_t) error {
		size += 16 << 10
		inodes++
		if !linked[stat.Ino] {
			size += stat.Size + stat.Size/16
		}
		if stat.Nlink > 1 {
			linked[stat.Ino] = true
		}
		return nil
	}
	for _, layer := range layers {
		if err := hostfs.Walk(ctx, layer, count); err != nil {
			return 0, 0, err
		}
	}
	return size, inodes + inodes/8, nil
}

// runJailedMkfs copies layers into image. It runs mkfs in a jail that shows only its libraries, the layers and the
// image.
func (p Packer) runJailedMkfs(ctx context.Context, image *os.File, layers, command []string) error {
	jail := &supervisor.Jail{
		Dir: filepath.Join(supervisor.Stage, "jail"), Confine: true, Trees: layers, Programs: map[string]string{},
		Writable: map[string]string{"disk": image.Name()}, Rlimits: map[int]uint64{syscall.RLIMIT_CPU: maxPackSeconds},
	}
	prefix := filepath.Dir(filepath.Dir(command[0]))
	for _, path := range []string{
		"/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/mke2fs.conf",
		filepath.Dir(command[0]), filepath.Join(prefix, "lib"),
	} {
		if resolved, err := hostfs.Resolve(path); err == nil {
			jail.Programs[path] = resolved
		}
	}
	plan := supervisor.Plan{Agent: p.Agent, Jail: jail, Command: append(command, "-d", supervisor.TreesDir, "/disk")}
	if p.Privileged {
		plan.FirstID = supervisor.RandomID()
	}
	if err := image.Chmod(0o666); err != nil { // mkfs runs under another id; the image's directory is private
		return err
	}
	mkfsErr := supervisor.RunJailed(ctx, plan)
	chmodErr := image.Chmod(0o644)
	return errors.Join(mkfsErr, chmodErr)
}
