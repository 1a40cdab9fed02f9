// Package podconfig holds what the host and the agent in a Kubernetes Pod must agree on: the command lines of the
// Pod's containers, and the messages by which the host recognises why a container ended.
package podconfig

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"
)

const (
	// Program is the path of the agent in the agent's image.
	Program = "/sandbox-agent"
	// SharedDir is where the volume that holds a copy of Program is mounted. It is under a tmpfs, so the mount point
	// does not count as a change to the user's image.
	SharedDir = "/dev/.sandbox"

	// StartTimeout bounds the time from a Pod's creation until the agent runs.
	StartTimeout = 30 * time.Minute
	// NotEnforced begins the termination message of a Pod that found it can connect out.
	NotEnforced = "the cluster does not enforce a NetworkPolicy on the Pod"
	// Mismatched begins the termination message of an agent that does not understand its arguments. It must never
	// change, since hosts of other releases look for it.
	Mismatched = "the agent's image is of another release"

	// version is the version of the roles and of Settings.
	version = 1
)

// Settings configure the agent in each of a Pod's containers.
type Settings struct {
	// OwnerTimeout is how long the Pod keeps running without a connection from the host.
	OwnerTimeout time.Duration `json:"patience"`
	// Canary is an address that the Pod must fail to reach. The default is the API server's address.
	Canary string `json:"canary,omitzero"`
	// Memory, if set, is the number of bytes that the workload may hold.
	Memory int64 `json:"memory,omitzero"`
	// SharesKernel says that the Pod runs on the node's kernel, so that /proc describes the node and not the Pod.
	SharesKernel bool `json:"sharesKernel,omitzero"`
}

// versionedSettings is the form of Settings on a command line.
type versionedSettings struct {
	Version int `json:"version"`
	Settings
}

// Command returns the command line that runs the agent at program in one role: "prepare", "link" or "serve".
func (s Settings) Command(program, role string) []string {
	text, _ := json.Marshal(versionedSettings{version, s}) // numbers, text and booleans cannot fail
	return []string{program, "pod", role, string(text)}
}

// ConnectCommand returns the command that joins its standard streams to the Pod's link container. A later release
// runs the command in this release's Pods, so it takes no settings and must never change.
func ConnectCommand() []string { return []string{Program, "pod", "connect"} }

// ParseSettings reads the last argument of [Settings.Command]. It refuses an unknown field, which may be a
// restriction that this agent would otherwise ignore.
func ParseSettings(text string) (Settings, error) {
	var s versionedSettings
	_ = json.Unmarshal([]byte(text), &s) // this finds the version; Decode reports any error again
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&s)
	if s.Version != version {
		return Settings{}, fmt.Errorf("%s: the settings have version %d, and the agent reads %d",
			Mismatched, s.Version, version)
	}
	if err != nil {
		return Settings{}, fmt.Errorf("%s: %w", Mismatched, err)
	}
	return s.Settings, nil
}
