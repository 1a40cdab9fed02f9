// Package pod is the agent's part in a Kubernetes Pod.
//
// Two containers run the agent's own image, and alone may change the network. The
// first shuts the Pod's interfaces, puts the agent in a shared volume, and ends. The
// link then holds the agent's stream while the host's connections come and go, and
// makes the capture device when it is asked to. A third runs the user's image.
package pod

import (
	"encoding/json"
	"time"
)

const (
	// Program is where the agent's image has it.
	Program = "/sandbox-agent"
	// SharedDir is under a tmpfs, so it leaves no mark on an image.
	SharedDir = "/dev/.sandbox"

	// StartTimeout bounds the time from a Pod's creation until the agent runs.
	StartTimeout = 30 * time.Minute
	// NotEnforced begins the last words of a Pod that can connect out.
	NotEnforced = "the cluster does not enforce a NetworkPolicy on the Pod"
)

// Settings are the one argument of each role.
type Settings struct {
	// Patience is how long the Pod lasts without the host.
	Patience time.Duration
	// Canary is an address that the Pod must fail to reach. The default is the API server's.
	Canary string `json:",omitzero"`
	// Memory, if set, is the bytes that the workload may hold.
	Memory int64 `json:",omitzero"`
	// SharesKernel says that /proc describes the node, and not the Pod.
	SharesKernel bool `json:",omitzero"`
}

// Command returns the agent's arguments for one of its roles: "prepare", "link", "connect" or "serve".
func (s Settings) Command(program, role string) []string {
	text, _ := json.Marshal(s) // it has only numbers and text
	return []string{program, "pod", role, string(text)}
}
