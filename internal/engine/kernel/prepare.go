package kernel

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/internal/store/draft"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A Source is what a bootable kernel is made from.
type Source struct {
	Kernel string
	// Modules is the directory of this kernel's modules. If it is empty, the
	// usual places are tried.
	Modules string
	// Agent becomes process 1.
	Agent   string
	Drivers []Driver
}

// Bootable is a pair of files in the cache.
type Bootable struct{ Image, Initramfs string }

// Prepare builds the pair, unless it is cached.
func Prepare(src Source, cacheDir string) (Bootable, error) {
	key := sha256.Sum256(fmt.Append(nil, src, hostfs.Fingerprint(src.Kernel, src.Agent)))
	dir := filepath.Join(cacheDir, "kernels", fmt.Sprintf("%.12x", key))
	made := Bootable{filepath.Join(dir, "vmlinux"), filepath.Join(dir, "initramfs")}
	if _, err := os.Stat(made.Initramfs); err == nil {
		return made, nil
	}
	image, initramfs, err := src.build()
	if err != nil {
		return made, fmt.Errorf("kernel %s: %w", src.Kernel, err)
	}
	return made, draft.In(cacheDir, func(drafts string) error {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
		if err := install(made.Image, image, drafts); err != nil {
			return err
		}
		return install(made.Initramfs, initramfs, drafts)
	})
}

// install makes a file that a monitor can read under any id.
func install(path string, data []byte, drafts string) error {
	file, err := os.CreateTemp(drafts, "")
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err := errors.Join(err, file.Chmod(0o644), file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}

func (src Source) build() (image, initramfs []byte, err error) {
	if image, err = os.ReadFile(src.Kernel); err == nil {
		image, err = uncompressed(image)
	}
	if err != nil {
		return nil, nil, err
	}
	modules := newModuleSet(src.modulesDir(release(image)))
	absent, err := modules.provide(src.Drivers, image)
	if err != nil {
		return nil, nil, err
	}
	if len(absent) > 0 {
		return nil, nil, fmt.Errorf("it lacks %s, built in or as modules", strings.Join(absent, ", "))
	}
	agent, err := os.ReadFile(src.Agent)
	if err != nil {
		return nil, nil, err
	}

	const dir, file, charDevice = 0o040000, 0o100000, 0o020000
	var archive cpio
	archive.add("dev", dir|0o755, nil, 0, 0)
	archive.add("dev/console", charDevice|0o600, nil, 5, 1)
	archive.add("init", file|0o755, agent, 0, 0)
	archive.add(bootconfig.ModulesDir[1:], dir|0o755, nil, 0, 0)
	for i, m := range modules.ordered {
		archive.add(fmt.Sprintf("%s/%03d-%s", bootconfig.ModulesDir[1:], i, m.name), file|0o644, m.code, 0, 0)
	}
	archive.add("TRAILER!!!", 0, nil, 0, 0)
	return image, archive.Bytes(), nil
}

func (src Source) modulesDir(release string) string {
	if src.Modules != "" || release == "" {
		return src.Modules
	}
	for _, root := range []string{filepath.Dir(filepath.Dir(src.Kernel)), "/"} {
		for _, lib := range []string{"lib", "usr/lib"} {
			if dir, err := hostfs.Resolve(filepath.Join(root, lib, "modules", release)); err == nil {
				return dir
			}
		}
	}
	return ""
}

// A cpio is an archive in the "newc" format, which the kernel unpacks at boot.
type cpio struct{ bytes.Buffer }

func (c *cpio) add(name string, mode int, data []byte, major, minor int) {
	pad := func() { c.Write(make([]byte, -c.Len()&3)) }
	const links = 1
	inode := c.Len()
	c.WriteString("070701")
	for _, field := range []int{inode, mode, 0, 0, links, 0, len(data), 0, 0, major, minor, len(name) + 1, 0} {
		fmt.Fprintf(c, "%08x", field)
	}
	c.WriteString(name + "\x00")
	pad()
	c.Write(data)
	pad()
}
