package kernel

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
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
	// ContainerDrivers are loaded only by a guest that may run containers. A kernel can do without any of them.
	ContainerDrivers []Driver
}

// A Bootable is a kernel in the cache.
type Bootable struct {
	// Image and Initramfs are the paths of the two files that a machine boots.
	Image, Initramfs string
	// Lacks has the modules of the optional drivers that the kernel does not have.
	Lacks []string
	// LacksForContainers has those of [Source.ContainerDrivers].
	LacksForContainers []string
}

// setLacks sorts the modules that the kernel lacks into the two lists.
func (b *Bootable) setLacks(src Source, modules []string) {
	for _, name := range modules {
		if slices.ContainsFunc(src.ContainerDrivers, func(d Driver) bool { return d.Module == name }) {
			b.LacksForContainers = append(b.LacksForContainers, name)
		} else {
			b.Lacks = append(b.Lacks, name)
		}
	}
}

// Choose prepares the first of the kernels that has every driver, or else the first of those that lack the fewest. It
// ignores src.Kernel, and returns the kernel that it took. If none will do, the error is the first one's.
func Choose(src Source, kernels []string, cacheDir string) (kernel string, best Bootable, firstErr error) {
	for _, src.Kernel = range kernels {
		bootable, err := Prepare(src, cacheDir)
		switch {
		case err != nil:
			firstErr = cmp.Or(firstErr, err)
		case len(bootable.Lacks) == 0:
			return src.Kernel, bootable, nil
		case kernel == "" || len(bootable.Lacks) < len(best.Lacks):
			kernel, best = src.Kernel, bootable
		}
	}
	if kernel == "" {
		return "", best, firstErr
	}
	return kernel, best, nil
}

// Prepare builds the uncompressed image and the initramfs for src, unless the cache has them.
func Prepare(src Source, cacheDir string) (Bootable, error) {
	key := sha256.Sum256(fmt.Append(nil, src, hostfs.Fingerprint(src.Kernel, src.Agent)))
	dir := filepath.Join(cacheDir, "kernels", fmt.Sprintf("%.12x", key))
	if err := cache.Use(cacheDir, dir); err != nil {
		return Bootable{}, err
	}
	bootable := Bootable{Image: filepath.Join(dir, "vmlinux"), Initramfs: filepath.Join(dir, "initramfs")}
	lacksFile := filepath.Join(dir, "lacks") // which is written last
	if lacks, err := os.ReadFile(lacksFile); err == nil {
		bootable.setLacks(src, strings.Fields(string(lacks)))
		return bootable, nil
	}
	image, initramfs, lacks, err := src.build()
	if err != nil {
		return bootable, fmt.Errorf("kernel %s: %w", src.Kernel, err)
	}
	bootable.setLacks(src, lacks)
	return bootable, cache.InDraft(cacheDir, func(drafts string) error {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
		if err := install(bootable.Image, image, drafts); err != nil {
			return err
		}
		if err := install(bootable.Initramfs, initramfs, drafts); err != nil {
			return err
		}
		return install(lacksFile, []byte(strings.Join(lacks, "\n")), drafts)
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

// build returns the contents of the two files, and the optional drivers that the kernel lacks. It fails if the kernel
// lacks a required one.
func (src Source) build() (image, initramfs []byte, lacks []string, err error) {
	distributed, err := os.ReadFile(src.Kernel)
	if err != nil {
		return nil, nil, nil, err
	}
	image, err = uncompressed(distributed)
	if err != nil {
		return nil, nil, nil, err
	}
	modules := newModuleSet(src.modulesDir(release(image)))
	absent, err := modules.provide(src.Drivers, image)
	if err != nil {
		return nil, nil, nil, err
	}
	var required []string
	for _, driver := range absent {
		if driver.Optional {
			lacks = append(lacks, driver.Module)
		} else {
			required = append(required, driver.Module)
		}
	}
	if len(required) > 0 {
		return nil, nil, nil, fmt.Errorf("the kernel lacks %s, built in or as modules", strings.Join(required, ", "))
	}
	always := len(modules.ordered)
	if absent, err = modules.provide(src.ContainerDrivers, image); err != nil {
		return nil, nil, nil, err
	}
	for _, driver := range absent {
		lacks = append(lacks, driver.Module)
	}
	agent, err := os.ReadFile(src.Agent)
	if err != nil {
		return nil, nil, nil, err
	}
	return image, newInitramfs(agent, modules.ordered[:always], modules.ordered[always:]), lacks, nil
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
