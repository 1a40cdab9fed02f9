package firecracker

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/provider"
)

// oldest is the first release whose vsock works reliably after a restore.
var oldest = []int{1, 16, 1}

// version returns the monitor's, if that and the jailer's will do.
func (h *host) version(ctx context.Context) (string, error) {
	version, numbers, err := askVersion(ctx, h.Binary, "Firecracker")
	if err != nil {
		return "", err
	}
	if slices.Compare(numbers, oldest) < 0 {
		return "", &provider.Obstacle{Reason: fmt.Sprintf("%s is version %.80s, in which a restored guest can hang", h.Binary, version), Remedy: install}
	}
	if !h.WithoutJailer {
		jailers, _, err := askVersion(ctx, h.Jailer, "Jailer")
		if err != nil {
			return "", err
		}
		if jailers != version {
			return "", &provider.Obstacle{
				Reason: fmt.Sprintf("%s is version %.80s, and %s is %.80s", h.Binary, version, h.Jailer, jailers), Remedy: "install both from one release",
			}
		}
	}
	return "Firecracker v" + version, nil
}

func askVersion(ctx context.Context, path, program string) (version string, numbers []int, _ error) {
	cmd := exec.CommandContext(ctx, path, "--version")
	cmd.Env = []string{}
	output, err := cmd.Output()
	line, _, _ := strings.Cut(string(output), "\n")
	version, isIt := strings.CutPrefix(line, program+" v")
	var major, minor, patch int
	if _, noNumbers := fmt.Sscanf(version, "%d.%d.%d", &major, &minor, &patch); err != nil || !isIt || noNumbers != nil {
		return "", nil, &provider.Obstacle{Reason: fmt.Sprintf("%s is not %s: it says %.80q", path, program, line), Remedy: install}
	}
	return version, []int{major, minor, patch}, nil
}
