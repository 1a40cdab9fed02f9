package gvisor

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/engine/imagegofer"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// sidecars is the directory of helper programs that newer releases keep beside runsc, unless sidecarsVariable names
// another.
const sidecars, sidecarsVariable = "gvisor-bin", "GVISOR_SIDECAR_BINARIES_DIR"

func sidecarsDir(host container.Host) string {
	return cmp.Or(os.Getenv(sidecarsVariable), filepath.Join(filepath.Dir(host.Binary), sidecars))
}

// hasSidecars is [container.Runtime.CanUseGofer].
func hasSidecars(host container.Host) bool {
	_, err := os.Stat(sidecarsDir(host))
	return err == nil
}

// exposePrograms puts runsc and its sidecars on the stage. Some run under the guest's ids, which may not reach where
// they are installed.
func exposePrograms(l *container.Launch) error {
	l.Plan.Expose = map[string]string{"runsc": l.Binary}
	dir := sidecarsDir(l.Host)
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, entry := range entries {
		if path, err := hostfs.Resolve(filepath.Join(dir, entry.Name())); err == nil { // runsc names one that it lacks
			l.Plan.Expose[filepath.Join(sidecars, entry.Name())] = path
		}
	}
	if l.HasGofer {
		l.Plan.Expose[filepath.Join(sidecars, imagegofer.Program)] = l.Plan.Agent
	}
	return nil
}
