package description

import (
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

// Settings are what a name keeps of its spec. They are stored in its head and in a running
// sandbox's journal, and in no snapshot.
type Settings struct {
	Isolation          provider.Isolation   `json:"isolation"`
	Persistence        provider.Persistence `json:"persistence"`
	Provider           string               `json:"provider,omitzero"`
	Require            []provider.Feature   `json:"require,omitempty"`
	Image              string               `json:"image"`
	User               string               `json:"user,omitzero"`
	Dir                string               `json:"dir,omitzero"`
	Limits             provider.Limits      `json:"limits"`
	GPUs               int                  `json:"gpus,omitzero"`
	Lifetime           time.Duration        `json:"lifetime,omitzero"`
	IdleTimeout        time.Duration        `json:"idleTimeout,omitzero"`
	Outlive            time.Duration        `json:"outlive,omitzero"`
	Labels             map[string]string    `json:"labels,omitempty"`
	Binds              []provider.Bind      `json:"binds,omitempty"`
	Mounts             []Mount              `json:"mounts,omitempty"` // those that the guest has, in their order
	AllowNewPrivileges bool                 `json:"allowNewPrivileges,omitzero"`
	Env                Env                  `json:"env,omitempty"`

	// Gateway is the marshalled [egress.Identity], if the sandbox has ever had a gateway.
	Gateway []byte `json:"gateway,omitempty"`
	// HadSecrets says that some command has been given a secret, in this run or in one that its files come from.
	HadSecrets bool `json:"hadSecrets,omitzero"`
	// Log is the id of the signed log, which a resume goes on with.
	Log string `json:"log,omitzero"`
	// From is the snapshot that the sandbox was first created from, through resumes and rollbacks.
	From snapshot.ID `json:"from,omitzero"`
}

// HasContainers reports whether the sandbox may run containers.
func (s Settings) HasContainers() bool { return slices.Contains(s.Require, provider.Containers) }

// Identity returns the gateway's identity, or nil if the sandbox has never had a gateway.
func (s Settings) Identity() (*egress.Identity, error) {
	if len(s.Gateway) == 0 {
		return nil, nil
	}
	identity := new(egress.Identity)
	if err := identity.UnmarshalBinary(s.Gateway); err != nil {
		return nil, err
	}
	return identity, nil
}

// IsSameSnapshot reports whether two ids, of which either may be shortened, name one snapshot.
func IsSameSnapshot(had, asked snapshot.ID) bool {
	return had != "" && (strings.HasPrefix(string(had), string(asked)) || strings.HasPrefix(string(asked), string(had)))
}

// Env holds variables. Their values need not be UTF-8, so JSON has them in base64.
type Env map[string]string

// MarshalJSON implements [json.Marshaler].
func (e Env) MarshalJSON() ([]byte, error) {
	stored := map[string][]byte{}
	for name, value := range e {
		stored[name] = []byte(value)
	}
	return json.Marshal(stored)
}

// UnmarshalJSON implements [json.Unmarshaler].
func (e *Env) UnmarshalJSON(text []byte) error {
	var stored map[string][]byte
	if err := json.Unmarshal(text, &stored); err != nil {
		return err
	}
	*e = Env{}
	for name, value := range stored {
		(*e)[name] = string(value)
	}
	return nil
}
