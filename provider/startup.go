package provider

import (
	"slices"
	"time"
)

// Startup is what an image says about the program that it is for. The library starts none of it by itself.
type Startup struct {
	// Entrypoint and Cmd are the image's ENTRYPOINT and CMD.
	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
	// Ports are the TCP ports that it exposes, in order.
	Ports  []int  `json:"ports,omitempty"`
	Health Health `json:"health,omitzero"`
}

// Args returns the command that Docker would run: Entrypoint with args or, if there are none, with Cmd.
func (s Startup) Args(args ...string) []string {
	if len(args) == 0 {
		args = s.Cmd
	}
	return slices.Concat(s.Entrypoint, args)
}

// Health is an image's HEALTHCHECK. A zero duration or count stands for Docker's default.
type Health struct {
	// Args is the command that succeeds once the program is ready. It is empty if the image has no check.
	Args []string `json:"args,omitempty"`
	// Each check may take Timeout. After StartPeriod the program is unhealthy once it has failed for Retries times
	// Interval.
	Timeout     time.Duration `json:"timeout,omitzero"`
	StartPeriod time.Duration `json:"startPeriod,omitzero"`
	Interval    time.Duration `json:"interval,omitzero"`
	Retries     int           `json:"retries,omitzero"`
}
