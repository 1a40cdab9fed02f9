//go:build linux

package image

import (
	"slices"
	"strconv"
	"strings"

	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"

	"github.com/sandbox/sandbox/provider"
)

// startupOf returns what an image's configuration says to run.
func startupOf(config dockerspec.DockerOCIImageConfig) provider.Startup {
	startup := provider.Startup{Entrypoint: config.Entrypoint, Cmd: config.Cmd}
	for exposed := range config.ExposedPorts {
		if port, err := strconv.ParseUint(strings.TrimSuffix(exposed, "/tcp"), 10, 16); err == nil && port > 0 {
			startup.Ports = append(startup.Ports, int(port))
		}
	}
	slices.Sort(startup.Ports)
	check := config.Healthcheck
	if check == nil || len(check.Test) < 2 {
		return startup
	}
	startup.Health = provider.Health{
		Args: check.Test[1:], Timeout: max(0, check.Timeout), StartPeriod: max(0, check.StartPeriod),
		Interval: max(0, check.Interval), Retries: max(0, check.Retries),
	}
	if check.Test[0] == "CMD-SHELL" {
		shell := config.Shell
		if len(shell) == 0 {
			shell = []string{"/bin/sh", "-c"}
		}
		startup.Health.Args = slices.Concat(shell, check.Test[1:])
	}
	return startup
}
