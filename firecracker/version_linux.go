package firecracker

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/provider"
)

// oldestVersion is the first release of Firecracker whose vsock works reliably after a restore.
var oldestVersion = []int{1, 16, 1}

// version returns the monitor's name and version. It returns an obstacle if the monitor is too old, or the jailer is
// of another release.
func (h *host) version(ctx context.Context) (string, error) {
	version, numbers, err := askVersion(ctx, h.Binary, "Firecracker")
	if err != nil {
		return "", err
	}
	if slices.Compare(numbers, oldestVersion) < 0 {
		return "", &provider.Obstacle{
			Reason: fmt.Sprintf("%s is version %.80s, in which a restored guest can hang", h.Binary, version),
			Remedy: installFirecracker,
		}
	}
	if !h.WithoutJailer {
		jailerVersion, _, err := askVersion(ctx, h.Jailer, "Jailer")
		if err != nil {
			return "", err
		}
		if jailerVersion != version {
			return "", &provider.Obstacle{
				Reason: fmt.Sprintf("%s is version %.80s, and %s is %.80s", h.Binary, version, h.Jailer, jailerVersion),
				Remedy: "install both from one release",
			}
		}
	}
	return "Firecracker v" + version, nil
}

// askVersion runs the binary at path, which must call itself program. It returns the version as text and as three
// numbers.
func askVersion(ctx context.Context, path, program string) (version string, numbers []int, _ error) {
	cmd := exec.CommandContext(ctx, path, "--version")
	cmd.Env = []string{}
	output, runErr := cmd.Output()
	line, _, _ := strings.Cut(string(output), "\n")
	version, isProgram := strings.CutPrefix(line, program+" v")
	var major, minor, patch int
	_, scanErr := fmt.Sscanf(version, "%d.%d.%d", &major, &minor, &patch)
	if runErr != nil || !isProgram || scanErr != nil {
		return "", nil, &provider.Obstacle{
			Reason: fmt.Sprintf("%s is not %s: --version prints %.80q", path, program, line),
			Remedy: installFirecracker,
		}
	}
	return version, []int{major, minor, patch}, nil
}
