//go:build linux

package image

import (
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

var (
	// standardPath is in the host image's PATH, whatever this process has.
	standardPath = []string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"}
	// toolchainDirs are where installers put programs that only a login shell has on its PATH, and a service has not.
	toolchainDirs = []string{"/usr/local/go/bin", "/usr/local/cargo/bin"}
	// toolchainVariables say where a toolchain is installed, and hold nothing but a path.
	toolchainVariables = []string{"JAVA_HOME", "GOROOT", "RUSTUP_HOME", "DOTNET_ROOT"}
)

// hostEnv returns the variables of the host image. They name those of this process's toolchains that the guest can see,
// in this process's order.
func hostEnv(shown []HostDir) map[string]string {
	env := map[string]string{"LANG": "C.UTF-8"}
	for _, name := range toolchainVariables {
		if dir, ok := asShown(os.Getenv(name), shown); ok {
			env[name] = dir
		}
	}
	var path []string
	for _, entry := range slices.Concat(filepath.SplitList(os.Getenv("PATH")), standardPath, toolchainDirs) {
		dir, ok := asShown(entry, shown)
		if slices.Contains(standardPath, entry) { // the guest may install programs there
			dir, ok = entry, true
		}
		if ok && !slices.Contains(path, dir) {
			path = append(path, dir)
		}
	}
	env["PATH"] = strings.Join(path, ":")
	return env
}

// asShown returns a host directory's path without links, and whether a guest finds that directory there.
func asShown(dir string, shown []HostDir) (string, bool) {
	if !filepath.IsAbs(dir) {
		return "", false
	}
	dir, err := hostfs.Resolve(dir)
	if err != nil || !isPublicDir(dir) || strings.Contains(dir, ":") {
		return "", false
	}
	return dir, slices.ContainsFunc(shown, func(top HostDir) bool {
		isHidden := func(hidden string) bool { return hostfs.Contains(filepath.Join(top.Path, hidden), dir) }
		return hostfs.Contains(top.Path, dir) && !slices.ContainsFunc(top.Hidden, isHidden)
	})
}
