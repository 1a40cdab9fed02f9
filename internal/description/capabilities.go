package description

import (
	"fmt"
	"maps"
	"slices"

	"github.com/sandbox/sandbox/provider"
)

// Require fails unless the sandbox's engine has a feature.
func (a Actual) Require(feature provider.Feature) error {
	if obstacle := MissingFeature(a.Capabilities, feature); obstacle != nil {
		return fmt.Errorf("%s: %w", a.Provider, obstacle)
	}
	return nil
}

// RequirePersistence fails unless the sandbox's engine can keep so much.
func (a Actual) RequirePersistence(needed provider.Persistence) error {
	if obstacle := MissingPersistence(a.Capabilities, needed); obstacle != nil {
		return fmt.Errorf("%s: %w", a.Provider, obstacle)
	}
	return nil
}

// MissingFeature returns why an engine lacks a feature, or nil if it has the feature.
func MissingFeature(caps provider.Capabilities, feature provider.Feature) *provider.Obstacle {
	if caps.Has(feature) {
		return nil
	}
	reason := fmt.Sprintf("the engine lacks the feature %s", feature)
	if known, ok := caps.Missing[feature]; ok {
		return &provider.Obstacle{Reason: reason + ": " + known.Reason, Remedy: known.Remedy}
	}
	if feature == provider.GPUs {
		return &provider.Obstacle{
			Reason: "the engine cannot attach a GPU",
			Remedy: "use the kubernetes provider, on a cluster that has them",
		}
	}
	return &provider.Obstacle{Reason: reason}
}

// MissingPersistence returns why an engine cannot keep so much, or nil if it can.
func MissingPersistence(caps provider.Capabilities, needed provider.Persistence) *provider.Obstacle {
	if caps.Persistence >= needed {
		return nil
	}
	reason := fmt.Sprintf("the engine offers %s persistence, not %s", caps.Persistence, needed)
	if why := caps.NoMorePersistence.Reason; why != "" {
		reason += ": " + why
	}
	return &provider.Obstacle{Reason: reason, Remedy: caps.NoMorePersistence.Remedy}
}

// NeedsUsers reports whether running as user takes [provider.Users]. Root is who runs where there is only one user.
func NeedsUsers(user string) bool {
	return !slices.Contains([]string{"", "0", "root", "0:0", "root:root"}, user)
}

// CloneCapabilities returns a copy that a caller may change.
func CloneCapabilities(caps provider.Capabilities) provider.Capabilities {
	caps.Features = slices.Clone(caps.Features)
	caps.Missing = maps.Clone(caps.Missing)
	return caps
}

// CapabilitiesUnder returns what an engine can do for a sandbox that requires those features.
func CapabilitiesUnder(caps provider.Capabilities, required []provider.Feature) provider.Capabilities {
	if !slices.Contains(required, provider.Containers) {
		return caps
	}
	caps = CloneCapabilities(caps)
	caps.Features = slices.DeleteFunc(caps.Features, func(f provider.Feature) bool { return f == provider.ProtectedInit })
	missing := map[provider.Feature]provider.Obstacle{
		provider.ProtectedInit: {Reason: "with containers, the guest's root can end the agent"},
	}
	maps.Copy(missing, caps.Missing)
	caps.Missing = missing
	if caps.NoMemoryWithContainers.Reason != "" && caps.Persistence == provider.Memory {
		caps.Persistence = provider.Filesystem
		caps.NoMorePersistence = caps.NoMemoryWithContainers
	}
	return caps
}
