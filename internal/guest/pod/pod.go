// Package pod is the agent's part in a Kubernetes Pod.
//
// Two containers run the agent's own image, and alone may change the network. The
// first shuts the Pod's interfaces, puts the agent in a shared volume, and ends. The
// link then holds the agent's stream while the host's connections come and go, and
// makes the capture device when it is asked to. A third runs the user's image.
package pod

import (
	"encoding/json"
	"fmt"
	"strings"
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
	// Mismatched begins those of an agent that cannot obey its arguments. Other releases look for it.
	Mismatched = "the agent's image is of another release"

	// version is that of the roles and their settings.
	version = 1
)

// Settings are the one argument of each container's role.
type Settings struct {
	// Patience is how long the Pod lasts without the host.
	Patience time.Duration `json:"patience"`
	// Canary is an address that the Pod must fail to reach. The default is the API server's.
	Canary string `json:"canary,omitzero"`
	// Memory, if set, is the bytes that the workload may hold.
	Memory int64 `json:"memory,omitzero"`
	// SharesKernel says that /proc describes the node, and not the Pod.
	SharesKernel bool `json:"sharesKernel,omitzero"`
}

type versionedSettings struct {
	Version int `json:"version"`
	Settings
}

// Command returns the agent's arguments for one of its roles: "prepare", "link" or "serve".
func (s Settings) Command(program, role string) []string {
	text, _ := json.Marshal(versionedSettings{version, s}) // it has only numbers and text
	return []string{program, "pod", role, string(text)}
}

// ConnectCommand leads to the link. A later release runs it in this one's Pods, so it has no settings and never changes.
func ConnectCommand() []string { return []string{Program, "pod", "connect"} }

// parseSettings refuses what it does not know, which may be a restriction.
func parseSettings(text string) (Settings, error) {
	var s versionedSettings
	_ = json.Unmarshal([]byte(text), &s) // for the version alone; any fault shows again below
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.DisallowUnknownFields()
	switch err := decoder.Decode(&s); {
	case s.Version != version:
		return Settings{}, fmt.Errorf("%s: its settings have version %d, and it reads %d", Mismatched, s.Version, version)
	case err != nil:
		return Settings{}, fmt.Errorf("%s: %w", Mismatched, err)
	}
	return s.Settings, nil
}
