package kernel

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A Source is what a bootable kernel is made from.
type Source struct {
	// Kernel is the path of a vmlinux, a bzImage, or an arm64 Image.
	Kernel string
	// Modules is the directory of this kernel's modules. If it is empty, the
	// usual places are tried.
	Modules string
	// Agent is the path of the program that becomes process 1.
	Agent   string
	Drivers []Driver
}

// Bootable holds the paths, in the cache, of the two files that a machine boots.
type Bootable struct{ Image, Initramfs string }

// Prepare builds the uncompressed image and the initramfs for src, unless the cache has them.
func Prepare(src Source, cacheDir string) (Bootable, error) {
	key := sha256.Sum256(fmt.Append(nil, src, hostfs.Fingerprint(src.Kernel, src.Agent)))
	dir := filepath.Join(cacheDir, "kernels", fmt.Sprintf("%.12x", key))
	bootable := Bootable{filepath.Join(dir, "vmlinux"), filepath.Join(dir, "initramfs")}
	if _, err := os.Stat(bootable.Initramfs); err == nil {
		return bootable, nil
	}
	image, initramfs, err := src.build()
	if err != nil {
		return bootable, fmt.Errorf("kernel %s: %w", src.Kernel, err)
	}
	return bootable, cache.InDraft(cacheDir, func(drafts string) error {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
		if err := install(bootable.Image, image, drafts); err != nil {
			return err
		}
		return install(bootable.Initramfs, initramfs, drafts)
	})
}

// install writes a file that a monitor can read under any user id. The file appears at path whole or not at all.
func install(path string, data []byte, drafts string) error {
	file, err := os.CreateTemp(drafts, "")
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.Write(data); err != nil {
		return err
	}
	if err := file.Chmod(0o644); err != nil {
		return err
	}
	if err := file.Sync(); err != nil {
		return err
	}
	if err := file.Close(); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}

// build returns the contents of the two files. It fails if the kernel lacks a required driver.
func (src Source) build() (image, initramfs []byte, err error) {
	distributed, err := os.ReadFile(src.Kernel)
	if err != nil {
		return nil, nil, err
	}
	image, err = uncompressed(distributed)
	if err != nil {
		return nil, nil, err
	}
	modules := newModuleSet(src.modulesDir(release(image)))
	absent, err := modules.provide(src.Drivers, image)
	if err != nil {
		return nil, nil, err
	}
	if len(absent) > 0 {
		return nil, nil, fmt.Errorf("the kernel lacks %s, built in or as modules", strings.Join(absent, ", "))
	}
	agent, err := os.ReadFile(src.Agent)
	if err != nil {
		return nil, nil, err
	}
	return image, newInitramfs(agent, modules.ordered), nil
}

// modulesDir returns the directory of the modules of a kernel release, or "" if none is found.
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
